"""A sweep's trials, best first, as a table and as a plot."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from statistics import fmean, stdev

from convgen.report import theme
from convgen.report.scores import Metrics, cost, format_metric, title
from convgen.report.tables import csv_text, table

METRICS = (
    "val_map",
    "val_map50",
    "val_mean_iou",
    "val_mae",
    "val_accuracy",
    "val_loss",
    "accuracy",
    "loss",
)  # in order of preference
_MAX_CURVES, _MAX_BARS = 10, 40


@dataclass(frozen=True)
class TrialResult:
    choices: Mapping[str, str]
    folder: str
    history: Sequence[Metrics]
    metrics: Metrics  # of the last or the best epoch
    diverged: bool


@dataclass(frozen=True)
class Ranking:
    results: Sequence[TrialResult]
    wanted_metric: str | None = None

    @cached_property
    def metrics(self) -> list[str]:
        """The metrics that the trials have, starting with the one that ranks them."""
        logged = (name for each in self.results for name in each.metrics)
        of_outputs = [
            name for name in logged if name == self.wanted_metric or re.fullmatch(r"val_.+_(accuracy|iou|mae)", name)
        ]
        found = [
            name
            for name in dict.fromkeys((*METRICS, *of_outputs))
            if any(each.metrics.get(name) is not None for each in self.results)
        ]
        return sorted(found or ["loss"], key=lambda name: name != self.wanted_metric)

    @cached_property
    def ranked(self) -> list[TrialResult]:
        """Losses break a tie."""
        order = [self.metrics[0], "val_loss", "loss"]
        return sorted(self.results, key=lambda each: (each.diverged, *(cost(m, each.metrics.get(m)) for m in order)))

    @property
    def winner(self) -> TrialResult | None:
        return next((each for each in self.ranked if not each.diverged), None)

    def as_json(self) -> str:
        records = [
            {"rank": rank, "choices": one.choices, **self._columns(one), "diverged": one.diverged, "run": one.folder}
            for rank, one in enumerate(self.ranked, 1)
        ]
        return json.dumps(records, indent=2)

    def as_csv(self) -> str:
        first = self.ranked[0]
        rows = [
            [rank, *each.choices.values(), *self._columns(each).values(), str(each.diverged).lower(), each.folder]
            for rank, each in enumerate(self.ranked, 1)
        ]
        return csv_text([["rank", *first.choices, *self._columns(first), "diverged", "run"], *rows])

    def __str__(self) -> str:
        first, rows = self.ranked[0], []
        for rank, each in enumerate(self.ranked, 1):
            cells = [format_metric(*item) for item in self._columns(each).items()]
            rows.append([str(rank), *each.choices.values(), "diverged" if each.diverged else cells[0], *cells[1:]])
        lines = table(["rank", *first.choices, *self._columns(first)], rows, 1 + len(first.choices))
        return "\n".join([*lines, *self._over_seeds(), *(["", f"The best is {first.folder}"] * bool(self.winner))])

    def plot(self) -> bytes:
        """A PNG: the best trials' curves, beside each trial's final metric."""
        from convgen.report.plots import draw_curve, scale_curves

        metric, listed = self.metrics[0], self.ranked[:_MAX_BARS]
        with theme.new_figure(11, max(3.8, 1 + 0.26 * len(listed))) as figure:
            curves, dots = figure.subplots(1, 2, width_ratios=(3, 2))
            values = []
            for row, each in enumerate(listed):
                colour, value = f"C{row}" if row < _MAX_CURVES else theme.GREY, each.metrics.get(metric)
                if each.diverged or value is None:
                    word = "diverged" if each.diverged else "no value"
                    dots.text(0.02, row, word, transform=dots.get_yaxis_transform(), va="center", color=theme.RED)
                    continue
                if row < _MAX_CURVES:
                    values += draw_curve(curves, each.history, metric, color=colour, zorder=3 - row / _MAX_CURVES)
                dots.plot(value, row, "o", color=colour, markersize=7)
                text = format_metric(metric, value)
                dots.annotate(text, (value, row), (7, 0), textcoords="offset points", va="center")
            scale_curves(curves, metric, values)
            curves.set_title(title(metric))
            names = [", ".join(f"{name}={value}" for name, value in each.choices.items()) for each in listed]
            dots.set_yticks(range(len(listed)), [theme.label(name, 56) for name in names])
            dots.set(ylim=(len(listed) - 0.5, -0.5), xscale=curves.get_yscale(), xmargin=0.25)
            dots.tick_params(which="both", length=0, labelbottom=False)
            dots.grid(False, axis="x")
            dots.set_title("ranking" if len(listed) == len(self.results) else f"the best {len(listed)}")
            figure.savefig(file := BytesIO(), format="png", dpi=130)
            return file.getvalue()

    def _columns(self, result: TrialResult) -> dict[str, float | None]:
        seconds = sum(line.get("seconds") or 0 for line in result.history)
        return {**{name: result.metrics.get(name) for name in (*self.metrics, "epoch")}, "seconds": round(seconds, 2)}

    def _over_seeds(self) -> list[str]:
        """Where seeds vary, a table of the mean and standard deviation over them."""
        metric, names = self.metrics[0], [name for name in self.results[0].choices if name != "seed"]
        if "seed" not in self.results[0].choices:
            return []
        groups: dict[tuple[str, ...], list[float]] = {}
        for each in self.results:
            if not each.diverged and (value := each.metrics.get(metric)) is not None:
                groups.setdefault(tuple(each.choices[name] for name in names), []).append(value)
        seeds, rows = len({each.choices["seed"] for each in self.results}), []
        # Settings with a diverged seed come last, as the mean of the other seeds is biased.
        for choices in sorted(groups, key=lambda key: (len(groups[key]) < seeds, cost(metric, fmean(groups[key])))):
            values = groups[choices]
            moments = fmean(values), stdev(values) if len(values) > 1 else None
            rows.append([*choices, *(format_metric(metric, each) for each in moments), f"{len(values)} of {seeds}"])
        return ["", *table([*names, f"mean {metric}", "deviation", "seeds"], rows, len(names))] if rows else []
