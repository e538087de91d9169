"""Keeps a run's last checkpoint and the steps since, and replays those to find where a run diverged.

By then the weights are ruined, so the replay starts from the checkpoint and is exact to the bit.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from time import perf_counter

import numpy as np

from convgen.data.split import Split
from convgen.distributed.process_group import SINGLE_PROCESS
from convgen.errors import Error
from convgen.runs.checkpoint import Checkpoint
from convgen.runs.run_folder import RunFolder
from convgen.runs.weights import first_non_finite
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState, Task
from convgen.training.splits import TrainingData
from convgen.training.stepping import Stepper
from convgen.util.progress import bar

Steps = tuple[Array, Array]  # sample numbers, and a rate for each batch of them
_STEPS_EXAMINED = 2  # a gradient or an update that overflows shows only in the next step's loss


class Checkpointer:
    """Only the root rank has a `folder`. With none, a checkpoint is only something to roll back to."""

    def __init__(self, state: ModelState, folder: RunFolder | None, first: Checkpoint) -> None:
        if name := first.non_finite_weight:
            raise Error(f"cannot train from these weights: {name} is not finite")
        self._state, self._folder = state, folder
        self.last, self.saved_at = first, perf_counter()
        self.unsaved: list[Steps] = []  # replayed to find the layer at which a run diverged
        self.may_save = True  # false during a step, and after a step or a save that failed

    def save(self, checkpoint: Checkpoint, *, on_all_ranks: bool = True) -> None:
        self.may_save = False
        (self._state.world if on_all_ranks else SINGLE_PROCESS).run_on_root(lambda: self._write(checkpoint))
        self.last, self.unsaved, self.saved_at, self.may_save = checkpoint, [], perf_counter(), True

    def roll_back(self) -> None:
        self.may_save = False
        self._state.restore(self.last.state_dict, self.last.optimizer_steps)

    def _write(self, checkpoint: Checkpoint) -> None:
        if not self._folder:
            return
        try:
            self._folder.save(checkpoint)
        except Error:
            if not self._folder.has_checkpoint:  # resuming will start over, and may do so with this very model
                self.roll_back()
            raise


def training_fault(
    state: ModelState, splits: TrainingData, stepper: Stepper, taken: Sequence[Steps], progress: bool
) -> str:
    """The state must be as it was before the steps `taken`, the last of which showed the fault."""
    batch, world = state.settings.batch, state.world
    steps = [(samples[n * batch :][:batch], rates[n : n + 1]) for samples, rates in taken for n in range(len(rates))]
    total = sum(len(samples) for samples, _ in steps)
    with bar("tracing the divergence", total, disable=not progress) as shown:
        for number, (samples, rate) in enumerate(steps):
            if number >= len(steps) - _STEPS_EXAMINED and (
                fault := world.run_on_root(partial(_fault_in_step, state, splits, samples))
            ):
                return fault
            stepper.run(samples, rate)
            shown.update(len(samples))
    return _first_broken(state, "update", state.read(state.saved_variables))


def validation_fault(state: ModelState, task: Task, split: Split) -> str:
    for start in range(0, len(split), state.options.batch):
        batch = split.select(slice(start, start + state.options.batch))
        if np.isnan(state.evaluate(task, batch).loss):
            outputs = state.layer_outputs(batch.batch(slice(None))[0])
            return _first_broken(state, "output", outputs) or _overflow_in_loss(state, outputs)
    return ""


def _fault_in_step(state: ModelState, splits: TrainingData, samples: Array) -> str:
    inputs, targets = splits.train.batch(samples)
    if fault := _first_broken(state, "update", state.read(state.saved_variables)):
        return fault
    loss, gradients = state.gradients(splits.task, inputs, targets)
    in_gradients = _first_broken(state, "gradient", dict(reversed(gradients.items())))
    if np.isfinite(loss) and not in_gradients:
        return ""
    outputs = state.layer_outputs(inputs, training=True)
    if fault := _first_broken(state, "output", outputs):
        return fault
    return in_gradients if np.isfinite(loss) else _overflow_in_loss(state, outputs)


def _first_broken(state: ModelState, what: str, tensors: Mapping[str, Array]) -> str:
    name = first_non_finite(tensors.items())
    return name and f"The first to go wrong was the {what} of {_located(state, name)}"


def _overflow_in_loss(state: ModelState, outputs: Mapping[str, Array]) -> str:
    peak, name = max(((float(np.abs(values).max()), name) for name, values in outputs.items()), key=itemgetter(0))
    return f"The loss itself overflowed: the output of {_located(state, name)} reached {peak:.2g}"


def _located(state: ModelState, name: str) -> str:
    """The name of a layer, or of one of its variables, with its line."""
    layers = state.definition.layers
    layer = next(each for each in layers if name in (each.name, *(variable.name for variable in each.variables)))
    return f"{name} (line {layer.span.line})"
