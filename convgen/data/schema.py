"""How data is read: what the model file states, what the readers know of a model, and the schema that weights store."""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from math import prod
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args

from convgen.data.suffixes import IMAGE_SUFFIXES, SOUND_SUFFIXES
from convgen.errors import Error
from convgen.layers.arguments import (
    LARGEST,
    ArgType,
    Count,
    Natural,
    Positive,
    UserShape,
    as_text,
    either,
    integer,
    list_of,
    number,
)
from convgen.layers.boxes import BOX_CHANNELS
from convgen.layers.signature import Options
from convgen.util.stored import decoded, stored_fields

VERSION = 2
DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " "}

_Options = TypeVar("_Options", "ImageOptions", "MaskOptions", "WindowOptions")

Decimal: TypeAlias = Literal["point", "comma"]
Files: TypeAlias = Literal["classes", "shards"] | None  # what several tables of one part are
TargetType: TypeAlias = Literal["classes", "probabilities", "values", "boxes"]
Resize: TypeAlias = Literal["auto", "crop", "pad", "stretch"]
Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos"]
INTERPOLATIONS = get_args(Interpolation)
ClassOrder: TypeAlias = Literal["natural", "text"]
ChannelAxis: TypeAlias = Literal["first", "last"]
Orientation: TypeAlias = Literal["shown", "stored"]
Colour: TypeAlias = tuple[int, int, int]
# One class for a sample, several labels, numbers, a class for each pixel, a picture, the input itself, or boxes.
Kind: TypeAlias = Literal["classes", "labels", "values", "mask", "image", "input", "boxes"]


def _colour(value: object) -> tuple[int, ...] | None:
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        return tuple(bytes.fromhex(value[1:]))
    return list_of(integer(0, 255), 3)(value)


Share: TypeAlias = Annotated[float, ArgType("a number above 0, up to 1", number(lambda value: 0 < value <= 1))]
Bands: TypeAlias = Annotated[tuple[int, ...], ArgType("band numbers from 0, such as [0, 1, 2]", list_of(integer(0)))]
Values: TypeAlias = Annotated[tuple[int, ...], ArgType("whole numbers, such as [0, 128]", list_of(integer(-LARGEST)))]
Colours: TypeAlias = Annotated[
    tuple[Colour, ...], ArgType("colours, such as [[0, 0, 0], [128, 0, 0]]", list_of(_colour))
]
Void: TypeAlias = Annotated[
    int | Colour, ArgType("a number, or a colour such as [0, 0, 0]", either(integer(-LARGEST), _colour))
]


@dataclass(frozen=True)
class ImageOptions(Options):
    """The `image` line. None leaves a field to be inferred."""

    white: Positive | None = None  # the value that the model gets for a white pixel
    raw: Literal["all", "deep"] | None = None  # which files keep their numbers: all, or those of more than 8 bits
    file_white: Positive | None = None  # the value that is white in input files of more than 8 bits
    bands: Bands | None = None  # those that the model gets
    transparency: bool | None = None  # whether the band after the grey or the colours is transparency, or data
    pages: Literal["samples", "stacked"] | None = None
    padding: Literal["zeros", "reflect"] | None = None
    shape: UserShape | None = None  # of the image that a flat input holds
    targets: Literal["masks", "images"] | None = None
    target_white: Positive | None = None  # as `white`, for target images
    crop_share: Share | None = None  # of each side, that `resize crop` or `stretch` keeps, as timm's `crop_pct`
    interpolation: Interpolation | None = None


@dataclass(frozen=True)
class MaskOptions(Options):
    """The `mask` line. One of the first four fields is the encoding. With none of them, it is inferred."""

    threshold: Natural | None = None  # values above it are class 1
    numbers: bool | None = None  # greys and palette indices are class numbers
    values: Values | None = None  # each class's grey or index
    colors: Colours | None = None  # each class's colour
    void: Void | None = None  # the value or colour of pixels that the loss ignores
    orientation: Orientation | None = None  # how a mask with no EXIF turn lies on a photo with one

    @property
    def has_encoding(self) -> bool:
        return self.threshold is not None or bool(self.numbers or self.values or self.colors)

    @property
    def ignore(self) -> int | None:
        """The label of void pixels, which the loss ignores unless it states another."""
        return None if self.void is None else 255


