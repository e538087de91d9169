"""What every loss has: its targets, its mean and accuracy, and its sum with others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from math import isnan
from typing import Any, Literal, TypeAlias, cast

from convgen.graph import expr
from convgen.graph.builder import Builder, batch_count
from convgen.graph.expr import CHANNEL, Expr, Operand, equal, select
from convgen.graph.named import SOLE, array_name
from convgen.graph.network import Objective, Variable
from convgen.graph.primitives import Input
from convgen.graph.tensor import Origin, Shape, Tensor, ancestry, copies_reading
from convgen.layers.arguments import (
    StatementError,
)
from convgen.layers.context import LayerContext, Value, graph_shape
from convgen.layers.signature import Call, Registry

LOSSES = Registry()
Activation: TypeAlias = Literal["softmax", "sigmoid"]
ByTarget: TypeAlias = Callable[[Expr], Expr]


class Form(Enum):
    """What the data gives for each of the output's pixels."""

    CLASSES = auto()  # a class number
    PROBABILITIES = auto()  # one for each class: soft targets
    VALUES = auto()  # one for each channel
    BOXES = auto()  # nothing: each sample has a list of boxes


@dataclass(frozen=True, eq=False)
class Loss:
    objective: Objective = field(repr=False)
    form: Form
    target_shape: tuple[int, ...]  # of one sample, in the user's layout; () for one class number
    ignore: float | None = None  # targets of this value, which may be NaN, are left out
    class_weights: Variable | None = None  # ones, until the trainer balances them
    activation: Activation | None = None  # which makes probabilities of the output, unless the model ends in it
    estimates_targets: bool = True  # so that an output's distance from its target says how good it is
    threshold: float | None = None  # set where the output is a pair's distance: below this, the two count as alike
    name: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, "Loss"] = field(default_factory=dict)  # of several outputs; see `sum_of`

    @staticmethod
    def sum_of(parts: Mapping[str, "Loss"]) -> "Loss":
        """The loss of all trained outputs. With several, read only its objective, its name and its `parts`."""
        if SOLE in parts:
            return parts[SOLE]
        objective = Objective.sum_of({name: part.objective for name, part in parts.items()})
        name = " + ".join(f"{part.name} ({name})" for name, part in parts.items())
        return replace(next(iter(parts.values())), objective=objective, name=name, parts=parts)

    @property
    def by_output(self) -> Mapping[str, "Loss"]:
        return self.parts or {SOLE: self}

    @property
    def targets(self) -> Tensor:
        inputs = (each for each in ancestry([self.objective.loss]) if isinstance(each.op, Input))
        return next(each for each in inputs if cast(Input, each.op).name.startswith("targets"))

    def for_output(self, name: str) -> "Loss":
        """It reads the targets of that output."""
        if not name:
            return self
        targets = self.targets
        renamed = {targets: replace(targets, op=Input(array_name("targets", name)))}
        return replace(
            self, objective=self.objective.rewritten(copies_reading(self.objective.metrics.values(), renamed))
        )

    @property
    def has_accuracy(self) -> bool:
        return bool(self.objective.correct.sources)

    @property
    def takes_classes(self) -> bool:
        """Whether each pixel has one class, which the targets give by its number or by probabilities."""
        return self.form in (Form.CLASSES, Form.PROBABILITIES)


@dataclass(frozen=True)
class LossChoice(Call):
    """A `loss` line with its weight. The first holds the others."""

    weight: float = 1
    others: tuple["LossChoice", ...] = ()
    on: str = SOLE  # the output's name

    @property
    def terms(self) -> tuple["LossChoice", ...]:
        return replace(self, others=()), *self.others

    def of(self, output: str) -> "LossChoice | None":
        """The lines for one output."""
        own = [term for term in self.terms if term.on == output]
        return replace(own[0], others=tuple(own[1:])) if own else None

    def __str__(self) -> str:
        return "; ".join(
            Call.__str__(each) + f" on={each.on}" * bool(each.on) + f" weight={each.weight}" * (each.weight != 1)
            for each in self.terms
        )


