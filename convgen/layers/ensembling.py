"""Test-time augmentation: in evaluation, a model averages its scores over mirrored and shifted views of the input."""

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class View:
    """Axes are counted from the last. It is shifted along all of them, with replicate padding."""

    flipped: tuple[int, ...] = ()
    shift: int = 0

    def sources(self, axis: int, size: int) -> list[int]:
        """The pixel that each pixel shows."""
        places = [min(max(place + self.shift, 0), size - 1) for place in range(size)]
        return places[::-1] if axis in self.flipped else places


@dataclass(frozen=True)
class Ensemble:
    direction: Direction
    shift: int = 0

    def views(self, shape: tuple[int, ...]) -> list[View]:
        """Those beside the input itself."""
        if not (axes := [axis for axis in _AXES[self.direction] if -axis < len(shape)]):
            raise StatementError(f"the {format_shape(shape)} input has no {self.direction} axis", "leave out `tta`")
        flips = [each for count in range(len(axes) + 1) for each in combinations(axes, count)]
        return [View(each, shift) for shift in dict.fromkeys((0, self.shift, -self.shift)) for each in flips][1:]


def averaged_over(views: Sequence[View], inputs: Sequence[Tensor], scores: Sequence[Value], rank: int) -> list[Tensor]:
    """What stands in for each of `scores`. A map, which must have the inputs' `rank` spatial axes, is flipped back."""
    if any(view.shift for view in views) and (moved := next((each for each in scores if each.spatial), None)):
        message = f"`tta` cannot shift the {format_shape(moved.shape)} output back"
        raise StatementError(message, "leave out `shift`, which is for flat outputs", "shift")
    if misfit := next((each for each in scores if len(each.spatial) not in (0, rank)), None):
        message = f"`tta` cannot flip the {format_shape(misfit.shape)} output back, as the input is {rank}-D"
        raise StatementError(message, "it takes a flat output, or a map that covers the input")
    build = Builder(Origin("tta"))

    def viewed(tensor: Tensor, view: View) -> Tensor:
        sizes = enumerate(tensor.shape.spatial_in(rank), -rank)
        matrices = [selection(size, view.sources(axis, size)) for axis, size in sizes]
        return build.resample(tensor, matrices, "view") if tensor.shape.spatial else tensor

    def seen(view: View) -> list[Tensor]:
        copies = copies_reading(tensors, {raw: viewed(raw, view) for raw in inputs})
        return [viewed(copies[each], view) for each in tensors]

    tensors = [each.tensor for each in scores]
    means = (
        build.map(reduce(add, each) * (1 / len(each)), "mean") for each in zip(tensors, *map(seen, views), strict=True)
    )
    return [build.by_mode(training=own, evaluation=mean) for own, mean in zip(tensors, means, strict=True)]
