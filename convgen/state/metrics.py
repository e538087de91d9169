"""Adds up the metrics that an engine outputs for each batch, and turns the sums into scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import nan

import numpy as np
from numpy.typing import ArrayLike

from convgen.distributed.process_group import ProcessGroup
from convgen.graph.named import SOLE, metric_name, with_metric_names
from convgen.graph.network import METRICS
from convgen.runtime.engine import Array

EXTRAS = {"mean_iou": "mean IoU {:.2%}", "mae": "mean absolute error {:.4g}"}  # by their names in metrics.jsonl
EXTRAS |= {"map50": "mAP50 {:.2%}", "map": "mAP50-95 {:.2%}"}
_SUMS = (*METRICS, "absolute_error", "values", "intersection", "union")


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float | None  # None for regression
    extras: Mapping[str, float] = field(default_factory=dict)
    parts: Mapping[str, "Score"] = field(default_factory=dict)  # of several outputs, whose losses add up to `loss`

    @property
    def metrics(self) -> dict[str, float | None]:
        """By their names in metrics.jsonl."""
        metrics = {"loss": self.loss, "accuracy": self.accuracy, **self.extras}
        for name, part in self.parts.items():
            metrics |= with_metric_names(name, {key: x for key, x in part.metrics.items() if x is not None})
        return metrics

    def __str__(self) -> str:
        accuracy = [] if self.accuracy is None else [f"accuracy {self.accuracy:.2%}"]
        extras = [EXTRAS[name].format(value) for name, value in self.extras.items()]
        parts = "".join(f" ({name}: {part})" for name, part in self.parts.items())
        return ", ".join([f"loss {self.loss:.4g}", *accuracy, *extras]) + parts


def outputs_in(metrics: Iterable[str]) -> list[str]:
    """The several outputs that have metrics among these."""
    return [name.removesuffix("_judged") for name in metrics if name.endswith("_judged")]


class RunningMetrics:
    """`sums` has the objective's metrics, with each batch's loss multiplied by its weight, and any that it starts with.

    `absolute_error` over `values` gives the extra `mae`, and an `intersection` and a `union` by class give `mean_iou`.
    Each of several outputs has the same, under `metric_name`s.
    """

    def __init__(self, sums: Mapping[str, ArrayLike] | None = None) -> None:
        start = {**dict.fromkeys(METRICS, 0), **(sums or {})}
        self.sums = {name: np.array(values, np.float64, ndmin=1) for name, values in start.items()}
        self.extras: dict[str, float] = {}  # those that are no ratio of sums

    def add(self, outputs: Mapping[str, Array]) -> None:
        """Adds one step after another, so that how the steps were grouped into calls changes no bit."""
        with np.errstate(all="ignore"):  # callers look for a loss that is not finite
            terms = dict(outputs)
            for output in (SOLE, *outputs_in(outputs)):
                loss, weight, *_ = names = [metric_name(output, metric) for metric in METRICS]
                terms[loss] = outputs[loss].astype(np.float64) * outputs[weight]
                self.sums |= {name: np.zeros(1) for name in names if name not in self.sums}
            for name, total in self.sums.items():
                self.sums[name] = np.vstack([total, terms[name].reshape(-1, total.size)]).cumsum(axis=0)[-1]

    def allreduce(self, world: ProcessGroup) -> None:
        flat = np.concatenate([*self.sums.values()])
        world.allreduce(flat)
        for name, total in self.sums.items():
            self.sums[name], flat = flat[: total.size], flat[total.size :]

    def total(self, name: str) -> float:
        return float(self.sums[name][0])

    @property
    def parts(self) -> dict[str, "RunningMetrics"]:
        """Those of each of several outputs."""
        return {
            output: RunningMetrics(
                {key: self.sums[name] for key in _SUMS if (name := metric_name(output, key)) in self.sums}
            )
            for output in outputs_in(self.sums)
        }

    @property
    def loss(self) -> float:
        if parts := self.parts:  # each is a mean over its own labels, of which batches may have more or fewer
            return sum(part.loss for part in parts.values())
        return self.total("loss") / (self.total("weight") or 1)

    @property
    def accuracy(self) -> float | None:
        """None for regression."""
        return self.total("correct") / self.total("judged") if self.total("judged") else None

    @property
    def score(self) -> Score:
        extras = dict(self.extras)
        if "absolute_error" in self.sums:
            extras["mae"] = self.total("absolute_error") / (self.total("values") or nan)
        if "union" in self.sums:
            occurs = self.sums["union"] > 0
            ious = self.sums["intersection"][occurs] / self.sums["union"][occurs]
            extras["mean_iou"] = float(ious.mean()) if len(ious) else nan
        return Score(self.loss, self.accuracy, extras, {name: part.score for name, part in self.parts.items()})

    def __str__(self) -> str:
        return str(self.score)
