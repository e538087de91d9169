"""Runs a model that outputs a map on whole images, at its own scale or at theirs, and says where the outputs lie."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import pairwise, product, starmap
from math import ceil, prod

import numpy as np

from convgen.api import Model
from convgen.data.readers.errors import past_bad_images
from convgen.data.readers.images.files import image_size, whole_pages
from convgen.data.readers.images.loader import streamed_images
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.schema import ModelSpec
from convgen.errors import Error, as_error
from convgen.graph.named import SOLE
from convgen.language import Definition, parse_model
from convgen.layers.arguments import format_shape
from convgen.prediction.inference import Predictor, outputs_of
from convgen.prediction.tiling import AxisTiler, Placement, Tiles
from convgen.quantization.state import Int8State
from convgen.report.receptive_fields import strides_of
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState
from convgen.util.arithmetic import ceil_div

_TILE_SIDES = (64, 256, 512)  # few, so that images of many sizes share builds
_TILE_VALUES = 1 << 25  # limits a tile's largest activation, unless the smallest tile exceeds it
_BUILDS_KEPT = 9


@dataclass(frozen=True)
class ImageOutputs:
    name: str
    tiles: Iterable[Array]  # computed lazily, in row-major order
    axes: Sequence[Placement]


def _crop(image: Array, starts: Sequence[int], size: Sequence[int]) -> Array:
    return image[:, *(slice(start, start + length) for start, length in zip(starts, size, strict=True))]


class FullSizeRunner:
    """Runs a fully convolutional model at any size, with the same result as the model built at that size.

    Raises `Error` for a model that takes only its declared size.
    """

    def __init__(self, model: Model) -> None:
        self._model, definition = model, model.definition
        self._state, self._placement = lru_cache(_BUILDS_KEPT)(self._new_state), cache(AxisTiler.placement)
        if len(definition.input_shape) != 3 or len(definition.output_shape) != 3:
            raise Error("it does not turn an image into an image")
        values = max(prod(layer.shape) for layer in definition.layers) / prod(definition.input_shape[1:])
        sides = [side for side in _TILE_SIDES if side**2 * values <= _TILE_VALUES] or _TILE_SIDES[:1]
        self._tilers = [AxisTiler(definition, axis, self._resized, sides) for axis in (0, 1)]
        if not self._is_fully_convolutional():
            raise Error("one of its layers has a fixed size")

    def outputs(self, name: str, image: Array, *, on_image: bool) -> ImageOutputs:
        placement = partial(self._placement, on_image=on_image, always_pads=self._model.schema.version == 1)
        hint = f"That is for {name} at its own size. --no-full-size scales it to the model's"
        with as_error(lambda error: f"{error}\n{hint}", Error):
            axes = [*map(placement, self._tilers, image.shape[1:])]
            state = self._state(*(each.tiles.length for each in axes))

        def output(starts: tuple[int, ...]) -> Array:
            tile = _crop(image, starts, state.input_shape[1:])
            missing = [(0, full - there) for full, there in zip(state.input_shape, tile.shape, strict=True)]
            return np.asarray(outputs_of(state, np.pad(tile, missing, "edge")[None], lambda _: name)[SOLE][0])

        return ImageOutputs(name, map(output, product(*(each.tiles.starts for each in axes))), axes)

    def _is_fully_convolutional(self) -> bool:
        definition = self._model.definition
        axes = [*zip(definition.input_shape[1:], definition.output_shape[1:], self._tilers, strict=True)]
        try:
            larger = self._resized(*(pixels + 2 * axis.period for pixels, _, axis in axes))
        except Error:
            return False
        grows = larger.output_shape[1:] == tuple(outputs + 2 * axis.period / axis.stride for _, outputs, axis in axes)
        return grows and [each.shape for each in larger.variables] == [each.shape for each in definition.variables]

    def _resized(self, *size: int) -> Definition:
        definition, saved = self._model.definition, self._model.provenance
        span, text = definition.layers[0].span, definition.text
        text = f"{text[: span.start]}input {format_shape((definition.input_shape[0], *size))}{text[span.end :]}"
        overrides = {**saved.settings, "batch": 1, "augment": ""}
        return parse_model(text, definition.path, lets=saved.lets, overrides=overrides)

    def _new_state(self, *size: int) -> ModelState:
        original = self._model.state
        definition, threads = self._resized(*size), original.options.threads
        if isinstance(original, Int8State):
            state: ModelState = Int8State(definition, original.rounding, threads)
        else:
            state = ModelState(definition, original.target, threads, rounds_on_cpu=original.rounds_on_cpu)
        state.set_class_labels(original.class_labels)
        tensors = self._model.tensors()
        state.write({variable: tensors[variable.name] for variable in state.saved_variables})
        return state


class ImageRunner:
    """A mask gets its image's size. So does any other map, times the factor by which the model enlarges its input.

    At full size, only masks are resized, and those only with `on_image`.
    """

    def __init__(
        self, predictor: Predictor, spec: ModelSpec, full_size: FullSizeRunner | None, *, on_image: bool, is_mask: bool
    ):
        self._predictor, self._spec, self._full_size = predictor, spec, full_size
        self._on_image, self._is_mask = on_image, is_mask
        self._definition = predictor.model.state.definition

    def outputs(self, paths: list[str]) -> Iterator[ImageOutputs]:
        transform = ImageTransform.of_inputs(self._spec, paths[0])
        if not self._full_size and transform.resize != "crop":
            return self._single_view(paths, transform)
        images = past_bad_images(whole_pages(path, transform, self._scaled_size) for path in paths)
        return starmap(partial(self._at_full_size, self._full_size) if self._full_size else self._in_crops, images)

    def _at_full_size(self, full_size: FullSizeRunner, name: str, image: Array) -> ImageOutputs:
        _, rows, columns = image.shape
        self._predictor.check_units(image[None, :, :: rows // 64 + 1, :: columns // 64 + 1], name)
        return full_size.outputs(name, image, on_image=self._on_image and self._is_mask)

    def _scaled_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The size to read a whole image at: its own, or the one at which its centre crop fills the model's input."""
        sides = zip(self._spec.input_shape[1:], size, strict=True)
        scale = 1 if self._full_size else max(side / length for side, length in sides)
        return tuple(round(length * scale) for length in size)

    def _single_view(self, paths: list[str], transform: ImageTransform) -> Iterator[ImageOutputs]:
        for names, _, outputs in self._predictor.predicted(streamed_images(paths, transform)):
            yield from map(partial(self.placed, transform=transform), names, outputs)

    def placed(self, name: str, output: Array, transform: ImageTransform) -> ImageOutputs:
        """The output for an image that was seen whole."""
        size = image_size(name)
        *_, margins = transform.placement(*size[::-1])
        axes = [
            self._placement(axis, size[axis], before, transform.input_size[axis] - after, [0])
            for axis, (before, after) in enumerate(margins)
        ]
        return ImageOutputs(name, [output], axes)

    def _in_crops(self, name: str, image: Array) -> ImageOutputs:
        """Covers the image with crops at the scale of training's centre crop. They overlap by half."""
        size, crop, scaled = image_size(name), self._spec.input_shape[1:], image.shape[1:]
        axes = []
        for axis, (side, length) in enumerate(zip(crop, scaled, strict=True)):
            starts = np.unique(np.linspace(0, length - side, 2 * ceil((length - side) / side) + 1).astype(int))
            axes.append(self._placement(axis, size[axis], 0, length, starts.tolist()))
        corners = [*product(*(each.tiles.starts for each in axes))]
        batch = self._predictor.model.state.options.batch
        batches = (corners[at : at + batch] for at in range(0, len(corners), batch))
        crops = (np.stack([_crop(image, corner, crop) for corner in some]) for some in batches)
        results = self._predictor.predicted(([name] * len(each), each) for each in crops)
        return ImageOutputs(name, (output for _, _, outputs in results for output in outputs), axes)

    def _placement(self, axis: int, pixels: int, start: int, stop: int, starts: Sequence[int]) -> Placement:
        """The image's `pixels` lie from `start` to `stop` of the model's input, or of its crops at `starts`."""
        side, outputs = self._definition.input_shape[1 + axis], self._definition.output_shape[1 + axis]
        border = _uncovered_border(self._definition, axis)
        zoom = outputs / (side - 2 * border)
        offsets = [each * zoom for each in starts]
        tiles = Tiles(side, starts, offsets, [(left + right + outputs) / 2 for left, right in pairwise(offsets)])
        pixels = pixels if self._is_mask else round(pixels * max(zoom, 1))
        return Placement(pixels, (start - border) * zoom, (stop - border) * zoom, tiles)


def _uncovered_border(definition: Definition, axis: int) -> float:
    """The pixels at each end of the input that have no output, as after convolutions with no padding.

    An output whose size is the input's divided by an integer covers all of it, as its targets do in training.
    """
    side, outputs = definition.input_shape[1 + axis], definition.output_shape[1 + axis]
    factor = max(round(side / outputs), 1)
    if outputs >= side or outputs in (side // factor, ceil_div(side, factor)):
        return 0
    if any(layer.kind == "reshape" for layer in definition.layers):
        return 0
    return max(float(side - outputs * strides_of(definition, axis)[definition.output.name]) / 2, 0)
