"""Takes training steps: many in one call to the engine, or one at a time where ranks share each batch."""

import numpy as np

from convgen.data.arrays import concatenated
from convgen.data.lazy import as_lazy
from convgen.distributed.process_group import ProcessGroup
from convgen.graph.flat_buffer import FlatBuffer
from convgen.graph.named import SOLE, array_name, by_name, metric_name
from convgen.graph.training import SHARE, TRAINING_STEP
from convgen.runtime.engine import Array, Samples
from convgen.state.metrics import RunningMetrics
from convgen.state.model_state import ModelState
from convgen.training.fine_tuning import Head
from convgen.training.splits import TrainingData


def own_share(world: ProcessGroup, count: int) -> slice:
    """This rank's share of a batch of so many samples."""
    return slice(count * world.rank // world.size, count * (world.rank + 1) // world.size)


class Stepper:
    def __init__(self, state: ModelState, splits: TrainingData) -> None:
        self._state, self._train = state, splits.train
        self._engine, self._module = state.engine(splits.task), state.module
        train, programs = splits.train, (*TRAINING_STEP, *self._module.programs_at(0))
        graphs = {name: self._module.graphs[name] for name in programs}
        self.head = Head.of(state, graphs, train)
        is_unchanged = not state.augmenter.mixers and state.variables.centre is None
        self._reads_in_place = bool(train.log) and is_unchanged and state.target == "cpu"
        is_gathered = state.world.size > 1 or state.augmenter.mixers or self.head or train.log
        self._samples = None if is_gathered else state.variables.hold(self._engine, *train.arrays)

    def run(self, samples: Array, rates: Array) -> dict[str, Array]:
        """Takes one training step per learning rate, on successive batches of `samples`. Gives each step's metrics."""
        state, module = self._state, self._module
        if module.programs_at(0) == TRAINING_STEP:  # all steps are alike
            return self._run(TRAINING_STEP, samples, rates)
        batches = self._batches(samples)
        steps = zip(batches, rates[:, None], strict=True)
        return by_name(concatenated([self._run(module.programs_at(state.steps), *step) for step in steps]))

    def _run(self, programs: tuple[str, ...], samples: Array, rates: Array) -> dict[str, Array]:
        state = self._state
        if self.head:
            return self.head.run(programs, samples, state.begin_steps(rates))
        if self._samples is not None:
            return self._engine.run(programs, self._samples, state.begin_steps(rates), self._train.rows[samples])
        if state.world.size == 1:
            return self._engine.run(programs, self._gathered(samples), state.begin_steps(rates))
        batches = self._batches(samples)
        rows = state.begin_steps(rates, [own_share(state.world, len(batch)).start for batch in batches])
        steps = [self._shared_step(programs, batch, row) for batch, row in zip(batches, rows[:, None], strict=True)]
        totals = {name: np.array([step.total(name) for step in steps]) for name in steps[0].sums}
        losses = {name: np.array([step.parts[name].loss for step in steps]) for name in steps[0].parts}
        totals |= {metric_name(name, "loss"): each for name, each in losses.items()}
        return totals | {"loss": np.array([step.loss for step in steps])}

    def _batches(self, samples: Array) -> list[Array]:
        size = self._state.settings.batch
        return np.split(samples, range(size, len(samples), size))

    def _gathered(self, samples: Array) -> Samples:
        """Each sample's partner for mixing is at the other end of its batch, or of this rank's share."""
        if self._reads_in_place:
            rows, arrays = self._train.rows[samples], (self._train.inputs, self._train.targets)
            inputs, targets = (lazy.in_place(rows) if (lazy := as_lazy(each)) else each[rows] for each in arrays)
            return self._state.variables.hold(self._engine, inputs, targets)
        partners = np.concatenate([batch[::-1] for batch in self._batches(np.arange(len(samples)))])
        return self._state.variables.hold(self._engine, *self._train.batch(samples), partners)

    def _shared_step(self, programs: tuple[str, ...], samples: Array, step_inputs: Array) -> RunningMetrics:
        """Every rank makes the same update, from the gradient of the whole batch's loss."""
        state, engine = self._state, self._engine
        metrics = RunningMetrics(dict.fromkeys(self._module.graphs["gradients"].outputs, 0))
        if len(own := samples[own_share(state.world, len(samples))]):
            metrics.add(engine.run(("gradients",), held := self._gathered(own), step_inputs))
        # A rank's loss is a mean over its own weight, which ignored labels and class weights make uneven.
        weights = {name: metrics.total(metric_name(name, "weight")) for name in metrics.parts or [SOLE]}
        metrics.allreduce(state.world)
        shares = {name: each / (metrics.total(metric_name(name, "weight")) or 1) for name, each in weights.items()}
        if are_uneven := len({*shares.values()}) > 1:  # the outputs' gradients are already summed, so it runs again
            step_inputs, columns = step_inputs.copy(), engine.interface.step_inputs.columns
            for name, share in shares.items():
                step_inputs[0, columns[array_name(SHARE, name)]] = share
            engine.run(("gradients",), held, step_inputs)
        self._average(self._module.gradients, 1 if are_uneven else max(shares.values()))
        self._average(self._module.next_statistics, len(own) / len(samples))
        engine.run(programs[1:], None, step_inputs)
        return metrics

    def _average(self, buffer: FlatBuffer, share: float) -> None:
        if buffer.parts:
            values = self._engine.read(buffer.tensor)
            if share:
                values *= share
            else:
                values.fill(0)  # the buffer holds an earlier step's values, which may not be finite
            self._state.world.allreduce(values)
            self._engine.write(buffer.tensor, values)
