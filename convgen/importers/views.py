"""Tensors as views of the layers' outputs.

A layout operator makes no layer: it runs on a tensor of indices. The next operator that computes asks for the layout
that it needs. So a Transpose that a later one undoes disappears, a channels-last flatten folds into the dense layer's
weights, and a Pad into the convolution.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, Shape, Unsupported, check_size, check_spatial_axes, make_layer
from convgen.importers.layout_ops import LOWEST, LayoutOp, layout_ops_for, permutation_ops, reshaping
from convgen.layers.arguments import MAX_SPATIAL_AXES

CHANNELS_FIRST, CHANNELS_LAST = 1, -1
_Search: TypeAlias = Callable[[Shape, Array], list[LayoutOp] | None]
_EXTRA_COSTS = {"gather": 1, "permute": 9}
_MAX_MATRIX = 2**18  # weights of a frozen layer that only picks channels, where there is another way


@lru_cache(maxsize=8)
def _arange(size: int) -> Array:
    numbers = np.arange(size, dtype=np.int32)
    numbers.flags.writeable = False
    return numbers


@dataclass(frozen=True, eq=False)
class View:
    """`index` has the tensor's shape, and holds each element's flat index in a batch of `layer`'s output."""

    layer: LayerSpec
    batch: int
    index: Array
    moved_by: str = ""  # the last layout operator's node
    source: View | None = None  # that operator's input
    move: Callable[[Array], Array] = np.asarray  # that operator, as a function of the index

    @staticmethod
    def of(layer: LayerSpec, batch: int) -> View:
        check_size((batch, *layer.shape))
        return View(layer, batch, _arange(batch * layer.size).reshape(batch, *layer.shape))

    @property
    def shape(self) -> Shape:
        return self.index.shape

    def moved(self, move: Callable[[Array], Array], moved_by: str = "") -> View:
        return View(self.layer, self.batch, move(self.index), moved_by or self.moved_by, self, move)

    def reshaped(self, shape: Shape) -> View:
        return self.moved(lambda index: index.reshape(shape))

    def with_axis(self, old: int, new: int) -> View:
        return self.moved(lambda index: np.moveaxis(index, old, new)) if self.index.ndim > 2 else self

    def on(self, layer: LayerSpec) -> View:
        """The same view of another layer, which has the same number of elements in the same order."""
        return View(layer, self.batch, self.index, self.moved_by)

    @cached_property
    def _is_strided_view(self) -> bool:
        arange = _arange(self.batch * self.layer.size)
        repeats = any(size > 1 and not stride for size, stride in zip(self.shape, self.index.strides, strict=True))
        return self.index.base is arange and self.index.size == arange.size and not repeats

    @property
    def is_contiguous(self) -> bool:
        """Whether this is just a reshape of the layer's output. It looks at strides only, not at elements."""
        return self._is_strided_view and self.index.flags.c_contiguous

    @cached_property
    def is_permutation(self) -> bool:
        """Whether it has each of the layer's elements exactly once."""
        if self.index.size != self.batch * self.layer.size:
            return False
        return self._is_strided_view or bool(self.index.min() >= 0 and np.bincount(self.index.ravel()).max() == 1)

    def _layout_ops(self, search: _Search = layout_ops_for) -> list[LayoutOp] | None:
        if self.shape[:1] != (self.batch,) or self.index.ndim > 2 + MAX_SPATIAL_AXES:
            return None
        if self.is_contiguous:
            return reshaping(self.layer.shape, self.shape[1:] or (1,))
        first = np.atleast_1d(self.index[0])
        if first.max() >= self.layer.size:
            return None
        for number in range(1, self.batch):
            if (self.index[number] != np.where(first < 0, first, first + number * self.layer.size)).any():
                return None
        return search(self.layer.shape, first)

    def _rebased(self) -> View | None:
        """The same tensor, as a view of layers that materialise an earlier view in its chain."""
        if self.source is None:
            return None
        base = _materialized_directly(self.source)
        if base is None or base.layer is self.layer:
            base = self.source._rebased()
        return base and base.moved(self.move, self.moved_by)

    def layout_ops(self) -> tuple[LayerSpec, list[LayoutOp]]:
        """A layer, and the operations that turn its output into this tensor, taken as a channels-first batch."""
        costly = None
        for search in (layout_ops_for, permutation_ops):
            view: View | None = self
            while view:
                if (ops := view._layout_ops(search)) is not None:
                    if not _needs_a_large_matrix(view.layer, ops):
                        return view.layer, ops
                    costly = costly or (view.layer, ops)
                view = view._rebased()
        if costly:
            return costly
        check_spatial_axes(max(self.index.ndim - 2, 0))
        if self.shape[:1] != (self.batch,):
            raise Unsupported("it does not keep the batch as the first axis", self.moved_by)
        raise Unsupported("no layer rearranges data in this way", self.moved_by)

    def to_layer(self) -> LayerSpec:
        """A layer whose output is this tensor."""
        return apply_ops(*self.layout_ops())

    def materialized(self, channel_axis: int) -> View:
        """This tensor, as a view of all of a layer that has its channels along `channel_axis`."""
        layer = self.with_axis(channel_axis, 1).to_layer()
        return replace(View.of(layer, self.batch).with_axis(1, channel_axis).reshaped(self.shape), source=None)

    def channel_axis(self, preferred: int = CHANNELS_FIRST) -> int:
        """First or last, whichever needs fewer layers."""
        costs, errors = {}, []
        for axis in (preferred, -preferred) if self.index.ndim > 2 else (CHANNELS_FIRST,):
            try:
                layer, ops = self.with_axis(axis, 1).layout_ops()
                costs[axis] = (layer is not self.layer) + sum(1 + _EXTRA_COSTS.get(op.kind, 0) for op in ops)
            except Unsupported as error:
                errors.append(error)
            if costs.get(axis) == 0:
                break
        if not costs:
            raise errors[0]
        return min(costs, key=costs.__getitem__)

    def _with_batch_axis(self) -> View:
        """A graph for a single sample may have dropped it."""
        return self.reshaped((1, *self.shape)) if self.batch == 1 and self.shape[:1] != (1,) else self

    def as_permutation(self) -> View:
        if self.is_permutation:
            return self
        whole = self._with_batch_axis()
        return self._like(whole.materialized(whole.channel_axis()))

    def _like(self, other: View) -> View:
        return replace(other, index=other.index.reshape(self.shape))

    def flat(self) -> View:
        whole = self.as_permutation()
        return whole.on(apply_ops(whole.layer, reshaping(whole.layer.shape, (whole.layer.size,))))

    def layouts(self) -> Iterator[View]:
        """This tensor as a permutation of one layer after another, for an operator that needs certain channels."""
        yield self.as_permutation()
        for axis in (CHANNELS_FIRST, CHANNELS_LAST):
            with suppress(Unsupported):
                yield self._like(self._with_batch_axis().materialized(axis))
        yield self.flat()


