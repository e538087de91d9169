"""The Python API."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from convgen.data.arrays import as_inputs
from convgen.data.schema import Schema
from convgen.data.sources import Source, settled
from convgen.errors import Error
from convgen.language import Definition, Settings, parse_model, read_model
from convgen.runtime.engine import Array
from convgen.training import run_folder
from convgen.training.console import BAR_STYLE, PLACES
from convgen.training.fine_tuning import Start, lacks_scaling, transfer
from convgen.training.learner import Learner
from convgen.training.preparation import checked_split, evaluation_split
from convgen.training.team import ALONE, Team, launched_team
from convgen.training.weights import Provenance, match_weights, read_weights, write_weights

if TYPE_CHECKING:
    from convgen.training.trainer import Trainer

AnyPath: TypeAlias = str | os.PathLike[str]
Metrics: TypeAlias = dict[str, float | None]


class Model:
    """A network and its weights; see `compile` and `load`. Calls from several threads take turns."""

    def __init__(self, learner: Learner, provenance: Provenance) -> None:
        self._learner = learner
        self._provenance = provenance
        self._trained_on: dict[str, object] = {}  # the data that `fit` was last given
        self._start: Start | None = None  # that of given weights, until they are trained
        self._lock = threading.RLock()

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
        if isinstance(weights, Mapping):
            self._take(weights, "the weights", complete=False)
        else:
            path = _weights_file(weights)
            tensors, provenance = read_weights(path)
            self._take(tensors, f"the weights in {path}", complete=provenance is not None)
            self._take_meaning(provenance)
            self._start = Start(self.schema, keeps_outputs=True)

    def save(self, path: AnyPath) -> None:
        """Writes a .safetensors file, which is all that `convgen.load` needs."""
        write_weights(_path(path), self.tensors(), self.provenance)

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
            split = evaluation_split(
                self._learner, data, "the arrays", None if self.schema == Schema() else self.schema
            )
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
        from tqdm import tqdm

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
                with tqdm(desc=f"epoch {epoch}", total=len(order), disable=not progress, **BAR_STYLE) as bar:
                    for samples in trainer.slices(order):
                        bar.set_postfix_str(str(trainer.run(samples)), refresh=False)
                        bar.update(len(samples))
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
        epochs, stop_after = _count("epochs", epochs), _count("the epoch to stop after", stop_after)
        folder = None if out is None else _path(out)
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
        path = _path(path)
        if format is None and path.suffix and path.suffix.lower() != ".onnx" and not path.is_dir():
            raise Error(f'{path} is neither a .onnx file nor a folder. Give format="onnx" or format="c"')
        format = format or ("onnx" if path.suffix.lower() == ".onnx" else "c")
        if format == "c":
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
        if format != "onnx":
            raise Error(f"unknown format {format!r}: use onnx or c")
        if train or (cpu, name, batch) != (None, None, None):
            raise Error("train, cpu, name and batch are for the c format alone")
        from convgen.interchange import export_onnx
        from convgen.training.build_folder import keeping_the_old

        with keeping_the_old(path) as backup:  # it may be the very file that the model was imported from
            export_onnx(self.definition, self.tensors(), self.schema, path)
        return f"Wrote {path}" + (
            f". The one that was there is now {backup.name}" if backup and backup.exists() else ""
        )

    def take_starting_weights(self) -> None:
        """Those that the `weights` setting names, if any. `compile` does this."""
        learner = self._learner
        if learner.settings.weights is None:
            return
        path = _weights_file(learner.settings.weights)
        tensors, saved = read_weights(path)
        if not learner.settings.normalize.learn or "normalize" in self._provenance.settings:
            tensors = self._without_scaling(tensors, path)
        taken = transfer(self.definition, tensors, f"the weights in {path}")
        learner.write(taken.values)
        learner.scaling_is_settled = self.definition.input_mean in taken.values
        self._take_meaning(saved if taken.keeps_outputs else None)
        self._start = Start(saved.schema if saved else Schema(), taken.keeps_outputs, lacks_scaling(learner, saved))
        for note in taken.notes:
            learner.team.note(note)

    def _take(self, tensors: Mapping[str, object], source: str, *, complete: bool) -> None:
        learner = self._learner
        required = {variable.name for variable in (learner.saved_variables if complete else learner.trainable)}
        values = match_weights(tensors, learner.saved_variables, required, source)
        with self._lock:
            learner.write(values)
            learner.restart_optimizer()
            learner.scaling_is_settled = True

    def _take_meaning(self, saved: Provenance | None) -> None:
        if saved:
            self._provenance = replace(self._provenance, schema=saved.schema)
            self._learner.class_labels = saved.class_labels

    def _without_scaling(self, tensors: dict[str, Array], path: Path) -> dict[str, Array]:
        """For where the `normalize` setting comes before a file's scaling."""
        own = self._learner.read([self.definition.input_mean, self.definition.input_std])
        theirs = {name: tensors[name] for name in own if name in tensors and tensors[name].shape == own[name].shape}
        if any(self._learner.settings.normalize.learn or not np.allclose(own[name], theirs[name]) for name in theirs):
            self._learner.team.note(f"`normalize` replaces the input scaling in {path}")
        return {name: values for name, values in tensors.items() if name not in own}


