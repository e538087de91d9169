"""Runs a fully convolutional model on a photo of any size, with the result of the model built at that size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import product, starmap
from math import ceil, prod

import numpy as np

from convgen.api import Model
from convgen.errors import Error
from convgen.language import Definition, parse_model
from convgen.layers.arguments import format_shape
from convgen.prediction.inference import outputs_of
from convgen.prediction.stitching import Placement
from convgen.prediction.tiling import Tiles, period_of, strides_of, tiles_of
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState

_TILE_SIDES = (64, 256, 512)  # a few, so that photos of many sizes share builds
_TILE_VALUES = 1 << 25  # in a tile's largest layer, unless the smallest tile has more
_BUILDS_KEPT = 9


class FullSizeRunner:
    """Raises `Error` for a model that takes only its declared size."""

    def __init__(self, model: Model) -> None:
        self._model, definition = model, model.definition
        self._state, self._tiles = lru_cache(_BUILDS_KEPT)(self._new_state), lru_cache(None)(self._new_tiles)
        if len(definition.input_shape) != 3 or len(definition.output_shape) != 3:
            raise Error("it does not turn an image into an image")
        self._size: tuple[int, ...] = definition.input_shape[1:]
        self._strides: list[dict[str, Fraction]] = [strides_of(definition, axis) for axis in range(2)]
        self._output_strides: list[Fraction] = [each[definition.output.name] for each in self._strides]
        sizes = zip(self._size, definition.output_shape[1:], self._output_strides, strict=True)
        # Pixels that have no output, as after convolutions with no padding.
        self._lost: list[Fraction] = [pixels - cells * stride for pixels, cells, stride in sizes]
        values = max(prod(layer.shape) for layer in definition.layers) / prod(self._size)
        self._sides = [side for side in _TILE_SIDES if side**2 * values <= _TILE_VALUES] or _TILE_SIDES[:1]
        self._check_growth()

    def placements(self, size: Sequence[int], *, on_photo: bool) -> list[Placement]:
        """For a result of the photo's own size, or else for the outputs as they are."""
        placements = []
        for axis, (length, stride, lost) in enumerate(zip(size, self._output_strides, self._lost, strict=True)):
            tiles, cells = self._tiles(axis, length)
            if on_photo:
                start = -float(lost / 2 / stride) if abs(lost) >= stride else 0
                placements.append(Placement(length, start, start + float(length / stride), tiles))
            else:
                kept = min(cells, ceil((length - min(lost, Fraction())) / stride))
                placements.append(Placement(kept, 0, kept, tiles))
        return placements

    def outputs(self, photo: Array, name: str) -> Iterator[Array]:
        """For each tile, row by row."""
        rows, columns = (self._tiles(axis, length)[0] for axis, length in enumerate(photo.shape[1:]))
        state = self._state(rows.length, columns.length)

        def output(top: int, left: int) -> Array:
            tile = photo[None, :, top : top + rows.length, left : left + columns.length]
            missing = [(0, full - there) for full, there in zip((1, *state.input_shape), tile.shape, strict=True)]
            outputs: Array = outputs_of(state, np.pad(tile, missing, "edge"), lambda _: name)[0]
            return outputs

        return starmap(output, product(rows.starts, columns.starts))

    def _new_tiles(self, axis: int, length: int) -> tuple[Tiles, int]:
        """Also gives the whole output's cells.

        The photo is padded where the model cannot be built for it or would give no output for its end, and for
        weights of version 1.
        """

        def resized(pixels: int) -> Definition:
            return self._resized(*(pixels if each == axis else size for each, size in enumerate(self._size)))

        stride, cells, padding = self._output_strides[axis], 0, 0
        with suppress(Error):
            cells = resized(length).output_shape[1 + axis]
        falls_short = length - cells * stride >= max(self._lost[axis], Fraction()) + stride
        if not cells or falls_short or self._model.schema.version == 1:
            padding = (self._size[axis] - length) % period_of(self._strides[axis])
            cells = resized(length + padding).output_shape[1 + axis] - int(padding / stride)
        return tiles_of(resized, axis, length + padding, self._strides[axis], self._sides), cells

    def _check_growth(self) -> None:
        definition, growths = self._model.definition, [2 * period_of(each) for each in self._strides]
        try:
            larger = self._resized(*(size + growth for size, growth in zip(self._size, growths, strict=True)))
        except Error:
            raise Error("one of its layers has a fixed size") from None
        sizes = zip(definition.output_shape[1:], growths, self._output_strides, strict=True)
        grows = larger.output_shape[1:] == tuple(size + growth / stride for size, growth, stride in sizes)
        if not grows or [each.shape for each in larger.variables] != [each.shape for each in definition.variables]:
            raise Error("one of its layers has a fixed size")

    def _resized(self, height: int, width: int) -> Definition:
        definition, saved = self._model.definition, self._model.provenance
        span, text = definition.layers[0].span, definition.text
        line = f"input {format_shape((definition.input_shape[0], height, width))}"
        text = text[: span.start] + line + text[span.end :]
        overrides = {**saved.settings, "batch": 1, "augment": ""}
        return parse_model(text, definition.path, lets=saved.lets, overrides=overrides)

    def _new_state(self, height: int, width: int) -> ModelState:
        original = self._model.state
        state = ModelState(self._resized(height, width), original.target, original.options.threads)
        state.class_labels, tensors = original.class_labels, self._model.tensors()
        state.write({variable: tensors[variable.name] for variable in state.saved_variables})
        return state
