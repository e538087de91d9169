"""Opens a run, new or resumed: claims its folder, reads and checks the data, and makes the trainer."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from time import time

import numpy as np

from convgen.data.sources import Source, absolute_source, is_arrays
from convgen.errors import Error
from convgen.language import Definition, Settings
from convgen.language.expansion import Layer
from convgen.layers.context import Value
from convgen.layers.signature import Call
from convgen.runs.checkpoint import Checkpoint, Machine, RunConfig
from convgen.runs.run_folder import RunFolder, config_of
from convgen.runs.weights import Provenance
from convgen.state.model_state import ModelState
from convgen.training.batches import Batches, BatchTrainer
from convgen.training.initialization import learn_scaling
from convgen.training.splits import TrainingData, load_splits
from convgen.training.trainer import Trainer
from convgen.util.console import PLACES

_ReadData = Callable[[Source | None, Source | None], TrainingData]
_MOST_NOTES = 8
_STEPS_COMPARED = 10_000  # of a resumed run, to see whether its schedule has changed
# Settings that may change on resuming, as after a NaN. Data is compared by its content, not by its path.
_ADJUSTABLE = ("optimizer", "schedule", "clip", "patience", "validate_every")
_FREE = ("epochs", *PLACES)


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.fit`."""

    data: Source | None = None
    validation: Source | None = None
    epochs: int | None = None
    out: Path | None = None
    overwrite: bool = False
    resume: bool = False
    stop_after: int | None = None
    progress: bool = True
    batches: Batches | None = None  # to train on in place of `data`, which has the first of them


@contextmanager
def open_run(state: ModelState, provenance: Provenance, request: Request, read: _ReadData) -> Iterator[Trainer]:
    """`read` gives the data of a run that starts from its beginning."""
    world, out = state.world, request.out
    with world.failing_together(), ExitStack() as stack:
        _check_that_ranks_agree(state, request)
        folder = RunFolder(out, state.definition) if out and world.is_root else None

        def claim() -> tuple[RunConfig | None, Checkpoint | None]:
            if not folder:
                return None, None
            stack.enter_context(folder)
            return (config_of(folder.path), folder.checkpoint()) if request.resume else (None, None)

        earlier, checkpoint = world.run_on_root(claim)
        if earlier:
            earlier_model = earlier.provenance.definition(state.definition.path)
            request = _as_resumed(request, earlier.provenance, provenance, state.settings)
            provenance = replace(provenance, name=earlier.provenance.name)  # also when resumed from its own model.net
            if request.epochs is None and state.settings.epochs == earlier_model.settings.epochs:
                request = replace(request, epochs=earlier.epochs)  # the run's own, as the setting has not changed
        config = _config(state, provenance, request)
        if checkpoint and out:
            _check_resumed_model(state, earlier_model, checkpoint, config, out)
            saved = checkpoint.config.provenance
            state.set_class_labels(saved.class_labels)
            splits = load_splits(state, request.data, request.validation, saved.schema, saved.samples)
        else:
            if request.resume:
                world.note(f"{out} has no checkpoint yet, so the run starts from the beginning")
            overwrite = request.overwrite or request.resume  # a resumed start may still have an old run to replace
            world.run_on_root(lambda: folder.start(config, overwrite=overwrite) if folder else None)
            splits = read(request.data, request.validation)
            _print_notes(state, splits)
        config = _with_data(config, splits, fingerprinted=bool(out) or world.size > 1)
        if len(set(world.allgather((config.train_fingerprint, config.validation_fingerprint)))) > 1:
            raise Error("the ranks have different data. Each needs the same copy of all of it")
        if checkpoint and out:
            _check_resumed_data(state, checkpoint, config, splits, out)
            scaling = state.definition.scaling
            stored = checkpoint.state_dict  # the trainer refuses tensors that do not fit
            state.write({v: stored[v.name] for v in scaling if np.shape(stored.get(v.name, 0)) == v.shape})
        else:  # before an engine holds the samples, which the scaling may have to centre
            learn_scaling(state, splits.train)
        progress, stop_after = request.progress, request.stop_after
        kind = partial(BatchTrainer, batches=request.batches) if request.batches else Trainer
        trainer = kind(state, splits, config, folder, checkpoint, stop_after=stop_after, progress=progress)
        del checkpoint
        yield stack.enter_context(trainer)


