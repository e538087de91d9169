"""A detector's boxes as users get them: named, and in each photo's own pixels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from convgen.api.arguments import as_path
from convgen.data.arrays import as_inputs, check_finite, shortest_floats
from convgen.data.inputs import find_inputs, read_inputs
from convgen.data.readers.images.decoded import PageName
from convgen.data.readers.images.files import pillow_input
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.schema import ModelSpec
from convgen.detection.decoding import find_boxes
from convgen.errors import Error
from convgen.language import Definition
from convgen.layers.boxes import Detector
from convgen.runtime.engine import Array

Record: TypeAlias = dict[str, Any]


def detector_of(definition: Definition, conf: object = None, iou: object = None) -> Detector:
    """With the thresholds that are given."""
    if not definition.detector:
        raise Error(f"{definition.name} is no detector: it does not end in `detect`, so it has no boxes to threshold")
    given: dict[str, Any] = {name: value for name, value in (("conf", conf), ("iou", iou)) if value is not None}
    for name, value in given.items():
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise Error(f"{name} must be a number from 0 to 1, not {value!r}")
    return replace(definition.detector, **given)


def samples_in(images: object, spec: ModelSpec) -> Iterator[tuple[Sequence[str], Array]]:
    """Chunks of names and inputs. Those that are no files are named by their numbers."""
    given = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
    if isinstance(given, list | tuple) and all(isinstance(each, str | os.PathLike) for each in given):
        yield from read_inputs(find_inputs(map(as_path, given), spec), spec)
    elif isinstance(given, list | tuple) and all(isinstance(each, Image.Image) for each in given):
        transform = ImageTransform.of_inputs(spec, "the list")
        yield from (pillow_input(image, str(number), transform) for number, image in enumerate(given))
    else:
        inputs = as_inputs(images, spec.input_shape)
        check_finite(inputs, "the inputs")
        yield [*map(str, range(len(inputs)))], inputs


def records_of(detector: Detector, spec: ModelSpec, names: Sequence[str], outputs: Array) -> list[Record]:
    """A sample that is no image file keeps the input's pixels."""
    transform, classes = ImageTransform.of_inputs(spec, Path()), spec.schema.output_names(detector.classes)
    sizes = [(name.size if isinstance(name, PageName) else detector.size)[::-1] for name in names]
    whole = (0, 0, *detector.size[::-1])
    frames = np.array(
        [transform.frame(*s) if isinstance(n, PageName) else whole for n, s in zip(names, sizes, strict=True)]
    )
    records = []
    for name, size, frame, found in zip(names, sizes, frames, find_boxes(detector, outputs, frames), strict=True):
        fractions = (found["edges"] - np.tile(frame[:2], 2)) / np.tile(frame[2:] - frame[:2], 2)
        edges = (fractions.clip(0, 1) * np.tile(size, 2)).round(3).tolist()
        scores = shortest_floats(found["score"])
        boxes = [
            {"class": classes[label], "number": label, "score": score, "box": box}
            for label, score, box in zip(found["label"].tolist(), scores, edges, strict=True)
        ]
        records.append({"input": str(name), "width": size[0], "height": size[1], "boxes": boxes})
    return records
