"""Weights files: safetensors in PyTorch's layouts, with metadata on their model and on what it learnt from."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from convgen.data.arrays import as_numbers
from convgen.data.globs import Globs
from convgen.data.holdout import SampleRecord
from convgen.data.names import listed
from convgen.data.schema import VERSION as SCHEMA_VERSION
from convgen.data.schema import Schema
from convgen.data.sources import absolute_source
from convgen.errors import Error, as_error
from convgen.graph.named import Named
from convgen.graph.network import Variable
from convgen.language import Definition, Settings, parse_model
from convgen.runtime.engine import Array
from convgen.util.console import PLACES
from convgen.util.files import atomic_output
from convgen.util.stored import decoded, stored_fields, versioned

FORMAT_VERSION = 1
_METADATA_KEY = "convgen"
_PICKLES = (".pt", ".pth", ".ckpt", ".bin")


@dataclass(frozen=True)
class Provenance:
    """All that it takes to compile the same model again, and to treat new data as its training data was."""

    name: str
    text: str
    lets: Mapping[str, Any]
    settings: Mapping[str, Any]  # only the overridden ones
    schema: Schema = field(default_factory=Schema)
    class_labels: Named[bool | None] = None  # whether it was trained on class numbers, which may decide its loss
    places: Mapping[str, str] = field(default_factory=dict)  # where the paths in `text` led
    samples: SampleRecord | None = field(default_factory=SampleRecord)  # None if it was saved without one
    rounds_on_cpu: bool = True  # False if it was saved when a CPU ran `precision bfloat16` as float32

    @staticmethod
    def of(definition: Definition, lets: Mapping[str, Any], overrides: Mapping[str, Any]) -> "Provenance":
        paths = {name: getattr(definition.settings, name) for name in PLACES if name not in overrides}
        places = {name: absolute_source(path) for name, path in paths.items() if isinstance(path, Path | Globs)}
        return Provenance(definition.name, definition.text, lets, overrides, places=places)

    def definition(self, path: Path) -> Definition:
        """The model, as if its file were at `path`."""
        return parse_model(self.text, path, lets=self.lets, overrides=self.settings)

    def place(self, name: str) -> str | None:
        """The absolute path that the `data`, `validation` or `weights` setting had, as an option or in the file."""
        place: str | None = self.settings.get(name, self.places.get(name))
        return place

    def lost_places(self, settings: Settings) -> dict[str, str]:
        """The stored absolute paths of settings whose relative ones broke when the model file was moved."""
        return {
            name: place
            for name, place in self.places.items()
            if isinstance(path := getattr(settings, name, None), Path | Globs)
            and not path.exists()
            and (Globs.parse(place) or Path(place)).exists()
        }

    def to_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(json.dumps(vars(self) | {"schema": None, "samples": None}, default=_plain))
        return fields | {"schema": json.loads(self.schema.to_json()), "samples": self.samples and vars(self.samples)}

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Provenance":
        if "schema" in fields:
            versioned(fields["schema"], SCHEMA_VERSION)
        provenance = decoded(Provenance, {"samples": None, "rounds_on_cpu": False, **fields})
        for name in PLACES:
            decoded(str | None, provenance.settings.get(name))
        return provenance


def _plain(value: Any) -> object:
    """NumPy's values and paths, for JSON."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_weights(path: Path, tensors: dict[str, Array], provenance: Provenance) -> None:
    write_tensors(path, tensors, _METADATA_KEY, {"version": FORMAT_VERSION, **provenance.to_fields()})


def read_weights(path: Path) -> tuple[dict[str, Array], Provenance | None]:
    """A file from another tool has no provenance."""
    tensors, metadata = read_tensors(path, _METADATA_KEY)
    if metadata is None:
        return tensors, None
    with stored_fields(metadata, path, FORMAT_VERSION) as fields:
        return tensors, Provenance.from_fields(fields)


def write_tensors(path: Path, tensors: dict[str, Array], key: str, metadata: Mapping[str, object]) -> None:
    """The metadata has a single key, as safetensors writes several in a random order."""
    with atomic_output(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would let only the owner read it
        with as_error(lambda error: f"cannot write {path}: {str(error).rpartition('error: ')[2]}", SafetensorError):
            safetensors.numpy.save_file(tensors, draft, {key: json.dumps(metadata, sort_keys=True)})
        draft.chmod(mode)


def read_tensors(path: Path, key: str, *, metadata_only: bool = False) -> tuple[dict[str, Array], str | None]:
    try:
        with safe_open(path, "numpy") as file:
            names = [] if metadata_only else file.offset_keys()
            return {name: file.get_tensor(name) for name in names}, (file.metadata() or {}).get(key)
    except OSError as error:
        raise Error(f"cannot read weights from {path}: {error}") from error
    except SafetensorError as error:
        if path.suffix.lower() in _PICKLES:
            hint = 'save_file(model.state_dict(), "model.safetensors") from safetensors.torch, or export to ONNX'
            raise Error(f"{path} is not a safetensors file, and nothing is ever unpickled. Use {hint}") from error
        raise Error(f"{path} is cut short, damaged or not a safetensors file ({error})") from error
    except (TypeError, AttributeError) as error:
        raise Error(f"{path} holds a type that NumPy lacks ({error}). Save the weights as float32") from error


def match_weights(
    given: Mapping[str, object], variables: Sequence[Variable], required: Collection[str], source: str
) -> dict[Variable, Array]:
    """Pairs each given tensor with its variable, or refuses them all."""
    by_name = {variable.name: variable for variable in variables}
    # PyTorch's batch norm saves a counter that has no bearing on its results.
    names = [name for name in given if not str(name).endswith(".num_batches_tracked")]
    problems = []
    if missing := [name for name in by_name if name in required and name not in given]:
        problems.append(f"they lack {listed(missing)}")
    if unknown := [str(name) for name in names if name not in by_name]:
        problems.append(f"the model has no {listed(unknown)}")
    values = {variable: as_numbers(given[name], name) for name, variable in by_name.items() if name in given}
    if misfits := [variable for variable, value in values.items() if value.shape != variable.shape]:
        first = misfits[0]
        problems.append(f"{first.name} has shape {values[first].shape}, but the model needs {first.shape}")
    if problems:
        raise Error(f"{source} do not fit this model: {'; '.join(problems)}")
    return values


def first_non_finite(tensors: Iterable[tuple[str, Array]]) -> str:
    """The name of the first tensor with a NaN or an infinity, if any."""
    return next((name for name, values in tensors if not np.isfinite(values).all()), "")
