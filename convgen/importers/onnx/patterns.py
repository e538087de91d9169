"""Translates arithmetic to layers.

The largest formula that ends in a term is put in normal form (`algebra`), and compared with each candidate layer's, so
it does not matter how an exporter decomposed the layer. A term that is part of no layer becomes a `map`.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice, product
from typing import Any, TypeAlias

import numpy as np

from convgen.exporters.onnx.activations import FORMULA_OPERATORS, FUNCTIONS, activations, applied
from convgen.graph.network import Array
from convgen.importers import view_layers
from convgen.importers.layer_specs import Shape, Unsupported, shortest
from convgen.importers.layout_ops import BILINEAR, upsampled, upsampling
from convgen.importers.onnx import algebra
from convgen.importers.onnx.algebra import Polynomial, X
from convgen.importers.onnx.formulas import Activation, Data, Formula, Term, ancestry, formulas_of
from convgen.importers.views import View, apply_ops
from convgen.layers import LAYERS, formulas
from convgen.layers.signature import REQUIRED

Match: TypeAlias = Callable[[View], View]  # applies the matched layers to the formula's input

_MAX_CANDIDATES = 100  # argument combinations for one activation
_NAMES = {operator: name for name, operator in FORMULA_OPERATORS.items()}
_IN_A_MAP: dict[object, str] = {
    **{each.in_numpy: _NAMES[each.operator] for each in FUNCTIONS.values() if each.operator in _NAMES},
    np.abs: "abs",
    np.greater: ">",
    np.greater_equal: ">=",
}


def _activated(kind: str, x: Polynomial, /, **arguments: Any) -> Polynomial:
    result: Polynomial = applied(kind, x, lambda each, *given: algebra.applied(each.in_numpy, *given), **arguments)
    return result


@lru_cache(maxsize=1000)
def _candidate_form(kind: str, /, **arguments: Any) -> Polynomial:
    return _activated(kind, X, **arguments)


def _normal_form(formula: Formula) -> Polynomial:
    forms: dict[Data, Any] = {formula.source: X}
    for term in formula.terms:
        first: Any
        first, *others = (
            formula.aligned(each, term) if isinstance(each, np.ndarray) else forms[each] for each in term.operands
        )
        if term.order:
            forms[term] = first
        elif isinstance(term.function, Activation):
            forms[term] = _activated(term.function.kind, first, **term.function.arguments)
        elif term.function in (np.mean, np.sum):
            forms[term] = algebra.mean(first) * (_extent(term) if term.function is np.sum else 1)
        elif term.axes:
            forms[term] = algebra.atom("max", first) if term.function is np.max else _length(first, _extent(term))
        else:
            forms[term] = algebra.applied(term.function, first, *others)
    result: Polynomial = forms[formula.terms[-1]]
    return result


def _extent(reduction: Term) -> int:
    return math.prod(reduction.operands[0].shape) // math.prod(reduction.shape)


def _length(x: Polynomial, count: int) -> Any:
    return (algebra.mean(x * x) * count) ** 0.5


def _scalars(formula: Formula) -> list[float]:
    given = [each.arguments.values() for term in formula.terms if isinstance(each := term.function, Activation)]
    numbers = [*(each.item() for each in formula.constants if each.size == 1), *(n for each in given for n in each)]
    return [shortest(number) for number in numbers if isinstance(number, float) and math.isfinite(number)]


def _candidates(numbers: list[float]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each activation with each plausible set of arguments: its defaults first, and then `numbers`."""
    for kind in (kind for kind in activations() if kind != "clamp"):
        choices = {
            each.name: [
                *([] if each.default is REQUIRED else [each.default]),
                *(word for word in each.arg_type.words if word != each.default),
                *(value for value in map(each.arg_type.check, numbers) if value is not None),
            ]
            for each in LAYERS[kind].parameters
        }
        for values in islice(product(*choices.values()), _MAX_CANDIDATES):
            yield kind, dict(zip(choices, values, strict=True))


