"""An anchor-free detection head, and its loss.

Each pixel of the head's map is a *point* on the input, which proposes one box and a score for each class. Its first
four channels are the box's offset and size, as `_decoded` reads them, and the others are the scores' logits.
"""

from dataclasses import replace
from math import log as natural_log
from math import tau
from typing import NamedTuple

import numpy as np

from convgen.graph.builder import Builder
from convgen.graph.expr import (
    CHANNEL,
    SAMPLES,
    Expr,
    as_expr,
    clamp_max,
    clamp_min,
    equal,
    exp,
    floor,
    log,
    select,
    sigmoid,
    softplus,
)
from convgen.graph.network import Objective
from convgen.graph.primitives import Input, Over
from convgen.graph.tensor import Shape, Tensor, ancestry
from convgen.layers.arguments import Count, Fraction, NotNegative, StatementError, format_shape
from convgen.layers.boxes import BOX_CHANNELS, LARGEST_GROWTH, OFFSET_STEP, SIZE_STEP, BoxColumns, Detector, columns_of
from convgen.layers.context import LAYERS, LayerContext, Value, graph_shape
from convgen.layers.initializers import Weights
from convgen.layers.linear import Learnt, conv
from convgen.layers.losses import LOSSES, Form, Loss
from convgen.layers.windows import Sliding

_PRIOR = 0.01  # each score at the start, so that the background does not swamp the first steps
_SPREAD = 0.1  # a Gaussian's deviation, as a share of its box's side
_LEAST_SPREAD = 0.5  # the same in strides, so that a small box has several points
_LEAST_VISIBLE = 0.6  # of its area, for a box that augmentation cuts to be learnt from
_NEVER = -1e30
_EPS = 1e-12


class _Span(NamedTuple):
    """A box along one axis."""

    start: Expr
    end: Expr

    @property
    def length(self) -> Expr:
        return self.end - self.start


@LAYERS
def detect(
    ctx: LayerContext, x: Value, classes: Count, *, conf: Fraction = 0.25, iou: Fraction = 0.5, weights: Weights
) -> Value:
    """A [detector's](detection.md) last layer. `conf` and `iou` are the default thresholds for its boxes."""
    image = next((each.shape for each in ancestry([x.tensor]) if isinstance(each.op, Input)), None)
    if len(x.spatial) != 2 or not image or len(image.spatial) != 2:
        message = f"`detect` needs a 2-D map of the model's input image, but gets {format_shape(x.shape)}"
        raise StatementError(message, "put it behind convolutions, with no `flatten` or global pool", about_shape=True)
    output = conv(ctx, x, BOX_CHANNELS + classes, 1, sliding=Sliding(), learnt=Learnt(weights=weights))
    start = np.array([0] * BOX_CHANNELS + [natural_log(_PRIOR / (1 - _PRIOR))] * classes)
    ctx.variables[-1] = replace(ctx.variables[-1], initial=lambda _: start)
    return replace(output, detector=Detector(image.spatial, x.spatial, classes, conf, iou))


@LOSSES
def detection(ctx: LayerContext, output: Value, form: Form, /, *, box: NotNegative = 2.0) -> Loss:
    """For `detect`: the quality focal loss of the scores, plus `box` times the GIoU loss of the boxes."""
    if not (detector := output.detector):
        raise StatementError("the `detection` loss needs boxes", "end the model in `detect classes`")
    build, target_shape = ctx.build, (detector.room, len(BoxColumns._fields))
    given = columns_of(build, build.tensor(graph_shape(target_shape), Input("targets"), "boxes"))
    points = _points(build, detector)
    spans, is_learnt = _visible(build, given, detector)
    label, wanted, closeness, share = _assigned(build, given.label, spans, is_learnt, points, detector)

    is_ignored: Expr = select(given.label < 0, 0, 1 - is_learnt)
    for point, span in zip(points, spans, strict=True):
        is_ignored = select(point < span.start, 0, select(point > span.end, 0, is_ignored))
    counts = build.map(select(build.channel_max(is_ignored, "ignored") > 0, closeness, 1), "counts")
    logits = build.join([(output.tensor, range(BOX_CHANNELS, output.channels))], "logits")
    target = select(equal(CHANNEL, label), closeness, 0)
    miss = sigmoid(logits) - target
    scores = build.total((softplus(logits) - logits * target) * miss * miss * counts, "scores")

    boxes = build.total((1 - _giou(build, _decoded(build, output.tensor, points, detector), wanted)) * share, "boxes")
    # Each image counts as one more object, so that those with none have a weight too.
    weight = build.map(build.total(is_learnt, "objects") + SAMPLES, "weight")
    mean = build.map((scores + boxes * box) / weight, "mean")
    objective = Objective(mean, weight, build.map(0, "correct"), build.map(0, "judged"))
    return Loss(objective, Form.BOXES, target_shape, estimates_targets=False)


