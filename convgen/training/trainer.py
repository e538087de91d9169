"""One training run: everything but its loop, which is in `Model.fit` and in the generated train.py."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from convgen.data.holdout import SampleRecord
from convgen.data.names import counted
from convgen.errors import Error
from convgen.graph.named import metric_name
from convgen.graph.passes.autodiff import differentiate
from convgen.graph.passes.simplify import simplify
from convgen.layers.formulas import compares
from convgen.runs.checkpoint import Checkpoint, Progress, RunConfig
from convgen.runs.history import Epoch, History, MetricsLog
from convgen.runs.run_folder import BEST, RunFolder
from convgen.runtime.engine import Array
from convgen.state.metrics import RunningMetrics, Score
from convgen.state.model_state import ModelState
from convgen.state.step_inputs import RandomStream
from convgen.state.time_slicer import SLICE_SECONDS, TimeSlicer
from convgen.training.checkpointer import Checkpointer, training_fault, validation_fault
from convgen.training.initialization import initialize_from
from convgen.training.interrupts import Interrupts
from convgen.training.precise_norm import PreciseNorm
from convgen.training.splits import TrainingData
from convgen.training.stepping import Stepper
from convgen.training.validation import Validator
from convgen.util.progress import Bar

CHECKPOINT_SECONDS = 180
_ESTIMATE_SECONDS = 1  # for batch norm's statistics within an epoch, where a signal may be waiting
_NEAR_CHANCE = 0.98
_BEYOND_GUESSED_IOU = 0.6  # one class for all pixels scores below 0.5
_STEPS_TO_LEAVE_CHANCE = 100


class Diverged(Error):
    """The loss or the weights stopped being finite."""


class Trainer:
    """A context manager: however the loop ends, the steps that it took are saved.

    Only the root rank has a `folder`. With `resumed`, the run goes on from that checkpoint.
    """

    def __init__(
        self,
        state: ModelState,
        splits: TrainingData,
        config: RunConfig,
        folder: RunFolder | None,
        resumed: Checkpoint | None = None,
        *,
        stop_after: int | None = None,
        progress: bool = True,
    ) -> None:
        config = replace(config, trainer_version=resumed.config.trainer_version) if resumed else config
        self.state, self.splits, self.config, self.folder = state, splits, config, folder
        self.epoch_count = config.epochs
        epochs, log = (resumed.history(), resumed.log) if resumed else ([], MetricsLog())
        self._history = History(epochs, log, best_by_loss=config.best_by_loss, monitor=state.settings.monitor)
        self.history = self._history.epochs
        self.checkpoint_seconds: float = CHECKPOINT_SECONDS
        self._resumed, self._world, self._path = resumed, state.world, folder.path if folder else None
        self._last_epoch = config.epochs if stop_after is None else min(config.epochs, stop_after)
        self._progress = progress and self._world.is_root
        self._position = deepcopy(resumed.position) if resumed else Progress(rate=state.settings.optimizer.rate)
        self._schedule_memo: dict[str, Any] = {}
        self._steps_to_skip = self._position.epoch_steps  # a resumed epoch's loop starts over, and passes them again
        self._slicer = TimeSlicer(state.settings.batch, self._world)
        self._interrupts = Interrupts(polled=self._world.size > 1)

    def __enter__(self) -> "Trainer":
        state = self.state
        if not state.trainable:
            raise Error("the model has no parameters to train")
        self._check_gradient()
        self._stepper = Stepper(state, self.splits)
        self._precise_norm = PreciseNorm(state, self.splits, self._interrupts)
        if not self._is_over and not self._stepper.head:
            state.engine().build_ahead()  # so that no epoch's time includes compiling
        validation = self.splits.validation
        self._validator = Validator(state, self.splits.task, validation) if validation else None
        self._check_monitor()
        if self._resumed:
            state.restore(self._resumed.state_dict, self._resumed.optimizer_steps)
        state.set_epoch(len(self.history))  # a resumed epoch may have no step left before batch norm's estimate
        self._chance_loss = initialize_from(state, self.splits)
        self._sync_from_root()
        self._clocked_at = perf_counter()
        first = self._snapshot()
        self._checkpoints = Checkpointer(state, self.folder, first)
        if resumed := self._resumed:
            self._world.run_on_root(lambda: self.folder.take_over(first, resumed.config) if self.folder else None)
        self._beginning = f"\nResuming after {first}" if self._resumed and not self._is_over else ""
        self._resumed = None  # its tensors may be large
        self._interrupts.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The other ranks may be gone, so the root saves without them."""
        checkpoints, folder = self._checkpoints, self.folder
        with ExitStack() as stack:
            stack.push(self._interrupts)
            if not checkpoints.may_save:
                return
            with self._interrupts.deferred():
                if checkpoints.unsaved and self._world.size == 1:
                    self._fit_statistics(_ESTIMATE_SECONDS if error else math.inf)
                if not folder:
                    return
                needs_saving = checkpoints.unsaved or (error is None and not folder.has_checkpoint)
                if needs_saving and not (checkpoint := self._snapshot()).non_finite_weight:
                    checkpoints.save(checkpoint, on_all_ranks=False)
                if isinstance(error, KeyboardInterrupt | SystemExit) and folder.has_checkpoint:
                    message = f"Stopped after {checkpoints.last}. --resume continues the run in {folder.path}"
                    print(message, file=sys.stderr)

    @property
    def learner(self) -> SimpleNamespace:
        """For an edited train.py: `learner.team` tells a rank its place in the job."""
        world = self._world
        return SimpleNamespace(team=SimpleNamespace(rank=world.rank, size=world.size, leads=world.is_root))

    @property
    def description(self) -> str:
        state, splits, ranks = self.state, self.splits, self._world.size
        machine = state.engine().description + f", in each of {ranks} ranks" * (ranks > 1)
        validation = f"{len(splits.validation):,}" if splits.validation else "none"
        epochs, folder = self.epoch_count, f", in {self._path}" if self._path else ""
        return (
            f"{state.definition.name}: {sum(variable.size for variable in state.trainable):,} parameters, "
            f"{splits.task.loss.name} loss, {state.precision} on {machine}\n"
            f"{counted(len(splits.train), 'sample')} to train on and {validation} to validate on; "
            f"{epochs} epoch{'s' * (epochs != 1)} at batch {state.settings.batch}{folder}{self._beginning}"
        )

    @property
    def outcome(self) -> str:
        """Why the loop ended, and which epoch was best. Empty where there is nothing to tell."""
        done, reason = len(self.history), ""
        if done < self.epoch_count and self._is_out_of_patience:
            reason = f"Stopped early after epoch {done}, at `patience {self.state.settings.patience}`."
        elif self._last_epoch <= done < self.epoch_count:
            reason = f"Paused after epoch {done} of {self.epoch_count}. --resume continues."
        return f"{reason} {self._history.describe_best(self._path and self._path / BEST)}".strip()

    @property
    def samples(self) -> SampleRecord | None:
        """Those that the weights are trained on."""
        return self.splits.samples

    @property
    def epoch_samples(self) -> int | None:
        """None where it is not known."""
        return len(self.splits.train)

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.splits.train) / self.state.settings.batch)

    def epochs(self) -> Iterator[int]:
        """Counts from 1, or from where the run was resumed, to the last epoch or until patience runs out."""
        if self.history and len(self.history) >= self.epoch_count:
            self._world.note(f"the run has had all of its epochs. For more, give --epochs above {self.epoch_count}")
        for number in range(len(self.history) + 1, self._last_epoch + 1):
            if self._is_out_of_patience:
                return
            self._clocked_at = perf_counter()
            yield number
            self._start_epoch()

    def shuffled(self) -> Array:
        """The numbers of all training samples, in an order that the seed and the step decide."""
        random = self.state.random(RandomStream.SHUFFLE, self.state.steps - self._steps_to_skip)
        return random.permutation(len(self.splits.train))

    def slices(self, order: Array, seconds: float = SLICE_SECONDS) -> Iterator[Array]:
        """Cuts `order` into slices of whole batches that each take about so long."""
        done = self._steps_to_skip * self.state.settings.batch
        if done and len(order):
            yield order[:done]
        yield from (order[done:][rows] for rows in self._slicer.slices(len(order) - done, seconds))

    def run(self, samples: Array) -> RunningMetrics:
        """Takes a step for each batch of these sample numbers. Gives the epoch's loss and accuracy so far."""
        order, batch = self._checked_order(samples), self.state.settings.batch
        skipped = min(self._steps_to_skip, math.ceil(len(order) / batch))
        self._steps_to_skip -= skipped
        if len(order := order[skipped * batch :]):
            self._take_steps(order, self._rates(math.ceil(len(order) / batch)))
            self._save_if_due()
        return self._position.metrics

    def run_epoch(self, shown: Bar) -> None:
        """The inner loop of the generated train.py, with `shown` as its progress bar."""
        for samples in self.slices(self.shuffled()):
            shown.set_postfix_str(str(self.run(samples)), refresh=False)
            shown.update(len(samples))

    def finish_epoch(self) -> Epoch:
        """Validates, saves a checkpoint and logs the metrics."""
        position, number = self._position, len(self.history) + 1
        speed = position.epoch_samples / self._clock()
        skips = number % self.state.settings.validate_every > 0 and number < self._last_epoch
        if not skips:
            self._fit_statistics()
        validation = None if skips else self._validate()
        state_dict = self._finite_state()
        with self._interrupts.deferred():
            epoch = Epoch(number, position.metrics.score, validation, position.rate, self._clock(), speed, skips)
            self._history.add(epoch)
            self._start_epoch()
            self._checkpoints.save(self._snapshot(state_dict))
        has_had_time = position.steps >= _STEPS_TO_LEAVE_CHANCE or 1 < number == self.epoch_count
        if validation and validation.extras.get("mean_iou", 0) > _BEYOND_GUESSED_IOU:
            self._chance_loss = None  # with a rare class, good masks come long before a loss below the guess's
        if (chance := self._chance_loss) and has_had_time and epoch.training.loss > _NEAR_CHANCE * chance:
            advice = "Try another lr, larger initial weights (`init he`) or `normalize auto`, and check the labels"
            self._world.note(f"the loss sits at chance: guessing gives {chance:.4g}. {advice}")
            self._chance_loss = None
        return epoch

    @property
    def _is_out_of_patience(self) -> bool:
        patience = self.state.settings.patience
        return bool(patience and self._history.epochs_since_best >= patience and not self.history[-1].skips_validation)

    @property
    def _is_over(self) -> bool:
        return len(self.history) >= self._last_epoch or self._is_out_of_patience

    def _check_gradient(self) -> None:
        """Only a comparison can cut it off, so other models are spared the time that this takes."""
        if any(layer.kind == "map" and compares(layer.arguments["formula"]) for layer in self.state.definition.layers):
            (loss,) = simplify([self.splits.task.loss.objective.loss], training=True)
            if not differentiate(loss, [each.tensor for each in self.state.trainable]):
                raise Error("no weight has a gradient, so nothing would be learnt: a comparison gives only 0 or 1")

    def _check_monitor(self) -> None:
        losses = self.splits.task.loss.by_output.items()
        names = [*dict.fromkeys(["loss", *(metric_name(name, "loss") for name, _ in losses)])]
        names += [metric_name(name, "accuracy") for name, loss in losses if loss.has_accuracy]
        names += [f"val_{name}" for name in (*names, *self._validator.extras)] if self._validator else []
        if (monitor := self.state.settings.monitor) and monitor not in names:
            raise Error(f"`monitor {monitor}` names a metric that this run lacks. It has {', '.join(names)}")

    def _start_epoch(self) -> None:
        self._position = Progress(self._position.steps, self._position.rate)
        self._steps_to_skip, self._clocked_at = 0, perf_counter()

    def _clock(self) -> float:
        """The epoch's seconds so far, with those before it was resumed."""
        before, self._clocked_at = self._clocked_at, perf_counter()
        self._position.epoch_seconds += self._clocked_at - before
        return self._position.epoch_seconds

    def _checked_order(self, samples: Array) -> Array:
        """An edited loop may pass anything, and change it afterwards."""
        order, count = np.asarray(samples), len(self.splits.train)
        if order.ndim != 1 or order.dtype.kind not in "iu" or not order.size or order.min() < 0 or order.max() >= count:
            raise Error(f"`run` takes one or more sample numbers from 0 to {count - 1}")
        return order.astype(np.int64)

    def _rates(self, count: int) -> Array:
        settings, steps = self.state.settings, self._position.steps + np.arange(count)
        losses, memo = self._history.losses, self._schedule_memo
        return settings.schedule.rates(settings.optimizer.rate, steps, self.epoch_steps, self.epoch_count, losses, memo)

    def _step(self, order: Array, rates: Array) -> dict[str, Array]:
        return self._stepper.run(order, rates)

    def _take_steps(self, order: Array, rates: Array) -> None:
        position = self._position
        with self._interrupts.deferred():
            self._checkpoints.may_save = False
            self.state.set_epoch(len(self.history))
            metrics = self._step(order, rates)
            is_finite = np.isfinite(metrics["loss"])
            count = len(rates) if is_finite.all() else int(is_finite.argmin()) + 1
            self._checkpoints.unsaved.append((order, rates[:count]))
            position.metrics.add(metrics)
            position.steps += count
            position.epoch_steps += count
            position.epoch_samples += len(order)
            position.rate = float(rates[-1])
            self._checkpoints.may_save = bool(is_finite.all())
        if not self._checkpoints.may_save:
            raise self._diverged(f"the loss became {metrics['loss'][count - 1]}")

    def _fit_statistics(self, seconds: float = math.inf) -> None:
        """An estimate within an epoch is always replaced at its end, so pausing changes no bit of the result."""
        if self.config.re_estimates_batch_norm:
            self._precise_norm.estimate(self._position.steps - self._position.epoch_steps, seconds, self._progress)

    def _save_if_due(self) -> None:
        self._poll(save_is_due=perf_counter() - self._checkpoints.saved_at >= self.checkpoint_seconds)

    def _poll(self, *, save_is_due: bool = False, is_validating: bool = False) -> None:
        """Saves or stops between slices, on all ranks, if the clock or a signal of any one calls for it."""
        signals, saves_are_due = zip(*self._world.allgather((self._interrupts.pending, save_is_due)), strict=True)
        if self._checkpoints.unsaved and (any(signals) or any(saves_are_due)):
            if not is_validating:
                self._fit_statistics(_ESTIMATE_SECONDS)
            state_dict = self._finite_state()
            with self._interrupts.deferred():
                self._checkpoints.save(self._snapshot(state_dict))
        if any(signals):
            self._interrupts.deliver(max(signals))

    def _validate(self) -> Score | None:
        task, split, validator = self.splits.task, self.splits.validation, self._validator
        if not split or not validator:
            return None
        score = validator.score(lambda: self._poll(is_validating=True), self._progress)
        if math.isnan(score.loss):
            self._finite_state()
            self._checkpoints.may_save = False
            fault = self._world.run_on_root(lambda: validation_fault(self.state, task, split))
            raise self._diverged("the validation loss became nan", fault)
        return score

    def _sync_from_root(self) -> None:
        """Broadcasts the state: ranks on different processors round differently, and would drift apart."""
        if self._world.size > 1:
            self.state.restore(*self._world.run_on_root(lambda: (self.state.state_dict(), self.state.steps)))

    def _finite_state(self) -> dict[str, Array]:
        self._sync_from_root()
        checkpoint = self._snapshot()
        if checkpoint.non_finite_weight:
            raise self._diverged("the weights stopped being finite")
        return checkpoint.state_dict

    def _snapshot(self, state_dict: dict[str, Array] | None = None) -> Checkpoint:
        self._clock()
        is_best = bool(self.history) and not self._position.epoch_steps and not self._history.epochs_since_best
        position, steps = deepcopy(self._position), self.state.steps
        state_dict = state_dict or self.state.state_dict()
        config = replace(self.config, provenance=replace(self.config.provenance, samples=self.samples))
        return Checkpoint(config, position, steps, state_dict, self._history.log, is_best)

    def _diverged(self, symptom: str, cause: str = "") -> Diverged:
        """Rolls back to the last checkpoint."""
        checkpoints = self._checkpoints
        try:
            if not cause:
                checkpoints.roll_back()
                cause = training_fault(self.state, self.splits, self._stepper, checkpoints.unsaved, self._progress)
        finally:
            checkpoints.roll_back()
        when = f"in epoch {len(self.history) + 1}, by its step {self._position.epoch_steps}"
        kept = f"The weights of {checkpoints.last} are kept" if checkpoints.last.position.steps else ""
        advice = "Try a lower lr, a warmup or `clip`" + ", with --resume" * bool(kept and self.folder)
        return Diverged(". ".join(filter(None, [f"{symptom} {when}", cause, kept, advice])))
