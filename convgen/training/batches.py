"""Training on an iterable of batches, such as a DataLoader, which is walked once in each epoch."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np

from convgen.data.arrays import concatenated
from convgen.data.holdout import NO_HASHES, SampleRecord, identities
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import SOLE, Named, by_name, first, for_each
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState, Task
from convgen.training.trainer import Diverged, Trainer
from convgen.util.progress import Bar

_SAMPLES_KEPT = 2048  # they give the input scaling, class weights, and early estimates of batch norm's statistics
_BYTES_KEPT = 1 << 28


def are_batches(data: object, state: ModelState) -> bool:
    """A tuple or a list may also be a pair of arrays, whose items are then no pairs of whole batches."""
    if isinstance(data, tuple | list):
        if not (data and isinstance(data[0], tuple | list) and len(data[0]) == 2):
            return False
        return isinstance(x := data[0][0], Mapping) or getattr(x, "ndim", 0) > min(
            map(len, state.input_shapes.values())
        )
    return (
        isinstance(data, Iterable)
        and not isinstance(data, str | bytes | dict | PathLike)
        and not hasattr(data, "shape")
    )


def _checked(state: ModelState, batch: Any) -> tuple[Task, Named[Array], Named[Array]]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise Error(f"each batch must be a pair (x, y), not {type(batch).__name__}")
    return state.checked(*batch)


def joined(state: ModelState, batches: Iterable[Any]) -> tuple[Named[Array], Named[Array]]:
    """All their inputs, and all their targets."""
    checked = [_checked(state, batch) for batch in batches]
    if not checked:
        raise Error("the iterable gives no batches")
    if state.definition.detector:  # with room for the most boxes of any
        checked = [state.checked(inputs, targets) for _, inputs, targets in checked]
    if len({task for task, _, _ in checked}) > 1:
        raise Error("the batches' targets are of several kinds. Give all of them as class numbers, or none")
    return concatenated([inputs for _, inputs, _ in checked]), concatenated([targets for _, _, targets in checked])


class Batches:
    """It reads the first few ahead, and copies them, as an iterable may fill the same arrays again."""

    def __init__(self, state: ModelState, source: Iterable[Any], epochs: int) -> None:
        self.count = len(source) if isinstance(source, Sized) and _has_length(source) else None
        schedule = state.settings.schedule
        if self.count is None and not schedule.is_constant:
            raise Error(
                f"`schedule {schedule.name}` needs to know the steps in an epoch. Give an iterable with a length"
            )
        if isinstance(source, Iterator) and epochs > 1:
            raise Error(f"a generator lasts for one epoch, not {epochs}. Give a list or a DataLoader, or epochs=1")
        rest, kept, samples, size = iter(source), [], 0, 0
        for batch in rest:
            _, inputs, targets = _checked(state, batch)
            kept.append((for_each(np.copy, inputs), for_each(np.copy, targets)))
            samples += len(first(inputs))
            size += sum(each.nbytes for side in (inputs, targets) for each in by_name(side).values())
            if samples >= _SAMPLES_KEPT or size >= _BYTES_KEPT:
                break
        self.first = joined(state, kept)
        self._source, self._begun = source, [chain(kept, rest)]

    def __iter__(self) -> Iterator[Any]:
        return self._begun.pop() if self._begun else iter(self._source)


def _has_length(source: Sized) -> bool:
    """A DataLoader has the method even where its data set does not."""
    try:
        return len(source) >= 0
    except TypeError:
        return False


class BatchTrainer(Trainer):
    """Its `splits.train` has only the first batches. The first epoch adds the others to the record of samples."""

    def __init__(self, *arguments: Any, batches: Batches, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.batches = batches
        self._samples = self.splits.samples
        self._unrecorded: list[Array] = []  # hashes

    @property
    def samples(self) -> SampleRecord | None:
        if self._unrecorded and self._samples:
            self._samples, self._unrecorded = self._samples.after(np.concatenate(self._unrecorded), NO_HASHES), []
        return self._samples

    @property
    def epoch_steps(self) -> int:
        return self.batches.count or 1

    @property
    def epoch_samples(self) -> int | None:
        return None

    def run_epoch(self, shown: Bar) -> None:
        state = self.state
        for batch in self.batches:
            task, inputs, targets = _checked(state, batch)
            if task is not self.splits.task:
                if state.definition.detector:
                    raise Error("a batch has far more boxes than the first. Pad all alike, with rows of the class -1")
                raise Error("a batch's targets are of another kind than those of the first")
            if (count := len(first(inputs))) > state.options.batch:
                message = f"a batch has {count} samples, and a step takes at most {state.options.batch}"
                raise Error(f"{message}. Compile with batch={count}")
            if not self.history:
                splits = {name: Split(each, each, "a batch") for name, each in by_name(inputs).items()}
                self._unrecorded.append(identities(Split.joined(splits, {SOLE: next(iter(splits.values()))})).ravel())
            self._batch, samples = (inputs, targets), np.arange(count)
            self._take_steps(samples, self._rates(1))
            self._save_if_due()
            shown.set_postfix_str(str(self._position.metrics), refresh=False)
            shown.update(count)
        if not self._position.epoch_steps:
            raise Error(f"the iterable gave no batches in epoch {len(self.history) + 1}")

    def _step(self, order: Array, rates: Array) -> dict[str, Array]:
        state, engine = self.state, self.state.engine(self.splits.task)
        programs, samples = (
            state.module.programs_at(state.steps),
            state.variables.hold(engine, *self._batch, order[::-1]),
        )
        return engine.run(programs, samples, state.begin_steps(rates))

    def _diverged(self, symptom: str, cause: str = "") -> Diverged:
        return super()._diverged(symptom, cause or "An iterable cannot be replayed to find the layer")


def with_batches(state: ModelState, options: dict[str, Any]) -> dict[str, Any]:
    """The options of `fit`, with arrays for iterables: all batches to validate on, and the first to train on."""
    data, epochs = options["data"], options["epochs"]
    if are_batches(options["validation"], state):
        options = options | {"validation": joined(state, options["validation"])}
    if not are_batches(data, state):
        return options
    if options["resume"] or state.world.size > 1:
        raise Error("an iterable cannot be resumed, or shared among ranks. Give a pair of arrays or a data set")
    if epochs is None:
        epochs = 1 if isinstance(data, Iterator) else state.settings.epochs
    batches = Batches(state, data, epochs)
    return options | {"data": batches.first, "batches": batches, "epochs": epochs}
