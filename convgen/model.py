"""The Python API."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import TypeAlias

from numpy.typing import ArrayLike

from convgen.data.arrays import as_inputs
from convgen.data.sources import Source, settled
from convgen.errors import Error
from convgen.language import Definition, Settings, parse_model, read_model
from convgen.runtime.engine import Array
from convgen.training import run_folder
from convgen.training.console import BAR_STYLE
from convgen.training.learner import Learner
from convgen.training.preparation import checked_split, evaluation_split, gather
from convgen.training.trainer import Trainer
from convgen.training.weights import Provenance, match_weights, read_weights, write_weights

AnyPath: TypeAlias = str | os.PathLike[str]
Metrics: TypeAlias = dict[str, float | None]


class Model:
    """A network and its weights; see `compile` and `load`. Calls from several threads take turns."""

    def __init__(self, learner: Learner, provenance: Provenance) -> None:
        self._learner = learner
        self._provenance = provenance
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
        return self._provenance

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

    def save(self, path: AnyPath) -> None:
        """Writes a .safetensors file, which is all that `convgen.load` needs."""
        write_weights(_path(path), self.tensors(), self._provenance)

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
            task, split = checked_split(self._learner, evaluation_split(self._learner, data, "the arrays"))
            tally = self._learner.evaluate(task, split.inputs, split.targets)
        return {"loss": tally.loss, "accuracy": tally.accuracy}

    def fit(
        self,
        data: Source | None = None,
        *,
        validation: Source | None = None,
        epochs: int | None = None,
        out: AnyPath | None = None,
        overwrite: bool = False,
        progress: bool = True,
    ) -> list[Metrics]:
        """Trains on a pair of arrays or a data set, and gives each epoch's metrics. `out` is a run folder to write."""
        from tqdm import tqdm

        with self.trainer(data, validation=validation, epochs=epochs, out=out, overwrite=overwrite) as trainer:
            for epoch in trainer.epochs():
                order = trainer.shuffled()
                with tqdm(desc=f"epoch {epoch}", total=len(order), disable=not progress, **BAR_STYLE) as bar:
                    for samples in trainer.slices(order):
                        bar.set_postfix_str(str(trainer.run(samples)), refresh=False)
                        bar.update(len(samples))
                result = trainer.finish_epoch()
                if progress:
                    print(result, flush=True)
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
    ) -> Iterator[Trainer]:
        """`fit` without its loop, for one of your own like that in the generated train.py."""
        if epochs is None:
            epochs = self.definition.settings.epochs
        if not isinstance(epochs, Integral) or epochs < 0:
            raise Error(f"epochs must be a whole number from 0 up, not {epochs!r}")
        with self._lock, ExitStack() as stack:
            material, folder = gather(self._learner, data, validation), None
            if out is not None:
                folder = run_folder.RunFolder(_path(out), self.definition, self._provenance, overwrite=overwrite)
                stack.enter_context(closing(folder))
            yield stack.enter_context(Trainer(self._learner, material, int(epochs), folder))

    def _take(self, tensors: Mapping[str, object], source: str, *, complete: bool) -> None:
        learner = self._learner
        required = {variable.name for variable in (learner.saved_variables if complete else learner.trainable)}
        values = match_weights(tensors, learner.saved_variables, required, source)
        with self._lock:
            learner.write(values)
            learner.restart_optimizer()
            learner.scaling_is_settled = True


def compile(
    path: AnyPath,
    *,
    target: str = "auto",
    threads: int | None = None,
    set: Mapping[str, object] | None = None,
    **settings: object,
) -> Model:
    """Reads a model file. The code is generated and built, or found in the cache, when it first runs.

    `set` overrides `let`s, and other keywords override training settings: `batch=64`, `optimizer="sgd lr=0.1"`.
    """
    lets, overrides = _lets(set), _overrides(settings)
    definition = read_model(_path(path), lets=lets, overrides=overrides)
    return Model(Learner(definition, target, threads), Provenance(definition.name, definition.text, lets, overrides))


def load(path: AnyPath, *, target: str = "auto", threads: int | None = None, **settings: object) -> Model:
    """Opens a run folder, or a file from `Model.save`. Keywords override the settings that it was saved with."""
    path, weights = _path(path), _weights_file(path)
    tensors, saved = read_weights(weights)
    lets = saved.lets if saved else {}
    overrides = {**(saved.settings if saved else {}), **_overrides(settings)}
    if path.is_dir():
        definition = read_model(path / run_folder.MODEL, lets=lets, overrides=overrides)
    elif saved:
        definition = parse_model(saved.text, path, lets=lets, overrides=overrides)
    else:
        raise Error(f"{path} has weights but no model. Use convgen.compile(MODEL), then model.load({str(path)!r})")
    if saved:  # the name is part of the generated code, so under its own the model finds its build in the cache
        definition = replace(definition, path=definition.path.with_name(Path(f"{saved.name}.net").name))
    model = Model(Learner(definition, target, threads), Provenance(definition.name, definition.text, lets, overrides))
    model._take(tensors, f"the weights in {weights}", complete=saved is not None)
    return model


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
    return given | {name: settled(given[name]) for name in ("data", "validation") if name in given}
