"""The losses that a model file can name. As in PyTorch, each is a mean over the batch.

A loss function gets the model's output, and the form that the data's targets have.
"""

from collections.abc import Callable
from dataclasses import replace
from math import nan
from typing import Annotated, Any, TypeAlias

import numpy as np

from convgen.graph import expr
from convgen.graph.expr import CHANNEL, SAMPLES, Expr, Operand, clamp_max, clamp_min, equal, exp, log, select
from convgen.graph.network import Kind
from convgen.graph.passes.autodiff import differentiate
from convgen.graph.primitives import Over
from convgen.graph.tensor import Tensor
from convgen.layers import activations
from convgen.layers.arguments import (
    ArgType,
    Fraction,
    NotNegative,
    Positive,
    StatementError,
    Symbol,
    format_shape,
    integer,
    list_of,
    number,
)
from convgen.layers.context import LayerContext, Value
from convgen.layers.formulas import FUNCTIONS, FormulaType, absolute, expanded, interpreted, leaves, power
from convgen.layers.losses import LOSSES, Activation, ByTarget, Form, Loss, Targets
from convgen.layers.merges import broadcast_shape
from convgen.layers.signature import Signature

_whole = integer(-(2**24), 2**24)  # which float32 holds exactly


def _ignored(value: object) -> float | None:
    return nan if isinstance(value, Symbol) and value.text.lower() == "nan" else _whole(value)


LossFormula: TypeAlias = Annotated[Any, FormulaType("a formula", variables=("prediction", "target"))]
ClassNumber: TypeAlias = Annotated[int, ArgType("a whole number, such as 255", _whole)]
Ignored: TypeAlias = Annotated[float, ArgType("a whole number such as -1, or nan", _ignored)]
ClassWeights: TypeAlias = Annotated[
    str | tuple[float, ...],
    ArgType("balanced, or a list of numbers from 0 up", list_of(number(lambda value: value >= 0)), ("balanced",)),
]


def _for_elements(ctx: LayerContext, output: Value, form: Form, ignore: float | None) -> Targets:
    return Targets(ctx, output, form if form is Form.CLASSES and output.channels > 1 else Form.VALUES, ignore)


def _for_softmax(ctx: LayerContext, output: Value, form: Form, ignore: float | None) -> Targets:
    if output.channels == 1:
        shape = format_shape(output.shape)
        message = f"`{ctx.origin.statement}` needs an output for each class, but the model gives {shape}"
        raise StatementError(message, "for two classes use two outputs, or `sigmoid` with `binary_cross_entropy`")
    if form is Form.PROBABILITIES:
        return Targets(ctx, output, form, None)
    return Targets(ctx, output, Form.CLASSES, ignore)


def _activation_for(output: Value) -> Activation:
    return output.activation or ("sigmoid" if output.channels == 1 else "softmax")


def _softmax_loss(targets: Targets, smoothing: float, weights: str | tuple[float, ...] | None, gamma: float) -> Loss:
    """The cross-entropy or, with a `gamma`, the focal loss."""
    ctx, output, build = targets.ctx, targets.output, targets.ctx.build
    logits, is_hard = (output.logits("softmax") or output).tensor, targets.form is Form.CLASSES

    def over_classes(terms: Operand, role: str) -> Tensor:
        return build.sum(terms, Over.CHANNELS, role, logits.shape)

    def targeted(values: Operand, smoothing: float = smoothing) -> Expr:
        """Each class's value times its target probability."""
        even, is_label = smoothing / output.channels, equal(CHANNEL, targets.given)
        if not is_hard:
            return (targets.given * (1 - smoothing) + even) * values
        return select(is_label, 1 - smoothing + even, even) * values if smoothing else select(is_label, values, 0)

    by_class: Expr = expr.as_expr(1)
    if weights:
        if isinstance(weights, tuple) and len(weights) != output.channels:
            message = f"there are {len(weights)} weights for {output.channels} classes"
            raise StatementError(message, "give one for each class, or `weights=balanced`", "weights")
        if not any(weights):
            raise StatementError("with every weight 0, nothing would be learnt", "give a class one above 0", "weights")
        values = np.ones(output.channels) if isinstance(weights, str) else np.array(weights)
        by_class = ctx.channel_variable("class_weights", output.channels, Kind.CONSTANT, lambda _: values)
    shifted = logits - (peak := build.channel_max(logits))
    log_sum = log(over_classes(exp(shifted), "exp_sum"))
    if gamma:
        surprise = build.map(log_sum, "log_sum") - shifted
        terms: Expr = over_classes(targeted(_focus(1 - exp(-surprise), gamma) * surprise * by_class), "focal")
    else:
        mass = over_classes(targeted(by_class), "target_weight") if weights or not is_hard else 1
        terms = log_sum * mass - over_classes(targeted(shifted * by_class), "expected")
    if weights and is_hard:  # as in PyTorch, class numbers divide by their weights, and soft targets by their count
        weight = targets.total(over_classes(targeted(by_class, 0), "label_weight"), "weight", targets.pixels)
    else:
        weight = targets.count("weight", targets.pixels)
    loss = targets.loss(targets.total(terms, "total", targets.pixels), weight, logits, peak=peak)
    return replace(loss, activation="softmax", class_weights=ctx.variables[0] if weights == "balanced" else None)