def _check_that_ranks_agree(state: ModelState, request: Request) -> None:
    """Ranks with different settings would allreduce the gradients of different models, or deadlock."""
    world, definition = state.world, state.definition
    if world.size == 1:
        return
    names = [name for name in vars(state.settings) if name not in PLACES]  # data is compared by its content
    own: dict[str, object] = {name: _shown(definition, name) for name in names}
    own |= {"epochs": own["epochs"] if request.epochs is None else str(request.epochs)}
    own |= {"stop_after": request.stop_after, "resume": request.resume, "out": request.out is not None}
    own |= {"layers": [_outline(layer) for layer in definition.layers]}
    first, *others = world.allgather(own)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if first[name] != other[name]]:
            raise Error(
                f"ranks 0 and {rank} differ in `{differing[0]}`. Ranks train one model together, so all need the same "
                "file and options. Start separate runs with a launcher each"
            )


def _print_notes(state: ModelState, splits: TrainingData) -> None:
    """Prints the notes for a new run: unused data, and settings that may not do what the user expects."""
    settings, schedule = state.settings, state.settings.schedule
    lines = splits.left_out()
    for line in lines[:_MOST_NOTES]:
        state.world.note(f"left out {line}")
    if lines[_MOST_NOTES:]:
        state.world.note(f"{len(lines) - _MOST_NOTES:,} more kinds of things are left out. `convgen data` lists all")
    if splits.validation is None and splits.schema.kind:
        state.world.note("there are too few samples to validate on, apart from trained ones. Give --validation")
    if settings.freeze and not state.has_given_weights and state.class_labels is None:
        state.world.note("`freeze` keeps layers at their random first weights. Give --weights to fine-tune")
    if state.steps and not schedule.is_constant:
        state.world.note(f"`schedule {schedule.name}` starts anew in each fit. resume=True continues one in `out`")


def _as_resumed(request: Request, earlier: Provenance, provenance: Provenance, settings: Settings) -> Request:
    """A resumed run finds its own data, unless it is given other."""
    places = {**earlier.lost_places(settings), **earlier.settings}
    unset = [name for name in ("data", "validation") if vars(request)[name] is None and name not in provenance.settings]
    return replace(request, **{name: places[name] for name in unset if name in places})


def _config(state: ModelState, provenance: Provenance, request: Request) -> RunConfig:
    """The run's configuration, with the paths of the data that it really uses, or None for arrays."""
    sources = {"data": request.data, "validation": request.validation}
    places = {
        name: None if is_arrays(each) else absolute_source(each) for name, each in sources.items() if each is not None
    }
    machine = Machine(state.target, state.options.threads, state.world.size, state.threads_were_given)
    epochs = state.settings.epochs if request.epochs is None else request.epochs
    provenance = replace(provenance, settings={**provenance.settings, **places})
    return RunConfig(provenance, epochs, machine, opened_at=time(), opened_in=request.out.name if request.out else "")


def _with_data(config: RunConfig, splits: TrainingData, *, fingerprinted: bool) -> RunConfig:
    schema = config.provenance.schema if splits.schema.is_blank else splits.schema
    class_labels = splits.task.class_labels
    provenance = replace(config.provenance, schema=schema, class_labels=class_labels, samples=splits.samples)
    train, validation = splits.fingerprints if fingerprinted else (None, None)  # they may take a pass over all samples
    return replace(config, provenance=provenance, train_fingerprint=train, validation_fingerprint=validation)


