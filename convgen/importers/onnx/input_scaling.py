"""What a graph expects of its inputs, by its metadata or its user. That composes with the graph's own scaling."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import DTypeLike

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.onnx.graph import CLASS_NAMES_KEY, SCHEMA_KEY
from convgen.graph.network import Array
from convgen.importers.layer_specs import Shape
from convgen.language import Definition, Scaling, parse_model

_BYTE_SIZED = 10  # a mean or std above this implies pixels from 0 to 255
_MAX_ROUNDING = 1e-4  # of the mean, relative to std
_ZERO_TO_ONE = Scaling(std=(255.0,))
_PIXEL_RANGES = {
    "nominalrange_0_255": Scaling(),
    "normalized_0_1": _ZERO_TO_ONE,
    "normalized_1_1": Scaling(mean=(127.5,), std=(127.5,)),
    "nominalrange_16_235": Scaling(mean=(-16 * 255 / 219,), std=(255 / 219,)),
}


@dataclass(frozen=True)
class InputScaling:
    """`(x - mean) / std`, with a value for each channel."""

    mean: Array
    std: Array

    @staticmethod
    def of(scaling: Scaling, channels: int) -> "InputScaling":
        return InputScaling(np.broadcast_to(scaling.mean, channels), np.broadcast_to(scaling.std, channels))

    @property
    def is_identity(self) -> bool:
        return not self.mean.any() and bool((self.std == 1).all())

    @property
    def white(self) -> float | None:
        """The value of a white pixel, if the mean and std imply one."""
        if _BYTE_SIZED < max(self.mean.max(), self.std.max()) <= 256:
            return 255
        is_unit = self.mean.min() >= 0 and self.mean.max() < 1 and self.std.min() > 0 and self.std.max() <= 1
        return 1 if is_unit and not self.is_identity else None

    def times(self, factor: float) -> "InputScaling":
        """For inputs that are `factor` times as large."""
        return InputScaling(self.mean * factor, self.std * factor)

    def then(self, inner: "InputScaling") -> "InputScaling":
        return InputScaling(self.mean + inner.mean * self.std, self.std * inner.std)

    def is_close(self, other: "InputScaling") -> bool:
        """Equal within 1% of std, as published values are rounded."""
        return bool((np.maximum(abs(self.mean - other.mean), abs(self.std - other.std)) <= 0.01 * self.std).all())

    def tensors(self, layer: str, precision: DTypeLike) -> dict[str, Array]:
        """A mean that `precision` would round stays in float64."""
        with np.errstate(over="ignore"):
            mean, std = self.mean.astype(precision), self.std.astype(precision)
        if not np.isfinite([mean, std]).all() or not std.all():
            raise Error(f"that scaling is past what {std.dtype} holds")
        is_rounded = (abs(mean - self.mean) > _MAX_ROUNDING * abs(std)).any()
        return {f"{layer}.mean": self.mean.copy() if is_rounded else mean, f"{layer}.std": std}

    def __str__(self) -> str:
        def listed(values: Array) -> str:
            texts = [f"{value + 0:.6g}" for value in values[:4]] + ["..."] * (len(values) > 4)
            return texts[0] if (values == values[0]).all() else f"[{', '.join(texts)}]"

        return f"mean={listed(self.mean)} std={listed(self.std)}"


def is_image(shape: Shape) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 1


def stated_scaling(
    text: str, definition: Definition, white: float | None, *, is_bgr: bool
) -> tuple[InputScaling, float | None]:
    """Parses `--normalize`. Also returns the model's value for a white pixel, if that follows from it.

    For an image model, numbers for pixels from 0 to 1 are converted to its pixel range. Other models keep the numbers.
    """
    stated = parse_model(definition.text, definition.path, overrides={"normalize": text}).settings.normalize
    if stated.learn:
        raise Error('--normalize must say how the inputs were scaled: none, imagenet or "mean=[...] std=[...]"')
    shape, has_numbers = definition.input_shape, "mean" in text.lower() or "std" in text.lower()
    scaling = InputScaling.of(stated, shape[0])
    if scaling.is_identity:
        if has_numbers and is_image(shape) and not white:
            raise Error(
                "mean=0 std=1 may be for pixels from 0 to 1, or from 0 to 255. "
                'Write --normalize "std=255" for the first, or --normalize none for the second'
            )
        return scaling, white
    if not has_numbers:  # imagenet
        return scaling.times((white or 255) / 255), white or 255
    if is_bgr:
        scaling = InputScaling(scaling.mean[::-1], scaling.std[::-1])
    if scaling.white == 1:
        white = white or (255 if is_image(shape) else 1)
        return scaling.times(white), white
    return scaling, white or scaling.white


def composed(outer: InputScaling, own: InputScaling, shape: Shape, white: float) -> InputScaling:
    """The preprocessing `outer`, then the graph's scaling `own`. `white` is the model's value for a white pixel."""
    if outer.is_identity or outer.is_close(own):
        return own
    if is_image(shape) and own.white:
        in_same_units = own.times(white / own.white)
        only_converts = InputScaling(np.zeros(1), np.full(1, white / own.white))
        if outer.is_close(in_same_units) or outer.is_close(only_converts):
            return in_same_units
        if own.white == 1 or outer.std.max() > _BYTE_SIZED * white / 255:
            problem = f"the graph scales its input itself, by {own}, so it would be scaled twice"
            raise Error(f"{problem}. Leave out --normalize")
    return outer.then(own)


@dataclass(frozen=True)
class Metadata:
    """What a file says of the model's data: convgen's keys, Ultralytics', and ONNX's own for images."""

    schema: Schema
    scaling: Scaling | None = None  # the preprocessing that the graph expects, for pixels from 0 to 255
    is_bgr: bool = False
    is_from_convgen: bool = False  # then the graph includes all of the model's input scaling

    @staticmethod
    def of(model: onnx.ModelProto) -> "Metadata":
        entries = {str(each.key).lower(): str(each.value) for each in model.metadata_props}
        if SCHEMA_KEY in entries:
            return Metadata(Schema.from_json(entries[SCHEMA_KEY]), is_from_convgen=True)
        schema = Schema(class_names=_names(entries.get(CLASS_NAMES_KEY, "")) or _names(entries.get("names", "")))
        if entries.get("author", "").lower() == "ultralytics":
            is_classifier = entries.get("task") == "classify"
            return Metadata(replace(schema, resize="crop") if is_classifier else schema, _ZERO_TO_ONE)
        scaling = _PIXEL_RANGES.get(entries.get("image.nominalpixelrange", "").lower())
        return Metadata(schema, scaling, entries.get("image.bitmappixelformat", "").lower() == "bgr8")


def _names(text: str) -> tuple[str, ...]:
    """Class names from a list, or a dict by class number, in JSON or Python syntax. Anything else gives none."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, OverflowError, MemoryError, RecursionError):
            names = parse(text)
            if isinstance(names, dict):
                by_number = {int(key): name for key, name in names.items()}
                names = [by_number[number] for number in range(len(names))]
            if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
                return tuple(map(str, names))
    return ()
