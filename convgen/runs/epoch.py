"""An epoch's metrics, and its line in metrics.jsonl."""

import json
import math
from dataclasses import dataclass

from convgen.state.metrics import EXTRAS, Score


@dataclass(frozen=True)
class Epoch:
    number: int
    training: Score
    validation: Score | None
    rate: float  # of its last step
    seconds: float  # with validation
    samples_per_second: float  # without

    @property
    def metrics(self) -> dict[str, float | None]:
        validation = self.validation
        return {
            "epoch": self.number,
            "loss": self.training.loss,
            "accuracy": self.training.accuracy,
            "val_loss": validation.loss if validation else None,
            "val_accuracy": validation.accuracy if validation else None,
            **({f"val_{name}": value for name, value in validation.extras.items()} if validation else {}),
            "lr": self.rate,
            "seconds": self.seconds,
            "samples_per_second": self.samples_per_second,
        }

    def encode(self) -> bytes:
        """JSON has no NaN or infinity, so they become null."""
        line = {
            name: None if value is None or not math.isfinite(value) else value for name, value in self.metrics.items()
        }
        return json.dumps(line).encode() + b"\n"

    @staticmethod
    def decode(line: bytes, *, validated: bool) -> "Epoch":
        fields = json.loads(line)

        def number(name: str) -> float:
            return math.inf if fields[name] is None else float(fields[name])

        extras = {name: number(f"val_{name}") for name in EXTRAS if f"val_{name}" in fields}
        validation = Score(number("val_loss"), fields["val_accuracy"], extras) if validated else None
        training = Score(number("loss"), fields["accuracy"])
        return Epoch(fields["epoch"], training, validation, *map(number, ("lr", "seconds", "samples_per_second")))

    def __str__(self) -> str:
        validation = f"; validation {self.validation}" if self.validation else ""
        speed = f"{self.samples_per_second:,.0f} samples/s, {self.seconds:.2f} s"
        return f"epoch {self.number}: {self.training}{validation}; {speed}"