def _focus(miss: Expr, gamma: float) -> Expr:
    """Below 1, the slope at zero would be infinite."""
    return power(miss if gamma in (1, 2) else clamp_min(miss, 1e-20), gamma)


def _sigmoid_loss(targets: Targets, term: Callable[[Tensor, Expr], Expr]) -> Loss:
    """`term` takes the logits and the target."""
    logits = (targets.output.logits("sigmoid") or targets.output).tensor
    return replace(targets.mean(lambda target: term(logits, target), logits, _sign_hit(logits)), activation="sigmoid")


def _sign_hit(score: Expr) -> ByTarget:
    return lambda target: select(equal(select(score > 0, 1, 0), select(target > 0.5, 1, 0)), 1, 0)


def _softplus(x: Expr) -> Expr:
    """With no threshold, unlike the layer."""
    return select(x > 0, x, 0) + log(1 + exp(select(x > 0, -x, x)))


@LOSSES
def cross_entropy(
    ctx: LayerContext,
    output: Value,
    form: Form,
    /,
    *,
    smoothing: Fraction = 0,
    weights: ClassWeights | None = None,
    ignore: ClassNumber | None = None,
) -> Loss:
    """After `softmax` or on logits. `weights` has one for each class; `balanced` makes up for rare classes."""
    return _softmax_loss(_for_softmax(ctx, output, form, ignore), smoothing, weights, gamma=0)


@LOSSES
def binary_cross_entropy(
    ctx: LayerContext, output: Value, form: Form, /, *, pos_weight: Positive = 1, ignore: Ignored | None = None
) -> Loss:
    """For targets from 0 to 1, after `sigmoid` or on logits. `pos_weight` multiplies the loss of positive ones."""
    if output.logits("softmax"):
        hint = "end in `sigmoid`, or use `cross_entropy`"
        raise StatementError("`binary_cross_entropy` cannot follow `softmax`", hint)

    def term(logits: Tensor, target: Expr) -> Expr:
        plain = _softplus(logits) - logits * target
        return plain if pos_weight == 1 else plain + (_softplus(logits) - logits) * target * (pos_weight - 1)

    return replace(_sigmoid_loss(_for_elements(ctx, output, form, ignore), term), estimates_targets=pos_weight == 1)


@LOSSES
def focal(
    ctx: LayerContext,
    output: Value,
    form: Form,
    /,
    gamma: NotNegative = 2,
    *,
    alpha: Fraction | None = None,
    weights: ClassWeights | None = None,
    ignore: ClassNumber | None = None,
) -> Loss:
    """Either cross-entropy, times `(1 - p) ** gamma`. A softmax takes `weights`, and a sigmoid `alpha`."""
    if _activation_for(output) == "softmax":
        if alpha is not None:
            raise StatementError("`alpha` is for a sigmoid", "a softmax takes `weights=`, one for each class", "alpha")
        return _softmax_loss(_for_softmax(ctx, output, form, ignore), 0, weights, gamma)
    if weights:
        raise StatementError("`weights` is for a softmax", "a sigmoid takes `alpha=0.25`", "weights")

    def term(logits: Tensor, target: Expr) -> Expr:
        miss = expr.sigmoid(logits) * (1 - target) + expr.sigmoid(-logits) * target
        balance = 1 if alpha is None else target * (2 * alpha - 1) + (1 - alpha)
        return (_softplus(logits) - logits * target) * _focus(miss, gamma) * balance

    return replace(_sigmoid_loss(_for_elements(ctx, output, form, ignore), term), estimates_targets=False)


@LOSSES
def dice(
    ctx: LayerContext, output: Value, form: Form, /, *, smooth: Positive = 1e-5, ignore: ClassNumber | None = None
) -> Loss:
    """For masks: `1 - (2 * sum(p * t) + smooth) / (sum(p) + sum(t) + smooth)`, for each sample and channel."""
    if not output.spatial:
        message = f"`dice` compares maps, but the model gives a flat output of {output.channels}"
        raise StatementError(message, "for classes use `cross_entropy` or `focal`")
    build, shape, activation = ctx.build, output.tensor.shape, _activation_for(output)
    targets = (_for_softmax if activation == "softmax" else _for_elements)(ctx, output, form, ignore)
    squashed = output if output.activation else getattr(activations, activation)(ctx, output)
    overlap = build.sum(targets.kept(squashed.tensor * targets.dense), Over.PIXELS, "overlap", shape)
    sizes = build.sum(targets.kept(squashed.tensor + targets.dense), Over.PIXELS, "sizes", shape)
    total, logits = build.total(1 - (overlap * 2 + smooth) / (sizes + smooth)), (output.pre_activation or output).tensor
    loss = targets.loss(total, build.map(SAMPLES * output.channels, "weight"), logits, _sign_hit(logits))
    return replace(loss, activation=activation, estimates_targets=False)


