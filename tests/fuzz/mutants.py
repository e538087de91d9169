"""Seeded damage to small valid files.

CONVGEN_TEST_MUTANTS asks for more mutants of each than the suite has, and CONVGEN_TEST_FIRST_SEED for other ones.
"""

import json
import os
import random
import re
import traceback
from pathlib import Path

import numpy as np
from google.protobuf.message import Message
from safetensors import safe_open
from safetensors.numpy import load_file, save

import convgen
from convgen import Error

ASKED = int(os.environ.get("CONVGEN_TEST_MUTANTS", "0"))
FIRST_SEED = int(os.environ.get("CONVGEN_TEST_FIRST_SEED", "0"))
_SOURCE = Path(convgen.__file__).parent
_SIZES = (0, 1, 2, 3, 5, 127, 255, 30_000, 2**16 - 1, 2**24, 2**31 - 1, 2**31, 2**62, -1, -2, -(2**31))
_FLOATS = (0.0, -1.0, 0.5, 1e-40, 1e30, np.inf, -np.inf, np.nan)
_DEEP = "[" * 5000 + "]" * 5000
_WORDS = (
    *map(str, (*_SIZES, *_FLOATS, 10**30, 10**400)),
    *("", "1e999", "1e39", "1_0", "0x1f", "1,5", "1.2.3", "٣", "²", "9" * 5000, "true", "null", "a", "é", "../x"),
    *("9999-12-31 23:59:60", "0000-00-00", "24:61", "+99:00", "Z", "[]", "{}", "[1]", "*a", "!!x", "&#0;", "<a>"),
    *"\0\t\r\n\"'\\,;:|-. \ufeff",
    *(_DEEP, "<a>" * 5000 + "</a>" * 5000),
)
_VALUES = (
    *_SIZES,
    *_FLOATS,
    10**400,
    None,
    True,
    "",
    "a",
    "\0",
    "\ud800",
    [],
    [None],
    [[]],
    ["a"],
    [1, 2],
    {},
    {"a": 1},
)


def cut(content, draw):
    return content[: draw.randrange(len(content))]


def in_bytes(content, draw):
    """Headers get half of the damage."""
    at = draw.randrange(min(len(content), draw.choice([160, len(content)])))
    width, order = draw.choice([1, 2, 4, 4, 8]), draw.choice(["little", "big"])
    at -= at % min(width, 4) * draw.randrange(2)
    size = (draw.choice(_SIZES) % 256**width).to_bytes(width, order)
    flipped = bytes([content[at] ^ 1 << draw.randrange(8)])
    new, replaced = draw.choice(
        [(size, width)] * 4 + [(flipped, 1)] * 3 + [(b"", width), (size, 0), (b"", len(content))]
    )
    return content[:at] + new + content[at + replaced :]


def in_words(content, draw):
    """For text, and for the text at the start of a binary file."""
    words = re.findall(rb"[\w.]+|.", content, re.DOTALL)
    at = draw.randrange(min(len(words), draw.choice([40, len(words)])))
    new = draw.choice([draw.choice(_WORDS).encode()] * 3 + [draw.choice(words)])
    words[at : at + draw.choice([0, 1, 1, 1, 3])] = [new]
    return b"".join(words)


def in_json(content, draw):
    """A value of another type or size, a missing one, or deep nesting."""

    def places(parent):
        for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent[:2]):
            yield parent, key
            yield from places(value) if isinstance(value, dict | list) else ()

    root = [json.loads(content)]
    parent, key = draw.choice([*places(root)])
    parent[key] = draw.choice([*_VALUES, "DEEP"])
    if parent is not root and draw.random() < 0.1:
        del parent[key]
    return json.dumps(root[0]).replace('"DEEP"', _DEEP).encode()


def in_json_lines(content, draw):
    lines = content.splitlines()
    at = draw.randrange(len(lines))
    return b"\n".join([*lines[:at], in_json(lines[at], draw), *lines[at + 1 :], b""])


def in_array(values, draw):
    """Another value, shape or type."""
    changed = np.array(values)
    with np.errstate(all="ignore"):
        if changed.size:
            odd = draw.choice(_FLOATS if changed.dtype.kind == "f" else _SIZES)
            changed.flat[draw.randrange(changed.size)] = np.array(odd).astype(changed.dtype)
        retyped = values.astype(draw.choice(["i1", "i8", "f2", "f8", "?"]))
    return draw.choice([changed] * 4 + [retyped, values[None], values.ravel()[:0], values.ravel()[1:]])


def in_safetensors(path):
    """Gives mutations of this file's metadata and of its tensors, which leave the container whole."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    ((key, text),), tensors = metadata.items(), load_file(path)

    def in_metadata(_, draw):
        return save(tensors, {key: in_json(text, draw).decode()})

    def in_tensors(_, draw):
        name = draw.choice(sorted(tensors))
        others = {other: values for other, values in tensors.items() if other != name}
        return save(others if draw.random() < 0.1 else others | {name: in_array(tensors[name], draw)}, metadata)

    return in_metadata, in_tensors


def in_message(message, draw):
    """Changes one field of a Protocol Buffers message, at any depth."""

    def places(parent):
        for field, value in parent.ListFields():
            yield parent, field, value
            for part in () if not field.message_type else [value] if isinstance(value, Message) else value:
                yield from places(part)

    def odd(old):
        if isinstance(old, bytes) and old and not len(old) % 4:
            return in_bytes(old, draw)
        numbers = (*_SIZES, old + 1) if isinstance(old, int) else ()
        return draw.choice(numbers or {float: _FLOATS, str: names, bytes: (b"", b"\xff", b"SAME_UPPER")}[type(old)])

    found = [*places(message)]
    names = ["", *(value for _, _, value in found if isinstance(value, str))]
    parent, field, value = draw.choice(found)
    try:
        if isinstance(value, int | float | str | bytes):
            setattr(parent, field.name, odd(value))
        elif isinstance(value, Message):
            parent.ClearField(field.name)
        elif (chance := draw.random()) < 0.15:
            value.append(draw.choice(value))
        elif chance < 0.3 or field.message_type:
            del value[draw.randrange(len(value))]
        else:
            value[draw.randrange(len(value))] = odd(value[0])
    except ValueError:  # the field cannot hold that number
        parent.ClearField(field.name)
    return message


def assert_survives(path, mutations, use, count=10, named=None):
    """`use` must take the file. Each mutant it must take too, or refuse by an `Error` that names the file.

    `named` is a pattern for what else the error may name, such as the data set.
    """
    content, faults = Path(path).read_bytes(), {}
    use()
    for seed in range(FIRST_SEED, FIRST_SEED + (ASKED or count)):
        draw = random.Random(f"{Path(path).name} {seed}")
        Path(path).write_bytes(draw.choice(mutations)(content, draw))
        try:
            use()
        except Error as error:
            if Path(path).name not in str(error) and not (named and re.search(named, str(error))):
                faults.setdefault(re.sub(r"\d+", "", str(error))[:25], f"mutant {seed} is not named: {error!s:.300}")
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            *_, frame = *frames, *(each for each in frames if Path(each.filename).is_relative_to(_SOURCE))
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            faults.setdefault(place, f"mutant {seed} raises {error!r:.200} at {place}")
    Path(path).write_bytes(content)
    assert not faults, "\n".join(faults.values())
