"""Scores a model on validation data, by the loss and by the metric that suits its task."""

from collections.abc import Callable
from functools import partial

import numpy as np

from convgen.data.arrays import blocks, is_ignored
from convgen.data.split import Split
from convgen.detection.precision import MEASURES, AveragePrecision, require_evaluator
from convgen.graph.builder import Builder
from convgen.graph.expr import CHANNEL, equal, exp, select
from convgen.graph.module import Graph
from convgen.graph.named import SOLE, metric_name, with_metric_names
from convgen.graph.primitives import Over
from convgen.graph.tensor import Origin, Tensor
from convgen.layers.context import Value
from convgen.layers.formulas import absolute
from convgen.layers.losses import Form, Loss, first_maximum, unless_ignored
from convgen.runtime.engine import Array
from convgen.state.metrics import RunningMetrics, Score
from convgen.state.model_state import ModelState, Task
from convgen.state.time_slicer import TimeSlicer
from convgen.training.fine_tuning import Head
from convgen.util.progress import bar


class Validator:
    """It takes the samples a slice at a time. Of each slice, every rank takes its own batches.

    Further metrics come from the same forward pass as the loss, as more outputs of an engine of its own.
    """

    def __init__(self, state: ModelState, task: Task, split: Split) -> None:
        self._state, self._split, self._objective = state, split, task.loss.objective
        self._sums: dict[str, Tensor] = {}
        for name, loss in task.loss.by_output.items():
            self._sums |= with_metric_names(name, _further_sums(state.definition.outputs[name], loss, split.of(name)))
        self._engine, self._slicer = state.engine(task), TimeSlicer(state.options.batch * state.world.size, state.world)
        outputs = self._objective.metrics | self._sums
        if state.definition.detector:
            require_evaluator()
            outputs |= state.definition.output_tensors
        graphs, self._has_own_engine = {"evaluate": Graph(outputs)}, len(outputs) > len(self._objective.metrics)
        self._head = Head.of(state, graphs, split)
        if self._has_own_engine and not self._head:
            self._engine = state.engine_for(graphs)
            self._engine.build_ahead()  # before any epoch is timed

    @property
    def extras(self) -> list[str]:
        """The names of its metrics beside the loss and the accuracy."""
        if self._state.definition.detector:
            return [*MEASURES]
        score = self._zeros().score
        return [
            metric_name(name, extra) for name, part in (score.parts or {SOLE: score}).items() for extra in part.extras
        ]

    def _zeros(self) -> RunningMetrics:
        sums = self._objective.metrics | self._sums
        return RunningMetrics({name: np.zeros(tensor.shape.size) for name, tensor in sums.items()})

    def score(self, on_slice: Callable[[], object], progress: bool) -> Score:
        """With the weights as they are now."""
        state, world, engine = self._state, self._state.world, self._engine
        metrics, detector = self._zeros(), state.definition.detector
        boxes = AveragePrecision(detector, self._split) if detector else None
        if self._has_own_engine and not self._head:
            state.variables.copy_to(engine, self._objective.variables)
        with bar("validating", len(self._split), disable=not progress) as shown:
            for rows in self._slicer.slices(len(self._split), most=self._split.most_at_once):
                numbers = np.arange(rows.start, rows.stop)
                if len(own := numbers[numbers // state.options.batch % world.size == world.rank]):
                    metrics.add(outputs := self._run(rows if world.size == 1 else own, own))
                    if boxes:
                        boxes.add(own, outputs["output"])
                shown.update(len(numbers))
                on_slice()
        metrics.allreduce(world)
        if boxes:
            boxes.found = {number: each for own in world.allgather(boxes.found) for number, each in own.items()}
            metrics.extras = boxes.means()
        return metrics.score

    def _run(self, rows: slice | Array, numbers: Array) -> dict[str, Array]:
        """`rows` selects the samples of these `numbers`, without a copy if it can."""
        if self._head:
            return self._head.run(("evaluate",), numbers)
        return self._engine.run(("evaluate",), self._state.variables.hold(self._engine, *self._split.batch(rows)))


def _further_sums(output: Value, loss: Loss, split: Split) -> dict[str, Tensor]:
    """For the mean IoU of masks, or the mean absolute error of values. Empty where neither applies."""
    build, targets = Builder(Origin("validation")), loss.targets
    is_binary, is_map = loss.activation == "sigmoid", bool(output.spatial)
    values = 1 / (1 + exp(-output.tensor)) if is_binary and not output.logits("sigmoid") else output.tensor
    stored = partial(blocks, split.targets, rows=split.subset)
    are_0_or_1 = is_binary and all(((y == 0) | (y == 1) | is_ignored(y, loss.ignore)).all() for y in stored())
    if not loss.takes_classes and not are_0_or_1:
        if not loss.estimates_targets:
            return {}
        errors = unless_ignored(absolute(values - targets), targets, loss.ignore)
        count = build.total(unless_ignored(1, targets, loss.ignore), "values", output.tensor.shape)
        return {"absolute_error": build.total(errors, "absolute_error"), "values": count}
    if not is_map or (are_0_or_1 and not any((y == 1).any() for y in stored())):  # empty masks have no IoU
        return {}
    chosen, wanted = values > 0.5, targets > 0.5
    if loss.takes_classes:
        label = targets if loss.form is Form.CLASSES else first_maximum(build, targets)
        argmax = first_maximum(build, (output.pre_activation or output).tensor)
        chosen, wanted = equal(CHANNEL, argmax), equal(CHANNEL, label)
    chosen, wanted = select(chosen, 1, 0), select(wanted, 1, 0)
    counts = {"intersection": chosen * wanted, "union": chosen + wanted - chosen * wanted}
    counts = {role: unless_ignored(each, targets, loss.ignore) for role, each in counts.items()}
    return {role: build.sum(each, Over.BATCH, role, output.tensor.shape) for role, each in counts.items()}
