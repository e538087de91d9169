"""The features of sound stay floats: their range of power is far beyond int8's. The int8 graph starts behind them."""

from collections.abc import Mapping
from typing import Any

from convgen.backends.int8.library import Library
from convgen.errors import Error
from convgen.graph.quantized import QuantizedGraph
from convgen.language import Definition
from convgen.language.front_end import Division, divided
from convgen.state.model_state import ModelState


def divided_for_int8(definition: Definition) -> Division | None:
    """None for a model that computes no features of sound."""
    if not any(layer.output.front_end and layer.inputs for layer in definition.layers):
        return None
    if definition.has_several:
        raise Error(f"cannot quantise {definition.name}: a model of sound may have only one input and one output")
    if not (division := divided(definition)):
        raise Error(f"cannot quantise {definition.name}: all of it must follow from one `melspectrogram` or `mfcc`")
    if not division.front_end.db:
        raise Error(f"cannot quantise {definition.name}: int8 cannot hold powers. Give its `melspectrogram` `db=true`")
    return division


class SoundLibrary(Library):
    """It takes samples, and computes their features for the graph."""

    def __init__(self, graph: QuantizedGraph, division: Division, threads: int) -> None:
        super().__init__(graph, threads)
        self._features = ModelState(division.features, "cpu", threads)

    def run(self, inputs: Any) -> Any:
        return super().run(self._features.predict(inputs["inputs"] if isinstance(inputs, Mapping) else inputs))
