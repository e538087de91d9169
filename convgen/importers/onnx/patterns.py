"""Finds the layers for arithmetic, however an exporter has written it.

The largest formula that ends in a term is run on probes in float64, and compared with each layer's. Probes would miss
a bend that lies between or beyond them. So an activation is also probed around every bend of its terms, and the
formula of a norm may have none.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any, TypeAlias

import numpy as np

from convgen.exporters.onnx.activations import activated, activations
from convgen.graph.network import Array
from convgen.importers.onnx import view_layers
from convgen.importers.onnx.formulas import Data, Formula, Term, formulas_of, parts_of, values_of
from convgen.importers.onnx.layer_nodes import Shape, Unsupported, tidy
from convgen.importers.onnx.layout_ops import BILINEAR, upsampled, upsampling
from convgen.importers.onnx.views import View, carried_out
from convgen.layers import LAYERS
from convgen.layers.signature import REQUIRED

Recognised: TypeAlias = Callable[[View], View]  # adds the layers to the formula's input

_HUGE = 2.0**127  # near the end of float32
_SIZES = np.concatenate([np.geomspace(1e-12, 1e36, 25), np.arange(0.05, 8, 0.2), [9, 12, 20, 50, 300]])
_PROBES = np.concatenate([[0, -1, _HUGE, -_HUGE], _SIZES, -_SIZES])
_ROUNDING = 1e-6  # of a formula's constants to float32; GELU's two forms are a thousand times further apart
_HALF_AN_ULP = 2.0**-24
_ZOOMS, _CUTS = 6, 32  # a gap between probes with a bend in it is cut this often, into so many parts
_MOST_PROBE_VALUES = 1_000_000
_MOST_GUESSES = 100  # of one activation's arguments
_SMOOTH = (
    *(np.add, np.subtract, np.multiply, np.divide, np.negative, np.reciprocal, np.power, np.sqrt, np.exp),
    *(np.float64, np.mean, np.sum, np.max),  # a softmax takes away the maximum, which changes nothing
)


def _numbers(formula: Formula) -> list[float]:
    return [constant.item() for constant in formula.constants if constant.size == 1]


def _is_smooth(term: Term) -> bool:
    return bool(term.order) or term.function in _SMOOTH


def _chooses(term: Term) -> bool:
    return term.function in (np.maximum, np.minimum)


def _is_variance_floor(term: Term, formula: Formula) -> bool:
    """Keras keeps rounding from making a variance negative."""
    is_reduced = math.prod(term.shape) < math.prod(formula.shape)
    floor = term.operands[-1]
    return term.function is np.maximum and is_reduced and isinstance(floor, np.ndarray) and not floor.any()


def _probes_at_bends(formula: Formula) -> Array | None:
    """More probes wherever a term changes its sign or its choice. Nothing if there are too many such places."""
    probes = np.sort(_PROBES)
    for _ in range(_ZOOMS):
        values = formula.values(_spread(probes, formula))
        has_bend = np.zeros(len(probes) - 1, bool)
        for term in formula.terms:
            sides = np.greater(*term.operand_values(values)) if _chooses(term) else values[term] > 0
            has_bend |= (sides[1:] != sides[:-1]).reshape(len(has_bend), -1).any(1)
        more = np.linspace(probes[:-1][has_bend], probes[1:][has_bend], _CUTS + 1)
        if more.size * values[formula.terms[-1]][0].size > _MOST_PROBE_VALUES:
            return None
        probes = np.union1d(probes, more[abs(more) >= _SIZES[0]])
    return _spread(probes, formula)


def _spread(probes: Array, formula: Formula) -> Array:
    """Along an axis of their own, so that each meets all of the formula's constants."""
    return probes.reshape(-1, *[1] * len(formula.shape))


