"""Data augmentation, compiled into the training program so that it runs on any target.

Geometric transforms compose into one grid sample, which also applies to targets that are maps. Photometric ones follow,
and change only the input. A 1-D signal is treated as an image of one row, and a volume as a stack of images.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgen.errors import Error
from convgen.graph.builder import Builder
from convgen.graph.expr import CHANNEL, Expr, Operand, as_expr, floor, select
from convgen.graph.network import AUGMENTING, PARTNER, Objective, noise, step_input
from convgen.graph.primitives import GridSample, Input
from convgen.graph.tensor import Origin, Shape, Tensor, copies_reading
from convgen.layers.arguments import (
    PerAxis,
    StatementError,
    format_shape,
)
from convgen.layers.context import Mask
from convgen.layers.coordinates import Keypoints, Motion, Point
from convgen.layers.losses import Form, Loss
from convgen.layers.signature import Call

_AXES = ("slice", "row", "column")
BOX = ("box_share", *(f"{end}_{axis}" for axis in _AXES for end in ("first", "last")))
_MIXING_INPUTS = {name: step_input(name) for name in ("blend", *BOX)}
_FIRST_STREAM = 2**20  # of random numbers; dropout layers use the streams below it
_MAX_PIXELS = 2**23  # up to here, float32 represents every pixel's centre exactly


class InputScaling(NamedTuple):
    mean: Tensor
    std: Tensor


@dataclass
class Augmenter:
    """The `augment` lines for one input shape. A geometric transform maps an output point to its source point."""

    shape: tuple[int, ...]
    build: Builder = field(default_factory=lambda: Builder(Origin("augment")))
    geometric: list[Callable[[Expr, Expr], Point]] = field(default_factory=list)
    along_depth: list[Callable[[Expr], Expr]] = field(default_factory=list)  # the same for a volume's slices
    interpolates: bool = False
    keeps_targets: bool = False
    keypoints: Keypoints | None = None  # how flat targets are coordinates
    photometric: list[Callable[[Tensor, InputScaling], Expr]] = field(default_factory=list)
    mixers: dict[str, Callable[[np.random.Generator], dict[str, float]]] = field(default_factory=dict)  # by their lines
    masks: list[Mask] = field(default_factory=list)  # which the layers that make features of sound apply
    _streams: Iterator[int] = field(default_factory=lambda: count(_FIRST_STREAM))

    def height_width(self, name: str) -> tuple[int, int]:
        if len(self.shape) == 1:
            message = f"`{name}` needs an image or a signal, but the input is flat"
            raise StatementError(message, "give the input its shape, as in `input 1x28x28; flatten`")
        height, width = (1, *self.shape[1:])[-2:]
        return height, width

    @property
    def depth(self) -> int:
        return self.shape[1] if len(self.shape) == 4 else 1

    def moves(self, shape: tuple[int, ...]) -> bool:
        """Whether an input or a target of this shape is a map that geometric transforms apply to."""
        return len(shape) == len(self.shape) and prod(shape[1:]) > 1

    def per_axis(self, name: str, size: PerAxis, row: int) -> tuple[int, ...]:
        """A size as (z, y, x). `row` stands for the axes that the input lacks."""
        rank = len(self.shape) - 1
        sizes = (size,) * rank if isinstance(size, int) else size
        if len(sizes) != rank:
            message = f"`{name}` has {len(sizes)} sizes for an input of {format_shape(self.shape)}"
            raise StatementError(message, "give one number")
        return (row, row, *sizes)[-3:]

    def uniform(self, low: Operand, high: Operand) -> Expr:
        return noise(next(self._streams)) * (high - low) + low

    def per_sample(self, value: Expr, identity: float, role: str) -> Tensor:
        """A random parameter. Steps outside a training run get `identity`, which leaves the sample unchanged."""
        return self.build.map(select(AUGMENTING > 0, value, identity), role)

    def grid(self, shape: Shape) -> list[Expr]:
        """The centres of a map's pixels as (z, y, x), or as (y, x) unless the input is a volume.

        They are laid out along the channel axis, which kernels vectorise.
        """
        if shape.pixels > _MAX_PIXELS:
            raise Error(f"`augment` transforms at most {_MAX_PIXELS:,} pixels, not {shape.pixels:,}. Use tiles")
        rest: Expr = self.build.map(CHANNEL, "pixel", Shape((), shape.pixels, batched=False))
        centres, sizes = [], shape.spatial_in(len(self._sides))
        for axis, (size, side) in enumerate(zip(sizes, self._sides, strict=True)):
            step = prod(sizes[axis + 1 :])
            index = floor((rest + 0.5) / step) if step > 1 else rest
            rest -= index * step
            centres.append(self.build.map((index - (size - 1) / 2) * (side / size), _AXES[axis - len(sizes)]))
        return [*centres]

    @property
    def _sides(self) -> tuple[int, ...]:
        return (1, *self.shape[1:])[-max(2, len(self.shape) - 1) :]

    def mixing_inputs(self, random: np.random.Generator | None) -> dict[str, float]:
        """One step's inputs for `mixup` or `cutmix`, of which it takes one. All zeros mix nothing."""
        mixers = list(self.mixers.values())
        return dict.fromkeys(_MIXING_INPUTS, 0.0) | (mixers[random.integers(len(mixers))](random) if random else {})

    def pasted(self, own: Tensor, partner: Tensor) -> Expr:
        """With the partner's pixels in `cutmix`'s box."""
        if "cutmix" not in self.mixers:
            return own
        inside: Expr = as_expr(1)
        for axis, position in zip(_AXES[::-1], self.grid(own.shape)[::-1], strict=False):
            first, last = _MIXING_INPUTS[f"first_{axis}"], _MIXING_INPUTS[f"last_{axis}"]
            inside = select(position > first, select(position < last, inside, 0), 0)
        shape = replace(own.shape, channels=1)
        mask = self.build.map(inside, "cutmix_mask", Shape((), shape.pixels))
        return select(self.build.reshape(mask, shape) > 0, partner, own)

    def _source_of(self, y: Expr, x: Expr) -> Point:
        for transform in reversed(self.geometric):
            y, x = transform(y, x)
        return y, x

    def moved(self, targets: Tensor, loss: Loss, output_shape: tuple[int, ...]) -> Tensor:
        """Targets that are coordinates go where their pixels do. Others stay as they are."""
        are_keypoints = self.keypoints and self.keypoints.applies_to(loss, output_shape)
        if not self.geometric or not (are_keypoints or loss.form is Form.BOXES):
            return targets
        motion = Motion(self.build, self._source_of, self.height_width("augment"))
        return motion.keypoints(targets, self.keypoints, loss.ignore) if self.keypoints else motion.boxes(targets)

    def warp(self, source: Tensor, interpolate: bool) -> Tensor:
        if not self.geometric:
            return source
        build, shape = self.build, source.shape
        *z, y, x = self.grid(shape)
        y, x = self._source_of(y, x)
        for move in reversed(self.along_depth):
            z = [*map(move, z)]
        axes = zip((*z, y, x), shape.spatial_in(len(self._sides)), self._sides, "zyx"[-len(self._sides) :], strict=True)
        places = tuple(
            build.map(place * (size / side) + (size - 1) / 2, f"source_{letter}", Shape((), shape.pixels))
            for place, size, side, letter in axes
            if len(self.shape) > 2 or letter == "x"
        )
        sample = GridSample(source, places, interpolate and self.interpolates)
        return build.tensor(shape, sample, f"warped_{source.role}")