def _points(build: Builder, detector: Detector) -> list[Tensor]:
    """Each point's x and y in the input's pixels, from its top left corner."""
    rows, columns = detector.grid
    row, flat = floor((CHANNEL + 0.5) / columns), Shape((), rows * columns)
    places = zip((CHANNEL - row * columns, row), detector.strides, "xy", strict=True)
    along_channels = (build.map((index + 0.5) * stride, f"point_{axis}", flat) for index, stride, axis in places)
    return [build.reshape(each, Shape(detector.grid, 1)) for each in along_channels]


def _visible(build: Builder, given: BoxColumns, detector: Detector) -> tuple[list[_Span], Tensor]:
    """The boxes cut to the input, and 1 for each that is an object to learn from."""
    whole = _Span(given.left, given.right), _Span(given.top, given.bottom)
    spans = [
        _Span(*(build.map(clamp_max(clamp_min(edge, 0), side), "edge") for edge in span))
        for span, side in zip(whole, detector.size[::-1], strict=True)
    ]
    is_visible = spans[0].length * spans[1].length > whole[0].length * whole[1].length * _LEAST_VISIBLE
    return spans, build.map(select(given.label < 0, 0, select(given.flag > 0, 0, select(is_visible, 1, 0))), "learnt")


def _assigned(
    build: Builder, labels: Tensor, spans: list[_Span], is_learnt: Tensor, points: list[Tensor], detector: Detector
) -> tuple[Tensor, list[_Span], Tensor, Tensor]:
    """Gives each point the box whose Gaussian is densest there, so a small box keeps its points inside a large one.

    Returns that box's class and edges; the Gaussian's height, which is 1 at the point nearest to the box's centre; and
    its density, which adds up to about 1 over a box's points.
    """
    distance = nearest = as_expr(0)
    area = as_expr(tau)
    for point, span, stride in zip(points, spans, detector.strides, strict=True):
        centre = build.map((span.start + span.end) * 0.5, "centre")
        spread = clamp_min(span.length * _SPREAD, stride * _LEAST_SPREAD)
        sharpness = build.map(0.5 / (spread * spread), "sharpness")
        gap = (floor(centre / stride) + 0.5) * stride - centre
        distance += (point - centre) * (point - centre) * sharpness
        nearest, area = nearest + gap * gap * sharpness, area * spread * (1 / stride)
    log_area = build.map(log(area), "log_area")
    log_density = build.map(build.map(select(is_learnt > 0, -log_area, _NEVER), "log_peak") - distance, "log_density")
    densest = build.channel_max(log_density, "densest")
    owner = build.map(build.first_channel(log_density >= densest), "owner")

    def of_owner(values: Expr, role: str) -> Tensor:
        return build.sum(select(equal(CHANNEL, owner), build.map(values, role), 0), Over.CHANNELS, role)

    label, lift = of_owner(labels, "label"), of_owner(log_area + nearest, "lift")
    wanted = [_Span(*(of_owner(edge, "wanted") for edge in span)) for span in spans]
    return label, wanted, build.map(exp(clamp_max(densest + lift, 0)), "closeness"), build.map(exp(densest), "share")


def _decoded(build: Builder, output: Tensor, points: list[Tensor], detector: Detector) -> list[_Span]:
    spans = []
    for axis, (point, usual) in enumerate(zip(points, detector.usual_size, strict=True)):
        offset, growth = (build.join([(output, range(at, at + 1))], "raw") for at in (axis, axis + 2))
        length = build.map(exp(clamp_max(growth * SIZE_STEP, LARGEST_GROWTH)) * usual, "length")
        start = build.map(point + (offset * OFFSET_STEP - 0.5) * length, "start")
        spans.append(_Span(start, build.map(start + length, "end")))
    return spans


def _giou(build: Builder, found: list[_Span], wanted: list[_Span]) -> Expr:
    """The generalised IoU, which has a gradient for boxes that do not overlap too."""
    pairs = [*zip(found, wanted, strict=True)]
    shared = [clamp_min(clamp_max(a.end, b.end) - clamp_min(a.start, b.start), 0) for a, b in pairs]
    outer = [clamp_min(a.end, b.end) - clamp_max(a.start, b.start) for a, b in pairs]
    overlap = build.map(shared[0] * shared[1], "overlap")
    union = build.map(found[0].length * found[1].length + wanted[0].length * wanted[1].length - overlap + _EPS, "union")
    return overlap / union + union / (outer[0] * outer[1] + _EPS) - 1
