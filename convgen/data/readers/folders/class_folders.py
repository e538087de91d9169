"""Images whose folders are their classes, or that have none: found in a folder, or matched by `images=`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from convgen.data.globs import Globs, Match, ambiguous
from convgen.data.listing import Folder, common_folder, stem_of
from convgen.data.names import Part, Parts, group_by, listed, name_key, natural_sorted, part_of, stems, tidy, words
from convgen.data.readers.folders.annotation_files import classes_by_table, conflicting_table, listed_parts
from convgen.data.readers.folders.pairing import by_tag, image_sets_in, pair
from convgen.data.readers.images.samples import image_split
from convgen.data.roles import AUXILIARY_WORDS, role_of
from convgen.data.schema import ModelSpec, Schema, Unlabelled, sizes
from convgen.data.split import Split
from convgen.errors import Error

_HELD = ("validation", "test")
_NOT_CLASSES = {"unknown", "unlabeled", "unlabelled", "unsorted", "no label", "all", "data", "none", "files", "0"}


def given_classes(spec: ModelSpec) -> set[str]:
    """The keys of the classes that the model file states, or that the model has learnt."""
    learnt = spec.schema.output_names(spec.classes) if spec.known and not spec.gives_map else ()
    return {*map(name_key, spec.class_names or learnt)}


def sample_folders(top: Folder, spec: ModelSpec) -> list[Folder]:
    """The subfolders with images that may be samples. A name that is a given class's always may."""
    folders = [each for each in top.folders if each.has_images]
    if spec.schema.version == 1:
        return [each for each in folders if samples_under(each, spec)]
    doubtful = {each for each in folders if each.is_output or name_key(each.name).startswith("unlabel")}
    rest = [each for each in folders if each not in doubtful]
    if 0 < len(rest) < spec.classes and not (spec.known or spec.gives_map or spec.may_be_autoencoder):
        doubtful -= {each for each in doubtful if each.may_be_class and all(other.images for other in rest)}
    named = (each for each in rest if {word for word in stems(each.name) if word != "ground"} <= AUXILIARY_WORDS)
    doubtful |= {each for each in named if words(each.name) and _holds_masks(each, rest)}
    given = given_classes(spec) if doubtful else ()
    return [each for each in folders if each not in doubtful or name_key(each.name) in given]


def _holds_masks(folder: Folder, siblings: list[Folder]) -> bool:
    """`masks` beside `images`, or beside the classes whose images it has masks for. Beside `gloves` it is a class."""
    others = [each for each in siblings if each is not folder]
    if len(others) == 1 and role_of(others[0].name) != "inputs":
        return False

    def names(inner: list[Folder], top: Folder | None) -> dict[str, str]:
        return {path: path[len(str(top)) + 1 : path.rindex(".")] for each in inner for path in each.all_images()}

    masks = names([folder], folder)
    found = pair(names(others, others[0] if len(others) == 1 else folder.parent), masks)
    return 2 * len(found.targets) > len(masks) and not found.clash


def samples_under(folder: Folder, spec: ModelSpec) -> list[str]:
    """Its images, without their masks and thumbnails."""
    if spec.schema.version == 1:
        return [path for path in folder.all_images() if not path.lower().endswith((".heic", ".heif"))]
    if not folder.folders and len(by_tag(folder.images)) == 1:
        return sorted(folder.images)
    sets = image_sets_in(folder.image_folders(), len(folder.trail))
    doubtful = [each for each in sets if stems(each.title) & AUXILIARY_WORDS]
    samples = {path: name for each in sets if each not in doubtful for path, name in each.names.items()}
    for each in doubtful:
        if not stems(each.tag) & AUXILIARY_WORDS and not pair(samples, each.names).targets:
            samples |= each.names
    return sorted(samples) or folder.all_images()


def class_parts(top: Folder, spec: ModelSpec) -> Parts:
    folders = sample_folders(top, spec)
    if not folders or (len(folders) == 1 and not _is_class(folders[0], spec)):
        return {}
    classes = cache(lambda: _classes(top, folders, spec))

    def read(listing: Path, chosen: set[str]) -> Split:
        kept = {name: own for name, paths in classes().items() if (own := [*filter(chosen.__contains__, paths)])}
        return class_split(listing, kept, spec)

    samples = (path for each in folders for path in samples_under(each, spec))
    if spec.schema.version > 1 and not top.part and (parts := listed_parts(top, samples, read)):
        return parts
    return {"train": lambda: class_split(Path(top.path), classes(), spec)}


