"""Keeps a run's last checkpoint, in memory and in its folder, with the steps that were taken since."""

from time import perf_counter

from convgen.distributed.process_group import SINGLE_PROCESS
from convgen.errors import Error
from convgen.runs.checkpoint import Checkpoint
from convgen.runs.run_folder import RunFolder
from convgen.state.model_state import ModelState
from convgen.training.diagnosis import Steps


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