def _as_clamp(formula: Formula) -> Match | None:
    """Bounds are compared exactly. In normal form, a far one would absorb a near one."""
    low, high = -math.inf, math.inf
    for term in (term for term in formula.terms if not term.order and term.function is not np.float64):
        numbers = [each.item() for each in term.operands if isinstance(each, np.ndarray) and each.size == 1]
        if term.function == Activation("relu", {}):
            low, high = max(low, 0), max(high, 0)
        elif term.function in (np.maximum, np.minimum) and numbers and not math.isnan(numbers[0]):
            low, high = term.function([low, high], numbers[0]).tolist()
        else:
            return None
    limit = np.finfo(np.float32).max
    arguments: dict[str, Any] = {
        name: shortest(bound) for name, bound in (("low", low), ("high", high)) if abs(bound) < limit
    }
    if not arguments:
        return (lambda x: x) if low < 0 < high else None
    for kind, bounds in (("relu", {"low": 0}), ("relu6", {"low": 0, "high": 6})):
        if arguments == bounds:
            return partial(view_layers.elementwise, kind=kind)
    return partial(view_layers.elementwise, kind="clamp", **arguments)


def _as_activation(formula: Formula, form: Polynomial) -> Match | None:
    """Matches an activation, or an affine function."""
    if not all(np.isfinite(each).all() for each in form.terms.values()) or form.agrees(abs(X)):
        return None
    (linear,), (positive,) = X.terms, _candidate_form("relu").terms
    slope = form.terms.get(linear, np.zeros(()))
    if set(form.varying.terms) <= {linear}:
        is_partly_shared = any(term.is_shared and not term.order for term in formula.terms[:-1])
        return None if is_partly_shared else partial(view_layers.affine, gain=slope, offset=form.constant)
    is_uniform = bool((slope == slope.flat[0]).all())
    numbers = dict.fromkeys([*[shortest(slope.flat[0])] * is_uniform, *_scalars(formula)])
    for kind, arguments in _candidates(list(numbers)):
        if (factor := form.ratio(_candidate_form(kind, **arguments))) is not None:
            match: Match = partial(view_layers.elementwise, kind=kind, **arguments)
            if np.allclose(factor, 1, rtol=1e-6, atol=0):
                return match
            # An exporter may have folded the last factor of these two into a following scale.
            if kind in ("gelu", "hardswish") and factor.size == 1:
                return lambda x: _scaled(match(x), factor.item())
    if set(form.terms) == {linear, positive} and np.allclose(form.terms[positive] + slope, 1, rtol=1e-9, atol=0):
        return partial(view_layers.prelu, slope=slope)
    return None


def _as_normalisation(formula: Formula, form: Polynomial, axes: Shape) -> Match | None:
    """Matches a softmax, or a layer, group or L2 norm."""
    count = math.prod(formula.shape[axis] for axis in axes)
    for exps in (np.exp(X), np.exp(X - algebra.atom("max", X))):
        if form.agrees(exps / (algebra.mean(exps) * count)):
            return partial(view_layers.over_channels, kind="softmax", axes=axes)
    for eps in dict.fromkeys([0.0, *map(abs, _scalars(formula))]):
        if (gain := form.varying.ratio((X - algebra.mean(X)) / (algebra.variance() + eps) ** 0.5)) is not None:
            return partial(view_layers.normalized, axes=axes, eps=eps, gain=gain, offset=form.constant)
        if eps and form.agrees(X / np.maximum(_length(X, count), eps)):
            return partial(view_layers.over_channels, kind="l2norm", axes=axes, eps=eps)
    return None


