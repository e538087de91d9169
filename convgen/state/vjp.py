"""A model's forward and backward passes by themselves, for a loss that the caller computes."""

from collections.abc import Callable

import numpy as np

from convgen.errors import Error
from convgen.graph.builder import Builder, gradient
from convgen.graph.expr import as_expr
from convgen.graph.flat_buffer import FlatBuffer
from convgen.graph.module import Graph
from convgen.graph.named import Named, array_name, for_each
from convgen.graph.network import Kind
from convgen.graph.primitives import Input
from convgen.graph.tensor import Origin
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState

_POSITIONS = 2**23  # float32 holds every sample's position below twice this


class Differentiator:
    """It has an engine of its own. The backward pass runs the forward one again, with the same dropout masks."""

    def __init__(self, state: ModelState, batch: int) -> None:
        self.state, self.batch, outputs, build = state, batch, state.definition.outputs, Builder(Origin("output"))
        seeds = {
            name: build.tensor(each.tensor.shape, Input(array_name("targets", name)), "doutput")
            for name, each in outputs.items()
        }
        # Each output's gradient in this sum is its seed, and one backward pass serves all.
        terms = [build.total(outputs[name].tensor * seed, "product") for name, seed in seeds.items()]
        root = build.map(sum(terms[1:], as_expr(terms[0])), "sum")
        statistics = (each for each in state.definition.variables if each.kind is Kind.STATISTIC)
        self._statistics = FlatBuffer.of("statistics", statistics).like("next_statistics").parts
        self._gradients = FlatBuffer.of("weights", state.trainable).like("gradient").parts
        updates = {part: each.next_value for each, part in self._statistics.items() if each.next_value}
        gradients = {part: gradient(root, each.tensor) for each, part in self._gradients.items()}
        graphs = {
            "forward": Graph(state.definition.output_tensors, updates, training=True),
            "backward": Graph(writes=gradients, training=True),
        }
        self._engine = state.engine_for(graphs, batch)
        self._version, self._first_position = (-1, -1), 0

    def run(self, inputs: Named[Array]) -> tuple[dict[str, Array], Callable[[Named[Array]], dict[str, Array]]]:
        state, engine, inputs = self.state, self._engine, for_each(np.copy, inputs)
        # Within a step, each call draws the masks of further samples.
        self._first_position = (self._first_position + self.batch) % _POSITIONS if self._version == state.version else 0
        self._version = version = state.version
        state.copy_current_weights(engine)
        step_inputs = state.step_inputs(engine.interface, np.zeros(1), first_position=self._first_position)
        outputs = state.shaped(engine.run(("forward",), state.variables.hold(engine, inputs), step_inputs))
        state.variables.write({each: each.from_stored(engine.read(part)) for each, part in self._statistics.items()})

        def backward(doutput: Named[Array]) -> dict[str, Array]:
            if version != state.version:
                raise Error(
                    "the weights have changed since this `vjp`. Call `backward` before `apply`, `step` or `load`"
                )
            engine.run(("backward",), state.variables.hold(engine, inputs, doutput), step_inputs)
            return {each.name: each.from_stored(engine.read(part)) for each, part in self._gradients.items()}

        return {name: each.copy() for name, each in outputs.items()}, backward
