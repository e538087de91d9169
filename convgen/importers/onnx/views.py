"""ONNX tensors as views of the layers' outputs.

Operators that only move data make no layer: they are run on a tensor of positions. The next operator that computes
says which arrangement it needs. So a Transpose that a later one undoes leaves nothing behind, a channels-last flatten
ends up in the dense layer's weights, and a Pad in the convolution.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from convgen.graph.network import Array
from convgen.importers.onnx.layer_nodes import Shape, Step, Unsupported, check_size, layer
from convgen.importers.onnx.layout_ops import ZERO, Move, moves_for, reshaping

CHANNELS_FIRST, CHANNELS_LAST = 1, -1


@lru_cache(maxsize=8)
def _counted(size: int) -> Array:
    numbers = np.arange(size, dtype=np.int32)
    numbers.flags.writeable = False
    return numbers


@dataclass(frozen=True, eq=False)
class View:
    """`index` has the tensor's shape. It says where each element lies in a batch of the step's outputs."""

    step: Step
    batch: int
    index: Array
    mover: str = ""  # the node that last moved it...
    source: View | None = None  # ...from this view...
    move: Callable[[Array], Array] = np.asarray  # ...in this way

    @staticmethod
    def of(step: Step, batch: int) -> View:
        check_size((batch, *step.shape))
        return View(step, batch, _counted(batch * step.size).reshape(batch, *step.shape))

    @property
    def shape(self) -> Shape:
        return self.index.shape

    def moved(self, move: Callable[[Array], Array], mover: str = "") -> View:
        return View(self.step, self.batch, move(self.index), mover or self.mover, self, move)

    def reshaped(self, shape: Shape) -> View:
        return self.moved(lambda index: index.reshape(shape))

    def with_axis(self, old: int, new: int) -> View:
        return self.moved(lambda index: np.moveaxis(index, old, new)) if self.index.ndim > 2 else self

    def on(self, step: Step) -> View:
        """The same arrangement of a step whose elements are counted alike."""
        return View(step, self.batch, self.index, self.mover)

    @cached_property
    def _is_uncopied(self) -> bool:
        counted = _counted(self.batch * self.step.size)
        repeats = any(size > 1 and not stride for size, stride in zip(self.shape, self.index.strides, strict=True))
        return self.index.base is counted and self.index.size == counted.size and not repeats

    @property
    def is_in_order(self) -> bool:
        """It is known, with no look at its elements, to be the step's output in some shape."""
        return self._is_uncopied and self.index.flags.c_contiguous

    @cached_property
    def is_whole(self) -> bool:
        """It has each of the step's elements once."""
        if self.index.size != self.batch * self.step.size:
            return False
        return self._is_uncopied or bool(self.index.min() >= 0 and np.bincount(self.index.ravel()).max() == 1)

    def _moves(self) -> list[Move] | None:
        if self.shape[:1] != (self.batch,) or self.index.ndim > 4:
            return None
        if self.is_in_order:
            return reshaping(self.step.shape, self.shape[1:] or (1,))
        first = np.atleast_1d(self.index[0])
        if first.max() >= self.step.size:
            return None
        for number in range(1, self.batch):
            if (self.index[number] != np.where(first < 0, first, first + number * self.step.size)).any():
                return None
        return moves_for(self.step.shape, first)

    def _from_nearer(self) -> View | None:
        """The same tensor, once layers have made an earlier stage of it."""
        if self.source is None:
            return None
        nearer = _laid_out(self.source)
        if nearer is None or nearer.step is self.step:
            nearer = self.source._from_nearer()
        return nearer and nearer.moved(self.move, self.mover)

    def route(self) -> tuple[Step, list[Move]]:
        """A step, and the moves that take it to this tensor, read as a batch with its channels first."""
        view: View | None = self
        while view:
            if (moves := view._moves()) is not None:
                return view.step, moves
            view = view._from_nearer()
        if self.index.ndim > 4:
            raise Unsupported(f"its data has {self.index.ndim - 2} spatial axes, and convgen's layers have one or two")
        if self.shape[:1] != (self.batch,):
            raise Unsupported("it does not keep the batch as the first axis", self.mover)
        raise Unsupported("no layer rearranges data in this way", self.mover)

    def arranged(self) -> Step:
        """A step whose output is this tensor."""
        return carried_out(*self.route())

    def placed(self, channel_axis: int) -> View:
        """This tensor, as the whole of a step that has that axis for its channels."""
        step = self.with_axis(channel_axis, 1).arranged()
        return replace(View.of(step, self.batch).with_axis(1, channel_axis).reshaped(self.shape), source=None)

    def channel_axis(self, preferred: int = CHANNELS_FIRST) -> int:
        """The one that takes fewer layers."""
        costs, refusals = {}, []
        for axis in (preferred, -preferred) if self.index.ndim > 2 else (CHANNELS_FIRST,):
            try:
                step, moves = self.with_axis(axis, 1).route()
                costs[axis] = (step is not self.step) + sum(1 + (move.kind == "pick") for move in moves)
            except Unsupported as refusal:
                refusals.append(refusal)
            if costs.get(axis) == 0:
                break
        if not costs:
            raise refusals[0]
        return min(costs, key=costs.__getitem__)

    def whole(self) -> View:
        return self if self.is_whole else self.placed(self.channel_axis())

    def flat(self) -> View:
        whole = self.whole()
        return whole.on(carried_out(whole.step, reshaping(whole.step.shape, (whole.step.size,))))

    def readings(self) -> Iterator[View]:
        """This tensor as the whole of one step after another, for an operator that needs certain channels."""
        yield self.whole()
        for axis in (CHANNELS_FIRST, CHANNELS_LAST):
            with suppress(Unsupported):
                yield self.placed(axis)
        yield self.flat()


def _laid_out(view: View) -> View | None:
    """Like `View.placed`, but straight from its own step."""
    for axis in (CHANNELS_FIRST, CHANNELS_LAST):
        if view.with_axis(axis, 1)._moves() is not None:
            with suppress(Unsupported):
                return view.placed(axis)
    return None


def carried_out(step: Step, moves: list[Move]) -> Step:
    for move in moves:
        key = repr((move.kind, [np.asarray(value).tolist() for value in move.arguments.values()]))
        if key not in step.rearranged:
            step.rearranged[key] = _layer_for(step, move)
        step = step.rearranged[key]
    return step


def _layer_for(step: Step, move: Move) -> Step:
    if move.kind == "pick":
        return Step("pick", (step,), (prod(move.arguments["channels"].shape), *step.shape[1:]), weights=move.arguments)
    if move.kind != "pad":
        return layer(move.kind, step, **move.arguments)
    if move.arguments["fill"] != ZERO:
        raise Unsupported("its input is padded with minus infinity, which only `maxpool` can take")
    pad = tuple(before if before == after else (before, after) for before, after in move.arguments["margins"])
    return layer("filter", step, kernel=((1,),), pad=pad)
