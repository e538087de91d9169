"""Learning-rate schedules. They keep no state, so a run resumes from its history alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Annotated, Any, TypeAlias

import numpy as np

from convgen.graph.network import Array
from convgen.layers.arguments import ArgType, Count, Natural, NotNegative, Positive, number
from convgen.layers.signature import Call, Registry

SCHEDULES = Registry()
_THRESHOLD = 1e-4  # the relative fall in the loss that counts as an improvement, as in PyTorch

Reduction: TypeAlias = Annotated[float, ArgType("a number between 0 and 1", number(lambda value: 0 < value < 1))]


@dataclass(frozen=True)
class Clock:
    """The position of some steps within a run. `steps` and `total` exclude the warm-up."""

    steps: Array
    total: int
    epochs: Array
    losses: Sequence[float]
    memo: dict[str, Any]

    @property
    def progress(self) -> Array:
        return np.minimum(self.steps / self.total, 1)


class Schedule(Call):
    @property
    def is_constant(self) -> bool:
        return self.name == "constant" and not self.arguments["warmup"]

    def rates(
        self,
        rate: float,
        steps: Array,
        epoch_steps: int,
        epochs: int,
        losses: Sequence[float] = (),
        memo: dict[str, Any] | None = None,
    ) -> Array:
        """The rate for each of `steps`, counted from 0, in a run of `epochs` epochs of `epoch_steps` steps.

        `losses` has one for each finished epoch: the validation loss, or the training loss where there is none.
        A run passes the same `memo` to every call, so that `plateau` scans each loss only once.
        """
        steps = np.asarray(steps)
        warmup = np.ceil(self.arguments["warmup"] * epoch_steps)
        total, memo = max(epochs * epoch_steps - warmup, 1), {} if memo is None else memo
        clock = Clock(np.maximum(steps - warmup, 0), total, steps // epoch_steps, losses, memo)
        return np.asarray(rate * np.minimum((steps + 1) / max(warmup, 1), 1) * self(clock))


def _cosine(start: float, end: float, progress: Array) -> Array:
    return np.asarray(end + (start - end) * (1 + np.cos(np.pi * progress)) / 2)


@SCHEDULES
def constant(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """The optimiser's rate throughout."""
    return np.ones(clock.steps.shape)


@SCHEDULES
def step(clock: Clock, every: Count, *, factor: Positive = 0.1, warmup: NotNegative = 0) -> Array:
    """Multiplies the rate by `factor` after each `every` epochs."""
    return np.asarray(np.float_power(factor, clock.epochs // every))


@SCHEDULES
def plateau(clock: Clock, *, factor: Reduction = 0.1, patience: Natural = 10, warmup: NotNegative = 0) -> Array:
    """Multiplies the rate by `factor` when the loss has not improved for more than `patience` epochs."""
    best, bad_epochs, factors = clock.memo.get("plateau", (inf, 0, [1.0]))
    for loss in clock.losses[len(factors) - 1 :]:
        best, bad_epochs = (loss, 0) if loss < best * (1 - _THRESHOLD) else (best, bad_epochs + 1)
        factors.append(factors[-1] * factor if bad_epochs > patience else factors[-1])
        bad_epochs %= patience + 1
    clock.memo["plateau"] = best, bad_epochs, factors
    first = int(clock.epochs.min(initial=len(factors) - 1))
    return np.take(factors[first:], clock.epochs - first, mode="clip")


@SCHEDULES
def cosine(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """Cosine decay to zero, updated at each step."""
    return _cosine(1, 0, clock.progress)


@SCHEDULES
def linear(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """Linear decay to zero, updated at each step."""
    return 1 - clock.progress


@SCHEDULES
def onecycle(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """Climbs from 1/25 of the rate for 30% of the steps, then falls to almost nothing. Momentum stays as it is."""
    peak, last = 0.3 * clock.total - 1, max(clock.total - 1, 1)
    falling = _cosine(1, 1 / 25e4, np.minimum((clock.steps - peak) / (last - peak), 1))
    return np.where(clock.steps < peak, _cosine(1 / 25, 1, clock.steps / peak), falling) if peak > 0 else falling
