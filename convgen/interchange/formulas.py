"""Recognises activations and normalisations that an exporter has taken apart.

Arithmetic makes no layer at first, but a `Term`. When its result is needed, the largest formula of one tensor that
ends there is run on probes in float64 and compared with each layer's. So it does not matter how it was written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from convgen.graph.network import Array
from convgen.interchange import computing
from convgen.interchange.moves import BILINEAR, upsampled, upsampling
from convgen.interchange.steps import Refusal, Shape, tidy
from convgen.interchange.views import View, carried_out

_HUGE = 2.0**100
_SIZES = np.concatenate([np.geomspace(1e-12, 1e28, 21), np.arange(0.05, 8, 0.2), [9, 12, 20, 50, 300]])
_PROBES = np.concatenate([[0, -1, _HUGE, -_HUGE], _SIZES, -_SIZES])
_ROUNDING = 1e-6  # of a formula's constants to float32; GELU's two forms are a thousand times further apart

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def hardsigmoid(x: Array) -> Array:
    return np.asarray((x / 6 + 0.5).clip(0, 1))


def gelu(x: Array, approximate: str = "none") -> Array:
    curve = np.tanh((x + 0.044715 * x**3) * math.sqrt(2 / math.pi)) if approximate == "tanh" else erf(x / math.sqrt(2))
    return np.asarray(x * (1 + curve) / 2)


def leaky_relu(x: Array, slope: Array | float) -> Array:
    return np.where(x > 0, x, x * slope)


def elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, np.expm1(x) * alpha)


ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "gelu": gelu,
    "silu": lambda x: x * sigmoid(x),
    "hardswish": lambda x: x * hardsigmoid(x),
    "hardsigmoid": hardsigmoid,
    "leaky_relu": leaky_relu,
    "elu": elu,
    "clamp": lambda x, low, high: x.clip(low, high),
}


def _candidates(results: Array) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each activation, with the only arguments that could give these results at the probes."""
    at_minus_one, highest, lowest = map(tidy, results[1:4])
    with_arguments = {
        "leaky_relu": {"slope": -at_minus_one},
        "elu": {"alpha": -lowest},
        "clamp": {"low": None if lowest == -_HUGE else lowest, "high": None if highest == _HUGE else highest},
    }
    yield from ((kind, with_arguments.get(kind, {})) for kind in ACTIVATIONS)  # type: ignore[misc]
    yield "gelu", {"approximate": "tanh"}


@dataclass(eq=False)
class Term:
    """`function` of the operands: element by element, a reduction over `axes` that keeps them, or a transposition."""

    node: str
    function: Callable[..., Any]
    operands: tuple[Operand, ...]
    axes: Shape = ()
    order: Shape = ()  # tf2onnx leaves Transposes in the middle of formulas
    is_shared: bool = field(default=False, init=False)  # by several readers
    view: View | None = field(default=None, init=False)  # once it has layers

    @cached_property
    def shape(self) -> Shape:
        shape = np.broadcast_shapes(*(operand.shape for operand in self.operands))
        return tuple(1 if axis in self.axes else shape[axis] for axis in self.order or range(len(shape)))

    @cached_property
    def depth(self) -> int:
        return 1 + max((each.depth for each in self.operands if isinstance(each, Term) and not each.view), default=0)


def _transposed(x: Array, order: Shape) -> Array:
    """Probes may add an axis in front."""
    return np.moveaxis(x, np.subtract(order, len(order)).tolist(), range(-len(order), 0))


def transposition(node: str, x: Data, order: Shape) -> Term:
    if sorted(order) != list(range(len(x.shape))):
        raise Refusal("its `perm` does not fit its input")
    return Term(node, partial(_transposed, order=order), (x,), order=order)


Data: TypeAlias = View | Term
Operand: TypeAlias = Data | Array


def _below(term: Term, stop: Data | None = None) -> list[Data]:
    """`term` and what it is made of, each after its own operands."""
    found: dict[Data, None] = {}

    def visit(data: Data) -> None:
        if isinstance(data, Term) and data is not stop and not data.view:
            for operand in data.operands:
                if not isinstance(operand, np.ndarray) and operand not in found:
                    visit(operand)
        found[data] = None

    visit(term)
    return list(found)


