"""What an export records of the layers that ONNX has no operator for, so that `convgen import` takes them back."""

import json
from typing import Any

from convgen.language import Definition, Layer

OWN_LAYERS_KEY = "convgen.layers"


def own_layers(definition: Definition) -> dict[str, str]:
    """The file's metadata: each sound's rate and features, and a detector's thresholds."""
    record: dict[str, Any] = {}
    for layer in (each for each in definition.inputs.values() if each.output.rate):
        features = {each.name: _statement(each) for each in _features(definition, layer)}
        record.setdefault("sounds", {})[layer.name] = {"rate": layer.output.rate, "features": features}
    if detector := definition.detector:
        record["detect"] = {"conf": detector.conf, "iou": detector.iou}
    return {OWN_LAYERS_KEY: json.dumps(record)} if record else {}


def _features(definition: Definition, layer: Layer) -> list[Layer]:
    """The layers behind `layer` that compute features, as far as nothing else reads what lies in front of them."""
    readers = [each for each in definition.layers if layer.name in each.inputs]
    is_output = any(each.name == layer.name for each in definition.outputs.values())
    if is_output or definition.settings.tta or [each.kind for each in readers] not in (["melspectrogram"], ["mfcc"]):
        return []
    return [*readers, *_features(definition, *readers)]


def _statement(layer: Layer) -> str:
    options = (f"{name}={str(value).lower()}" for name, value in layer.arguments.items() if value is not None)
    return " ".join([layer.kind, *options])
