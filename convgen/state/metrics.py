"""Adds up the metrics that an engine reports for each batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from convgen.graph.state import METRICS
from convgen.runtime.engine import Array

LOSS = METRICS.index("loss")
WEIGHT = METRICS.index("weight")
EXTRAS = {"mean_iou": "mean IoU {:.2%}", "mae": "mean absolute error {:.4g}"}  # by their names in metrics.jsonl


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float | None  # None for regression
    extras: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        accuracy = [] if self.accuracy is None else [f"accuracy {self.accuracy:.2%}"]
        extras = [EXTRAS[name].format(value) for name, value in self.extras.items()]
        return ", ".join([f"loss {self.loss:.4g}", *accuracy, *extras])


class RunningMetrics:
    """`sums` follows `METRICS`, with each batch's loss multiplied by its weight. Wider rows hold more sums."""

    def __init__(self, width: int = len(METRICS)) -> None:
        self.sums = np.zeros(width)

    def add(self, rows: Array) -> None:
        """Adds one row after another, so that how they were sliced changes no bit."""
        terms = np.vstack([self.sums, rows])
        with np.errstate(all="ignore"):  # callers look for a loss that is not finite
            terms[1:, LOSS] *= terms[1:, WEIGHT]
            self.sums = terms.cumsum(axis=0)[-1]

    @property
    def loss(self) -> float:
        return self._sum("loss") / (self._sum("weight") or 1)

    @property
    def accuracy(self) -> float | None:
        """None for regression."""
        return self._sum("correct") / self._sum("judged") if self._sum("judged") else None

    @property
    def score(self) -> Score:
        return Score(self.loss, self.accuracy)

    def _sum(self, metric: str) -> float:
        return float(self.sums[METRICS.index(metric)])

    def __str__(self) -> str:
        return str(self.score)
