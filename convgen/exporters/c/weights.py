"""The weights as C: in the most readable form that compiles quickly at their size."""

from collections.abc import Iterator, Mapping
from io import BytesIO
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from convgen.backends.common.names import comment, tensor_name
from convgen.backends.common.templates import environment, render
from convgen.exporters.c.plans import Weights
from convgen.runtime.engine import Array

# An array of numbers, a wide string of their bits, or a file that the assembler includes.
Form: TypeAlias = Literal["numbers", "string", "file"]

MOST_AS_NUMBERS = 2**18  # gcc reads these in under a second
MOST_AS_TEXT = 2**24  # as a string, these take gcc about four seconds and a gigabyte
_NUMBERS_PER_LINE, _WORDS_PER_LINE = 8, 11
_WORDS_PER_BLOCK = 1024 * _WORDS_PER_LINE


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
    pieces = environment().get_template("exporters/c/weights.c.jinja").generate(sections=sections, **values)
    (text := BytesIO()).writelines(map(str.encode, pieces))  # piece by piece, as it may be a hundred megabytes
    return {source: text.getvalue()}


def _little_endian(numbers: Array) -> Array:
    return numbers.astype(numbers.dtype.newbyteorder("<"), copy=False)


def _number_lines(numbers: Array) -> Iterator[str]:
    """NumPy prints the fewest digits that give the same bits back."""
    suffix = "f," if numbers.dtype == np.float32 else ","
    words = [word + suffix for word in numbers.astype(str).tolist()]
    for start in range(0, len(words), _NUMBERS_PER_LINE):
        yield " ".join(words[start : start + _NUMBERS_PER_LINE])


def _string_lines(numbers: Array) -> Iterator[str]:
    """In blocks of many lines, indented as the template indents the first."""
    words, width = _little_endian(numbers).view("<u4"), _WORDS_PER_LINE * len(r"\x01234567")
    for start in range(0, len(words), _WORDS_PER_BLOCK):
        digits = words[start : start + _WORDS_PER_BLOCK].astype(">u4").tobytes().hex(" ", 4)
        escapes = f" {digits}".replace(" ", r"\x")
        yield "\n  ".join([f'U"{escapes[at : at + width]}"' for at in range(0, len(escapes), width)])
