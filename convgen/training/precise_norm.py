"""Re-estimates batch norm's statistics for the present weights ("precise BN").

Early in a run the running averages still hold their starting values, and those of weights that have since moved far.
With `ema` they never fit the model, which is the average of the weights that they follow.
Training steps never read them, so replacing them changes no weight.
"""

import math
from collections import Counter
from time import perf_counter

import numpy as np

from convgen.graph.network import LEAD
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState
from convgen.state.step_inputs import RandomStream
from convgen.training.interrupts import Interrupts
from convgen.training.splits import TrainingData
from convgen.training.stepping import own_share
from convgen.util.forking import fork_safe_lock
from convgen.util.progress import bar

_TIME_CONSTANTS = 50  # a running average's time constant is 1 / momentum steps
_BATCHES, _SAMPLES = 32, 512  # an estimate takes whichever is more, and one epoch at most


def _compounded(momentum: float, times: int) -> float:
    return sum(momentum * (1 - momentum) ** each for each in range(times))


class PreciseNorm:
    def __init__(self, state: ModelState, splits: TrainingData, interrupts: Interrupts) -> None:
        self._state, self._train, self._interrupts = state, splits.train, interrupts
        self._engine, self._module = state.engine(splits.task), state.module
        self._zeroed = fork_safe_lock(delays_fork=True)
        uses = Counter(layer.owner or layer.name for layer in state.definition.layers)
        self._momenta = {  # of a whole step, in which a shared layer moves its statistics once for each use
            variable: _compounded(layer.arguments["momentum"], uses[layer.name])
            for layer in state.definition.layers
            for variable in layer.variables
            if variable in self._module.statistics.parts and layer.arguments["momentum"]
        }

    def estimate(self, steps: int, seconds: float, progress: bool) -> None:
        """Sets each statistic to its mean over some training batches, or over as many as fit in `seconds`.

        After enough `steps`, the running averages have caught up and stay as they are.
        """
        can_catch_up = LEAD not in self._module.slots
        if all(can_catch_up and steps * momentum >= _TIME_CONSTANTS for momentum in self._momenta.values()):
            return
        state, world, deadline = self._state, self._state.world, perf_counter() + seconds
        order = state.random(RandomStream.SHUFFLE).permutation(len(self._train))
        size = min(state.settings.batch, len(order))  # all are full: a short batch would give other statistics
        batches = np.resize(order, (min(math.ceil(len(order) / size), max(_BATCHES, _SAMPLES // size)), size))
        own, next_statistics = own_share(world, size), self._module.next_statistics
        rates = np.zeros(len(batches))
        rows = state.step_inputs(self._engine.interface, rates, augmenting=True, first_position=own.start)
        sums, count = np.zeros(next_statistics.tensor.shape.size), 0
        with bar("estimating batch norm", batches.size, disable=not progress) as shown:
            for samples, step_inputs in zip(batches, rows[:, None], strict=True):
                if share := len(samples[own]):
                    sums += self._update_from_zero(samples[own], step_inputs) * share
                count += len(samples)
                shown.update(len(samples))
                if any(world.allgather(perf_counter() > deadline)):
                    break
        world.allreduce(sums)
        totals = next_statistics.split(sums)
        with self._interrupts.deferred():
            for variable, momentum in self._momenta.items():
                values = totals[variable] / (count * momentum)
                if values.any() or not variable.name.endswith("var"):  # batches of one value give no variance
                    self._engine.write(variable.tensor, values)

    def _update_from_zero(self, samples: Array, step_inputs: Array) -> Array:
        """The batch's statistics times the momentum: the next running averages, if the present ones were zero.

        With no lead, the training graph works on the averaged weights.
        """
        engine, buffers = self._engine, filter(None, (self._module.statistics, self._module.slots.get(LEAD)))
        batch = self._state.variables.hold(engine, *self._train.batch(samples))
        kept = {buffer.tensor: engine.read(buffer.tensor) for buffer in buffers}
        with self._interrupts.deferred(), self._zeroed:
            try:
                for tensor, values in kept.items():
                    engine.write(tensor, np.zeros_like(values))
                engine.run(("gradients",), batch, step_inputs)
            finally:
                for tensor, values in kept.items():
                    engine.write(tensor, values)
        return engine.read(self._module.next_statistics.tensor).astype(np.float64)
