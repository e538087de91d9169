"""What a model remembers of its training data."""

import json
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

from convgen.data.readers.images.options import ImageOptions, MaskOptions
from convgen.data.readers.tabular.options import TableOptions
from convgen.errors import Error

VERSION = 2

_Value = TypeVar("_Value")

Resize: TypeAlias = Literal["auto", "crop", "pad", "stretch"]
ClassOrder: TypeAlias = Literal["natural", "text"]
ChannelAxis: TypeAlias = Literal["first", "last"]
Colour: TypeAlias = tuple[int, int, int]
# One class for a sample, several labels, numbers, a class for each pixel, a picture, or the input itself.
Kind: TypeAlias = Literal["classes", "labels", "values", "mask", "image", "input"]


@dataclass(frozen=True)
class Schema:
    """All that is needed to treat new files as the training data was treated. `Schema()` means plain arrays."""

    kind: Kind | None = None  # of the targets
    class_names: tuple[str, ...] = ()  # a single output may tell two classes apart, and a model may have spare outputs
    columns: tuple[str, ...] = ()  # all of a table's; with no header, their numbers
    feature_columns: tuple[str, ...] = ()  # in the order of the input's values: by channel, row and column
    label_columns: tuple[str, ...] = ()
    resize: Resize = "auto"
    palette: tuple[Colour, ...] = ()  # how each class looks in a mask
    pixel_range: tuple[float, float] = (0, 255)  # the targets that stand for black and for white
    target_range: tuple[float, float] | None = None  # the same in the data, from which they are scaled
    group: str | int | None = None  # the column or pattern that names each sample's group
    channel_axis: ChannelAxis | None = None  # of arrays and rows whose shape does not tell
    table: TableOptions = field(default_factory=TableOptions)
    image: ImageOptions = field(default_factory=ImageOptions)
    mask: MaskOptions = field(default_factory=MaskOptions)
    sketch: str = field(default="", compare=False)  # in an export, for `SampleRecord.sketch`
    version: int = VERSION  # weights go on reading their data by the rules that they were trained with

    def output_names(self, count: int) -> tuple[str, ...]:
        """A name for each of `count` classes or outputs: its own, or else its number."""
        names = self.label_columns if self.kind == "values" else self.class_names
        return (*names[:count], *map(str, range(len(names), count)))

    @property
    def is_blank(self) -> bool:
        """The model has read no files."""
        return self in (Schema(), Schema(resize="crop", version=1))

    def upgraded(self) -> "Schema":
        """For a new run from version 1's weights: it keeps their units, but crops and rounds nothing away."""
        if self.version == VERSION:
            return self
        if self.is_blank:
            return Schema()
        resize = "auto" if self.resize == "crop" else self.resize
        image = ImageOptions(white=255, target_white=255 if self.kind == "image" else None)
        return replace(self, resize=resize, image=image, version=VERSION)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Schema":
        try:
            stored = json.loads(text)
            if stored["version"] > VERSION:
                raise Error("the data's description was written by a newer convgen. Upgrade convgen to read it")
            return _from_fields(Schema(), stored)
        except (ValueError, TypeError, KeyError) as error:
            raise Error(f"the data's description is damaged: {error}") from error


def is_named(columns: tuple[str, ...]) -> bool:
    """Whether these are a header's names, and not the numbers that stand in for one."""
    return columns != tuple(map(str, range(len(columns))))


def _from_fields(default: _Value, stored: dict[str, Any]) -> _Value:
    values = {
        name: _from_fields(old, stored[name]) if is_dataclass(old) else _frozen(stored[name])
        for name, old in vars(default).items()
        if name in stored
    }
    return type(default)(**values)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
