"""An export's inputs, outputs and targets, as its header describes them and its functions take them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isnan, prod

from convgen.backends.common.formulas import literal
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.c import input_format
from convgen.graph.named import array_name, metric_name
from convgen.language import Definition, Loss
from convgen.language.settings import main_shape
from convgen.runtime.engine import Array, Precision

_AXES = {
    1: (),
    2: ("CHANNELS", "LENGTH"),
    3: ("CHANNELS", "HEIGHT", "WIDTH"),
    4: ("CHANNELS", "DEPTH", "HEIGHT", "WIDTH"),
}


@dataclass(frozen=True)
class Argument:
    role: str  # input, output or target
    name: str  # empty for a sole one
    shape: tuple[int, ...]
    comments: list[str] = field(default_factory=list)
    alias: str = ""  # the label of a sole one, where the other side has several

    def __post_init__(self) -> None:
        if "names" in (self.name, self.alias):
            raise Error(f"in C, the {self.role} `names` would clash with the table of names. Call it otherwise")

    @property
    def macro(self) -> str:
        return array_name(self.role, self.name).upper()

    @property
    def parameter(self) -> str:
        return array_name(self.role, self.name) if self.name else f"{self.role}s"

    @property
    def array(self) -> str:
        """Its name in the graphs."""
        return array_name(self.role if self.role == "output" else f"{self.role}s", self.name)

    @property
    def functions(self) -> list[str]:
        """Those that say where it lies in the arena. `run` does for a sole output."""
        names = [self.name] * bool(self.name or self.role == "input") + [self.alias] * bool(self.alias)
        return [array_name(self.role, name) for name in names]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(_AXES[len(self.shape)], self.shape, strict=False)) | {"SIZE": self.size}

    @property
    def order(self) -> str:
        return f", as [{']['.join(axes).lower()}]" if (axes := _AXES[len(self.shape)]) else ""


@dataclass(frozen=True)
class InputArgument(Argument):
    may_be_bytes: bool = True  # in `predict_bytes`
    typical: tuple[str, str] = ("", "")  # the example's lowest value, and its step


@dataclass(frozen=True)
class OutputArgument(Argument):
    last_layer: str = ""
    tables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of names, by the ends of their symbols
    picks_a_class: bool = False

    @property
    def class_names(self) -> str:
        return metric_name(self.name, "class_names")


@dataclass(frozen=True)
class TargetArgument(Argument):
    classes: int | None = None  # None where the targets are values
    ignore: float | None = None

    @staticmethod
    def of(name: str, loss: Loss, channels: int) -> "TargetArgument":
        ignore = None if loss.takes_classes and loss.ignore and isnan(loss.ignore) else loss.ignore
        return TargetArgument(
            "target", name, loss.target_shape, classes=channels if loss.takes_classes else None, ignore=ignore
        )


def input_argument(
    whole: Definition, name: str, shape: tuple[int, ...], tensors: Mapping[str, Array], schema: Schema, real: Precision
) -> InputArgument:
    definition = whole.of(name)
    mean, std = (float(tensors[each.name].mean()) for each in definition.scaling)
    comments = (
        sound_comments(definition.rate) if definition.rate else input_format.input_comment(schema.of(name), shape)
    )
    is_main = len(definition.input_shape) == len(main_shape(whole.input_shapes.values()))
    alias, typical = whole.input_label * whole.has_several, (literal(mean - std, real), literal(std / 50, real))
    return InputArgument("input", name, shape, comments, alias, is_main, typical)


def sound_comments(rate: int) -> list[str]:
    return [f"// It is sound at {rate:,} Hz. As real numbers, samples run from -1 to 1: 16-bit ones divided by 32768."]


def output_argument(whole: Definition, name: str, shape: tuple[int, ...], schema: Schema, loss: Loss) -> OutputArgument:
    output, schema, detector = whole.outputs[name], schema.of(name), whole.detector
    outputs = detector.classes if detector else shape[0]
    has_classes = schema.kind != "values" and bool(loss.takes_classes or schema.class_names or detector)
    classes = schema.output_names(max(outputs, len(schema.class_names))) if has_classes else ()
    columns, comments = schema.label_columns if schema.kind == "values" else (), []
    if loss.activation and not output.logits(loss.activation):
        comments.append(f"// These are logits: a {loss.activation} turns them into probabilities.")
    if len(classes) > outputs:
        comments.append("// It scores the second class against the first.")
    titles = {"The classes, in order": classes, "The table's columns, in the order of the outputs": columns}
    comments += [input_format.names_comment(title, names) for title, names in titles.items() if names]
    return OutputArgument(
        "output",
        name,
        shape,
        comments,
        whole.output_label * whole.has_several,
        last_layer=next(layer.kind for layer in whole.layers if layer.name == output.name),
        tables={metric_name(name, "class_names"): classes, metric_name(name, "output_names"): columns},
        picks_a_class=has_classes and (schema.kind != "labels" or loss.takes_classes) and len(shape) == 1 < outputs,
    )
