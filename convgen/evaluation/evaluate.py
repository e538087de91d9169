"""`convgen evaluate`: a model's figures on labelled data, class by class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convgen.api import Model
from convgen.data.holdout import SampleRecord
from convgen.data.sources import Dataset, left_out
from convgen.data.split import Split
from convgen.errors import Error, as_error
from convgen.evaluation.scorers import BoxScorer, ClassScorer, DistanceScorer, LabelScorer, Scorer, ValueScorer
from convgen.graph.named import SOLE, by_name
from convgen.prediction.inference import Postprocessor, outputs_of, units_warning, view_of
from convgen.prediction.saved_model import SavedModel
from convgen.report.scores import OutputKind, Scores
from convgen.runs.run_folder import config_of
from convgen.runtime.engine import Array
from convgen.state.metrics import RunningMetrics
from convgen.state.model_spec import spec_of
from convgen.state.model_state import Task
from convgen.state.time_slicer import TimeSlicer
from convgen.training.initialization import SAMPLES_SEEN, initialize_from
from convgen.training.splits import VALIDATION_PARTS, checked_split, evaluation_split, load_splits
from convgen.util.progress import bar

_UNKNOWN_SPLIT = (
    "cannot tell which samples were held out: the run kept no record of them, and its data has changed since the run "
    "or its checkpoint is missing"
)


@dataclass(frozen=True)
class EvaluationData:
    task: Task
    split: Split
    caveat: str = ""
    left_out: Sequence[str] = ()


def evaluation_data(opened: SavedModel, data: str | None, *, include_trained: bool = False) -> EvaluationData:
    """With no `data`, the samples that the run was validated on."""
    model = opened.model
    if data is not None:
        state, dataset = model.state, Dataset(data)
        samples = SampleRecord() if include_trained else model.sample_record(data)
        task, split = checked_split(state, evaluation_split(state, dataset, model.schema, samples))
        caveat = units_warning(model, split.batch(slice(SAMPLES_SEEN))[0], split.name(0))
        spec = spec_of(state, model.schema)
        roots = dataset.roots if len(dataset.parts(spec)) == 1 else ()  # or else the other parts would be listed
        return EvaluationData(task, split, caveat, left_out(roots, [split]) if roots else split.left_out)
    if include_trained:
        raise Error("--include-trained is for the samples that --data names")
    if model.definition.settings.data is None and model.definition.settings.validation is None:
        raise Error("the model names no data, as after training on arrays. Give --data")
    config, samples = config_of(opened.folder) if opened.folder else None, model.sample_record()
    with as_error(lambda error: f"{str(error).rstrip('.')}. --data names other data than the run's own", Error):
        task, split = _validation_samples(model, samples)
        is_changed = config is not None and config.validation_fingerprint not in (None, split.fingerprint)
        if is_changed and samples.unrecorded and model.provenance.samples is None:
            raise Error(_UNKNOWN_SPLIT)
    caveat = "the data has changed since the run, so the figures may not be those of its log" * is_changed
    return EvaluationData(task, split, caveat, split.left_out)


def _validation_samples(model: Model, samples: SampleRecord) -> tuple[Task, Split]:
    state, settings = model.state, model.definition.settings
    is_weighted = any(
        each.class_weights for each in state.task().loss.by_output.values()
    )  # by the training data's classes
    if settings.validation is not None and (settings.data is None or not (is_weighted or samples.held_out)):
        split = evaluation_split(state, settings.validation, model.schema, samples, *VALIDATION_PARTS)
        return checked_split(state, split)
    splits = load_splits(state, None, None, model.schema, samples, only_held_out=True)
    if splits.validation is None:
        too_few = f"{settings.data} has no held-out samples: it is too small, or the model was trained on all of it"
        raise Error(_UNKNOWN_SPLIT if samples.unrecorded else too_few)
    if is_weighted:
        initialize_from(state, splits)
    return splits.task, splits.validation


def evaluate(
    model: Model, scored: EvaluationData, conf: float | None = None, iou: float | None = None
) -> dict[str, tuple[Scores, Array]]:
    """For each output that has targets: the scores, and each sample's error for ranking the worst."""
    state, split, engine = model.state, scored.split, model.state.engine(scored.task)
    posts = {name: Postprocessor(view_of(model, name), task) for name, task in scored.task.by_output.items()}
    scorers = {name: _scorer(post, by_pixel=len(state.output_shapes[name]) > 1) for name, post in posts.items()}
    if model.definition.detector or (conf, iou) != (None, None):
        from convgen.api.detection import detector_of

        scorers[SOLE] = BoxScorer(detector_of(model.definition, conf, iou), split, conf)
    metrics, errors = RunningMetrics(), {name: np.empty(len(split)) for name in posts}
    with bar("evaluating", len(split)) as progress:
        for rows in TimeSlicer(state.options.batch).slices(len(split), most=split.most_at_once):
            inputs, targets = split.batch(rows)
            outputs = outputs_of(state, inputs, split.select(rows).name)
            for name, post in posts.items():
                errors[name][rows] = scorers[name].add(post.scores(outputs[name]), post.targets(by_name(targets)[name]))
            metrics.add(engine.run(("evaluate",), state.variables.hold(engine, inputs, targets)))
            progress.update(rows.stop - rows.start)

    def scores(post: Postprocessor, name: str) -> Scores:
        (totals, by_class), own = (scorer := scorers[name]).figures(), metrics.parts.get(name, metrics)
        if post.is_binary and post.kind == "mask":
            totals = {**totals, "mean_iou": by_class[1]["iou"]}  # of the one output, as in metrics.jsonl
        totals = {**totals, "loss": own.loss if np.isfinite(own.loss) else None}
        confusions = scorer.confusions if isinstance(scorer, ClassScorer) else {}
        kind: OutputKind = "distance" if post.loss.threshold and post.kind == "values" else post.kind
        return Scores(kind, split.where, len(split), totals, post.names, by_class, confusions)

    return {name: (scores(post, name), errors[name]) for name, post in posts.items()}


def _scorer(post: Postprocessor, by_pixel: bool) -> Scorer:
    if post.loss.threshold:
        return DistanceScorer(post.loss.threshold, post.loss.ignore)
    if post.kind in ("classes", "mask"):
        return ClassScorer(len(post.names), post.loss.ignore, by_pixel)
    if post.kind == "labels":
        return LabelScorer(len(post.names), by_pixel, post.loss.ignore)
    return ValueScorer(len(post.names), post.loss.ignore)
