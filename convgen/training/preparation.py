"""All that happens to the data, and is learnt from it, before the first step."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from convgen.data.accounting import left_out
from convgen.data.arrays import as_inputs, check_finite
from convgen.data.classes import with_shared_classes
from convgen.data.dataset import Split
from convgen.data.identities import SampleRecord, group_names, identities
from convgen.data.model_spec import ModelSpec
from convgen.data.names import Part
from convgen.data.readers.images.faults import BadImages, noted_in
from convgen.data.readers.images.options import combined
from convgen.data.schema import Schema
from convgen.data.sources import Dataset, Source, is_arrays, open_dataset
from convgen.data.splitting import held_out, held_out_by_seed, without_trained
from convgen.data.statistics import balanced_weights, channel_scaling, class_counts
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState, Stream, Task

VALIDATION_PARTS: tuple[Part, ...] = ("validation", "test", "train")  # in the order of preference
_NO_SAMPLES, _NO_HASHES = SampleRecord(), np.empty(0, np.uint64)
_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}  # of last layers that cannot reach 255
_WITHIN_REACH = 3  # of targets, for outputs that start at about 1
_MOVING_LAYERS = ("flatten", "reshape", "crop", "upsample", "pixel_shuffle", "identity", "dropout")


@dataclass(frozen=True)
class TrainingData:
    task: Task
    train: Split
    validation: Split | None
    samples: SampleRecord | None  # with this run's
    is_held_out: bool = False  # the validation samples come from the training part
    roots: tuple[Path, ...] = ()  # the data's folders
    unused: tuple[Split, ...] = ()  # a validation part that has no sample left

    @property
    def schema(self) -> Schema:
        return self.train.schema

    def left_out(self, *others: Split) -> list[str]:
        """What lies among the data, and is in none of these splits or the `others`."""
        return left_out(self.roots, [*filter(None, (self.train, self.validation)), *self.unused, *others])


def gather(
    state: ModelState,
    data: Source | None,
    validation: Source | None,
    schema: Schema | None = None,
    samples: SampleRecord | None = _NO_SAMPLES,
    *,
    inputs_like: Schema | None = None,
    only_held_out: bool = False,
) -> TrainingData:
    """Reads, checks and splits the samples. Arrays are taken as they are given.

    `schema` is that of data which the model has learnt from, if its classes and columns are to stay the same;
    `inputs_like` is, if only its inputs are. `samples` are those that the weights have met, or None to split as a run
    of format version 1 did. With `only_held_out`, no new samples join those that were held out.
    """
    settings = state.settings
    data, validation = (
        settings.data if data is None else data,
        settings.validation if validation is None else validation,
    )
    if data is None:
        raise Error("there is no data to train on. Give --data, a `data` line in the train section, or fit((x, y))")
    dataset = open_dataset(data, "the training arrays")
    other = None if validation is None else open_dataset(validation, "the validation arrays")
    spec = spec_of(state, None if not schema or schema.is_blank else schema, inputs_like)
    spec = replace(spec, lacks_scaling=False)  # training learns one
    train, held = _read_parts(dataset, other, spec)
    if held is not None and is_arrays(other or dataset):
        held = replace(held, schema=Schema())  # numbers, which follow the classes' final order
    train, *others = with_shared_classes([train] if held is None else [train, held], spec)
    task, train = checked_split(state, train)
    splits = TrainingData(task, train, None, samples, roots=(*dataset.roots, *(other.roots if other else ())))
    if others:
        held_task, held = checked_split(state, others[0])
        if held_task is not task:
            raise Error(f"the labels of {held.origin} are of another kind than those of {train.origin}")
        if (validated := _with_validation(splits, held, dataset, other or dataset, spec)).validation:
            return validated
        splits = replace(splits, unused=validated.unused)
    if is_arrays(dataset):
        return replace(splits, samples=samples and samples.after(identities(train), _NO_HASHES, None))
    return _with_part_held_out(splits, dataset, state, only_held_out)


def _with_validation(
    splits: TrainingData, held: Split, dataset: Dataset, other: Dataset, spec: ModelSpec
) -> TrainingData:
    if (samples := splits.samples) is None:
        return replace(splits, validation=held)
    group = None if is_arrays(dataset) else spec.group
    samples = samples.after(identities(splits.train, group_names(splits.train, group)), _NO_HASHES, dataset.source)
    if not is_arrays(other):
        held = _untrained(held, samples, other, spec)
    return replace(splits, validation=held or None, samples=samples, unused=() if held else (held,))


def _with_part_held_out(splits: TrainingData, dataset: Dataset, state: ModelState, only_held_out: bool) -> TrainingData:
    whole, samples, group = splits.train, splits.samples, state.settings.group
    is_binary = splits.task.loss.name == "binary_cross_entropy" and _is_binary(whole)
    labels = whole.targets[whole.rows].ravel() if whole.schema.kind == "classes" or is_binary else None
    if samples is None:
        is_held = held_out_by_seed(len(whole), labels, state.random(Stream.HOLD_OUT))
    else:
        hashes = identities(whole, group_names(whole, group))
        is_trained, was_held = samples.is_trained(hashes, dataset.source), samples.is_held_out(hashes)
        is_held = held_out(hashes, labels, is_trained, was_held, grouped=group is not None)
        if only_held_out and was_held.any():
            held = without_trained(_held_part(whole, was_held), ~is_held[was_held], grouped=group is not None)
            return replace(splits, train=whole.part(~was_held), validation=held or None, is_held_out=True)
        if is_held.mean() > 1 / 2:  # the data is mostly an earlier run's held-out part, and now meant to be trained on
            is_held = held_out(hashes, labels, is_trained, np.zeros_like(was_held), grouped=group is not None)
        samples = samples.after(hashes[~is_held], hashes[is_held], dataset.source)
    if not is_held.any():
        return replace(splits, samples=samples)
    held = _held_part(whole, is_held)
    return replace(splits, train=whole.part(~is_held), validation=held, samples=samples, is_held_out=True)


def _held_part(whole: Split, is_held: Array) -> Split:
    return replace(whole.part(is_held), origin=f"a held-out part of {whole.origin}", left_out=())


def _untrained(split: Split, samples: SampleRecord, dataset: Dataset, spec: ModelSpec) -> Split:
    try:
        groups = group_names(split, spec.group)
    except Error:  # other data need not name the training data's groups
        groups = None
    source = dataset.source if dataset.parts(spec) == ("train",) else None
    is_trained = samples.is_trained(identities(split, groups), source)
    return without_trained(split, is_trained, grouped=groups is not None)


def _read_parts(dataset: Dataset, validation: Dataset | None, spec: ModelSpec) -> tuple[Split, Split | None]:
    def held(known: Schema) -> Split | None:
        like_train = replace(spec, known=known)
        if validation is None:
            return dataset.read(like_train, "validation", "test")
        return validation.read(like_train, *VALIDATION_PARTS)

    try:
        train = dataset.read(spec, "train")
    except BadImages as error:
        faults = [*error.args]
        with suppress(Error), noted_in(faults):  # any other fault may only follow from the lack of a schema
            held(spec.schema)
        raise BadImages(*faults) from None
    if train is None:
        raise Error(f"{dataset.source} has test files, but none to train on")
    return train, held(train.schema)


def _is_binary(split: Split) -> bool:
    return split.targets.size == len(split.targets) and bool(np.isin(split.targets, (0, 1)).all())


def evaluation_split(
    state: ModelState,
    source: Source,
    origin: str,
    schema: Schema | None = None,
    samples: SampleRecord = _NO_SAMPLES,
    parts: tuple[Part, ...] = ("test", "validation", "train"),
) -> Split:
    """The first of these parts that the data has, without the `samples` that are trained. Arrays stay as given."""
    spec, dataset = spec_of(state, schema or Schema()), open_dataset(source, origin)
    split = dataset.read(spec, *parts)
    assert split is not None
    split = with_shared_classes([split], spec)[0]
    if is_arrays(dataset) or samples == _NO_SAMPLES:
        return split
    if not (split := _untrained(split, samples, dataset, spec)):
        raise Error(
            f"the model {'may have been' if samples.unrecorded else 'was'} trained on every sample of {split.origin}, "
            "so a score would flatter it. To see that score all the same, add --include-trained"
        )
    return split


def spec_of(state: ModelState, schema: Schema | None = None, inputs_like: Schema | None = None) -> ModelSpec:
    definition, settings = state.definition, state.settings
    output, loss = definition.output, settings.loss.name if settings.loss else None
    # Layers that only move values leave their range as it is.
    last = next(layer for layer in reversed(definition.layers) if layer.kind not in _MOVING_LAYERS)
    shares = loss == "binary_cross_entropy" or bool(output.logits("sigmoid"))
    gives_map = len(definition.output_shape) == 3 and prod(definition.output_shape[1:]) > 1
    like = schema or inputs_like or Schema()
    # What a classifier could crop away, a new head that gives a map must see.
    resize = settings.resize or (like.resize if schema or not gives_map or like.resize != "crop" else "auto")
    image = settings.image
    if inputs_like:
        image = combined(image, replace(inputs_like.image, targets=None, target_white=None, padding=None))
    return ModelSpec(
        definition.input_shape,
        definition.output_shape,
        "classes" if loss == "cross_entropy" or output.logits("softmax") else "shares" if shares else "values",
        (0, 1) if shares else _RANGES.get(last.kind, (0, 255)),
        settings.loss.arguments.get("ignore") if settings.loss else None,
        settings.label,
        settings.drop,
        "stretch" if resize == "auto" and gives_map else resize,
        state.precision,
        schema,
        settings.normalize.mean if 1 < max(*settings.normalize.std, *settings.normalize.mean) <= 255 else None,
        state.has_given_weights and state.class_labels is None,
        settings.features,
        settings.group,
        settings.class_names,
        settings.class_order,
        settings.channel_axis or like.channel_axis,
        settings.target_range,
        settings.table,
        image,
        settings.mask,
        state.scaling_is_unknown and state.class_labels is None,
    )


def checked_split(state: ModelState, split: Split) -> tuple[Task, Split]:
    inputs = as_inputs(split.inputs, state.input_shape, f"the inputs in {split.origin}")
    if not len(inputs):
        raise Error(f"the inputs in {split.origin} hold no samples")
    task, targets = state.task_for(split.targets, f"the labels in {split.origin}")
    check_finite(inputs, f"the inputs in {split.origin}", split.namer)
    targets = task.rule.check(targets, len(inputs), f"the labels in {split.origin}", split.namer)
    return task, replace(split, inputs=inputs, targets=targets)


def learn_scaling(state: ModelState, train: Split) -> None:
    definition = state.definition
    if state.settings.normalize.learn and not state.steps and not state.scaling_is_settled:
        mean, deviation = channel_scaling(train.inputs, train.chosen)
        state.write({definition.input_mean: mean, definition.input_std: deviation})
        if train.schema.kind in ("values", "image", "input") and not state.has_given_weights:
            _start_near_targets(state, train)
    state.scaling_is_settled = True


def learn_from(state: ModelState, splits: TrainingData) -> float | None:
    """Sets the scaling and the class weights. Gives the loss of a classifier that only guesses."""
    definition, train, loss = state.definition, splits.train, splits.task.loss
    learn_scaling(state, train)
    if loss.name != "cross_entropy":
        return None
    counts = class_counts(train.targets, definition.output_shape[0], loss.ignore, train.chosen)
    if not counts.any():
        raise Error(f"every label in {train.origin} is {loss.ignore}, which the loss ignores")
    if loss.class_weights:
        weights = balanced_weights(counts)
        state.write({loss.class_weights: weights})
        counts = counts * weights
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))


def _start_near_targets(state: ModelState, train: Split) -> None:
    """Steps as small as the rate would take millions of them to move a fresh model's outputs to a house's price."""
    layers = {layer.name: layer for layer in state.definition.layers}
    last, factor = layers[state.definition.output.name], 1.0
    if last.kind == "scale" and last.arguments["factor"]:
        last, factor = layers[last.inputs[0]], last.arguments["factor"]
    own = [each for each in last.variables if each in state.trainable]
    if last.kind not in ("dense", "conv") or len(own) != 2:
        return
    (weight, bias), (mean, deviation) = own, channel_scaling(train.targets, train.chosen)
    if max(np.abs(mean).max(), deviation.max()) <= _WITHIN_REACH * abs(factor):
        return
    state.write({bias: mean / factor})
    if deviation.max() <= _WITHIN_REACH * abs(factor) or state.settings.optimizer.name == "sgd":
        return  # SGD's steps grow with the error
    if state.trainable[0] is weight:
        state.world.note(f"the targets vary widely. End the model in `scale {deviation.max():.0f}` to learn them")
    else:  # the layers in front then have little to do
        by_output = np.abs(deviation / factor).reshape(-1, *[1] * (len(weight.shape) - 1))
        state.write({weight: state.read([weight])[weight.name] * by_output})
