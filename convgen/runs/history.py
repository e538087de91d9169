"""A run's finished epochs, and their lines in metrics.jsonl. Adding one takes the same time however many there are."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any
from zlib import crc32

from convgen.report.scores import epoch_cost, is_fraction, measure_of, title
from convgen.state.metrics import EXTRAS, Score
from convgen.util.stored import decoded


def metrics_in(line: bytes) -> dict[str, float | None]:
    """Of a line of metrics.jsonl, or else one of `DAMAGE`. Other fields, such as a user's notes, are passed over."""
    fields = decoded(dict[str, Any], json.loads(line))
    numbers = {name: value for name, value in fields.items() if type(value) in (int, float, NoneType)}
    return {name: value if math.isfinite(value or 0) else None for name, value in numbers.items()}


@dataclass(frozen=True)
class Epoch:
    number: int
    training: Score
    validation: Score | None
    rate: float  # of its last step
    seconds: float  # with validation
    samples_per_second: float  # without
    skips_validation: bool = False  # by `validate_every`; its line has no `val_` fields

    @property
    def metrics(self) -> dict[str, float | None]:
        validation = self.validation.metrics if self.validation else dict.fromkeys(("loss", "accuracy"))
        return {
            "epoch": self.number,
            **self.training.metrics,
            **{f"val_{name}": value for name, value in validation.items() if not self.skips_validation},
            "lr": self.rate,
            "seconds": self.seconds,
            "samples_per_second": self.samples_per_second,
        }

    def encode(self) -> bytes:
        """JSON has no NaN or infinity, so they become null."""
        line = {name: value if math.isfinite(value or 0) else None for name, value in self.metrics.items()}
        return json.dumps(line).encode() + b"\n"

    @staticmethod
    def decode(line: bytes, *, validated: bool) -> "Epoch":
        fields = metrics_in(line)

        def number(name: str) -> float:
            return math.inf if (value := fields[name]) is None else float(value)

        def score(prefix: str, outputs: Sequence[str] = ()) -> Score:
            extras = {name: number(prefix + name) for name in EXTRAS if prefix + name in fields}
            parts = {name: score(f"{prefix}{name}_") for name in outputs}
            return Score(number(f"{prefix}loss"), fields.get(f"{prefix}accuracy"), extras, parts)

        outputs = [
            name.removesuffix("_loss") for name in fields if name.endswith("_loss") and not name.startswith("val_")
        ]
        skips = "val_loss" not in fields
        training, validation = score("", outputs), score("val_", outputs) if validated and not skips else None
        rate, seconds, speed = map(number, ("lr", "seconds", "samples_per_second"))
        return Epoch(decoded(int, fields["epoch"]), training, validation, rate, seconds, speed, skips)

    def __str__(self) -> str:
        validation = f"; validation {self.validation}" if self.validation else ""
        speed = f"{self.samples_per_second:,.0f} samples/s, {self.seconds:.2f} s"
        return f"epoch {self.number}: {self.training}{validation}; {speed}"


@dataclass(frozen=True)
class MetricsLog:
    """The bytes of metrics.jsonl at one moment. It shares its buffer with the logs that extend it."""

    size: int = 0
    checksum: int = 0
    _buffer: bytearray = field(default_factory=bytearray, repr=False)

    def extended(self, lines: bytes) -> "MetricsLog":
        self._buffer[self.size :] = lines
        return MetricsLog(self.size + len(lines), crc32(lines, self.checksum), self._buffer)

    def since(self, start: int) -> bytes:
        return bytes(self._buffer[start : self.size])

    def lines(self) -> list[bytes]:
        return self.since(0).splitlines()


class History:
    def __init__(self, epochs: list[Epoch], log: MetricsLog, *, best_by_loss: bool, monitor: str | None = None) -> None:
        self.log, self.best_by_loss, self.monitor = log, best_by_loss, monitor
        self.epochs: list[Epoch] = []
        self.losses: list[float] = []  # what `schedule plateau` follows
        self.best: Epoch | None = None
        for epoch in epochs:
            self._record(epoch)

    @property
    def epochs_since_best(self) -> int:
        return len(self.epochs) - self.best.number if self.best else 0

    def describe_best(self, weights: Path | None) -> str:
        """Names the best epoch, unless it is the last."""
        if not (best := self.best) or not self.epochs_since_best:
            return ""
        where = f", and its weights are in {weights}" if weights else ""
        measure = measure_of(best.metrics, by_loss=self.best_by_loss, monitor=self.monitor)
        measure = measure if self.monitor else measure.removeprefix("val_")
        return f"Epoch {best.number} had the {'highest' if is_fraction(measure) else 'lowest'} {title(measure)}{where}."

    def add(self, epoch: Epoch) -> None:
        self.log = self.log.extended(epoch.encode())
        self._record(epoch)

    def _record(self, epoch: Epoch) -> None:
        self.epochs.append(epoch)
        self.losses.append((epoch.validation or epoch.training).loss)
        rivals = self.best or epoch, epoch
        self.best = min(
            rivals, key=lambda each: epoch_cost(each.metrics, by_loss=self.best_by_loss, monitor=self.monitor)
        )
