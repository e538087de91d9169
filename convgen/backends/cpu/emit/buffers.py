"""Declares buffers as the members of one C union for each memory space."""

from collections.abc import Iterable

from convgen.backends.common.names import Namer, tensor_name
from convgen.backends.cpu.kernels.job import c_type
from convgen.backends.cpu.schedule.memory import Buffer
from convgen.graph.tensor import Tensor


class BufferUnion:
    def __init__(self, type_name: str, comment: str, reserved: Iterable[str], is_const: bool = False) -> None:
        self.type_name, self._comment, self._namer = type_name, comment, Namer(reserved)
        self._union = "const union" if is_const else "union"
        self._members: dict[tuple[int, str, str, str], str] = {}

    def member(self, tensor: Tensor, buffer: Buffer) -> str:
        """Its name. Programs that use the same part of the state get the same member."""
        row = " * ".join(str(size) for size in buffer.shape if size > 1) or "1"
        dimensions = f"[{buffer.rows}][{row}]" if buffer.rows > 1 else f"[{row}]"
        key = (buffer.offset, c_type(tensor), tensor_name(tensor), dimensions)
        if key not in self._members:
            self._members[key] = self._namer.fresh(tensor_name(tensor))
        return self._members[key]

    def __str__(self) -> str:
        lines = "".join(
            f"  AT({offset}, {element} {name}{dimensions});\n"
            for (offset, element, _, dimensions), name in self._members.items()
        )
        return lines and f"// {self._comment}\ntypedef {self._union} {{\n{lines}}} {self.type_name};\n\n"