def weighted_sum(losses: Sequence[Loss], weights: Sequence[float]) -> Loss:
    """Of losses for the same targets. The first decides the accuracy, and what the outputs mean."""
    first = losses[0]
    if list(weights) == [1]:
        return first
    total: Expr = expr.as_expr(0)
    for loss, weight in zip(losses, weights, strict=True):
        ignores_alike = first.form is Form.PROBABILITIES or str(loss.ignore) == str(first.ignore)
        if loss.target_shape != first.target_shape or not ignores_alike:
            hint = "put a loss for classes first, and give all the same `ignore=`"
            raise StatementError(f"`{first.name}` and `{loss.name}` take different targets", hint)
        mean = loss.objective.loss
        total = copies_reading([mean], {loss.targets: first.targets})[mean] * weight + total
    balanced = [loss.class_weights for loss in losses if loss.class_weights]
    if balanced[1:]:
        raise StatementError("only one loss may have `weights=balanced`", "give the others a list of weights")
    variables = tuple(each for loss in losses for each in loss.objective.variables)
    objective = replace(first.objective, loss=Builder(Origin("loss")).map(total, "sum"), variables=variables)
    names = (f"{weight:g} * " * (weight != 1) + loss.name for loss, weight in zip(losses, weights, strict=True))
    return replace(first, objective=objective, class_weights=next(iter(balanced), None), name=" + ".join(names))


def default_loss(output: Value, class_labels: bool) -> str:
    if output.detector:
        return "detection"
    if output.logits("sigmoid"):
        return "binary_cross_entropy"
    return "cross_entropy" if class_labels and output.channels > 1 else "mse"


def looks_like_classifier(output: Value) -> bool:
    """Guesses from the model alone whether its targets are class numbers."""
    return bool(output.logits("softmax")) or not (output.spatial or output.activation)


def first_maximum(build: Builder, scores: Tensor, peak: Tensor | None = None) -> Expr:
    """The argmax over channels. `peak` is their maximum, if it is at hand."""
    return build.first_channel(scores - (peak or build.channel_max(scores)) >= 0)


def unless_ignored(terms: Operand, targets: Tensor, ignore: float | None) -> Expr:
    """Zero where the target is ignored."""
    if ignore is None:
        return expr.as_expr(terms)
    return select(equal(targets, targets), terms, 0) if isnan(ignore) else select(equal(targets, ignore), 0, terms)


@dataclass(frozen=True)
class Targets:
    """The data's targets for an output, and means that leave out the ignored ones."""

    ctx: LayerContext
    output: Value
    form: Form
    ignore: float | None
    _counts: dict[Shape, Tensor] = field(default_factory=dict)

    @cached_property
    def given(self) -> Tensor:
        if self.form is Form.CLASSES:
            return self.ctx.build.tensor(self.pixels, Input("targets"), "label")
        return self.ctx.build.tensor(self.output.tensor.shape, Input("targets"), "target")

    @property
    def pixels(self) -> Shape:
        return graph_shape((1, *self.output.spatial))

    @property
    def dense(self) -> Expr:
        """A number for each channel: one-hot for class numbers, and zero in place of an ignored value."""
        return select(equal(CHANNEL, self.given), 1, 0) if self.form is Form.CLASSES else self.kept(self.given)

    def kept(self, terms: Operand) -> Expr:
        return unless_ignored(terms, self.given, self.ignore)

    def total(self, terms: Operand, role: str, shape: Shape) -> Tensor:
        return self.ctx.build.total(self.kept(terms), role, shape)

    def count(self, role: str, shape: Shape) -> Tensor:
        if shape not in self._counts:
            every = self.ctx.build.map(batch_count(shape) * shape.channels, role)
            self._counts[shape] = every if self.ignore is None else self.total(1, role, shape)
        return self._counts[shape]

    def loss(
        self, total: Tensor, weight: Tensor, scores: Tensor, hit: ByTarget | None = None, peak: Tensor | None = None
    ) -> Loss:
        """Accuracy is by the argmax of `scores` where there are classes, or else by `hit`."""
        build, shape = self.ctx.build, self.output.tensor.shape
        if self.form is not Form.VALUES:
            label = self.given if self.form is Form.CLASSES else first_maximum(build, self.given)
            hits, shape = select(equal(first_maximum(build, scores, peak), label), 1, 0), self.pixels
            correct, judged = self.total(hits, "correct", shape), self.count("judged", shape)
        elif hit:
            correct, judged = self.total(hit(self.dense), "correct", shape), self.count("judged", shape)
        else:
            correct, judged = build.map(0, "correct"), build.map(0, "judged")
        # A batch in which every target is ignored has a loss of zero, and no gradient.
        divisor = select(weight > 0, weight, 1) if self.ctx.variables or self.ignore is not None else weight
        objective = Objective(build.map(total / divisor, "mean"), weight, correct, judged, tuple(self.ctx.variables))
        target_shape = self.output.spatial if self.form is Form.CLASSES else self.output.shape
        return Loss(objective, self.form, target_shape, self.ignore)

    def mean(self, term: ByTarget, scores: Tensor | None = None, hit: ByTarget | None = None) -> Loss:
        """The mean of a `term` for each element of the output."""
        shape = self.output.tensor.shape
        total = self.total(term(self.dense), "total", shape)
        return self.loss(total, self.count("weight", shape), scores or self.output.tensor, hit)
