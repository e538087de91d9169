"""`convgen predict` for a detector: lists its boxes, and draws them on copies of the photos."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from convgen.api.detection import records_of
from convgen.data.inputs import read_inputs
from convgen.data.listing import is_image
from convgen.data.readers.images.decoded import PageName
from convgen.data.readers.images.files import whole_pages
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.schema import ModelSpec, Schema
from convgen.detection.drawing import COLOURS, Mark, as_rgb, draw
from convgen.errors import Error, reported_as
from convgen.layers.boxes import Detector
from convgen.prediction.image_files import write_image
from convgen.prediction.inference import Predictor
from convgen.prediction.output_paths import OutputPaths, check_replaceable
from convgen.prediction.records import Chunk, Record
from convgen.runtime.engine import Array
from convgen.util.files import atomic_output

_HEADINGS = ("input", "class", "score", "left", "top", "right", "bottom")


class Painter:
    """`paths.folder` may instead name the drawing of a single image."""

    def __init__(self, spec: ModelSpec, paths: OutputPaths) -> None:
        if other := next((path for path in paths.inputs if not is_image(path)), None):
            raise Error(f"boxes are drawn on image files, and {other} is none. Give -o a .json or .csv file")
        self._paths, self._single = paths, is_image(paths.folder) and not paths.folder.is_dir()
        if self._single:
            check_replaceable(paths.folder, paths.inputs, paths.overwrite)
        if self._single and len(paths.inputs) > 1:
            raise Error(f"{paths.folder} can hold only one drawing. Give a folder")
        transform = ImageTransform.of_inputs(spec, paths.inputs[0])
        if transform.shape[0] == 1 and not transform.image.bands:  # a model may see a colour photo in grey
            transform = replace(transform, shape=(3, *transform.shape[1:]))
        self._pages = lru_cache(1)(lambda path: whole_pages(path, transform, tuple))

    def paint(self, name: PageName, record: Record) -> str:
        """Gives the drawing's path."""
        if not name.page:
            self._pages.cache_clear()
        elif self._single:
            raise Error(f"{self._paths.folder} can hold only one drawing, and {name.path} has pages. Give a folder")
        pixels: Array = next(page for own, page in self._pages(name.path) if own == name)
        marks = [
            Mark(box["box"], COLOURS[box["number"] % len(COLOURS)], f"{box['class']} {box['score']:.2f}")
            for box in record["boxes"]
        ]
        drawn, paths = np.moveaxis(np.asarray(draw(as_rgb(pixels), marks)), -1, 0), self._paths
        path = paths.folder if self._single else paths.free_path(Path(name.path), name[len(name.path) + 1 :], ".png")
        with reported_as(f"cannot write {path}"), atomic_output(path) as draft:
            write_image(drawn, Schema(), draft, path)
        return str(path)


def box_chunks(
    predictor: Predictor, detector: Detector, spec: ModelSpec, files: Sequence[Path], painter: Painter | None
) -> Iterator[Chunk]:
    """A row for each box, and an empty one for an image that has none."""
    classes = spec.schema.output_names(detector.classes)
    for names, _, outputs in predictor.predicted(read_inputs(files, spec)):
        for name, record in zip(names, records_of(detector, spec, names, outputs), strict=True):
            if painter and isinstance(name, PageName):
                record["output"] = painter.paint(name, record)
            rows = [[name, box["class"], box["score"], *box["box"]] for box in record["boxes"]]
            yield Chunk(_HEADINGS, rows or [[name, *[""] * (len(_HEADINGS) - 1)]], [record], classes, samples=1)
