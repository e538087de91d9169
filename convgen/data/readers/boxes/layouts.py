"""Finds a detector's images, their annotations and their parts."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from glob import iglob
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import numpy as np

from convgen.data.globs import Globs, ambiguous, matches, pattern_for
from convgen.data.listing import Folder, stem_of
from convgen.data.names import Part, Parts, composed, counted, group_by, listed, natural_sorted, part_of, stems
from convgen.data.readers.boxes import coco, voc, yolo
from convgen.data.readers.boxes.annotations import Annotations, parsed
from convgen.data.readers.boxes.samples import Annotated, box_split
from convgen.data.readers.errors import BadImages
from convgen.data.readers.folders.annotation_files import listed_parts
from convgen.data.roles import role_of
from convgen.data.schema import ModelSpec, Unlabelled
from convgen.data.split import Split
from convgen.errors import Error
from convgen.util.progress import note
from convgen.util.system import with_slashes

_Files: TypeAlias = Mapping[str, Folder]  # each path's folder
_Read: TypeAlias = Callable[[Path, Iterable[str]], Split]  # the samples of some images, and where they are from

_FORMAT_WORDS = {"xml", "txt", "voc", "yolo"}
_LAYOUTS = (
    "YOLO (a data.yaml, or a .txt file for each image), COCO (a .json file that lists the images and annotations) "
    "or VOC (an .xml file for each image)"
)


def find_parts(place: Folder | Globs, spec: ModelSpec) -> Parts:
    if parts := _find(place, spec):
        return parts
    if isinstance(place, Folder) and not os.path.exists(place.path):  # noqa: PTH110
        raise Error(f"there is no data at {place}")
    raise Error(f"cannot find images with boxes in {place}. A detector reads these layouts: {_LAYOUTS}")


def _find(place: Folder | Globs, spec: ModelSpec) -> Parts:
    if isinstance(place, Globs):
        return _find_matching(place, spec)
    path = Path(place.path)
    if path.suffix.lower() == ".json" and path.is_file():
        top = Folder(path.parent) if Folder(path.parent).has_images else Folder(path.parent.parent)
        return {"train": partial(_coco_split, place.path, _images_under(top), spec)}
    is_yaml = path.suffix.lower() in yolo.YAML_SUFFIXES and path.is_file()
    top = place
    while not top.images and len(top.folders) == 1 and not top.files(*yolo.YAML_SUFFIXES):  # as archives unpack
        top = top.folders[0]
    config = yolo.read_yaml(place.path) if is_yaml else yolo.config_in(top)
    if config and config.places:
        # Roboflow names all three parts, whichever it exports.
        there = [part for part, places in config.places.items() if any(map(config.place, places))] or [*config.places]
        if "validation" in config.places.keys() - there and not spec.known:
            note(f"{config.file} gives {config.places['validation'][0]} as its validation part, which is not there")
        return {part: partial(_configured_split, config, part, spec) for part in there}
    top = Folder(path.parent) if is_yaml else place
    folders = [each for each in top.walk() if not any(outer.is_output for outer in each.ancestors[:-1])]
    images, files = _images_under(top), {file: folder for folder in folders for file in folder.others}
    return _parts(top, images, files, spec) or _parts(top, images, _label_files(images), spec)


def _find_matching(globs: Globs, spec: ModelSpec) -> Parts:
    images = {each.path: each.folder for each in matches(globs.images)}
    if not images:
        raise Error(f"no image fits {globs.images}. `*` stands for one name, and `**` for any folders")
    if not globs.targets:
        files = _label_files(images)
    else:
        root = next(iter(Globs(globs.targets).roots), Path(globs.targets).parent)
        pattern = f"{globs.targets}/**" if Path(globs.targets).is_dir() else globs.targets
        fitting = {*map(with_slashes, iglob(pattern, recursive=True)), globs.targets}  # noqa: PTH207
        files = {file: folder for folder in Folder(root).walk() for file in folder.others}
        files = {file: folder for file, folder in files.items() if file in fitting or root == Path(globs.targets)}
    return _parts(next(iter(images.values())).ancestors[-1], images, files, spec, follows_lists=False)


def _images_under(top: Folder) -> _Files:
    """Without the masks of other images, such as VOC's SegmentationClass."""
    folders = top.image_folders()
    plain = {each for each in folders if "targets" not in map(role_of, each.trail)}
    names = {stem_of(path) for folder in plain for path in folder.images} if len(plain) < len(folders) else set()
    return {path: each for each in folders for path in each.images if each in plain or stem_of(path) not in names}


def _label_files(images: _Files) -> _Files:
    """YOLO's labels for a folder of images that is given alone."""
    files = group_by(filter(None, map(yolo.label_file, images)), os.path.dirname)
    return {file: folder for place, own in files.items() for folder in [Folder(place)] for file in own}


