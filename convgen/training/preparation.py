"""All that happens to the data, and is learnt from it, before the first step."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from convgen.data.arrays import are_class_labels, as_inputs, check_finite
from convgen.data.classes import with_shared_classes
from convgen.data.dataset import Split, hold_out
from convgen.data.images.faults import BadImages, noted_in
from convgen.data.needs import Needs
from convgen.data.schema import Schema
from convgen.data.sources import Dataset, Source, is_arrays, open_dataset
from convgen.data.statistics import balanced_weights, channel_scaling, class_counts
from convgen.errors import Error
from convgen.training.learner import Learner, Stream, Task

_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}  # of last layers that cannot reach 255
_WITHIN_REACH = 3  # of targets, for outputs that start at about 1
_MOVING_LAYERS = ("flatten", "reshape", "crop", "upsample", "pixel_shuffle", "identity", "dropout")


@dataclass(frozen=True)
class Material:
    task: Task
    train: Split
    validation: Split | None

    @property
    def schema(self) -> Schema:
        return self.train.schema


def gather(learner: Learner, data: Source | None, validation: Source | None, schema: Schema | None = None) -> Material:
    """Reads and checks the samples. Arrays that come with no validation data are all trained on.

    `schema` is that of data which the model has learnt from, if its classes and columns are to stay the same.
    """
    settings = learner.settings
    if data is None:
        data = settings.data
    if validation is None:
        validation = settings.validation
    if data is None:
        raise Error("there is no data to train on. Give --data, a `data` line in the train section, or fit((x, y))")
    dataset = open_dataset(data, "the training arrays")
    needs = needs_of(learner, None if schema == Schema() else schema)
    train, held = _read_parts(dataset, validation, needs)
    if held is not None and held.origin == train.origin:
        learner.team.note(f"the validation data is the training data, {train.origin}, so its figures flatter the model")
    if held is not None and validation is not None and is_arrays(validation):
        held = replace(held, schema=Schema())  # numbers, which follow the classes' final order
    train, *others = with_shared_classes([train] if held is None else [train, held], needs)
    task, train = checked_split(learner, train)
    if others:
        held_task, held = checked_split(learner, others[0])
        if held_task is not task:
            raise Error(f"the labels of {held.origin} are of another kind than those of {train.origin}")
    elif not is_arrays(dataset):
        by_class = train.schema.kind == "classes" or (task.loss.name == "binary_cross_entropy" and _is_binary(train))
        train, held = hold_out(train, learner.random(Stream.HOLD_OUT), by_class=by_class)
    return Material(task, train, held)


def _read_parts(dataset: Dataset, validation: Source | None, needs: Needs) -> tuple[Split, Split | None]:
    def held(known: Schema) -> Split | None:
        like_train = replace(needs, known=known)
        if validation is None:
            return dataset.read(like_train, "validation", "test")
        return open_dataset(validation, "the validation arrays").read(like_train, "validation", "test", "train")

    try:
        train = dataset.read(needs, "train")
    except BadImages as error:
        faults = [*error.args]
        with suppress(Error), noted_in(faults):  # any other fault may only follow from the lack of a schema
            held(needs.schema)
        raise BadImages(*faults) from None
    if train is None:
        raise Error(f"{dataset.source} has test files, but none to train on")
    return train, held(train.schema)


def _is_binary(split: Split) -> bool:
    return split.targets.size == len(split.targets) and bool(np.isin(split.targets, (0, 1)).all())


def evaluation_split(learner: Learner, source: Source, origin: str, schema: Schema | None = None) -> Split:
    """A data set's test part, or else its validation part, or else all of it."""
    needs = needs_of(learner, schema or Schema())
    split = open_dataset(source, origin).read(needs, "test", "validation", "train")
    assert split is not None
    return with_shared_classes([split], needs)[0]


