"""All that it takes to continue a run to the same bits, and its form on disk."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from convgen.errors import Error, reported_as
from convgen.graph.named import SOLE, metric_name
from convgen.graph.network import METRICS
from convgen.layers.arguments import Count, Natural
from convgen.runs.history import Epoch, MetricsLog
from convgen.runs.weights import Provenance, first_non_finite, read_tensors, write_tensors
from convgen.runtime.engine import Array
from convgen.state.metrics import RunningMetrics
from convgen.state.model_state import SLOT_PREFIX
from convgen.util.stored import decoded, stored_fields

FORMAT_VERSION = 1
_METADATA_KEY, _METRICS_KEY, _OUTPUTS_KEY = "convgen.checkpoint", "tally", "outputs"
LOG_TENSOR = "log/metrics.jsonl"  # a tensor, as a header's size is limited
LOG_FILE = "metrics.jsonl"
LOG_TAIL = 32_768  # bytes. A checkpoint leaves what comes before them to LOG_FILE, or saving would take ever longer.
TRAINER_VERSION = 2


@dataclass(frozen=True)
class Machine:
    """The target, threads and ranks, which decide the order of sums and so a run's last bits."""

    target: str
    threads: Count
    ranks: Count
    threads_were_given: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        where = f"{self.threads} thread{'s' * (self.threads > 1)}" if self.target == "cpu" else self.target
        return where + f" in each of {self.ranks} ranks" * (self.ranks > 1)


@dataclass(frozen=True)
class RunConfig:
    """A run's configuration. The fingerprints are known once the data has been read."""

    provenance: Provenance
    epochs: Natural
    machine: Machine
    train_fingerprint: str | None = None
    validation_fingerprint: str | None = None
    # When and where the run was last started or resumed. Unlike a file's time, these tell a run from its copies.
    opened_at: float = 0.0
    opened_in: str = ""  # the folder's name
    model_paths: tuple[str, ...] = ()  # from the run folder to the user's model file; see `ownership`
    trainer_version: int = TRAINER_VERSION  # a run ends by the rules that it began with

    @property
    def best_by_loss(self) -> bool:
        return self.trainer_version == 1

    @property
    def re_estimates_batch_norm(self) -> bool:
        return self.trainer_version > 1

    def to_fields(self) -> dict[str, Any]:
        parts = {"provenance": self.provenance.to_fields(), "machine": asdict(self.machine)}
        return {"version": FORMAT_VERSION, **vars(self), **parts}

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "RunConfig":
        provenance = Provenance.from_fields(fields["provenance"])
        return decoded(RunConfig, {"trainer_version": 1, **fields, "provenance": provenance})


@dataclass
class Progress:
    """Where a run stands. Shuffling, noise and schedules keep no state of their own: they follow from these numbers."""

    steps: int = 0  # of this run
    rate: float = 0.0  # of the last step
    epoch_steps: int = 0
    epoch_samples: int = 0
    epoch_seconds: float = 0.0
    metrics: RunningMetrics = field(default_factory=RunningMetrics)  # of this epoch


@dataclass(frozen=True)
class Checkpoint:
    config: RunConfig
    position: Progress
    optimizer_steps: int  # more than the run's, where the model was trained before it
    state_dict: dict[str, Array]  # see `ModelState.state_dict`
    log: MetricsLog
    is_best: bool  # the weights are those of the best epoch so far

    @property
    def weights(self) -> dict[str, Array]:
        return {name: values for name, values in self.state_dict.items() if not name.startswith(SLOT_PREFIX)}

    @property
    def provenance(self) -> Provenance:
        """For its weights files, whose bytes are then the same however the run came by its number of epochs."""
        provenance = self.config.provenance
        return replace(provenance, settings={**provenance.settings, "epochs": self.config.epochs})

    @property
    def non_finite_weight(self) -> str:
        """The name of the first weight that is not finite, if any."""
        return first_non_finite(self.weights.items())

    def history(self) -> list[Epoch]:
        validated = self.config.validation_fingerprint is not None
        return [Epoch.decode(line, validated=validated) for line in self.log.lines()]

    def __str__(self) -> str:
        epochs, steps = len(self.log.lines()), self.position.epoch_steps
        return f"epoch {epochs}" if epochs and not steps else f"step {steps} of epoch {epochs + 1}"


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    position, log_start = dict(vars(checkpoint.position)), max(0, checkpoint.log.size - LOG_TAIL)
    metrics = position.pop("metrics")
    metadata = checkpoint.config.to_fields() | {
        "position": position | {_METRICS_KEY: {name: metrics.total(name) for name in metrics.sums}},
        _OUTPUTS_KEY: [*metrics.parts],  # in their order
        "optimizer_steps": checkpoint.optimizer_steps,
        "is_best": checkpoint.is_best,
        "log_start": log_start,
        "log_checksum": checkpoint.log.checksum,
    }
    tail = np.frombuffer(checkpoint.log.since(log_start), np.uint8)
    write_tensors(path, checkpoint.state_dict | {LOG_TENSOR: tail}, _METADATA_KEY, metadata)


def read_checkpoint(path: Path, *, with_log: bool = False) -> Checkpoint:
    """Only resuming needs the log, for which a long run's checkpoint must lie in its folder."""
    tensors, metadata = read_tensors(path, _METADATA_KEY)
    with stored_fields(metadata, path, FORMAT_VERSION) as fields:
        counts = dict(fields["position"])
        sums = counts.pop(_METRICS_KEY)
        names = [metric_name(output, name) for output in (SOLE, *fields.get(_OUTPUTS_KEY, ())) for name in METRICS]
        metrics = RunningMetrics({name: decoded(float, sums[name]) for name in names})
        position, steps = decoded(Progress, counts | {"metrics": metrics}), decoded(int, fields["optimizer_steps"])
        if not 0 <= position.epoch_steps <= min(position.steps, steps):
            raise KeyError("position")
        tail = tensors.pop(LOG_TENSOR).tobytes()
        log = _whole_log(path.with_name(LOG_FILE), fields, tail) if with_log else MetricsLog()
        checkpoint = Checkpoint(RunConfig.from_fields(fields), position, steps, tensors, log, bool(fields["is_best"]))
        checkpoint.history()
        return checkpoint


def _whole_log(file: Path, fields: dict[str, Any], tail: bytes) -> MetricsLog:
    start = fields.get("log_start", 0)
    log = MetricsLog().extended((file.read_bytes()[:start] if start and file.is_file() else b"") + tail)
    if start and log.checksum != fields["log_checksum"]:
        raise Error(
            f"{file} is missing or has been changed, and the run's earlier epochs are recorded only there. "
            f"Put it back, or start a new run with --weights {file.parent}"
        )
    return log


def read_config(path: Path) -> RunConfig:
    """From a checkpoint, without its tensors, or from the JSON file of a run that has none yet."""
    is_json = path.suffix == ".json"
    with reported_as(f"cannot read {path}"):
        metadata = path.read_bytes() if is_json else read_tensors(path, _METADATA_KEY, metadata_only=True)[1]
    with stored_fields(metadata, path, FORMAT_VERSION) as fields:
        return RunConfig.from_fields(fields)


def encode_config(config: RunConfig) -> bytes:
    return json.dumps(config.to_fields(), indent=2).encode() + b"\n"