@dataclass(frozen=True)
class _Formula:
    """Terms that depend on one tensor alone."""

    source: Data
    terms: list[Term]
    orders: dict[Data, Shape]  # for each term, the source's axes as it has them

    @property
    def order(self) -> Shape:
        return self.orders[self.terms[-1]]

    @property
    def shape(self) -> Shape:
        return self.terms[-1].shape

    @property
    def reduced(self) -> set[Shape]:
        """The axes of each reduction, as the result has them."""
        sources = ([self.orders[term][axis] for axis in term.axes] for term in self.terms if term.axes)
        return {tuple(sorted(map(self.order.index, axes))) for axes in sources}

    def input(self, view_of: Callable[[Data], View]) -> View:
        """With its axes in the result's order, as probes have them."""
        movers = [term.node for term in self.terms if term.order]
        view = view_of(self.source)
        return view.moved(partial(_transposed, order=self.order), movers[-1]) if movers else view

    @property
    def constants(self) -> list[Array]:
        return [operand for term in self.terms for operand in term.operands if isinstance(operand, np.ndarray)]

    def __call__(self, x: Array) -> Array:
        return _result(self.terms, {self.source: _transposed(x, tuple(np.argsort(self.order)))})


def _result(terms: list[Term], values: dict[Data, Array]) -> Array:
    for term in terms:
        operands = (each if isinstance(each, np.ndarray) else values[each] for each in term.operands)
        values[term] = term.function(*operands, **{"axis": term.axes, "keepdims": True} if term.axes else {})
    return np.asarray(values[terms[-1]], float)


def _formulas(term: Term) -> Iterator[_Formula]:
    """Those that end in `term`, the largest first."""
    for source in _below(term)[:-1]:
        parts = [part for part in _below(term, source) if part is not source]
        terms = [part for part in parts if isinstance(part, Term) and not part.view]
        orders = _orders(source, terms) if len(terms) == len(parts) else None
        if orders and term.shape == tuple(source.shape[axis] for axis in orders[term]):
            yield _Formula(source, terms, orders)


def _orders(source: Data, terms: list[Term]) -> dict[Data, Shape] | None:
    """Nothing if a term joins two different arrangements."""
    orders = {source: tuple(range(len(source.shape)))}
    for term in terms:
        order, *others = {orders[operand] for operand in term.operands if not isinstance(operand, np.ndarray)}
        if others or len(order) != len(term.shape):
            return None
        orders[term] = tuple(order[axis] for axis in term.order) or order
    return orders


Recognised: TypeAlias = Callable[[View], View]


def _as_activation(formula: _Formula) -> Recognised | None:
    x = _PROBES.reshape(-1, *[1] * len(formula.shape))
    results = formula(x)
    if not np.isfinite(results).all():
        return None

    def matches(expected: Array, scale: float = 1) -> bool:
        return bool((abs(results - expected) <= _ROUNDING * (abs(expected) + abs(scale * x.clip(-1, 1)))).all())

    gain, offset = (results[2] - results[3]) / (2 * _HUGE), results[0]
    if (abs(results - (gain * x + offset)) <= 1e-9 * (abs(gain * x) + abs(offset))).all():
        is_partly_shared = any(term.is_shared and not term.order for term in formula.terms[:-1])
        return None if is_partly_shared else partial(computing.affine, gain=gain, offset=offset)
    if (results == results.reshape(len(x), -1)[:, :1].reshape(x.shape)).all():
        for kind, arguments in _candidates(results.reshape(len(x), -1)[:, 0]):
            if matches(ACTIVATIONS[kind](x, **arguments)):
                return partial(computing.each_element, kind=kind, **arguments)
            # Its last factor may have joined a scale behind it.
            factor = results[2].flat[0] / _HUGE
            if kind in ("gelu", "hardswish") and factor and matches(factor * ACTIVATIONS[kind](x, **arguments), factor):
                return partial(_scaled_activation, kind=kind, factor=factor, **arguments)
    return partial(computing.prelu, slope=-results[1]) if matches(leaky_relu(x, -results[1])) else None


