"""Loads weights into a model, and decides how its inputs are scaled and its data is read to suit them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from convgen.data.arrays import as_numbers
from convgen.data.names import listed
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.language import Definition
from convgen.quantization import VERSION_TENSOR
from convgen.runs.checkpoint import LOG_TENSOR, read_checkpoint
from convgen.runs.hub import read_from_hub
from convgen.runs.run_folder import weights_file
from convgen.runs.weights import Provenance, match_weights, read_weights
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState
from convgen.training.legacy import LegacyRun
from convgen.training.splits import TrainingData
from convgen.training.transfer import transfer, with_own_names, with_scaling_for_each

if TYPE_CHECKING:
    from convgen.quantization.rounding import Rounding


@dataclass(frozen=True)
class StartingWeights:
    """What loaded weights expect of the data."""

    schema: Schema
    keeps_outputs: bool
    may_relabel: bool  # the data may have other classes, or another label, than `schema`
    lacks_scaling: bool  # their input scaling is the identity only because nobody has set it


def splits_for(
    state: ModelState, start: StartingWeights, read: Callable[[Schema | None], TrainingData]
) -> TrainingData:
    """Reads the data as the old was read where that can be done, so that classes keep their outputs."""
    old = start.schema.upgraded()
    splits = _read_as_before(start, read)
    if splits is None or state.settings.label:
        own = read(None)
        if splits is None or own.schema.label_columns != old.label_columns:
            splits = own
    new = splits.schema
    if new.feature_columns != old.feature_columns and sorted(new.feature_columns) == sorted(old.feature_columns):
        order = listed(old.feature_columns)
        raise Error(f"{splits.train.where} has its columns in another order than the weights were trained on: {order}")
    if start.keeps_outputs and old.class_names and new.class_names != old.class_names:
        if new.class_names:
            change = "has other classes than the weights were trained on, and the outputs take its names"
        else:
            change = f"does not name its classes, so the outputs are no longer called {listed(old.class_names)}"
        state.world.note(f"the data {change}")
    return splits


def _read_as_before(start: StartingWeights, read: Callable[[Schema | None], TrainingData]) -> TrainingData | None:
    old = start.schema.upgraded()
    if not start.keeps_outputs or old.is_blank:
        return None
    if old.kind in ("classes", "boxes") and not all(map(str.isdecimal, old.class_names)):
        with suppress(Error):  # bare numbers may stand for anything, so they do not inherit the names
            splits = read(replace(old, class_names=()))
            names = splits.schema.class_names
            if names in ((), old.class_names) or (old.kind == "boxes" and all(map(str.isdecimal, names))):
                return splits
    with suppress(Error):
        return read(old)
    return None


def settle_missing_scaling(state: ModelState, splits: TrainingData) -> None:
    """For weights with no input scaling, learns one only from pixels: other values may be in the right units."""
    if all(each.paths or each.inputs.dtype == np.uint8 for each in splits.train.each_input.values()):
        state.settle_scaling(False)
        outcome = "it is learnt from the data. `--normalize` sets another"
    else:
        outcome = "the inputs reach them as they are. `--normalize auto` learns one"
    state.world.note(f"the weights have no input scaling, so {outcome}")


@dataclass(frozen=True)
class LoadedWeights:
    tensors: Mapping[str, object]
    provenance: Provenance | None = None  # None unless convgen saved them
    source: str = "the weights"  # for messages
    legacy: LegacyRun | None = None
    rounding: "Rounding | None" = None  # of an int8 model, whose `tensors` are the real numbers that it stands for
    stated_schema: Schema = field(default_factory=Schema)  # of weights that have no provenance

    @property
    def schema(self) -> Schema:
        return self.provenance.schema if self.provenance else self.stated_schema

    def named_for(self, definition: Definition) -> "LoadedWeights":
        tensors = self.tensors if self.provenance else with_own_names(definition, self.tensors)
        return replace(self, tensors=with_scaling_for_each(definition, tensors))

    @staticmethod
    def read(path: Path | str) -> "LoadedWeights":
        """From a weights file, a checkpoint, a run folder, or a name on the hub."""
        if isinstance(path, str):
            tensors, schema = read_from_hub(path)
            return LoadedWeights(tensors, source=f"the weights in {path}", stated_schema=schema)
        path = weights_file(path)
        tensors, provenance = read_weights(path)
        if LOG_TENSOR in tensors:  # a checkpoint
            checkpoint = read_checkpoint(path)
            tensors, provenance = checkpoint.weights, checkpoint.provenance
        source, rounding = f"the weights in {path}", None
        if provenance and VERSION_TENSOR in tensors:
            from convgen.quantization.rounding import Rounding

            tensors, rounding = Rounding.unpacked(tensors, source)
        return LoadedWeights(tensors, provenance, source, LegacyRun.of(provenance, path, tensors), rounding=rounding)


def take_all(state: ModelState, given: LoadedWeights, *, normalize_was_given: bool = False) -> StartingWeights:
    """Loads weights that have every parameter, and resets the optimiser. Weights that do not fit change nothing."""
    definition, tensors = state.definition, dict(given.tensors)
    required = {variable.name for variable in (state.saved_variables if given.provenance else state.trainable)}
    if normalize_was_given or (definition.fixed_scaling and _lack_scaling(state, given)):
        tensors = _without_scaling(state, given, normalize_was_given)
        required -= {each.name for each in definition.scaling}
    state.write(match_weights(tensors, state.saved_variables, required, given.source))
    state.restart_optimizer()
    return _start(state, given, normalize_was_given, keeps_outputs=True)


def take_what_fits(state: ModelState, given: LoadedWeights, *, normalize_was_given: bool) -> StartingWeights:
    """For fine-tuning: the last layers may be new."""
    is_replaced = normalize_was_given or state.definition.fixed_scaling
    tensors = _without_scaling(state, given, normalize_was_given) if is_replaced else given.tensors
    taken = transfer(state.definition, {name: np.asarray(each) for name, each in tensors.items()}, given.source)
    state.write(taken.values)
    for note in taken.notes:
        state.world.note(note)
    return replace(_start(state, given, normalize_was_given, keeps_outputs=taken.keeps_outputs), may_relabel=True)


def _start(
    state: ModelState, given: LoadedWeights, normalize_was_given: bool, *, keeps_outputs: bool
) -> StartingWeights:
    """Records what the weights that were just loaded imply for training."""
    saved = given.provenance
    if saved and keeps_outputs:
        state.set_class_labels(saved.class_labels)
        for name in state.definition.outputs:
            state.ignore_void(saved.schema.of(name).mask.ignore, name)
    is_open = not state.definition.fixed_scaling and not normalize_was_given and state.class_labels is None
    lacks_scaling = is_open and _is_identity(_own_scaling(state)) and _lack_scaling(state, given)
    is_unknown = bool(is_open and saved and saved.settings.get("normalize") == "auto")
    state.mark_weights_as_given(scaling_is_settled=not normalize_was_given, scaling_is_unknown=is_unknown)
    is_untrained = saved is not None and saved.class_labels is None  # as after an import
    return StartingWeights(given.schema, keeps_outputs, is_untrained, lacks_scaling)


def _lack_scaling(state: ModelState, given: LoadedWeights) -> bool:
    """Whether nobody has said in which units the weights expect their inputs, as with PyTorch's or an import's."""
    saved, theirs = given.provenance, _their_scaling(state, given)
    if not saved:
        return not theirs
    is_unset = saved.class_labels is None and _is_identity(theirs)
    return is_unset and not saved.definition(state.definition.path).fixed_scaling


def _without_scaling(state: ModelState, given: LoadedWeights, is_for_all: bool) -> dict[str, object]:
    """The tensors without `input.mean` and `input.std`, which the `normalize` setting overrides."""
    own = state.read(state.definition.scaling if is_for_all else state.definition.fixed_scaling)
    theirs = {name: each for name, each in _their_scaling(state, given).items() if name in own}
    differs = any(each.shape != own[name].shape or not np.allclose(own[name], each) for name, each in theirs.items())
    if (state.settings.normalize.learn or differs) and not _lack_scaling(state, given):
        state.world.note(f"`normalize` replaces the input scaling of {given.source}")
    return {name: values for name, values in given.tensors.items() if name not in own}


def _own_scaling(state: ModelState) -> dict[str, Array]:
    return state.read(state.definition.scaling)


def _their_scaling(state: ModelState, given: LoadedWeights) -> dict[str, Array]:
    names = [each.name for each in state.definition.scaling]
    return {name: as_numbers(given.tensors[name], name) for name in names if name in given.tensors}


def _is_identity(scaling: Mapping[str, Array]) -> bool:
    return all((values == (0 if name.endswith(".mean") else 1)).all() for name, values in scaling.items())
