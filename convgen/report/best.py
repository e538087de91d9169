"""Which epoch of a run is the best."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Line: TypeAlias = Mapping[str, float | None]  # of metrics.jsonl


def measure_of(line: Line, *, by_loss: bool = False) -> str:
    """The name of the task's own measure: on the validation data, where there is any."""
    extras = [name for name in ("val_mean_iou", "val_mae") if name in line]
    is_validated = extras or line.get("val_loss") is not None or line.get("val_accuracy") is not None
    accuracy, loss = ("val_accuracy", "val_loss") if is_validated else ("accuracy", "loss")
    return loss if by_loss else extras[0] if extras else loss if line.get(accuracy) is None else accuracy


def cost(metric: str, value: float | None) -> float:
    """Lower is better. A missing value is the worst."""
    if value is None or not math.isfinite(value):
        return math.inf
    return -value if metric.endswith(("accuracy", "iou")) else value


def epoch_cost(line: Line, *, by_loss: bool = False) -> tuple[float, ...]:
    """The loss settles a tie."""
    return tuple(
        cost(name, line.get(name)) for name in (measure_of(line, by_loss=by_loss), measure_of(line, by_loss=True))
    )


def best_epoch(lines: Sequence[Line], *, by_loss: bool = False) -> Line:
    """The line of the epoch whose weights are in best.safetensors. `by_loss` is the run's `Plan.best_by_loss`."""
    return min(lines, key=lambda line: epoch_cost(line, by_loss=by_loss))
