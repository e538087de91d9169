"""`convgen summary`: a model's layers as a table, with its totals and its likely mistakes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import TypeAlias

from convgen.graph.network import Kind
from convgen.graph.primitives import Conv, Over, Reduce
from convgen.graph.tensor import Tensor, ancestry
from convgen.language import Definition, Layer
from convgen.layers.arguments import LARGEST, format_shape, literal
from convgen.report.lint import lint
from convgen.report.tables import table

HEADINGS = ("layer", "kind", "output", "padding", "parameters", "FLOPs", "field")
TEXT_COLUMNS = 4

# For each axis, how many input cells one output sees, and how many lie between two outputs. None is the whole input.
Field: TypeAlias = tuple[tuple[float, float], ...] | None


@dataclass(frozen=True)
class Row:
    layer: Layer
    parameters: int
    flops: int
    field: Field

    @property
    def cells(self) -> tuple[str, ...]:
        """Under `HEADINGS`."""
        layer = self.layer
        field = format_shape(ceil(round(size, 6)) for size, _ in self.field) if self.field else "all"
        counts = _count(self.parameters), _count(self.flops)
        return layer.name, layer.kind, format_shape(layer.shape), _padding(layer), *counts, field


def rows_of(definition: Definition) -> list[Row]:
    layers = definition.layers
    tensors = ancestry(layer.output.tensor for layer in layers)
    flops, fields = _flops(tensors), _receptive_fields(layers, tensors)
    return [Row(layer, _parameters(layer), flops[layer.name], fields[layer.name]) for layer in layers]


def summary_lines(definition: Definition, memory: Callable[[], int] | None = None) -> Iterator[str]:
    """`memory` gives the bytes that training needs; that takes a plan, so the table comes first."""
    rows = rows_of(definition)
    parameters = sum(row.parameters for row in rows)
    frozen = parameters - sum(variable.size for variable in definition.variables if variable.kind is Kind.TRAINABLE)
    yield from table(HEADINGS, [row.cells for row in rows], TEXT_COLUMNS)
    yield ""
    yield f"Parameters: {parameters:,}" + (f", of which {frozen:,} are frozen" if frozen else "")
    yield f"FLOPs: {sum(row.flops for row in rows):,} to predict one sample, in convolutions and dense layers"
    if memory:
        needed = memory()
        yield f"Memory: {needed / 1e6:,.1f} MB ({needed:,} bytes) to train at batch {definition.settings.batch}"
    if warnings := lint(definition):
        yield from ("", *warnings)


def _count(number: int) -> str:
    return f"{number:,}" if number else ""


def is_weight(name: str) -> bool:
    """Biases and frozen ones count, but not statistics or the input scaling."""
    return name.endswith((".weight", ".bias"))


def _parameters(layer: Layer) -> int:
    return sum(variable.size for variable in layer.variables if is_weight(variable.name))


def _padding(layer: Layer) -> str:
    """As `pad=` would say it in numbers."""
    pairs = [slide.padding for slide in layer.geometry if slide.padding]
    if any(before != after for before, after in pairs):
        return literal(pairs)
    return format_shape(before for before, _ in (pairs if len(set(pairs)) > 1 else pairs[:1]))


def _flops(tensors: Sequence[Tensor]) -> Counter[str]:
    flops: Counter[str] = Counter()
    for tensor in tensors:
        if isinstance(op := tensor.op, Conv):
            flops[tensor.origin.name] += 2 * op.weights.shape.size * op.window.rows.windows * op.window.columns.windows
    return flops


def _receptive_fields(layers: Sequence[Layer], tensors: Sequence[Tensor]) -> dict[str, Field]:
    """Padding counts, so a field may be larger than the input."""
    whole = {
        tensor.origin.name for tensor in tensors if isinstance(tensor.op, Reduce) and tensor.op.over is Over.PIXELS
    }
    sizes = {layer.name: layer.output.spatial for layer in layers}
    fields: dict[str, Field] = {layers[0].name: ((1, 1),) * len(layers[0].output.spatial)}
    for layer in layers[1:]:
        sources = [field for name in layer.inputs if (field := fields[name])]
        rearranges = not layer.geometry and sizes[layer.name] != sizes[layer.inputs[0]]
        if layer.name in whole or rearranges or len(sources) < len(layer.inputs):
            fields[layer.name] = None
            continue
        field = tuple(map(max, zip(*sources, strict=True)))
        if layer.geometry:
            moves = zip(field, layer.geometry, strict=True)
            field = tuple((size + (s.extent - 1) * gap, min(gap * s.stride, LARGEST)) for (size, gap), s in moves)
        fields[layer.name] = field
    return fields
