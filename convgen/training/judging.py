"""Judges a model on validation data, by the loss and by the measure that suits its task."""

import numpy as np

from convgen.data.dataset import Split
from convgen.runtime.engine import Array
from convgen.training.learner import Learner, Task
from convgen.training.tally import Score, Tally

_SAMPLES_TO_TELL = 16  # whether targets are masks or shades


class Judge:
    """It is given the samples a part at a time. Of each part, every rank takes its own batches."""

    def __init__(self, learner: Learner, task: Task, split: Split) -> None:
        self._learner, self._task, self._split = learner, task, split
        self._tally = Tally()
        self._measure = _measure_for(learner, task, split)
        self._overlaps = np.zeros((2, learner.output_shape[0]))  # each class's intersection and union
        self._errors = np.zeros(len(split) if self._measure == "mae" else 0)  # by sample: parts then change no bit
        on_logits = not learner.definition.output.logits("sigmoid")
        self._needs_sigmoid = task.loss.name == "binary_cross_entropy" and on_logits

    def add(self, part: slice) -> None:
        learner, team = self._learner, self._learner.team
        numbers = np.arange(part.start, part.stop)
        numbers = numbers[numbers // learner.options.batch % team.size == team.rank]
        if not len(numbers):
            return
        inputs, targets = self._split.take(part if team.size == 1 else numbers)
        engine = learner.engine(self._task)
        samples = engine.hold(inputs, targets)
        self._tally.add(engine.evaluate(samples))
        if self._measure:
            outputs = engine.predict(samples).reshape(len(numbers), learner.output_shape[0], -1)
            with np.errstate(all="ignore"):
                self._compare(numbers, outputs, targets)

    def score(self) -> Score:
        for sums in (self._tally.sums, self._overlaps, self._errors):
            self._learner.team.add_up(sums)
        intersections, unions = self._overlaps[:, self._overlaps[1] > 0]
        extras = {}
        if self._measure == "mae":
            extras["mae"] = float(self._errors.mean())
        elif self._measure:
            extras["mean_iou"] = float((intersections / unions).mean()) if len(unions) else 1.0
        return Score(self._tally.loss, self._tally.accuracy, extras)

    def _compare(self, numbers: Array, outputs: Array, targets: Array) -> None:
        if self._task.loss.takes_classes:
            self._overlaps += _class_overlaps(outputs, targets, self._task.loss.ignore)
            return
        outputs, targets = (
            1 / (1 + np.exp(-outputs)) if self._needs_sigmoid else outputs,
            targets.reshape(outputs.shape),
        )
        if self._measure == "mae":
            self._errors[numbers] = np.abs(outputs - targets).mean(axis=(1, 2), dtype=np.float64)
        else:
            chosen, wanted = outputs > 0.5, targets > 0.5
            self._overlaps += [np.count_nonzero(each, axis=(0, 2)) for each in (chosen & wanted, chosen | wanted)]


def _measure_for(learner: Learner, task: Task, split: Split) -> str | None:
    is_map = len(learner.output_shape) > 1
    is_binary = task.loss.name == "binary_cross_entropy"
    if task.loss.takes_classes or (is_binary and np.isin(split.take(slice(_SAMPLES_TO_TELL))[1], (0, 1)).all()):
        return "mean_iou" if is_map else None
    return "mae"


def _class_overlaps(scores: Array, labels: Array, ignore: int | None) -> Array:
    classes, chosen, labels = scores.shape[1], scores.argmax(axis=1).ravel(), labels.astype(np.intp).ravel()
    if ignore is not None:
        chosen, labels = chosen[labels != ignore], labels[labels != ignore]
    right, predicted, present = (
        np.bincount(each, minlength=classes) for each in (labels[chosen == labels], chosen, labels)
    )
    return np.array([right, predicted + present - right])