def _as_normalisation(formula: _Formula, axes: Shape) -> Recognised | None:
    """A softmax, or a layer or group norm. The probe's groups differ widely in spread, so that `eps` shows."""
    shape, constants = formula.shape, formula.constants
    varying = formula(np.ones([1] * len(shape))).shape  # the axes along which its constants differ
    if not any(term.function is np.sum for term in formula.terms):  # only a sum depends on the number of cells
        shape = tuple(max(needed, min(size, 5)) for size, needed in zip(shape, varying, strict=True))
    generator = np.random.default_rng(0)
    noise = generator.normal(0.5, 1, shape)
    powers = np.exp(noise)
    if np.allclose(formula(noise), powers / powers.sum(axes, keepdims=True), rtol=_ROUNDING, atol=0):
        return partial(computing.softmax, axes=axes)
    probes = [noise * spread for spread in (1e-6, 1e-3, 1, 1e3)]
    results = [formula(x) for x in probes]
    corner = tuple(slice(size) for size in varying)
    offset = ((results[2] + formula(-noise)) / 2)[corner]
    for eps in sorted({0.0, *(abs(constant.item()) for constant in constants if constant.size == 1)}):
        standard = [(x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) for x in probes]
        gain = ((results[2] - offset) / standard[2])[corner]
        if all(np.allclose(y, z * gain + offset, _ROUNDING, 1e-9) for y, z in zip(results, standard, strict=True)):
            return partial(computing.standardised, axes=axes, eps=tidy(eps), gain=gain, offset=offset)
    return None


def _as_upsampling(term: Term) -> View | None:
    """PyTorch's dynamo exporter writes linear upsampling in 1-D as a blend of gathered cells."""
    parts = _below(term)
    leaves = {part: view for part in parts if (view := part if isinstance(part, View) else part.view)}
    first, *others = leaves.values()
    step, sizes = first.step, term.shape[2:]
    if not others or any(view.step is not step for view in others) or all(view.is_whole for view in leaves.values()):
        return None
    if term.shape[:2] != (first.batch, step.channels) or len(sizes) != len(step.shape) - 1:
        return None
    probe = np.random.default_rng(0).normal(0, 100, (first.batch, *step.shape))
    cells = np.append(probe, [np.nan, np.nan])  # which padding reads
    terms = [part for part in parts if isinstance(part, Term) and part not in leaves]
    results = _result(terms, {part: cells[view.index] for part, view in leaves.items()})
    for options in BILINEAR if sizes else ():
        # The graph works out its shares in float32, from positions that grow with the size.
        if np.allclose(results, upsampled(probe, sizes, **options), rtol=0, atol=100 * _ROUNDING * max(sizes)):
            return View.of(carried_out(step, [upsampling(step.shape[1:], sizes, **options)]), first.batch)
    return None


def layers_for(term: Term, view_of: Callable[[Data], View]) -> View:
    """`view_of` gives the layers for what it is made of."""
    with np.errstate(all="ignore"):
        for formula in _formulas(term):
            reduced = formula.reduced
            if len(reduced) <= 1 and (
                recognised := _as_normalisation(formula, *reduced) if reduced else _as_activation(formula)
            ):
                return recognised(formula.input(view_of))
        if view := _as_upsampling(term):
            return view
    views = [view_of(operand) for operand in term.operands if not isinstance(operand, np.ndarray)]
    if term.axes:
        result = computing.pooled(views[0], term.axes, "maxpool" if term.function is np.max else "avgpool")
        members = math.prod(views[0].shape) // math.prod(term.shape)
        return _scaled(result, members) if term.function is np.sum else result
    if len(views) == 2 and term.function in (np.add, np.subtract, np.multiply):
        first, second = views
        kind = "mul" if term.function is np.multiply else "add"
        return computing.merged(kind, first, _scaled(second, -1) if term.function is np.subtract else second)
    if term.function is np.power and isinstance(power := term.operands[1], np.ndarray) and power.tolist() in (2, [2]):
        return computing.merged("mul", views[0], views[0])
    if len(views) == 1 and views[0].shape != term.shape:
        raise Refusal("its constant is larger than its input")
    raise Refusal("no layer computes this, by itself or together with the nodes around it")


def _scaled_activation(x: View, kind: str, factor: float, **arguments: Any) -> View:
    return _scaled(computing.each_element(x, kind, **arguments), factor)


def _scaled(x: View, factor: float) -> View:
    return computing.affine(x, np.array(factor), np.array(0))