def combined(stated: _Options, known: _Options) -> _Options:
    """What the model file states comes before what was stored with the weights."""
    return replace(known, **{name: value for name, value in vars(stated).items() if value is not None})


def _encoding(value: object) -> str | None:
    try:
        "".encode(name := as_text(value) or "?")
    except (LookupError, ValueError):
        return None
    return codecs.lookup(name).name


def _delimiter(value: object) -> str | None:
    text = as_text(value) or ""
    mark = DELIMITER_NAMES.get(text.lower(), text.replace("\\t", "\t"))
    return mark if len(mark) == 1 and not mark.isalnum() and mark not in '".+-\r\n' else None


@dataclass(frozen=True)
class TableOptions(Options):
    """The `table` line. None leaves a field to be inferred."""

    header: bool | None = None
    decimal: Decimal | None = None
    delimiter: Annotated[str, ArgType('comma, semicolon, tab, space or a mark such as "|"', _delimiter)] | None = None
    encoding: Annotated[str, ArgType('an encoding such as cp1251 or "utf-8"', _encoding)] | None = None
    sheet: Annotated[str, ArgType("a sheet's name", as_text)] | None = None
    files: Files = None


@dataclass(frozen=True)
class WindowOptions(Options):
    """The `window` line, which cuts a log into samples. In a schema, one with no stride means no log."""

    stride: Count | None = None  # in readings
    time: Annotated[str | int, ArgType("a column's name or number", either(as_text, integer(-LARGEST)))] | None = None
    gap: Positive | None = None  # a longer step from one time to the next is a gap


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
    window: WindowOptions = field(default_factory=WindowOptions)
    time_step: float | None = None  # the usual one in a log
    sketch: str = field(default="", compare=False)  # in an export, for `SampleRecord.sketch`
    version: int = VERSION  # weights go on reading their data by the rules that they were trained with
    named: tuple[tuple[str, "Schema"], ...] = ()  # those of several inputs and outputs; the rest is the first output's

    def of(self, name: str) -> "Schema":
        """That of one input or output. One that has none, as behind a pretrained backbone, reads images alike."""
        if not name:
            return replace(self, named=()) if self.named else self
        return dict(self.named).get(name) or Schema(resize=self.resize, image=self.image, version=self.version)

    def output_names(self, count: int) -> tuple[str, ...]:
        """A name for each of `count` classes or outputs: its own, or else its number."""
        names = self.label_columns if self.kind == "values" else self.class_names
        return (*names[:count], *map(str, range(len(names), count)))

    @property
    def has_class_labels(self) -> bool:
        """One for each sample, or for each reading of a log. Masks number their classes as they are read."""
        return self.kind == "classes" or (self.kind == "mask" and bool(self.window.stride))

    @property
    def is_blank(self) -> bool:
        """The model has read no files."""
        return self in (Schema(), Schema(resize="crop", version=1))

    def upgraded(self) -> "Schema":
        """The schema of a new run from version 1's weights: it keeps their units, but crops and rounds nothing away."""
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
        with stored_fields(text, "the metadata", VERSION) as fields:
            return decoded(Schema, fields)


def is_named(columns: tuple[str, ...]) -> bool:
    """Whether these are a header's names, and not the numbers that stand in for one."""
    return columns != tuple(map(str, range(len(columns))))


class Unlabelled(Error):
    """The samples have no targets, like the test part of a competition's data."""


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """What the model file states about its data. That comes before a stored `Schema`, which comes before inference."""

    label: tuple[str | int, ...] = ()  # a table's columns, by name or by number
    drop: tuple[str | int, ...] = ()
    features: tuple[str | int, ...] = ()
    group: str | int | None = None
    window: WindowOptions | None = None
    class_names: tuple[str, ...] = ()
    class_order: ClassOrder | None = None
    channel_axis: ChannelAxis | None = None
    target_range: tuple[float, float] | None = None
    box_orientation: Orientation | None = None
    table: TableOptions = field(default_factory=TableOptions)
    image: ImageOptions = field(default_factory=ImageOptions)
    mask: MaskOptions = field(default_factory=MaskOptions)


