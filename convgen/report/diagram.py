"""A model's layers as a row of blocks, with arcs for its branches."""

from itertools import accumulate
from math import log2, prod, sqrt

from matplotlib.patches import Arc, Patch, Rectangle

from convgen.language import Definition, Layer
from convgen.layers.arguments import format_shape
from convgen.report import theme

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


def diagram(definition: Definition) -> str:
    """A block's height grows with its pixels, and its width with its channels."""
    layers = {layer.name: layer for layer in definition.layers}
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
        for name in _shape_changes(layers):
            text = f"{format_shape(layers[name].shape)}\n{theme.label(layers[name].kind)}"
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


def _shape_changes(layers: dict[str, Layer]) -> list[str]:
    shapes = [None, *(layer.shape for layer in layers.values())]
    return [name for name, before in zip(layers, shapes, strict=False) if layers[name].shape != before]
