"""Finds the weights that a command is to use."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from convgen.errors import Error
from convgen.model import Model, compile, load
from convgen.training.loading import Given
from convgen.training.run_folder import BEST, METRICS, MODEL, WEIGHTS
from convgen.training.weights import match_weights


@dataclass(frozen=True)
class Opened:
    model: Model
    weights: Path | None  # None for a model that needs none
    folder: Path | None  # the run, if the weights are part of one


def open_model(path: Path, *, best: bool, target: str, threads: int | None, lets: Mapping[str, str]) -> Opened:
    """`path` is a run folder, a weights file, or a model file that needs no training."""
    if not path.exists():
        raise Error(f"there is no run, weights file or model at {path}")
    is_in_run = path.name in (MODEL, WEIGHTS, BEST) and all(path.with_name(n).is_file() for n in (MODEL, WEIGHTS))
    folder = path if path.is_dir() else path.parent if is_in_run else None
    if best and not folder:
        raise Error(f"--best needs a run folder, and {path} is none")
    if lets and (folder or path.suffix == ".safetensors"):
        raise Error(f"--set is for a model file: the weights in {path} belong to the values that they were saved with")
    if folder:
        return _open_run(folder, best or path.name == BEST, target, threads)
    if path.suffix == ".safetensors":
        return Opened(load(path, target=target, threads=threads), path, None)
    if path.suffix.lower() == ".onnx":
        raise Error(f"make a run folder of {path} first, with `convgen import`")
    model = compile(path, target=target, threads=threads, set=lets)
    if weights := model.definition.settings.weights:
        given, learner = Given.read(weights), model.learner  # a last layer that started afresh would predict noise
        match_weights(given.tensors, learner.saved_variables, {each.name for each in learner.trainable}, given.source)
    elif model.learner.trainable:
        raise Error(f"{path} is not trained. Give the run folder that `convgen train` writes, or add a `weights` line")
    return Opened(model, weights, None)


def _open_run(folder: Path, best: bool, target: str, threads: int | None) -> Opened:
    if not (folder / WEIGHTS).is_file():
        inner = min(folder.glob(f"*/{WEIGHTS}"), default=None)
        raise Error(f"{folder} is no run folder, as it has no {WEIGHTS}" + (f". Try {inner.parent}" if inner else ""))
    if best and not (folder / BEST).is_file():
        raise Error(f"{folder} has no best weights ({BEST}). Leave out --best to use the latest")
    model = load(folder, target=target, threads=threads)
    if best:
        model.load(folder / BEST)
    return Opened(model, folder / (BEST if best else WEIGHTS), folder)


def history_of(folder: Path | None) -> list[dict[str, float | None]]:
    """A run's metrics by epoch. A last line that is still being written is left out."""
    if not folder or not (folder / METRICS).is_file():
        return []
    *lines, last = (folder / METRICS).read_bytes().split(b"\n")
    try:
        history = [dict(json.loads(line)) for line in [*lines, last * last.rstrip().endswith(b"}")] if line.strip()]
    except (ValueError, TypeError) as error:
        raise Error(f"{folder / METRICS} is damaged ({error}). Mend or remove it") from error
    return [{name: value for name, value in line.items() if isinstance(value, int | float | None)} for line in history]
