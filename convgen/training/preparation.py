"""All that happens to the data, and is learnt from it, before the first step."""

from dataclasses import dataclass, replace

import numpy as np

from convgen.data.arrays import check_finite
from convgen.data.dataset import Split, hold_out
from convgen.data.schema import Schema
from convgen.data.sources import Source, is_arrays, open_dataset
from convgen.data.statistics import balanced_weights, channel_scaling, class_counts
from convgen.errors import Error
from convgen.training.learner import Learner, Stream, Task


@dataclass(frozen=True)
class Material:
    task: Task
    train: Split
    validation: Split | None

    @property
    def schema(self) -> Schema:
        return self.train.schema


def gather(learner: Learner, data: Source | None, validation: Source | None, schema: Schema | None = None) -> Material:
    """Reads and checks the samples. Arrays that come with no validation data are all trained on."""
    settings = learner.settings
    if data is None:
        data = settings.data
    if validation is None:
        validation = settings.validation
    if data is None:
        raise Error("there is no data to train on. Give --data, a `data` line in the train section, or fit((x, y))")
    dataset = open_dataset(data, learner.definition.input_shape, "the training arrays")
    if dataset.train is None:
        raise Error(f"{data} has test files, but none to train on")
    task, train = checked_split(learner, dataset.train)
    held = dataset.test if validation is None else evaluation_split(learner, validation, "the validation arrays")
    if held is not None:
        held_task, held = checked_split(learner, held)
        if held_task is not task:
            raise Error(f"the labels of {held.origin} are of another kind than those of {train.origin}")
    elif not is_arrays(data):
        by_class = task.loss.takes_classes and train.targets.ndim == 1
        train, held = hold_out(train, learner.random(Stream.HOLD_OUT), by_class=by_class)
    return Material(task, train, held)


def evaluation_split(learner: Learner, source: Source, origin: str, schema: Schema | None = None) -> Split:
    """A data set's test part or, if it has none, all of it."""
    dataset = open_dataset(source, learner.definition.input_shape, origin)
    return next(split for split in (dataset.test, dataset.train) if split is not None)


def checked_split(learner: Learner, split: Split) -> tuple[Task, Split]:
    names = f"the inputs in {split.origin}", f"the labels in {split.origin}"
    task, inputs, targets = learner.checked(split.inputs, split.targets, names)
    check_finite(inputs, names[0])
    return task, replace(split, inputs=inputs, targets=targets)


def learn_from(learner: Learner, material: Material) -> float | None:
    """Sets the input scaling and the class weights. Gives the loss of a classifier that only guesses."""
    definition, train, loss = learner.definition, material.train, material.task.loss
    if learner.settings.normalize.learn and not learner.steps and not learner.scaling_is_settled:
        mean, deviation = channel_scaling(train.inputs)
        learner.write({definition.input_mean: mean, definition.input_std: deviation})
    learner.scaling_is_settled = True
    if loss.name != "cross_entropy":
        return None
    counts = class_counts(train.targets, definition.output_shape[0], loss.ignore)
    if not counts.any():
        raise Error(f"every label in {train.origin} is {loss.ignore}, which the loss ignores")
    if loss.class_weights:
        weights = balanced_weights(counts)
        learner.write({loss.class_weights: weights})
        counts = counts * weights
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))
