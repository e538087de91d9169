"""How the rate changes over a run. Schedules keep no state, so a run resumes from its history alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Annotated, Any, TypeAlias

import numpy as np

from convgen.graph.network import Array
from convgen.layers.arguments import ArgType, Count, Natural, NotNegative, Positive, number
from convgen.layers.signature import Call, Registry

SCHEDULES = Registry()
_LEAST_GAIN = 1e-4  # a loss must fall by this share to count as better, as in PyTorch

Cut: TypeAlias = Annotated[float, ArgType("a number between 0 and 1", number(lambda value: 0 < value < 1))]


@dataclass(frozen=True)
class Clock:
    """Where some steps stand in a run. `steps` and `total` leave out the warm-up."""

    steps: Array
    total: int
    epochs: Array
    losses: Sequence[float]
    memo: dict[str, Any]

    @property
    def progress(self) -> Array:
        return np.minimum(self.steps / self.total, 1)


class Schedule(Call):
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
        A run passes the same `memo` each time, so that no call goes through its earlier losses again.
        """
        steps = np.asarray(steps)
        warmup = np.ceil(self.arguments["warmup"] * epoch_steps)
        total, memo = max(epochs * epoch_steps - warmup, 1), {} if memo is None else memo
        clock = Clock(np.maximum(steps - warmup, 0), total, steps // epoch_steps, losses, memo)
        rates: Array = rate * np.minimum((steps + 1) / max(warmup, 1), 1) * self(clock)
        return rates


def _eased(start: float, end: float, progress: Array) -> Array:
    shares: Array = end + (start - end) * (1 + np.cos(np.pi * progress)) / 2
    return shares


@SCHEDULES
def constant(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """The optimiser's rate throughout."""
    return np.ones(clock.steps.shape)


@SCHEDULES
def step(clock: Clock, every: Count, *, factor: Positive = 0.1, warmup: NotNegative = 0) -> Array:
    """Multiplies the rate by `factor` after each `every` epochs."""
    shares: Array = np.float_power(factor, clock.epochs // every)
    return shares


@SCHEDULES
def plateau(clock: Clock, *, factor: Cut = 0.1, patience: Natural = 10, warmup: NotNegative = 0) -> Array:
    """Multiplies the rate by `factor` when the loss has not improved for more than `patience` epochs."""
    best, waited, shares = clock.memo.get("plateau", (inf, 0, [1.0]))
    for loss in clock.losses[len(shares) - 1 :]:
        best, waited = (loss, 0) if loss < best * (1 - _LEAST_GAIN) else (best, waited + 1)
        shares.append(shares[-1] * factor if waited > patience else shares[-1])
        waited %= patience + 1
    clock.memo["plateau"] = best, waited, shares
    first = int(clock.epochs.min(initial=len(shares) - 1))
    return np.take(shares[first:], clock.epochs - first, mode="clip")


@SCHEDULES
def cosine(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """Falls to zero along half a cosine, step by step."""
    return _eased(1, 0, clock.progress)


@SCHEDULES
def linear(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """Falls to zero along a line, step by step."""
    return 1 - clock.progress


@SCHEDULES
def onecycle(clock: Clock, *, warmup: NotNegative = 0) -> Array:
    """Climbs from 1/25 of the rate for 30% of the steps, then falls to almost nothing. Momentum stays as it is."""
    peak, last = 0.3 * clock.total - 1, max(clock.total - 1, 1)
    falling = _eased(1, 1 / 25e4, np.minimum((clock.steps - peak) / (last - peak), 1))
    return np.where(clock.steps < peak, _eased(1 / 25, 1, clock.steps / peak), falling) if peak > 0 else falling
