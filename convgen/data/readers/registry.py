"""Chooses the reader for a file or folder, and finds the folders of its parts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import NoReturn

from convgen.data.globs import Globs
from convgen.data.listing import Folder, files_in
from convgen.data.model_spec import ModelSpec
from convgen.data.names import Part, Parts, listed, loosely, part_of, words
from convgen.data.readers import cifar, idx, numpy_files
from convgen.data.readers.downloads import NAMES
from convgen.data.readers.folders.class_folders import (
    find_classes,
    find_images,
    given_classes,
    sample_folders,
    unreadable_error,
)
from convgen.data.readers.folders.doubts import ambiguous, is_legacy
from convgen.data.readers.folders.label_tables import adds_to_names
from convgen.data.readers.folders.paired_folders import find_pairs
from convgen.data.readers.folders.patterns import find_matching
from convgen.data.readers.images.transform import fits_images
from convgen.data.readers.tabular import samples as tables
from convgen.data.roles import image_folders, is_byproduct, role_of
from convgen.errors import Error

_FORMATS = (
    "a folder with a folder of images for each class; folders `images` and `masks` or `targets`; a CSV file; "
    "a .npz or .npy file; CIFAR's binary files; or IDX files, named like train-images-idx3-ubyte.gz"
)
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_DEEPEST = 5  # of folders that only wrap another, as archives leave them


def find_parts(top: Folder | Globs, spec: ModelSpec) -> Parts:
    if isinstance(top, Globs):
        return find_matching(top, spec)
    if parts := _find(top, spec) or _find_unlabelled(top, spec):
        return parts
    raise _not_found(top)


def _find(folder: Folder, spec: ModelSpec) -> Parts:
    return next(filter(None, _readings(folder, spec)), {})


def _readings(folder: Folder, spec: ModelSpec) -> Iterator[Parts]:
    """Each reader's result, in order of precedence."""
    path, may_descend = Path(folder.path), len(folder.trail) < _DEEPEST
    yield idx.find(path, spec)
    if spec.label or spec.schema.columns:
        yield tables.find(path, spec)
    yield cifar.find(path, spec)
    if not folder.parent and (pairs := find_pairs(folder, spec)):
        yield _table_of_pairs(folder, spec)
        yield _only_reading(pairs, folder, spec)
    places = _part_folders(folder, spec) if may_descend else {}
    yield _by_part(places, spec)
    classes = find_classes(folder, spec) if may_descend and not places else {}
    if classes and fits_images(spec.input_shape):
        yield _only_reading(classes, folder, spec)
    yield numpy_files.find(path, spec)
    yield tables.find(path, spec)
    yield classes
    inner = folder.folders
    if len(inner) > 1 and not folder.images and not is_legacy(spec):
        inner = sample_folders(folder, spec) or [each for each in inner if not is_byproduct(each)]
    if may_descend and len(inner) == 1:
        yield _find(inner[0], spec)


def _find_unlabelled(folder: Folder, spec: ModelSpec) -> Parts:
    """Any folder of images will do."""
    return _by_part(_part_folders(folder, spec), spec, labelled=False) or find_images(folder, spec)


def _table_of_pairs(folder: Folder, spec: ModelSpec) -> Parts:
    """A table of images and targets comes before their names, if it tells more than those do."""
    with suppress(Error):  # a table that cannot be read tells nothing
        if not is_legacy(spec) and any(map(adds_to_names, files_in(Path(folder.path), tables.SUFFIXES))):
            return tables.find(Path(folder.path), spec)
    return {}


def _only_reading(images: Parts, folder: Folder, spec: ModelSpec) -> Parts:
    """Refuses folders of images that lie beside arrays of samples."""
    if is_legacy(spec) or not numpy_files.find(Path(folder.path), spec):
        return images
    files = files_in(Path(folder.path), numpy_files.SUFFIXES)
    raise Error(
        f"{folder} holds both folders of images and arrays: {listed([each.name for each in files])}. "
        "Give the path of the inputs' array, or name the images with `data images=... targets=...`"
    )


