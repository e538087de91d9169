"""`convgen report`: finds out what the page shows."""

import numpy as np

from convgen.api import Model
from convgen.data.arrays import is_ignored
from convgen.detection.decoding import find_boxes
from convgen.errors import Error
from convgen.evaluation.evaluate import EvaluationData, evaluate, evaluation_data
from convgen.prediction.inference import Postprocessor, outputs_of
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
        seen = _observations(model, scored, bar) if scored else None
        _begin(bar, "plots")
        from convgen.report.page import page

        post, history = Postprocessor(model, scored.task if scored else None), read_history(opened.folder)
        where = str(opened.weights or model.definition.path)
        loss, tensors = post.loss.name, model.tensors()
        by_loss = bool(opened.folder and (config := config_of(opened.folder)) and config.best_by_loss)
        shown = ReportData(where, model.definition, post.schema, loss, history, tensors, seen, message, by_loss)
        return page(shown), message


def _observations(model: Model, scored: EvaluationData, bar: Bar) -> Observations:
    state, split, post = model.state, scored.split, Postprocessor(model, scored.task)
    some = np.random.default_rng(0).permutation(len(split))  # the first samples may all be of one class

    def tried(numbers: Array) -> tuple[Array, Array, Array]:
        inputs, targets = split.take(numbers)
        scores, targets = post.scores(outputs_of(state, inputs, split.select(numbers).name)), post.targets(targets)
        if (ignored := is_ignored(targets, post.loss.ignore)).any() and not post.loss.takes_classes:
            # Drawn as the model's own answer, they show no error.
            targets = np.where(ignored, scores[:, 1:] > 0.5 if post.is_binary else scores, targets)
        return inputs, targets, scores

    _begin(bar, "results")
    scores, errors = evaluate(model, scored)
    order = np.argsort(-errors, kind="stable")
    worst = order[:_MOST_MISTAKES]
    *worst_samples, worst_scores = tried(worst)
    frames, detector = None if split.frames is None else split.frames[split.rows[worst]], model.definition.detector
    results = find_boxes(detector, worst_scores, frames) if detector else worst_scores
    mistakes = [
        WorstSample(split.name(number), inputs, targets, outputs, errors[number])
        for number, inputs, targets, outputs in zip(worst, *worst_samples, results, strict=True)
        if errors[number] > 0
    ]
    fit = tried(some[:_MOST_DOTS])[1:] if scores.kind == "values" else None
    _begin(bar, "feature maps")
    typical = split.select(order[len(order) // 2 :][:1])
    inputs, _ = typical.take(slice(None))
    outputs = {name: each[0] for name, each in state.layer_outputs(inputs).items()}
    _begin(bar, "gradients")
    batch = some[: state.options.batch]
    gradients = state.gradients(scored.task, *split.take(batch))[1] if state.trainable else {}
    return Observations(scores, mistakes, typical.name(0), inputs[0], outputs, gradients, len(batch), fit)


def _begin(bar: Bar, stage: str) -> None:
    if not bar.disable:
        bar.update(bool(bar.desc))
        bar.set_description_str(f"{stage:12}")
