"""The pictures of a report, each a data URL with a caption: mistakes, filters and feature maps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from math import ceil

import numpy as np
from matplotlib import colormaps
from PIL import Image

from convgen.data.readers.images.files import as_image
from convgen.data.schema import Schema
from convgen.detection.drawing import Mark, as_rgb, draw
from convgen.detection.matching import matched
from convgen.graph.named import by_name, first
from convgen.language import Definition
from convgen.layers.arguments import format_shape
from convgen.report import theme
from convgen.report.plots import evenly_spaced
from convgen.report.scores import Observations, ReportData, Scores, WorstSample
from convgen.runtime.engine import Array

_MAX_FILTERS, _MAX_MAPS, _MAX_LAYERS, _MAX_NAMES, _MAX_ROWS = 64, 12, 8, 4, 128
_PALETTE = 256  # colours
_MAX_SIDE = 224  # pixels
_BOXES_SIDE = 320
_OUTCOMES = {"found": "#00a843", "missed": "#e6194b", "extra": "#0a7dff"}
_MAX_SIGNALS = 6
_MAX_POINTS = 2000


@dataclass(frozen=True)
class Picture:
    url: str
    caption: str = ""
    is_strip: bool = False  # values along one axis, stretched to a fixed size


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[Picture]
    note: str = ""
    facts: dict[str, str] = field(default_factory=dict)


def legend(schema: Schema, observations: Observations) -> list[Picture]:
    """The colours of the classes in the mistakes' masks, or those of their boxes."""
    names = observations.scores.names
    if observations.scores.kind == "boxes":
        return [Picture(_url(Image.new("RGB", (1, 1), colour)), word) for word, colour in _OUTCOMES.items()]
    if observations.scores.kind != "mask" or len(names) > _PALETTE:
        return []
    masks = (mask for each in observations.mistakes for mask in (each.target, each.scores.argmax(axis=0)))
    numbers = sorted({int(number) for mask in masks for number in np.unique(mask) if 0 <= number < len(names)})
    return [Picture(_image(np.full((1, 1), number), schema), names[number]) for number in numbers]


def mistake_gallery(
    mistake: WorstSample, scores: Scores, schema: Schema, columns: Mapping[str, Sequence[str]]
) -> Gallery:
    """`columns` has the names of each input's values, if a table gave any."""
    if scores.kind == "boxes":
        return _box_gallery(mistake, scores.names)
    names, target, output = scores.names, mistake.target, _planar(mistake.scores)
    target = target[..., target.shape[-3] // 2, :, :] if mistake.scores.ndim == 4 else target
    shown, facts = [], {}
    for name, given in by_name(mistake.input).items():
        if given.ndim > 1:
            shown.append(Picture(_sample(_planar(given)), name or "input", given.ndim == 2))
        else:
            facts[name or "input"] = _flat_input(given, columns.get(name, ()))
    if scores.kind == "classes":
        for fact, number in (("true", int(target.item())), ("predicted", int(output.argmax()))):
            facts[fact] = f"{names[number]} ({output[number]:.2f})"
    elif scores.kind == "labels" and output.ndim == 1:
        for fact, wrong in (("missed", (target > 0.5) & (output <= 0.5)), ("added", (target <= 0.5) & (output > 0.5))):
            if wrong.any():
                facts[fact] = _listed([f"{names[n]} ({output[n]:.2f})" for n in np.flatnonzero(wrong).tolist()])
    elif scores.kind == "values":
        worst = np.sort(np.argsort(-np.abs(output - target))[:_MAX_NAMES])
        for fact, numbers in (("true", target), ("predicted", output)):
            facts[fact] = _listed([f"{names[each]}: " * (len(names) > 1) + f"{numbers[each]:.4g}" for each in worst])
    elif scores.kind == "distance":
        facts |= {"true": "alike" if target.item() > 0.5 else "not alike", "distance": f"{output.item():.4g}"}
    elif scores.kind == "mask":
        masks = {"true": target.reshape(output.shape[1:]).astype(int), "predicted": output.argmax(axis=0)}
        shown += [Picture(_image(np.atleast_2d(m), schema), name, m.ndim == 1) for name, m in masks.items()]
        facts["wrong"] = f"{mistake.badness:.1%} of the pixels"
    else:
        shown = shown * (schema.kind != "input" or len(shown) > 1) + _maps(target, output, schema)
        facts["mean absolute error"] = f"{np.abs(output - target).mean():.4g}"
    return Gallery(mistake.name, shown, facts=facts)


def _flat_input(values: Array, columns: Sequence[str]) -> str:
    names = columns if len(columns) == len(values) else [""] * len(values)
    return _listed([f"{name} {value:.4g}".lstrip() for name, value in zip(names, values, strict=True)])


def _box_gallery(mistake: WorstSample, names: Sequence[str]) -> Gallery:
    hits, extra, missed = matched(mistake.target, mistake.scores)
    given: Array = first(mistake.input)
    image, zoom = as_rgb(given), _BOXES_SIDE / max(given.shape[1:])
    image = image.resize([max(1, round(side * zoom)) for side in image.size], Image.Resampling.BILINEAR)
    edges = {"missed": missed[:, 1:5], "extra": extra["edges"], "found": hits["edges"]}
    labels = {"missed": missed[:, 0], "extra": extra["label"]}
    draw(image, [Mark((box * zoom).tolist(), _OUTCOMES[word]) for word, boxes in edges.items() for box in boxes])
    counts = {word: Counter(names[int(label)] for label in own) for word, own in labels.items() if len(own)}
    facts = {word: _listed([f"{n} {name}" for name, n in own.most_common()]) for word, own in counts.items()}
    return Gallery(mistake.name, [Picture(_url(image, _BOXES_SIDE), "boxes")], facts=facts)


def _planar(array: Array) -> Array:
    """A volume is shown by its middle slice."""
    return array[:, array.shape[1] // 2] if array.ndim == 4 else array


def _maps(target: Array, output: Array, schema: Schema) -> list[Picture]:
    if output.ndim == 2:
        return [Picture(_signals(output, target), "predicted, over the target", True)]
    maps = {"true": target.astype(np.float32), "predicted": output}
    if schema.kind == "image":
        return [Picture(_image(each, schema), name) for name, each in maps.items()]
    return [Picture(_sample(each, target, output), name) for name, each in maps.items()]


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MAX_NAMES]) + ", \N{HORIZONTAL ELLIPSIS}" * (len(items) > _MAX_NAMES)


