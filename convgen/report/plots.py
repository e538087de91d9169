"""Curves, distributions, the confusion matrix, and a diagram of the layers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from math import log2, prod, sqrt

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.patches import Arc, Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from convgen.language import Definition, Layer
from convgen.layers.arguments import format_shape
from convgen.report import theme
from convgen.report.scores import Metrics, Scores, is_fraction, title
from convgen.runtime.engine import Array
from convgen.util.arithmetic import ceil_div

_NOT_CURVES = ("epoch", "seconds", "samples_per_second")
_MAX_MARKED = 40  # with more epochs, curves have no markers
_MAX_NAMED, _MAX_COUNTED, _MAX_CELLS = 40, 21, 250  # classes along the side of a confusion matrix
_MAX_FITS = _MAX_PANELS = 4
_MAX_TENSORS = 32
_MAX_VALUES = 200_000  # sampled from one tensor, for its histogram
_BINS = 48
_COLOURS = {
    "input": theme.INK,
    "convolution": theme.BLUE,
    "dense": theme.PURPLE,
    "pooling or reshaping": theme.ORANGE,
    "merge": theme.GREEN,
    "elementwise": "#c5ccd6",
}
_WIDTH, _LETTER, _LINE = 11, 0.072, 0.16  # inches
_GAP = 0.55


def evenly_spaced(items: Sequence[str], limit: int) -> list[str]:
    """At most `limit` items, including the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(limit, len(items)))]


def draw_curve(axes: Axes, history: Sequence[Metrics], metric: str, **style: object) -> list[float]:
    """Returns the values that it drew."""
    points = {line["epoch"]: value for line in history if (value := line.get(metric)) is not None}
    if points:
        marker = "o" if len(history) <= _MAX_MARKED else ""
        axes.plot(list(points), list(points.values()), marker=marker, **style)  # type: ignore[arg-type]
    return list(points.values())


def scale_curves(axes: Axes, metric: str, values: Sequence[float]) -> None:
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if is_fraction(metric):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif metric != "lr" and values and 0 < 30 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")


def curves(history: Sequence[Metrics], best: Metrics) -> str:
    """A panel for each metric, with its training and validation values, and a line at the best epoch."""
    logged = [name for line in history for name, value in line.items() if value is not None and name not in _NOT_CURVES]
    metrics = list(dict.fromkeys(name.removeprefix("val_") for name in ["loss", *logged] if name != "lr"))
    metrics += ["lr"] * (len({line.get("lr") for line in history}) > 1)
    rows = ceil_div(len(metrics), _MAX_PANELS)
    with theme.new_figure(min(11, 5.5 * len(metrics)), 3 * rows) as figure:
        for number, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(rows, ceil_div(len(metrics), rows), number)
            values = draw_curve(axes, history, metric, color=theme.BLUE, label="training")
            values += draw_curve(axes, history, f"val_{metric}", color=theme.ORANGE, label="validation")
            scale_curves(axes, metric, values)
            axes.set_title(title(metric))
            if values and metric != "lr":
                axes.axvline(best["epoch"] or 0, color=theme.GREY, linewidth=1, linestyle="--", label="best epoch")
                axes.legend()
        return theme.as_svg(figure)


