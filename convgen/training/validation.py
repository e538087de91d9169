"""Judges a model on validation data, by the loss and by the measure that suits its task."""

from dataclasses import replace
from math import inf, nan

import numpy as np

from convgen.data.split import Split
from convgen.graph.builder import Builder
from convgen.graph.expr import CHANNEL, Expr, clamp_max, clamp_min, equal, exp, select
from convgen.graph.passes.simplify import simplify
from convgen.graph.primitives import Input, Over
from convgen.graph.state import METRICS, aligned
from convgen.graph.tensor import Origin, Tensor, ancestry
from convgen.layers.context import Value
from convgen.layers.losses import Loss
from convgen.state.inspection import side_engine
from convgen.state.metrics import WEIGHT, RunningMetrics, Score
from convgen.state.model_state import ModelState, Task

_VALUES_AT_ONCE = 1 << 20
_FIRST_SUM = aligned(len(METRICS))  # where a measure's sums start in a row of metrics


class Validator:
    """It is given the samples a part at a time. Of each part, every rank takes its own batches.

    A measure comes from the same forward pass as the loss, in an engine whose rows of metrics also hold its sums.
    """

    def __init__(self, state: ModelState, task: Task, split: Split) -> None:
        self._state, self._split = state, split
        self._measure = _measure_for(state, task, split)
        self._engine, self._layout = state.engine(task), state.layout
        self._stride = aligned(state.output_shape[0] if self._measure == "mean_iou" else 1)
        if self._measure:
            self._build_with_sums(task)
        self._tally = RunningMetrics()

    def start(self) -> None:
        """With the weights as they are now."""
        self._tally = RunningMetrics(self._layout.metrics.stop - self._layout.metrics.start)
        if self._measure:
            self._state.copy_variables(self._engine, self._layout)

    def add(self, part: slice) -> None:
        world = self._state.world
        numbers = np.arange(part.start, part.stop)
        numbers = numbers[numbers // self._state.options.batch % world.size == world.rank]
        if len(numbers):
            samples = self._engine.hold(*self._split.take(part if world.size == 1 else numbers))
            self._tally.add(self._engine.evaluate(samples))

    def score(self) -> Score:
        sums, extras = self._tally.sums, {}
        self._state.world.allreduce(sums)
        if self._measure == "mae":
            extras["mae"] = float(sums[_FIRST_SUM] / sums[WEIGHT])
        elif self._measure:
            overlaps = sums[_FIRST_SUM:].reshape(2, self._stride)[:, : self._state.output_shape[0]]
            intersections, unions = overlaps[:, overlaps[1] > 0]
            extras["mean_iou"] = float((intersections / unions).mean()) if len(unions) else nan
        return Score(self._tally.loss, self._tally.accuracy, extras)

    def _build_with_sums(self, task: Task) -> None:
        state, loss, start = self._state, task.loss, self._layout.metrics.start
        sums_of, count = (_errors, 1) if self._measure == "mae" else (_overlaps, 2)
        end = start + _FIRST_SUM + count * self._stride
        offsets = [*range(start, start + len(METRICS)), *range(start + _FIRST_SUM, end, self._stride)]

        def results() -> list[tuple[int, Tensor]]:
            usual = [getattr(loss.objective, name) for name in METRICS]
            sums = sums_of(Builder(Origin("validation")), state.definition.output, loss)
            return list(zip(offsets, simplify([*usual, *sums], training=False), strict=True))

        nothing = slice(end, end)  # it needs no room for training
        self._layout = replace(
            self._layout, metrics=slice(start, end), gradients=nothing, successors=nothing, slots={}, size=end
        )
        self._engine = side_engine(state, state.recipe(task), self._measure, self._layout, "evaluate", results)
        self._engine.evaluate(self._engine.hold(*self._split.take(slice(1))))  # builds it, before any epoch is timed


def _measure_for(state: ModelState, task: Task, split: Split) -> str | None:
    """None where it is the accuracy."""
    is_map = len(state.output_shape) > 1
    if task.loss.takes_classes:
        return "mean_iou" if is_map else None
    if task.loss.name != "binary_cross_entropy":
        return "mae"
    has_ones, count = False, max(1, _VALUES_AT_ONCE // split.targets[:1].size)
    for start in range(0, len(split), count):
        targets = split.targets[split.rows[start : start + count]]
        if not ((targets == 0) | (targets == 1) | (targets == (task.loss.ignore or 0))).all():
            return "mae"
        has_ones |= bool((targets == 1).any())
    return "mean_iou" if is_map and has_ones else None  # empty masks have no IoU


def _errors(build: Builder, output: Value, loss: Loss) -> list[Tensor]:
    error = _in_targets_units(output, loss) - _targets(loss)
    return [build.total(clamp_min(error, 0) - clamp_max(error, 0), "absolute_error")]


def _overlaps(build: Builder, output: Value, loss: Loss) -> list[Tensor]:
    """For each channel, the pixels that are both predicted and wanted, and those that are either."""
    targets = _targets(loss)
    if loss.takes_classes:
        scores = (output.pre_activation or output).tensor
        minus_first = build.channel_max(select(scores >= build.channel_max(scores), -CHANNEL, -inf), "minus_choice")
        chosen, wanted = select(equal(CHANNEL, -minus_first), 1, 0), select(equal(CHANNEL, targets), 1, 0)
    else:
        chosen, wanted = select(_in_targets_units(output, loss) > 0.5, 1, 0), select(targets > 0.5, 1, 0)
    counts = {"intersection": chosen * wanted, "union": chosen + wanted - chosen * wanted}
    if loss.ignore is not None:
        counts = {role: select(equal(targets, loss.ignore), 0, each) for role, each in counts.items()}
    return [build.sum(each, Over.BATCH, role, output.tensor.shape) for role, each in counts.items()]


def _in_targets_units(output: Value, loss: Loss) -> Expr:
    is_logit = loss.name == "binary_cross_entropy" and not output.logits("sigmoid")
    return 1 / (1 + exp(-output.tensor)) if is_logit else output.tensor


def _targets(loss: Loss) -> Tensor:
    return next(each for each in ancestry([loss.objective.loss]) if each.op == Input("targets"))