@dataclass(frozen=True)
class ModelSpec(DataSettings):
    """What the readers must know of a model."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    target_type: TargetType = "values"  # values may be classes too
    pixel_range: tuple[float, float] = (0, 255)  # what the last layer can make of black and white
    ignore: int | None = None
    resize: Resize = "auto"
    precision: str = "float32"
    known: Schema | None = None  # of the data that the model learnt from
    input_mean: tuple[float, ...] | None = None  # where `normalize` gives numbers, which tell the inputs' units
    is_imported: bool = False  # another tool trained the weights
    lacks_scaling: bool = False  # imported weights that are about to run on pixels in units that nobody has stated
    output_timing: tuple[int, int] | None = None  # a causal map's first column is for this reading, and its hop
    named_images: tuple[str, ...] = ()  # by `images=`: a table's inputs are looked up among these alone
    rate: int | None = None  # of an input that is sound
    stride: int | None = None  # the samples between the windows of a recording that `predict` gives results for
    # Of several inputs and several outputs, by name. The other fields are for the first output, and its `input_name`.
    inputs: tuple[tuple[str, "ModelSpec"], ...] = ()
    outputs: tuple[tuple[str, "ModelSpec"], ...] = ()
    input_name: str = ""  # the input that an output lies on
    output_name: str = ""  # what the model file calls the output, even a sole one
    needs_targets: bool = True

    def of(self, name: str) -> "ModelSpec":
        """For reading one input or output."""
        return (
            dict(self.inputs + self.outputs)[name]
            if name
            else replace(self, inputs=(), outputs=(), known=self.known and self.known.of(""))
        )

    @property
    def has_several(self) -> bool:
        return bool(self.inputs or self.outputs)

    @property
    def each_input(self) -> dict[str, "ModelSpec"]:
        return dict(self.inputs) or {"": self.of("")}

    @property
    def each_output(self) -> dict[str, "ModelSpec"]:
        return dict(self.outputs) or {"": self.of("")}

    def changed(self, **values: Any) -> "ModelSpec":
        """With these values for every input and output."""
        return self._with_each(lambda _, spec: replace(spec, **values))

    def knowing(self, known: Schema) -> "ModelSpec":
        return replace(self._with_each(lambda name, spec: replace(spec, known=known.of(name))), known=known)

    def for_output(self, name: str, spec: "ModelSpec") -> "ModelSpec":
        """With `spec` for one output."""
        if not name:
            return replace(spec, inputs=self.inputs)
        return replace(self, outputs=tuple((dict(self.outputs) | {name: spec}).items()))

    def _with_each(self, change: Callable[[str, "ModelSpec"], "ModelSpec"]) -> "ModelSpec":
        inputs, outputs = (
            tuple((name, change(name, each)) for name, each in side) for side in (self.inputs, self.outputs)
        )
        return replace(change("", self), inputs=inputs, outputs=outputs)

    @property
    def schema(self) -> Schema:
        return self.known or Schema()

    @property
    def classes(self) -> int:
        """How many classes the model can tell apart."""
        return self.output_shape[0] - BOX_CHANNELS if self.target_type == "boxes" else max(2, self.output_shape[0])

    @property
    def takes_images(self) -> bool:
        """Whether the input has channels, rows and columns."""
        return len(self.input_shape) == 3

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the files that hold one sample each."""
        return SOUND_SUFFIXES if self.rate else IMAGE_SUFFIXES

    @property
    def file_kind(self) -> str:
        return "recording" if self.rate else "image"

    def is_sample_file(self, path: object) -> bool:
        return str(path).lower().endswith(self.suffixes)

    @property
    def takes_volumes(self) -> bool:
        return len(self.input_shape) == 4

    @property
    def gives_map(self) -> bool:
        return prod(self.output_shape[1:]) > 1

    @property
    def gives_image(self) -> bool:
        """Whether the output is a map with channels, rows and columns."""
        return len(self.output_shape) == 3 and self.gives_map

    @property
    def may_be_autoencoder(self) -> bool:
        shapes = self.input_shape, self.output_shape
        alike = shapes[0] == shapes[1] or (prod(shapes[0]) == prod(shapes[1]) > 1 and 1 in map(len, shapes))
        return (
            alike
            and self.target_type not in ("classes", "boxes")
            and not self.label
            and self.schema.kind in (None, "input")
        )


def sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "single numbers"