def _is_class(folder: Folder, spec: ModelSpec) -> bool:
    """Whether a lone folder is a class. In a part it is, unless its name says that it only holds the images."""
    if (name := name_key(folder.name)) in given_classes(spec):
        return True
    is_in_part = bool(folder.images) and any(map(part_of, folder.trail[:-1]))
    is_holder = name in _NOT_CLASSES or part_of(name) or role_of(name)
    return is_in_part and not is_holder and bool(spec.schema.class_names) and spec.schema.version > 1


def class_split(source: Path, classes: Mapping[str, Sequence[str]], spec: ModelSpec) -> Split:
    labels = np.repeat(np.arange(len(classes)), [*map(len, classes.values())])
    paths = [path for each in classes.values() for path in each]
    return image_split(source, paths, labels, Schema("classes", tuple(map(tidy, classes))), spec)


def _classes(top: Folder, folders: list[Folder], spec: ModelSpec) -> dict[str, list[str]]:
    classes = {folder.name: samples_under(folder, spec) for folder in folders}
    if spec.gives_map:
        _check_for_map(top, classes, spec)
    if spec.may_be_autoencoder or spec.schema.version == 1:
        return classes
    _check_readable(top, spec)
    classes = _without_parts(top, classes, spec)
    _check_nesting(top, classes, spec)
    if table := conflicting_table(top, classes, spec):
        reason = f"the labels may be the folders {listed([*classes])} in {top}, or those in {table.name}"
        raise ambiguous(reason, _line(top, "*/**"), _line(top, "**", table))
    return classes


def _check_readable(top: Folder, spec: ModelSpec) -> None:
    """A folder with only images that cannot be decoded is a class, unless the model file states the classes."""
    stated = {*map(name_key, spec.class_names)}
    for folder in top.folders:
        is_class = name_key(folder.name) in stated if stated else not folder.is_output
        if is_class and not folder.has_images and (error := folder.unreadable_error()):
            raise error


def _line(folder: Folder, pattern: str, targets: object = None) -> str:
    """The model file's line for a pattern under `folder`."""
    return Globs(f"{folder}/{pattern}", str(targets) if targets else None).line(folder.part or "train")


def _check_for_map(top: Folder, classes: dict[str, list[str]], spec: ModelSpec) -> None:
    names = [*classes]
    named = [{path: stem_of(path) for path in paths} for paths in classes.values()]
    are_paired = len(names) == 2 and [*named[0].values()] == [*named[1].values()]
    if len(names) == 2 and "inputs" in map(role_of, names) and not spec.known:
        are_paired = are_paired or len(pair(named[0], named[1]).targets) == max(map(len, named))
    if are_paired:
        lines = [_line(top, inputs, f"{top}/{targets}") for inputs, targets in (names, names[::-1])]
        reason = f"{top}/{names[0]} and {names[1]} hold images of the same names, so either may hold the targets"
        raise ambiguous(reason, *lines, *[_line(top, "**")] * spec.may_be_autoencoder)
    if not spec.may_be_autoencoder:
        raise Unlabelled(
            f"the model gives a map of {sizes(spec.output_shape)}, but {top} has no masks for the images in "
            f"{listed(names)}. Name two folders `images` and `masks`, or write `data images=... targets=...`"
        )


def _without_parts(top: Folder, classes: dict[str, list[str]], spec: ModelSpec) -> dict[str, list[str]]:
    """`test` beside `cat` and `dog` is a third class, or holds images with no labels. The model's classes tell."""
    folders = [each for each in top.folders if each.name in classes and each.images]
    doubtful = [each.name for each in folders if len(words(each.name)) == 1 and part_of(each.name) in _HELD]
    rest = {name: paths for name, paths in classes.items() if name not in doubtful}
    if not doubtful or len(rest) < 2:
        return classes
    if given := given_classes(spec):
        return {name: paths for name, paths in classes.items() if name in rest or name_key(name) in given}
    if spec.classes not in (len(classes), len(rest)):
        lines = (" ".join(["class_names", *(f'"{name}"' for name in each)]) for each in (classes, rest))
        raise ambiguous(f"{top}/{doubtful[0]} may be a class, or hold images with no labels", *lines)
    return classes if spec.classes == len(classes) else rest


