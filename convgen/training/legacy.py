"""Runs of format version 1 kept no record of their samples. This works it out again, where their data is unchanged."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convgen.data.identities import SampleRecord, identities
from convgen.data.readers.downloads import NAMES
from convgen.data.sources import Source, is_arrays, settled
from convgen.data.statistics import channel_scaling
from convgen.errors import Error
from convgen.language import read_model
from convgen.runs.provenance import Provenance
from convgen.runs.run_folder import BEST, CHECKPOINT, MODEL, WEIGHTS, config_of
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState
from convgen.training.splits import TrainingData, load_splits

_SCALING = "input.mean", "input.std"


@dataclass(frozen=True)
class LegacyRun:
    provenance: Provenance
    weights: Path
    tensors: Mapping[str, Array]  # its input scaling

    @staticmethod
    def of(provenance: Provenance | None, weights: Path, tensors: Mapping[str, Array]) -> "LegacyRun | None":
        if provenance is None or provenance.samples is not None or provenance.schema.kind is None:
            return None
        return LegacyRun(provenance, weights, {name: tensors[name] for name in _SCALING if name in tensors})

    def record(self, source: Source | None) -> SampleRecord:
        """`source` is data in hand, which may be the run's own in a new place."""
        saved, is_in_run = self.provenance, self.weights.name in (WEIGHTS, BEST, CHECKPOINT)
        definition = saved.definition(self.weights.with_name(MODEL))
        places = [saved.place("data") or definition.settings.data]
        if is_in_run and (copy := self.weights.with_name(MODEL)).is_file():  # its paths move with the project
            with suppress(Error):
                places.insert(0, read_model(copy, lets=saved.lets, overrides=saved.settings).settings.data)
        own = tuple(dict.fromkeys(settled(place) for place in places if place))
        others = [settled(source)] if source is not None and not is_arrays(source) else []
        config = config_of(self.weights.parent) if is_in_run else None
        state = ModelState(definition, "cpu", 1)
        for place in dict.fromkeys([*own, *others]):
            if place in NAMES and place not in others:  # it is not downloaded for this
                continue
            with suppress(Error):
                splits = load_splits(state, place, saved.place("validation"), saved.schema, None)
                if splits.train.fingerprint == config.train_fingerprint if config else self._is_scaled_for(splits):
                    held = splits.validation if splits.is_held_out else None
                    held_hashes = identities(held) if held else np.empty(0, np.uint64)
                    return SampleRecord().after(identities(splits.train), held_hashes, place)
        return SampleRecord(unrecorded=own)

    def _is_scaled_for(self, splits: TrainingData) -> bool:
        """Scaling that was learnt from the samples is as good as their fingerprint."""
        learnt = channel_scaling(splits.train.inputs, splits.train.chosen)
        pairs = zip(learnt, map(self.tensors.get, _SCALING), strict=True)
        return all(old is not None and np.array_equal(new.astype(old.dtype), old) for new, old in pairs)
