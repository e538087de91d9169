"""sweep.json: a sweep's trials, their folders, and how each of them ended."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from convgen.errors import Error
from convgen.language import Definition
from convgen.runs.ownership import Candidate, folder_to_resume, paths_to
from convgen.runs.run_folder import RUNS
from convgen.sweep.grid import Trial
from convgen.util.files import stored_fields, write_atomically

STATE_FILE = "sweep.json"
VERSION = 1
_UNSAFE = re.compile(r"[^\w.=,+\-]+")
_LONGEST_NAME = 60


@dataclass
class Entry:
    trial: Trial
    folder: str  # inside the sweep's
    outcome: Literal["finished", "diverged"] | None = None


@dataclass
class SweepState:
    name: str
    text: str  # the model's
    entries: list[Entry] = field(default_factory=list)
    model_paths: tuple[str, ...] = ()  # as stored; see `ownership`
    model: Path | None = None  # the file of the sweep in hand

    @staticmethod
    def open(folder: Path | None, definition: Definition, resume: bool) -> "SweepState":
        if not folder or not (folder / STATE_FILE).exists():
            if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise Error(f"{folder} is neither empty nor a sweep's folder. Choose another")
            return SweepState(definition.name, definition.text, model=definition.path)
        if not resume:
            raise Error(f"{folder} already holds a sweep. Choose another folder, or continue it with --resume")
        sweep_state = _read(folder / STATE_FILE)
        if sweep_state.text != definition.text:
            raise Error(f"{definition.path} has changed since the sweep in {folder} began. Undo that, or start anew")
        return replace(sweep_state, model=definition.path)

    def add_trials(self, trials: Sequence[Trial]) -> None:
        """A sweep that goes on may gain trials, but it keeps those that it has."""
        earlier = {entry.trial.key: entry for entry in self.entries}
        keys = {trial.key for trial in trials}
        if lost := [entry.trial for key, entry in earlier.items() if key not in keys]:
            raise Error(
                f"these options leave out or change the sweep's trial with {lost[0]}. "
                "To resume it, give its own options, with more values if you like, or none"
            )
        for trial in trials:
            if trial.key in earlier:
                earlier[trial.key].trial = trial
            else:
                name = _UNSAFE.sub("_", str(trial).replace(", ", ","))[:_LONGEST_NAME]
                self.entries.append(Entry(trial, f"{len(self.entries) + 1:0{len(str(len(trials)))}}-{name}"))

    def write(self, folder: Path) -> None:
        stored = {"version": VERSION, **asdict(self)}
        if model := stored.pop("model"):
            stored["model_paths"] = paths_to(model, folder)
        write_atomically(folder / STATE_FILE, json.dumps(stored, indent=1).encode())


def sweep_to_resume(definition: Definition) -> Path | None:
    """The latest of this model's sweeps under runs/."""
    files = sorted(RUNS.glob(f"*/{STATE_FILE}"), key=lambda file: file.stat().st_mtime_ns, reverse=True)
    sweep_states = {file.parent: _read(file) for file in files}
    named = [
        Candidate(at, each.model_paths, each.text) for at, each in sweep_states.items() if each.name == definition.name
    ]
    return folder_to_resume(named, definition.path, [definition.text])


def _read(path: Path) -> SweepState:
    with stored_fields(path.read_bytes(), path, VERSION) as stored:
        entries = [
            Entry(Trial(**each["trial"]), Path(each["folder"]).name, each["outcome"]) for each in stored["entries"]
        ]
        return SweepState(stored["name"], stored["text"], entries, tuple(map(str, stored.get("model_paths", ()))))
