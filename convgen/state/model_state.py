"""A model's state, and the engine that works on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.data.arrays import as_named_inputs, as_numbers, check_sound, described, keyed, rows_of
from convgen.data.boxes import as_boxes
from convgen.data.split import Split
from convgen.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from convgen.errors import Error
from convgen.graph.module import Graph, Module
from convgen.graph.named import SOLE, Named, array_name, by_name, first
from convgen.graph.network import LEAD, Kind, Variable
from convgen.graph.tensor import Tensor
from convgen.graph.training import TrainingModule
from convgen.language import Definition
from convgen.runtime.engine import ROUNDED_PRODUCTS, Array, BuildOptions, Engine, Precision
from convgen.runtime.interface import Interface
from convgen.state.metrics import RunningMetrics
from convgen.state.step_inputs import RandomStream, StepInputs
from convgen.state.tasks import Task, Tasks
from convgen.state.time_slicer import TimeSlicer
from convgen.state.variables import VariableStore
from convgen.util.arithmetic import ceil_div
from convgen.util.cores import usable_cores

__all__ = ["SLOT_PREFIX", "ModelState", "Task"]

MAX_THREADS = 1024
SLOT_PREFIX = "optimizer/"


@dataclass(frozen=True)
class _Build:
    task: Task
    module: TrainingModule
    engine: Engine


class ModelState:
    """Only its own methods change its fields. It builds an engine at first need, once targets have decided the loss.

    Inputs and targets must have passed `checked`. It serves one caller at a time.
    With several ranks, `options.batch` is one rank's share of the batch.
    """

    def __init__(
        self,
        definition: Definition,
        target: str = "auto",
        threads: int | None = None,
        world: ProcessGroup = SINGLE_PROCESS,
        rounds_on_cpu: bool = True,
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
        self.options = BuildOptions(ceil_div(self.settings.batch, world.size), threads, self.precision, products)
        self.rounds_on_cpu = rounds_on_cpu
        self.saved_variables = tuple(each for each in definition.variables if each.kind is not Kind.CONSTANT)
        self.trainable = tuple(each for each in definition.variables if each.kind is Kind.TRAINABLE)
        self._sound_inputs = [name for name, layer in definition.inputs.items() if layer.output.rate]
        self.steps = 0
        self.class_labels: Named[bool | None] = None  # whether it was trained on class numbers; None if untrained
        self.scaling_is_unknown = False  # the weights were imported with no input scaling
        self.scaling_is_settled = False  # the weights were loaded or trained with it, so it is not learnt again
        self.has_given_weights = False  # loaded, not from its initialisers
        self.input_shapes, self.output_shapes = definition.input_shapes, definition.output_shapes
        self.augmenter = definition.augmenter()
        self.variables = VariableStore(definition, self.precision, partial(self.random, RandomStream.WEIGHTS))
        self.read, self._writes = self.variables.read, 0
        self._tasks = Tasks(definition)
        self._build: _Build | None = None
        self._larger: _Build | None = None
        self._step_inputs = StepInputs(definition, self.augmenter)
        self._slicer = TimeSlicer(self.options.batch)
        if definition.fixed_scaling:
            self.write({each: each.initial(self.random(RandomStream.WEIGHTS)) for each in definition.fixed_scaling})

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.definition.input_shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.definition.output_shape

    @property
    def target(self) -> pipeline.Target:
        """Chosen when first asked for, as that may run a GPU's self-check."""
        self._target = self._target or pipeline.choose_target(self._wanted_target)
        return self._target

    @property
    def likely_target(self) -> pipeline.Target:
        """For commands that run nothing."""
        return self._target or pipeline.likely_target(self._wanted_target)

    @property
    def version(self) -> tuple[int, int]:
        """It changes whenever the weights do."""
        return self.steps, self._writes

    def write(self, values: Mapping[Variable, Array]) -> None:
        self.variables.write(values)
        self._writes += 1

    def copy_current_weights(self, engine: Engine, others: Iterable[Variable] = ()) -> None:
        """Gives another engine the variables that training works on, which with `ema` are not the model's own."""
        self.variables.copy_to(engine, others)
        lead = self._build.module.slots.get(LEAD) if self._build else None
        for variable, part in lead.parts.items() if lead else ():
            if variable.tensor in engine.interface.state:
                engine.write(variable.tensor, engine.read(variable.tensor) + self.engine().read(part))

    def random(self, stream: RandomStream, number: int = 0) -> np.random.Generator:
        return stream.generator(self.settings.seed, number)

    def as_inputs(self, x: object, what: str = "the inputs") -> Named[Array]:
        inputs = as_named_inputs(x, self.input_shapes, what, self.definition.input_label)
        for name in self._sound_inputs:
            check_sound(by_name(inputs)[name], described(what, name))
        return inputs

    def checked(
        self, x: object, y: object, names: tuple[str, str] = ("the inputs", "the labels")
    ) -> tuple[Task, Named[Array], Named[Array]]:
        inputs, definition, what = self.as_inputs(x, names[0]), self.definition, names[1]
        if not (count := len(first(inputs))):
            raise Error(f"{names[0]} hold no samples")
        given = keyed(y, self.output_shapes, what, label=definition.output_label, required=definition.required_outputs)
        as_array = as_boxes if definition.detector else as_numbers
        arrays = {}
        for name, each in given.items():  # on every step's path, where a comprehension is slower
            arrays[name] = as_array(each, described(what, name))
        task, targets = self._tasks.for_targets(arrays, what, self.class_labels)
        return task, inputs, task.checked(targets, count, what)

    def ignore_void(self, label: int | None, output: str = SOLE) -> None:
        """The label that masks give their unlabelled pixels, if any. A cross-entropy then leaves those out."""
        self._tasks.ignore_void(label, output)

    def task_for(self, targets: Named[Array], what: str) -> tuple[Task, Named[Array]]:
        return self._tasks.for_targets(targets, what, self.class_labels)

    def task(self, class_labels: Named[bool | None] = None, *, is_soft: bool = False) -> Task:
        """With None, the task that the model was trained for, or else the likeliest."""
        return self._tasks.of(self.class_labels if class_labels is None else class_labels, is_soft)

    def build_request(self) -> BuildRequest:
        """For either target."""
        return BuildRequest(TrainingModule(self.definition.network(self.task().loss)), self.options)

    def engine(self, task: Task | None = None) -> Engine:
        """With no task, any engine will do."""
        return self._built(task).engine

    @property
    def module(self) -> TrainingModule:
        """The module that the current engine runs."""
        return self._built().module

    def engine_for(
        self,
        graphs: Mapping[str, Graph],
        batch: int | None = None,
        buffers: Mapping[Tensor, tuple[Tensor, ...]] | None = None,
    ) -> Engine:
        """An engine for other graphs over this model's variables, which `variables.copy_to` gives it."""
        return self._load(Module(self.definition.name, graphs, buffers or {}), batch or self.options.batch)

    def afresh(self, definition: Definition) -> "ModelState":
        """A new state for another definition, on the same target, threads and ranks."""
        threads = self.options.threads if self.threads_were_given else None
        return ModelState(definition, self._wanted_target, threads, self.world, self.rounds_on_cpu)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the saved variables and of the optimiser's slots, in the user's layout."""
        engine = self.engine()
        slots = {name: variable.from_stored(engine.read(part)) for name, variable, part in self._slots()}
        return self.read(self.saved_variables) | slots

    def restore(self, state: Mapping[str, Array], steps: int) -> None:
        shapes = {each.name: each.shape for each in self.saved_variables} | {n: v.shape for n, v, _ in self._slots()}
        if misfits := [name for name, shape in shapes.items() if name not in state or state[name].shape != shape]:
            raise Error(f"the checkpoint has no {misfits[0]} of shape {shapes[misfits[0]]}")
        self.write({variable: state[variable.name] for variable in self.saved_variables})
        for name, variable, part in self._slots():
            self.engine().write(part, variable.to_stored(state[name]))
        self.steps, self.scaling_is_settled = steps, True

    def restart_optimizer(self) -> None:
        self.steps = 0
        if self._build:
            for slot in self.module.slots.values():
                self.engine().write(slot.tensor, np.zeros(slot.tensor.shape.size, self.precision))

    def set_class_labels(self, class_labels: Named[bool | None]) -> None:
        """Records what kind of targets the weights were trained on."""
        self.class_labels = class_labels

    def mark_weights_as_given(self, *, scaling_is_settled: bool, scaling_is_unknown: bool) -> None:
        self.has_given_weights = True
        self.scaling_is_settled, self.scaling_is_unknown = scaling_is_settled, scaling_is_unknown

    def settle_scaling(self, is_settled: bool = True) -> None:
        self.scaling_is_settled = is_settled

    def step_inputs(
        self,
        interface: Interface,
        rates: Array,
        *,
        augmenting: bool = False,
        mixing: bool = False,
        first_position: ArrayLike = 0,
    ) -> Array:
        """A row for each of the next steps."""
        return self._step_inputs.rows(
            interface, self.steps, rates, augmenting=augmenting, mixing=mixing, first_position=first_position
        )

    def set_epoch(self, epoch: int) -> None:
        """That of the next steps, counted from 0."""
        self._step_inputs.epoch = epoch

    def begin_steps(self, rates: Array, first_position: ArrayLike = 0, *, augmenting: bool = True) -> Array:
        """Counts the training steps that the caller is about to run, and gives their step inputs."""
        rows = self.step_inputs(
            self.engine().interface, rates, augmenting=augmenting, mixing=augmenting, first_position=first_position
        )
        self.steps += len(rates)
        return rows

    def step(self, task: Task, inputs: Named[Array], targets: Named[Array], rate: float | None = None) -> float:
        engine = (build := self._built(task)).engine
        samples = self.variables.hold(engine, inputs, targets)
        step_inputs = self._step_inputs.plain_row(engine.interface, self.steps, rate)
        loss: float = engine.run(build.module.programs_at(self.steps), samples, step_inputs)["loss"].item()
        self.steps += 1
        self.class_labels = task.class_labels
        return loss

    def apply(self, gradients: Mapping[Variable, Array], rate: float) -> None:
        """One update, which leaves the running statistics as they are."""
        engine, module = self.engine(), self.module
        for variable, part in module.gradients.parts.items():
            engine.write(part, variable.to_stored(gradients[variable]))
        if module.statistics.parts:
            engine.write(module.next_statistics.tensor, engine.read(module.statistics.tensor))
        programs = module.programs_at(self.steps)[1:]
        engine.run(programs, None, self.begin_steps(np.full(1, rate), augmenting=False))
        self.settle_scaling()

    def gradients(self, task: Task, inputs: Named[Array], targets: Named[Array]) -> tuple[float, dict[str, Array]]:
        """Batch statistics tie all samples together, so more than a batch takes a build for a larger one."""
        build, count = self._built(task), len(first(inputs))
        if count > self.options.batch:
            if not self._larger or self._larger.task is not task or self._larger.engine.interface.batch < count:
                self._larger = _Build(task, build.module, self._load(build.module, count))
            build = self._larger
            self.copy_current_weights(build.engine, task.loss.objective.variables)
        engine, parts = build.engine, build.module.gradients.parts
        samples = self.variables.hold(engine, inputs, targets)
        loss = engine.run(("gradients",), samples, self.step_inputs(engine.interface, np.zeros(1)))["loss"].item()
        return loss, {variable.name: variable.from_stored(engine.read(part)) for variable, part in parts.items()}

    def predict(self, inputs: Named[Array], output: str = SOLE) -> Array:
        """One of the outputs."""
        return self.outputs(inputs)[output]

    def outputs(self, inputs: Named[Array]) -> dict[str, Array]:
        engine, hold, count = self._built().engine, self.variables.hold, len(first(inputs))
        if 0 < count <= self.options.batch:
            return self.shaped(engine.run(("predict",), hold(engine, inputs)))
        outputs = {name: np.empty((count, *shape), self.precision) for name, shape in self.output_shapes.items()}
        for rows in self._slicer.slices(count):
            for name, values in self.shaped(engine.run(("predict",), hold(engine, rows_of(inputs, rows)))).items():
                outputs[name][rows] = values
        return outputs

    def shaped(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs among an engine's results, by their own names and in their own shapes."""
        outputs = {}
        for name, key, shape in self._output_layout:  # on every prediction's path, where a comprehension is slower
            values = results[key]
            outputs[name] = values if len(shape) == 2 else values.reshape(shape)
        return outputs

    @cached_property
    def _output_layout(self) -> list[tuple[str, str, tuple[int, ...]]]:
        return [(name, array_name("output", name), (-1, *shape)) for name, shape in self.output_shapes.items()]

    def evaluate(self, task: Task, split: Split) -> RunningMetrics:
        engine, metrics = self.engine(task), RunningMetrics()
        for rows in self._slicer.slices(len(split), most=split.most_at_once):
            metrics.add(engine.run(("evaluate",), self.variables.hold(engine, *split.batch(rows))))
        if detector := self.definition.detector:
            from convgen.detection.precision import AveragePrecision

            boxes = AveragePrecision(detector, split)
            for rows in self._slicer.slices(len(split), most=split.most_at_once):
                boxes.add(np.arange(rows.start, rows.stop), first(self.predict(split.take(rows)[0])))
            metrics.extras = boxes.means()
        return metrics

    def layer_outputs(self, x: object, training: bool = False) -> dict[str, Array]:
        """Each layer's output for some samples, in source order and channels first.

        With `training` the samples are one batch, with its own statistics and the next step's dropout.
        """
        inputs, layers = self.as_inputs(x), self.definition.layers
        batch = max(1, len(first(inputs)) if training else min(len(first(inputs)), self.options.batch))
        tensors = {f"layer{number}": layer.output.tensor for number, layer in enumerate(layers)}
        engine = self.engine_for({"layer_outputs": Graph(tensors, training=training)}, batch)
        self.copy_current_weights(engine) if training else self.variables.copy_to(engine)
        step_inputs = self.step_inputs(engine.interface, np.zeros(1)) if training else None
        outputs = engine.run(("layer_outputs",), self.variables.hold(engine, inputs), step_inputs)
        return {
            layer.name: outputs[name].reshape(-1, *layer.shape) for name, layer in zip(tensors, layers, strict=True)
        }

    def _slots(self) -> list[tuple[str, Variable, Tensor]]:
        return [
            (f"{SLOT_PREFIX}{name}/{variable.name}", variable, part)
            for name, slot in self.module.slots.items()
            for variable, part in slot.parts.items()
        ]

    def _built(self, task: Task | None = None) -> _Build:
        old = self._build
        if old and (task is None or task is old.task):
            return old
        task = task or self.task()
        module = TrainingModule(self.definition.network(task.loss), takes_shares=self.world.size > 1)
        engine = self._load(module, self.options.batch)
        if old:
            for name, slot in old.module.slots.items():
                engine.write(module.slots[name].tensor, old.engine.read(slot.tensor))
        self.variables.move_to(engine, module.variables)
        self._build = _Build(task, module, engine)
        return self._build

    def _load(self, module: Module, batch: int) -> Engine:
        rounds = self.target == "cuda" or (self.rounds_on_cpu and self.options.products == "bfloat16")
        products = self.options.products if rounds else "exact"
        return pipeline.load(BuildRequest(module, replace(self.options, batch=batch, products=products)), self.target)


def _checked_threads(threads: object) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise Error(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)
