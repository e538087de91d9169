"""Folders of images: one for each class, one of inputs beside one of targets, or a single one."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np

from convgen.data.dataset import Split
from convgen.data.images.faults import BadImages
from convgen.data.images.samples import image_split, pair_split
from convgen.data.listing import files_in, has_images, images_under, subfolders
from convgen.data.names import Part, Parts, in_order, listed, loosely, part_of, tidy, words
from convgen.data.needs import Needs, Unlabelled, sizes
from convgen.data.roles import INPUT_WORDS, MASK_WORDS, PICTURE_WORDS, role_of
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.progress import note


def part_folders(path: Path) -> dict[Part, Path]:
    """Those named like train, val and test. Among other folders of images, `train` may be a class of vehicles."""
    folders = subfolders(path)
    parts = {part: each for each in sorted(folders, key=lambda each: -len(each.name)) if (part := part_of(each.name))}
    rivals = [each for each in folders if not part_of(each.name) and has_images(each)]
    plainly = len(parts) > 1 and all(len(words(each.name)) == 1 for each in parts.values())
    return parts if plainly or not rivals or ("train" in parts and subfolders(parts["train"])) else {}


def find_classes(path: Path, needs: Needs) -> Parts:
    folders = [folder for folder in subfolders(path) if has_images(folder)]
    known = {loosely(name) for name in needs.schema.output_names(needs.classes)} if needs.known else ()
    if len(folders) > 1 or (folders and loosely(folders[0].name) in known):
        return {} if part_folders(path) else {"train": partial(_classes, path, folders, needs)}
    return {}


def _classes(path: Path, folders: list[Path], needs: Needs) -> Split:
    groups = [images_under(folder) for folder in folders]
    if needs.gives_map and not needs.may_copy_input:
        raise Error(
            f"the model gives a map of {sizes(needs.output_shape)}, but {path} seems to have a folder for each class: "
            f"{listed([folder.name for folder in folders])}. Name two folders `images` and `masks`, or `targets`"
        )
    if needs.gives_map and len(groups) == 2:
        first, second = ([Path(each).stem for each in group] for group in groups)
        if first == second:
            raise Error(
                f"{folders[0]} and {folders[1].name} hold images of the same names. Name the inputs' folder `images` "
                "and the other `targets` or `masks`; or, for an autoencoder, give one of them as the data"
            )
    _check_classes(path, folders, groups, needs)
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    schema = Schema("classes", tuple(tidy(folder.name) for folder in folders))
    return image_split(path, [each for group in groups for each in group], labels, schema, needs)


def _check_classes(path: Path, folders: list[Path], groups: list[list[str]], needs: Needs) -> None:
    """Folders of images may as well be parts, or batches whose labels are in a table."""
    if needs.may_copy_input:
        return
    names, doubt = [folder.name for folder in folders], ""
    inners = [_folders_of(group, len(str(folder)) + 1) for folder, group in zip(folders, groups, strict=True)]
    plain = {name for name, inner in zip(names, inners, strict=True) if not inner}
    for folder, inner in zip(folders, inners, strict=True):
        parts = {*map(part_of, inner)} - {None}
        if plain & {*inner} or ("train" in parts and len(parts) > 1):
            raise Error(
                f"{folder} has the folders {listed(inner)}, so it seems to be no plain class. "
                "Lay the images out as train/CLASS and val/CLASS"
            )
        if len(inner) > 1:
            doubt = f"If those in {folder.name} are the classes, give that folder as the data"
    if tables := files_in(path, (".csv",)):
        doubt = f"If {tables[0].name} has the labels, give it as the data"
    if doubt and not needs.known:
        note(f"the folders {listed(names)} in {path} are taken for classes. {doubt}")


def _folders_of(paths: list[str], start: int) -> list[str]:
    """The names of those that begin at `start` in the paths."""
    return in_order({path[start:end] for path in paths if (end := path.find("/", start)) > 0})


def find_images(path: Path, needs: Needs) -> Parts:
    """With no targets."""

    def read() -> Split:
        if not needs.may_copy_input:
            raise Unlabelled(
                f"the images in {path} have no labels. Put each class's in a folder of its own, list them with their "
                "labels in a CSV, or put a folder `masks` or `targets` beside a folder `images`"
            )
        return image_split(path, images_under(path), None, Schema("input"), needs)

    return {"train": read} if path.is_dir() and has_images(path) else {}


def find_pairs(path: Path, needs: Needs) -> Parts:
    """As `train/images`, `images/train`, `train_images` or just `images`, with the targets' folder named alike."""
    if len(needs.output_shape) != 3 or not needs.gives_map:
        return {}
    found: dict[tuple[Part, str | None], list[Path]] = {}
    for top in subfolders(path):
        inner = {each: f"{top.name} {each.name}" for each in subfolders(top)}
        inner = {folder: name for folder, name in inner.items() if part_of(name) and role_of(name)}
        if not inner or (part_of(top.name) and role_of(top.name)):
            inner = {top: top.name}
        for folder, name in inner.items():
            if (part_of(name) or role_of(name)) and has_images(folder):
                found.setdefault((part_of(name) or "train", role_of(name)), []).append(folder)
    return {
        part: partial(_folder_pairs, inputs, targets, needs)
        for (part, role), targets in found.items()
        if role == "targets" and (inputs := found.get((part, "inputs")) or found.get((part, None)))
    }


def _folder_pairs(input_folders: list[Path], target_folders: list[Path], needs: Needs) -> Split:
    for role, (first, *rivals) in (("inputs", input_folders), ("targets", target_folders)):
        if rivals:
            raise Error(f"both {first} and {rivals[0]} may hold the {role}. Move or rename one")
    inputs, targets = input_folders[0], target_folders[0]
    paths, twins = images_under(inputs), images_under(targets)
    keys, twin_keys = _keys(inputs, paths, plain=False), _keys(targets, twins, plain=False)
    if not keys.keys() <= twin_keys.keys():
        keys, twin_keys = _keys(inputs, paths, plain=True), _keys(targets, twins, plain=True)
    if lonely := [path for key, path in keys.items() if key not in twin_keys]:
        raise BadImages(*(f"{path} has no file of the same name in {targets}" for path in lonely))
    name = targets.name if role_of(targets.name) else targets.parent.name
    return pair_split(inputs, paths, [twin_keys[key] for key in keys], name, needs)


def _keys(folder: Path, paths: list[str], *, plain: bool) -> dict[str, str]:
    """Files by their names without the extension and, if `plain`, without words such as `_mask`."""
    found: dict[str, str] = {}
    for path in paths:
        key = tidy(os.path.splitext(path[len(str(folder)) + 1 :])[0])  # noqa: PTH122
        if plain:
            roles = INPUT_WORDS | MASK_WORDS | PICTURE_WORDS
            pieces = re.findall(r"[^\W\d_]+|\d+", key.casefold())
            key = " ".join(piece for piece in pieces if piece.removesuffix("s") not in roles)
        if found.setdefault(key, path) != path:
            raise Error(f"{found[key]} and {path} have the same name, so they cannot be paired. Rename or remove one")
    return found
