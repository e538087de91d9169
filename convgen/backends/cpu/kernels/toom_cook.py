"""The transforms of Winograd's minimal filtering, along one axis, as matrices and as C.

With d the inputs and g the kernel, the outputs are A'((G g) * (B d)). The kernel's gradient follows by
transposing: G'((A dy) * (B d)).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import prod, sqrt
from typing import Literal, TypeAlias

from convgen.backends.common.formulas import literal
from convgen.runtime.engine import Precision

Matrix: TypeAlias = list[list[Fraction]]
Side: TypeAlias = Literal["inputs", "kernel", "outputs", "output_grads", "kernel_grad"]

# Points in pairs share half their arithmetic, and small ones keep rounding errors small.
_POINTS = [Fraction(text) for text in ("0", "1", "-1", "2", "-2", "1/2", "-1/2")]


@dataclass(frozen=True)
class Filtering:
    """`outputs` results of a kernel with `taps` cells, from `points` products."""

    outputs: int
    taps: int

    @cached_property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def matrix(self, side: Side) -> Matrix:
        finite = _POINTS[: self.points - 1]
        if side == "inputs":
            rows = [_with_roots([other for other in finite if other != point]) for point in finite]
            return [[*row, Fraction(0)] for row in rows] + [_with_roots(finite)]
        if side in ("kernel", "kernel_grad"):
            scales = [
                prod((point - other for other in finite if other != point), start=Fraction(1)) for point in finite
            ]
            rows = _evaluations(finite, self.taps)
            matrix = [[value / scale for value in row] for row, scale in zip(rows, [*scales, Fraction(1)], strict=True)]
        else:
            matrix = _evaluations(finite, self.outputs)
        return _transposed(matrix) if side in ("outputs", "kernel_grad") else matrix

    @cache  # noqa: B019
    def error_gain(self, side: Side) -> float:
        """How many times a direct sum's error the results of `side` have, where each point's factors are rounded."""
        other: Side = "kernel" if side == "outputs" else "output_grads"
        sizes = [
            sum(x * x for x in inputs) * sum(x * x for x in others)
            for inputs, others in zip(self.matrix("inputs"), self.matrix(other), strict=True)
        ]
        variance = sum(x * x * size for row in self.matrix(side) for x, size in zip(row, sizes, strict=True))
        return sqrt(variance / (self.outputs * self.taps))

    def function(self, side: Side) -> str:
        return f"winograd_{self.outputs}_{self.taps}_{side}"


def _with_roots(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients of the monic polynomial, lowest first."""
    coefficients = [Fraction(1)]
    for root in roots:
        shifted, kept = [Fraction(0), *coefficients], [*coefficients, Fraction(0)]
        coefficients = [a - root * b for a, b in zip(shifted, kept, strict=True)]
    return coefficients


def _evaluations(points: list[Fraction], terms: int) -> Matrix:
    """Evaluates a polynomial at each point, and at infinity."""
    at_infinity = [Fraction(power == terms - 1) for power in range(terms)]
    return [[point**power for power in range(terms)] for point in points] + [at_infinity]


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


@cache
def statements(filtering: Filtering, side: Side, precision: Precision) -> list[str]:
    """C that transforms the vectors `v[0]`, `v[step]`, ... in place."""
    return multiplying(filtering.matrix(side), side, "vec", lambda weight: literal(float(weight), precision))


def multiplying(matrix: Matrix, side: Side, vector: str, number: Callable[[Fraction], str]) -> list[str]:
    """The same for a side's matrix, which may be scaled point by point, and for any C type of `vector`."""

    def combination(weights: list[Fraction], names: list[str]) -> str:
        # A plain term first lets every other one be a single add or multiply-add.
        terms = sorted(((w, name) for w, name in zip(weights, names, strict=True) if w), key=lambda term: term[0] != 1)
        text = ""
        for weight, name in terms:
            product = name if abs(weight) == 1 else f"{number(abs(weight))} * {name}"
            text += (" - " if weight < 0 else " + ") + product
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}" if text else "splat(0)"

    columns = _transposed(matrix)
    names = [f"x{i}" for i in range(len(columns))]
    lines = [f"const {vector} " + ", ".join(f"{name} = v[{i} * step]" for i, name in enumerate(names)) + ";"]
    for i in _pairs(columns) if side in ("outputs", "kernel_grad") else ():
        lines.append(f"const {vector} sum{i} = x{i} + x{i + 1}, difference{i} = x{i} - x{i + 1};")
        names[i : i + 2] = f"sum{i}", f"difference{i}"
        columns[i : i + 2] = _halves(columns[i], columns[i + 1])
    rows = _transposed(columns)
    results = [combination(row, names) for row in rows]
    for i in () if side in ("outputs", "kernel_grad") else _pairs(rows):
        same, opposite = (combination(half, names) for half in _halves(rows[i], rows[i + 1]))
        lines.append(f"const {vector} same{i} = {same}, opposite{i} = {opposite};")
        results[i : i + 2] = f"same{i} + opposite{i}", f"same{i} - opposite{i}"
    return lines + [f"v[{i} * step] = {result};" for i, result in enumerate(results)]


def _pairs(lines: Matrix) -> range:
    """The index of the first row (or column) of each pair that belongs to the points p and -p."""
    return range(1, len(lines) - 2, 2)


def _halves(a: list[Fraction], b: list[Fraction]) -> Matrix:
    return [[(x + sign * y) / 2 for x, y in zip(a, b, strict=True)] for sign in (1, -1)]
