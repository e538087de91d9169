"""Finds the reader for a data set. To add a format, write a `find` function like CIFAR's, and list it in `READERS`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import NoReturn

from convgen.data.globs import Globs, Match, ambiguous, matches, setting_for
from convgen.data.listing import Folder, files_under
from convgen.data.names import Part, Parts, group_by, listed, name_key, part_of, words
from convgen.data.readers import cifar, idx, numpy_files, volumes
from convgen.data.readers.downloads import NAMES
from convgen.data.readers.folders import class_folders
from convgen.data.readers.folders.annotation_files import adds_to_names
from convgen.data.readers.folders.paired_folders import matched_pairs, paired_parts
from convgen.data.readers.tabular import reader as tabular
from convgen.data.readers.tabular.formats import SUFFIXES, is_table
from convgen.data.roles import role_of
from convgen.data.schema import ModelSpec, sizes
from convgen.data.suffixes import SOUND_SUFFIXES
from convgen.errors import Error
from convgen.runtime.engine import Array

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
SOUND_HINT = "Give its input a rate, as in `input 1x16000 rate=16000`"
_DEEPEST = 5  # of folders that only wrap another, as archives leave them


@dataclass(frozen=True)
class Reader:
    """`find` takes a file or a folder. It gives a function that reads each part, or nothing for another format."""

    find: Callable[[Folder, ModelSpec], Parts]
    description: str = ""  # for the error when no reader fits
    applies: Callable[[ModelSpec], bool] = lambda _: True
    # For `predict`: which files it takes, and their inputs, as one array or in chunks.
    takes_file: Callable[[Path], bool] = lambda _: False
    read_inputs: Callable[[Path, ModelSpec], Array | Iterator[tabular.InputChunk]] = lambda *_: iter(())


def _find(folder: Folder, spec: ModelSpec) -> Parts:
    return next(filter(None, (reader.find(folder, spec) for reader in READERS if reader.applies(spec))), {})


def find_parts(top: Folder | Globs, spec: ModelSpec) -> Parts:
    if isinstance(top, Globs) and spec.window:
        return _find_logs(top, spec)
    if isinstance(top, Globs):
        return (volumes.find_matching if spec.takes_volumes else _find_matching)(top, spec)
    if parts := _find(top, spec) or _find_unlabelled(top, spec):
        return parts
    raise _not_found(top, spec)


def reader_of(file: Path) -> Reader | None:
    """The reader that gives this file's inputs to `predict`. Images have none."""
    return next((reader for reader in READERS if reader.takes_file(file)), None)


def _not_found(folder: Folder, spec: ModelSpec) -> Error:
    path = Path(folder.path)
    if not path.exists():
        hint = "".join(f". Did you mean {name}?" for name in get_close_matches(path.name.lower(), NAMES, 1))
        if "*" in folder.path:
            hint = f'. For a pattern, write images="{path}"'
        return Error(f"there is no data at {path}. Give a path, or one of these names: {', '.join(NAMES)}{hint}")
    if path.name.lower().endswith(_ARCHIVES):
        return Error(f"{path} is an archive. Unpack it, and give its folder")
    if error := folder.unreadable_error():
        return error
    if not spec.rate and any(file.lower().endswith(SOUND_SUFFIXES) for file in files_under(path)):
        return Error(f"{path} holds recordings, but the model takes no sound. {SOUND_HINT}")
    formats = "; ".join(reader.description for reader in reversed(READERS) if reader.description)
    formats = formats.replace("images for", f"{spec.file_kind}s for")
    hint = "".join(f". Try {near}" for near in idx.folders_near(path)[:1])
    return Error(f"cannot find a data set in {path}. It must be one of: {formats}{hint}")


def _find_matching(globs: Globs, spec: ModelSpec) -> Parts:
    images = _required_matches(globs.images, spec)
    if not globs.targets:
        return class_folders.matched_classes(globs, images, spec)
    if is_table(table := Path(globs.targets)):
        if not table.is_file():
            raise Error(f"there is no table {table}")
        return tabular.find(Folder(table), replace(spec, named_images=tuple(each.path for each in images)))
    if not spec.gives_image:
        raise Error(
            f"`targets=` names images, but the model's output is {sizes(spec.output_shape)} and no map. "
            "Leave it out to take the classes from the images' folders, or let it name a table"
        )
    return matched_pairs(globs, images, _required_matches(globs.targets, spec), spec)


def _required_matches(pattern: str, spec: ModelSpec) -> list[Match]:
    if not (found := matches(pattern, spec.suffixes)):
        raise Error(f"no {spec.file_kind} fits {pattern}. `*` stands for one name, and `**` for any folders")
    return found


