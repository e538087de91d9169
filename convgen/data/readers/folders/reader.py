"""Finds image data sets in folders, and the folders of any data set's parts."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeAlias

from convgen.data.globs import ambiguous, setting_for
from convgen.data.listing import Folder
from convgen.data.model_spec import ModelSpec
from convgen.data.names import Part, Parts, listed, name_key, part_of, words
from convgen.data.readers import numpy_files
from convgen.data.readers.folders.class_folders import class_parts, find_images, given_classes, sample_folders
from convgen.data.readers.folders.label_tables import adds_to_names
from convgen.data.readers.folders.paired_folders import paired_parts
from convgen.data.readers.images.transform import fits_images
from convgen.data.readers.tabular import reader as tabular
from convgen.data.readers.tabular.formats import SUFFIXES
from convgen.data.roles import image_folders, is_output_folder, role_of
from convgen.errors import Error

_Find: TypeAlias = Callable[[Folder, ModelSpec], Parts]

_DEEPEST = 5  # of folders that only wrap another, as archives leave them


def find_masks(top: Folder, spec: ModelSpec) -> Parts:
    """Images with masks or target images. A table of them comes first, if it tells more than their names do."""
    if top.parent or not (pairs := paired_parts(top, spec)):
        return {}
    with suppress(Error):  # a table that cannot be read tells nothing
        tables = [] if spec.schema.version == 1 else top.files(*SUFFIXES)
        if any(map(adds_to_names, tables)) and (parts := tabular.find(top, spec)):
            return parts
    return _unless_beside_arrays(pairs, top, spec)


def find_classes(top: Folder, spec: ModelSpec) -> Parts:
    if len(top.trail) >= _DEEPEST or _part_folders(top, spec) or not (parts := class_parts(top, spec)):
        return {}
    return _unless_beside_arrays(parts, top, spec) if fits_images(spec.input_shape) else parts


def find_in_parts(top: Folder, spec: ModelSpec, find: _Find) -> Parts:
    """What `find` finds in folders such as `train` and `val`."""
    return _by_part(_part_folders(top, spec), spec, find) if len(top.trail) < _DEEPEST else {}


def find_in_only_folder(top: Folder, spec: ModelSpec, find: _Find) -> Parts:
    inner = top.folders
    if len(inner) > 1 and not top.images and spec.schema.version > 1:
        inner = sample_folders(top, spec) or [each for each in inner if not is_output_folder(each)]
    return find(inner[0], spec) if len(top.trail) < _DEEPEST and len(inner) == 1 else {}


def find_unlabelled(top: Folder, spec: ModelSpec) -> Parts:
    """Any folder of images will do."""
    return _by_part(_part_folders(top, spec), spec, None) or find_images(top, spec)


def _unless_beside_arrays(images: Parts, folder: Folder, spec: ModelSpec) -> Parts:
    """Refuses folders of images that lie beside arrays of samples."""
    if spec.schema.version == 1 or not numpy_files.find(folder, spec):
        return images
    files = folder.files(*numpy_files.SUFFIXES)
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
    if samples and {name_key(each.name) for each in samples} <= given:
        return {}
    are_flat = all(len(image_folders(each)) == 1 for folders in places.values() for each in folders)
    has_output_for_each = len(samples) == spec.classes and not spec.gives_map
    if are_flat and len(rivals) > 1 and has_output_for_each and spec.schema.version > 1:
        return {}
    is_plain = len(places) > 1 and all(len(words(first.name)) == 1 for first, *_ in places.values())
    if rivals and not is_plain and not ("train" in places and _holds_classes(places["train"][0], rivals, spec)):
        return {}
    if spec.schema.version == 1:
        return {part: folders[:1] for part, folders in places.items()}
    evals = [each for each in places.get("test", ()) if "eval" in words(each.name)]
    if "validation" not in places and 0 < len(evals) < len(places["test"]):  # train, eval and test
        places["validation"], places["test"] = evals, [each for each in places["test"] if each not in evals]
    return {part: [each for each in own if role_of(each.name) != "targets"] or own for part, own in places.items()}


def _holds_classes(train: Folder, rivals: list[Folder], spec: ModelSpec) -> bool:
    """Beside `bus` and `car`, `train` is a class of vehicles, even with folders of its own."""
    inner = {each.name for each in train.folders}
    if not inner or spec.schema.version == 1 or len(inner) == spec.classes:
        return bool(inner)
    if any(each.name in inner for rival in rivals for each in rival.folders) and len(inner) > 1:
        return True
    return len(rivals) + 1 != spec.classes and not all(rival.folders for rival in rivals)


def _by_part(places: dict[Part, list[Folder]], spec: ModelSpec, find_labelled: _Find | None) -> Parts:
    def readings(folders: list[Folder], find: _Find | None) -> dict[Folder, Parts]:
        return {folder: parts for folder in folders if find and (parts := find(folder, spec))}

    found = {part: readings(folders, find_labelled) for part, folders in places.items()}
    if find_labelled and not found.get("train", any(found.values())):
        return {}
    parts: Parts = {}
    for part, folders in places.items():
        fitting = found[part] or readings(folders, find_unlabelled)
        if len(fitting) > 1 and (found[part] or spec.may_be_autoencoder):
            lines = [f'{setting_for(part)} "{folder}"' for folder in fitting]
            reason = f"{listed([each.name for each in fitting])} in {folders[0].parent} may each be the {part} part"
            parts[part] = partial(_raise, ambiguous(reason, *lines))
        elif fitting:
            inner = next(iter(fitting.values()))
            parts[part] = inner.get(part) or next(iter(inner.values()))
        elif spec.schema.version > 1 and (error := folders[0].unreadable_error()):
            parts[part] = partial(_raise, error)
    return parts if "train" in parts or "train" not in places else {}


def _raise(error: Error) -> NoReturn:
    """A part's fault counts only if the part is used."""
    raise error
