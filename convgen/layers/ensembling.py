"""Test-time augmentation: in evaluation, a model averages its scores over mirror images of the input."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from operator import add
from typing import Literal, TypeAlias

from convgen.graph.builder import Builder
from convgen.graph.geometry import selection
from convgen.graph.tensor import Origin, Tensor, copies_reading
from convgen.layers.arguments import StatementError, format_shape
from convgen.layers.context import Value

Direction: TypeAlias = Literal["horizontal", "vertical", "both", "depth", "all"]
_AXES = {"horizontal": (-1,), "vertical": (-2,), "both": (-2, -1), "depth": (-3,), "all": (-3, -2, -1)}


def mirrorings(direction: Direction | None, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The axes, counted from the last, that each further view of an input flips."""
    axes = [axis for axis in _AXES[direction] if -axis < len(shape)] if direction else []
    if direction and not axes:
        raise StatementError(f"the {format_shape(shape)} input has no {direction} axis", "leave out `tta`")
    return [each for count in range(1, len(axes) + 1) for each in combinations(axes, count)]


def averaged_over(
    views: Sequence[tuple[int, ...]], inputs: Sequence[Tensor], scores: Sequence[Value], rank: int
) -> list[Tensor]:
    """What stands in for each of `scores`. A map, which must have the inputs' `rank` spatial axes, is flipped back."""
    if misfit := next((each for each in scores if len(each.spatial) not in (0, rank)), None):
        message = f"`tta` cannot flip the {format_shape(misfit.shape)} output back, as the input is {rank}-D"
        raise StatementError(message, "it takes a flat output, or a map that covers the input")
    build = Builder(Origin("tta"))

    def flipped(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        sizes = enumerate(tensor.shape.spatial_in(rank), -rank)
        matrices = [selection(size, range(size)[:: -1 if axis in axes else 1]) for axis, size in sizes]
        return build.resample(tensor, matrices, "flipped") if tensor.shape.spatial else tensor

    def seen(axes: tuple[int, ...]) -> list[Tensor]:
        copies = copies_reading(tensors, {raw: flipped(raw, axes) for raw in inputs})
        return [flipped(copies[each], axes) for each in tensors]

    tensors = [each.tensor for each in scores]
    means = (
        build.map(reduce(add, each) * (1 / len(each)), "mean") for each in zip(tensors, *map(seen, views), strict=True)
    )
    return [build.by_mode(training=own, evaluation=mean) for own, mean in zip(tensors, means, strict=True)]
