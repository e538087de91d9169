"""What a model keeps track of as it takes weights and data: its number of classes, and all that it has learnt from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from convgen.data.holdout import SampleRecord, group_names, identities, to_record
from convgen.data.schema import Schema
from convgen.data.sources import Source
from convgen.language import Definition
from convgen.runs.run_folder import WEIGHTS, config_of
from convgen.runs.weights import Provenance
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState
from convgen.training.auto_classes import auto_outputs, classes_in_data, classes_in_weights
from convgen.training.legacy import LegacyRun
from convgen.training.splits import TrainingData, load_splits
from convgen.training.starting_weights import LoadedWeights, StartingWeights, take_all, take_what_fits
from convgen.util.console import PLACES
from convgen.util.forking import fork_safe_lock
from convgen.util.progress import without_notes

if TYPE_CHECKING:
    from convgen.training.session import Request
    from convgen.training.trainer import Trainer


class BaseModel:
    """The part of `Model` that convgen's own commands use. Another number of classes gives it a new `state`."""

    def __init__(self, state: ModelState, provenance: Provenance) -> None:
        self.state = state
        self._provenance = provenance
        self._trained_on: dict[str, object] = {}  # the data that `fit` was last given
        self._start: StartingWeights | None = None  # describes loaded weights, until they are trained
        self._legacy: LegacyRun | None = None  # stands in for the provenance's record of samples, if it has none
        self._auto_lets = state.definition.auto_lets  # until weights are loaded whole, or trained
        self._has_followed_data = False
        self._lock = fork_safe_lock()

    @property
    def definition(self) -> Definition:
        """The model file as it was read: its shapes, layers and settings."""
        return self.state.definition

    @property
    def provenance(self) -> Provenance:
        """What is saved beside the weights."""
        settings = {**self._provenance.settings, **self._trained_on}
        return replace(self._provenance, settings=settings, class_labels=self.state.class_labels)

    def take_weights(self, given: LoadedWeights, *, normalize_was_given: bool = False) -> None:
        with self._lock:
            given = given.named_for(self.definition)
            state, provenance = self._with_classes(self._classes_in(given))
            self._start = take_all(state, given, normalize_was_given=normalize_was_given)
            self.state, self._provenance, self._auto_lets = state, provenance, ()
            if given.provenance:
                self._inherit(given, given.provenance.schema)

    def take_starting_weights(self) -> None:
        """Loads the weights that the `weights` setting names, if any. `compile` does this."""
        if path := self.state.settings.weights:
            given = LoadedWeights.read(path).named_for(self.definition)
            if not self._has_followed_data:
                self.state, self._provenance = self._with_classes(self._classes_in(given))
            self._start = take_what_fits(
                self.state, given, normalize_was_given="normalize" in self._provenance.settings
            )
            self._inherit(given, self._start.schema if self._start.keeps_outputs else Schema())

    def follow_data(self, data: Source | None = None) -> None:
        """Gives `let classes = auto(N)` the number of classes in the data, unless the weights have settled it."""
        data = self.state.settings.data if data is None else data
        if self._auto_lets and data is not None and not self.state.steps:
            known = self._start.schema if self._start else None
            found = {name: classes_in_data(self.state, data, known, name) for name in self._auto_outputs()}
            self._follow(self._as_lets(found))

    def _follow(self, counts: Mapping[str, int]) -> None:
        state, self._provenance = self._with_classes(counts)
        if state is not self.state:
            self.state, self._has_followed_data = state, True
            if self._start:
                with nullcontext() if self._start.keeps_outputs else without_notes():  # they would be the same again
                    self.take_starting_weights()

    def _auto_outputs(self) -> dict[str, tuple[str, ...]]:
        return auto_outputs(self.definition, self._auto_lets, self._definition_with)

    def _as_lets(self, classes: Mapping[str, int | None]) -> dict[str, int]:
        """The `let`s that give outputs these numbers of classes, where they have others."""
        outputs, lets = self.definition.outputs, self._auto_outputs()
        return {
            let: count
            for name, count in classes.items()
            if count and count != outputs[name].classes
            for let in lets[name]
        }

    def _classes_in(self, given: LoadedWeights) -> dict[str, int]:
        if not self._auto_lets or self.state.steps:
            return {}
        found = {}
        for name, lets in self._auto_outputs().items():
            output = self.definition.outputs[name]
            larger = partial(self._definition_with, dict.fromkeys(lets, output.classes + 1))
            channels = classes_in_weights(self.definition, output.channels, larger, given.tensors)
            found[name] = channels and max(0, channels - (output.channels - output.classes))
        return self._as_lets(found)

    def _definition_with(self, lets: Mapping[str, int]) -> Definition:
        return replace(self._provenance, lets={**self._provenance.lets, **lets}).definition(self.definition.path)

    def _with_classes(self, lets: Mapping[str, int]) -> tuple[ModelState, Provenance]:
        """A new state for other numbers. The provenance records them, so that the model is read alike later."""
        if not lets:
            return self.state, self._provenance
        provenance = replace(self._provenance, lets={**self._provenance.lets, **lets})
        return self.state.afresh(self._definition_with(lets)), provenance

    def _inherit(self, given: LoadedWeights, schema: Schema) -> None:
        samples = given.provenance.samples if given.provenance else SampleRecord()
        if given.provenance and given.provenance.schema.sketch and samples == SampleRecord():
            samples = SampleRecord(sketch=given.provenance.schema.sketch)  # an export that was imported again
        self._provenance, self._legacy = replace(self._provenance, schema=schema, samples=samples), given.legacy

    def sample_record(self, data: Source | None = None) -> SampleRecord:
        """The samples that the weights were trained on. `data` may be an old run's own data in a new place."""
        if self._legacy:
            return self._legacy.record(self.state.settings.data if data is None else data)
        return self._provenance.samples or SampleRecord()

    def training_data(self, data: Source | None = None, validation: Source | None = None) -> TrainingData:
        """What `fit` would train and validate on."""
        self.follow_data(data)
        return self._first_splits(data, validation)

    def _first_splits(self, data: Source | None = None, validation: Source | None = None) -> TrainingData:
        from convgen.training.initialization import first_splits

        read = partial(load_splits, self.state, data, validation, samples=self.sample_record(data))
        return first_splits(self.state, self._provenance.schema, self._start, read)

    def hold_out(self, splits: TrainingData, rows: Array) -> None:
        """Makes `fit` validate on these rows of the data that `splits` holds a part out of."""
        assert splits.validation
        whole = replace(splits.train, subset=np.union1d(splits.train.rows, splits.validation.rows))
        hashes, is_held = identities(whole, group_names(whole, splits.schema.group)), np.isin(whole.rows, rows)
        samples = self.sample_record().after(to_record(hashes, whole.windows, ~is_held), hashes[is_held])
        self._provenance, self._legacy = replace(self._provenance, samples=samples), None

    @contextmanager
    def _run(self, request: "Request") -> Iterator["Trainer"]:
        from convgen.training.session import open_run

        out = request.out
        if self._auto_lets and request.resume and out and (earlier := config_of(out)):
            old = earlier.provenance.definition(self.definition.path).outputs
            self._follow(self._as_lets({name: old[name].classes for name in self._auto_outputs() if name in old}))
        else:
            self.follow_data(request.data)
        with open_run(self.state, self._provenance, request, self._first_splits) as trainer:
            trained = trainer.config.provenance
            self._provenance = replace(self._provenance, schema=trained.schema, samples=trained.samples)
            self._start, self._legacy = None, LegacyRun.of(trained, out / WEIGHTS, {}) if out else None
            self._trained_on = {name: value for name, value in trained.settings.items() if name in PLACES}
            self.state.set_class_labels(trained.class_labels)
            self._auto_lets = ()
            try:
                yield trainer
            finally:  # an iterable's samples become known as they are trained on
                self._provenance = replace(self._provenance, samples=trainer.samples)