def needs_of(learner: Learner, schema: Schema | None = None) -> Needs:
    definition, settings = learner.definition, learner.settings
    output, loss = definition.output, settings.loss.name if settings.loss else None
    # Layers that only move values leave their range as it is.
    last = next(layer for layer in reversed(definition.layers) if layer.kind not in _MOVING_LAYERS)
    shares = loss == "binary_cross_entropy" or bool(output.logits("sigmoid"))
    resize = settings.resize or (schema.resize if schema else "auto")
    gives_map = len(definition.output_shape) == 3 and prod(definition.output_shape[1:]) > 1
    return Needs(
        definition.input_shape,
        definition.output_shape,
        "classes" if loss == "cross_entropy" or output.logits("softmax") else "shares" if shares else "values",
        (0, 1) if shares else _RANGES.get(last.kind, (0, 255)),
        settings.loss.arguments.get("ignore") if settings.loss else None,
        settings.label,
        settings.drop,
        "stretch" if resize == "auto" and gives_map else resize,
        learner.precision,
        schema,
        None if settings.normalize.learn else settings.normalize.mean,
        learner.has_given_weights and learner.class_labels is None,
        settings.features,
        settings.group,
        settings.class_names,
        settings.class_order,
        settings.channel_axis,
        settings.target_range,
        settings.table,
        settings.image,
        settings.mask,
    )


def checked_split(learner: Learner, split: Split) -> tuple[Task, Split]:
    inputs = as_inputs(split.inputs, learner.input_shape, f"the inputs in {split.origin}")
    if not len(inputs):
        raise Error(f"the inputs in {split.origin} hold no samples")
    task = learner.task(are_class_labels(split.targets, learner.output_shape))
    check_finite(inputs, f"the inputs in {split.origin}", split.namer)
    targets = task.rule.check(split.targets, len(inputs), f"the labels in {split.origin}", split.namer)
    return task, replace(split, inputs=inputs, targets=targets)


def learn_from(learner: Learner, material: Material) -> float | None:
    """Sets the scaling and the class weights. Gives the loss of a classifier that only guesses."""
    definition, train, loss = learner.definition, material.train, material.task.loss
    if learner.settings.normalize.learn and not learner.steps and not learner.scaling_is_settled:
        mean, deviation = channel_scaling(train.inputs, train.chosen)
        learner.write({definition.input_mean: mean, definition.input_std: deviation})
        if train.schema.kind in ("values", "image", "input") and not learner.has_given_weights:
            _start_near_targets(learner, train)
    learner.scaling_is_settled = True
    if loss.name != "cross_entropy":
        return None
    counts = class_counts(train.targets, definition.output_shape[0], loss.ignore, train.chosen)
    if not counts.any():
        raise Error(f"every label in {train.origin} is {loss.ignore}, which the loss ignores")
    if loss.class_weights:
        weights = balanced_weights(counts)
        learner.write({loss.class_weights: weights})
        counts = counts * weights
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))


def _start_near_targets(learner: Learner, train: Split) -> None:
    """Steps as small as the rate would take millions of them to move a fresh model's outputs to a house's price."""
    layers = {layer.name: layer for layer in learner.definition.layers}
    last, factor = layers[learner.definition.output.name], 1.0
    if last.kind == "scale" and last.arguments["factor"]:
        last, factor = layers[last.inputs[0]], last.arguments["factor"]
    own = [each for each in last.variables if each in learner.trainable]
    if last.kind not in ("dense", "conv") or len(own) != 2:
        return
    (weight, bias), (mean, deviation) = own, channel_scaling(train.targets, train.chosen)
    if max(np.abs(mean).max(), deviation.max()) <= _WITHIN_REACH * abs(factor):
        return
    learner.write({bias: mean / factor})
    if deviation.max() <= _WITHIN_REACH * abs(factor) or learner.settings.optimizer.name == "sgd":
        return  # SGD's steps grow with the error
    if learner.trainable[0] is weight:
        learner.team.note(f"the targets vary widely. End the model in `scale {deviation.max():.0f}` to learn them")
    else:  # the layers in front then have little to do
        by_output = np.abs(deviation / factor).reshape(-1, *[1] * (len(weight.shape) - 1))
        learner.write({weight: learner.read([weight])[weight.name] * by_output})