def _part_folders(top: Folder, spec: ModelSpec) -> dict[Part, list[Folder]]:
    """Those named like train, val and test, unless they are classes. The shortest name comes first."""
    places: dict[Part, list[Folder]] = defaultdict(list)
    for folder in sorted(top.folders, key=lambda each: -len(each.name)):
        if part := part_of(folder.name):
            places[part].insert(0, folder)
    if not places:
        return {}
    samples, given = sample_folders(top, spec), given_classes(spec)
    rivals = [each for each in samples if not part_of(each.name)]
    if samples and {loosely(each.name) for each in samples} <= given:
        return {}
    are_flat = all(len(image_folders(each)) == 1 for folders in places.values() for each in folders)
    if are_flat and len(rivals) > 1 and len(samples) == spec.classes and not (is_legacy(spec) or spec.gives_map):
        return {}  # the model has an output for each
    is_plain = len(places) > 1 and all(len(words(first.name)) == 1 for first, *_ in places.values())
    if rivals and not is_plain and not ("train" in places and _holds_classes(places["train"][0], rivals, spec)):
        return {}
    if is_legacy(spec):
        return {part: folders[:1] for part, folders in places.items()}
    evals = [each for each in places.get("test", ()) if "eval" in words(each.name)]
    if "validation" not in places and 0 < len(evals) < len(places["test"]):  # train, eval and test
        places["validation"], places["test"] = evals, [each for each in places["test"] if each not in evals]
    return {part: [each for each in own if role_of(each.name) != "targets"] or own for part, own in places.items()}


def _holds_classes(train: Folder, rivals: list[Folder], spec: ModelSpec) -> bool:
    """Beside `bus` and `car`, `train` is a class of vehicles, even with folders of its own."""
    inner = {each.name for each in train.folders}
    if not inner or is_legacy(spec) or len(inner) == spec.classes:
        return bool(inner)
    if any(each.name in inner for rival in rivals for each in rival.folders) and len(inner) > 1:
        return True
    return len(rivals) + 1 != spec.classes and not all(rival.folders for rival in rivals)


def _by_part(places: dict[Part, list[Folder]], spec: ModelSpec, *, labelled: bool = True) -> Parts:
    def readings(folders: list[Folder], find: Callable[[Folder, ModelSpec], Parts]) -> dict[Folder, Parts]:
        return {folder: parts for folder in folders if (parts := find(folder, spec))}

    found = {part: readings(folders, _find) if labelled else {} for part, folders in places.items()}
    if labelled and not found.get("train", any(found.values())):
        return {}
    parts: Parts = {}
    for part, folders in places.items():
        fitting = found[part] or readings(folders, _find_unlabelled)
        if len(fitting) > 1 and (found[part] or spec.may_copy_input):
            lines = [f'{"data" if part == "train" else "validation"} "{folder}"' for folder in fitting]
            reason = f"{listed([each.name for each in fitting])} in {folders[0].parent} may each be the {part} part"
            parts[part] = partial(_refuse, ambiguous(reason, *lines))
        elif fitting:
            inner = next(iter(fitting.values()))
            parts[part] = inner.get(part) or next(iter(inner.values()))
        elif not is_legacy(spec) and (unreadable := folders[0].unreadable_image()):
            parts[part] = partial(_refuse, unreadable_error(unreadable))
    return parts if "train" in parts or "train" not in places else {}


def _refuse(error: Error) -> NoReturn:
    """A part's fault counts only if the part is used."""
    raise error


def _not_found(folder: Folder) -> Error:
    path = Path(folder.path)
    if not path.exists():
        close = get_close_matches(path.name.lower(), NAMES, 1)
        hint = "".join(f". Did you mean {name}?" for name in close)
        if "*" in folder.path:
            hint = f'. For a pattern, write images="{path}"'
        return Error(f"there is no data at {path}. Give a path, or one of these names: {', '.join(NAMES)}{hint}")
    if path.name.lower().endswith(_ARCHIVES):
        return Error(f"{path} is an archive. Unpack it, and give its folder")
    if unreadable := folder.unreadable_image():
        return unreadable_error(unreadable)
    hint = "".join(f". Try {near}" for near in idx.folders_near(path)[:1])
    return Error(f"cannot find a data set in {path}. It must be {_FORMATS}{hint}")