def _needs_a_large_matrix(layer: LayerSpec, ops: list[LayoutOp]) -> bool:
    """Whether they pick some of very many channels with gaps between, as when a flat output is a table."""
    picks = (op.arguments["channels"] for op in ops if op.kind == "gather")
    return any(
        _MAX_MATRIX / layer.channels < each.size < layer.channels and np.ptp(each) >= each.size for each in picks
    )


def _materialized_directly(view: View) -> View | None:
    """Like `View.materialized`, but never rebased on an earlier view."""
    for axis in (CHANNELS_FIRST, CHANNELS_LAST):
        if (ops := view.with_axis(axis, 1)._layout_ops()) is not None and not _needs_a_large_matrix(view.layer, ops):
            with suppress(Unsupported):
                return view.materialized(axis)
    return None


def apply_ops(layer: LayerSpec, ops: list[LayoutOp]) -> LayerSpec:
    for kind, arguments in ops:
        key = repr((kind, [np.asarray(value).tolist() for value in arguments.values()]))
        if key not in layer.layout_cache:
            layer.layout_cache[key] = _layer_for(layer, kind, arguments)
        layer = layer.layout_cache[key]
    return layer


def _layer_for(source: LayerSpec, kind: str, arguments: dict[str, Any]) -> LayerSpec:
    if kind == "gather":
        return LayerSpec(kind, (source,), (arguments["channels"].size, *source.shape[1:]), weights=arguments)
    if kind != "pad":
        return make_layer(kind, source, **arguments)
    if arguments["fill"] == LOWEST:
        raise Unsupported("its input is padded with minus infinity, which only `maxpool` can take")
    margins = tuple(before if before == after else (before, after) for before, after in arguments["margins"])
    return make_layer("pad", source, margins=margins, mode=arguments.get("mode", "zeros"))
