"""Logs: tables with a reading in each row, which `window` cuts into samples."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convgen.data.arrays import blocks, checksum
from convgen.data.cache import map_blocks
from convgen.data.globs import Globs, ambiguous, matches, pattern_for
from convgen.data.holdout import group_names
from convgen.data.listing import Folder
from convgen.data.log import Log, index_in, stretch_hashes, windows_of
from convgen.data.names import Part, Parts, counted, group_by, listed, name_key, part_of, words
from convgen.data.readers.tabular import reader
from convgen.data.readers.tabular.formats import OTHER_SUFFIXES, SUFFIXES, TableSource, is_table, table_name
from convgen.data.readers.tabular.label_columns import named_classes, targets_in
from convgen.data.readers.tabular.recordings import Recordings, changes
from convgen.data.readers.tabular.selection import by_part, class_name, stated_sheets, table_files
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import ModelSpec, Schema, Unlabelled, WindowOptions, sizes
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note
from convgen.util.system import relative_path, with_slashes

_NUMBERED = re.compile(r"\D\d|\d\D")
_ENDING = re.compile(r"[\d\s_.()-]+$")  # of a recording's name: its number or its date
_NOTES = {"meta", "metadata", "readme", "license"}
_SENSORS = {
    **dict.fromkeys(("acc", "accel", "accelerometer", "acceleration"), "acceleration"),
    **dict.fromkeys(("gyr", "gyro", "gyroscope"), "rotation"),
    **dict.fromkeys(("mag", "magnetometer"), "magnetism"),
    **{name: name for name in ("gravity", "orientation", "barometer")},
}
_OTHER_RATE = 1.2  # the ratio of usual steps from which a recording is named


def find(place: Folder, spec: ModelSpec) -> Parts:
    """Each table under a folder is a recording. The names of folders, files or sheets tell the parts."""
    path = Path(place.path)
    if path.is_file():
        return _parts([path] * is_table(path), path, spec)
    files = [file for folder in place.walk() for file in table_files(folder, spec)]
    files = files or [file for folder in place.walk() for file in folder.files(*OTHER_SUFFIXES)]
    return _parts([file for file in files if _NOTES.isdisjoint(words(relative_path(file, path)))], path, spec)


def find_matching(globs: Globs, spec: ModelSpec) -> Parts:
    files = [Path(each.path) for each in matches(globs.images, SUFFIXES + OTHER_SUFFIXES)]
    if globs.targets or not files:
        problem = "a log has its labels in a column" if files else f"no table fits {globs.images}"
        raise Error(f'{problem}. Name the recordings alone, as in `data images="walks/*/accelerometer.csv"`')
    return _parts(files, next(iter(globs.roots), files[0]), spec)


def _parts(files: list[Path], path: Path, spec: ModelSpec) -> Parts:
    sheets = [stated_sheets(file, spec) for file in files]
    sources = [source for allowed, _ in sheets for source in allowed]
    read = partial(_read, [source for allowed, every in sheets for source in every if source not in allowed])
    _check_one_sensor(sources, path, spec)
    found = by_part({source: _part_name(source, path) for source in sources})
    parts: Parts = {part: partial(read, each, path, spec, None) for part, each in found.items()}
    if "train" in found and (column := Table(found["train"][:1], spec).part_column) is not None:
        named = {part for part in reader.parts_in(Table(found["train"], spec), column)[0] if part}
        del parts["train"]
        parts |= {part: partial(read, found["train"], path, spec, part) for part in named}
    return parts


def _check_one_sensor(sources: list[TableSource], top: Path, spec: ModelSpec) -> None:
    """Phone apps write a table for each sensor, all with the columns x, y and z. These are no separate recordings."""
    classes = words(" ".join(spec.class_names or spec.schema.class_names))

    def sensor(source: TableSource) -> str | None:
        own = words(f"{relative_path(source.path, top)} {source.sheet or ''}")
        return next((_SENSORS[word] for word in reversed(own) if word in _SENSORS and word not in classes), None)

    if len(found := [each for name, each in group_by(sources, sensor).items() if name]) < 2:
        return
    lines = [
        f'table sheet="{each[0].sheet}"'
        if each[0].is_one_of_several
        else Globs(pattern_for([with_slashes(source.path) for source in each], _name_pattern(each))).line()
        for each in found
    ]
    examples = listed([str(each[0]) for each in found], 3)
    raise ambiguous(f"{examples} are of different sensors. Join their columns in one table, or take one sensor", *lines)


def _name_pattern(sources: list[TableSource]) -> str:
    names = {source.path.stem for source in sources}
    shared = [word for word in re.findall(r"[A-Za-z]+", min(names)) if all(word in name for name in names)]
    return min(names) if len(names) == 1 else "*".join(["", *shared, ""])


def inputs(path: Path, spec: ModelSpec) -> Iterator[reader.InputChunk]:
    """The windows to predict from. Each is named for its first row."""
    for source in stated_sheets(path, spec)[0]:
        log = Recordings([source], spec, labelled=False)
        starts, done = log.starts(), 0
        for block in blocks(input_windows(log, starts)):
            yield [f"{source}:{row}" for row in log.rows(starts[done : done + len(block)]).tolist()], block
            done += len(block)


def input_windows(log: Recordings, starts: Array) -> Array:
    return windows_of(log.readings.reshape(-1, *log.reading_shape), starts, log.length)


def output_readings(spec: ModelSpec) -> range:
    """For each column of a model's map, the reading of its window that it stands for."""
    *rest, columns = spec.output_shape
    length = spec.input_shape[-1]
    first, hop = (0, 1) if columns == length else spec.output_timing or (None, 0)
    if first is None or len(rest) > 1:
        raise Error(
            f"cannot tell which readings of a window of {length} the model's {sizes(spec.output_shape)} outputs are "
            "for. Keep the length with `pad=same`, make the model causal, or end it in `global_avgpool` and `dense`"
        )
    return range(first, first + columns * hop, hop)


