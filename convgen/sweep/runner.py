"""`convgen sweep`: trains each trial of a grid in a run folder of its own, and ranks them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from convgen.api import Model, read
from convgen.data.holdout import identities
from convgen.data.sources import Dataset
from convgen.errors import Error
from convgen.language import read_model
from convgen.prediction.saved_model import read_history
from convgen.report.ranking import Ranking, TrialResult
from convgen.report.scores import Metrics, best_epoch
from convgen.report.theme import require_matplotlib
from convgen.runs import run_folder
from convgen.runtime.engine import Array
from convgen.state.model_spec import spec_of
from convgen.sweep.trials import Axis, Entry, SweepState, Trial, blaming, sweep_to_resume, trials_of
from convgen.training.splits import TrainingData, load_splits
from convgen.training.trainer import Diverged
from convgen.util.files import write_atomically
from convgen.util.progress import bar, note
from convgen.util.system import shell_quote

RESULTS, PLOT = "sweep.csv", "sweep.png"
_CHANGED = "the data has changed since it ran, so new trials could not be compared with it. Start a new sweep"


@dataclass(frozen=True)
class Sweep:
    model_file: Path
    axes: Sequence[Axis]  # none, to resume a sweep as it was
    out: Path | None
    resume: bool
    best: bool
    metric: str | None
    target: str
    threads: int | None
    _datasets: dict[object, Dataset] = field(default_factory=dict, init=False)  # each is read once for all trials

    def run(self) -> Ranking:
        definition = read_model(self.model_file)
        if self.metric not in (None, *definition.metrics):
            raise Error(f"cannot rank by {self.metric!r}: the metrics are {', '.join(definition.metrics)}")
        folder = self.out or (sweep_to_resume(definition) if self.resume else None)
        state = SweepState.open(folder, definition, self.resume)
        if self.axes or not state.entries:
            state.add_trials(trials_of(self.model_file, self.axes))
        rows = None if all(entry.outcome for entry in state.entries) else self._check(state.entries, folder)
        folder = folder or run_folder.free_run_path(f"{definition.name}-sweep")
        state.write(folder)
        try:
            for number, entry in enumerate(state.entries, 1):
                if not entry.outcome:
                    self._train(entry, f"trial {number} of {len(state.entries)}", folder / entry.folder, rows)
                    state.write(folder)
        except (KeyboardInterrupt, SystemExit):
            command = f"convgen sweep {shell_quote(str(self.model_file))} --resume {shell_quote(f'--out={folder}')}"
            _say(f"To go on with the sweep: {command}")
            raise
        ranking = Ranking([self._result(entry, folder / entry.folder) for entry in state.entries], self.metric)
        if self.metric not in (None, ranking.metrics[0]):
            note(f"no trial has {self.metric}, so {ranking.metrics[0]} ranks them")
        write_atomically(folder / RESULTS, f"{ranking.as_csv()}\n".encode(errors="replace"))
        try:
            require_matplotlib()
        except Error as error:
            _say(f"Wrote {folder / RESULTS}, but {error}. Then --resume draws the plot")
        else:
            write_atomically(folder / PLOT, ranking.plot())
            _say(f"Wrote {folder / RESULTS} and {folder / PLOT}")
        return ranking

    def _open(self, trial: Trial) -> tuple[Model, Dataset | None, Dataset | None]:
        """The trial's model, and its training and validation data."""
        model = read(self.model_file, trial.lets, trial.settings, self.target, self.threads)
        places = model.definition.settings.data, model.definition.settings.validation
        data, validation = (None if at is None else self._datasets.setdefault(at, Dataset(at)) for at in places)
        return model, data, validation

    def _check(self, entries: Sequence[Entry], folder: Path | None) -> Array | None:
        """Checks each trial's model, weights and data first, so that a mistake in the last does not waste hours.

        Gives the rows that all must hold out, where they would not do so by themselves.
        """
        first: TrainingData | None = None
        rows, checked = None, set()
        with bar("checking the grid", len(entries), " trials") as progress:
            for entry in entries:
                progress.update()
                with blaming(entry.trial):
                    model, data, validation = self._open(entry.trial)
                    state, settings = model.state, model.definition.settings
                    if not state.trainable:
                        raise Error("the model has no parameters to train")
                    model.take_starting_weights()
                    config = run_folder.config_of(folder / entry.folder) if folder else None
                    places = settings.data, settings.validation, settings.weights
                    key = places, spec_of(state), state.task().rule, repr(settings.augment), config is None
                    if key in checked:
                        continue
                    checked.add(key)
                    if config and config.train_fingerprint:
                        saved = config.provenance
                        splits = load_splits(state, data, validation, saved.schema, saved.samples)
                        if splits.fingerprints != (config.train_fingerprint, config.validation_fingerprint):
                            raise Error(_CHANGED)
                        first = first or splits
                        continue
                    first = first or model.training_data(data, validation)
                    is_comparable = "validation" not in entry.trial.choices
                    if is_comparable and not _validate_alike(first, splits := model.training_data(data, validation)):
                        if first.validation and first.is_held_out and splits.is_held_out:
                            model.hold_out(splits, rows := first.validation.rows)
                        if not _validate_alike(first, model.training_data(data, validation)):
                            raise Error(
                                f"it would be scored on other samples than the trial with {entries[0].trial}, so their "
                                "figures could not be compared. Give --validation data that no trial trains on"
                            )
        return rows

    def _train(self, entry: Entry, title: str, out: Path, held_out_rows: Array | None) -> None:
        model, data, validation = self._open(entry.trial)
        resume = run_folder.config_of(out) is not None
        if not run_folder.has_checkpoint(out):
            model.take_starting_weights()
            if held_out_rows is not None and (splits := model.training_data(data, validation)).is_held_out:
                model.hold_out(splits, held_out_rows)
        try:
            with model.trainer(data, validation=validation, out=out, resume=resume) as trainer:
                samples = len(trainer.splits.train)
                done, total = len(trainer.history) * samples, trainer.epoch_count * samples
                with bar(title, total, initial=done, delay=0, disable=None) as progress:
                    for _ in trainer.epochs():
                        trainer.run_epoch(progress)
                        trainer.finish_epoch()
        except Diverged as error:
            entry.outcome, ending = "diverged", str(error).partition(". Try ")[0]
        else:
            entry.outcome, ending = "finished", str(trainer.history[-1]) if trainer.history else "no epochs"
        _say(f"{title} ({entry.trial}): {ending}")

    def _result(self, entry: Entry, run: Path) -> TrialResult:
        history = read_history(run)
        metrics: Metrics = history[-1] if history else {}
        if self.best and history:
            config = run_folder.config_of(run)
            monitor = config.provenance.definition(run).settings.monitor if config else None
            metrics = best_epoch(history, by_loss=bool(config and config.best_by_loss), monitor=monitor)
        return TrialResult(entry.trial.choices, str(run), history, metrics, entry.outcome == "diverged")


def _validate_alike(first: TrainingData, second: TrainingData) -> bool:
    one, other = first.validation, second.validation
    if not one or not other:
        return one is other
    if one.where == other.where:
        return np.array_equal(one.rows, other.rows)
    return np.array_equal(np.sort(identities(one)[:, 0]), np.sort(identities(other)[:, 0]))


def _say(text: str) -> None:
    """Standard output is for the ranking alone."""
    print(text, file=sys.stderr, flush=True)
