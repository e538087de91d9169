"""Layers that turn sound into features, as librosa does. `spectra.py` has their tables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeAlias

from convgen.graph.expr import CHANNEL, Expr, as_expr, clamp_max, clamp_min, floor, log, select
from convgen.graph.geometry import Axis, Window
from convgen.graph.network import AUGMENTING, Array, Kind
from convgen.graph.primitives import Conv, Over
from convgen.graph.tensor import Shape, Tensor
from convgen.layers.arguments import ArgType, Count, NotNegative, Positive, StatementError, integer, positive
from convgen.layers.context import LAYERS, AxisGeometry, LayerContext, Value, check_size
from convgen.layers.signature import Options
from convgen.layers.spectra import DECIBELS_PER_LOG, LEAST_POWER, FactoredDft, FrontEnd

_LONGEST_FRAME = 16384
_MOST_WEIGHTS = 2**23
_FRAME_SECONDS = 0.025  # by default, a frame is the next power of two

Frame: TypeAlias = Annotated[int, ArgType(f"a whole number from 4 to {_LONGEST_FRAME:,}", integer(4, _LONGEST_FRAME))]
Range: TypeAlias = Annotated[float | str, ArgType("a number above 0, or none", positive, words=("none",))]


@dataclass(frozen=True, kw_only=True)
class Framing(Options):
    window: Frame | None = None
    hop: Count | None = None
    fft: Frame | None = None
    pad: Literal["center", "valid", "causal"] = "center"
    fmin: NotNegative = 0
    fmax: Positive | None = None

    def front_end(self, rate: int, length: int, bands: int) -> FrontEnd:
        window = self.window or self.fft or min(max(4, 1 << int(rate * _FRAME_SECONDS).bit_length()), _LONGEST_FRAME)
        fft, hop, fmax = self.fft or window, self.hop or window // 4, self.fmax or rate / 2
        if fft < window:
            raise StatementError(f"an `fft` of {fft} is shorter than the window of {window}", "leave it out", "fft")
        if not self.fmin < fmax <= rate / 2:
            message = f"the bands from {self.fmin:g} to {fmax:g} Hz must lie between 0 and {rate / 2:g}, half the rate"
            raise StatementError(message, "give frequencies in hertz", "fmax" if self.fmax else "fmin")
        before, after = {"center": (fft // 2,) * 2, "valid": (0, 0), "causal": (max(fft - hop, 0), 0)}[self.pad]
        if (frames := 1 + (before + length + after - fft) // hop) < 1:
            raise StatementError(f"the {length} samples are fewer than a frame", "`window` and `hop` count samples")
        check_size("the spectrogram", (fft, frames))
        if bands > fft // 2:
            raise StatementError(f"a frame of {fft} samples has too few frequencies for {bands} bands", "lower `bands`")
        return FrontEnd(rate, length, fft, window, hop, before, frames, bands, self.fmin, fmax)


@LAYERS
def melspectrogram(
    ctx: LayerContext, x: Value, bands: Count = 40, *, framing: Framing, db: bool = False, top_db: Range = 80
) -> Value:
    """The power in each mel band and frame of [sound](sound.md), or with `db`, its decibels."""
    front, power = _mel_power(ctx, x, bands, framing)
    front, values = _decibels(ctx, front, power, top_db) if db else (front, power)
    return _features(ctx, front, _masked(ctx, values))


@LAYERS
def mfcc(
    ctx: LayerContext,
    x: Value,
    coefficients: Count = 20,
    *,
    bands: Count | None = None,
    framing: Framing,
    top_db: Range = 80,
) -> Value:
    """Mel-frequency cepstral coefficients, of sound or of a `melspectrogram`."""
    earlier = x.front_end
    if earlier and not earlier.coefficients:
        if bands or framing != Framing():
            raise StatementError(f"{x.name} has already chosen the frames and bands", "give these options there")
        front, values = (earlier, x.tensor) if earlier.db else _decibels(ctx, earlier, x.tensor, top_db)
    else:
        front, values = _decibels(ctx, *_mel_power(ctx, x, bands or 40, framing), top_db)
        values = _masked(ctx, values)
    if coefficients > front.bands:
        message = f"{front.bands} bands give at most {front.bands} coefficients"
        raise StatementError(message, "ask for fewer, or for more `bands`", "coefficients")
    front = replace(front, coefficients=coefficients)
    shape = (coefficients, front.bands, 1)
    return _features(ctx, front, _product(ctx, values, "dct", shape, lambda: front.dct[..., None]))


def _features(ctx: LayerContext, front: FrontEnd, tensor: Tensor) -> Value:
    return Value(tensor, (front.channels, front.frames), front_end=front)


def _product(
    ctx: LayerContext,
    source: Tensor,
    role: str,
    shape: tuple[int, int, int],
    table: Callable[[], Array],
    axis: Axis | None = None,
) -> Tensor:
    """A convolution with a constant table. Rounding its factors would drown quiet bands in the loud ones' errors."""
    axis = axis or Axis(source.shape.pixels, source.shape.pixels)
    weights = ctx.kernel_variable(role, shape, Kind.CONSTANT, lambda _: table())
    op = Conv(source, weights, Window((axis,)), source.shape.channels // shape[1], is_exact=True)
    return ctx.build.tensor(Shape((axis.windows,), shape[0]), op, f"{role}_out")


def _mel_power(ctx: LayerContext, x: Value, bands: int, framing: Framing) -> tuple[FrontEnd, Tensor]:
    """It reads the input in front of its scaling, so that the features do not depend on the training data."""
    if not x.rate or x.channels > 1:
        message = f"`{ctx.origin.kind}` must follow an input of sound with one channel"
        raise StatementError(message, "write one such as `input 1x16000 rate=16000`")
    build, raw = ctx.build, next(each for each in x.tensor.sources if each.shape.batched)
    front = framing.front_end(x.rate, x.spatial[0], bands)
    dft = FactoredDft.cheapest(front)
    phases, frames, (groups, bins) = dft.phases, front.frames, dft.bins.shape
    if front.fft * dft.taps > _MOST_WEIGHTS:
        message = f"frames of {front.fft} samples with a hop of {front.hop} would take too long to transform"
        raise StatementError(message, "make both of them multiples of 16", "hop")
    ctx.geometry = (AxisGeometry(front.fft, front.hop, (front.before, max(front.after, 0)), max(-front.after, 0)),)

    shape, stride = (2 * dft.pairs * phases, 1, dft.taps), front.hop // phases
    rows = _in_rows(ctx, raw, front.before % phases, phases)
    axis = Axis(rows.shape.pixels, frames, dft.taps, stride, before=front.before // phases)
    parts = _product(ctx, rows, "dft", shape, dft.first, axis)
    if phases > 1:
        by_phase = build.reshape(parts, Shape((frames * phases,), 2 * groups))
        axis = Axis(frames * phases, frames, phases, phases)
        parts = _product(ctx, by_phase, "twiddles", (2 * groups * bins, 2, phases), dft.second, axis)
    by_group = build.reshape(parts, Shape((frames * groups,), 2 * bins))
    real, imaginary = (build.join([(by_group, range(at, at + bins))], "part") for at in (0, bins))
    power = build.reshape(build.map(real * real + imaginary * imaginary, "power"), Shape((frames,), groups * bins))
    return front, _product(ctx, power, "mel", (bands, groups * bins, 1), dft.mel_filters)


def _in_rows(ctx: LayerContext, raw: Tensor, before: int, width: int) -> Tensor:
    """The samples in rows of so many channels, behind `before` zeros, and with zeros that fill the last row."""
    build, length = ctx.build, raw.shape.size
    flat, after = build.reshape(raw, Shape((), length)), -(before + length) % width
    parts = [*build.zero_channels(flat.shape, before), (flat, range(length)), *build.zero_channels(flat.shape, after)]
    return build.reshape(build.join(parts, "padded"), Shape(((before + length + after) // width,), width))


def _decibels(ctx: LayerContext, front: FrontEnd, power: Tensor, top_db: float | str) -> tuple[FrontEnd, Tensor]:
    build, front = ctx.build, replace(front, db=True, top_db=None if isinstance(top_db, str) else float(top_db))
    values = build.map(log(clamp_min(power, LEAST_POWER)) * DECIBELS_PER_LOG, "decibels")
    if front.top_db:
        peaks = build.max_pool(values, Window((Axis(front.frames, 1, front.frames, front.frames),)))
        least = build.map(build.channel_max(peaks, "peak", is_detached=False) - front.top_db, "least")
        values = build.map(select(values < least, least, values))
    return front, values


def _masked(ctx: LayerContext, values: Tensor) -> Tensor:
    """With the masks of the `augment` lines in training, as in SpecAugment. They hold the sample's mean."""
    build, shape, masked = ctx.build, values.shape, as_expr(values)
    if not ctx.model.masks:
        return values
    total = build.sum(build.sum(values, Over.PIXELS), Over.CHANNELS)
    mean = build.map(total / shape.size, "mean")
    for axis, widest, count in ctx.model.masks:
        size = shape.pixels if axis == "time" else shape.channels
        marks = build.map(_stripes(ctx, size, min(widest, size), count), f"{axis}_mask", Shape((), size))
        marks = build.reshape(marks, replace(shape, channels=1)) if axis == "time" else marks
        masked = select(marks > 0, mean, masked)
    return build.by_mode(training=build.map(masked, "masked"), evaluation=values)


def _stripes(ctx: LayerContext, size: int, widest: int, count: int) -> Expr:
    """1 in the channels of some random stripes, and else 0."""
    inside = as_expr(0)
    for _ in range(count):
        width = ctx.build.map(clamp_max(floor(ctx.noise() * (widest + 1)), widest) * AUGMENTING, "width")
        start = ctx.build.map(floor(ctx.noise() * (size + 1 - width)), "start")
        inside = select(start <= CHANNEL, select(start + width > CHANNEL, 1, inside), inside)
    return inside