def compile(
    path: AnyPath,
    *,
    target: str = "auto",
    threads: int | None = None,
    set: Mapping[str, object] | None = None,
    distributed: bool = False,
    **settings: object,
) -> Model:
    """Reads a model file. The code is generated and built, or found in the cache, when it first runs.

    `set` overrides `let`s, and other keywords override training settings: `batch=64`, `optimizer="sgd lr=0.1"`.
    With `distributed`, the ranks that an MPI launcher started share each batch of `fit`.
    """
    model = read(_path(path), target, threads, launched_team() if distributed else ALONE, _lets(set), settings)
    model.take_starting_weights()
    return model


def read(
    path: Path, target: str, threads: int | None, team: Team, lets: Mapping[str, object], settings: Mapping[str, object]
) -> Model:
    """`compile` without the `weights` setting's file, which a resumed run does not need."""
    overrides = _overrides(settings)
    definition = read_model(path, lets=lets, overrides=overrides)
    provenance = Provenance(definition.name, definition.text, lets, overrides)
    return Model(Learner(definition, target, threads, team), provenance)


def load(
    path: AnyPath, *, target: str = "auto", threads: int | None = None, distributed: bool = False, **settings: object
) -> Model:
    """Opens a run folder, or a file from `Model.save`. Keywords override the settings that it was saved with."""
    path, weights, given = _path(path), _weights_file(path), _overrides(settings)
    if "weights" in given:
        raise Error(
            f"`load` takes the weights in {weights}. To start from others, use convgen.compile(MODEL, weights=)"
        )
    tensors, saved = read_weights(weights)
    lets = saved.lets if saved else {}
    overrides = {**(saved.settings if saved else {}), **given}
    if path.is_dir():
        definition = read_model(path / run_folder.MODEL, lets=lets, overrides=overrides)
    elif saved:
        definition = parse_model(saved.text, path, lets=lets, overrides=overrides)
    else:
        raise Error(f"{path} has weights but no model. Use convgen.compile(MODEL), then model.load({str(path)!r})")
    if saved:  # the name is part of the generated code, so under its own the model finds its build in the cache
        definition = replace(definition, path=definition.path.with_name(Path(f"{saved.name}.net").name))
    learner = Learner(definition, target, threads, launched_team() if distributed else ALONE)
    model = Model(learner, Provenance(definition.name, definition.text, lets, overrides))
    if "normalize" in given:
        tensors = model._without_scaling(tensors, weights) | learner.read([definition.input_mean, definition.input_std])
    model._take(tensors, f"the weights in {weights}", complete=saved is not None)
    model._take_meaning(saved)
    learner.scaling_is_settled = "normalize" not in given
    if definition.settings.weights and saved and saved.class_labels is None:  # imported, and not yet trained
        model._start = Start(saved.schema, keeps_outputs=True, lacks_scaling=lacks_scaling(learner, saved))
    return model


def _count(name: str, value: object) -> int | None:
    if value is not None and (not isinstance(value, Integral) or int(value) < 0):
        raise Error(f"{name} must be a whole number from 0 up, not {value!r}")
    return None if value is None else int(value)


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path, not {type(path).__name__}")
    return Path(path)


def _weights_file(path: object) -> Path:
    return _path(path) / run_folder.WEIGHTS if _path(path).is_dir() else _path(path)


def _lets(lets: object) -> dict[str, object]:
    if lets is not None and not (isinstance(lets, Mapping) and all(isinstance(name, str) for name in lets)):
        raise Error("`set` takes a dict from the names of `let`s to their values")
    return dict(lets or {})


def _overrides(settings: Mapping[str, object]) -> dict[str, object]:
    """None leaves a setting as the file has it."""
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in settings if name not in known]:
        raise Error(f"unknown setting {unknown[0]!r}: the settings are {', '.join(known)}")
    given = {name: value for name, value in settings.items() if value is not None}
    if given.get("weights") == "":
        raise Error("the weights setting is empty. Give a weights file or a run folder")
    if "weights" in given:
        given["weights"] = settled(_path(given["weights"]))
    return given | {name: settled(given[name]) for name in ("data", "validation") if name in given}
