"""COCO: one JSON file for many images. It is streamed, as it may be far larger than its boxes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from convgen.data.names import natural_sorted, tidy
from convgen.data.readers.boxes.annotations import BOX, Collector, Line
from convgen.data.readers.errors import import_extra
from convgen.data.readers.tabular.formats import opened
from convgen.layers.boxes import CROWD

_LISTS = ("images.item", "annotations.item", "categories.item")
_FIELDS = ("id", "file_name", "width", "height", "name", "supercategory", "image_id", "category_id", "iscrowd")
_KEYS = {f"{item}.{name}": name for item in _LISTS for name in _FIELDS}
_KEYS["annotations.item.attributes.rotation"] = "rotation"
_LIST = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_PIECE = 1 << 16


def is_coco(file: str) -> bool:
    """By its start. A short file with categories alone is Label Studio's list of YOLO's classes."""
    with suppress(OSError), Path(file).open("rb") as content:
        start = content.read(_PIECE).replace(b"\0", b"")  # also in UTF-16
        lists = set() if b"[" in start.partition(b"{")[0] else {*_LIST.findall(start)}  # Create ML's is a list
        return bool(lists) and (lists != {b"categories"} or bool(content.read(1)))
    return False


@dataclass
class _Lines:
    """Hands the parser one line at a time, so that `number` is that of its latest event."""

    text: IO[str]
    number: int = 1
    _has_ended: bool = False

    def read(self, size: int) -> bytes:
        piece = self.text.readline(size)
        if piece:
            self.number, self._has_ended = self.number + self._has_ended, piece.endswith("\n")
        return piece.encode()


def _items(file: str) -> Iterator[tuple[str, dict[str, Any], Line]]:
    """Each image, annotation and category: its list's name, its fields, and the line where it starts."""
    ijson = import_extra("ijson", "boxes", f"the COCO file {file}")
    item: dict[str, Any] = {}
    with opened(Path(file)) as text:
        lines = _Lines(text)
        try:
            for path, event, value in ijson.parse(lines):
                if path == "annotations.item.bbox.item":
                    item["bbox"].append(value)
                elif path in _KEYS:
                    item[_KEYS[path]] = value
                elif event == "start_map" and path in _LISTS:
                    item, line = {"bbox": []}, Line(file, lines.number)
                elif event == "end_map" and path in _LISTS:
                    yield path.removesuffix(".item"), item, line
        except ijson.JSONError as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise Line(file, lines.number).error(f"is not valid JSON: {cause.splitlines()[0]}") from None


def _field(item: dict[str, Any], name: str, line: Line) -> str:
    if item.get(name) in (None, ""):
        raise line.error(f'has an entry with no "{name}"')
    return tidy(str(item[name]))


def _id(item: dict[str, Any], name: str, line: Line) -> str:
    return _field(item, name, line).removesuffix(".0")  # as a data frame writes whole numbers


def parse(file: str, found: Collector) -> None:
    """The three lists may come in any order, so boxes first get provisional numbers for the ids that they name."""
    image_ids, category_ids = (defaultdict[str, int](count().__next__) for _ in range(2))
    images, categories, groups = dict[str, int](), dict[str, str](), set[str]()
    for kind, item, line in _items(file):
        if kind == "annotations":
            if len(item["bbox"]) != 4:
                raise line.error('has an annotation with no "bbox" of four numbers')
            x, y, width, height = (line.numeral(each, 'a part of "bbox"') for each in item["bbox"])
            image, label = image_ids[_id(item, "image_id", line)], category_ids[_id(item, "category_id", line)]
            flag = CROWD * (item.get("iscrowd") in (1, "1"))
            degrees = line.numeral(item.get("rotation") or 0, '"rotation"')
            found.add_box(image, label, (x, y, x + width, y + height), line, flag, degrees)
        elif (key := _id(item, "id", line)) in (images if kind == "images" else categories):
            raise line.error(f'repeats the id {key} in "{kind}"')
        elif kind == "images":
            size = (line.numeral(item.get(name) or 0, f'"{name}"') for name in ("width", "height"))
            images[key] = found.add_image(next(size), next(size), line.number)
            found.image_names.append(_field(item, "file_name", line))
        else:
            categories[key] = _field(item, "name", line)
            groups.add(tidy(str(item.get("supercategory"))) if item.get("supercategory") != item["name"] else "")
    # Roboflow lists the project as a category, which is the others' supercategory and has no boxes.
    kept = [key for key in natural_sorted(categories) if key in category_ids or categories[key] not in groups]
    labels = {key: found.label(categories[key]) for key in kept}
    boxes = np.frombuffer(found.boxes, BOX)
    for column, ids, numbers, kind in (
        ("image", image_ids, images, "images"),
        ("label", category_ids, labels, "categories"),
    ):
        provisional = boxes[column].astype(int)
        if missing := next((key for key in ids if key not in numbers), None):
            line = Line(file, int(boxes["line"][provisional == ids[missing]][0]))
            raise line.error(f'names the id {missing}, which is not among the "{kind}"')
        boxes[column] = np.array([numbers[key] for key in ids])[provisional]