def augmenter_for(calls: Sequence[Call], shape: tuple[int, ...]) -> Augmenter:
    aug = Augmenter(shape)
    for call in calls:
        call(aug)
    return aug


class AugmentedInput(NamedTuple):
    raw: Tensor
    shape: tuple[int, ...]
    scaling: InputScaling


def augmented(
    aug: Augmenter, inputs: Sequence[AugmentedInput], loss: Loss, output_shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[Tensor, Tensor], Objective | None]:
    """Maps the input and target tensors to their augmented replacements, and gives the objective of mixed samples.

    Inputs and targets with as many axes as `aug.shape` move together. Only inputs of that very shape change colour.
    """
    build, new, mixed = aug.build, {}, {}
    blend, box_share = _MIXING_INPUTS["blend"], _MIXING_INPUTS["box_share"]

    def partner_of(own: Tensor, role: str) -> Tensor:
        assert isinstance(own.op, Input)
        return build.tensor(own.shape, Input(PARTNER + own.op.name), role)

    def sample_from(raw: Tensor, like: AugmentedInput) -> Tensor:
        sample = aug.warp(raw, interpolate=True) if aug.moves(like.shape) else raw
        for transform in aug.photometric if like.shape == aug.shape else ():
            sample = build.map(transform(sample, like.scaling))
        return sample

    for each in inputs:
        new[each.raw] = own = sample_from(each.raw, each)
        if aug.mixers:
            partner = sample_from(partner_of(each.raw, "partner"), each)
            sample, share = (aug.pasted(own, partner), blend) if aug.moves(each.shape) else (own, blend + box_share)
            new[each.raw] = build.map(sample + (partner - sample) * share, "mixed")
    for name, part in loss.by_output.items():
        targets, moves = part.targets, aug.moves(shape := output_shapes[name]) and part.form is not Form.BOXES
        interpolates = part.form is not Form.CLASSES and part.ignore is None
        new[targets] = aug.warp(targets, interpolates) if moves else aug.moved(targets, part, shape)
        if aug.mixers:
            others = partner_of(targets, "partner_target")
            new[others] = aug.warp(others, interpolates) if moves else aug.moved(others, part, shape)
            if moves:
                new[targets] = build.map(aug.pasted(new[targets], new[others]), "mixed_target")
            mixed[name] = _mixed(part.objective, targets, others, blend if moves else blend + box_share)
    return {old: tensor for old, tensor in new.items() if tensor is not old}, Objective.sum_of(mixed) if mixed else None


def _mixed(objective: Objective, targets: Tensor, others: Tensor, share: Expr) -> Objective:
    """The mean of the objectives for both samples' targets, weighed by their shares."""
    changed = copies_reading(objective.metrics.values(), {targets: others})
    metrics: dict[str, Any] = {
        name: Builder(own.origin).map(own * (1 - share) + changed[own] * share, f"mixed_{name}")
        for name, own in objective.metrics.items()
        if changed[own] is not own
    }
    return replace(objective, **metrics)
