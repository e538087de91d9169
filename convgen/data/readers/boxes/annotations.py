"""Annotations as their files state them, in one form for all layouts, and cached."""

import json
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convgen.data.cache import Contents, cached, file_signatures
from convgen.data.readers.errors import BadImages
from convgen.errors import Error
from convgen.runtime.engine import Array

IMAGE = np.dtype([("width", "f4"), ("height", "f4"), ("line", "f4")])  # the size that the file states, or zeros
BOX = np.dtype([("image", "f4"), ("label", "f4"), ("edges", "f4", 4), ("flag", "f4"), ("line", "f4")])
_LARGEST = 1e9


class BadAnnotations(BadImages):
    plural = "files of boxes"


class Line(NamedTuple):
    file: object
    number: int

    def error(self, problem: str) -> Error:
        return Error(f"line {self.number} of {self.file} {problem}")

    def numeral(self, value: object, what: str) -> float:
        try:
            number = float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            number = math.nan
        if not abs(number) < _LARGEST:
            raise self.error(f"has {str(value)[:40]!r} for {what}, which must be a number")
        return number


@dataclass
class Collector:
    """What a parser fills. A box takes 32 bytes."""

    classes: dict[str, int] = field(default_factory=dict)
    image_names: list[str] = field(default_factory=list)  # where one file has many images
    images: "array[float]" = field(default_factory=lambda: array("f"))
    boxes: "array[float]" = field(default_factory=lambda: array("f"))

    @property
    def image_count(self) -> int:
        return len(self.images) * self.images.itemsize // IMAGE.itemsize

    def label(self, name: str) -> int:
        return self.classes.setdefault(name, len(self.classes))

    def add_image(self, width: float = 0, height: float = 0, line: int = 0) -> int:
        self.images.extend((width, height, line))
        return self.image_count - 1

    def add_box(
        self, image: int, label: int, edges: Sequence[float], line: Line, flag: int = 0, degrees: float = 0
    ) -> None:
        """`edges` are left, top, right and bottom. CVAT gives them unturned, beside the `degrees` of a rotation."""
        left, top, right, bottom = edges
        if (width := right - left) < 0 or (height := bottom - top) < 0:
            raise line.error("has a box whose width or height is negative")
        if degrees:
            cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
            across, down = (width * (cos - 1) + height * sin) / 2, (height * (cos - 1) + width * sin) / 2
            edges = left - across, top - down, right + across, bottom + down
        self.boxes.extend((image, label, *edges, flag, line.number))


@dataclass(frozen=True)
class Annotations:
    files: Sequence[str]  # one for all images, or one for each
    classes: Sequence[str]
    image_names: Sequence[str]
    images: Array
    boxes: Array  # by image

    def line(self, image: int, number: float) -> Line:
        return Line(self.files[image if len(self.files) > 1 else 0], int(number))


def parsed(source: Path, files: Sequence[str], parse: Callable[[str, Collector], None], variant: object) -> Annotations:
    """`parse` adds one file's content. `variant` names all else that decides it. The bad files are raised together."""

    def contents(_: object) -> Contents:
        found, errors = Collector(), []
        for file in files:
            try:
                parse(file, found)
            except Error as error:
                errors.append(str(error))
        if errors:
            raise BadAnnotations(*errors)
        boxes = np.frombuffer(found.boxes, BOX)
        is_sorted = (np.diff(boxes["image"]) >= 0).all()
        yield "boxes", (boxes if is_sorted else boxes[np.argsort(boxes["image"], kind="stable")]).view(np.uint8)
        yield "images", np.frombuffer(found.images, np.uint8)
        yield "names", np.frombuffer(json.dumps([[*found.classes], found.image_names]).encode(), np.uint8)

    entry = cached(source, ("boxes", variant), file_signatures(files), contents)
    classes, image_names = json.loads(entry["names"].tobytes())
    return Annotations(files, classes, image_names, entry["images"].view(IMAGE), entry["boxes"].view(BOX))
