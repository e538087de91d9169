"""Checks what callers pass to the Python API."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import TypeAlias

import numpy as np

from convgen.data.arrays import as_numbers, check_finite, described, keyed
from convgen.data.names import listed
from convgen.data.sources import absolute_source, is_hub_name
from convgen.errors import Error
from convgen.graph.network import Array, Variable
from convgen.language import Settings

AnyPath: TypeAlias = str | os.PathLike[str]


def as_count(name: str, value: object) -> int | None:
    if value is not None and (not isinstance(value, Integral) or int(value) < 0):
        raise Error(f"{name} must be a whole number from 0 up, not {value!r}")
    return None if value is None else int(value)


def as_rate(lr: object) -> float | None:
    if lr is not None and not (isinstance(lr, Real) and 0 <= float(lr) < inf):
        raise Error(f"lr must be a number from 0 up, not {lr!r}")
    return None if lr is None else float(lr)


def as_gradients(given: object, variables: Sequence[Variable]) -> dict[Variable, Array]:
    names = {variable.name for variable in variables}
    if not isinstance(given, Mapping):
        raise Error(f"the gradients must be a dict like `parameters()`, not {type(given).__name__}")
    for problem, keys in (("lack", names - set(given)), ("have the unknown", set(given) - names)):
        if keys:
            raise Error(f"the gradients {problem} {listed(sorted(map(str, keys)))}. Key them like `parameters()`")
    gradients = {each: as_numbers(given[each.name], f"the gradient of {each.name}") for each in variables}
    for variable, values in gradients.items():
        if values.shape != variable.shape:
            raise Error(f"the gradient of {variable.name} has shape {values.shape}, but must have {variable.shape}")
        check_finite(values, f"the gradient of {variable.name}")
    return gradients


def as_output_gradients(given: object, outputs: Mapping[str, Array], label: str) -> dict[str, Array]:
    """An output that has none gets zeros."""
    found = {
        name: as_numbers(each, described("the output's gradient", name))
        for name, each in keyed(given, outputs, "the output gradients", label=label, required=()).items()
    }
    for name, values in found.items():
        if values.shape != (shape := outputs[name].shape):
            own = name or "the output"
            raise Error(f"{own}'s gradient has shape {values.shape}, but {own} has {shape}")
    return {name: found[name] if name in found else np.zeros_like(each) for name, each in outputs.items()}


def as_path(path: object) -> Path:
    """`~` means the home folder, as it does for data. An unset variable must not come to mean the working directory."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path, not {type(path).__name__}")
    if path == "":
        raise Error("the path is empty")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own fails on a name like ~$run)


def as_format(wanted: str | None, path: Path) -> str:
    """The format of an export."""
    is_onnx = path.suffix.lower() == ".onnx"
    if wanted is None and path.suffix and not is_onnx and not path.is_dir():
        raise Error(f"{path} is neither a .onnx file nor a folder for C. To use that name, give --format, or `format`")
    if wanted and wanted not in ("onnx", "c"):
        raise Error(f"unknown format {wanted!r}: use onnx or c")
    return wanted or ("onnx" if is_onnx else "c")


def as_overrides(settings: Mapping[str, object]) -> dict[str, object]:
    """None leaves a setting as the file has it."""
    known = [field.name for field in fields(Settings) if field.name != "on"]
    if unknown := [name for name in settings if name not in known]:
        raise Error(f"unknown setting {unknown[0]!r}: the settings are {', '.join(known)}")
    given = {name: value for name, value in settings.items() if value is not None}
    if given.get("weights") == "":
        raise Error("the weights setting is empty. Give a weights file or a run folder")
    if "weights" in given and not is_hub_name(given["weights"]):
        given["weights"] = absolute_source(as_path(given["weights"]))
    return given | {name: absolute_source(given[name]) for name in ("data", "validation") if name in given}


def check_stream(stream: bool, format: str, train: bool, batch: int | None) -> None:
    if stream and (format != "c" or train or batch not in (None, 1)):
        raise Error("a stream is exported as C that takes one reading after another: no ONNX, training or batch")
