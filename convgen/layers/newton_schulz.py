"""Muon's orthogonalisation of a matrix X, by the Newton-Schulz iteration X <- X (a + b A + c A A), where A = X'X.

A is taken along the shorter side. Where that is far the shorter, several steps work on A alone, and only the product
of their polynomials meets X.
"""

from convgen.graph.builder import Builder
from convgen.graph.expr import Expr, clamp_min, sqrt
from convgen.graph.tensor import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, as in PyTorch
_MOST_STEPS_ON_GRAM = 3  # each multiplies the Gram matrix's rounding errors by a * a
_LEAST_ASPECT = 1.5  # a step on the Gram matrix takes three small products in place of two large ones


def inverse_norm(build: Builder, matrix: Tensor, eps: float) -> Tensor:
    return build.map(1 / clamp_min(sqrt(build.total(matrix * matrix, "squares")), eps), "inverse_norm")


def orthogonalized(build: Builder, matrix: Tensor, steps: int, eps: float) -> Expr:
    """The matrix has a row for each pixel. Its singular values move towards 1."""
    short, long = sorted((matrix.shape.pixels, matrix.shape.channels))
    at_once = _MOST_STEPS_ON_GRAM if long > _LEAST_ASPECT * short else 1
    result = _iterate(build, matrix, inverse_norm(build, matrix, eps), min(steps, at_once))
    for done in range(at_once, steps, at_once):
        result = _iterate(build, build.map(result, "iterate"), 1, min(steps - done, at_once))
    return result


def _iterate(build: Builder, matrix: Tensor, scale: Expr | float, steps: int) -> Expr:
    """From `matrix * scale`. A polynomial is kept without its constant term, so no identity matrix is needed."""
    is_tall = matrix.shape.pixels >= matrix.shape.channels
    products = build.column_products(matrix) if is_tall else build.matmul(matrix, matrix, transposed=True)
    gram, whole = build.map(products * scale * scale, "gram"), None
    for step in range(steps):
        own = build.map(gram * _B + build.matmul(gram, gram) * _C, "polynomial")
        whole = build.map(own * _A**step + whole * _A + build.matmul(whole, own), "polynomials") if whole else own
        for _ in range(2) if step < steps - 1 else ():
            gram = build.map(gram * _A + build.matmul(gram, own), "gram")
    assert whole
    return (matrix * _A**steps + (build.matmul(matrix, whole) if is_tall else build.matmul(whole, matrix))) * scale