def _part_name(source: TableSource, top: Path) -> str:
    """A single file is the training part, whatever its name."""
    names = [] if source.path == top else [*Path(relative_path(source.path, top)).parts[:-1], table_name(source.path)]
    named = [name for name in (*names, source.sheet if source.is_one_of_several else None) if name and part_of(name)]
    return str(part_of(named[0])) if named else ""


def _read(
    other_sheets: list[TableSource], sources: list[TableSource], top: Path, spec: ModelSpec, part: Part | None
) -> Split:
    """`part` is that of the rows to take, where a column tells."""
    log = Recordings(sources, spec, labelled=spec.table.files != "classes")
    table, starts, left_out = log.table, log.starts(), log.left_out()
    labels, schema = _labels(log, top, spec)
    runs, targets = log.stretches, None
    is_one_class = labels is not None and not spec.gives_map and _are_classes(labels, schema)
    if labels is not None and is_one_class:
        runs = np.union1d(runs, changes(_spelt_alike(labels, schema, spec)))
        if (is_mixed := index_in(runs, starts) != index_in(runs, starts + log.length - 1)).all():
            raise Error(
                f"every window of {table.where} spans two labels, as the label changes {len(runs) - 2:,} times. Use "
                "a shorter input or stride, or a model that gives a class for each reading"
            )
        if is_mixed.any():
            count, first = counted(int(is_mixed.sum()), "window"), log.place(starts[is_mixed.argmax()])
            left_out.append(f"{count} of {table.where} with two labels, such as that from {first}")
        starts = starts[~is_mixed]
    if labels is not None and spec.gives_map:
        wanted = output_readings(spec)
        targets = windows_of(labels, starts + wanted.start, wanted[-1] - wanted.start + 1, wanted.step)
        schema = replace(schema, kind="mask") if schema.kind == "classes" else schema
    elif labels is not None:
        targets = labels[starts + log.length - 1]
    run_classes = np.zeros(len(runs) - 1, np.int64)
    if labels is not None and is_one_class:
        run_classes = np.unique(labels[runs[:-1]], axis=0, return_inverse=True)[1].ravel()
    stretches = stretch_hashes(log.readings, log.bounds, runs, run_classes, starts, log.length)
    windows = input_windows(log, starts)
    split = Split(
        windows,
        windows if targets is None else targets,
        table.where,
        _schema(log, schema, spec),
        lambda row: f"the window from {log.place(starts[row])}",
        checksum=checksum(starts, checksum(log.readings)),
        groups=_groups(log, starts, top, spec),
        other_files=[*dict.fromkeys(str(source.path) for source in sources)],
        left_out=(*left_out, *reader.unused_in(table, log.roles, other_sheets, log.time)),
        log=Log(log.readings, log.bounds, log.length, starts, stretches),
    )
    if part is None or table.part_column is None:
        return split
    names, codes = reader.parts_in(table, table.part_column)
    is_wanted = np.array([each == part for each in names])[codes[log.rows(starts)]]
    if not is_wanted.any():
        raise Error(f"the {part} rows of {table.where} fill no window of {log.length:,} readings")
    return replace(split.select(is_wanted), where=f"the {part} rows of {table.where}")


