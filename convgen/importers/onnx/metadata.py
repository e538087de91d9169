"""What an ONNX file's metadata says of the model's data: convgen's keys, Ultralytics', and ONNX's own for images."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx

from convgen.data.schema import Schema
from convgen.exporters.onnx.graph import CLASS_NAMES_KEY, SCHEMA_KEY
from convgen.language import Scaling

_ZERO_TO_ONE = Scaling(std=(255.0,))
_PIXEL_RANGES = {
    "nominalrange_0_255": Scaling(),
    "normalized_0_1": _ZERO_TO_ONE,
    "normalized_1_1": Scaling(mean=(127.5,), std=(127.5,)),
    "nominalrange_16_235": Scaling(mean=(-16 * 255 / 219,), std=(255 / 219,)),
}


@dataclass(frozen=True)
class Metadata:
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
        with suppress(ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
            names = parse(text)
            if isinstance(names, dict):
                by_number = {int(key): name for key, name in names.items()}
                names = [by_number[number] for number in range(len(names))]
            if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
                return tuple(map(str, names))
    return ()
