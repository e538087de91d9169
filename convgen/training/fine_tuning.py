"""Computes a frozen backbone's features once, so that each epoch runs only the layers behind it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from convgen.data.arrays import rows_of
from convgen.data.split import Split
from convgen.graph.module import Graph
from convgen.graph.named import first, for_each, with_array_names
from convgen.graph.network import Kind
from convgen.graph.primitives import ByMode, Conv, Input, Stored
from convgen.graph.tensor import Tensor, ancestry, rewrite
from convgen.runtime.engine import Array, Samples
from convgen.state.model_state import ModelState
from convgen.state.time_slicer import TimeSlicer
from convgen.util.progress import bar
from convgen.util.system import installed_memory

_MEMORY_SHARE = 1 / 4  # that features may take
_LEAST_FROZEN_SHARE = 1 / 2  # of the forward pass. Below it, exchanging the head's state could cost more than is saved


class Head:
    """Runs graphs on a split's features. The model's own engine keeps the state, and lends it for each call."""

    def __init__(self, state: ModelState, graphs: Mapping[str, Graph], split: Split, features: list[Tensor]) -> None:
        self._state, self._split = state, split
        self._features = {f"features{number}": tensor for number, tensor in enumerate(features)}
        inputs = {tensor: replace(tensor, op=Input(name)) for name, tensor in self._features.items()}
        self._changes_state = any(graph.writes for graph in graphs.values())
        self._buffers = {whole: parts for whole, parts in state.module.state.items() if parts and self._changes_state}
        own = {name: _reading(graph, inputs) for name, graph in graphs.items()}
        self._engine = state.engine_for(own, buffers=self._buffers)
        parts = {part for each in self._buffers.values() for part in each}
        self._lent = [tensor for tensor in self._engine.interface.state if tensor not in parts]

    @staticmethod
    def of(state: ModelState, graphs: Mapping[str, Graph], split: Split) -> "Head | None":
        """None where features change from one epoch to the next, or are not worth keeping."""
        if state.settings.augment or state.world.size > 1:
            return None
        outputs = state.definition.output_tensors.values()
        tensors = ancestry([*outputs, state.module.graphs["evaluate"].outputs["loss"]])  # a formula may read any layer
        frozen = _frozen(state, tensors)
        if _multiply_adds(frozen) <= _LEAST_FROZEN_SHARE * _multiply_adds(tensors) or frozen.intersection(outputs):
            return None
        read = (source for tensor in tensors if tensor not in frozen for source in tensor.sources)
        features = list(dict.fromkeys(source for source in read if source in frozen and source.shape.batched))
        size = len(split) * sum(tensor.shape.size for tensor in features) * np.dtype(state.precision).itemsize
        return Head(state, graphs, split, features) if size <= _MEMORY_SHARE * installed_memory() else None

    def run(self, programs: tuple[str, ...], samples: Array, step_inputs: Array | None = None) -> dict[str, Array]:
        """As `Engine.run`, on the split's samples of these numbers."""
        held, model, own = self._samples, self._state.engine(), self._engine
        for tensor in self._lent:
            own.write(tensor, model.read(tensor))
        outputs = own.run(programs, held, step_inputs, samples)
        for tensor in self._buffers:
            model.write(tensor, own.read(tensor))
        return outputs

    @cached_property
    def _samples(self) -> Samples:
        """At first need, when a resumed run has got its weights."""
        state, split = self._state, self._split
        backbone = state.engine_for({"features": Graph(self._features)})
        state.variables.copy_to(backbone)
        arrays = {name: np.empty((len(split), t.shape.size), state.precision) for name, t in self._features.items()}
        with bar("computing features", len(split)) as shown:
            for rows in TimeSlicer(state.options.batch).slices(len(split), most=split.most_at_once):
                inputs, _ = split.batch(rows)
                for name, values in backbone.run(("features",), state.variables.hold(backbone, inputs)).items():
                    arrays[name][rows] = values
                shown.update(len(first(inputs)))
        targets = for_each(np.ascontiguousarray, rows_of(split.arrays[1], split.rows))
        return self._engine.hold(arrays | with_array_names("targets", targets))


def _frozen(state: ModelState, tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that are the same for a sample in every step, and in evaluation."""
    frozen = {each.tensor for each in state.definition.variables if each.kind in (Kind.FIXED, Kind.CONSTANT)}
    frozen |= {*map(state.definition.raw_input, state.definition.inputs)}
    for tensor in tensors:
        if not isinstance(tensor.op, Input | Stored | ByMode) and frozen.issuperset(tensor.sources):
            mixes_samples = not tensor.shape.batched and any(source.shape.batched for source in tensor.sources)
            frozen |= set() if mixes_samples else {tensor}
    return frozen


def _multiply_adds(tensors: Iterable[Tensor]) -> int:
    return sum(t.op.weights.shape.size * t.op.window.positions for t in tensors if isinstance(t.op, Conv))


def _reading(graph: Graph, inputs: Mapping[Tensor, Tensor]) -> Graph:
    new = rewrite([*graph.outputs.values(), *graph.writes.values()], lambda old, copy: inputs.get(old, copy))
    outputs = {name: new[tensor] for name, tensor in graph.outputs.items()}
    return replace(graph, outputs=outputs, writes={stored: new[value] for stored, value in graph.writes.items()})
