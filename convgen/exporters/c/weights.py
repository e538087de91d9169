"""The weights as C: in the most readable form that compiles quickly at their size."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from convgen.backends.common.names import comment, tensor_name
from convgen.backends.common.templates import render
from convgen.exporters.c.plans import Bundle
from convgen.runtime.engine import Array

# An array of numbers, a wide string of their bits, or a file that the assembler includes.
Form: TypeAlias = Literal["numbers", "string", "file"]

MOST_AS_NUMBERS = 2**18  # gcc reads these in under a second
MOST_AS_TEXT = 2**24  # as a string, these take gcc about four seconds and a gigabyte
_NUMBERS_PER_LINE, _WORDS_PER_LINE = 8, 11


def form_of(weights: Array) -> Form:
    if weights.size > MOST_AS_TEXT:
        return "file"
    return "numbers" if weights.size <= MOST_AS_NUMBERS and np.isfinite(weights).all() else "string"


def weight_files(prefix: str, bundle: Bundle, values: Mapping[str, object]) -> dict[str, bytes]:
    weights, source, form = bundle.weights, f"{prefix}_weights.c", form_of(bundle.weights)
    if form == "file":
        return {
            source: render("exporters/c/included_weights.c.jinja", **values).encode(),
            f"{prefix}_weights.bin": _little_endian(weights).tobytes(),
        }
    lines = _number_lines if form == "numbers" else _string_lines
    sections = [
        (comment(f"{tensor_name(bundle.starts[start])}, from {start}"), lines(weights[start:stop]))
        for start, stop in pairwise([*sorted(bundle.starts), weights.size])
    ]
    return {source: render("exporters/c/weights.c.jinja", sections=sections, **values).encode()}


def _little_endian(numbers: Array) -> Array:
    return numbers.astype(numbers.dtype.newbyteorder("<"), copy=False)


def _number_lines(numbers: Array) -> list[str]:
    """NumPy prints the fewest digits that give the same bits back."""
    suffix = "f," if numbers.dtype == np.float32 else ","
    words = [word + suffix for word in numbers.astype(str).tolist()]
    return [" ".join(words[start : start + _NUMBERS_PER_LINE]) for start in range(0, len(words), _NUMBERS_PER_LINE)]


def _string_lines(numbers: Array) -> list[str]:
    words = _little_endian(numbers).view("<u4").astype(">u4").tobytes().hex(" ", 4)
    escapes, width = f" {words}".replace(" ", r"\x"), _WORDS_PER_LINE * len(r"\x01234567")
    return [f'U"{escapes[start : start + width]}"' for start in range(0, len(escapes), width)]
