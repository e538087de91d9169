"""Mixed precision: casts the factors of chosen convolutions, and the tensors between them. Sums keep their type."""

from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from functools import cache

from convgen.graph.builder import Builder
from convgen.graph.primitives import Cast, Conv, Reshape, SecondOutput, WeightGradient, storage
from convgen.graph.tensor import DType, Tensor, ancestry, rewrite


def hidden_feature_maps(outputs: Sequence[Tensor]) -> set[Tensor]:
    """The tensors with samples and pixels that lie between two products. Data, targets and results are not hidden."""
    tensors = ancestry(outputs)
    after: set[Tensor] = set()
    for tensor in tensors:
        if isinstance(tensor.op, Conv) or not after.isdisjoint(tensor.sources):
            after.add(tensor)
    before = ancestry(source for t in tensors if isinstance(t.op, Conv | WeightGradient) for source in t.sources)
    after.difference_update(ancestry(s for t in tensors if isinstance(t.op, Conv) and t.op.is_exact for s in t.sources))
    return {t for t in after.intersection(before) if t.shape.batched and t.shape.spatial and t.dtype is DType.REAL}


def cast_factors(
    outputs: Sequence[Tensor], products: Collection[Tensor], dtype: DType, narrowed: Container[Tensor] = ()
) -> dict[Tensor, Tensor]:
    """Copies a graph, and maps old tensors to new ones. Each of `products` then reads its operands in `dtype`.

    Every reader of a `narrowed` tensor reads its cast, so that only the cast is stored.
    A tensor has one cast, however many products read it. That comes right after the tensor and before any reshape,
    so fusion puts it into the kernel that makes the tensor. Weights are cast in the order of their first use.
    """
    factors = {storage(source) for product in products for source in product.sources}

    @cache
    def cast(tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype is dtype else Builder(tensor.origin).cast(tensor, dtype)

    def factor(source: Tensor) -> Tensor:
        return Builder(source.origin).reshape(cast(storage(source)), source.shape)

    def rule(old: Tensor, tensor: Tensor) -> Tensor:
        if old in products:
            tensor = replace(tensor, op=tensor.op.reading(factor))
        elif isinstance(op := tensor.op, Reshape):
            tensor = replace(tensor, dtype=op.source.dtype)
        elif isinstance(op, SecondOutput):
            tensor = replace(tensor, op=SecondOutput(uncast(op.first)))
        if old in factors and tensor.sources:
            cast(tensor)
        return cast(tensor) if old in narrowed else tensor

    return rewrite(outputs, rule)


def uncast(tensor: Tensor) -> Tensor:
    """The tensor that this one is a plain cast of, or else itself."""
    return tensor.op.expr if isinstance(tensor.op, Cast) and isinstance(tensor.op.expr, Tensor) else tensor
