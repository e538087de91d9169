"""Mixed precision: casts the factors of chosen convolutions, whose sums and results keep their type."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from convgen.graph.builder import Builder
from convgen.graph.primitives import Cast, storage
from convgen.graph.tensor import DType, Tensor, rewrite


def cast_factors(outputs: Sequence[Tensor], products: Collection[Tensor], dtype: DType) -> dict[Tensor, Tensor]:
    """Copies a graph, and maps old tensors to new ones. Each of `products` then reads its operands in `dtype`.

    A tensor has one cast, however many products read it. That comes right after the tensor and before any reshape,
    so fusion puts it into the kernel that makes the tensor. Weights are cast in the order of their first use.
    """
    factors = {storage(source) for product in products for source in product.sources}

    @cache
    def cast(tensor: Tensor) -> Tensor:
        return Builder(tensor.origin).cast(tensor, dtype)

    def factor(source: Tensor) -> Tensor:
        return Builder(source.origin).reshape(cast(storage(source)), source.shape)

    def rule(old: Tensor, tensor: Tensor) -> Tensor:
        if old in products:
            tensor = replace(tensor, op=tensor.op.reading(factor))
        if old in factors and tensor.sources:
            cast(tensor)
        return tensor

    return rewrite(outputs, rule)


def uncast(tensor: Tensor) -> Tensor:
    """The tensor that this one is a plain cast of, or else itself."""
    return tensor.op.expr if isinstance(tensor.op, Cast) and isinstance(tensor.op.expr, Tensor) else tensor