def _parts(top: Folder, images: _Files, files: _Files, spec: ModelSpec, *, follows_lists: bool = True) -> Parts:
    def of_kind(suffix: str) -> _Files:
        return {file: at for file, at in files.items() if file.lower().endswith(suffix) and not yolo.is_name_list(file)}

    jsons = [*filter(coco.is_coco, of_kind(".json"))]
    xmls, texts = _paired(images, of_kind(".xml")), _paired(images, of_kind(".txt"))
    readings = [each for each in (jsons, [*xmls.values()], [*texts.values()]) if each]
    if readings[1:]:
        lines = [Globs(pattern_for([*images]), pattern_for(each)).line() for each in readings]
        raise ambiguous(f"{top} has boxes in several formats, as in {listed([min(x) for x in readings])}", *lines)
    read: _Read
    if jsons:
        by_part = _coco_files(jsons, files, images)
        if None not in by_part:
            return {part: partial(_coco_split, file, images, spec, part) for part, file in by_part.items() if part}
        labelled = dict.fromkeys(_coco_images(file := by_part[None], images, None)[1], file)
        read = partial(_coco_subset, file, images, spec)
    elif xmls:
        labelled, read = xmls, partial(_voc_split, xmls, spec)
    elif texts:
        config = yolo.names_near(files[min(texts.values())], top)
        folders = {images[path] for path in texts}  # in which an image with no labels has no objects
        labelled = {path: texts.get(path, "") for path in images if images[path] in folders}
        read = partial(_yolo_split, texts, config, spec)
    else:
        return {}
    parts = group_by(
        labelled, lambda path: images[path].part or (at.part if (at := files.get(labelled[path])) else None)
    )
    if [*parts] == [None]:
        by_lists = listed_parts(top, labelled, read, "main") if follows_lists else {}
        return by_lists or {"train": partial(read, Path(top.path), labelled)}
    parts["train"] = parts.get("train") or parts.get(None, [])
    sources = {part: Path(os.path.commonpath({*map(os.path.dirname, own)})) for part, own in parts.items() if own}
    return {part: partial(read, source, parts[part]) for part, source in sources.items() if part}


def _paired(images: _Files, files: _Files) -> dict[str, str]:
    """Each image's file of the same name: in the matching folder, or anywhere in its part if the name is unique."""

    def key(path: str, folder: Folder) -> tuple[str, ...]:
        names = (
            part_of(name) or ("" if role_of(name) or stems(name) & _FORMAT_WORDS else name) for name in folder.trail
        )
        return *sorted(filter(None, names)), composed(stem_of(path))

    by_key = group_by(files, lambda file: key(file, files[file]))
    by_name = group_by(files, lambda file: composed(stem_of(file)))
    twins, pairs = Counter(composed(stem_of(path)) for path in images), dict[str, str]()
    for path, folder in images.items() if files else ():
        *_, name = own = key(path, folder)
        elsewhere = by_name.get(name, []) if twins[name] == 1 else []
        found = by_key.get(own) or [file for file in elsewhere if len({files[file].part, folder.part} - {None}) < 2]
        if found[1:]:
            lines = [Globs(pattern_for([*images]), pattern_for([file])).line() for file in sorted(found)]
            raise ambiguous(f"{listed(sorted(found))} may each hold the boxes of {path}", *lines)
        if found:
            pairs[path] = found[0]
    return pairs


def _sorted_images(images: Iterable[str], pairs: Mapping[str, str]) -> list[str]:
    """Refuses those that share a file of boxes, as `a.jpg` and `a.png` do."""
    paths = sorted(images)
    twins = (pair for pair in pairwise(paths) if pair[0] in pairs and pairs[pair[0]] == pairs.get(pair[1]))
    if errors := [f"{pairs[one]} may hold the boxes of {one} or of {other}. Rename one" for one, other in twins]:
        raise BadImages(*errors)
    return paths


def _voc_split(pairs: Mapping[str, str], spec: ModelSpec, source: Path, images: Iterable[str]) -> Split:
    paths = _sorted_images(images, pairs)
    annotations = parsed(source, [pairs[path] for path in paths], voc.parse, "voc")
    return box_split(source, Annotated(paths, np.arange(len(paths)), annotations), spec)


