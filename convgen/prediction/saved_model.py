"""Loads the model and weights that a command names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import Any

from convgen.api import Model, compile, load
from convgen.data.arrays import as_numbers
from convgen.data.schema import ModelSpec, Schema
from convgen.errors import Error, as_error
from convgen.language import Definition, read_model
from convgen.runs.history import metrics_in
from convgen.runs.run_folder import BEST, METRICS, MODEL, WEIGHTS
from convgen.runs.weights import match_weights
from convgen.state.model_spec import spec_of
from convgen.training.starting_weights import LoadedWeights
from convgen.util.stored import DAMAGE


@dataclass(frozen=True)
class SavedModel:
    model: Model
    weights: Path | None  # None for a model that needs none, or has them from the hub
    folder: Path | None  # the run, if the weights are part of one
    full_schema: Schema | None = None  # the weights' schema, if the model stops before their last layers

    @property
    def spec(self) -> ModelSpec:
        """What the data readers need to read new inputs."""
        spec = spec_of(self.model.state, self.full_schema or self.model.schema)
        if not self.full_schema:
            return spec
        # The shape of an embedding says nothing of how the inputs were read.
        outputs = len(self.full_schema.class_names or self.full_schema.label_columns) or 1
        resize = self.model.definition.settings.resize or self.full_schema.resize
        return replace(spec, output_shape=(outputs,), resize=resize)


def open_model(
    path: Path, *, best: bool, target: str, threads: int | None, lets: Mapping[str, str], **settings: Any
) -> SavedModel:
    """`path` is a run folder, a weights file, or a model file that needs no training. `settings` override its own."""
    if not path.exists():
        raise Error(f"there is no run, weights file or model at {path}")
    is_in_run = path.name in (MODEL, WEIGHTS, BEST) and all(path.with_name(n).is_file() for n in (MODEL, WEIGHTS))
    is_in_run &= not (lets and path.name == MODEL)  # such as an import with another `shape`
    folder = path if path.is_dir() else path.parent if is_in_run else None
    if best and not folder:
        raise Error(f"--best needs a run folder, and {path} is none")
    if lets and (folder or path.suffix == ".safetensors"):
        raise Error(f"--set is for a model file: the weights in {path} belong to the values that they were saved with")
    options = {"target": target, "threads": threads, **settings}
    if folder:
        return _open_run(folder, best or path.name == BEST, options)
    if path.suffix == ".safetensors":
        return SavedModel(load(path, **options), path, None)
    if path.suffix.lower() == ".onnx":
        raise Error(f"make a run folder of {path} first, with `convgen import`")
    definition = read_model(path, lets=lets)
    if definition.settings.weights:
        return _open_with_weights(definition, definition.settings.weights, {**options, "set": lets})
    model = compile(path, set=lets, **options)
    if model.state.trainable:
        raise Error(f"{path} is not trained. Give the run folder that `convgen train` writes, or add a `weights` line")
    return SavedModel(model, None, None)


def _open_with_weights(definition: Definition, weights: Path | str, options: Mapping[str, Any]) -> SavedModel:
    """The model may stop before the weights' last layers, for embeddings. Each of its layers must have weights."""
    given = LoadedWeights.read(weights).named_for(definition)
    path = weights if isinstance(weights, Path) else None
    later = _later_layers(definition, given)
    model = compile(definition.path, **options, loss="mse" if later else None)  # a classifier's loss adds a softmax
    state, schema = model.state, given.schema
    used = {name: tensor for name, tensor in given.tensors.items() if _layer_of(name) not in later}
    match_weights(used, state.saved_variables, {each.name for each in state.trainable}, given.source)
    if not later:
        return SavedModel(model, path, None)
    values = replace(schema, kind="values", class_names=(), label_columns=(), palette=())
    return SavedModel(Model(state, replace(model.provenance, schema=values)), path, None, schema)


def _later_layers(definition: Definition, given: LoadedWeights) -> set[str]:
    """The weights' layers that follow the model's last. Layers missing from the model's middle are not included."""
    own = {_layer_of(variable.name) for variable in definition.variables}
    unused = {_layer_of(name) for name in given.tensors} - own
    if not unused or definition.has_several:
        return set()
    if given.provenance:
        names = [layer.name for layer in given.provenance.definition(definition.path).layers]
        return {*takewhile(lambda name: name not in own, reversed(names))} & unused
    # Other tools store no layer order. A head has only kernels and biases, and one kernel reads the model's output.
    shapes = {name: as_numbers(tensor, name).shape for name, tensor in given.tensors.items()}
    kernels = {_layer_of(name): shape for name, shape in shapes.items() if len(shape) > 1}
    widths = definition.output_shape[0], prod(definition.output_shape)
    return unused if unused <= kernels.keys() and any(kernels[name][1] in widths for name in unused) else set()


def _layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0].removesuffix(".depthwise").removesuffix(".pointwise")


def _open_run(folder: Path, best: bool, options: Mapping[str, Any]) -> SavedModel:
    if not (folder / WEIGHTS).is_file():
        inner = min(folder.glob(f"*/{WEIGHTS}"), default=None)
        raise Error(f"{folder} is no run folder, as it has no {WEIGHTS}" + (f". Try {inner.parent}" if inner else ""))
    if best and not (folder / BEST).is_file():
        raise Error(f"{folder} has no best weights ({BEST}). Leave out --best to use the latest")
    model = load(folder, **options)
    if best:
        model.load(folder / BEST)
    return SavedModel(model, folder / (BEST if best else WEIGHTS), folder)


def read_history(folder: Path | None) -> list[dict[str, float | None]]:
    """A run's metrics by epoch. An incomplete last line is skipped."""
    if not folder or not (folder / METRICS).is_file():
        return []
    *lines, last = (folder / METRICS).read_bytes().split(b"\n")
    with as_error(lambda error: f"{folder / METRICS} is damaged ({error}). Mend or remove it", *DAMAGE):
        return [metrics_in(line) for line in [*lines, last * last.rstrip().endswith(b"}")] if line.strip()]
