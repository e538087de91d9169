"""`convgen report`: renders a self-contained HTML page."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from convgen.backends.common.templates import environment
from convgen.data.schema import Schema
from convgen.language.source import printable
from convgen.layers.arguments import format_shape, format_shapes
from convgen.report import galleries, plots, summary
from convgen.report.scores import Observations, ReportData, Scores, best_epoch, format_metric, joint_scores, title
from convgen.runtime.engine import Array

_MAX_CONFUSIONS = 10
_LEADING_FOLDERS = re.compile(r"(?<!\S)(\w:)?[/\\].+[/\\](?=[^/\\]+[/\\][^/\\]+$)")


def page(data: ReportData) -> str:
    definition, seen, history = data.definition, data.observations, data.history
    layers, gradients = summary.LayerTable(definition), seen.gradients if seen else {}
    weights = {name: each for name, each in data.tensors.items() if summary.is_weight(name)}
    kernels = {name: each for name, each in weights.items() if each.ndim > 1} or weights
    columns = {name: data.schema.of(name).feature_columns for name in definition.inputs}
    html = environment().overlay(autoescape=True, keep_trailing_newline=False)
    html.filters = html.filters | {"printable": printable, "format_shapes": format_shapes, "short_path": _short_path}
    return html.get_template("report/page.html.jinja").render(
        data=data,
        definition=definition,
        seen=seen,
        summary=summary,
        plots=plots,
        galleries=galleries,
        headlines=_headlines(data, layers),
        layers=layers.rows,
        best=best_epoch(history, by_loss=data.best_by_loss, monitor=definition.settings.monitor) if history else {},
        epoch_headings=[title(name) for name in history[-1]] if history else [],
        epochs=[[format_metric(name, line.get(name)) for name in history[-1]] for line in history],
        results=[_results(name, *each, columns) for name, each in data.by_output.items()],
        filters=galleries.filters(data),
        distributions=kernels and plots.distributions(kernels, gradients),
        tensors=_tensor_rows(weights, gradients),
    )


def _results(name: str, schema: Schema, seen: Observations, columns: Mapping[str, Sequence[str]]) -> dict[str, object]:
    """What the page shows of one output."""
    return {
        "name": name,
        "scores": seen.scores,
        "fit": seen.fit,
        "legend": galleries.legend(schema, seen),
        "confused": _most_confused(seen.scores),
        "mistakes": [galleries.mistake_gallery(each, seen.scores, schema, columns) for each in seen.mistakes],
    }


def _headlines(data: ReportData, layers: summary.LayerTable) -> dict[str, str]:
    """Without data, the last epoch's metrics are shown."""
    history, seen = data.history, data.observations
    scores = joint_scores({name: each.scores for name, (_, each) in data.by_output.items()})
    metrics = scores.totals if seen else history[-1] if history else {}
    headlines = {
        title(name): format_metric(name, value)
        for name, value in metrics.items()
        if value is not None and (seen or name.startswith("val_") or name == "loss")
    }
    headlines["parameters"] = _rounded(layers.parameters)
    headlines["FLOPs a sample"] = _rounded(layers.flops)
    if history:
        seconds = sum(line.get("seconds") or 0 for line in history)
        time = f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
        headlines[f"for {len(history):,} epoch{'s' * (len(history) > 1)}"] = time
    return headlines


def _short_path(text: str) -> str:
    """Cuts an absolute path to its last two parts."""
    return _LEADING_FOLDERS.sub("\N{HORIZONTAL ELLIPSIS}/", printable(text))


def _rounded(count: int) -> str:
    units = ((10**12, "T"), (10**9, "G"), (10**6, "M"))
    return next((f"{count / unit:.3g} {letter}" for unit, letter in units if count >= unit), f"{count:,}")


def _most_confused(scores: Scores) -> list[list[str]]:
    wrong = [(count, *pair) for pair, count in scores.confusions.items() if pair[0] != pair[1]]
    wrong.sort(key=lambda each: (-each[0], each))
    return [[scores.names[truth], scores.names[choice], f"{n:,}"] for n, truth, choice in wrong[:_MAX_CONFUSIONS]]


def _tensor_rows(weights: Mapping[str, Array], gradients: Mapping[str, Array]) -> list[list[str]]:
    rows = []
    for name, values in weights.items():
        metrics = [f"{value:.3g}" for value in (values.mean(), values.std(), np.abs(values).max())]
        gradient = gradients.get(name)
        rms = "-" if gradient is None else f"{np.sqrt(np.square(gradient, dtype=float).mean()):.2e}"
        zeros = "-" if gradient is None else f"{(gradient == 0).mean():.0%}"
        rows.append([name, format_shape(values.shape), *metrics, rms, zeros])
    return rows