def _check_nesting(top: Folder, classes: dict[str, list[str]], spec: ModelSpec) -> None:
    """Where classes have folders of their own, these may be parts or the real classes."""
    inners = {}
    for name, paths in classes.items():
        start = len(f"{top}/{name}/")
        inners[name] = natural_sorted({path[start:end] for path in paths if (end := path.find("/", start)) > 0})
    plain = {name for name, inner in inners.items() if not inner}
    for name, inner in inners.items():
        parts = {*map(part_of, inner)} - {None}
        if not plain.isdisjoint(inner) or ("train" in parts and len(parts) > 1):
            hint = f", or write `{_line(top, '*/*/**')}`" * (len(parts) > 1)
            raise Error(
                f"{top}/{name} has the folders {listed(inner)}, so it seems to be no plain class. "
                f"Lay the images out as train/CLASS and val/CLASS{hint}"
            )
    nested = next((name for name, inner in inners.items() if len(inner) > 1), None)
    if not nested or {*map(name_key, classes)} <= given_classes(spec):
        return
    inner_names = {each for inner in inners.values() for each in inner}
    has_part = any(part_of(name) in _HELD and len(inner) > 1 for name, inner in inners.items())
    if has_part or not len(classes) == spec.classes != len(inner_names):
        reason = f"the classes in {top} may be {listed([*classes])}, or their folders, such as {listed(inners[nested])}"
        raise ambiguous(reason, _line(top, "*/**"), _line(top, "*/*/**"))


def find_images(top: Folder, spec: ModelSpec) -> Parts:
    """The images of a folder that has no class folders."""

    def read() -> Split:
        paths = samples_under(top, spec)
        if spec.may_be_autoencoder:
            return image_split(Path(top.path), paths, None, Schema("input"), spec)
        if spec.schema.kind == "classes" and spec.schema.version > 1:
            classes, table = classes_by_table(top, paths, spec.schema.class_names)
            if classes:
                return replace(class_split(Path(top.path), classes, spec), other_files=[table])
        if not spec.known:
            _check_readable(top, spec)
        masks = "" if spec.rate else "put a folder `masks` beside a folder `images`, "
        raise Unlabelled(
            f"the {spec.file_kind}s in {top} have no labels. Put each class's in a folder of its own, list them with "
            f"their labels in a CSV, {masks}or write `data images=... targets=...`"
        )

    return {"train": read} if top.has_images else {}


def matched_classes(globs: Globs, images: list[Match], spec: ModelSpec) -> Parts:
    """The class is the last folder that a `*` matched, or else the parent. A level with only parts has no classes."""
    by_folder = group_by(images, lambda match: match.folder)
    levels = {at for folder in by_folder for at, name in enumerate(folder.trail) if not part_of(name)}
    parts: dict[Part, dict[Folder | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for folder, group in by_folder.items():
        depth = len(folder.trail)
        place = next((at for at in (*group[0].starred[::-1], depth - 1) if at in levels), None)
        owner = None if place is None else folder.ancestors[depth - 1 - place]
        name = folder.part_name
        part = None if owner and owner.name == name else part_of(name)
        parts[part or "train"][owner] += [each.path for each in group]
    return {part: partial(_read_matched, globs, groups, spec) for part, groups in parts.items()}


def _read_matched(globs: Globs, groups: dict[Folder | None, list[str]], spec: ModelSpec) -> Split:
    paths = sorted(path for group in groups.values() for path in group)
    root, given = common_folder(paths), given_classes(spec)
    if spec.may_be_autoencoder and (spec.gives_map or None in groups):
        return image_split(root, paths, None, Schema("input"), spec)
    if spec.gives_map:
        raise Unlabelled(f"the model gives a map of {sizes(spec.output_shape)}. Name the masks with `targets=`")
    classes: dict[str, list[str]] = defaultdict(list)
    parents = {each.parent for each in groups if each and each.parent}
    kept = {each for parent in parents for each in sample_folders(parent, spec)}
    for folder, group in groups.items():
        if folder and folder in kept:  # a wildcard also matches results, thumbnails and masks
            classes[folder.name] += {*group} & {*samples_under(folder, spec)} or group
    if not classes and name_key(root.name) in given:
        classes[root.name] = paths
    if not classes:
        raise Unlabelled(
            f"the images of {globs.images} have no labels. Let a wildcard match a folder for each class, as in "
            '"photos/*/*.jpg", or name a table with `targets=`'
        )
    return class_split(root, {name: sorted(classes[name]) for name in natural_sorted(classes)}, spec)
