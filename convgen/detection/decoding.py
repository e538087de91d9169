"""From a detector's output to its boxes, by the same C that an export has. In NumPy it would outlast the network."""

import ctypes
import struct
from collections.abc import Iterator
from functools import cache

import numpy as np

from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.layers.boxes import LARGEST_GROWTH, OFFSET_STEP, SIZE_STEP, Detector
from convgen.runtime.engine import Array

FOUND = np.dtype([("edges", "f4", 4), ("score", "f4"), ("label", "i4")])  # `Box` in C
MOST_FOUND = 300  # in one image
_MOST_CANDIDATES = 30_000


def fields_of(detector: Detector) -> tuple[float, ...]:
    """Those of `Detector` in C."""
    sizes = (*detector.strides, *detector.usual_size)
    return detector.classes, *detector.grid, *sizes, OFFSET_STEP, SIZE_STEP, float(LARGEST_GROWTH)


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(find_toolchain().build(Source(render("detection/library.c.jinja")))))
    pointer, real, integer = ctypes.c_void_p, ctypes.c_float, ctypes.c_int
    loaded.convgen_find_boxes.argtypes = pointer, pointer, real, real, pointer, integer, integer
    return loaded


def find_boxes(detector: Detector, outputs: Array, frames: Array | None = None) -> Iterator[Array]:
    """Each sample's boxes as `FOUND`, the best first, in the input's pixels.

    They are cut to the sample's frame, which by default is the whole input.
    """
    find, settings = library().convgen_find_boxes, struct.pack("3i7f", *fields_of(detector))
    boxes = np.empty(min(detector.classes * detector.grid[0] * detector.grid[1], _MOST_CANDIDATES), FOUND)
    for number, output in enumerate(np.ascontiguousarray(outputs, np.float32)):
        thresholds = detector.conf, detector.iou
        found = boxes[: find(settings, output.ctypes.data, *thresholds, boxes.ctypes.data, len(boxes), MOST_FOUND)]
        frame = np.array([0, 0, *detector.size[::-1]]) if frames is None else frames[number]
        edges = found["edges"] = found["edges"].clip(frame[[0, 1, 0, 1]], frame[[2, 3, 2, 3]])
        yield found[(edges[:, 2:] > edges[:, :2]).all(axis=1)]
