"""Reads folders with a file for each volume: in class folders, beside masks, or with no labels."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from convgen.data.arrays import check_finite
from convgen.data.cache import Contents, cached, file_signatures
from convgen.data.globs import Globs
from convgen.data.listing import Folder, common_folder
from convgen.data.names import Part, Parts, group_by, listed, natural_sorted, part_of, tidy, words
from convgen.data.readers.volume_files import input_volume, output_zooms, read_target, read_volume, resized, suffix_of
from convgen.data.roles import role_of
from convgen.data.schema import Kind, ModelSpec, Schema, Unlabelled, sizes
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import bar
from convgen.util.system import with_slashes

_DECATHLON: dict[str, Part] = {"tr": "train", "ts": "test"}  # as in imagesTr, labelsTr and imagesTs


@dataclass(frozen=True)
class _File:
    path: str
    names: tuple[str, ...]  # of its folders below the top one, then its own without the suffix
    is_target: bool

    @staticmethod
    def of(path: str, top: Path) -> "_File":
        *folders, name = Path(path).relative_to(top).parts
        names = (*folders, name[: -len(suffix_of(name))])
        return _File(path, names, next(filter(None, map(role_of, reversed(names))), None) == "targets")

    @property
    def part(self) -> Part:
        return next(filter(None, map(_part_named, self.names[:-1])), "train")

    @property
    def key(self) -> tuple[str, ...]:
        """The same for a volume and its mask. nnU-Net adds `_0000` to the name of the first."""
        *folders, name = self.names
        found = [word for each in (*folders, name.removesuffix("_0000")) for word in words(each)]
        return tuple(word for word in found if not (role_of(word) or _part_named(word)))


def _part_named(name: str) -> Part | None:
    return part_of(name) or next((_DECATHLON[word] for word in words(name) if word in _DECATHLON), None)


def find(top: Folder, spec: ModelSpec) -> Parts:
    """Arrays such as x_train.npy hold whole data sets, and are another reader's."""
    folders = [each for each in top.walk() if not any(outer.is_output for outer in each.ancestors[:-1])]
    paths = [path for each in folders for path in (*each.images, *each.others) if suffix_of(path)]
    files = [_File.of(path, Path(top.path)) for path in natural_sorted(paths)]
    return _parts([file for file in files if file.key or suffix_of(file.path) != ".npy"], top.path, spec)


def find_matching(globs: Globs, spec: ModelSpec) -> Parts:
    files: list[_File] = []
    for pattern, is_target in ((globs.images, False), (globs.targets, True)):
        paths = [with_slashes(path) for path in glob.glob(pattern or "", recursive=True) if suffix_of(path)]  # noqa: PTH207
        if pattern and not paths:
            raise Error(
                f"no NIfTI, TIFF or .npy file fits {pattern}. `*` stands for one name, and `**` for any folders"
            )
        files += [replace(_File.of(path, common_folder(paths)), is_target=is_target) for path in natural_sorted(paths)]
    targets = {file.path for file in files if file.is_target}
    return _parts([file for file in files if file.is_target or file.path not in targets], str(globs), spec)


def _parts(files: list[_File], where: str, spec: ModelSpec) -> Parts:
    by_part = group_by(files, lambda file: file.part)
    return {
        part: partial(_read, own, f"the {part} part of {where}" if len(by_part) > 1 else where, spec)
        for part, own in by_part.items()
    }


def _read(files: list[_File], where: str, spec: ModelSpec) -> Split:
    inputs = [file for file in files if not (file.is_target and spec.gives_map)]
    targets = [file for file in files if file.is_target and spec.gives_map]
    masks = _paired(inputs, targets) if targets else []
    paths = [file.path for file in inputs]
    if not paths:
        raise Error(f"{where} has masks, but no volumes that they belong to")
    variant = (spec.input_shape, spec.output_shape, spec.resize, spec.precision, spec.target_type, spec.ignore, where)
    entry = cached(
        common_folder(paths), variant, file_signatures([*paths, *masks]), lambda _: _contents(paths, masks, spec)
    )
    split = Split(entry["inputs"], entry["inputs"], where, Schema("input"), paths.__getitem__, paths=paths)
    split = replace(split, file_hashes=entry["hashes"], checksum=int(entry["inputs checksum"]))
    if masks:
        kind: Kind = "mask" if entry["targets"].dtype.kind == "i" else "values"
        return replace(split, targets=entry["targets"], schema=Schema(kind), other_files=masks)
    classes = [next((tidy(name) for name in file.names[:-1] if not _part_named(name)), "") for file in inputs]
    if spec.gives_map or not any(classes):
        return split
    if not all(classes):
        raise Unlabelled(f"{paths[classes.index('')]} lies in no class folder, unlike other volumes of {where}")
    names = natural_sorted({*classes})
    return replace(split, targets=np.array([*map(names.index, classes)]), schema=Schema("classes", tuple(names)))


def _paired(inputs: list[_File], targets: list[_File]) -> list[str]:
    """Each input's target."""
    by_key = group_by(targets, lambda file: file.key)
    for own in (*by_key.values(), *group_by(inputs, lambda file: file.key).values()):
        if len(own) > 1:
            raise Error(
                f"{listed([file.path for file in own])} seem to belong to one sample. Keep one file of each kind"
            )
    if missing := [file.path for file in inputs if file.key not in by_key]:
        raise Error(f"no mask has the name of {listed(missing)}. Give each volume a mask of the same name")
    return [by_key[file.key][0].path for file in inputs]


def _contents(paths: Sequence[str], targets: Sequence[str], spec: ModelSpec) -> Contents:
    shapes, hashes, first = [], [], None
    with bar("reading volumes", len(paths) + len(targets)) as progress:
        for path in paths:
            values = read_volume(path, spec.input_shape[0])
            shapes.append(values.shape[1:])
            hashes.append(xxh3_64_intdigest(np.ascontiguousarray(values).data))
            yield "inputs", input_volume(values, spec)[None]
            progress.update()
        yield "hashes", np.array(hashes, np.uint64)
        for path, source, shape in zip(targets, paths, shapes, strict=False):
            values = read_target(path, source)
            if values.shape[1:] != shape:
                raise Error(f"{path} is {sizes(values.shape[1:])}, but its volume {source} is {sizes(shape)}")
            target = _target(values, path, spec)
            if (first := target if first is None else first).shape != target.shape:
                raise Error(f"{path} has {len(values)} channels, unlike {targets[0]}")
            yield "targets", target[None]
            progress.update()


def _target(values: Array, path: str, spec: ModelSpec) -> Array:
    """Class numbers as integers, or else values in the output's shape."""
    channels, *shape = spec.output_shape
    factors = output_zooms(values.shape[1:], spec)
    if len(values) == channels and (channels > 1 or spec.target_type == "values"):
        return resized(values, shape, factors).astype(spec.precision)
    labels = resized(values, shape, factors, is_mask=True)
    if len(labels) > 1 or (labels % 1).any() or abs(labels).max() >= 2**31:
        raise Error(f"{path} must hold a class number in each voxel, or {channels} channels of values")
    if spec.classes == 2:  # any mark is the foreground
        labels = np.where(labels == spec.ignore, labels, labels != 0)
    return np.asarray(labels[0], np.int64)


def inputs(paths: Sequence[str], spec: ModelSpec) -> Iterator[tuple[list[str], Array]]:
    for path in paths:
        values = input_volume(read_volume(path, spec.input_shape[0]), spec)[None]
        check_finite(values, f"the voxels of {path}")
        yield [path], np.ascontiguousarray(values)
