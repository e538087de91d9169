"""The Python API: makes a `Model`, from a model file, from what training saved, or from a PyTorch module."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convgen.api.arguments import AnyPath, as_overrides, as_path
from convgen.api.model import Model
from convgen.data.names import listed
from convgen.distributed.process_group import SINGLE_PROCESS, ProcessGroup, launched_world
from convgen.errors import Error, as_error
from convgen.language import Definition, parse_model, read_model
from convgen.runs import run_folder
from convgen.runs.weights import Provenance
from convgen.state.model_state import ModelState
from convgen.training.starting_weights import LoadedWeights

__all__ = ["Model", "compile", "from_torch", "load", "read"]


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
    if set is not None and not (isinstance(set, Mapping) and all(isinstance(name, str) for name in set)):
        raise Error("`set` takes a dict from the names of `let`s to their values")
    world = launched_world() if distributed else SINGLE_PROCESS
    model = read(as_path(path), dict(set or {}), settings, target, threads, world)
    model.take_starting_weights()
    return model


def read(
    path: Path,
    lets: Mapping[str, object],
    settings: Mapping[str, object],
    target: str,
    threads: int | None,
    world: ProcessGroup = SINGLE_PROCESS,
    rounds_on_cpu: bool = True,
) -> Model:
    """`compile` without the `weights` setting's file, which a resumed run does not need."""
    overrides = as_overrides(settings)
    definition = read_model(path, lets=lets, overrides=overrides)
    provenance = replace(Provenance.of(definition, lets, overrides), rounds_on_cpu=rounds_on_cpu)
    return Model(ModelState(definition, target, threads, world, rounds_on_cpu), provenance)


def load(
    path: AnyPath, *, target: str = "auto", threads: int | None = None, distributed: bool = False, **settings: object
) -> Model:
    """Opens a run folder, or a file from `Model.save`. Keywords override the settings that it was saved with."""
    path, overrides = as_path(path), as_overrides(settings)
    if "weights" in overrides:
        raise Error(f"`load` takes the weights in {path}. To start from others, use convgen.compile(MODEL, weights=)")
    if path.suffix == ".net" and not path.is_dir():
        raise Error(f"{path} is a model file, which convgen.compile reads. `load` opens a run folder or saved weights")
    given = LoadedWeights.read(path)
    definition, provenance = _saved_model(path, given.provenance, overrides)
    if given.rounding:
        from convgen.api.int8 import Int8Model

        return Int8Model.of(definition, provenance, given, threads, normalize_was_given="normalize" in overrides)
    world = launched_world() if distributed else SINGLE_PROCESS
    if given.provenance and "precision" not in overrides:
        provenance = replace(provenance, rounds_on_cpu=given.provenance.rounds_on_cpu)
    model = Model(ModelState(definition, target, threads, world, provenance.rounds_on_cpu), provenance)
    model.take_weights(given, normalize_was_given="normalize" in overrides)
    return model


def from_torch(
    module: object, example: object, *, target: str = "auto", threads: int | None = None, **settings: object
) -> Model:
    """A model with copies of a PyTorch module's weights. `example` is a batch, or a tuple or dict of them.

    Keywords override training settings, as in `compile`.
    """
    from convgen.importers.names import named_weights
    from convgen.importers.torch.importer import imported

    overrides, (text, layers) = as_overrides(settings), imported(module, example)
    if "weights" in overrides:
        raise Error("`from_torch` takes the module's own weights. `model.load` gives a model others")
    definition = parse_model(text, Path(f"{type(module).__name__}.net"), overrides=overrides)
    model = Model(ModelState(definition, target, threads), Provenance.of(definition, {}, overrides))
    given = LoadedWeights(named_weights(definition, layers, model.state.precision))
    model.take_weights(given, normalize_was_given="normalize" in overrides)
    return model


def _saved_model(path: Path, saved: Provenance | None, overrides: Mapping[str, Any]) -> tuple[Definition, Provenance]:
    if not saved:
        if not path.is_dir():
            raise Error(f"{path} has weights but no model. Use convgen.compile(MODEL), then model.load({str(path)!r})")
        definition = read_model(path / run_folder.MODEL, overrides=overrides)
        return definition, Provenance.of(definition, {}, overrides)
    stored = listed([name for name in (*saved.lets, *saved.settings) if name not in overrides])
    overrides = {**saved.settings, **overrides}
    with as_error(lambda error: f"{error}" + f"\n  note: {path} stores values for {stored}" * bool(stored), Error):
        if path.is_dir():
            definition = read_model(path / run_folder.MODEL, lets=saved.lets, overrides=overrides)
        else:
            definition = parse_model(saved.text, path, lets=saved.lets, overrides=overrides)
    lost: dict[str, Any] = saved.lost_places(definition.settings)
    definition = replace(
        definition,
        path=definition.path.with_name(Path(f"{saved.name}.net").name),  # under its own name it finds its cached build
        settings=replace(definition.settings, **lost),
    )
    return definition, Provenance.of(definition, saved.lets, {**overrides, **lost})
