"""Reads and checks the samples to train on, and those to score."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from convgen.data.arrays import check_finite, described
from convgen.data.classes import with_shared_classes
from convgen.data.holdout import (
    NO_HASHES,
    SampleRecord,
    group_names,
    held_out_by_seed,
    identities,
    to_record,
    without_trained,
)
from convgen.data.names import Part
from convgen.data.readers.errors import BadImages, collect_bad_images
from convgen.data.reshaping import as_one_hot
from convgen.data.schema import ModelSpec, Schema
from convgen.data.sources import Dataset, Source, is_arrays, left_out, open_dataset
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import by_name
from convgen.layers.losses import Form
from convgen.runtime.engine import Array
from convgen.state.model_spec import spec_of
from convgen.state.model_state import ModelState, Task
from convgen.state.step_inputs import RandomStream

VALIDATION_PARTS: tuple[Part, ...] = ("validation", "test", "train")  # in the order of preference
_NO_SAMPLES = SampleRecord()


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

    @property
    def fingerprints(self) -> tuple[str, str | None]:
        return self.train.fingerprint, self.validation.fingerprint if self.validation else None

    def left_out(self, *others: Split) -> list[str]:
        """What lies among the data, and is in none of these splits or the `others`."""
        return left_out(self.roots, [*filter(None, (self.train, self.validation)), *self.unused, *others])


def load_splits(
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
    `inputs_like` is, if only its inputs are. `samples` are those that the weights were trained on, or None to split as
    a run of format version 1 did. With `only_held_out`, no new samples join those that were held out.
    """
    settings = state.settings
    data = settings.data if data is None else data
    validation = settings.validation if validation is None else validation
    if data is None:
        raise Error("there is no data to train on. Give --data, a `data` line in the train section, or fit((x, y))")
    dataset = open_dataset(data, "the training arrays")
    other = None if validation is None else open_dataset(validation, "the validation arrays")
    spec = spec_of(state, None if not schema or schema.is_blank else schema, inputs_like)
    spec = spec.changed(lacks_scaling=False)  # training learns one
    train, valid = _read_parts(dataset, other, spec)
    if valid is not None and valid.is_as_given:  # its numbers follow the classes' final order
        valid = valid.with_outputs({name: replace(each, schema=Schema()) for name, each in valid.each_output.items()})
    train, *others = with_shared_classes([train] if valid is None else [train, valid], spec)
    task, train = checked_split(state, train)
    splits = TrainingData(task, train, None, samples, roots=(*dataset.roots, *(other.roots if other else ())))
    if others:
        valid_task, valid = checked_split(state, others[0])
        if state.definition.detector:  # the validation part may have needed room for more boxes
            task, train = checked_split(state, train)
            splits = replace(splits, task=task, train=train)
        forms = {name: {each.form, valid_task.loss.by_output[name].form} for name, each in task.loss.by_output.items()}
        if soft := [name for name, each in forms.items() if each == {Form.CLASSES, Form.PROBABILITIES}]:
            (task, train), (valid_task, valid) = (_softened(state, each, soft) for each in (train, valid))
            splits = replace(splits, task=task, train=train)
        if valid_task is not task:
            raise Error(f"the labels of {valid.where} are of another kind than those of {train.where}")
    if samples is None:
        if valid is not None or is_arrays(dataset):
            return replace(splits, validation=valid)
        is_held = held_out_by_seed(len(train), _strata(splits), state.random(RandomStream.HOLD_OUT))
        return _divided(splits, None, is_held, np.zeros_like(is_held))
    groups = group_names(train, spec.group, required=settings.group is not None and not is_arrays(dataset))
    hashes = identities(train, groups)
    training = to_record(hashes, train.windows) if valid is not None or is_arrays(dataset) else NO_HASHES
    if valid is not None and not is_arrays(other or dataset):
        valid = _without_trained(valid, samples, other or dataset, spec, training)
    if valid or is_arrays(dataset):
        splits = replace(splits, validation=valid or None, samples=samples.after(training, NO_HASHES))
    else:
        marks = samples.divide(
            hashes,
            _strata(splits),
            dataset.source,
            grouped=groups is not None,
            keep=only_held_out,
            windows=train.windows,
        )
        splits = _divided(splits, *marks)
    return splits if valid or valid is None else replace(splits, unused=(valid, *splits.unused))


