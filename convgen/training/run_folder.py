"""The folder that a training run leaves behind."""

import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path

from convgen.errors import Error
from convgen.language import Definition
from convgen.runtime.engine import Array
from convgen.training.files import model_text_for, write_atomically
from convgen.training.weights import Provenance, write_weights

MODEL, WEIGHTS, METRICS = "model.net", "model.safetensors", "metrics.jsonl"
RUNS = Path("runs")


def free_run_path(name: str) -> Path:
    """Makes the first of runs/NAME, runs/NAME-2 and so on that is not there yet."""
    RUNS.mkdir(exist_ok=True)
    paths = (RUNS / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    while True:
        try:
            (path := next(paths)).mkdir()
        except FileExistsError:
            continue
        return path


class RunFolder:
    """Creating the metrics file claims a folder, so two runs that start at once never share one.

    An earlier run that may be overwritten stays whole until this one has weights to put in its place.
    """

    def __init__(self, path: Path, definition: Definition, provenance: Provenance, *, overwrite: bool) -> None:
        self.path = path
        self.has_weights = False
        self._provenance = provenance
        self._model = model_text_for(path, definition).encode()
        try:
            self._claimed = self._claim()
        except OSError as error:
            raise Error(f"cannot use {path} as a run folder: {error.strerror}") from error
        if not self._claimed and not overwrite:
            raise Error(
                f"{path} already holds a run or a model. "
                "Choose another folder, or replace it with --overwrite (in Python, overwrite=True)"
            )

    def save(self, tensors: dict[str, Array]) -> None:
        write_weights(self.path / WEIGHTS, tensors, self._provenance)
        if not self.has_weights:
            write_atomically(self.path / MODEL, self._model)
            write_atomically(self.path / METRICS, b"")
            self.has_weights = True

    def log(self, metrics: Mapping[str, float | None]) -> None:
        """JSON has no NaN or infinity, so they become null."""
        line = {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}
        try:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise Error(f"cannot write {self.path / METRICS}: {error.strerror}") from error

    def close(self) -> None:
        """A run that saved nothing gives the folder up."""
        if self._claimed and not (self.path / WEIGHTS).exists():
            (self.path / METRICS).unlink(missing_ok=True)

    def _claim(self) -> bool:
        model = self.path / MODEL
        if (self.path / WEIGHTS).exists() or (model.exists() and model.read_bytes() != self._model):
            return False
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            (self.path / METRICS).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
