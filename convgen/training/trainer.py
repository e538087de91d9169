"""One training run: everything but its loop, which is in `Model.fit` and in the generated train.py."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from types import TracebackType

import numpy as np

from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.training.learner import Learner, Stream
from convgen.training.pace import SLICE_SECONDS, Pace
from convgen.training.preparation import Material, learn_from
from convgen.training.run_folder import WEIGHTS, RunFolder
from convgen.training.tally import Tally

_NEAR_CHANCE = 0.98
_STEPS_TO_LEAVE_CHANCE = 100


@dataclass(frozen=True)
class Epoch:
    number: int
    training: Tally
    validation: Tally | None
    rate: float  # of its last step
    seconds: float  # with validation
    samples_per_second: float  # without

    @property
    def metrics(self) -> dict[str, float | None]:
        """A line of metrics.jsonl."""
        return {
            "epoch": self.number,
            "loss": self.training.loss,
            "accuracy": self.training.accuracy,
            "val_loss": self.validation.loss if self.validation else None,
            "val_accuracy": self.validation.accuracy if self.validation else None,
            "lr": self.rate,
            "seconds": self.seconds,
            "samples_per_second": self.samples_per_second,
        }

    def __str__(self) -> str:
        validation = f"; validation {self.validation}" if self.validation else ""
        speed = f"{self.samples_per_second:,.0f} samples/s, {self.seconds:.2f} s"
        return f"epoch {self.number}: {self.training}{validation}; {speed}"


class Trainer:
    """A context manager: when Ctrl-C ends the run, it saves the weights as they are."""

    def __init__(self, learner: Learner, material: Material, epochs: int, folder: RunFolder | None) -> None:
        self.learner = learner
        self.material = material
        self.epoch_count = epochs
        self.folder = folder
        self.history: list[Epoch] = []
        self._pace = Pace(learner.options.batch)
        self._steps = 0
        self._unsaved = True
        self._rate = learner.settings.optimizer.rate
        self._start_epoch()

    def __enter__(self) -> "Trainer":
        learner, train = self.learner, self.material.train
        if not learner.trainable:
            raise Error("the model has no parameters to train")
        self._engine = learner.engine(self.material.task)
        self._chance = learn_from(learner, self.material)
        self._samples = self._engine.hold(train.inputs, train.targets)
        self._good_weights = learner.read(learner.saved_variables)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self.folder:
            return
        if isinstance(error, KeyboardInterrupt):
            if self._steps:
                self._save_if_finite()
            if self.folder.has_weights:
                print(f"Stopped. The weights are in {self.folder.path / WEIGHTS}", file=sys.stderr)
        elif error is None and self._unsaved:
            self._save_if_finite()

    @property
    def description(self) -> str:
        train, validation = self.material.train, self.material.validation
        parameters = sum(variable.size for variable in self.learner.trainable)
        judged = f"{len(validation):,} to validate on" if validation else "none to validate on"
        return (
            f"{self.learner.definition.name}: {parameters:,} parameters, {self.material.task.loss.name} loss, "
            f"{self.learner.precision} on {self._engine.description}\n"
            f"{len(train):,} samples to train on and {judged}; "
            f"{self.epoch_count} epoch{'s' * (self.epoch_count != 1)} at batch {self.learner.options.batch}"
        )

    def epochs(self) -> Iterator[int]:
        """Counts from 1."""
        for number in range(1, self.epoch_count + 1):
            self._start_epoch()
            yield number

    def shuffled(self) -> Array:
        """The numbers of all training samples, in an order that the seed and the step decide."""
        return self.learner.random(Stream.SHUFFLE, self.learner.steps).permutation(len(self.material.train))

    def slices(self, order: Array, seconds: float = SLICE_SECONDS) -> Iterator[Array]:
        """Cuts `order` into runs of whole batches that each take about so long."""
        return (order[part] for part in self._pace.slices(len(order), seconds))

    def run(self, samples: Array) -> Tally:
        """Takes a step for each batch of these sample numbers. Gives the epoch's loss and accuracy so far."""
        learner, order = self.learner, self._checked_order(samples)
        rates = self._rates(math.ceil(len(order) / learner.options.batch))
        controls = learner.controls(rates)
        # Ctrl-C takes effect as the engine returns, so its steps are counted first.
        learner.steps += len(rates)
        self._steps += len(rates)
        self._unsaved = True
        self._tally.add(self._engine.run(self._samples, order, controls))
        self._seen += len(order)
        self._rate = float(rates[-1])
        if not math.isfinite(self._tally.loss):
            raise self._diverged(f"the loss became {self._tally.loss}")
        return self._tally

    def finish_epoch(self) -> Epoch:
        """Validates, saves the weights and logs the metrics."""
        speed = self._seen / (perf_counter() - self._began)
        held = self.material.validation
        validation = self.learner.evaluate(self.material.task, held.inputs, held.targets) if held else None
        if validation and math.isnan(validation.loss):
            raise self._diverged("the validation loss became nan")
        if not self._save_if_finite():
            raise self._diverged("the weights stopped being finite")
        epoch = Epoch(len(self.history) + 1, self._tally, validation, self._rate, perf_counter() - self._began, speed)
        self.history.append(epoch)
        if self.folder:
            self.folder.log(epoch.metrics)
        self._point_out_chance(epoch)
        self._start_epoch()
        return epoch

    def _start_epoch(self) -> None:
        self._tally, self._seen, self._began = Tally(), 0, perf_counter()

    def _checked_order(self, samples: Array) -> Array:
        """An edited loop may pass anything."""
        order, count = np.asarray(samples), len(self.material.train)
        if order.ndim != 1 or order.dtype.kind not in "iu" or not order.size or order.min() < 0 or order.max() >= count:
            raise Error(f"`run` takes one or more sample numbers from 0 to {count - 1}")
        return np.require(order, np.int64, ["C", "A"])

    def _rates(self, count: int) -> Array:
        settings, steps = self.learner.settings, self._steps + np.arange(count)
        epoch_steps = math.ceil(len(self.material.train) / settings.batch)
        losses = [(epoch.validation or epoch.training).loss for epoch in self.history]
        return settings.schedule.rates(settings.optimizer.rate, steps, epoch_steps, self.epoch_count, losses)

    def _save_if_finite(self) -> bool:
        weights = self.learner.read(self.learner.saved_variables)
        if not all(np.isfinite(values).all() for values in weights.values()):
            return False
        if self.folder:
            self.folder.save(weights)
        self._good_weights, self._unsaved = weights, False
        return True

    def _diverged(self, symptom: str) -> Error:
        """Goes back to the last good weights."""
        self.learner.write({variable: self._good_weights[variable.name] for variable in self.learner.saved_variables})
        self.learner.restart_optimizer()
        kept = f"The weights of epoch {len(self.history)} are kept. " if self.history else ""
        return Error(f"{symptom} in epoch {len(self.history) + 1}. {kept}Try a lower lr, a warmup or `clip`")

    def _point_out_chance(self, epoch: Epoch) -> None:
        settled = self._steps >= _STEPS_TO_LEAVE_CHANCE or 1 < epoch.number == self.epoch_count
        if self._chance and settled and epoch.training.loss > _NEAR_CHANCE * self._chance:
            print(
                f"note: the loss sits at chance: guessing gives {self._chance:.4g}. "
                "Try another lr, larger initial weights (`init he`) or `normalize auto`, and check the labels",
                file=sys.stderr,
            )
            self._chance = None
