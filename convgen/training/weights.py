"""Weights files: safetensors in PyTorch's layouts, with a note of the model that they belong to."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from convgen.data.arrays import as_numbers
from convgen.errors import Error
from convgen.graph.network import Variable
from convgen.runtime.engine import Array
from convgen.training.files import write_atomically

FORMAT_VERSION = 1
_NOTE_KEY = "convgen"  # a single key, as safetensors writes several in a random order
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Provenance:
    """All that it takes to compile the same model again."""

    name: str
    text: str
    lets: Mapping[str, Any]
    settings: Mapping[str, Any]


def write_weights(path: Path, tensors: dict[str, Array], provenance: Provenance) -> None:
    note = json.dumps({"version": FORMAT_VERSION, **asdict(provenance)}, default=_plain)
    write_atomically(path, safetensors.numpy.save(tensors, {_NOTE_KEY: note}))


def read_weights(path: Path) -> tuple[dict[str, Array], Provenance | None]:
    """A file from another tool has no provenance."""
    try:
        with safe_open(path, "numpy") as file:
            note = (file.metadata() or {}).get(_NOTE_KEY)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except OSError as error:
        raise Error(f"cannot read weights from {path}: {error}") from error
    except SafetensorError as error:
        raise Error(f"{path} is cut short, damaged or not a safetensors file ({error})") from error
    except (TypeError, AttributeError) as error:
        raise Error(f"{path} holds a type that NumPy lacks ({error}). Save the weights as float32") from error
    return tensors, None if note is None else _provenance(note, path)


def match_weights(
    given: Mapping[str, object], variables: Sequence[Variable], required: Collection[str], source: str
) -> dict[Variable, Array]:
    """Pairs each given tensor with its variable, or refuses them all."""
    by_name = {variable.name: variable for variable in variables}
    # PyTorch's batch norm saves a counter that has no bearing on its results.
    names = [name for name in given if not str(name).endswith(".num_batches_tracked")]
    problems = []
    if missing := [name for name in by_name if name in required and name not in given]:
        problems.append(f"they lack {_listed(missing)}")
    if unknown := [str(name) for name in names if name not in by_name]:
        problems.append(f"the model has no {_listed(unknown)}")
    values = {variable: as_numbers(given[name], name) for name, variable in by_name.items() if name in given}
    if misfits := [variable for variable, value in values.items() if value.shape != variable.shape]:
        first = misfits[0]
        problems.append(f"{first.name} has shape {values[first].shape}, but the model needs {first.shape}")
    if problems:
        raise Error(f"{source} do not fit this model: {'; '.join(problems)}")
    return values


def _provenance(note: str, path: Path) -> Provenance:
    try:
        fields = json.loads(note)
        if fields["version"] > FORMAT_VERSION:
            raise Error(f"{path} has format version {fields['version']}, from a newer convgen. Upgrade to read it")
        return Provenance(str(fields["name"]), str(fields["text"]), dict(fields["lets"]), dict(fields["settings"]))
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the description of the model in {path} is damaged") from error


def _plain(value: Any) -> object:
    """NumPy's values and paths, for JSON."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
