"""A build of a network that can record its decisions, and replay them."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from convgen import pipeline
from convgen.check.kinks import pin_decisions
from convgen.graph.network import Array, Kind, Network, Variable
from convgen.graph.passes.autodiff import differentiate
from convgen.graph.passes.simplify import simplify
from convgen.graph.programs import Programs, derive_programs, program
from convgen.graph.state import METRICS, aligned, lay_out_state
from convgen.runtime.engine import BuildOptions

_LOSS = METRICS.index("loss")


class Probe:
    """`predict` records decisions, and `evaluate` gives the training loss with those decisions.

    `gradients` is the trainer's own program or, with `replays`, the gradient of that pinned loss.
    """

    def __init__(self, network: Network, options: BuildOptions, target: pipeline.Target, replays: bool = False) -> None:
        self.options = options
        self.trainable = [variable for variable in network.variables if variable.kind is Kind.TRAINABLE]
        self._controls = np.zeros(len(lay_out_state(network).control_names), options.precision)
        pinned = pin_decisions(*simplify([network.objective.loss], training=True))
        sizes = [aligned(t.shape.size * (options.batch if t.shape.batched else 1)) for t in pinned.decisions]
        *offsets, end = accumulate(sizes, initial=lay_out_state(network).size)
        self._decisions = slice(end - sum(sizes), end)
        self._layout = layout = replace(lay_out_state(network, options.precision), size=end)
        state_offsets = dict(zip(pinned.decisions, offsets, strict=True))

        def derive() -> Programs:
            loss = [(layout.metrics.start + _LOSS, pinned.result)]
            programs = replace(
                derive_programs(network, options.precision),
                layout=layout,
                predict=program("predict", layout, list(zip(offsets, pinned.decisions.values(), strict=True))),
                evaluate=program("evaluate", layout, loss, state_offsets),
            )
            if not replays:
                return programs
            places = {v.tensor: layout.mirrored(v, layout.gradients).start for v in self.trainable}
            gradients = [(places[t], gradient) for t, gradient in differentiate(pinned.result, places).items()]
            return replace(programs, gradients=program("gradients", layout, loss + gradients, state_offsets))

        plain = pipeline.recipe(network, options)
        recipe = replace(plain, key=f"{plain.key} probe {replays}", layout=layout, programs=derive)
        self.engine = pipeline.load(recipe, target)

    def set(self, variable: Variable, stored: Array) -> None:
        self.engine.write(self._layout.variables[variable].start, stored)

    def hold(self, inputs: Array, targets: Array) -> None:
        self._samples = self.engine.hold(inputs, targets)

    def record(self) -> Array:
        self.engine.predict(self._samples)
        return self.engine.read(self._decisions)

    def replay(self, decisions: Array) -> None:
        self.engine.write(self._decisions.start, decisions)

    def pinned_loss(self) -> float:
        return float(self.engine.evaluate(self._samples)[0, _LOSS])

    def gradients(self) -> tuple[float, dict[Variable, Array]]:
        loss = float(self.engine.gradients(self._samples, self._controls)[_LOSS])
        spans = {variable: self._layout.mirrored(variable, self._layout.gradients) for variable in self.trainable}
        return loss, {variable: self.engine.read(span).astype(np.float64) for variable, span in spans.items()}