@LOSSES
def mse(ctx: LayerContext, output: Value, form: Form, /, *, ignore: Ignored | None = None) -> Loss:
    """The mean squared error."""
    return _for_elements(ctx, output, form, ignore).mean(lambda target: power(output.tensor - target, 2))


@LOSSES
def mae(ctx: LayerContext, output: Value, form: Form, /, *, ignore: Ignored | None = None) -> Loss:
    """The mean absolute error."""
    return _for_elements(ctx, output, form, ignore).mean(lambda target: absolute(output.tensor - target))


@LOSSES
def huber(
    ctx: LayerContext, output: Value, form: Form, /, delta: Positive = 1.0, *, ignore: Ignored | None = None
) -> Loss:
    """Half the squared error up to `delta`, and linear beyond it."""

    def term(target: Expr) -> Expr:
        error = output.tensor - target
        inner = clamp_max(clamp_min(error, -delta), delta)
        return inner * (error - inner * 0.5)

    return _for_elements(ctx, output, form, ignore).mean(term)


@LOSSES
def contrastive(
    ctx: LayerContext, output: Value, form: Form, /, margin: Positive = 1.0, *, ignore: Ignored | None = None
) -> Loss:
    """For a distance `d`: `d ** 2` where the target is 1, for alike, and `max(margin - d, 0) ** 2` where it is 0."""
    if output.channels != 1:
        message = f"`contrastive` takes one distance, but the model gives {format_shape(output.shape)}"
        raise StatementError(message, "end in `map ((a - b) ** 2); reduce sum; map (sqrt(x + 1e-12))`")
    distance, threshold = output.tensor, margin / 2

    def term(target: Expr) -> Expr:
        return target * power(distance, 2) + (1 - target) * power(clamp_min(margin - distance, 0), 2)

    loss = Targets(ctx, output, Form.VALUES, ignore).mean(term, hit=_sign_hit(threshold - distance))
    return replace(loss, estimates_targets=False, threshold=threshold)


def _formula_loss(
    ctx: LayerContext, output: Value, form: Form, /, formula: LossFormula, *, ignore: Ignored | None = None
) -> Loss:
    labels = [leaf for leaf in leaves(formula) if isinstance(leaf, Value)]
    if broadcast_shape([output, *labels], "combine") != output.shape:
        hint = "use labels with the output's shape, flat ones, or those with one channel"
        raise StatementError(f"this formula is larger than the {format_shape(output.shape)} output", hint, "formula")
    for name in ("target",) if labels else ("prediction", "target"):
        if name not in leaves(formula):
            raise StatementError(f"this loss has no `{name}`", "as in `loss (abs(prediction - target))`", "formula")
    targets = _for_elements(ctx, output, form, ignore)

    def term(target: Expr) -> Expr:
        if ignore is not None and targets.form is Form.VALUES:  # a formula may divide by the target, or take its log
            target += 1 - targets.kept(1)
        given = {"prediction": output.tensor, "target": target}
        return expanded(formula, ctx.build, lambda leaf: leaf.tensor if isinstance(leaf, Value) else given[leaf])

    loss = targets.mean(term)
    if not differentiate(loss.objective.loss, [each.tensor for each in (output, *labels)]):
        hint = (
            "a comparison gives only 0 or 1, so use the prediction's value too, as in `(max(target - prediction, 0))`"
        )
        raise StatementError("this loss has no gradient, so nothing would be learnt", hint, "formula")
    return replace(loss, estimates_targets=False)  # it may ask for a quantile, or for a logarithm


def is_in_target_units(formula: LossFormula, target: float) -> bool:
    """Whether a loss formula prefers a prediction of `target` to half and to twice that. Its labels count as 1."""

    def loss_at(prediction: float) -> float:
        given = {"prediction": prediction, "target": target}
        return float(interpreted(formula, lambda leaf: given.get(leaf, 1.0), lambda f, *x: FUNCTIONS[f].of_numbers(*x)))

    try:
        return loss_at(target) <= min(loss_at(target / 2), loss_at(target * 2))
    except (ArithmeticError, ValueError):
        return False


FORMULA_LOSS = Signature("formula", _formula_loss)
