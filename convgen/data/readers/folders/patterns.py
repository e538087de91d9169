"""Reads the data that `images=` and `targets=` name."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from convgen.data.globs import Globs, Match, matches
from convgen.data.listing import Folder, common_folder, stem_of
from convgen.data.model_spec import ModelSpec, Unlabelled, sizes
from convgen.data.names import Part, Parts, name_key, natural_sorted, part_of, stems
from convgen.data.readers.folders.class_folders import class_split, given_classes, sample_folders, samples_under
from convgen.data.readers.folders.image_sets import by_tag
from convgen.data.readers.folders.name_matching import Pairing, check_pairing, pair, paired_split
from convgen.data.readers.folders.paired_folders import is_partly_annotated
from convgen.data.readers.images.samples import image_split
from convgen.data.readers.tabular import reader as tabular
from convgen.data.readers.tabular.formats import is_table
from convgen.data.roles import AUXILIARY_WORDS, part_name, spaced
from convgen.data.schema import Schema
from convgen.data.split import Split
from convgen.errors import Error


def find_matching(globs: Globs, spec: ModelSpec) -> Parts:
    images = _matched(globs.images)
    if not globs.targets:
        return _without_targets(globs, images, spec)
    if is_table(table := Path(globs.targets)):
        if not table.is_file():
            raise Error(f"there is no table {table}")
        return tabular.find(Folder(table), replace(spec, named_images=tuple(each.path for each in images)))
    if not spec.gives_image:
        raise Error(
            f"`targets=` names images, but the model's output is {sizes(spec.output_shape)} and no map. "
            "Leave it out to take the classes from the images' folders, or let it name a table"
        )
    return _with_targets(globs, images, _matched(globs.targets), spec)


def _matched(pattern: str) -> list[Match]:
    if not (found := matches(pattern)):
        raise Error(f"no image fits {pattern}. `*` stands for one name, and `**` for any folders")
    return found


def _without_targets(globs: Globs, images: list[Match], spec: ModelSpec) -> Parts:
    """The class is the last folder that a `*` matched, or else the parent. A level with only parts has no classes."""
    by_folder = defaultdict(list)
    for match in images:
        by_folder[match.folder].append(match)
    levels = {at for folder in by_folder for at, name in enumerate(folder.trail) if not part_of(name)}
    parts: dict[Part, dict[Folder | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for folder, group in by_folder.items():
        depth = len(folder.trail)
        place = next((at for at in (*group[0].starred[::-1], depth - 1) if at in levels), None)
        owner = None if place is None else [*folder.ancestors()][depth - 1 - place]
        name = part_name(folder)
        part = None if owner and owner.name == name else part_of(name)
        parts[part or "train"][owner] += [each.path for each in group]
    return {part: partial(_read_classes, globs, groups, spec) for part, groups in parts.items()}


def _read_classes(globs: Globs, groups: dict[Folder | None, list[str]], spec: ModelSpec) -> Split:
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


def _with_targets(globs: Globs, images: list[Match], targets: list[Match], spec: ModelSpec) -> Parts:
    """A file that fits both patterns belongs to the narrower one: `*_mask.png` and not `*.png`."""
    if len(targets) < len(images):
        tagged = by_tag([each.path for each in images])  # `*.png` also fits other masks, and previews
        others = {path for tag, paths in tagged.items() if stems(tag) & AUXILIARY_WORDS for path in paths}
        images = _without(images, others | {each.path for each in targets})
    elif len(images) < len(targets):
        targets = _without(targets, {each.path for each in images})
    image_parts, target_parts = _by_part(images), _by_part(targets)
    image_parts["train"] += image_parts.pop(None, [])
    pairings: dict[Part, Pairing] = {}
    for part in get_args(Part):
        if own := image_parts[part]:
            twins = target_parts[part] + target_parts[None]
            wild = (["/".join(each.wild) for each in side] for side in (own, twins))
            pairings[part] = found = pair(_names(own), _names(twins), (next(wild), next(wild)))
            target_parts[None] = _without(target_parts[None], {*found.targets.values()})

    def read(part: Part) -> Split:
        if part != "train" and not pairings[part].targets and not target_parts[part]:
            raise Unlabelled(f"the {part} images of {globs.images} have no targets")
        check_pairing(pairings[part], globs.targets, may_lack=is_partly_annotated(str(globs.targets)))
        folder, first = common_folder(each.path for each in targets), targets[0]
        name = " ".join([*folder.parts[-2:], *first.folder.trail, stem_of(first.path)])
        return paired_split(common_folder(pairings[part].targets), pairings[part].targets, spaced(name), spec)

    return {part: partial(read, part) for part in pairings}


def _by_part(found: list[Match]) -> dict[Part | None, list[Match]]:
    parts = {folder: part_of(part_name(folder)) for folder in {each.folder for each in found}}
    groups = defaultdict(list)
    for match in found:
        groups[parts[match.folder]].append(match)
    return groups


def _without(found: list[Match], paths: set[str]) -> list[Match]:
    return [each for each in found if each.path not in paths]


def _names(found: list[Match]) -> dict[str, str]:
    """Without the folders that the pattern spells out, and those of parts."""
    trails = {each.folder.trail for each in found}
    fixed = {at for at, names in enumerate(zip(*trails, strict=False)) if len({*names}) == 1}
    kept = {trail: [name for at, name in enumerate(trail) if at not in fixed and not part_of(name)] for trail in trails}
    return {each.path: "/".join([*kept[each.folder.trail], stem_of(each.path)]) for each in found}
