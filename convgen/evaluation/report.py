"""`convgen report`: finds out what the page shows."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from convgen.api import Model
from convgen.data.arrays import is_ignored
from convgen.data.missing import missing_rows
from convgen.data.schema import Schema
from convgen.data.split import Split
from convgen.detection.decoding import find_boxes
from convgen.errors import Error
from convgen.evaluation.evaluate import EvaluationData, evaluate, evaluation_data
from convgen.graph.named import for_each
from convgen.prediction.inference import Postprocessor, outputs_of, view_of
from convgen.prediction.saved_model import SavedModel, read_history
from convgen.report.scores import Observations, ReportData, WorstSample
from convgen.runs.run_folder import config_of
from convgen.runtime.engine import Array
from convgen.util.progress import Bar, stage_bar

_MOST_MISTAKES = 12
_MOST_DOTS = 500


def report(opened: SavedModel, data: str | None) -> tuple[str, str]:
    """The page, and a note for the user. Where the run's own data is gone, the page does without it."""
    model, scored = opened.model, None
    try:
        scored = evaluation_data(opened, data)
        message = scored.caveat
    except Error as error:
        if data is not None:
            raise
        message = f"without data, the report lacks results, mistakes, feature maps and gradients: {error}"
    with stage_bar("", 4 if scored else 1, delay=0) as bar:
        parts = _observations(model, scored, bar) if scored else {}
        _begin(bar, "plots")
        from convgen.report.page import page

        history, task = read_history(opened.folder), scored.task if scored else model.state.task()
        where, tensors = str(opened.weights or model.definition.path), model.tensors()
        by_loss = bool(opened.folder and (config := config_of(opened.folder)) and config.best_by_loss)
        shown = ReportData(
            where, model.definition, model.schema, task.loss.name, history, tensors, parts, message, by_loss
        )
        return page(shown), message


def _observations(model: Model, scored: EvaluationData, bar: Bar) -> dict[str, tuple[Schema, Observations]]:
    """For each output, with the schema to draw it by. The feature maps and gradients are the same for all."""
    state, split = model.state, scored.split
    some = np.random.default_rng(0).permutation(len(split))  # the first samples may all be of one class
    _begin(bar, "results")
    results = evaluate(model, scored)
    _begin(bar, "feature maps")
    order = np.argsort(-next(iter(results.values()))[1], kind="stable")
    typical = split.select(order[len(order) // 2 :][:1])
    layers = {name: each[0] for name, each in state.layer_outputs(typical.batch(slice(None))[0]).items()}
    _begin(bar, "gradients")
    batch = some[: state.options.batch]
    gradients = state.gradients(scored.task, *split.batch(batch))[1] if state.trainable else {}
    parts, sample = {}, (typical.name(0), typical.take(slice(None))[0][0], layers, gradients, len(batch))
    for name, (scores, errors) in results.items():
        post = Postprocessor(view_of(model, name), scored.task.by_output[name])
        tried = partial(_tried, model, split, name, post)
        labelled = some[~missing_rows(split.of(name).targets)[split.rows[some]]]
        fit = tried(labelled[:_MOST_DOTS]) if scores.kind == "values" and len(labelled) else None
        parts[name] = post.schema, Observations(scores, _mistakes(model, split, errors, tried), *sample, fit)
    return parts


def _tried(model: Model, split: Split, name: str, post: Postprocessor, numbers: Array) -> tuple[Array, Array]:
    """Some samples' targets and scores, for one output."""
    targets, given = split.of(name).take(numbers)[1], split.batch(numbers)[0]
    scores, targets = (
        post.scores(outputs_of(model.state, given, split.select(numbers).name)[name]),
        post.targets(targets),
    )
    if (ignored := is_ignored(targets, post.loss.ignore)).any() and not post.loss.takes_classes:
        # Drawn as the model's own answer, they show no error.
        targets = np.where(ignored, scores[:, 1:] > 0.5 if post.is_binary else scores, targets)
    return targets, scores


def _mistakes(
    model: Model, split: Split, errors: Array, tried: Callable[[Array], tuple[Array, Array]]
) -> list[WorstSample]:
    worst = np.argsort(-errors, kind="stable")[:_MOST_MISTAKES]
    (targets, scores), inputs = tried(worst), split.batch(worst)[0]
    frames, detector = None if split.frames is None else split.frames[split.rows[worst]], model.definition.detector
    results = find_boxes(detector, scores, frames) if detector else scores
    return [
        WorstSample(split.name(number), for_each(itemgetter(at), inputs), targets[at], outputs, errors[number])
        for at, (number, outputs) in enumerate(zip(worst, results, strict=True))
        if errors[number] > 0
    ]


def _begin(bar: Bar, stage: str) -> None:
    if not bar.disable:
        bar.update(bool(bar.desc))
        bar.set_description_str(f"{stage:12}")
