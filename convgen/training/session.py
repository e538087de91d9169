"""Opens a run, new or resumed: claims its folder, reads the data and makes the trainer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from convgen.data.schema import Schema
from convgen.data.sources import Source, is_arrays, settled
from convgen.errors import Error
from convgen.training import resuming
from convgen.training.checkpoint import Checkpoint, Machine, Plan
from convgen.training.fine_tuning import Start, material_for
from convgen.training.learner import Learner
from convgen.training.preparation import Material, gather
from convgen.training.run_folder import RunFolder, plan_of
from convgen.training.trainer import Trainer
from convgen.training.weights import Provenance


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.fit`."""

    data: Source | None
    validation: Source | None
    epochs: int | None
    out: Path | None
    overwrite: bool
    resume: bool
    stop_after: int | None
    progress: bool


@contextmanager
def open_run(learner: Learner, provenance: Provenance, request: Request, start: Start | None) -> Iterator[Trainer]:
    """`start` describes weights from elsewhere that this run is the first to train."""
    team, out = learner.team, request.out
    with team.failing_together(), ExitStack() as stack:
        folder = RunFolder(out, learner.definition) if out and team.leads else None

        def claim() -> tuple[Plan | None, Checkpoint | None]:
            if not folder:
                return None, None
            stack.enter_context(folder)
            return (plan_of(folder.path), folder.checkpoint()) if request.resume else (None, None)

        earlier, checkpoint = team.from_leader(claim)
        if earlier:
            was = resuming.definition_of(earlier, learner.definition)
            request = _with_data_of(earlier, request, provenance)
            if request.epochs is None:
                request = replace(request, epochs=resuming.planned_epochs(earlier, was, learner.definition))
        plan = _plan(learner, provenance, request)
        if checkpoint and out:
            resuming.check_model(learner, was, checkpoint, plan, out)
            material = gather(learner, request.data, request.validation, checkpoint.plan.provenance.schema)
        else:
            if request.resume:
                team.note(f"{out} has no checkpoint yet, so the run starts from the beginning")
            overwrite = request.overwrite or request.resume  # all that is there was to be overwritten when it started
            team.from_leader(lambda: folder.start(plan, overwrite=overwrite) if folder else None)
            read = partial(gather, learner, request.data, request.validation)
            material = material_for(learner, start, read) if start else read(provenance.schema)
        plan = _with_data(plan, material, fingerprinted=bool(out) or team.size > 1)
        if len(set(team.everyones((plan.train_fingerprint, plan.validation_fingerprint)))) > 1:
            raise Error("the ranks have different data. Each needs the same copy of all of it")
        if checkpoint and out:
            resuming.check_data(learner, checkpoint, plan, material, out)
        trainer = Trainer(
            learner, material, plan, folder, checkpoint, stop_after=request.stop_after, progress=request.progress
        )
        del checkpoint
        yield stack.enter_context(trainer)


def _with_data_of(earlier: Plan, request: Request, provenance: Provenance) -> Request:
    def source(name: str) -> Source | None:
        given: Source | None = getattr(request, name)
        return earlier.provenance.settings.get(name) if given is None and name not in provenance.settings else given

    return replace(request, data=source("data"), validation=source("validation"))


def _plan(learner: Learner, provenance: Provenance, request: Request) -> Plan:
    """It names the data that the run really uses, or none for arrays."""
    sources = {"data": request.data, "validation": request.validation}
    places = {name: None if is_arrays(each) else settled(each) for name, each in sources.items() if each is not None}
    machine = Machine(learner.target, learner.options.threads, learner.team.size, learner.threads_were_given)
    epochs = learner.settings.epochs if request.epochs is None else request.epochs
    return Plan(replace(provenance, settings={**provenance.settings, **places}), epochs, machine)


def _with_data(plan: Plan, material: Material, *, fingerprinted: bool) -> Plan:
    schema = plan.provenance.schema if material.schema == Schema() else material.schema
    provenance = replace(plan.provenance, schema=schema, class_labels=material.task.loss.takes_classes)
    if not fingerprinted:  # that may take a pass over all the samples
        return replace(plan, provenance=provenance)
    held = material.validation.fingerprint if material.validation else None
    return replace(
        plan, provenance=provenance, train_fingerprint=material.train.fingerprint, validation_fingerprint=held
    )
