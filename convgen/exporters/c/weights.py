"""The weights as C: in the most readable form that compiles quickly at their size."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from convgen.backends.common.names import comment, tensor_name
from convgen.backends.common.templates import render
from convgen.exporters.c.plans import Weights
from convgen.runtime.engine import Array

# An array of numbers, a wide string of their bits, or a file that the assembler includes.
Form: TypeAlias = Literal["numbers", "string", "file"]

MOST_AS_NUMBERS = 2**18  # gcc reads these in under a second
MOST_AS_TEXT = 2**24  # as a string, these take gcc about four seconds and a gigabyte
_NUMBERS_PER_LINE, _WORDS_PER_LINE = 8, 11


def form_of(arrays: Mapping[str, Weights]) -> Form:
    if (size := sum(each.values.size for each in arrays.values())) > MOST_AS_TEXT:
        return "file"
    is_finite = all(np.isfinite(each.values).all() for each in arrays.values())
    return "numbers" if size <= MOST_AS_NUMBERS and is_finite else "string"


def weight_files(prefix: str, arrays: Mapping[str, Weights], values: Mapping[str, object]) -> dict[str, bytes]:
    source, form = f"{prefix}_weights.c", form_of(arrays)
    if form == "file":
        return {
            source: render("exporters/c/included_weights.c.jinja", **values).encode(),
            f"{prefix}_weights.bin": b"".join(_little_endian(each.values).tobytes() for each in arrays.values()),
        }
    lines = _number_lines if form == "numbers" else _string_lines
    sections = {
        name: [
            (comment(f"{tensor_name(each.starts[start])}, from {start}"), lines(each.values[start:stop]))
            for start, stop in pairwise([*sorted(each.starts), each.values.size])
        ]
        for name, each in arrays.items()
    }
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
