"""Results: an evaluation's scores, all that a report shows, and how metrics are named and ranked."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Literal, TypeAlias

from convgen.data.names import counted
from convgen.data.schema import Schema
from convgen.graph.named import SOLE, Named, metric_name
from convgen.language import Definition
from convgen.language.source import printable
from convgen.report.tables import csv_text, table
from convgen.runtime.engine import Array

# A model's output for one sample: a class, several labels, numbers, a class for each pixel, numbers for each pixel,
# boxes, or how far apart the two of a pair are.
OutputKind: TypeAlias = Literal["classes", "labels", "values", "mask", "map", "boxes", "distance"]

_ROW_NAMES = {
    "classes": "class",
    "labels": "label",
    "values": "output",
    "mask": "class",
    "map": "channel",
    "boxes": "class",
    "distance": "output",
}
_TITLES = {
    "f1": "F1",
    "macro_f1": "macro F1",
    "iou": "IoU",
    "mean_iou": "mean IoU",
    "top5_accuracy": "top-5 accuracy",
    "mae": "mean absolute error",
    "rmse": "RMS error",
    "bias": "mean error",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "map50": "mAP50",
    "map": "mAP50-95",
    "lr": "learning rate",
}
_FRACTIONS = ("accuracy", "precision", "recall", "f1", "iou", "exact_match", "map50", "map")
Metrics: TypeAlias = Mapping[str, float | None]  # such as a line of metrics.jsonl; None where a metric does not apply


@dataclass(frozen=True)
class Scores:
    kind: OutputKind
    where: str  # the data's path or name
    samples: int
    totals: Metrics
    names: Sequence[str]  # of the classes or outputs
    rows: Sequence[Metrics]  # one for each name
    confusions: Mapping[tuple[int, int], int] = field(default_factory=dict)  # by true and predicted class

    @property
    def headings(self) -> list[str]:
        return [_ROW_NAMES[self.kind], *map(title, self.rows[0])]

    @property
    def cells(self) -> list[list[str]]:
        """The table's text, without unused outputs: those that have no name, and are never true or predicted."""
        return [
            [name, *(format_metric(*item) for item in row.items())]
            for number, (name, row) in enumerate(zip(self.names, self.rows, strict=True))
            if name != str(number) or row.get("f1", 0) is not None
        ]

    def as_json(self) -> str:
        return json.dumps(self.fields, indent=2)

    @property
    def fields(self) -> dict[str, object]:
        rows = [{"name": name, **row} for name, row in zip(self.names, self.rows, strict=True)]
        fields: dict[str, object] = {"data": self.where, "samples": self.samples, **self.totals}
        fields["outputs" if self.kind in ("values", "map", "distance") else "classes"] = rows
        if self.confusions:
            fields["confusions"] = [
                {"true": self.names[truth], "predicted": self.names[choice], "count": count}
                for (truth, choice), count in sorted(self.confusions.items())
                if truth != choice
            ]
        return fields

    def as_csv(self) -> str:
        rows = ([name, *row.values()] for name, row in zip(self.names, self.rows, strict=True))
        return csv_text([[_ROW_NAMES[self.kind], *self.rows[0]], *rows])

    def __str__(self) -> str:
        totals = (f"{title(name)} {format_metric(name, x)}" for name, x in self.totals.items() if x is not None)
        lines = table(self.headings, self.cells, 1)
        return "\n".join(
            [*lines, "", f"{counted(self.samples, 'sample')} of {printable(self.where)}", ", ".join(totals)]
        )


@dataclass(frozen=True)
class JointScores:
    """Those of several outputs, by name."""

    parts: Mapping[str, Scores]

    @property
    def totals(self) -> Metrics:
        losses = [part.totals["loss"] for part in self.parts.values()]
        totals = {"loss": None if None in losses else sum(filter(None, losses))}
        return totals | {
            metric_name(name, key): x for name, part in self.parts.items() for key, x in part.totals.items()
        }

    def as_json(self) -> str:
        some, outputs = next(iter(self.parts.values())), {name: part.fields for name, part in self.parts.items()}
        return json.dumps({"data": some.where, "samples": some.samples, **self.totals, "outputs": outputs}, indent=2)

    def as_csv(self) -> str:
        columns = [*dict.fromkeys(metric for part in self.parts.values() for metric in part.rows[0])]
        rows = (
            [output, name, *map(row.get, columns)]
            for output, part in self.parts.items()
            for name, row in zip(part.names, part.rows, strict=True)
        )
        return csv_text([["output", "name", *columns], *rows])

    def __str__(self) -> str:
        parts = (f"{name}\n{indent(str(part), '  ')}" for name, part in self.parts.items())
        return "\n\n".join([*parts, f"loss {format_metric('loss', self.totals['loss'])}"])