def _softened(state: ModelState, split: Split, names: list[str]) -> tuple[Task, Split]:
    """With one-hot targets in place of these outputs' class numbers, to go with another split's soft ones."""
    outputs = split.each_output
    for name in names:
        if (own := outputs[name]).targets.shape[1:] != (shape := state.output_shapes[name]):
            schema = replace(own.schema, kind=own.schema.kind and "labels")
            outputs[name] = replace(own, targets=as_one_hot(own.targets, shape[0]), schema=schema)
    return checked_split(state, split.with_outputs(outputs))


def _strata(splits: TrainingData) -> Array | None:
    """Each sample's class, in the first output that gives it one."""
    for name, loss in splits.task.loss.by_output.items():
        whole = splits.train.of(name)
        is_single = whole.targets.size == len(whole.targets)
        is_binary = loss.activation == "sigmoid" and is_single and np.isin(whole.targets, (0, 1)).all()
        if whole.schema.kind == "classes" or is_binary:
            return whole.targets[whole.rows].ravel()
    return None


def _divided(splits: TrainingData, samples: SampleRecord | None, is_held: Array, is_trained: Array) -> TrainingData:
    whole, splits = splits.train, replace(splits, samples=samples)
    if not is_held.any():
        return splits
    held = replace(whole.select(is_held), where=f"a held-out part of {whole.where}", left_out=())
    held = without_trained(held, is_trained[is_held])
    unused = () if held else (held,)
    return replace(splits, train=whole.select(~is_held), validation=held or None, is_held_out=True, unused=unused)


def _without_trained(
    split: Split, samples: SampleRecord, dataset: Dataset, spec: ModelSpec, training: Array = NO_HASHES
) -> Split:
    """`training` has the hashes of the samples that are about to be trained on."""
    hashes = identities(split, group_names(split, spec.group))
    source = dataset.source if dataset.parts(spec) == ("train",) else None
    return without_trained(split, samples.is_trained(hashes, source, training, split.windows))


def _read_parts(dataset: Dataset, validation: Dataset | None, spec: ModelSpec) -> tuple[Split, Split | None]:
    def read_validation(known: Schema) -> Split | None:
        parts = VALIDATION_PARTS if validation else ("validation", "test")
        return (validation or dataset).read(spec.knowing(known), *parts)

    try:
        train = dataset.read(spec, "train")
    except BadImages as error:
        faults = [*error.args]
        with suppress(Error), collect_bad_images(faults):  # any other fault may only follow from the lack of a schema
            read_validation(spec.schema)
        raise type(error)(*faults) from None
    if train is None:
        raise Error(f"{dataset.source} has test files, but none to train on")
    return train, read_validation(train.schema)


def evaluation_split(
    state: ModelState, source: Source, schema: Schema | None = None, samples: SampleRecord = _NO_SAMPLES, *parts: Part
) -> Split:
    """The first of `parts`, or else the test part, without the `samples` that are trained. Arrays stay as given."""
    spec, dataset = spec_of(state, schema or Schema()), open_dataset(source)
    split = dataset.read(spec, *parts or ("test", "validation", "train"))
    assert split is not None
    split = with_shared_classes([split], spec)[0]
    if is_arrays(dataset) or samples == _NO_SAMPLES:
        return split
    if not (split := _without_trained(split, samples, dataset, spec)):
        was = "may have been" if samples.unrecorded or samples.sketch else "was"
        raise Error(
            f"the model {was} trained on every sample of {split.where}, "
            "so a score would flatter it. To see that score all the same, add --include-trained"
        )
    return split


def checked_split(state: ModelState, split: Split) -> tuple[Task, Split]:
    (x, y), inputs_in, labels_in = split.arrays, f"the inputs in {split.where}", f"the labels in {split.where}"
    inputs = by_name(state.as_inputs(x, inputs_in))
    if not (count := len(split.inputs)):
        raise Error(f"{inputs_in} hold no samples")
    for name, each in split.each_output.items():
        state.ignore_void(each.schema.mask.ignore, name)
    task, y = state.task_for(y, labels_in)
    for name, values in inputs.items():
        check_finite(values, described(inputs_in, name), split.namer)
    targets, definition = by_name(task.checked(y, count, labels_in, split.namer)), state.definition
    outputs = {
        name: replace(each, inputs=inputs[definition.input_for(name)], targets=targets[name])
        for name, each in split.each_output.items()
    }
    return task, Split.joined(
        {name: replace(each, inputs=inputs[name]) for name, each in split.each_input.items()}, outputs
    )
