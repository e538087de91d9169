"""Reads the tables of docs/combinations.md, and finds the project that tries each cell.

A project has as many features as go together, so that a few projects cover all pairs.
"""

import re
from itertools import combinations, product
from pathlib import Path

from tests.combinations.projects import TRAITS

WORKS = "✓"
_MODELS = [
    {"map", "inputs", "outputs", "shared", "formulas", "3-D", "pretrained"},
    {"classifier", "sound", "causal", "ONNX"},
    {"map", "log", "causal", "from_torch"},
    {"detector", "pretrained", "shared", "formulas"},
    {"map", "inputs", "outputs", "shared", "formulas", "3-D", "ONNX"},
    {"classifier", "inputs", "outputs", "shared", "formulas", "3-D", "from_torch"},
    {"classifier", "log", "causal", "3-D", "shared", "formulas", "pretrained"},
    {"classifier", "sound", "log", "shared", "formulas", "ONNX"},
    {"map", "sound", "inputs", "outputs", "pretrained"},
    {"detector", "ONNX"},
]
_SETTINGS = [{"MPI", "ema", "accumulate"}, {"bfloat16", "mixup", "tta"}, {"CUDA"}]
_SETTINGS_TOGETHER = [
    {"MPI", "CUDA", "bfloat16", "ema", "accumulate", "tta"},
    {"mixup"},
    {"mixup", "MPI"},
    {"mixup", "CUDA", "bfloat16", "ema", "accumulate", "tta"},
]
_CANDIDATES = [*product([set()], _MODELS), *product(_SETTINGS_TOGETHER, [set()]), *product(_SETTINGS, _MODELS)]


def _tables():
    """Each is a list of rows of cells, with links and code as plain words."""
    page = (Path(__file__).parents[2] / "docs/combinations.md").read_text(encoding="utf-8")
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", table).replace("`", "").splitlines()
        yield [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows)]


_, *_GRIDS, (_, *_REASONS) = _tables()
MESSAGES = {number: words for number, _, words in _REASONS}
CELLS = {
    (column, row): mark
    for (_, *columns), *rows in _GRIDS
    for row, *marks in rows
    for column, mark in zip(columns, marks, strict=True)
    if mark
}
REFUSED = {pair: MESSAGES[mark] for pair, mark in CELLS.items() if mark != WORKS}


def _go_together(names):
    return not any(pair in REFUSED or pair[::-1] in REFUSED for pair in combinations(names, 2))


def _traits_for(pair):
    """The first project that has the pair, without the settings that would be refused there."""
    needed = TRAITS.intersection(pair)
    for settings, model in _CANDIDATES:
        kept = model | needed & {"int8"}
        if needed <= kept | settings and _go_together({*kept, *pair}):
            return frozenset(kept | {each for each in settings if _go_together({each, *kept, *pair})})
    raise LookupError(f"no project has {pair}")


def trials():
    """Each project's traits with a feature to check in it, in the order of the projects."""
    found = {(_traits_for(pair), name) for pair, mark in CELLS.items() if mark == WORKS for name in pair}
    return sorted(found, key=lambda each: (len(each[0]), sorted(each[0]), each[1]))
