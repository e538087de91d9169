"""Makes samples of images and their annotations: the boxes follow each image's turn and resizing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.boxes import COLUMNS, MOST_BOXES, renumbered, stacked
from convgen.data.cache import concatenate_blocks
from convgen.data.names import listed, natural_sorted
from convgen.data.readers.boxes.annotations import Annotations
from convgen.data.readers.errors import BadImages
from convgen.data.readers.images.loader import cached_images
from convgen.data.readers.images.samples import OTHER_PROPORTIONS, split_of
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.schema import ModelSpec
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array

_MOST_NAMED = 4
_LEAST_INSIDE = 0.5  # of a box's area: with less, it is astray
_MOST_ASTRAY = 0.25  # of the boxes: with more, their numbers mean something else


@dataclass(frozen=True)
class Annotated:
    paths: Sequence[str]
    entries: Array  # for each path, its image in `annotations`, or -1 if it has no objects; these ascend
    annotations: Annotations
    are_fractions: bool = False  # of the image as a viewer shows it, as YOLO's are
    has_order: bool = False  # the files list the classes


def box_split(source: Path, found: Annotated, spec: ModelSpec) -> Split:
    paths, annotations = found.paths, found.annotations
    if not found.are_fractions and 0 < annotations.boxes["edges"].max(initial=0) < 1.5:
        line = annotations.line(int(annotations.boxes["image"][0]), annotations.boxes["line"][0])
        raise line.error("and all others have boxes from 0 to 1, but those of COCO and VOC are in pixels")
    transform = ImageTransform.of_inputs(spec, source)
    images = cached_images(source, paths, transform)
    if paged := np.flatnonzero(np.diff(images.page_starts) > 1).tolist():
        raise BadImages(*(f"{paths[at]} has several pages, and boxes name none. Save each by itself" for at in paged))
    info = images.info
    turns, sizes = _orientations_and_sizes(found, info, spec.box_orientation)
    shown = zip(info["width"].tolist(), info["height"].tolist(), strict=True)
    frames: Array = np.fromiter((transform.frame(*size) for size in shown), np.dtype((float, 4)), len(paths))
    sample_of = np.full(len(annotations.images) + 1, -1)
    sample_of[found.entries] = np.arange(len(paths))
    counts, used = np.zeros(len(paths), int), np.zeros(len(annotations.classes), bool)
    empty, cut = list[tuple[int, float]](), list[tuple[int, float]]()  # each box's image and line

    def rows() -> Iterator[Array]:
        yield np.empty((0, COLUMNS), np.float32)
        for block in blocks(annotations.boxes, 1 << 12):
            boxes = block[sample_of[block["image"].astype(int)] >= 0]
            at = sample_of[boxes["image"].astype(int)]
            whole = _as_shown(boxes["edges"] / np.tile(sizes[at], 2), turns[at])
            inside = whole.clip(0, 1)
            corner, sides = np.tile(frames[at, :2], 2), np.tile(frames[at, 2:] - frames[at, :2], 2)
            edges = (corner + inside * sides).astype(np.float32)
            is_kept = (edges[:, 2:] > edges[:, :2]).all(axis=1)
            empty.extend(zip(found.entries[at[~is_kept]].tolist(), boxes["line"][~is_kept].tolist(), strict=True))
            is_cut = is_kept & (_areas(inside) < _LEAST_INSIDE * _areas(whole))
            cut.extend(zip(found.entries[at[is_cut]].tolist(), boxes["line"][is_cut].tolist(), strict=True))
            np.add.at(counts, at[is_kept], 1)
            used[boxes["label"][is_kept].astype(int)] = True
            yield np.column_stack([boxes["label"], edges, boxes["flag"]])[is_kept]

    boxes = concatenate_blocks(rows())
    if crowded := np.flatnonzero(counts > MOST_BOXES).tolist():
        raise BadImages(*(f"{paths[at]} has over {MOST_BOXES:,} boxes, the limit. Cut it into tiles" for at in crowded))
    split = split_of(source, paths, images, transform)
    if (astray := len(empty) + len(cut)) > max(_MOST_NAMED, (len(boxes) + len(empty)) * _MOST_ASTRAY):
        raise Error(
            f"{astray:,} of {len(boxes) + len(empty):,} boxes lie mostly outside their images or have no area: "
            f"{_named(annotations, cut + empty)}. YOLO gives a box's centre and size, COCO its top left corner and "
            "size, and VOC two corners. Were they drawn on images of another size?"
        )
    lost = [f"{len(empty):,} of the boxes, for having no area inside their image: {_named(annotations, empty)}"]
    lost = lost * bool(empty)
    lost += [
        f"the larger part of {len(cut):,} of the boxes, for lying past their image's edge: {_named(annotations, cut)}"
    ] * bool(cut)
    # A class that is only listed keeps its output in training, and is no obstacle to scoring a model that lacks it.
    names = [
        name
        for name, has_boxes in zip(annotations.classes, used, strict=True)
        if has_boxes or not spec.schema.class_names
    ]
    names = names if found.has_order else natural_sorted(names)
    places = {name: at for at, name in enumerate(names)}
    return replace(
        split,
        targets=renumbered(
            stacked(boxes, counts), np.array([places.get(name, 0) for name in annotations.classes], int)
        ),
        frames=frames,
        schema=replace(split.schema, kind="boxes", class_names=tuple(names)),
        other_files=annotations.files,
        left_out=(*split.left_out, *lost),
    )


def _areas(edges: Array) -> Array:
    return np.asarray((edges[:, 2:] - edges[:, :2]).prod(axis=1))


def _named(annotations: Annotations, boxes: Sequence[tuple[int, float]]) -> str:
    lines = (annotations.line(*each) for each in boxes[:_MOST_NAMED])
    return listed([*(f"line {line.number} of {line.file}" for line in lines), *["..."] * (len(boxes) > _MOST_NAMED)])


def _orientations_and_sizes(found: Annotated, info: Array, stated: str | None) -> tuple[Array, Array]:
    """The EXIF turn that each image's boxes still need, and the width and height that they were drawn on."""
    turns, shown = info["orientation"], np.column_stack([info["width"], info["height"]]).astype(float)
    if found.are_fractions:
        return turns if stated == "stored" else np.ones_like(turns), np.ones_like(shown)
    stored, entries = np.where(turns[:, None] > 4, shown[:, ::-1], shown), found.annotations.images[found.entries]
    given = np.column_stack([entries["width"], entries["height"]]).astype(float)
    has_size = given.min(axis=1) > 0

    def fits(size: Array) -> Array:
        own = np.where(has_size[:, None], given, size)
        return np.asarray(np.abs(np.log(own[:, 0] / own[:, 1] * size[:, 1] / size[:, 0])) <= OTHER_PROPORTIONS)

    fits_shown, fits_stored = fits(shown), fits(stored)
    # One tool drew all the boxes, so the photos whose proportions tell settle it for the others.
    evidence = {"shown": (fits_shown & ~fits_stored).any(), "stored": (fits_stored & ~fits_shown).any()}
    usual = stated or (max(evidence, key=evidence.__getitem__) if sum(evidence.values()) == 1 else None)
    is_stored = np.where(fits_shown == fits_stored, usual == "stored", fits_stored)
    has_boxes = np.isin(found.entries, found.annotations.boxes["image"])
    is_unclear = (turns != 1) & fits_shown & fits_stored & (usual is None)
    errors = []
    for at in np.flatnonzero(has_boxes & (is_unclear | ~(fits_shown | fits_stored))).tolist():
        line, path = found.annotations.line(found.entries[at], entries["line"][at]), found.paths[at]
        if is_unclear[at]:
            errors.append(
                f"{path} is turned by its EXIF orientation, and {line.file} does not tell which way its boxes lie. "
                "Write `box_orientation shown` if they were drawn on the photo as a viewer shows it, or "
                "`box_orientation stored` if they lie on its pixels as they are stored"
            )
        else:
            theirs, own = ("{:g} by {:g}".format(*each[at]) for each in (given, shown))
            errors.append(str(line.error(f"is for an image of {theirs} pixels, but {path} has {own}")))
    if errors:
        raise BadImages(*errors)
    sizes = np.where(has_size[:, None], given, np.where(is_stored[:, None], stored, shown))
    return np.where(is_stored, turns, 1), sizes


def _as_shown(edges: Array, orientations: Array) -> Array:
    """Boxes in fractions of stored images, in fractions of what a viewer shows. It matches `formats.oriented`."""
    corners = edges.reshape(-1, 2, 2)
    corners = np.where(orientations[:, None, None] > 4, corners[..., ::-1], corners)
    is_mirrored = np.column_stack([np.isin(orientations, (2, 3, 6, 7)), np.isin(orientations, (3, 4, 7, 8))])
    return np.where(is_mirrored[:, None], 1 - corners[:, ::-1], corners).reshape(-1, 4)
