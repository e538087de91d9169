"""What is saved beside weights, to say which model they belong to and what it learnt from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convgen.data.globs import Globs
from convgen.data.holdout import SampleRecord
from convgen.data.schema import Schema
from convgen.data.sources import absolute_source
from convgen.language import Definition, Settings, parse_model
from convgen.util.console import PLACES


@dataclass(frozen=True)
class Provenance:
    """All that it takes to compile the same model again, and to treat new data as its training data was."""

    name: str
    text: str
    lets: Mapping[str, Any]
    settings: Mapping[str, Any]  # only the overridden ones
    schema: Schema = field(default_factory=Schema)
    class_labels: bool | None = None  # whether it was trained on class numbers, which may decide its loss
    places: Mapping[str, str] = field(default_factory=dict)  # where the paths in `text` led
    samples: SampleRecord | None = field(default_factory=SampleRecord)  # None if it was saved without one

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
        schema = Schema.from_json(json.dumps(fields["schema"])) if "schema" in fields else Schema()
        model = str(fields["name"]), str(fields["text"]), dict(fields["lets"]), dict(fields["settings"])
        places = {name: str(place) for name, place in dict(fields.get("places", {})).items()}
        if samples := fields.get("samples"):
            samples = SampleRecord(**samples | {"unrecorded": tuple(samples["unrecorded"])})
        return Provenance(*model, schema, fields.get("class_labels"), places, samples)


def _plain(value: Any) -> object:
    """NumPy's values and paths, for JSON."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
