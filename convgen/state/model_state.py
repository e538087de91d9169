"""A model's state, and the engine that works on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from numbers import Integral
from typing import cast

import numpy as np

from convgen import pipeline
from convgen.backends.common.build_request import Recipe
from convgen.data.arrays import TargetRule, are_class_labels, as_inputs, as_numbers
from convgen.data.reshaping import from_one_hot
from convgen.data.split import Split
from convgen.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from convgen.errors import Error
from convgen.graph.network import Kind, Variable
from convgen.graph.state import StateLayout
from convgen.language import Definition, Loss
from convgen.runtime.engine import ROUNDED_PRODUCTS, Array, BuildOptions, Engine, Precision
from convgen.state.centring import CentredEngine, needs_centring
from convgen.state.metrics import LOSS, RunningMetrics
from convgen.state.pace import Pace
from convgen.util.cores import usable_cores

MOST_THREADS = 1024
SLOT_PREFIX = "optimizer/"
_NOISE_KEYS = 2**24  # float32 holds every whole number below this
_PLANNED_STEPS = 512  # single steps take their controls from a table, as NumPy's calls would outlast a small step


class Stream(IntEnum):
    """Each use of the seed has random numbers of its own."""

    WEIGHTS = 0
    NOISE = 1
    SHUFFLE = 2
    HOLD_OUT = 3


@dataclass(frozen=True, eq=False)
class Task:
    """A loss, and the targets that it takes."""

    loss: Loss
    rule: TargetRule


@dataclass(frozen=True)
class _Build:
    task: Task
    batch: int
    layout: StateLayout
    engine: Engine


class ModelState:
    """It builds an engine only once it must run one, when the targets have settled the loss.

    Inputs and targets must have passed `checked`. It serves one caller at a time.
    In a team, `options.batch` is one rank's share of the batch.
    """

    def __init__(
        self,
        definition: Definition,
        target: str = "auto",
        threads: int | None = None,
        world: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.definition = definition
        self.settings = definition.settings
        self.world = world
        if self.settings.batch < world.size:
            raise Error(f"a batch of {self.settings.batch} cannot be shared among {world.size} ranks. Use a larger one")
        self._wanted_target = target
        self._target = pipeline.choose_target(target, world) if world.size > 1 else None  # ranks must choose together
        if target != "auto":
            pipeline.likely_target(target)  # refuses a wrong name or a missing GPU before any data is read
        self.precision: Precision = "float64" if self.settings.precision == "float64" else "float32"
        products = ROUNDED_PRODUCTS.get(self.settings.precision, "exact")
        self.threads_were_given = threads is not None
        threads = usable_cores(world.core_sharers) if threads is None else _checked_threads(threads)
        self.options = BuildOptions(-(-self.settings.batch // world.size), threads, self.precision, products)
        self.saved_variables = tuple(each for each in definition.variables if each.kind is not Kind.CONSTANT)
        self.trainable = tuple(each for each in definition.variables if each.kind is Kind.TRAINABLE)
        self.steps = 0
        self.class_labels: bool | None = None  # whether it was trained on class numbers; None until it is trained
        self.scaling_is_unknown = False  # `convgen import` was told of none
        self.scaling_is_settled = False  # loaded or trained weights belong to the scaling that they have
        self.has_given_weights = False  # as against its initialisers'
        self.input_shape, self.output_shape = definition.input_shape, definition.output_shape
        self._optimizer = self.settings.optimizer()
        self._numbers = {variable: number for number, variable in enumerate(definition.variables)}
        self._unbuilt_values: dict[Variable, Array] = {}
        self._tasks: dict[tuple[str, bool, int | None], Task] = {}
        self._void: int | None = None
        self._task_by_shape: dict[tuple[int, ...], Task] = {}
        self._build: _Build | None = None
        self._larger: _Build | None = None
        self._planned_controls: dict[int, Array] = {}
        self._pace = Pace(self.options.batch)
        self._centre: Array | None = None  # the input's mean, where it is subtracted in float64 before the engine
        if not self.settings.normalize.learn:
            scaling = definition.input_mean, definition.input_std
            self.write({each: each.initial(self.random(Stream.WEIGHTS)) for each in scaling})

    @property
    def target(self) -> pipeline.Target:
        """Chosen when first asked for, as that may run a GPU's self-check."""
        self._target = self._target or pipeline.choose_target(self._wanted_target)
        return self._target

    @property
    def likely_target(self) -> pipeline.Target:
        """For commands that run nothing."""
        return self._target or pipeline.likely_target(self._wanted_target)

    def random(self, stream: Stream, number: int = 0) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.settings.seed, spawn_key=(stream, number)))

    def checked(
        self, x: object, y: object, names: tuple[str, str] = ("the inputs", "the labels")
    ) -> tuple[Task, Array, Array]:
        inputs, targets = as_inputs(x, self.input_shape, names[0]), as_numbers(y, names[1])
        if not len(inputs):
            raise Error(f"{names[0]} hold no samples")
        task, targets = self.task_for(targets, names[1])
        return task, inputs, task.rule.check(targets, len(inputs), names[1])

    def ignore_void(self, label: int | None) -> None:
        """The label that masks give their unlabelled pixels, if any. A cross-entropy then leaves those out."""
        if label is not None and label != self._void:
            self._void, self._task_by_shape = label, {}

    def task_for(self, targets: Array, what: str) -> tuple[Task, Array]:
        """The targets' shape decides it. One-hot rows for a cross-entropy become class numbers."""
        if targets.shape[1:] == self.output_shape and self._takes_one_hot:
            targets = from_one_hot(targets, what)
        task = self._task_by_shape.get(targets.shape[1:])
        if task is None:
            task = self.task(are_class_labels(targets, self.output_shape))
            self._task_by_shape[targets.shape[1:]] = task
        return task, targets

    @property
    def _takes_one_hot(self) -> bool:
        if loss := self.settings.loss:
            return loss.name == "cross_entropy"
        # Weights that were trained on such targets as values go on with their loss.
        return bool(self.definition.output.logits("softmax")) and self.class_labels is not False

    def task(self, class_labels: bool | None = None) -> Task:
        """With None, the one that it was trained for, or else the likeliest."""
        loss = self.definition.loss_for(self.class_labels if class_labels is None else class_labels, self._void)
        classes = self.output_shape[0] if loss.takes_classes else None
        task = Task(loss, TargetRule(loss.name, loss.target_shape, classes, loss.ignore))
        return self._tasks.setdefault((loss.name, loss.takes_classes, loss.ignore), task)

    def recipe(self, task: Task, batch: int | None = None) -> Recipe:
        """It serves either target."""
        options = replace(self.options, batch=batch or self.options.batch)
        return pipeline.recipe(self.definition.network(task.loss), options)

    def engine(self, task: Task | None = None) -> Engine:
        """With no task, any engine will do."""
        return self.centred(self._built(task).engine)

    def centred(self, engine: Engine) -> Engine:
        """Any engine that has this model's variables must get its samples through this."""
        return engine if self._centre is None else cast(Engine, CentredEngine(engine, self._centre))

    @property
    def layout(self) -> StateLayout:
        """That of the current engine's state."""
        return self._built().layout

    def read(self, variables: Iterable[Variable]) -> dict[str, Array]:
        """Copies, in the user's layout."""
        values = {variable.name: variable.from_stored(self._stored(variable)) for variable in variables}
        if self._centre is not None and (name := self.definition.input_mean.name) in values:
            values[name] = self._centre.copy()
        return values

    def write(self, values: Mapping[Variable, Array]) -> None:
        mean, std = self.definition.input_mean, self.definition.input_std
        if mean in values and self.precision == "float32":
            is_far = needs_centring(values[mean], values[std] if std in values else self._stored(std))
            self._centre = values[mean].copy() if is_far else None
            values = {**values, mean: np.zeros(mean.shape)} if is_far else values
        for variable, value in values.items():
            stored = variable.to_stored(value).astype(self.precision)
            if self._build:
                self._build.engine.write(self._build.layout.variables[variable].start, stored)
            else:
                self._unbuilt_values[variable] = stored

    def state_dict(self) -> dict[str, Array]:
        """Copies of the saved variables and of the optimiser's slots, in the user's layout."""
        engine = self.engine()
        slots = {name: variable.from_stored(engine.read(span)) for name, variable, span in self._slots()}
        return self.read(self.saved_variables) | slots

    def restore(self, state: Mapping[str, Array], steps: int) -> None:
        shapes = {each.name: each.shape for each in self.saved_variables} | {n: v.shape for n, v, _ in self._slots()}
        if misfits := [name for name, shape in shapes.items() if name not in state or state[name].shape != shape]:
            raise Error(f"the checkpoint has no {misfits[0]} of shape {shapes[misfits[0]]}")
        self.write({variable: state[variable.name] for variable in self.saved_variables})
        for name, variable, span in self._slots():
            self.engine().write(span.start, variable.to_stored(state[name]))
        self.steps, self.scaling_is_settled = steps, True

    def copy_variables(self, engine: Engine, layout: StateLayout) -> None:
        for variable, span in layout.variables.items():
            engine.write(span.start, self._stored(variable))

    def restart_optimizer(self) -> None:
        self.steps = 0
        if self._build:
            for span in self._build.layout.slots.values():
                self._build.engine.write(span.start, np.zeros(span.stop - span.start, self.precision))

    def controls(self, rates: Array, *, augmenting: bool = False) -> Array:
        """A row for each of the next steps."""
        steps = self.steps + np.arange(len(rates))
        columns = {"rate": rates, "noise_key": (self._first_noise_key + steps) % _NOISE_KEYS}
        columns |= {"first_position": np.zeros(len(rates)), "augmenting": np.full(len(rates), augmenting)}
        columns |= {name: values(steps + 1) for name, values in self._optimizer.controls.items()}
        return np.stack([columns[name] for name in self._control_names], axis=1, dtype=self.precision)

    def step(self, task: Task, inputs: Array, targets: Array) -> float:
        engine = self.engine(task)
        controls = self._planned_controls.get(self.steps)
        if controls is None:
            rows = self.controls(np.full(_PLANNED_STEPS, self.settings.optimizer.rate))
            self._planned_controls = dict(enumerate(rows[:, None], self.steps))
            controls = rows[:1]
        loss: float = engine.run(engine.hold(inputs, targets), None, controls).item(LOSS)
        self.steps += 1
        self.class_labels = task.loss.takes_classes
        return loss

    def gradients(self, task: Task, inputs: Array, targets: Array) -> tuple[float, dict[str, Array]]:
        """Batch statistics tie all samples together, so more than a batch takes a build for a larger one."""
        build = self._built(task)
        if len(inputs) > build.batch:
            if not self._larger or self._larger.task is not task or self._larger.batch < len(inputs):
                self._larger = self._new_build(task, len(inputs))
            build = self._larger
            self.copy_variables(build.engine, build.layout)
        engine, layout = self.centred(build.engine), build.layout
        metrics = engine.gradients(engine.hold(inputs, targets), self.controls(np.zeros(1))[0])
        spans = {variable: layout.mirrored(variable, layout.gradients) for variable in self.trainable}
        return metrics.item(LOSS), {each.name: each.from_stored(engine.read(span)) for each, span in spans.items()}

    def predict(self, inputs: Array) -> Array:
        engine, shape = self.engine(), self.output_shape
        if 0 < len(inputs) <= self.options.batch:
            return engine.predict(engine.hold(inputs)).reshape(-1, *shape)
        outputs = np.empty((len(inputs), *shape), self.precision)
        for part in self._pace.slices(len(inputs)):
            outputs[part] = engine.predict(engine.hold(inputs[part])).reshape(-1, *shape)
        return outputs

    def evaluate(self, task: Task, split: Split) -> RunningMetrics:
        engine, tally = self.engine(task), RunningMetrics()
        for part in self._pace.slices(len(split)):
            tally.add(engine.evaluate(engine.hold(*split.take(part))))
        return tally

    @cached_property
    def _control_names(self) -> tuple[str, ...]:
        return (self._build.layout if self._build else self.recipe(self.task()).layout).control_names

    @cached_property
    def _first_noise_key(self) -> int:
        return int(self.random(Stream.NOISE).integers(_NOISE_KEYS))

    def _slots(self) -> list[tuple[str, Variable, slice]]:
        layout = self.layout
        return [
            (f"{SLOT_PREFIX}{slot}/{variable.name}", variable, layout.mirrored(variable, span))
            for slot, span in layout.slots.items()
            for variable in self.trainable
        ]

    def _built(self, task: Task | None = None) -> _Build:
        old = self._build
        if old and (task is None or task is old.task):
            return old
        new = self._new_build(task or self.task(), self.options.batch)
        self.copy_variables(new.engine, new.layout)
        if old:
            for name, span in old.layout.slots.items():
                new.engine.write(new.layout.slots[name].start, old.engine.read(span))
        self._build, self._unbuilt_values = new, {}
        return new

    def _new_build(self, task: Task, batch: int) -> _Build:
        products = self.options.products if self.target == "cuda" else "exact"  # one CPU build serves them all
        order = pipeline.recipe(
            self.definition.network(task.loss), replace(self.options, batch=batch, products=products)
        )
        return _Build(task, batch, order.layout, pipeline.load(order, self.target))

    def _stored(self, variable: Variable) -> Array:
        if self._build and variable in self._build.layout.variables:
            return self._build.engine.read(self._build.layout.variables[variable])
        if variable in self._unbuilt_values:
            return self._unbuilt_values[variable]
        initial = variable.initial(self.random(Stream.WEIGHTS, self._numbers.get(variable, 0)))
        return variable.to_stored(initial).astype(self.precision)


def _checked_threads(threads: object) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MOST_THREADS:
        raise Error(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return int(threads)
