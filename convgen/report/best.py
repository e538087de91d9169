"""Which epoch of a run is the best."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Metrics: TypeAlias = Mapping[str, float | None]  # such as a line of metrics.jsonl; None where a metric does not apply


def measure_of(line: Metrics, *, by_loss: bool = False) -> str:
    """The name of the metric that picks the best epoch. It is a validation metric, if there are any."""
    extras = [name for name in ("val_mean_iou", "val_mae") if name in line]
    is_validated = extras or line.get("val_loss") is not None or line.get("val_accuracy") is not None
    accuracy, loss = ("val_accuracy", "val_loss") if is_validated else ("accuracy", "loss")
    return loss if by_loss else extras[0] if extras else loss if line.get(accuracy) is None else accuracy


def cost(metric: str, value: float | None) -> float:
    """Lower is better. A missing value is the worst."""
    if value is None or not math.isfinite(value):
        return math.inf
    return -value if metric.endswith(("accuracy", "iou")) else value


def epoch_cost(line: Metrics, *, by_loss: bool = False) -> tuple[float, ...]:
    """The loss breaks a tie."""
    names = measure_of(line, by_loss=by_loss), measure_of(line, by_loss=True)
    return tuple(cost(name, line.get(name)) for name in names)


def best_epoch(lines: Sequence[Metrics], *, by_loss: bool = False) -> Metrics:
    """The metrics of the epoch whose weights are in best.safetensors. `by_loss` is the run's `best_by_loss`."""
    return min(lines, key=lambda line: epoch_cost(line, by_loss=by_loss))
