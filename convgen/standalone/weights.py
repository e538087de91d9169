"""The weights as a C array, or where that would compile slowly, as a file that the assembler includes."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from convgen.codegen.names import comment, tensor_name
from convgen.codegen.templates import render
from convgen.runtime.engine import Array
from convgen.standalone.plans import Bundle

MOST_AS_TEXT = 2**18  # a megabyte, as much as microcontrollers hold; gcc reads that in under a second
_PER_LINE = 8


def weight_files(prefix: str, bundle: Bundle, values: Mapping[str, object]) -> dict[str, bytes]:
    weights, source = bundle.weights, f"{prefix}_weights.c"
    if weights.size > MOST_AS_TEXT or not np.isfinite(weights).all():
        return {
            source: render("standalone/included_weights.c.jinja", **values).encode(),
            f"{prefix}_weights.bin": weights.astype(weights.dtype.newbyteorder("<"), copy=False).tobytes(),
        }
    sections = [
        (comment(f"{tensor_name(bundle.starts[start])}, from {start}"), _lines(weights[start:stop]))
        for start, stop in pairwise([*sorted(bundle.starts), weights.size])
    ]
    return {source: render("standalone/weights.c.jinja", sections=sections, **values).encode()}


def _lines(numbers: Array) -> list[str]:
    """NumPy prints the fewest digits that give the same bits back."""
    suffix = "f," if numbers.dtype == np.float32 else ","
    words = [word + suffix for word in numbers.astype(str).tolist()]
    return [" ".join(words[start : start + _PER_LINE]) for start in range(0, len(words), _PER_LINE)]
