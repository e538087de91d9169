"""The object that the Python API hands out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from convgen.api.arguments import (
    AnyPath,
    as_count,
    as_format,
    as_gradients,
    as_output_gradients,
    as_path,
    as_rate,
    check_stream,
)
from convgen.data.holdout import SampleRecord, group_names, identities, to_record
from convgen.data.names import counted
from convgen.data.schema import Schema
from convgen.data.sources import Source, is_arrays
from convgen.errors import Error
from convgen.graph.named import SOLE, Named, as_named, first
from convgen.language import Definition
from convgen.runs.run_folder import WEIGHTS, config_of
from convgen.runs.weights import Provenance, write_weights
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState
from convgen.training.auto_classes import auto_outputs, classes_in_data, classes_in_weights
from convgen.training.legacy import LegacyRun
from convgen.training.splits import TrainingData, checked_split, evaluation_split, load_splits, spec_of
from convgen.training.starting_weights import LoadedWeights, StartingWeights, take_all, take_what_fits
from convgen.util.console import PLACES
from convgen.util.forking import fork_safe_lock
from convgen.util.progress import bar, note, without_notes

if TYPE_CHECKING:
    from convgen.api.stream import Stream
    from convgen.state.vjp import Differentiator
    from convgen.training.session import Request
    from convgen.training.trainer import Trainer

Metrics: TypeAlias = dict[str, float | None]
Arrays: TypeAlias = ArrayLike | Mapping[str, ArrayLike]  # by name, for a model with several inputs or outputs


class Model:
    """A network and its weights; see `compile` and `load`. Calls from several threads take turns."""

    def __init__(self, state: ModelState, provenance: Provenance) -> None:
        self.state = state  # for convgen's own tools
        self._provenance = provenance
        self._trained_on: dict[str, object] = {}  # the data that `fit` was last given
        self._start: StartingWeights | None = None  # describes loaded weights, until they are trained
        self._legacy: LegacyRun | None = None  # stands in for the provenance's record of samples, if it has none
        self._auto_lets = state.definition.auto_lets  # until weights are loaded whole, or trained
        self._has_followed_data = False
        self._differentiator: Differentiator | None = None
        self._lock = fork_safe_lock()

    def __repr__(self) -> str:
        inputs, outputs = as_named(self.state.input_shapes), as_named(self.state.output_shapes)
        return f"<convgen.Model {self.definition.name}: {inputs} -> {outputs}>"

    @property
    def definition(self) -> Definition:
        """The model file as it was read: its shapes, layers and settings."""
        return self.state.definition

    @property
    def provenance(self) -> Provenance:
        """What is saved beside the weights."""
        settings = {**self._provenance.settings, **self._trained_on}
        return replace(self._provenance, settings=settings, class_labels=self.state.class_labels)

    @property
    def schema(self) -> Schema:
        """How its training data was read."""
        schema, settings = self._provenance.schema, self.state.settings
        if stated := {
            name: replace(schema.of(name), class_names=own)
            for name in self.definition.outputs
            if name and (own := settings.of(name).class_names)
        }:
            return replace(schema, named=tuple((dict(schema.named) | stated).items()))
        names = settings.class_names
        return replace(schema, class_names=names) if names else schema

    @property
    def class_names(self) -> Named[tuple[str, ...]]:
        """In the order of an output's channels. Empty where the training data named none."""
        return as_named({name: self.schema.of(name).class_names for name in self.definition.outputs})

    @property
    def target(self) -> str:
        """Where it runs: cpu or cuda."""
        return self.state.target

    def parameters(self) -> dict[str, Array]:
        """Copies of the trainable tensors, in source order and PyTorch's layouts."""
        with self._lock:
            return self.state.read(self.state.trainable)

    def tensors(self) -> dict[str, Array]:
        """Copies of all that `save` writes: parameters, frozen weights, batch-norm statistics and input scaling."""
        with self._lock:
            return self.state.read(self.state.saved_variables)

    def load(self, weights: Mapping[str, ArrayLike] | AnyPath) -> None:
        """Takes all parameters, and any other of `tensors`, from a dict, a .safetensors file or a run folder.

        The optimiser starts afresh. Weights that do not fit change nothing.
        """
        given = LoadedWeights(weights) if isinstance(weights, Mapping) else LoadedWeights.read(as_path(weights))
        self.take_weights(given)

    def save(self, path: AnyPath) -> None:
        """Writes a .safetensors file, which is all that `convgen.load` needs."""
        write_weights(as_path(path), self.tensors(), self.provenance)

    def predict(self, x: Arrays) -> Any:
        """The output for any number of samples, in evaluation mode; for several outputs, a dict of them."""
        with self._lock:
            return self._for_user(self.state.outputs(self.state.as_inputs(x)))

    def stream(self) -> "Stream":
        """For a causal model: takes new readings with `push`, and keeps each layer's history."""
        from convgen.api.stream import stream_of

        with self._lock:
            return stream_of(self.state)

    def _for_user(self, outputs: dict[str, Array]) -> Named[Array]:
        """A sole output comes in a dict only if the file names it, and the inputs are a dict too."""
        definition = self.state.definition
        if definition.output_label and SOLE not in definition.inputs:
            return {definition.output_label: outputs[SOLE]}
        return as_named(outputs)

    def detect(self, images: object, *, conf: float | None = None, iou: float | None = None) -> list[dict[str, Any]]:
        """A detector's boxes for each image, as `convgen predict --json` gives them.

        It takes paths of images or folders, Pillow images, or an array of inputs.
        """
        from convgen.api.detection import detector_of, records_of, samples_in

        detector, spec = detector_of(self.definition, conf, iou), spec_of(self.state, self.schema)
        chunks = (records_of(detector, spec, names, self.predict(x)) for names, x in samples_in(images, spec))
        return [record for records in chunks for record in records]

    def gradients(self, x: Arrays, y: Arrays) -> tuple[float, dict[str, Array]]:
        """The loss and its gradients in training mode, with all the samples as one batch. It changes nothing."""
        with self._lock:
            return self.state.gradients(*self.state.checked(x, y))

    def step(self, x: Arrays, y: Arrays, lr: float | None = None) -> float:
        """One update on at most `batch` samples, at `lr` or else the optimiser's own rate. Gives the loss before it."""
        state = self.state
        with self._lock:
            task, inputs, targets = state.checked(x, y)
            if (count := len(first(inputs))) > state.options.batch:
                raise Error(
                    f"a step takes at most {counted(state.options.batch, 'sample')}, not {count}. "
                    "Use fit, or compile with a larger batch"
                )
            return state.step(task, inputs, targets, as_rate(lr))

    def vjp(self, x: Arrays) -> tuple[Any, Callable[[Arrays], dict[str, Array]]]:
        """The output in training mode, and a function from its gradient to those of the parameters.

        All the samples are one batch, which moves batch norm's running statistics.
        """
        from convgen.state.vjp import Differentiator

        with self._lock:
            state, inputs, earlier = self.state, self.state.as_inputs(x), self._differentiator
            if not (count := len(first(inputs))) or not state.trainable:
                raise Error("the inputs hold no samples" if state.trainable else "the model has no parameters to train")
            if not earlier or earlier.state is not state or earlier.batch < count:
                earlier = self._differentiator = Differentiator(state, max(count, state.options.batch))
            outputs, pull_back = earlier.run(inputs)

        def backward(doutput: Arrays) -> dict[str, Array]:
            given = as_output_gradients(doutput, outputs, state.definition.output_label)
            with self._lock:
                return pull_back(given)

        return self._for_user(outputs), backward

    def apply(self, gradients: Mapping[str, ArrayLike], lr: float | None = None) -> None:
        """One update by the model's optimiser, from gradients that are keyed like `parameters`."""
        with self._lock:
            state, rate = self.state, as_rate(lr)
            state.apply(
                as_gradients(gradients, state.trainable), state.settings.optimizer.rate if rate is None else rate
            )

    def evaluate(self, data: Source, *, include_trained: bool = False) -> Metrics:
        """The loss and accuracy on a pair of arrays, or on a data set's test part without the trained samples."""
        with self._lock:
            samples = SampleRecord() if include_trained or is_arrays(data) else self.sample_record(data)
            split = evaluation_split(self.state, data, self.schema, samples)
            for line in split.left_out:
                note(f"left out {line}")
            metrics = self.state.evaluate(*checked_split(self.state, split))
        return metrics.score.metrics

    def fit(
        self,
        data: Source | Iterable[Any] | None = None,
        *,
        validation: Source | Iterable[Any] | None = None,
        epochs: int | None = None,
        out: AnyPath | None = None,
        overwrite: bool = False,
        resume: bool = False,
        stop_after: int | None = None,
        progress: bool = True,
    ) -> list[Metrics]:
        """Trains on a pair of arrays, a data set or an iterable of batches, and gives each epoch's metrics.

        `out` is a run folder to write. `resume` continues it, up to `epochs` in all. `stop_after` pauses at that epoch.
        """
        from convgen.training.batches import with_batches

        progress = progress and self.state.world.is_root
        options: dict[str, Any] = {"out": out, "overwrite": overwrite, "resume": resume, "stop_after": stop_after}
        options |= {"data": data, "validation": validation, "epochs": as_count("epochs", epochs), "progress": progress}
        with self.trainer(**with_batches(self.state, options)) as trainer:
            for epoch in trainer.epochs():
                with bar(f"epoch {epoch}", trainer.epoch_samples, delay=0, disable=not progress) as shown:
                    trainer.run_epoch(shown)
                result = trainer.finish_epoch()
                if progress:
                    print(result, flush=True)
        if progress and trainer.outcome:
            print(trainer.outcome)
        return [epoch.metrics for epoch in trainer.history]

    @contextmanager
    def trainer(self, data: Source | None = None, **options: Any) -> Iterator["Trainer"]:
        """`fit` without its loop, for one of your own like that in the generated train.py. It has the same options."""
        from convgen.training.session import Request

        request = Request(data, **options)
        if request.resume and (request.out is None or request.overwrite):
            raise Error("resume=True continues the run in `out`. Give that folder, and leave out `overwrite`")
        epochs, last = as_count("epochs", request.epochs), as_count("the epoch to stop after", request.stop_after)
        folder = None if request.out is None else as_path(request.out)
        request = replace(request, epochs=epochs, stop_after=last, out=folder)
        with self._lock, self._open_run(request) as trainer:
            trained = trainer.config.provenance
            self._provenance = replace(self._provenance, schema=trained.schema, samples=trained.samples)
            self._start, self._legacy = None, LegacyRun.of(trained, folder / WEIGHTS, {}) if folder else None
            self._trained_on = {name: value for name, value in trained.settings.items() if name in PLACES}
            self.state.set_class_labels(trained.class_labels)
            self._auto_lets = ()
            try:
                yield trainer
            finally:  # an iterable's samples become known as they are trained on
                self._provenance = replace(self._provenance, samples=trainer.samples)

    def _open_run(self, request: "Request") -> AbstractContextManager["Trainer"]:
        from convgen.training.session import open_run

        if self._auto_lets and request.resume and request.out and (earlier := config_of(request.out)):
            old = earlier.provenance.definition(self.definition.path).outputs
            self._follow(self._as_lets({name: old[name].classes for name in self._auto_outputs() if name in old}))
        else:
            self.follow_data(request.data)
        return open_run(self.state, self._provenance, request, self._first_splits)

    def quantize(self, x: Source | Arrays | None = None, *, epochs: int = 0, progress: bool = True) -> "Model":
        """An int8 model, calibrated on some inputs, a pair of arrays, a data set, or else the model's own data.

        `epochs` fine-tunes it with simulated rounding, which needs labels. This model stays as it is.
        """
        from convgen.api.int8 import quantize

        return quantize(self, x, epochs, progress=progress).model

    def export(
        self,
        path: AnyPath,
        format: str | None = None,
        train: bool = False,
        cpu: str | None = None,
        *,
        name: str | None = None,
        batch: int | None = None,
        stream: bool = False,
    ) -> object:
        """Writes an ONNX file, or a folder of standalone C. With no `format`, a name that ends in .onnx means ONNX.

        The other arguments are for C: `train` adds the training step, `cpu` names the processor, `name` starts
        the symbols, and `stream` gives a causal model's `NAME_push`. Gives a summary to print.
        """
        path = as_path(path)
        check_stream(stream, as_format(format, path), train, batch)
        if as_format(format, path) == "onnx":
            if train or (cpu, name, batch) != (None, None, None):
                raise Error("train, cpu, name and batch are for the c format alone")
            from convgen.exporters.onnx import export_onnx

            sketch = (self._provenance.samples or SampleRecord()).sketched()
            return export_onnx(self.definition, self.tensors(), replace(self.schema, sketch=sketch), path)
        from convgen.exporters.c import export_c

        options: dict[str, Any] = {"train": train, "cpu": cpu, "name": name, "batch": batch, "stream": stream}
        labels = self.state.class_labels
        return export_c(self.definition, self.tensors(), self.schema, path, class_labels=labels, **options)

    # For convgen's own commands.

    def take_weights(self, given: LoadedWeights, *, normalize_was_given: bool = False) -> None:
        with self._lock:
            given = given.named_for(self.definition)
            state, provenance = self._with_classes(self._classes_in(given))
            self._start = take_all(state, given, normalize_was_given=normalize_was_given)
            self.state, self._provenance, self._auto_lets = state, provenance, ()
            if given.provenance:
                self._inherit(given, given.provenance.schema)

    def take_starting_weights(self) -> None:
        """Loads the weights that the `weights` setting names, if any. `compile` does this."""
        if path := self.state.settings.weights:
            given = LoadedWeights.read(path).named_for(self.definition)
            if not self._has_followed_data:
                self.state, self._provenance = self._with_classes(self._classes_in(given))
            self._start = take_what_fits(
                self.state, given, normalize_was_given="normalize" in self._provenance.settings
            )
            self._inherit(given, self._start.schema if self._start.keeps_outputs else Schema())

    def follow_data(self, data: Source | None = None) -> None:
        """Gives `let classes = auto(N)` the number of classes in the data, unless the weights have settled it."""
        data = self.state.settings.data if data is None else data
        if self._auto_lets and data is not None and not self.state.steps:
            known = self._start.schema if self._start else None
            found = {name: classes_in_data(self.state, data, known, name) for name in self._auto_outputs()}
            self._follow(self._as_lets(found))

    def _follow(self, counts: Mapping[str, int]) -> None:
        state, self._provenance = self._with_classes(counts)
        if state is not self.state:
            self.state, self._has_followed_data = state, True
            if self._start:
                with nullcontext() if self._start.keeps_outputs else without_notes():  # they would be the same again
                    self.take_starting_weights()

    def _auto_outputs(self) -> dict[str, tuple[str, ...]]:
        return auto_outputs(self.definition, self._auto_lets, self._definition_with)

    def _as_lets(self, classes: Mapping[str, int | None]) -> dict[str, int]:
        """The `let`s that give outputs these numbers of classes, where they have others."""
        outputs, lets = self.definition.outputs, self._auto_outputs()
        return {
            let: count
            for name, count in classes.items()
            if count and count != outputs[name].classes
            for let in lets[name]
        }

    def _classes_in(self, given: LoadedWeights) -> dict[str, int]:
        if not self._auto_lets or self.state.steps:
            return {}
        found = {}
        for name, lets in self._auto_outputs().items():
            output = self.definition.outputs[name]
            larger = partial(self._definition_with, dict.fromkeys(lets, output.classes + 1))
            channels = classes_in_weights(self.definition, output.channels, larger, given.tensors)
            found[name] = channels and max(0, channels - (output.channels - output.classes))
        return self._as_lets(found)

    def _definition_with(self, lets: Mapping[str, int]) -> Definition:
        return replace(self._provenance, lets={**self._provenance.lets, **lets}).definition(self.definition.path)

    def _with_classes(self, lets: Mapping[str, int]) -> tuple[ModelState, Provenance]:
        """A new state for other numbers. The provenance records them, so that the model is read alike later."""
        if not lets:
            return self.state, self._provenance
        provenance = replace(self._provenance, lets={**self._provenance.lets, **lets})
        return self.state.afresh(self._definition_with(lets)), provenance

    def _inherit(self, given: LoadedWeights, schema: Schema) -> None:
        samples = given.provenance.samples if given.provenance else SampleRecord()
        if given.provenance and given.provenance.schema.sketch and samples == SampleRecord():
            samples = SampleRecord(sketch=given.provenance.schema.sketch)  # an export that was imported again
        self._provenance, self._legacy = replace(self._provenance, schema=schema, samples=samples), given.legacy

    def sample_record(self, data: Source | None = None) -> SampleRecord:
        """The samples that the weights were trained on. `data` may be an old run's own data in a new place."""
        if self._legacy:
            return self._legacy.record(self.state.settings.data if data is None else data)
        return self._provenance.samples or SampleRecord()

    def training_data(self, data: Source | None = None, validation: Source | None = None) -> TrainingData:
        """What `fit` would train and validate on."""
        self.follow_data(data)
        return self._first_splits(data, validation)

    def _first_splits(self, data: Source | None = None, validation: Source | None = None) -> TrainingData:
        from convgen.training.initialization import first_splits

        read = partial(load_splits, self.state, data, validation, samples=self.sample_record(data))
        return first_splits(self.state, self._provenance.schema, self._start, read)

    def hold_out(self, splits: TrainingData, rows: Array) -> None:
        """Makes `fit` validate on these rows of the data that `splits` holds a part out of."""
        assert splits.validation
        whole = replace(splits.train, subset=np.union1d(splits.train.rows, splits.validation.rows))
        hashes, is_held = identities(whole, group_names(whole, splits.schema.group)), np.isin(whole.rows, rows)
        samples = self.sample_record().after(to_record(hashes, whole.windows, ~is_held), hashes[is_held])
        self._provenance, self._legacy = replace(self._provenance, samples=samples), None
