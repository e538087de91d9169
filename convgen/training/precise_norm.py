"""Re-estimates batch norm's statistics for the present weights ("precise BN").

Early in a run the running averages still hold their starting values, and those of weights that have since moved far.
Training steps never read them, so replacing them changes no weight.
"""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np

from convgen.graph.network import Kind
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState, Stream
from convgen.training.interrupts import Interrupts
from convgen.training.splits import TrainingData
from convgen.training.stepping import share_of
from convgen.util.forking import fork_safe_lock

_WINDOWS_TO_CATCH_UP = 50  # a running average's window is 1 / momentum steps
_BATCHES, _SAMPLES = 32, 512  # an estimate takes the more of these, and one epoch at most


class PreciseNorm:
    def __init__(self, state: ModelState, splits: TrainingData, interrupts: Interrupts) -> None:
        self._state, self._train, self._interrupts = state, splits.train, interrupts
        self._engine, self._layout = state.engine(splits.task), state.layout
        self._zeroed = fork_safe_lock(delays_fork=True)
        self._momenta = {
            variable: layer.arguments["momentum"]
            for layer in state.definition.layers
            for variable in layer.variables
            if variable.kind is Kind.STATISTIC and variable in self._layout.variables and layer.arguments["momentum"]
        }

    def is_needed_after(self, steps: int) -> bool:
        return any(steps * momentum < _WINDOWS_TO_CATCH_UP for momentum in self._momenta.values())

    def estimate(self, seconds: float = math.inf, on_batch: Callable[[int], object] = lambda _: None) -> None:
        """Sets each statistic to its mean over some training batches, or over as many as fit in `seconds`."""
        state, world, layout, deadline = self._state, self._state.world, self._layout, perf_counter() + seconds
        batches = self._batches()
        sums, count = np.zeros(layout.successors.stop - layout.successors.start), 0
        for samples, controls in zip(batches, state.controls(np.zeros(len(batches)), augmenting=True), strict=True):
            if len(own := share_of(state, samples, controls)):
                sums += self._successors_of_zero(own, controls) * len(own)
            count += len(samples)
            on_batch(len(samples))
            if any(world.allgather(perf_counter() > deadline)):
                break
        world.allreduce(sums)
        with self._interrupts.deferred():
            for variable, momentum in self._momenta.items():
                values = sums[layout.mirrored(variable, slice(0, len(sums)))] / (count * momentum)
                if values.any() or not variable.name.endswith("var"):  # batches of one value give no variance
                    self._engine.write(layout.variables[variable].start, values)

    @property
    def sample_count(self) -> int:
        size = min(self._state.settings.batch, len(self._train))
        return size * min(math.ceil(len(self._train) / size), max(_BATCHES, _SAMPLES // size))

    def _batches(self) -> Array:
        """Full ones, as a short batch would be normalised by other statistics."""
        order = self._state.random(Stream.SHUFFLE).permutation(len(self._train))
        return np.resize(order, self.sample_count).reshape(-1, min(self._state.settings.batch, len(order)))

    def _successors_of_zero(self, samples: Array, controls: Array) -> Array:
        """What one step would make of running averages of zero: the batch's statistics times the momentum."""
        engine, span = self._engine, self._layout.statistics
        held, running = engine.hold(*self._train.take(samples)), engine.read(span)
        with self._interrupts.deferred(), self._zeroed:
            try:
                engine.write(span.start, np.zeros_like(running))
                engine.gradients(held, controls)
            finally:
                engine.write(span.start, running)
        return engine.read(self._layout.successors).astype(np.float64)