def _as_upsampling(term: Term) -> View | None:
    """PyTorch's dynamo exporter writes linear upsampling in 1-D as a weighted sum of two gathers."""
    ancestors = ancestry(term)
    leaves: dict[Data, View] = {}
    for each in ancestors:
        if view := each if isinstance(each, View) else each.view:
            leaves[each] = view
        elif isinstance(each, Term) and each.order and isinstance(source := each.operands[0], View):
            leaves[each] = leaves.pop(source, source).moved(partial(np.transpose, axes=each.order))
    if len(leaves) != 2 or len(term.shape) != 3:
        return None
    views = list(leaves.values())
    first, second = views
    layer, size = first.layer, term.shape[2]
    if second.layer is not layer or len(layer.shape) != 2 or all(view.is_permutation for view in views):
        return None
    forms: dict[Data, Any] = {leaf: algebra.atom(number) for number, leaf in enumerate(leaves)}
    monomials = [monomial for form in forms.values() for monomial in form.terms]
    for each in (each for each in ancestors if isinstance(each, Term) and each not in leaves):
        if each.function not in (np.add, np.subtract, np.multiply, np.float64):
            return None
        forms[each] = algebra.applied(each.function, *each.operand_values(forms))
    rows = View.of(layer, first.batch).index[..., :1]
    if set(forms[term].terms) != set(monomials) or {first.shape, second.shape} != {(*rows.shape[:2], size)}:
        return None
    places, weights = np.stack([view.index - rows for view in views]), [forms[term].terms[each] for each in monomials]
    if places.min() < 0 or places.max() >= layer.pixels or np.ptp(places, axis=0).max() > 1:
        return None
    # Two weights for neighbouring pixels are fixed by their sum and their centre. The graph has them in float32.
    total, centre = weights[0] + weights[1], weights[0] * places[0] + weights[1] * places[1]
    for options in BILINEAR if np.allclose(total, 1, rtol=1e-6, atol=0) else ():
        if np.allclose(centre, upsampled(np.arange(layer.pixels), (size,), [None], **options), 0, 1e-6 * size):
            return View.of(apply_ops(layer, [upsampling(layer.shape[1:], (size,), **options)]), first.batch)
    return None


def layers_for(term: Term, view_of: Callable[[Data], View]) -> View:
    """Translates a term to layers. `view_of` translates its operands."""
    with np.errstate(all="ignore"):
        for formula in formulas_of(term):
            if len(reduced := formula.reduced) > 1:
                continue
            if reduced:
                match = _as_normalisation(formula, _normal_form(formula), *reduced)
            else:
                match = _as_clamp(formula) or _as_activation(formula, _normal_form(formula))
            if match:
                return match(formula.input(view_of))
        if view := _as_upsampling(term):
            return view
    operands = [each if isinstance(each, np.ndarray) else view_of(each) for each in term.operands]
    views = [each for each in operands if isinstance(each, View)]
    if term.axes:
        return view_layers.reduced(views[0], term.axes, term.function.__name__)
    if np.broadcast_shapes(*(view.shape for view in views)) != term.shape:
        raise Unsupported("its constant is larger than its input")
    if len(views) == 2 and term.function in (np.add, np.multiply):
        return view_layers.merged("add" if term.function is np.add else "mul", *views)
    if term.function not in _IN_A_MAP:
        raise Unsupported("no layer computes this, by itself or together with the nodes around it")
    return _mapped(_IN_A_MAP[term.function], *operands)


def _mapped(function: str, *operands: View | Array) -> View:
    """A `map` of one function, which `folding` joins with its neighbours. Its leaves number its inputs."""
    views = [each for each in operands if isinstance(each, View)]

    def leaf(operand: View | Array) -> int | float:
        if isinstance(operand, View):
            return views.index(operand)
        if not np.isfinite(operand).all():
            raise Unsupported("its constant is not finite")
        if (operand == operand.flat[0]).all():
            return shortest(operand.flat[0])
        views.append(view_layers.affine(views[0], np.array(0), operand))  # only a layer's weights can hold an array
        return len(views) - 1

    formula = formulas.Formula(function, tuple(map(leaf, operands)))
    return view_layers.merged("map", *views, formula=formula)


def _scaled(x: View, factor: float) -> View:
    return view_layers.affine(x, np.array(factor), np.array(0))
