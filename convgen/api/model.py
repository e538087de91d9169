"""The object that the Python API hands out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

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
from convgen.api.base import BaseModel
from convgen.data.holdout import SampleRecord
from convgen.data.names import counted
from convgen.data.schema import Schema
from convgen.data.sources import Source, is_arrays
from convgen.errors import Error
from convgen.graph.named import SOLE, Named, as_named, first
from convgen.runs.weights import write_weights
from convgen.runtime.engine import Array
from convgen.state.model_spec import spec_of
from convgen.training.splits import checked_split, evaluation_split
from convgen.training.starting_weights import LoadedWeights
from convgen.util.progress import bar, note

if TYPE_CHECKING:
    from convgen.api.stream import Stream
    from convgen.state.vjp import Differentiator
    from convgen.training.trainer import Trainer

Metrics: TypeAlias = dict[str, float | None]
Arrays: TypeAlias = ArrayLike | Mapping[str, ArrayLike]  # by name, for a model with several inputs or outputs


class Model(BaseModel):
    """A network and its weights; see `compile` and `load`. Calls from several threads take turns."""

    _differentiator: "Differentiator | None" = None

    def __repr__(self) -> str:
        inputs, outputs = as_named(self.state.input_shapes), as_named(self.state.output_shapes)
        return f"<convgen.Model {self.definition.name}: {inputs} -> {outputs}>"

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
        with self._lock, self._run(request) as trainer:
            yield trainer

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
        check_stream(stream, format := as_format(format, path), train, batch)
        if stream:
            from convgen.api.stream import check_can_stream

            check_can_stream(self.definition)
        if format == "c":
            return self._export_c(path, train=train, cpu=cpu, name=name, batch=batch, stream=stream)
        if train or (cpu, name, batch) != (None, None, None):
            raise Error("train, cpu, name and batch are for the c format alone")
        sketch = (self._provenance.samples or SampleRecord()).sketched()
        return self._export_onnx(path, replace(self.schema, sketch=sketch))

    def _export_onnx(self, path: Path, schema: Schema) -> object:
        from convgen.exporters.onnx import export_onnx

        return export_onnx(self.definition, self.tensors(), schema, path)

    def _export_c(self, path: Path, *, train: bool, batch: int | None, **options: Any) -> object:
        from convgen.exporters.c import export_c

        options |= {"class_labels": self.state.class_labels, "train": train, "batch": batch}
        return export_c(self.definition, self.tensors(), self.schema, path, **options)
