"""Adds up the metrics that an engine reports for each batch."""

import numpy as np

from convgen.graph.state import METRICS
from convgen.runtime.engine import Array


class Tally:
    def __init__(self) -> None:
        self._sums = np.zeros(len(METRICS))

    def add(self, rows: Array) -> None:
        """Adds one row after another, so that how they were sliced changes no bit."""
        terms = np.vstack([self._sums, rows])
        with np.errstate(all="ignore"):  # callers look for a loss that is not finite
            terms[1:, METRICS.index("loss")] *= terms[1:, METRICS.index("weight")]
            self._sums = terms.cumsum(axis=0)[-1]

    @property
    def loss(self) -> float:
        return self._sum("loss") / (self._sum("weight") or 1)

    @property
    def accuracy(self) -> float | None:
        """None for regression."""
        return self._sum("correct") / self._sum("judged") if self._sum("judged") else None

    def _sum(self, metric: str) -> float:
        return float(self._sums[METRICS.index(metric)])

    def __str__(self) -> str:
        return f"loss {self.loss:.4g}" + ("" if self.accuracy is None else f", accuracy {self.accuracy:.2%}")