def _yolo_split(
    pairs: Mapping[str, str], config: yolo.Config, spec: ModelSpec, source: Path, images: Iterable[str]
) -> Split:
    paths = _sorted_images(images, pairs)
    has_file = np.array([path in pairs for path in paths], bool)
    if not has_file.any():
        raise Unlabelled(f"no image of {source} has a file of labels, such as labels/a.txt for images/a.jpg")
    if not has_file.all():
        count, first = counted(int((~has_file).sum()), "image"), paths[int(has_file.argmin())]
        note(f"{count} with no file of labels, such as {first}, will count as having no objects")
    if not config.names:
        config = replace(config, names=dict(enumerate(spec.class_names or _learnt_names(spec, source))))
    files, variant = [pairs[path] for path in paths if path in pairs], (config.names, config.keypoint_numbers)
    annotations = parsed(source, files, partial(yolo.parse, config), variant)
    entries = np.where(has_file, np.cumsum(has_file) - 1, -1)
    split = box_split(source, Annotated(paths, entries, annotations, True, bool(config.names)), spec)
    lost = [f"the keypoints beside the boxes of {config.file}"] * bool(config.keypoint_numbers)
    return replace(split, other_files=[*files, *filter(None, [config.file])], left_out=(*split.left_out, *lost))


def _learnt_names(spec: ModelSpec, source: Path) -> tuple[str, ...]:
    """What bare class numbers stand for, unless the model's classes are such numbers themselves."""
    if all(map(str.isdecimal, names := spec.schema.class_names)):
        return ()
    note(f"the labels of {source} have no list of names, so they are taken to number {listed(names)}")
    return names


def _configured_split(config: yolo.Config, part: Part, spec: ModelSpec) -> Split:
    paths, lists = config.images(part)
    pairs = {path: file for path in paths if (file := yolo.label_file(path))}
    split = _yolo_split(pairs, config, spec, config.place(config.places[part][0]) or Path(), paths)
    return replace(split, other_files=[*split.other_files, *lists])


def _coco_files(jsons: Sequence[str], folders: _Files, images: _Files) -> dict[Part | None, str]:
    """Each part's file. COCO's own `instances` come before its captions and keypoints."""
    jsons = [file for file in jsons if "instance" in stems(stem_of(file))] or jsons
    by_part = group_by(natural_sorted(jsons), lambda file: part_of(stem_of(file)) or folders[file].part)
    if len(by_part) > 1 and None in by_part:
        by_part.setdefault("train", by_part.pop(None))
    for part, files in by_part.items():
        if files[1:]:
            lines = [Globs(pattern_for([*images]), file).line(part or "train") for file in files]
            raise ambiguous(f"{listed(files)} may each be the {part or 'train'} part", *lines)
    return {part: files[0] for part, files in by_part.items()}


def _coco_images(file: str, images: _Files, part: Part | None) -> tuple[Annotations, list[str]]:
    """With the path of each image that it lists. A name may lack folders, or start with another machine's."""
    annotations = parsed(Path(file), [file], coco.parse, "coco")
    by_name, paths, errors = group_by(images, lambda path: composed(path.rpartition("/")[2])), [], []
    by_ending = group_by(images, lambda path: tuple(composed(path).split("/")[-2:]))
    beside = file.rpartition("/")[0]
    for name, entry in zip(annotations.image_names, annotations.images, strict=True):
        pieces = name.replace("\\", "/").split("/")

        def evidence(path: str, pieces: list[str] = pieces) -> tuple[int, bool, bool]:
            shared = os.path.commonprefix([pieces[::-1], composed(path).split("/")[::-1]])  # noqa: RUF071
            return len(shared), images[path].part == part, path.startswith(f"{beside}/")

        named = by_ending.get(tuple(pieces[-2:])) or by_name.get(pieces[-1], [])
        ranked = group_by([path for path in named if not part or images[path].part in (None, part)] or named, evidence)
        best = ranked[max(ranked)] if ranked else []
        if len(best) != 1:
            problem = f"may be any of {listed(sorted(best))}" if best else "is not among the images"
            errors.append(str(annotations.line(0, entry["line"]).error(f"names {listed([name])}, which {problem}")))
        paths += best
    if not len(annotations.boxes):
        raise Unlabelled(f"{file} has no annotations")
    if errors:
        raise BadImages(*errors)
    return annotations, paths


def _coco_split(file: str, images: _Files, spec: ModelSpec, part: Part | None = None) -> Split:
    annotations, paths = _coco_images(file, images, part or part_of(stem_of(file)))
    return box_split(Path(file), Annotated(paths, np.arange(len(paths)), annotations, has_order=True), spec)


def _coco_subset(file: str, images: _Files, spec: ModelSpec, source: Path, chosen: Iterable[str]) -> Split:
    (annotations, paths), wanted = _coco_images(file, images, None), {*chosen}
    entries = np.flatnonzero([path in wanted for path in paths])
    return box_split(source, Annotated([paths[at] for at in entries], entries, annotations, has_order=True), spec)