def _check_resumed_model(
    state: ModelState, was: Definition, checkpoint: Checkpoint, config: RunConfig, folder: Path
) -> None:
    """`was` is the run's model read anew, so that only its meaning counts, and not its comments or spelling."""
    now, earlier = state.definition, checkpoint.config
    old_weights, new_weights = (each.provenance.place("weights") for each in (earlier, config))
    if now.settings.weights and not was.settings.weights:
        raise _refusal(folder, f"it did not start from the weights in {now.settings.weights}")
    differing = [name for name, value in vars(was.settings).items() if value != getattr(now.settings, name)]
    if str(was.settings.loss) == str(now.settings.loss):  # a formula's labels are other objects in each reading
        differing = [name for name in differing if name != "loss"]
    same_slots = was.settings.optimizer().slots == now.settings.optimizer().slots
    for name in differing:
        if name not in (*_FREE, *_ADJUSTABLE) or (name == "optimizer" and not same_slots):
            raise _refusal(folder, f"its `{name}` was {_shown(was, name)}, and is now {_shown(now, name)}")
    for old, new in zip_longest(was.layers, now.layers):
        if not (old and new and _outline(old) == _outline(new)):
            raise _refusal(folder, f"the model has changed, at {(new or old).name}")
    ends = [
        ", ".join(value.name + f" as {name}" * bool(name) for name, value in each.outputs.items())
        for each in (was, now)
    ]
    if ends[0] != ends[1]:
        raise _refusal(folder, f"the model's output was {ends[0]}, and is now {ends[1]}")
    if config.epochs < (done := len(checkpoint.history())):
        raise Error(f"{folder} has had {done} epochs already. `epochs` counts from the start of the run, so give more")
    for name in differing:
        if name in _ADJUSTABLE:
            state.world.note(f"`{name}` was {_shown(was, name)}, and is {_shown(now, name)} from here on")
    if old_weights and new_weights and old_weights != new_weights and Path(new_weights).exists():
        state.world.note(f"the run goes on from its checkpoint, and does not read {new_weights}")
    if str(config.machine) != str(earlier.machine):
        state.world.note(
            f"the run was on {earlier.machine}, and continues on {config.machine}. "
            "Its results will differ a little from an unbroken run's"
        )


def _check_resumed_data(
    state: ModelState, checkpoint: Checkpoint, config: RunConfig, splits: TrainingData, folder: Path
) -> None:
    earlier, validation = checkpoint.config, splits.validation
    if config.train_fingerprint != earlier.train_fingerprint:
        raise _refusal(folder, f"the training data ({splits.train.where}) is not what it was trained on")
    if config.validation_fingerprint != earlier.validation_fingerprint:
        where = validation.where if validation else "none"
        raise _refusal(folder, f"the validation data ({where}) is not what it was validated on")
    settings, count = state.settings, checkpoint.position.steps
    steps = np.arange(0, count, 1 + count // _STEPS_COMPARED)
    epoch_steps = math.ceil(len(splits.train) / settings.batch)
    taken, planned = (settings.schedule.rates(1, steps, epoch_steps, each.epochs) for each in (earlier, config))
    if not np.array_equal(taken, planned):
        state.world.note(
            f"`schedule {settings.schedule.name}` was spread over {earlier.epochs} epochs. From here on it follows its "
            f"curve for {config.epochs}, so the result is not that of {config.epochs} epochs at one go. "
            "To pause a run, use --stop-after"
        )


def _outline(layer: Layer) -> str:
    """What a layer does and reads, wherever it stands in the file and however it is spelt."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.name if isinstance(value, Value) else value

    return repr(
        (
            layer.name,
            layer.kind,
            layer.inputs,
            layer.owner,
            {name: plain(each) for name, each in layer.arguments.items()},
        )
    )


def _shown(definition: Definition, name: str) -> str:
    """A setting, for a message."""
    value = getattr(definition.settings, name)
    if value in (None, ()):
        return "not set"
    if is_dataclass(value) and not isinstance(value, Call):
        return " ".join(f"{part}={each}" for part, each in vars(value).items() if each is not None) or "set"
    return "; ".join(map(str, value if isinstance(value, tuple) else [value]))


def _refusal(folder: Path, reason: str) -> Error:
    advice = f"Undo that, or start a new run: leave out --resume, and give --weights {folder} to keep what it learnt"
    return Error(f"cannot resume {folder}: {reason}. {advice}")
