"""Prints a layer with its arguments."""

from dataclasses import dataclass
from typing import Any

from convgen.importers.layer_specs import LayerSpec
from convgen.layers import LAYERS
from convgen.layers.arguments import format_shape
from convgen.layers.formulas import formula_text
from convgen.layers.signature import REQUIRED

WIDTHS = ("filters", "units")
_PER_AXIS = ("kernel", "size", "stride", "dilation", "pad", "output_pad", "factor", "margins")
_BARE = (("upsample", "factor"), ("crop", "size"), ("slice", "stop"))  # optional, but written without a key


@dataclass
class Statement:
    """A layer, or a call of a block."""

    text: str
    inputs: tuple[LayerSpec, ...]
    output: LayerSpec
    kind: str = "block"


def _text(value: Any, name: str = "") -> str:
    if name == "formula":  # a template for the names of its inputs
        return f"({formula_text(value, '{{{}}}'.format)})"
    if isinstance(value, tuple):
        if name == "frozen" and len(value) == 1:
            return _text(value[0])
        if name in _PER_AXIS and len(set(value)) == 1 and not isinstance(value[0], tuple):
            return _text(value[0])
        if all(isinstance(each, int) for each in value) and name not in ("", "order"):
            return format_shape(value)
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")
    return str(value).lower()


def argument_texts(layer: LayerSpec) -> dict[str, str]:
    """The text of each argument, defaults included."""
    parameters = (each for each in LAYERS[layer.kind].parameters if not each.variadic)
    return {each.name: _text(layer.arguments.get(each.name, each.default), each.name) for each in parameters}


def fixed_arguments(layer: LayerSpec) -> tuple[tuple[str, str], ...]:
    """Formulas, and options with no value. A block's parameter cannot stand for those."""
    values = argument_texts(layer).items()
    return tuple((name, text) for name, text in values if name == "formula" or (text == "none" and name != "stride"))


def statement_of(layer: LayerSpec, values: dict[str, str]) -> Statement:
    words = [kind := layer.kind]
    for parameter in LAYERS[kind].parameters:
        text = values.get(parameter.name)
        if text and (parameter.default is REQUIRED or text != _text(parameter.default)):
            bare = parameter.default is REQUIRED or (kind, parameter.name) in _BARE
            words.append(text if bare else f"{parameter.name}={text}")
    return Statement(" ".join(words), layer.inputs, layer, kind)
