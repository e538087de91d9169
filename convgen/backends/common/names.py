"""Turns users' text into identifiers and comments that cannot break the source around them."""

import re
from collections.abc import Iterable

from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, Input, WeightGradient
from convgen.graph.tensor import Tensor

_LONGEST_NAME = 60
_LONGEST_COMMENT = 200


class Namer:
    """Hands out distinct identifiers. Callers add a suffix to a user's text, so that it is no keyword."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._last_number = dict.fromkeys(reserved, 1)

    def fresh(self, wanted: str) -> str:
        name = base = _identifier(wanted)
        while name in self._last_number:
            self._last_number[base] += 1
            name = f"{base}_{self._last_number[base]}"
        self._last_number[name] = 1
        return name


def _identifier(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", text.lower())[-_LONGEST_NAME:].strip("_")
    return name if name[:1].isalpha() else f"layer_{name}"


def comment(text: str) -> str:
    """Text that is safe after `//`: one line of ASCII, with nothing that continues a line."""
    return re.sub(r"[^ -~]|\\|\?(?=\?)", "_", text)[:_LONGEST_COMMENT]


def tensor_name(tensor: Tensor) -> str:
    return f"{tensor.origin.name}_{tensor.role}"


def local_name(tensor: Tensor) -> str:
    """A name inside a kernel. It leaves out which layer this is, so that like layers get the same text."""
    return _identifier(f"{tensor.origin.kind or tensor.origin.name}_{tensor.role}")


def _action(kernel: Kernel) -> str:
    op = kernel.members[0].op
    if isinstance(op, Conv | WeightGradient) and not op.sources[0].shape.batched:
        return kernel.members[-1].role
    if isinstance(op, WeightGradient):
        return "weight_grad"
    if isinstance(op, Input) and not any(tensor.role == "out" for tensor in kernel.members):
        return f"read_{op.name}"
    if not kernel.origin.backward:
        return "forward"
    if not kernel.head and kernel.members[0].role == "dout":  # the backward pass of the layer after this one
        return "output_grad"
    return "data_grad" if isinstance(op, Conv) else "backward"


def _is_auxiliary(kernel: Kernel) -> bool:
    """Whether it computes neither a layer's output nor its gradient, but statistics, say."""
    return not kernel.head and not any(tensor.role in ("out", "dout") for tensor in kernel.members)


def kernel_name(kernel: Kernel) -> str:
    if _is_auxiliary(kernel):
        return f"compute_{tensor_name(kernel.members[-1])}"
    return f"{kernel.origin.name}_{_action(kernel)}"


def operation_name(kernel: Kernel) -> str:
    """For a function that several layers share: the kind of layer, the pass and the shapes."""
    if _is_auxiliary(kernel):
        return f"compute_{local_name(kernel.members[-1])}_{kernel.domain}"
    shapes = [*(source.shape for source in kernel.head.sources[:1]), kernel.domain] if kernel.head else [kernel.domain]
    if isinstance(op := kernel.members[0].op, WeightGradient):
        shapes = [op.image.shape, op.windows.shape]
    sizes = "_to_".join(map(str, dict.fromkeys(shapes)))
    return f"{kernel.origin.kind or kernel.origin.name}_{_action(kernel)}_{sizes}"


def kernel_summary(kernel: Kernel) -> list[str]:
    """Comment lines that say where a kernel comes from."""
    origin = kernel.origin
    source = f"line {origin.line}: {origin.statement}" if origin.line else origin.statement
    title = f"{origin.name}{', backward' if origin.backward else ''}"
    lines = [f"{title} ({source})" if source else title]
    if kernel.head and isinstance(op := kernel.head.op, WeightGradient) and op.image.shape.batched:
        lines.append(f"The weights' gradient, for {op.image.shape} -> {op.windows.shape}")
    elif kernel.head and kernel.head.sources:
        lines.append(f"{kernel.head.sources[0].shape} -> {kernel.domain}")
    fused = dict.fromkeys(t.origin.name for t in kernel.members if t.origin.name != origin.name)
    if fused:
        lines.append(f"Fused with {', '.join(fused)}.")
    return [comment(line) for line in lines]
