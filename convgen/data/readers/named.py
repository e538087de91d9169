"""Data for a model with several inputs or outputs, whose arrays, columns or folders of images go by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from convgen.data.arrays import check_finite, described
from convgen.data.globs import Globs
from convgen.data.listing import Folder
from convgen.data.missing import missing_rows, past_missing
from convgen.data.names import Part, Parts, counted, group_by, listed, natural_sorted, part_of, words
from convgen.data.readers import numpy_files
from convgen.data.readers.images.samples import input_split, pair_split
from convgen.data.readers.numpy_files import ArrayFile
from convgen.data.readers.tabular import reader as tabular
from convgen.data.readers.tabular.formats import is_table
from convgen.data.readers.tabular.named_columns import columns_called, with_header
from convgen.data.readers.tabular.selection import stated_sheets, table_files
from convgen.data.readers.tabular.table import Table
from convgen.data.reshaping import fit_inputs, fit_targets, fit_to_model, with_inputs_as_targets
from convgen.data.roles import role_of
from convgen.data.schema import ModelSpec, Schema, Unlabelled
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import SOLE, Named
from convgen.runtime.engine import Array

_Item = TypeVar("_Item")
_CHUNK_ELEMENTS = 1 << 21


def find(top: Folder | Globs, spec: ModelSpec, find_plain: Callable[[ModelSpec], Parts]) -> Parts:
    """`find_plain` reads any layout for one input and one output, which serves where only one needs labels."""
    needing = [name for name, each in spec.outputs if each.needs_targets and not each.may_be_autoencoder]
    is_plain = not spec.inputs and len(needing) <= 1
    if isinstance(top, Folder) and not (is_plain and not _names_an_output(top, spec)):
        if parts := _in_arrays(top, spec) or tabular.find(top, with_header(spec)) or _in_folders(top, spec):
            return {part: partial(_fitted, read, spec) for part, read in parts.items()}
        if not Path(top.path).exists():
            raise Error(f"there is no data at {top}")
    if not is_plain:
        raise _unfit(top, [name for name, _ in spec.inputs + spec.outputs])
    output = next(iter(needing), None) or next(name for name, each in spec.outputs if each.needs_targets)
    return {part: partial(_plain, read, output, spec) for part, read in find_plain(spec.of(output)).items()}


def _unfit(place: object, names: Sequence[str]) -> Error:
    needed = f"an array, columns or a folder of images for each of {listed(names, 12)}"
    return Error(f"{place} must be a .npz file, a table or a folder, with {needed}")


def _names_an_output(top: Folder, spec: ModelSpec) -> bool:
    path = Path(top.path)
    for table in [path] if path.is_file() and is_table(path) else table_files(top, spec):
        with suppress(Error):  # the reader says what is wrong with it
            header = Table(stated_sheets(table, spec)[0][:1], spec)
            if any(each.label or columns_called(header, name, set()) for name, each in spec.outputs):
                return True
    found = [each.name for each in _arrays(top)] + [
        each.name for own in _part_folders(top).values() for each in own.folders
    ]
    return any(_is_called(each, name) for each in found for name, _ in spec.outputs)


def _plain(read: Callable[[], Split], output: str, spec: ModelSpec) -> Split:
    split = fit_to_model(read(), spec.of(output))
    return _with_reconstructions({SOLE: split}, {output: split}, spec)


def _fitted(read: Callable[[], Split], spec: ModelSpec) -> Split:
    """As `fit_to_model`, for each input and output."""
    whole = read()
    inputs = {name: fit_inputs(each, spec.of(name)) for name, each in whole.each_input.items()}
    outputs = {}
    for name, split in whole.each_output.items():
        if name not in spec.each_output:
            continue
        own = replace(spec.of(name), label=(name,))  # the targets are meant, even if they have the input's shape
        partner = inputs[own.input_name if spec.inputs else SOLE]
        schema = replace(split.schema, resize=partner.schema.resize, channel_axis=own.channel_axis, group=own.group)
        schema = schema if split.paths else replace(schema, image=partner.schema.image)
        split = replace(split, inputs=partner.inputs, schema=schema)
        outputs[name] = _with_fitted_targets(split, own) if name else fit_targets(split, own)
    return _with_reconstructions(inputs, outputs, spec)


def _with_fitted_targets(split: Split, spec: ModelSpec) -> Split:
    (split,) = past_missing([split], lambda splits: [fit_targets(splits[0], spec)])
    if count := int(missing_rows(split.targets)[split.rows].sum()):
        line = f"{counted(count, 'sample')} of {split.where} from the loss on {spec.output_name}, for lack of a label"
        return replace(split, left_out=(*split.left_out, line))
    return split


def _with_reconstructions(inputs: Mapping[str, Split], found: Mapping[str, Split], spec: ModelSpec) -> Split:
    """An output that has no targets, and its input's shape, has that input for them."""
    outputs, like = {}, next(iter((found or inputs).values()))
    for name, own in spec.each_output.items():
        if name in found:
            outputs[name] = found[name]
        elif own.needs_targets:
            source = replace(inputs[own.input_name if spec.inputs else SOLE], where=like.where, groups=like.groups)
            outputs[name] = with_inputs_as_targets(
                replace(source, schema=replace(source.schema, label_columns=())), own
            )
    return Split.joined(inputs, outputs)