def _named_classes(sources: Sequence[TableSource], top: Path, spec: ModelSpec) -> list[str] | None:
    """The class of each recording, by its folder's name or its own: `walk/1.csv`, `walk_1.csv`, `walk_1/raw.csv`.

    Names such as `subject1` are classes only if the model says so.
    """
    trails = [Path(relative_path(each.path, top)).parts[-2::-1] for each in sources]
    levels, names = [[*level] for level in zip(*trails, strict=False)], [*map(class_name, sources)]
    unnumbered = [[_ENDING.sub("", name) for name in each] for each in (*levels, names)]
    choices = [each for each in (*levels, *unnumbered) if all(each) and not any(map(part_of, each))]
    choices = [*{(*map(name_key, each),): each for each in reversed(choices)}.values()][::-1]
    if known := {*map(name_key, spec.class_names or spec.schema.class_names)}:
        return next((each for each in (*choices, names) if {*map(name_key, each)} <= known), None)
    fitting = [each for each in choices if len({*each}) > 1 and not any(map(_NUMBERED.search, each))]
    if fitting[1:]:
        lines = " or ".join(f"`class_names {listed([*dict.fromkeys(each)]).replace(',', '')}`" for each in fitting)
        raise Error(f"the classes in {top} may be the folders' names or the files'. Write {lines} in the train section")
    return fitting[0] if fitting else names if spec.table.files == "classes" else None


def _labels(log: Recordings, top: Path, spec: ModelSpec) -> tuple[Array | None, Schema]:
    """One for each reading, or None for an autoencoder."""
    table, columns = log.table, log.roles.labels
    if columns and spec.table.files != "classes":
        if not spec.label and not spec.schema.label_columns:
            note(f"the labels are in column {table.listed(columns)} of {table.where}")
        labels, schema = targets_in(table, columns, log.numbers, log.spec)
        return log.ordered(labels), replace(schema, label_columns=tuple(table.names[at] for at in columns))
    if spec.may_be_autoencoder:
        return None, Schema("input")
    classes = None if spec.schema.label_columns else _named_classes(table.sources, top, spec)
    if classes and (spec.target_type != "values" or spec.output_shape[0] >= len({*classes})):
        labels, schema = named_classes(classes, table.locations[:, 0])
        return log.ordered(labels), schema
    missing = listed(spec.schema.label_columns) or "add one, or put the recordings in a folder for each class"
    raise Unlabelled(f"{table.where} has no column of labels: {missing}")


def _spelt_alike(labels: Array, schema: Schema, spec: ModelSpec) -> Array:
    """`Walk` and `walk` are one class, unless there is an output for each."""
    if schema.kind != "classes" or len(schema.class_names) <= spec.classes:
        return labels
    return map_blocks(labels, np.unique([*map(name_key, schema.class_names)], return_inverse=True)[1].__getitem__)


def _are_classes(labels: Array, schema: Schema) -> bool:
    return schema.kind == "classes" or (
        schema.kind == "labels" and all(np.isin(b, (0, 1)).all() for b in blocks(labels))
    )


def _groups(log: Recordings, starts: Array, top: Path, spec: ModelSpec) -> Array | None:
    if log.roles.group is not None:
        return reader.groups_in(log.table, log.roles.group, log.rows(starts))
    if log.spec.group is not None or log.group is None:
        return None
    paths = [source.path.as_posix() for source in log.table.sources]
    files = Split(np.zeros(len(paths)), np.zeros(len(paths)), str(top), namer=paths.__getitem__, paths=paths)
    names = group_names(files, log.group, required=not spec.known)
    return np.array(names)[log.files(starts)] if names and None not in names else None


def _schema(log: Recordings, schema: Schema, spec: ModelSpec) -> Schema:
    assert spec.window
    table, step = log.table, usual_step(log, spec)
    return replace(
        schema,
        columns=table.names,
        feature_columns=tuple(table.names[at] for at in log.roles.features),
        table=reader.stored_options(table, None, log.numbers, []),
        window=WindowOptions(log.stride, None if log.time is None else table.names[log.time], spec.window.gap),
        time_step=step,
    )


def usual_step(log: Recordings, spec: ModelSpec, *, must_fit: bool = False) -> float | None:
    """Between the times of two readings, or None if the recordings differ. Nothing is resampled."""
    steps = np.where(np.diff(log.bounds) >= log.length, log.usual_steps, np.nan)
    if np.isnan(steps).all():
        return spec.schema.time_step
    usual = spec.schema.time_step or float(np.nanmedian(steps))
    thousands = np.log(steps / usual) / np.log(1000)  # a whole number of them is only another unit
    if not (is_other := np.abs(thousands - thousands.round()) * np.log(1000) > np.log(_OTHER_RATE)).any():
        return usual
    others = "the model's own" if spec.schema.time_step else "most"
    place, step = log.place(log.bounds[is_other.argmax()]), steps[is_other.argmax()]
    found = f"the readings from {place} are {step:.4g} apart in time, and {others} {usual:.4g}"
    if must_fit:
        raise Error(f"{found}. Resample them; or remove the column of times, to take them as they are")
    note(f"{found}. None is resampled")
    return spec.schema.time_step
