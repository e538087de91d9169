"""What a model remembers of its training data."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, TypeAlias

from convgen.errors import Error

VERSION = 1

Resize: TypeAlias = Literal["crop", "stretch"]
Colour: TypeAlias = tuple[int, int, int]
# One class for a sample, several labels, numbers, a class for each pixel, a picture, or the input itself.
Kind: TypeAlias = Literal["classes", "labels", "values", "mask", "image", "input"]


@dataclass(frozen=True)
class Schema:
    """All that is needed to treat new files as the training data was treated. `Schema()` means plain arrays."""

    kind: Kind | None = None  # of the targets
    class_names: tuple[str, ...] = ()  # a single output may tell two classes apart, and a model may have spare outputs
    columns: tuple[str, ...] = ()  # all of a table's; with no header, their numbers
    feature_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    resize: Resize = "crop"
    palette: tuple[Colour, ...] = ()  # how each class looks in a mask
    pixel_range: tuple[float, float] = (0, 255)  # the targets that stand for black and for white

    def output_names(self, count: int) -> tuple[str, ...]:
        """A name for each of `count` classes or outputs: its own, or else its number."""
        names = self.label_columns if self.kind == "values" else self.class_names
        return (*names[:count], *map(str, range(len(names), count)))

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})

    @staticmethod
    def from_json(text: str) -> "Schema":
        try:
            stored = json.loads(text)
            if stored["version"] > VERSION:
                raise Error("the data's description was written by a newer convgen. Upgrade convgen to read it")
            return Schema(**{each.name: _frozen(stored[each.name]) for each in fields(Schema) if each.name in stored})
        except (ValueError, TypeError, KeyError) as error:
            raise Error(f"the data's description is damaged: {error}") from error


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
