"""Runs a fully convolutional model on a photo of any size.

A large photo is cut into tiles that overlap by more than an output sees, so the result has no seams, memory stays
small, and a few builds serve photos of every size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise, product
from math import ceil, lcm

import numpy as np

from convgen.errors import Error
from convgen.language import Definition, parse_model
from convgen.layers.arguments import dimensions
from convgen.model import Model
from convgen.report.summary import rows_of
from convgen.runtime.engine import Array
from convgen.training.learner import Learner

_TILE_SIDES = (64, 256, 512)  # a model that sees far takes a multiple of them
_BUILDS_KEPT = 9


@dataclass(frozen=True)
class _Axis:
    """Lengths are in pixels of the input."""

    declared: int
    grid: int  # a shift by so much moves every layer's output by whole cells
    zoom: Fraction  # output cells to a pixel
    overlap: int | None  # None where an output depends on the whole photo

    def fitting(self, length: int) -> int:
        """The next length that the strides divide as they divide the declared one."""
        return length + (self.declared - length) % self.grid

    def tiles(self, length: int) -> tuple[int, list[int]]:
        """Their length and their starts, for a fitting length."""
        if self.overlap is None:
            return length, [0]
        times = ceil(4 * self.overlap / _TILE_SIDES[-1])
        sides = [self.fitting(side * times) for side in _TILE_SIDES]
        side = max((side for side in sides if 2 * self.overlap <= side <= length), default=length)
        step = max((side - self.overlap) // self.grid, 1) * self.grid
        return side, [*range(0, length - side, step), length - side]

    def shares(self, starts: list[int], outputs: int) -> list[tuple[slice, slice]]:
        """For each tile of so many output cells, its part of the whole output, and that part of its own."""
        offsets = [int(start * self.zoom) for start in starts]
        cuts = [0, *((first + outputs + second) // 2 for first, second in pairwise(offsets)), offsets[-1] + outputs]
        return [(slice(a, b), slice(a - at, b - at)) for at, (a, b) in zip(offsets, pairwise(cuts), strict=True)]


class AnySize:
    """Raises `Error` for a model that takes only its declared size."""

    def __init__(self, model: Model) -> None:
        self._model, definition = model, model.definition
        self._learner = lru_cache(_BUILDS_KEPT)(self._new_learner)
        if len(definition.input_shape) != 3 or len(definition.output_shape) != 3:
            raise Error("it does not turn an image into an image")
        field = next(row.field for row in rows_of(definition) if row.layer.name == definition.output.name)
        axes = []
        for number, size in enumerate(definition.input_shape[1:]):
            gaps = _gaps(definition, number)
            grid = lcm(*(gap.numerator for gap in gaps.values()))
            gap = gaps[definition.output.name]
            lost = size - gap * definition.output_shape[1 + number]
            # Twice the field, as the padding may lie all on one side.
            overlap = ceil(max(2 * field[number][0], field[number][0] + lost)) + grid if field else None
            axes.append(_Axis(size, grid, 1 / gap, overlap))
        self._axes = tuple(axes)
        self._check_growth()

    def run(self, photo: Array, finish: Callable[[Learner, Array], Array]) -> Array:
        """`finish` takes a batch of one tile to a batch of one result, whose last two axes are rows and columns."""
        margins = [axis.fitting(size) - size for axis, size in zip(self._axes, photo.shape[1:], strict=True)]
        if any(margins):
            photo = np.pad(photo, [(0, 0), *((0, margin) for margin in margins)], "edge")
        (height, tops), (width, lefts) = map(_Axis.tiles, self._axes, photo.shape[1:])
        learner = self._learner(height, width)
        rows, columns = map(_Axis.shares, self._axes, (tops, lefts), learner.output_shape[1:])
        size, whole = (rows[-1][0].stop, columns[-1][0].stop), np.empty(0)
        for (top, row), (left, column) in product(zip(tops, rows, strict=True), zip(lefts, columns, strict=True)):
            (tile,) = finish(learner, photo[None, :, top : top + height, left : left + width].copy())
            if not whole.size:
                whole = np.empty((*tile.shape[:-2], *size), tile.dtype)
            whole[..., row[0], column[0]] = tile[..., row[1], column[1]]
        kept = [
            length - int(margin * axis.zoom) for length, margin, axis in zip(size, margins, self._axes, strict=True)
        ]
        return whole[..., : kept[0], : kept[1]]

    def _check_growth(self) -> None:
        definition = self._model.definition
        try:
            larger = self._resized(*(axis.declared + 2 * axis.grid for axis in self._axes))
        except Error:
            raise Error("one of its layers has a fixed size") from None
        sizes = zip(definition.output_shape[1:], self._axes, strict=True)
        grows = larger.output_shape[1:] == tuple(size + 2 * axis.grid * axis.zoom for size, axis in sizes)
        if not grows or [each.shape for each in larger.variables] != [each.shape for each in definition.variables]:
            raise Error("one of its layers has a fixed size")

    def _resized(self, height: int, width: int) -> Definition:
        definition, saved = self._model.definition, self._model.provenance
        span, text = definition.layers[0].span, definition.text
        line = f"input {dimensions((definition.input_shape[0], height, width))}"
        text = text[: span.start] + line + text[span.end :]
        return parse_model(text, definition.path, lets=saved.lets, overrides={**saved.settings, "batch": 1})

    def _new_learner(self, height: int, width: int) -> Learner:
        original = self._model.learner
        learner = Learner(self._resized(height, width), original.target, original.options.threads)
        learner.class_labels, tensors = original.class_labels, self._model.tensors()
        learner.write({variable: tensors[variable.name] for variable in learner.saved_variables})
        return learner


def _gaps(definition: Definition, axis: int) -> dict[str, Fraction]:
    """For each layer, the pixels between two of its cells."""
    gaps: dict[str, Fraction] = {}
    for layer in definition.layers:
        sources = [gaps[name] for name in layer.inputs if name in gaps] if layer.inputs else [Fraction(1)]
        if like := layer.kind == "upsample" and layer.arguments["like"]:
            gaps[layer.name] = gaps.get(like.name, Fraction(1))
        elif layer.output.spatial:
            stride = Fraction(layer.slides[axis].stride).limit_denominator(1000) if len(layer.slides) == 2 else 1
            gaps[layer.name] = next(iter(sources), Fraction(1)) * stride
    return gaps
