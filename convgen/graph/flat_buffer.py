"""Many variables' values in one state tensor, so that one kernel, or one message between ranks, takes them all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate

from convgen.graph.alignment import ALIGNMENT, aligned
from convgen.graph.network import Array, Variable
from convgen.graph.primitives import Stored
from convgen.graph.tensor import Origin, Shape, Tensor


@dataclass(frozen=True, eq=False)
class FlatBuffer:
    """One state tensor that spans a part for each of some variables. The gaps between parts hold zeros."""

    tensor: Tensor
    parts: dict[Variable, Tensor]

    @staticmethod
    def of(role: str, variables: Iterable[Variable]) -> "FlatBuffer":
        parts = {variable: variable.tensor for variable in variables}
        shape = Shape((sum(aligned(variable.size) for variable in parts) // ALIGNMENT,), ALIGNMENT, batched=False)
        return FlatBuffer(Tensor(shape, Stored(), Origin("optimizer"), role), parts)

    def split(self, values: Array) -> dict[Variable, Array]:
        """Views of the parts, in an array that has the buffer's layout."""
        starts = accumulate((aligned(variable.size) for variable in self.parts), initial=0)
        return {variable: values[start:][: variable.size] for variable, start in zip(self.parts, starts, strict=False)}

    def like(self, role: str, has: Callable[[Variable], bool] = lambda _: True) -> "FlatBuffer":
        """Another buffer for those of the variables that it `has`. With all of them, its layout is the same."""
        own = FlatBuffer.of(role, filter(has, self.parts))
        return FlatBuffer(own.tensor, {variable: replace(part) for variable, part in own.parts.items()})
