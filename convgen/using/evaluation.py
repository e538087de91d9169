"""`convgen evaluate`: a model's figures on labelled data, class by class."""

from dataclasses import dataclass

import numpy as np

from convgen.data.dataset import Split
from convgen.errors import Error
from convgen.model import Model
from convgen.progress import bar
from convgen.report.scores import Scores
from convgen.runtime.engine import Array
from convgen.training.learner import Task
from convgen.training.pace import Pace
from convgen.training.preparation import checked_split, evaluation_split, gather, learn_from
from convgen.training.run_folder import plan_of
from convgen.training.tally import Tally
from convgen.using.opening import Opened
from convgen.using.readout import SAMPLES_SEEN, Readout, outputs_of, unlike_training
from convgen.using.scoring import ClassScorer, LabelScorer, Scorer, ValueScorer


@dataclass(frozen=True)
class Exam:
    task: Task
    split: Split
    caveat: str = ""


def exam_for(opened: Opened, data: str | None) -> Exam:
    """With no `data`, the samples that the run was validated on."""
    learner, settings = opened.model.learner, opened.model.definition.settings
    schema = opened.model.schema
    plan = plan_of(opened.folder) if opened.folder else None
    if data is not None:
        task, split = checked_split(learner, evaluation_split(learner, data, "--data", schema))
        if plan and plan.train_fingerprint and split.includes(plan.train_fingerprint):
            return Exam(task, split, "the model was trained on these samples, so the figures flatter it")
        return Exam(task, split, unlike_training(learner, split.take(slice(SAMPLES_SEEN))[0], split.name(0)))
    if settings.data is None and settings.validation is None:
        raise Error("the model names no data, as after training on arrays. Give --data")
    is_weighted = learner.task().loss.class_weights is not None  # by the training data's classes
    try:
        if settings.validation is not None and (settings.data is None or not is_weighted):
            task, split = checked_split(learner, evaluation_split(learner, settings.validation, "validation", schema))
        else:
            material = gather(learner, None, None, schema)
            if material.validation is None:
                raise Error(f"{settings.data} is too small to hold a part out")
            task, split = material.task, material.validation
            if is_weighted:
                learn_from(learner, material)
    except Error as error:
        raise Error(f"{str(error).rstrip('.')}. --data names other data than the run's own") from error
    if plan and plan.validation_fingerprint not in (None, split.fingerprint):
        return Exam(task, split, "these are not the samples that the run was validated on: its data has changed since")
    return Exam(task, split)


def evaluate(model: Model, exam: Exam) -> tuple[Scores, Array]:
    """Also gives how bad each sample's result is."""
    learner, split, readout = model.learner, exam.split, Readout(model, exam.task)
    engine, scorer = learner.engine(exam.task), _scorer(readout, by_pixel=len(learner.output_shape) > 1)
    tally, badness = Tally(), np.empty(len(split))
    with bar("evaluating", len(split)) as progress:
        for part in Pace(learner.options.batch).slices(len(split)):
            inputs, targets = split.take(part)
            outputs = outputs_of(learner, inputs, split.part(part).name)
            badness[part] = scorer.add(readout.scores(outputs), readout.targets(targets))
            tally.add(engine.evaluate(engine.hold(inputs, targets)))
            progress.update(len(inputs))
    totals, rows = scorer.figures()
    if readout.is_binary and readout.kind == "mask":
        totals = {**totals, "mean_iou": rows[1]["iou"]}  # of the one output, as in metrics.jsonl
    totals = {**totals, "loss": tally.loss if np.isfinite(tally.loss) else None}
    return Scores(readout.kind, split.origin, len(split), totals, readout.names, rows, scorer.confusions), badness


def _scorer(readout: Readout, by_pixel: bool) -> Scorer:
    if readout.kind in ("classes", "mask"):
        return ClassScorer(len(readout.names), readout.loss.ignore, by_pixel)
    return LabelScorer(len(readout.names), by_pixel) if readout.kind == "labels" else ValueScorer(len(readout.names))