def joint_scores(parts: Mapping[str, Scores]) -> Scores | JointScores:
    return parts.get(SOLE) or JointScores(parts)


def title(metric: str) -> str:
    own = metric.removeprefix("val_")
    return "validation " * (own != metric) + _TITLES.get(own, own.replace("_", " "))


def is_fraction(metric: str) -> bool:
    """Whether a metric runs from 0 to 1."""
    return metric.endswith(_FRACTIONS)


def format_metric(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    if is_fraction(metric):
        return f"{value:.2%}"
    return f"{value:,.0f}" if isinstance(value, int) or 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def measure_of(line: Metrics, *, by_loss: bool = False, monitor: str | None = None) -> str:
    """The name of the metric that picks the best epoch. By default it is a validation metric, if there are any."""
    if monitor:
        return monitor
    extras = [name for name in ("val_map", "val_mean_iou", "val_mae") if name in line]
    is_validated = extras or line.get("val_loss") is not None or line.get("val_accuracy") is not None
    accuracy, loss = ("val_accuracy", "val_loss") if is_validated else ("accuracy", "loss")
    return loss if by_loss else extras[0] if extras else loss if line.get(accuracy) is None else accuracy


def cost(metric: str, value: float | None) -> float:
    """Lower is better. A missing value is the worst."""
    if value is None or not math.isfinite(value):
        return math.inf
    return -value if is_fraction(metric) else value


def epoch_cost(line: Metrics, *, by_loss: bool = False, monitor: str | None = None) -> tuple[float, ...]:
    """An epoch that skipped validation comes last, and the loss breaks a tie."""
    names = measure_of(line, by_loss=by_loss, monitor=monitor), measure_of(line, by_loss=True)
    return "val_loss" not in line, *(cost(name, line.get(name)) for name in names)


def best_epoch(lines: Sequence[Metrics], *, by_loss: bool = False, monitor: str | None = None) -> Metrics:
    """The metrics of the epoch whose weights are in best.safetensors. `by_loss` is the run's `best_by_loss`."""
    return min(lines, key=lambda line: epoch_cost(line, by_loss=by_loss, monitor=monitor))


@dataclass(frozen=True)
class WorstSample:
    name: str
    input: Named[Array]
    target: Array  # a class number, a mask of them, or values shaped like the output
    scores: Array  # probabilities, or else the outputs; or a detector's boxes
    badness: float  # for a mask, the fraction of wrong pixels; for values, the mean absolute error


@dataclass(frozen=True)
class Observations:
    """The results of running a model on a data set."""

    scores: Scores
    mistakes: Sequence[WorstSample]  # the worst first
    sample: str  # the name of the sample that gave `input` and `outputs`
    input: Array
    outputs: Mapping[str, Array]  # by layer
    gradients: Mapping[str, Array]  # by parameter
    gradient_samples: int
    fit: tuple[Array, Array] | None  # some samples' targets and outputs, for regression


@dataclass(frozen=True)
class ReportData:
    where: str  # the weights' file
    definition: Definition
    schema: Schema
    loss: str
    history: Sequence[Metrics]  # the lines of metrics.jsonl
    tensors: Mapping[str, Array]
    by_output: Mapping[str, tuple[Schema, Observations]]  # with the schema to draw each by. Empty without data
    warning: str = ""  # about the observations, or why there are none
    best_by_loss: bool = False

    @property
    def observations(self) -> Observations | None:
        """The first output's, whose feature maps and gradients are those of all."""
        return next((each for _, each in self.by_output.values()), None)
