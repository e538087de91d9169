"""`convgen data`: how a model's data is read, what it holds, and what is left out."""

from collections.abc import Iterator, Mapping

import numpy as np

from convgen.api import Model
from convgen.data.arrays import blocks, described
from convgen.data.boxes import box_counts
from convgen.data.classes import with_shared_classes
from convgen.data.holdout import group_names
from convgen.data.names import counted, listed
from convgen.data.schema import Schema, is_named, sizes
from convgen.data.sources import Dataset
from convgen.data.split import Split
from convgen.data.statistics import class_counts, soft_counts
from convgen.language import Definition
from convgen.language.settings import SETTINGS, TAKES_ON
from convgen.language.source import printable
from convgen.layers.arguments import literal
from convgen.layers.boxes import CROWD, DIFFICULT
from convgen.layers.context import Value
from convgen.layers.losses import Form, Loss
from convgen.layers.signature import Parameter
from convgen.report.tables import table
from convgen.runtime.engine import Array
from convgen.state.model_spec import spec_of
from convgen.training.splits import TrainingData, checked_split

_MOST_ROWS = 100
_KINDS = {
    "classes": "a class for each sample",
    "labels": "a yes or no for each label",
    "values": "values",
    "mask": "a class for each pixel",
    "image": "an image",
    "input": "each sample's own input",
    "boxes": "a box and a class for each object",
}
_RESIZING = {
    "auto": "scaled, and cropped where that keeps two thirds, or else padded",
    "crop": "scaled, and cropped to the middle",
    "pad": "scaled and padded",
    "stretch": "scaled along each axis by itself",
}


def data_summary(model: Model) -> str:
    settings = model.definition.settings
    dataset = None if settings.data is None else Dataset(settings.data)
    splits = model.training_data(dataset)
    parts = {"train": splits.train, "validation": splits.validation, "test": _test_part(model, dataset, splits)}
    present = {name: split for name, split in parts.items() if split}
    left_out = splits.left_out(*present.values())
    more = [f"... and {len(left_out) - _MOST_ROWS:,} more kinds"] * (len(left_out) > _MOST_ROWS)
    definition, inputs = model.definition, splits.train.each_input
    sections = {
        "Parts": [_part(name, split) for name, split in present.items()],
        **{described("Inputs", name): [*_inputs(each, definition.of(name).rate)] for name, each in inputs.items()},
        **{
            described("Targets", name): [
                *_targets(definition.outputs[name], loss, {part: each.of(name) for part, each in present.items()})
            ]
            for name, loss in splits.task.loss.by_output.items()
        },
        "Decided, as lines of the train section": [*_named_lines(splits.train, definition)],
        "Left out": left_out[:_MOST_ROWS] + more or ["nothing"],
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {printable(line)}" for line in lines)]) for title, lines in sections.items() if lines
    )


def _test_part(model: Model, dataset: Dataset | None, splits: TrainingData) -> Split | None:
    """The test part, unless training validates on it."""
    spec = spec_of(model.state, splits.schema)
    if not dataset or (model.definition.settings.validation is None and "validation" not in dataset.parts(spec)):
        return None
    split = dataset.read(spec, "test")
    return checked_split(model.state, with_shared_classes([split], spec)[0])[1] if split else None


def _part(name: str, split: Split) -> str:
    names = group_names(split, split.schema.group)
    groups = f" in {counted(len({*names}), 'group')}" if names else ""
    return f"{name}: {counted(len(split), 'window' if split.log else 'sample')}{groups}, from {split.where}"


def _inputs(train: Split, rate: int | None) -> Iterator[str]:
    schema = train.schema
    yield f"{sizes(train.inputs.shape[1:])} {train.inputs.dtype} values, {_extent(train.inputs, train)}"
    if train.log:
        step = f", which are {schema.time_step:.6g} apart in time" if schema.time_step else ""
        yield f"windows of {train.log.length:,} of the {len(train.log.readings):,} readings{step}"
    if train.paths and rate:
        seconds = train.inputs.shape[-1] / rate
        yield f"recordings are resampled to {rate:,} Hz, and padded to {seconds:.3g} s or cut to their loudest part"
    elif train.paths:
        yield f"images of another size are {_RESIZING[schema.resize]}"
    if schema.feature_columns:
        yield f"from the column{'s' * (len(schema.feature_columns) > 1)} {listed(schema.feature_columns, 16)}"