def _find_masks(top: Folder, spec: ModelSpec) -> Parts:
    """Images with masks or target images. A table of them comes first, if it tells more than their names do."""
    if top.parent or spec.rate or not (pairs := paired_parts(top, spec)):
        return {}
    with suppress(Error):  # a table that cannot be read tells nothing
        tables = [] if spec.schema.version == 1 else top.files(*SUFFIXES)
        if any(map(adds_to_names, tables)) and (parts := tabular.find(top, spec)):
            return parts
    return _unless_beside_arrays(pairs, top, spec)


def _find_classes(top: Folder, spec: ModelSpec) -> Parts:
    if len(top.trail) >= _DEEPEST or _part_folders(top, spec) or not (parts := class_folders.class_parts(top, spec)):
        return {}
    return _unless_beside_arrays(parts, top, spec) if spec.takes_images or spec.rate else parts


def _find_in_only_folder(top: Folder, spec: ModelSpec) -> Parts:
    inner = top.folders
    if len(inner) > 1 and not top.images and spec.schema.version > 1:
        inner = class_folders.sample_folders(top, spec) or [each for each in inner if not each.is_output]
    return _find(inner[0], spec) if len(top.trail) < _DEEPEST and len(inner) == 1 else {}


def _find_unlabelled(top: Folder, spec: ModelSpec) -> Parts:
    """The last resort: any folder of images, with no labels."""
    return _find_in_parts(top, spec, labelled=False) or class_folders.find_images(top, spec)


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
    """The subfolders named like train, val and test, unless they are classes. The shortest name comes first."""
    by_name = group_by(sorted(top.folders, key=lambda each: -len(each.name)), lambda each: part_of(each.name))
    if not (places := {part: folders[::-1] for part, folders in by_name.items() if part}):
        return {}
    samples, given = class_folders.sample_folders(top, spec), class_folders.given_classes(spec)
    rivals = [each for each in samples if not part_of(each.name)]
    if samples and {name_key(each.name) for each in samples} <= given:
        return {}
    are_flat = all(len(each.image_folders()) == 1 for folders in places.values() for each in folders)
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


def _find_in_parts(top: Folder, spec: ModelSpec, *, labelled: bool = True) -> Parts:
    """Data in folders such as `train` and `val`."""

    def readings(folders: list[Folder], find: Callable[[Folder, ModelSpec], Parts]) -> dict[Folder, Parts]:
        return {folder: parts for folder in folders if (parts := find(folder, spec))}

    places = {} if labelled and len(top.trail) >= _DEEPEST else _part_folders(top, spec)
    found = {part: readings(folders, _find) if labelled else {} for part, folders in places.items()}
    if labelled and not found.get("train", any(found.values())):
        return {}
    parts: Parts = {}
    for part, folders in places.items():
        fitting = found[part] or readings(folders, _find_unlabelled)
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


def _table_inputs(path: Path, spec: ModelSpec) -> Iterator[tabular.InputChunk]:
    if not spec.window:
        return tabular.inputs(path, spec)
    from convgen.data.readers.tabular import logs

    return logs.inputs(path, spec)


def _find_logs(place: Folder | Globs, spec: ModelSpec) -> Parts:
    from convgen.data.readers.tabular import logs

    return logs.find_matching(place, spec) if isinstance(place, Globs) else logs.find(place, spec)


def _raise(error: Error) -> NoReturn:
    """A part's fault counts only if the part is used."""
    raise error


READERS = (  # the first that finds a part is used
    Reader(idx.find, "IDX files, named like t10k-images-idx3-ubyte.gz", takes_file=idx.is_idx, read_inputs=idx.read),
    Reader(_find_logs, applies=lambda spec: bool(spec.window)),
    Reader(volumes.find, applies=lambda spec: spec.takes_volumes),
    Reader(tabular.find, applies=lambda spec: bool(spec.label or spec.schema.columns)),
    Reader(cifar.find, "CIFAR's binary files"),
    Reader(_find_masks, "folders `images` and `masks` or `targets`"),
    Reader(_find_in_parts),
    Reader(_find_classes, "a folder of images for each class", lambda spec: spec.takes_images or bool(spec.rate)),
    Reader(numpy_files.find, "a .npz or .npy file", takes_file=numpy_files.is_numpy, read_inputs=numpy_files.inputs),
    Reader(tabular.find, "a CSV file or another table", takes_file=is_table, read_inputs=_table_inputs),
    Reader(_find_classes, applies=lambda spec: not spec.takes_images),
    Reader(_find_in_only_folder),
)