def _is_called(text: str, name: str) -> bool:
    """`left`, `left_train`, `x_left` and `Lefts` are all called left."""
    own = [word for word in words(text) if not part_of(word) or word in words(name)]
    return bool(name) and any(
        "".join(each) in (key := "".join(words(name)), f"{key}s") for each in (own, own[own[:1] in (["x"], ["y"]) :])
    )


def _choose(
    items: Mapping[_Item, str],
    spec: ModelSpec,
    where: str,
    kind: str,
    role: Callable[[_Item], str | None],
    *,
    labelled: bool,
) -> tuple[dict[str, _Item], dict[str, _Item]]:
    """The array or folder of each input, and of each output that has one. `items` has their names.

    A sole input or output may instead have one of the usual names, such as `x` or `images`.
    """
    sides: tuple[dict[str, _Item], dict[str, _Item]] = {}, {}
    wanted = [(name, each, 0) for name, each in spec.each_input.items()]
    wanted += [(name, each, 1) for name, each in spec.each_output.items() if labelled]
    for name, own, side in sorted(wanted, key=lambda each: not each[0]):
        stated = (own.features, own.label)[side]
        called = str(stated[0]) if stated else name or (own.input_name, own.output_name)[side]
        found = [item for item, text in items.items() if text == called] or [
            item for item, text in items.items() if _is_called(text, called)
        ]
        if not found and not name and not stated:
            taken = [*sides[0].values(), *sides[1].values()]
            found = [item for item in items if item not in taken and role(item) == ("inputs", "targets")[side]]
        what = f"the {('input', 'output')[side]} {name}".strip()
        if len(found) > 1:
            raise Error(f"both {found[0]} and {found[1]} may be {what}. Keep one, or call one {called or 'xy'[side]}")
        if found:
            sides[side][name] = found[0]
        elif not side or stated or (own.needs_targets and not (name and own.may_be_autoencoder)):
            present = listed([*items.values()], 12) or "none"
            problem = f"{where} has no {kind} called {called or 'xy'[side]}, for {what}. It has {present}"
            raise Unlabelled(problem) if side else Error(problem)
    return sides


def _arrays(top: Folder) -> list[ArrayFile]:
    path = Path(top.path)
    files = [path] if path.is_file() and numpy_files.is_numpy(path) else top.files(*numpy_files.SUFFIXES)
    return [each for file in files for each in numpy_files.arrays_in(file)]


def _by_part(top: Folder) -> dict[Part, list[ArrayFile]]:
    is_folder = Path(top.path).is_dir()
    return group_by(
        _arrays(top), lambda each: part_of(each.name) or (part_of(each.path.stem) if is_folder else None) or "train"
    )


def _in_arrays(top: Folder, spec: ModelSpec) -> Parts:
    return {part: partial(_read_arrays, arrays, top, spec) for part, arrays in _by_part(top).items()}