def filters(data: ReportData) -> Gallery | None:
    """The filters of the first layer that has a weight matrix or a kernel."""
    layers = data.definition.layers_by_name
    found = ((layer, each) for layer in layers.values() for each in layer.variables if each.name in data.tensors)
    layer, variable = next(((layer, each) for layer, each in found if len(each.shape) > 1), (None, None))
    if not layer or not variable:
        return None
    weights, source = data.tensors[variable.name], layers[layer.inputs[0]].output.unflattened
    which = f"its first {_MAX_FILTERS}" if len(weights) > _MAX_FILTERS else "all its"
    note = f"is {format_shape(weights.shape)}; these are {which} filters"
    kernels = weights[:_MAX_FILTERS]
    if weights.ndim == 2 and source:  # a dense layer that sees a whole map
        kernels = kernels.reshape(-1, *source.shape)
    if kernels.ndim == 5:
        kernels, note = kernels[:, :, kernels.shape[2] // 2], f"{note}, at their middle slice"
    largest = float(np.abs(kernels).max())
    colours = "Red is above zero and blue below it."
    if kernels.ndim == 2:
        picture = Picture(_signed(kernels, largest), is_strip=True)
        return Gallery(variable.name, [picture], f"{note}: a row for each unit, and a column for each input. {colours}")
    if kernels.ndim == 3:
        note += f": a row for each input channel, and a column for each tap. {colours}"
    elif kernels.shape[1] == 3:
        note += ", with the three input channels as colours, each filter at its own scale."
        return Gallery(variable.name, [Picture(_signed(k, float(np.abs(k).max()))) for k in kernels], note)
    else:
        strongest = np.square(kernels).sum(axis=(2, 3)).argmax(axis=1)
        note += ", each on the input channel that it weighs most" * (kernels.shape[1] > 1) + f". {colours}"
        kernels = kernels[np.arange(len(kernels)), strongest]
    return Gallery(variable.name, [Picture(_signed(kernel, largest)) for kernel in kernels], note)


def feature_maps(definition: Definition, observations: Observations) -> list[Gallery]:
    galleries = []
    if (given := observations.input).ndim > 1:
        url = _signals(given, is_wide=True) if given.ndim == 2 else _sample(_planar(given))
        galleries.append(Gallery("input", [Picture(url, is_strip=given.ndim == 2)], format_shape(given.shape)))
    for name in _stages(definition):
        output = _planar(observations.outputs[name])
        if output.ndim == 3 and output[0].size > 1:
            most_varied = np.sort(np.argsort(-output.std(axis=(1, 2)), kind="stable")[:_MAX_MAPS])
            shown = [Picture(_heatmap(output[channel]), f"channel {channel}") for channel in most_varied]
        else:
            rows = output[:_MAX_ROWS] if output.ndim == 2 else output.reshape(1, -1)
            shown = [Picture(_heatmap(rows), is_strip=True)]
        galleries.append(Gallery(name, shown, format_shape(observations.outputs[name].shape)))
    return galleries


def _stages(definition: Definition) -> list[str]:
    """The layers that end a stage: the last one before the shape changes, or before the next kernel."""
    layers, ends = definition.layers, []
    for layer, after in zip(layers[1:], [*layers[2:], None], strict=False):
        continues = after and after.shape == layer.shape and all(len(each.shape) == 1 for each in after.variables)
        if not continues and not layer.output.unflattened and layer.inputs:
            ends.append(layer.name)
    return evenly_spaced(ends, _MAX_LAYERS)


def _image(array: Array, schema: Schema) -> str:
    """A mask, or a map in the targets' units."""
    is_deep = (schema.image.target_white or 0) > 255 or (schema.kind == "input" and schema.image.raw)
    if array.ndim == 3 and (len(array) > 4 or is_deep):  # 16-bit images seldom fill their range
        return _sample(array)
    return _url(as_image(array, schema))


def _sample(array: Array, *limits: Array) -> str:
    """Any 1-D or 2-D map. Unless it is uint8, it is scaled to the joint range of itself and `limits`."""
    if array.ndim == 2:
        return _signals(array)
    channels = array[: 3 if len(array) >= 3 else 1]
    if array.dtype != np.uint8:
        channels = (255 * _normalized(channels, *limits)).round().astype(np.uint8)
    return _image(channels, Schema())


def _heatmap(array: Array, colours: str = "viridis", *limits: Array) -> str:
    return _url(Image.fromarray(colormaps[colours](_normalized(array, *limits), bytes=True)[..., :3]))


def _signed(array: Array, largest: float) -> str:
    """Red for positive and blue for negative values. Three channels are drawn as RGB, with zero as mid-grey."""
    limits = np.array([-largest, largest])
    return _sample(array, limits) if array.ndim == 3 else _heatmap(array, "RdBu_r", limits)


def _signals(channels: Array, targets: Array | None = None, is_wide: bool = False) -> str:
    """A line for each of the first channels, drawn over its target."""
    stride = ceil(channels.shape[1] / _MAX_POINTS)
    width, height = (9, 0.85) if is_wide else (3.3, 1)
    with theme.new_figure(width, height, fitted=False) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xmargin=0)
        axes.set_axis_off()
        if targets is not None:
            axes.plot(targets[:_MAX_SIGNALS, ::stride].T, color=theme.GREY, linewidth=1.4)
        axes.set_prop_cycle(color=[theme.BLUE, theme.ORANGE, theme.GREEN, theme.PURPLE, theme.RED])
        axes.plot(channels[:_MAX_SIGNALS, ::stride].T, linewidth=0.8)
        return theme.as_svg(figure)


def _normalized(values: Array, *limits: Array) -> Array:
    values, *others = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (values, *limits))
    low, high = min(each.min() for each in (values, *others)), max(each.max() for each in (values, *others))
    return np.asarray((values - low) / (high - low or 1))


def _url(picture: Image.Image, side: int = _MAX_SIDE) -> str:
    if picture.mode.startswith("I"):  # a mask of more classes than a palette holds
        return _heatmap(np.asarray(picture), "nipy_spectral", np.zeros(1))
    if max(picture.size) > 4 * min(picture.size):  # a strip: the page stretches it
        picture = picture.resize([min(length, 2 * side) for length in picture.size])
    else:
        picture.thumbnail((side, side))
    file = BytesIO()
    picture.save(file, "PNG")
    return theme.data_url("image/png", file.getvalue())
