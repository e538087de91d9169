"""The settings of the `train` section. As with layers, each line is a function whose signature is its syntax."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from convgen.data.globs import Globs
from convgen.data.schema import (
    ChannelAxis,
    ClassOrder,
    DataSettings,
    ImageOptions,
    MaskOptions,
    Orientation,
    Resize,
    TableOptions,
    WindowOptions,
)
from convgen.data.sources import is_hub_name
from convgen.graph.network import Optimizer
from convgen.layers import OPTIMIZERS, SCHEDULES
from convgen.layers.arguments import (
    LARGEST,
    ArgType,
    Count,
    Natural,
    Number,
    Positive,
    StatementError,
    Symbol,
    as_text,
    either,
    integer,
    number,
    one_or_more,
    positive,
)
from convgen.layers.context import Value
from convgen.layers.ensembling import Direction, Ensemble
from convgen.layers.initializers import Initializer, Scheme
from convgen.layers.losses import LossChoice
from convgen.layers.optimizers import Averaging, Decay, OptimizerChoice, accumulating, averaged
from convgen.layers.schedules import Schedule
from convgen.layers.signature import Call, Registry, Signature

Precision: TypeAlias = Literal["auto", "float32", "float64", "bfloat16"]
Metric: TypeAlias = Annotated[str, ArgType("a metric's name, such as val_loss", as_text)]
Period: TypeAlias = Annotated[int, ArgType("a whole number from 1 to a million", integer(1, 10**6))]
SETTINGS = Registry()
# The settings that take `on=`, with what it names.
TAKES_ON = {
    **dict.fromkeys(("features", "normalize", "resize", "image"), ("input",)),
    **dict.fromkeys(("loss", "label", "class_names", "class_order", "target_range", "mask"), ("output",)),
    "channel_axis": ("input", "output"),
}


@dataclass(frozen=True)
class Scaling:
    """`(x - mean) / std` for each input channel. A single value applies to all channels."""

    learn: bool = False  # from the training data
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


_IMAGENET = Scaling(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))  # for pixels from 0 to 255


@dataclass(frozen=True)
class Freeze:
    until: str | None  # a layer or a block's call; None for all but the last layer with weights


@dataclass(frozen=True)
class Settings(DataSettings):
    data: str | Path | Globs | None = None  # a data set's name, or a path relative to the working directory
    validation: str | Path | Globs | None = None
    resize: Resize | None = None
    batch: int = 32
    epochs: int = 10
    seed: int = 0
    clip: float | None = None
    patience: int | None = None
    weights: Path | str | None = None  # a string is a name on the hub
    freeze: Freeze | None = None
    augment: tuple[Call, ...] = ()
    normalize: Scaling = field(default_factory=lambda: Scaling(learn=True))
    precision: Precision = "auto"
    init: Initializer = field(default_factory=Initializer)
    loss: LossChoice | None = None
    optimizer: OptimizerChoice = field(default_factory=lambda: OptimizerChoice.with_defaults(OPTIMIZERS["adam"]))
    schedule: Schedule = field(default_factory=lambda: Schedule.with_defaults(SCHEDULES["constant"]))
    ema: Averaging | None = None
    accumulate: int = 1
    validate_every: int = 1
    monitor: Metric | None = None
    tta: Ensemble | None = None
    on: tuple[tuple[str, str, Any], ...] = ()  # the lines that have `on=`: its name, the setting, and the value

    def of(self, *names: str) -> "Settings":
        """As they are for these inputs and outputs."""
        own = {setting: value for name, setting, value in self.on if name in names}
        return replace(self, **own) if own else self

    def update_rule(self) -> Optimizer:
        """The optimiser, with weight averaging and accumulation."""
        optimizer: Optimizer = averaged(self.optimizer(), self.ema) if self.ema else self.optimizer()
        return accumulating(optimizer, self.accumulate) if self.accumulate > 1 else optimizer


def _path(value: object) -> Path | None:
    return Path(value) if isinstance(value, str) and value and "\0" not in value else None


def weights_source(value: object) -> Path | str | None:
    return str(value) if is_hub_name(value) else _path(value)


def _source(value: object) -> str | Path | None:
    return value.text if isinstance(value, Symbol) else _path(value)


def _name(value: object) -> str | None:
    return value.meaning.name if isinstance(value, Symbol) and isinstance(value.meaning, Value) else as_text(value)


_column = either(as_text, integer(-LARGEST))
Data: TypeAlias = Annotated[str | Path, ArgType("a data set's name, or a path in double quotes", _source)]
File: TypeAlias = Annotated[Path | str, ArgType("a path in double quotes", weights_source)]
Pattern: TypeAlias = Annotated[str, ArgType("a pattern in double quotes", lambda value: _path(value) and value)]
Column: TypeAlias = Annotated[str | int, ArgType("a column's name or number, or a quoted pattern", _column)]
Columns: TypeAlias = Annotated[tuple[str | int, ...], ArgType("a column's name or number", one_or_more(_column))]
LayerName: TypeAlias = Annotated[str, ArgType("a label, or a layer's name from `convgen summary`", _name)]
Seed: TypeAlias = Annotated[int, ArgType("a whole number from 0 to below 2**64", integer(0, 2**64 - 1))]
Means: TypeAlias = Annotated[tuple[float, ...], ArgType("a number, or a list of them", one_or_more(number()))]
Stds: TypeAlias = Annotated[tuple[float, ...], ArgType("a number above 0, or a list of them", one_or_more(positive))]


def _data(
    source: Data | None = None, *, images: Pattern | None = None, targets: Pattern | None = None
) -> str | Path | Globs:
    if images and not source:
        return Globs(images, targets)
    if not source or images or targets:
        raise StatementError("give either a name or a path, or patterns", 'as in `images="a/*.jpg" targets="b/*.png"`')
    return source


def _columns(*columns: Columns) -> tuple[str | int, ...]:
    return sum(columns, ())


for name, function, doc in (
    ("data", _data, "A data set's name, a quoted path from the model file's folder, or quoted glob patterns."),
    ("validation", _data, "The same, for the data that each epoch is scored on."),
    ("label", _columns, "A table's target columns, by name or by number; see [Tables](tables.md)."),
    ("drop", _columns, "A table's columns to leave out."),
    ("features", _columns, "A table's input columns, in channels-first order."),
):
    SETTINGS[name] = Signature(name, function, doc)


@SETTINGS
def class_names(*names: Columns) -> tuple[str, ...]:
    """The classes, in the order of the outputs."""
    texts = tuple(map(str, sum(names, ())))
    if len({*texts}) < len(texts):
        raise StatementError("a class is named twice", "give each output a name of its own")
    return texts


@SETTINGS
def target_range(black: Number, white: Number) -> tuple[float, float]:
    """The values in target arrays that stand for black and for white."""
    if black >= white:
        raise StatementError("black must be below white", "as in `target_range 0 255`")
    return black, white


for name, parameter, annotation, doc in (
    ("group", "by", Column, "Keeps each group on one side of a split: a column, or a quoted regex for file paths."),
    ("window", "options", WindowOptions, "Cuts a [log](logs.md) into samples of the input's length."),
    ("class_order", "how", ClassOrder, "Sorts classes: `natural` has 2 before 10; `text`, as in ImageFolder, after."),
    ("channel_axis", "place", ChannelAxis, "`first` or `last`, for arrays and table rows whose shape fits both."),
    ("resize", "how", Resize, "`auto` (the default), `crop`, `pad` or `stretch`; see [Images](images.md)."),
    ("box_orientation", "how", Orientation, "`shown` or `stored`: how boxes lie on [turned photos](detection.md)."),
    ("table", "options", TableOptions, "A table's format, where its content does not tell; see [Tables](tables.md)."),
    ("image", "options", ImageOptions, "What the numbers in image files mean; see [Images](images.md)."),
    ("mask", "options", MaskOptions, "How masks encode classes; see [Images](images.md#masks)."),
    ("batch", "size", Count, "Samples in a step. The default is 32."),
    ("epochs", "count", Natural, "Passes over the data. The default is 10."),
    ("seed", "number", Seed, "Seeds the initial weights, shuffling and dropout. The default is 0."),
    ("clip", "norm", Positive, "Clips the global gradient norm. By default there is no clipping."),
    ("accumulate", "steps", Period, "Updates once in so many steps, by the mean of their gradients."),
    ("validate_every", "epochs", Count, "Validates only once in so many epochs, and after the last. The default is 1."),
    ("monitor", "metric", Metric, "What `patience` and the best weights follow, by its name in `metrics.jsonl`."),
    ("patience", "epochs", Count, "Early stopping, after this many epochs in a row with no improvement."),
    ("weights", "path", File, "A weights file, run folder or [`hf://` name](pretrained.md) to start from."),
    ("precision", "kind", Precision, "`float32`, `float64`, `bfloat16`, or `auto` (the default): TF32 on a GPU."),
):
    SETTINGS.add_value(name, parameter, annotation, doc)


@SETTINGS
def ema(decay: Decay, *, warmup: bool = False) -> Averaging:
    """Validates, predicts with and saves a moving average of the weights. `warmup` suits short runs."""
    return Averaging(decay, warmup)


@SETTINGS
def tta(how: Literal["flip", "none"], direction: Direction = "horizontal", *, shift: Natural = 0) -> Ensemble | None:
    """`tta flip` averages over mirror images wherever the model predicts, in front of a last `softmax` or `sigmoid`."""
    return Ensemble(direction, shift) if how == "flip" else None


@SETTINGS
def freeze(until: LayerName | None = None) -> Freeze:
    """Freezes layers up to and including a label, layer or block. By default, all but the last layer with weights."""
    return Freeze(until)


@SETTINGS
def normalize(
    how: Literal["auto", "none", "imagenet"] | None = None, *, mean: Means | None = None, std: Stds | None = None
) -> Scaling:
    """Input scaling. `auto`, the default, learns it from the data; `none`, `imagenet`, or `mean=` and `std=` fix it."""
    if bool(how) == bool(mean or std):
        hint = "write auto, none, imagenet, or `mean=0.5 std=2`"
        raise StatementError("`normalize` takes either a word or numbers", hint)
    if how:
        return _IMAGENET if how == "imagenet" else Scaling(learn=how == "auto")
    return Scaling(False, mean or Scaling.mean, std or Scaling.std)


@SETTINGS
def init(scheme: Scheme, *, std: Positive | None = None) -> Initializer:
    """The initialiser of each convolution and dense layer that names none. The default is `torch`."""
    return Initializer(scheme, std)


def main_shape(input_shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """That of the first input with the most axes, which `augment`, `tta` and the numbers of `normalize` are for."""
    return max(input_shapes, key=len)