def _read_arrays(arrays: Sequence[ArrayFile], top: Folder, spec: ModelSpec, *, labelled: bool = True) -> Split:
    names = {each: each.name for each in arrays}
    inputs, outputs = _choose(names, spec, top.path, "array", lambda each: each.role, labelled=labelled)
    groups = next((each for each in arrays if numpy_files.holds_groups(each, spec.group)), None)
    used = [*inputs.values(), *outputs.values(), groups]
    unused = [each for each in arrays if each not in used and each.member]
    splits = {name: numpy_files.read_split(each, None, groups, unused) for name, each in inputs.items()}
    like = next(iter(splits.values()))
    targets = {
        name: replace(like, targets=each.read(), schema=Schema(), other_files=[str(each.path)])
        for name, each in outputs.items()
    }
    counts = {inputs[name].name: len(each) for name, each in splits.items()}
    counts |= {outputs[name].name: len(each.targets) for name, each in targets.items()}
    if len({*counts.values()}) > 1:
        found = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise Error(f"the arrays in {top} must have as many samples each, but {found}")
    files = {each.path for each in arrays}
    where = f"{listed([*counts], 12)} in {top if len(files) > 1 else files.pop()}"
    return replace(Split.joined(splits, targets or {SOLE: like}), where=where)


def _part_folders(top: Folder) -> dict[Part, Folder]:
    found = {part: each for each in top.folders if (part := part_of(each.name))}
    return found or {"train": top}


def _in_folders(top: Folder, spec: ModelSpec) -> Parts:
    """Only maps can have folders for their targets."""
    if not top.has_images or not all(each.gives_image or not each.needs_targets for each in spec.each_output.values()):
        return {}
    return {part: partial(_read_folders, folder, spec) for part, folder in _part_folders(top).items()}


def _by_stem(folder: Folder) -> dict[str, list[str]]:
    return group_by(folder.all_images(), lambda path: path[len(folder.path) + 1 : path.rfind(".")])


def _paired_images(
    top: Folder, spec: ModelSpec, *, labelled: bool
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The files of each input and output, in one order. Those of a sample have the same name."""
    names = {each: each.name for each in top.folders}
    sides = _choose(names, spec, top.path, "folder", lambda each: role_of(each.name), labelled=labelled)
    files = {folder: _by_stem(folder) for side in sides for folder in side.values()}
    every = natural_sorted({key for each in files.values() for key in each})
    for folder, own in files.items():
        if not every or (odd := [key for key in every if len(own.get(key, ())) != 1]):
            which = listed(odd) if every else "any sample"
            raise Error(f"{folder} has no image, or several, for {which}. Each folder needs one of the same name")
    inputs, outputs = (
        {name: [files[folder][key][0] for key in every] for name, folder in side.items()} for side in sides
    )
    return inputs, outputs


def _read_folders(top: Folder, spec: ModelSpec) -> Split:
    paths, targets = _paired_images(top, spec, labelled=True)
    source = Path(top.path)
    inputs = {name: input_split(source, each, spec.of(name)) for name, each in paths.items()}
    outputs = {}
    for name, each in targets.items():
        own = spec.of(name)
        pairs = [*zip(paths[own.input_name if spec.inputs else SOLE], each, strict=True)]
        outputs[name] = pair_split(source, pairs, Path(each[0]).relative_to(source).parts[0], own)
    return Split.joined(inputs, outputs or {SOLE: next(iter(inputs.values()))})


def read_inputs(path: Path, spec: ModelSpec) -> Iterator[tuple[list[str], Named[Array]]]:
    """Samples for `predict`, in chunks. One is named by its first image, or else as a row of the file."""
    top = Folder(path, suffixes=spec.suffixes)
    if path.is_file() and is_table(path):
        splits, rows = tabular.named_inputs(path, with_header(spec))
    elif arrays := _by_part(top):
        splits = _read_arrays(arrays.get("test") or next(iter(arrays.values())), top, spec, labelled=False).each_input
        rows = [f"{path}:{row}" for row in range(len(next(iter(splits.values()))))]
    elif top.folders:
        paths, _ = _paired_images(top, spec, labelled=False)
        splits, rows = {name: input_split(path, each, spec.of(name)) for name, each in paths.items()}, []
    else:
        raise _unfit(path, [*spec.each_input])
    names = rows or [*splits[spec.input_name].paths]
    inputs = {name: fit_inputs(each, spec.of(name)).inputs for name, each in splits.items()}
    step = max(1, _CHUNK_ELEMENTS // sum(each[0].size for each in inputs.values()))
    for start in range(0, len(names), step):
        chunk = {name: np.ascontiguousarray(each[start : start + step]) for name, each in inputs.items()}
        for name, values in chunk.items():
            check_finite(values, described(f"the inputs in {path}", name), first_row=start)
        yield names[start : start + step], chunk