def _targets(output: Value, loss: Loss, present: Mapping[str, Split]) -> Iterator[str]:
    schema = (train := present["train"]).schema
    columns = f", from {listed(schema.label_columns, 16)}" if schema.label_columns else ""
    kind = "a probability for each class" if loss.form is Form.PROBABILITIES else _KINDS[schema.kind or "values"]
    kind = kind.replace("pixel", "reading") if train.log else kind
    yield f"{kind}{columns}, for the {loss.name} loss"
    outputs = output.classes
    if loss.form is Form.BOXES:
        counts = [box_counts(each.targets, outputs, each.subset) for each in present.values()]
        yield from _box_facts(present)
    elif loss.form is Form.PROBABILITIES:
        counts = [soft_counts(each.targets, each.subset).round().astype(int) for each in present.values()]
    elif loss.takes_classes or (outputs == 1 and schema.kind in ("classes", "mask")):
        outputs = max(2, outputs)
        counts = [class_counts(each.targets, outputs, loss.ignore, each.subset) for each in present.values()]
    elif schema.kind == "labels":
        counts = [_label_counts(each) for each in present.values()]
    else:
        yield f"{sizes(train.targets.shape[1:])} values, {_extent(train.targets, train)}"
        return
    names = schema.output_names(outputs)
    rows = [[str(at), names[at], *(f"{each[at]:,}" for each in counts)] for at in range(min(outputs, _MOST_ROWS))]
    yield from table(["output", "class", *present], rows, text_columns=2)
    if outputs > _MOST_ROWS:
        yield f"... and {outputs - _MOST_ROWS:,} more"


def _box_facts(parts: Mapping[str, Split]) -> Iterator[str]:
    for name, split in parts.items():
        empty = difficult = crowds = 0
        for block in blocks(split.targets, rows=split.subset):
            flags = block[block[..., 0] >= 0, -1]
            empty += int((block[..., 0] < 0).all(axis=1).sum())
            difficult, crowds = difficult + int((flags == DIFFICULT).sum()), crowds + int((flags == CROWD).sum())
        facts = {"image": (empty, " with no objects"), "difficult object": (difficult, ""), "crowd": (crowds, "")}
        if found := [counted(count, noun) + rest for noun, (count, rest) in facts.items() if count]:
            yield f"{name} has {', '.join(found)}"


def _label_counts(split: Split) -> Array:
    marks = (block.reshape(*block.shape[:2], -1) > 0.5 for block in blocks(split.targets, rows=split.subset))
    return np.asarray(sum(each.sum(axis=(0, 2)) for each in marks))


def _extent(values: Array, split: Split) -> str:
    lows, highs = zip(
        *((np.fmin.reduce(block, None), np.fmax.reduce(block, None)) for block in blocks(values, rows=split.subset)),
        strict=True,
    )
    return f"from {np.fmin.reduce(lows):.10g} to {np.fmax.reduce(highs):.10g}"


def _named_lines(train: Split, definition: Definition) -> list[str]:
    """`_lines` for all inputs and outputs. Those that are for one of several say which."""
    lines = []
    for side, splits in (("input", train.each_input), ("output", train.each_output)):
        for name, split in splits.items():
            for line in _lines(split, definition.of(name).rate):
                if side in (sides := TAKES_ON.get(line.split()[0], ())) or not sides:
                    lines.append(line + f" on={name}" * bool(name and sides))
    return [*dict.fromkeys(lines)] if train.has_several else [*_lines(train, definition.rate)]


def _lines(train: Split, rate: int | None) -> Iterator[str]:
    """What was decided, as a model file would state it. Each table may have a delimiter of its own."""
    schema: Schema = train.schema
    if schema.label_columns and len(schema.label_columns) <= _MOST_ROWS:
        yield f"label {' '.join(_column(name, schema) for name in schema.label_columns)}"
    if train.paths and not rate:
        yield f"resize {schema.resize}"
    if schema.group is not None:
        yield f"group {schema.group}" if isinstance(schema.group, int) else f'group "{schema.group}"'
    if schema.channel_axis:
        yield f"channel_axis {schema.channel_axis}"
    if schema.target_range:
        yield "target_range {:g} {:g}".format(*schema.target_range)
    for name in ("window", "table", "image", "mask"):
        values = vars(getattr(schema, name))
        decided = (
            each for each in SETTINGS[name].parameters if values[each.name] is not None and each.name != "delimiter"
        )
        if options := [f"{each.name}={_written(values[each.name], each)}" for each in decided]:
            yield " ".join([name, *options])


def _column(name: str, schema: Schema) -> str:
    return f'"{name}"' if is_named(schema.columns) and '"' not in name else str(schema.columns.index(name))


def _written(value: object, parameter: Parameter) -> str:
    return f'"{value}"' if isinstance(value, str) and value not in parameter.arg_type.words else literal(value)
