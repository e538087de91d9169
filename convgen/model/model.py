"""The object that the Python API hands out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from numpy.typing import ArrayLike

from convgen.data.arrays import as_inputs
from convgen.data.schema import Schema
from convgen.data.sources import Source
from convgen.errors import Error
from convgen.language import Definition
from convgen.model.arguments import AnyPath, as_count, as_format, as_path
from convgen.progress import bar
from convgen.runtime.engine import Array
from convgen.runtime.forking import fork_safe_lock
from convgen.training.console import PLACES
from convgen.training.fine_tuning import Start
from convgen.training.learner import Learner
from convgen.training.loading import Given, take_all, take_what_fits
from convgen.training.preparation import checked_split, evaluation_split
from convgen.training.provenance import Provenance
from convgen.training.weights import write_weights

if TYPE_CHECKING:
    from convgen.training.trainer import Trainer

Metrics: TypeAlias = dict[str, float | None]


class Model:
    """A network and its weights; see `compile` and `load`. Calls from several threads take turns."""

    def __init__(self, learner: Learner, provenance: Provenance, start: Start | None = None) -> None:
        self._learner = learner
        self._provenance = provenance
        self._trained_on: dict[str, object] = {}  # the data that `fit` was last given
        self._start = start  # that of given weights, until they are trained
        self._lock = fork_safe_lock()

    def __repr__(self) -> str:
        definition = self.definition
        return f"<convgen.Model {definition.name}: {definition.input_shape} -> {definition.output_shape}>"

    @property
    def definition(self) -> Definition:
        """The model file as it was read: its shapes, layers and settings."""
        return self._learner.definition

    @property
    def learner(self) -> Learner:
        """Its state and its engine, for convgen's own tools."""
        return self._learner

    @property
    def provenance(self) -> Provenance:
        """What is saved beside the weights."""
        settings = {**self._provenance.settings, **self._trained_on}
        return replace(self._provenance, settings=settings, class_labels=self._learner.class_labels)

    @property
    def schema(self) -> Schema:
        """How its training data was read."""
        return self._provenance.schema

    @property
    def class_names(self) -> tuple[str, ...]:
        """In the order of the outputs. Empty where the training data named none."""
        return self.schema.class_names

    @property
    def target(self) -> str:
        """Where it runs: cpu or cuda."""
        return self._learner.target

    def parameters(self) -> dict[str, Array]:
        """Copies of the trainable tensors, in source order and PyTorch's layouts."""
        with self._lock:
            return self._learner.read(self._learner.trainable)

    def tensors(self) -> dict[str, Array]:
        """Copies of all that `save` writes: parameters, frozen weights, batch-norm statistics and input scaling."""
        with self._lock:
            return self._learner.read(self._learner.saved_variables)

    def load(self, weights: Mapping[str, ArrayLike] | AnyPath) -> None:
        """Takes all parameters, and any other of `tensors`, from a dict, a .safetensors file or a run folder.

        The optimiser starts afresh. Weights that do not fit change nothing.
        """
        given = Given(weights) if isinstance(weights, Mapping) else Given.read(as_path(weights))
        with self._lock:
            self._start = take_all(self._learner, given)
            if given.provenance:
                self._provenance = replace(self._provenance, schema=given.provenance.schema)

    def save(self, path: AnyPath) -> None:
        """Writes a .safetensors file, which is all that `convgen.load` needs."""
        write_weights(as_path(path), self.tensors(), self.provenance)

    def predict(self, x: ArrayLike) -> Array:
        """The last layer's output for any number of samples, in evaluation mode."""
        with self._lock:
            return self._learner.predict(as_inputs(x, self._learner.input_shape))

    def gradients(self, x: ArrayLike, y: ArrayLike) -> tuple[float, dict[str, Array]]:
        """The loss and its gradients in training mode, with all the samples as one batch. It changes nothing."""
        with self._lock:
            return self._learner.gradients(*self._learner.checked(x, y))

    def step(self, x: ArrayLike, y: ArrayLike) -> float:
        """One update on at most `batch` samples, at the optimiser's own rate. Gives the loss before it."""
        learner = self._learner
        with self._lock:
            task, inputs, targets = learner.checked(x, y)
            if len(inputs) > learner.options.batch:
                raise Error(
                    f"a step takes at most {learner.options.batch} samples, not {len(inputs)}. "
                    "Use fit, or compile with a larger batch"
                )
            return learner.step(task, inputs, targets)

    def evaluate(self, data: Source) -> Metrics:
        """The loss and accuracy on a pair of arrays, or on a data set's test part."""
        with self._lock:
            split = evaluation_split(self._learner, data, "the arrays", self.schema)
            tally = self._learner.evaluate(*checked_split(self._learner, split))
        return {"loss": tally.loss, "accuracy": tally.accuracy}

    def fit(
        self,
        data: Source | None = None,
        *,
        validation: Source | None = None,
        epochs: int | None = None,
        out: AnyPath | None = None,
        overwrite: bool = False,
        resume: bool = False,
        stop_after: int | None = None,
        progress: bool = True,
    ) -> list[Metrics]:
        """Trains on a pair of arrays or a data set, and gives each epoch's metrics. `out` is a run folder to write.

        `resume` continues the run in `out`, up to `epochs` in all. `stop_after` pauses a run after that epoch.
        """
        progress = progress and self._learner.team.leads
        with self.trainer(
            data,
            validation=validation,
            epochs=epochs,
            out=out,
            overwrite=overwrite,
            resume=resume,
            stop_after=stop_after,
            progress=progress,
        ) as trainer:
            for epoch in trainer.epochs():
                order = trainer.shuffled()
                with bar(f"epoch {epoch}", len(order), delay=0, disable=not progress) as shown:
                    for samples in trainer.slices(order):
                        shown.set_postfix_str(str(trainer.run(samples)), refresh=False)
                        shown.update(len(samples))
                result = trainer.finish_epoch()
                if progress:
                    print(result, flush=True)
        if progress and trainer.outcome:
            print(trainer.outcome)
        return [epoch.metrics for epoch in trainer.history]

    @contextmanager
    def trainer(
        self,
        data: Source | None = None,
        *,
        validation: Source | None = None,
        epochs: int | None = None,
        out: AnyPath | None = None,
        overwrite: bool = False,
        resume: bool = False,
        stop_after: int | None = None,
        progress: bool = True,
    ) -> Iterator["Trainer"]:
        """`fit` without its loop, for one of your own like that in the generated train.py."""
        from convgen.training.session import Request, open_run

        if resume and (out is None or overwrite):
            raise Error("resume=True continues the run in `out`. Give that folder, and leave out `overwrite`")
        epochs, stop_after = as_count("epochs", epochs), as_count("the epoch to stop after", stop_after)
        folder = None if out is None else as_path(out)
        request = Request(data, validation, epochs, folder, overwrite, resume, stop_after, progress)
        with self._lock, open_run(self._learner, self._provenance, request, self._start) as trainer:
            trained = trainer.plan.provenance
            self._provenance, self._start = replace(self._provenance, schema=trained.schema), None
            self._trained_on = {name: value for name, value in trained.settings.items() if name in PLACES}
            self._learner.class_labels = trained.class_labels
            yield trainer

    def export(
        self,
        path: AnyPath,
        format: str | None = None,
        train: bool = False,
        cpu: str | None = None,
        *,
        name: str | None = None,
        batch: int | None = None,
    ) -> object:
        """Writes an ONNX file, or a folder of standalone C. With no `format`, a name that ends in .onnx means ONNX.

        The other arguments are for C: `train` adds the training step, `cpu` names the processor, and `name` starts
        the symbols. Gives a summary to print.
        """
        path = as_path(path)
        if as_format(format, path) == "onnx":
            if train or (cpu, name, batch) != (None, None, None):
                raise Error("train, cpu, name and batch are for the c format alone")
            from convgen.interchange import export_onnx

            return export_onnx(self.definition, self.tensors(), self.schema, path)
        from convgen.standalone import export_c

        return export_c(
            self.definition,
            self.tensors(),
            self.schema,
            path,
            train=train,
            cpu=cpu,
            name=name,
            batch=batch,
            class_labels=self._learner.class_labels,
        )

    def take_starting_weights(self) -> None:
        """Those that the `weights` setting names, if any. `compile` does this."""
        if path := self._learner.settings.weights:
            normalize_was_given = "normalize" in self._provenance.settings
            self._start = take_what_fits(self._learner, Given.read(path), normalize_was_given=normalize_was_given)
            if self._start.keeps_outputs:
                self._provenance = replace(self._provenance, schema=self._start.schema)