def _guesses(numbers: list[float]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each activation with the arguments that it might have: its defaults first, and then these numbers."""
    for kind in activations():
        choices = {
            each.name: [
                *([] if each.default is REQUIRED else [each.default]),
                *(word for word in each.arg_type.words if word != each.default),
                *(value for value in map(each.arg_type.check, numbers) if value is not None),
            ]
            for each in LAYERS[kind].parameters
        }
        for values in islice(product(*choices.values()), _MOST_GUESSES):
            yield kind, dict(zip(choices, values, strict=True))


def _activations_like(formula: Formula, results: Array) -> Iterator[tuple[Callable[..., Array], Recognised]]:
    """What the formula might be, from its results at `_PROBES`: a function to compare it with, and its layers."""
    _, at_minus_one, highest, lowest = results[:4]
    if (results == _spread(results.reshape(len(results), -1)[:, 0], formula)).all():  # all channels are alike
        slope, top, bottom = (tidy(each.flat[0]) for each in (-at_minus_one, highest, lowest))
        numbers = [each for each in (slope, top, bottom, -bottom, *map(tidy, _numbers(formula))) if abs(each) < _HUGE]
        for kind, arguments in _guesses(list(dict.fromkeys(numbers))):
            function = partial(activated, kind, **arguments)
            yield function, partial(view_layers.each_element, kind=kind, **arguments)
            # The last factor of these two may have joined a scale behind them.
            if kind in ("gelu", "hardswish") and (factor := top / _HUGE):
                layers = partial(_scaled_activation, kind=kind, factor=factor, **arguments)
                yield partial(_times, factor, function), layers
    yield partial(_sloped, -at_minus_one), partial(view_layers.prelu, slope=-at_minus_one)


def _times(factor: float, function: Callable[[Array], Array], x: Array) -> Array:
    return factor * function(x)


def _sloped(slopes: Array, x: Array) -> Array:
    return np.where(x > 0, x, x * slopes)


def _as_activation(formula: Formula) -> Recognised | None:
    """Or as a gain and an offset."""
    x = _spread(_PROBES, formula)
    results = formula(x)
    if not np.isfinite(results).all():
        return None

    tolerance = _HALF_AN_ULP if all(map(_chooses, formula.terms)) else _ROUNDING  # bounds alone round nothing

    def agrees(function: Callable[[Array], Array], x: Array, results: Array) -> bool:
        expected, unit = function(x), abs(function(np.array(1.0))).clip(max=1)
        return bool((abs(results - expected) <= tolerance * (abs(expected) + unit * abs(x).clip(max=1))).all())

    gain, offset = (results[2] - results[3]) / (2 * _HUGE), results[0]
    if (abs(results - (gain * x + offset)) <= 1e-9 * (abs(gain * x) + abs(offset))).all():
        is_partly_shared = any(term.is_shared and not term.order for term in formula.terms[:-1])
        is_straight = all(map(_is_smooth, formula.terms)) or len(formula.terms) == 1
        return partial(view_layers.affine, gain=gain, offset=offset) if is_straight and not is_partly_shared else None
    for function, layers in _activations_like(formula, results):
        if agrees(function, x, results):
            finer = _probes_at_bends(formula)
            if finer is not None and agrees(function, finer, formula(finer)):
                return layers
    return None


def _as_normalisation(formula: Formula, axes: Shape) -> Recognised | None:
    """A softmax, or a layer or group norm. The probe's groups differ widely in spread, so that `eps` shows."""
    if not all(_is_smooth(term) or _is_variance_floor(term, formula) for term in formula.terms):
        return None
    shape = formula.shape
    varying = formula(np.ones([1] * len(shape))).shape  # the axes along which its constants differ
    if not any(term.function is np.sum for term in formula.terms):  # only a sum depends on the number of cells
        shape = tuple(max(needed, min(size, 5)) for size, needed in zip(shape, varying, strict=True))
    noise = np.random.default_rng(0).normal(0.5, 1, shape)
    logits = (noise, 20 * noise, noise - 100)  # an `eps` in the sum shows only where all are low
    if all(np.allclose(formula(x), np.exp(x) / np.exp(x).sum(axes, keepdims=True), _ROUNDING, 0) for x in logits):
        return partial(view_layers.softmax, axes=axes)
    probes = [noise * spread for spread in (1e-6, 1e-3, 1, 1e3)]
    results = [formula(x) for x in probes]
    corner = tuple(slice(size) for size in varying)
    offset = ((results[2] + formula(-noise)) / 2)[corner]
    for eps in sorted({0.0, *map(abs, _numbers(formula))}):
        standard = [(x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) for x in probes]
        gain = ((results[2] - offset) / standard[2])[corner]
        if all(np.allclose(y, z * gain + offset, _ROUNDING, 1e-9) for y, z in zip(results, standard, strict=True)):
            return partial(view_layers.standardised, axes=axes, eps=tidy(eps), gain=gain, offset=offset)
    return None


def _as_upsampling(term: Term) -> View | None:
    """PyTorch's dynamo exporter writes linear upsampling in 1-D as a blend of gathered cells."""
    parts = parts_of(term)
    leaves = {part: view for part in parts if (view := part if isinstance(part, View) else part.view)}
    first, *others = leaves.values()
    step, sizes = first.step, term.shape[2:]
    if not others or any(view.step is not step for view in others) or all(view.is_whole for view in leaves.values()):
        return None
    if term.shape[:2] != (first.batch, step.channels) or len(sizes) != len(step.shape) - 1:
        return None
    terms = [part for part in parts if isinstance(part, Term) and part not in leaves]
    if not all(map(_is_smooth, terms)):
        return None
    probe = np.random.default_rng(0).normal(0, 100, (first.batch, *step.shape))
    cells = np.append(probe, [np.nan, np.nan])  # which padding reads
    results = values_of(terms, {part: cells[view.index] for part, view in leaves.items()})[term]
    for options in BILINEAR if sizes else ():
        # The graph works out its shares in float32, from positions that grow with the size.
        if np.allclose(results, upsampled(probe, sizes, **options), rtol=0, atol=100 * _ROUNDING * max(sizes)):
            return View.of(carried_out(step, [upsampling(step.shape[1:], sizes, **options)]), first.batch)
    return None


def layers_for(term: Term, view_of: Callable[[Data], View]) -> View:
    """`view_of` gives the layers for what it is made of."""
    with np.errstate(all="ignore"):
        for formula in formulas_of(term):
            reduced = formula.reduced
            if len(reduced) <= 1 and (
                recognised := _as_normalisation(formula, *reduced) if reduced else _as_activation(formula)
            ):
                return recognised(formula.input(view_of))
        if view := _as_upsampling(term):
            return view
    views = [view_of(operand) for operand in term.operands if not isinstance(operand, np.ndarray)]
    if term.axes:
        result = view_layers.pooled(views[0], term.axes, "maxpool" if term.function is np.max else "avgpool")
        members = math.prod(views[0].shape) // math.prod(term.shape)
        return _scaled(result, members) if term.function is np.sum else result
    if len(views) == 2 and term.function in (np.add, np.subtract, np.multiply):
        first, second = views
        kind = "mul" if term.function is np.multiply else "add"
        return view_layers.merged(kind, first, _scaled(second, -1) if term.function is np.subtract else second)
    if term.function is np.power and isinstance(power := term.operands[1], np.ndarray) and power.tolist() in (2, [2]):
        return view_layers.merged("mul", views[0], views[0])
    if len(views) == 1 and views[0].shape != term.shape:
        raise Unsupported("its constant is larger than its input")
    raise Unsupported("no layer computes this, by itself or together with the nodes around it")


def _scaled_activation(x: View, kind: str, factor: float, **arguments: Any) -> View:
    return _scaled(view_layers.each_element(x, kind, **arguments), factor)


def _scaled(x: View, factor: float) -> View:
    return view_layers.affine(x, np.array(factor), np.array(0))
