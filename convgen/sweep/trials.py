"""The trials of a sweep: every combination of the values that are given, and in sweep.json how each has ended."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Literal

from convgen.data.sources import absolute_source
from convgen.errors import Error, as_error
from convgen.language import Definition, parse_model, read_model
from convgen.language.parser import parse
from convgen.language.source import Source, nearest
from convgen.language.syntax import Let
from convgen.layers import OPTIMIZERS
from convgen.runs.ownership import Candidate, folder_to_resume, paths_to
from convgen.runs.run_folder import RUNS
from convgen.util.console import PLACES, SETTINGS
from convgen.util.files import write_atomically
from convgen.util.stored import decoded, stored_fields

MOST_TRIALS = 1000
_OPTIMIZER_OPTIONS = sorted({each.name for optimizer in OPTIMIZERS.values() for each in optimizer.parameters})
_VALUE = re.compile(r"(?:\[[^\]]*\]?|[^,\[])+")  # commas in square brackets belong to a list
STATE_FILE = "sweep.json"
VERSION = 1
_UNSAFE = re.compile(r"[^\w.=,+\-]+")
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Axis:
    kind: Literal["let", "setting", "optimizer"]
    name: str
    values: Sequence[str]


@dataclass(frozen=True)
class Trial:
    choices: Mapping[str, str] = field(compare=False)  # of the axes that have several values
    lets: Mapping[str, str]
    settings: Mapping[str, str]

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.choices.items())


def values_in(text: str) -> list[str]:
    return [value.strip() for value in _VALUE.findall(text) if value.strip()]


def named_axis(model: Path, name: str, values: Sequence[str]) -> Axis:
    """A `let` comes first, as the model's author chose its name."""
    lets = [each.name.text for each in parse(Source(read_model(model).text)) if isinstance(each, Let)]
    if name in (*lets, *SETTINGS, *_OPTIMIZER_OPTIONS):
        return Axis("let" if name in lets else "setting" if name in SETTINGS else "optimizer", name, values)
    hint = nearest(name, [*lets, *SETTINGS, *_OPTIMIZER_OPTIONS]) or "see `convgen sweep --help`"
    raise Error(f"`{name}` is no `let` of the model, no setting and no option of an optimiser: {hint}")


def trials_of(model: Path, axes: Sequence[Axis]) -> list[Trial]:
    _check(axes)
    text, trials = read_model(model).text, []
    for values in product(*(axis.values for axis in axes)):
        chosen = list(zip(axes, values, strict=True))
        lets, settings, options = (
            {axis.name: value for axis, value in chosen if axis.kind == kind}
            for kind in ("let", "setting", "optimizer")
        )
        settings |= {name: absolute_source(settings[name]) for name in PLACES if name in settings}
        trial = Trial({axis.name: value for axis, value in chosen if len(axis.values) > 1}, lets, settings)
        if options:
            with blaming(trial):
                call = parse_model(text, model, lets=lets, overrides=settings).settings.optimizer
            settings["optimizer"] = str(replace(call, arguments={**call.arguments, **options}))
        trials.append(trial)
    return trials


def blaming(trial: Trial) -> AbstractContextManager[None]:
    return as_error(lambda error: f"{error}\nThat is in the trial with {trial}, so the sweep has not begun", Error)


def _check(axes: Sequence[Axis]) -> None:
    names = [axis.name for axis in axes]
    for axis in axes:
        if names.count(axis.name) > 1:
            raise Error(f"`{axis.name}` is given twice. Give all its values at once, with commas between")
        if not axis.values or len(set(axis.values)) < len(axis.values):
            raise Error(f"`{axis.name}` has {'the same value twice' if axis.values else 'no value'}")
    count = prod(len(axis.values) for axis in axes)
    if count == 1:
        raise Error("there is nothing to vary. Give an option several values, as in --lr 0.1,0.01 or --set width=8,16")
    if count > MOST_TRIALS:
        raise Error(f"the grid has {count:,} trials, past the limit of {MOST_TRIALS:,}")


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
        earlier: list[Trial | None] = [self._spelt_out(entry.trial) for entry in self.entries]
        given = [*map(self._spelt_out, trials)] if earlier else trials
        if lost := [trial for trial in earlier if trial not in given]:
            raise Error(
                f"these options leave out or change the sweep's trial with {lost[0]}. "
                "To resume it, give its own options, with more values if you like, or none"
            )
        for trial, spelt in zip(trials, given, strict=True):
            if spelt in earlier:
                at = earlier.index(spelt)
                self.entries[at].trial, earlier[at] = trial, None
            else:
                name = _UNSAFE.sub("_", str(trial).replace(", ", ","))[:_LONGEST_NAME]
                self.entries.append(Entry(trial, f"{len(self.entries) + 1:0{len(str(len(trials)))}}-{name}"))

    def _spelt_out(self, trial: Trial) -> Trial:
        """With every option of its optimiser, so that one which is left at its default makes no other trial."""
        if "optimizer" not in trial.settings:
            return trial
        with blaming(trial):
            definition = parse_model(self.text, self.model or self.name, lets=trial.lets, overrides=trial.settings)
        return replace(trial, settings={**trial.settings, "optimizer": str(definition.settings.optimizer)})

    def write(self, folder: Path) -> None:
        stored = {"version": VERSION, **asdict(self)}
        if model := stored.pop("model"):
            stored["model_paths"] = paths_to(model, folder)
        write_atomically(folder / STATE_FILE, json.dumps(stored, indent=1).encode())


def sweep_to_resume(definition: Definition) -> Path | None:
    """The latest of this model's sweeps under runs/."""
    files = sorted(RUNS.glob(f"*/{STATE_FILE}"), key=lambda file: file.stat().st_mtime_ns, reverse=True)
    states = {file.parent: _read(file) for file in files}
    named = [Candidate(at, each.model_paths, each.text) for at, each in states.items() if each.name == definition.name]
    return folder_to_resume(named, definition.path, [definition.text])


def _read(path: Path) -> SweepState:
    with stored_fields(path.read_bytes(), path, VERSION) as stored:
        state = decoded(SweepState, stored)
        if len({tuple(entry.trial.choices) for entry in state.entries}) > 1:
            raise KeyError("choices")
        return replace(state, entries=[replace(entry, folder=Path(entry.folder).name) for entry in state.entries])