def confusion(scores: Scores) -> str:
    """Colours are fractions of a row. With very many classes, a cell covers several and shows their maximum."""
    classes = len(scores.names)
    side = min(classes, _MAX_CELLS)
    pairs = np.array(list(scores.confusions), int).reshape(-1, 2)
    counts = np.array(list(scores.confusions.values()), float)
    fractions = np.zeros((side, side))
    row_fractions = counts / np.bincount(pairs[:, 0], counts)[pairs[:, 0]]
    np.maximum.at(fractions, tuple((pairs * side // classes).T), row_fractions)
    size = float(np.clip(2.2 + 0.36 * classes, 3.6, 7.5))
    with theme.new_figure(size + 0.4, size) as figure:
        axes = figure.subplots()
        colours = LinearSegmentedColormap.from_list("fractions", ["white", theme.BLUE])
        edges = (-0.5, classes - 0.5, classes - 0.5, -0.5)
        axes.imshow(fractions, cmap=colours, norm=PowerNorm(0.5, 0, 1), interpolation="none", extent=edges)
        axes.set(xlabel="predicted", ylabel="true")
        axes.grid(False)
        if classes <= _MAX_NAMED:
            names = [theme.label(name, 18) for name in scores.names]
            is_long = max(map(len, names)) > 2
            axes.set_xticks(range(classes), names, rotation=45 * is_long, ha="right" if is_long else "center")
            axes.set_yticks(range(classes), names)
            axes.tick_params(length=0, labelsize=9.5 if classes <= _MAX_COUNTED else 7.5)
        if classes <= _MAX_COUNTED:
            for (truth, choice), count, fraction in zip(pairs, counts, row_fractions, strict=True):
                text = f"{count:.0f}" if scores.kind == "classes" else f"{fraction:.0%}" if fraction >= 0.005 else ""
                colour = "white" if fraction > 0.5 else theme.INK
                axes.text(choice, truth, text, ha="center", va="center", color=colour, size=9 if classes < 13 else 7)
        return theme.as_svg(figure)


def fit(targets: Array, outputs: Array, names: Sequence[str]) -> str:
    """Predicted against true values, for the first outputs."""
    count = min(len(names), _MAX_FITS)
    columns = min(count, 2)
    rows = ceil_div(count, columns)
    with theme.new_figure(4.2 if count == 1 else 5.6, 3.9 if count == 1 else 2.8 * rows) as figure:
        for number in range(count):
            axes = figure.add_subplot(rows, columns, number + 1, xlabel="true", ylabel="predicted")
            axes.set_title(theme.label(names[number]))
            axes.axline((float(targets[0, number]),) * 2, slope=1, color=theme.GREY, linewidth=1)
            axes.plot(targets[:, number], outputs[:, number], ".", color=theme.BLUE, alpha=0.5)
        return theme.as_svg(figure)


def distributions(weights: Mapping[str, Array], gradients: Mapping[str, Array]) -> str:
    """A violin for each tensor, from the input down. Gradients' magnitudes are on a log scale."""
    names = evenly_spaced(list(weights), _MAX_TENSORS)
    with theme.new_figure(11, 0.95 + 0.24 * max(len(names), 3)) as figure:
        left, *right = figure.subplots(1, 1 + bool(gradients), sharey=True, squeeze=False)[0]
        left.set_title("weights")
        left.set_yticks(range(len(names)), [theme.label(name, 36) for name in names])
        left.set_ylim(len(names) - 0.4, -0.6)
        for row, name in enumerate(names):
            _violin(left, row, _subsample(weights[name]), theme.BLUE)
        for axes in right:
            axes.set_title("size of the gradients")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda power, _: f"{10**power:.0e}".replace("e-0", "e-")))
            for row, name in enumerate(names):
                values = _subsample(gradients.get(name, np.zeros(0)))
                if values.any():
                    _violin(axes, row, np.log10(np.abs(values[values != 0])), theme.ORANGE)
                else:
                    word = "zero" if name in gradients else "frozen"
                    axes.text(0.01, row, word, transform=axes.get_yaxis_transform(), va="center", color=theme.MUTED)
        for axes in (left, *right):
            axes.tick_params(axis="y", length=0)
        return theme.as_svg(figure)


def _subsample(tensor: Array) -> Array:
    flat = tensor.ravel()
    if len(flat) > _MAX_VALUES:  # at random, as a stride might always hit the same tap
        flat = flat[np.random.default_rng(0).integers(len(flat), size=_MAX_VALUES)]
    return np.asarray(flat[np.isfinite(flat)], float)


def _violin(axes: Axes, row: int, values: Array, colour: str) -> None:
    if not values.size:
        return
    low, median, high = np.percentile(values, [0.1, 50, 99.9])
    if high - low > 1e-9 * abs(median):
        counts, edges = np.histogram(values, int(np.clip(np.sqrt(values.size), 5, _BINS)), (low, high))
        halves = np.pad(counts, 1) * 0.44 / max(counts.max(), 1)
        places = [low, *(edges[1:] + edges[:-1]) / 2, high]
        axes.fill_between(places, row - halves, row + halves, color=colour, alpha=0.75, linewidth=0.4)
    axes.plot([median] * 2, [row - 0.2, row + 0.2], color=theme.INK, linewidth=1)


def diagram(definition: Definition) -> str:
    """A block's height grows with its pixels, and its width with its channels."""
    layers = definition.layers_by_name
    families = {name: _family(layer, layers) for name, layer in layers.items()}
    widths = {name: _width(layer, families[name]) for name, layer in layers.items()}
    *starts, end = accumulate((width + _GAP for width in widths.values()), initial=0.0)
    middles = {name: start + widths[name] / 2 for name, start in zip(layers, starts, strict=True)}
    most = max(prod(layer.shape[1:]) for layer in layers.values())
    longest = max((layer.shape[0] for layer in layers.values() if len(layer.shape) == 1), default=1)
    sizes = {n: prod(x.shape[1:]) / most if x.shape[1:] else 0.64 * x.shape[0] / longest for n, x in layers.items()}
    heights = {name: 0.12 + 0.88 * sqrt(size) for name, size in sizes.items()}
    span = max(end, 24) * 1.1
    with theme.new_figure(_WIDTH, 2.9, fitted=False) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlim=((end - span) / 2, (end + span) / 2), ylim=(-1.2, 0.85))
        axes.set_axis_off()
        axes.plot([starts[0], end - _GAP], [0, 0], color=theme.RULE, zorder=0)
        previous = None
        for name, layer in layers.items():
            corner = (middles[name] - widths[name] / 2, -heights[name] / 2)
            axes.add_artist(Rectangle(corner, widths[name], heights[name], facecolor=_COLOURS[families[name]]))
            for source in (each for each in layer.inputs if each != previous):
                reach = middles[name] - middles[source]
                centre, rise = (middles[source] + reach / 2, 0), 1.25 + 0.4 * reach / end
                axes.add_artist(Arc(centre, reach, rise, theta1=0, theta2=180, color=theme.GREEN, zorder=0.5))
            previous = name
        taken = [-span, -span]  # the right edge of each of the two rows of labels
        for shape, (name, *_) in groupby(layers, lambda name: layers[name].shape):  # where the shape changes
            text = f"{format_shape(shape)}\n{theme.label(layers[name].kind)}"
            half = (max(map(len, text.splitlines())) * _LETTER + _LINE / 2) * span / _WIDTH / 2
            line = next((line for line, edge in enumerate(taken) if middles[name] - half > edge), None)
            if line is not None:
                taken[line], top = middles[name] + half, -0.56 - 0.25 * line
                axes.plot([middles[name]] * 2, [0, top + 0.02], color=theme.RULE, linewidth=0.8, zorder=0)
                axes.text(middles[name], top, text, ha="center", va="top", fontsize=8.5, color=theme.MUTED)
        keys = [Patch(facecolor=colour, label=name) for name, colour in _COLOURS.items() if name in families.values()]
        axes.legend(handles=keys, loc="lower center", ncols=len(keys), handlelength=0.9, borderaxespad=0)
        return theme.as_svg(figure)


def _family(layer: Layer, layers: dict[str, Layer]) -> str:
    if len(layer.inputs) != 1:
        return "merge" if layer.inputs else "input"
    if any(len(variable.shape) > 1 for variable in layer.variables):
        return "convolution" if layer.output.spatial else "dense"
    return "pooling or reshaping" if layer.geometry or layer.shape != layers[layer.inputs[0]].shape else "elementwise"


def _width(layer: Layer, family: str) -> float:
    if family == "elementwise":
        return 0.3
    return 0.4 + 0.3 * log2(layer.shape[0]) if layer.output.spatial else 0.7
