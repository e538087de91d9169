"""Takes training steps: many in one call to the engine, or one at a time where ranks share each batch."""

import numpy as np

from convgen.graph.state import METRICS
from convgen.runtime.engine import Array
from convgen.state.metrics import LOSS, WEIGHT, RunningMetrics
from convgen.state.model_state import ModelState
from convgen.training.splits import TrainingData


def share_of(state: ModelState, samples: Array, controls: Array) -> Array:
    """This rank's part of a batch. Its start goes into `controls`, as noise goes by the place in the whole batch."""
    world = state.world
    start, stop = (len(samples) * rank // world.size for rank in (world.rank, world.rank + 1))
    controls[state.layout.control_names.index("first_position")] = start
    return samples[start:stop]


class Stepper:
    def __init__(self, state: ModelState, splits: TrainingData) -> None:
        self._state, self._train = state, splits.train
        self._engine, self._layout = state.engine(splits.task), state.layout
        self._held = None if state.world.size > 1 else self._engine.hold(self._train.inputs, self._train.targets)

    def run(self, samples: Array, rates: Array) -> Array:
        """A step at each rate, on the next batch of these sample numbers. Gives a row of metrics for each."""
        state, batch = self._state, self._state.settings.batch
        controls = state.controls(rates, augmenting=True)
        state.steps += len(rates)
        if self._held is not None:
            return self._engine.run(self._held, self._train.rows[samples], controls)
        return np.array([self._shared_step(samples[step * batch :][:batch], row) for step, row in enumerate(controls)])

    def _shared_step(self, samples: Array, controls: Array) -> Array:
        """Every rank makes the same update, from the gradient of the whole batch's loss."""
        engine, layout, world = self._engine, self._layout, self._state.world
        own = share_of(self._state, samples, controls)
        metrics, whole = np.zeros(len(METRICS)), RunningMetrics()
        if len(own):
            metrics = engine.gradients(engine.hold(*self._train.take(own)), controls)
        whole.add(metrics)
        world.allreduce(whole.sums)
        # A rank's loss is a mean over its own weight, which ignored labels and class weights make uneven.
        self._average(layout.gradients, float(metrics[WEIGHT] / (whole.sums[WEIGHT] or 1)))
        self._average(layout.successors, len(own) / len(samples))
        engine.update(controls)
        whole.sums[LOSS] = whole.loss
        return whole.sums

    def _average(self, span: slice, share: float) -> None:
        if span.stop > span.start:
            values = self._engine.read(span)
            if share:
                values *= share
            else:
                values.fill(0)  # they are an earlier step's
            self._state.world.allreduce(values)
            self._engine.write(span.start, values)
