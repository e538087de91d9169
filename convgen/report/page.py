"""`convgen report`: findings as one HTML page that needs nothing else."""

import re
from collections.abc import Mapping

import jinja2
import numpy as np

from convgen.language.source import printable
from convgen.layers.arguments import format_shape
from convgen.report import galleries, plots, summary
from convgen.report.diagram import diagram
from convgen.report.lint import lint
from convgen.report.report_data import ReportData
from convgen.report.scores import Scores, shown, title
from convgen.runtime.engine import Array
from convgen.util.resources import TEMPLATES

_MOST_CONFUSIONS = 10
_LEADING_FOLDERS = re.compile(r"(?<!\S)/.+/(?=[^/]+/[^/]+$)")


def page(findings: ReportData) -> str:
    definition, seen, history = findings.definition, findings.observations, findings.history
    rows, gradients = summary.rows_of(definition), seen.gradients if seen else {}
    weights = {name: each for name, each in findings.tensors.items() if summary.is_weight(name)}
    kernels = {name: each for name, each in weights.items() if each.ndim > 1} or weights
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES / "report"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "format_shape": format_shape, "brief": _brief}
    return environment.get_template("page.html.jinja").render(
        findings=findings,
        definition=definition,
        seen=seen,
        headlines=_headlines(findings, rows),
        diagram=diagram(definition),
        summary=summary,
        layers=[row.cells for row in rows],
        lint=lint(definition),
        curves=history and plots.curves(history),
        epoch_headings=[title(name) for name in history[-1]] if history else [],
        epochs=[[shown(name, line.get(name)) for name in history[-1]] for line in history],
        confusion=seen and seen.scores.confusions and plots.confusion(seen.scores),
        fit=seen and seen.fit and plots.fit(*seen.fit, seen.scores.names),
        legend=galleries.legend(findings, seen) if seen else [],
        confused=_most_confused(seen.scores) if seen else [],
        mistakes=galleries.mistakes(findings, seen) if seen else [],
        filters=galleries.filters(findings),
        feature_maps=galleries.feature_maps(definition, seen) if seen else [],
        distributions=kernels and plots.distributions(kernels, gradients),
        tensors=_tensor_rows(weights, gradients),
    )


def _headlines(findings: ReportData, rows: list[summary.Row]) -> dict[str, str]:
    """Without data, the last epoch's figures stand in."""
    history, seen = findings.history, findings.observations
    figures = seen.scores.totals if seen else history[-1] if history else {}
    headlines = {
        title(name): shown(name, value)
        for name, value in figures.items()
        if value is not None and (seen or name.startswith("val_") or name == "loss")
    }
    headlines["parameters"] = _rounded(sum(row.parameters for row in rows))
    headlines["FLOPs a sample"] = _rounded(sum(row.flops for row in rows))
    if history:
        seconds = sum(line.get("seconds") or 0 for line in history)
        time = f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
        headlines[f"for {len(history):,} epoch{'s' * (len(history) > 1)}"] = time
    return headlines


def _brief(text: str) -> str:
    """A long path by its last parts."""
    return _LEADING_FOLDERS.sub("\N{HORIZONTAL ELLIPSIS}/", printable(text))


def _rounded(count: int) -> str:
    units = ((10**12, "T"), (10**9, "G"), (10**6, "M"))
    return next((f"{count / unit:.3g} {letter}" for unit, letter in units if count >= unit), f"{count:,}")


def _most_confused(scores: Scores) -> list[list[str]]:
    wrong = [(count, *pair) for pair, count in scores.confusions.items() if pair[0] != pair[1]]
    wrong.sort(key=lambda each: (-each[0], each))
    return [[scores.names[truth], scores.names[choice], f"{n:,}"] for n, truth, choice in wrong[:_MOST_CONFUSIONS]]


def _tensor_rows(weights: Mapping[str, Array], gradients: Mapping[str, Array]) -> list[list[str]]:
    rows = []
    for name, values in weights.items():
        figures = [f"{figure:.3g}" for figure in (values.mean(), values.std(), np.abs(values).max())]
        gradient = gradients.get(name)
        slopes = ["-", "-"]
        if gradient is not None:
            slopes = [f"{np.sqrt(np.square(gradient, dtype=float).mean()):.2e}", f"{(gradient == 0).mean():.0%}"]
        rows.append([name, format_shape(values.shape), *figures, *slopes])
    return rows
