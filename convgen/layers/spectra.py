"""The tables behind `melspectrogram` and `mfcc`, by librosa's formulas."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, isqrt

import numpy as np

from convgen.errors import Error
from convgen.graph.network import Array

LEAST_POWER = 1e-10  # where decibels are cut off, at -100
DECIBELS_PER_LOG = 10 / np.log(10)
_LINEAR_HERTZ, _LINEAR_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27  # Slaney's scale is linear, then logarithmic
_LANES = 16


def _mels(hertz: float) -> float:
    if hertz < _LINEAR_HERTZ:
        return hertz * _LINEAR_MELS / _LINEAR_HERTZ
    return float(_LINEAR_MELS + np.log(hertz / _LINEAR_HERTZ) / _LOG_STEP)


def _hertz(mels: Array) -> Array:
    logarithmic = _LINEAR_HERTZ * np.exp(_LOG_STEP * (mels - _LINEAR_MELS))
    return np.asarray(np.where(mels < _LINEAR_MELS, mels * _LINEAR_HERTZ / _LINEAR_MELS, logarithmic))


@dataclass(frozen=True)
class FrontEnd:
    """How a recording becomes features. Frame `t` has the `fft` samples from `t * hop - before` on, or zeros."""

    rate: int
    length: int
    fft: int
    window: int
    hop: int
    before: int
    frames: int
    bands: int
    fmin: float
    fmax: float
    db: bool = False
    top_db: float | None = None  # how far below the recording's peak decibels are cut off
    coefficients: int | None = None  # of the DCT, for MFCCs

    @property
    def channels(self) -> int:
        return self.coefficients or self.bands

    @property
    def after(self) -> int:
        """How far the last frame reaches past the recording. It is negative if that ends early."""
        return self.samples_for(self.frames) - self.length

    def samples_for(self, frames: int) -> int:
        """How many samples complete so many frames."""
        return (frames - 1) * self.hop + self.fft - self.before

    def check_causal(self) -> None:
        if self.top_db:
            raise Error("cannot stream features that are cut off below a whole recording's peak. Write `top_db=none`")

    @cached_property
    def taper(self) -> Array:
        """The periodic Hann window, in the middle of a frame."""
        spare = self.fft - self.window
        return np.pad(np.hanning(self.window + 1)[:-1], (spare // 2, spare - spare // 2))

    @cached_property
    def mel_filters(self) -> Array:
        """Triangles of unit area, as [band][bin]."""
        edges = _hertz(np.linspace(_mels(self.fmin), _mels(self.fmax), self.bands + 2))[:, None]
        low, middle, high, bins = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(self.fft, 1 / self.rate)
        heights = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
        return np.asarray(np.where(heights > 1e-9, heights, 0) * 2 / (high - low))

    @property
    def dct(self) -> Array:
        """The orthonormal DCT-II, as [coefficient][band]."""
        orders = np.arange(self.channels)[:, None]
        cosines: Array = np.cos(np.pi / self.bands * orders * (np.arange(self.bands) + 0.5))
        return cosines * np.sqrt(np.where(orders, 2, 1) / self.bands)


@dataclass(frozen=True)
class FactoredDft:
    """The DFT of overlapping frames as two grouped convolutions, which are one step of Cooley and Tukey's FFT.

    Every `phases`-th sample forms a channel. The first convolution takes a short DFT of each such phase, with the
    window folded in. The second has a group for each of its frequencies, and combines the phases. A group gives the
    real parts of its `bins`, then their imaginary parts. With one phase, the first convolution is the whole DFT.

    As samples are real, half of the short DFT's frequencies suffice, and the two that have no sine share a group.
    """

    front: FrontEnd
    phases: int

    @staticmethod
    def cheapest(front: FrontEnd) -> "FactoredDft":
        """By the multiply-adds for each sample of a frame, where filters fill whole vectors."""

        def cost(phases: int) -> int:
            filters = (front.fft // phases, 2 * phases * (phases > 1))
            return sum(-(-count // _LANES) for count in filters)

        common = gcd(front.fft, front.hop)
        divisors = [each for each in range(1, min(common, 2 * isqrt(front.fft)) + 1) if common % each == 0]
        return FactoredDft(front, min(divisors, key=cost))

    @property
    def taps(self) -> int:
        return self.front.fft // self.phases

    @property
    def pairs(self) -> int:
        """Of the short DFT's real results."""
        return (self.taps + 1) // 2

    @property
    def bins(self) -> Array:
        """As [group][bin]. One past the middle has the power of its mirror image."""
        if self.phases == 1:
            return np.arange(self.pairs)[None]
        bins = np.arange(self.pairs)[:, None] + self.taps * np.arange(self.phases)
        bins[0] //= 2 - self.taps % 2
        return bins

    def first(self) -> Array:
        """Weights in PyTorch's layout, as the others are."""
        waves = np.exp(2j * np.pi / self.taps * np.outer(np.arange(self.pairs), np.arange(self.taps)))
        waves[0] += 1j * (-1) ** np.arange(self.taps) * (self.phases > 1 and self.taps % 2 == 0)
        parts = np.stack([waves.real, waves.imag], axis=int(self.phases > 1)).reshape(-1, self.taps)
        tapers = self.front.taper.reshape(self.taps, self.phases).T
        return np.asarray(tapers[:, None] * parts).reshape(-1, 1, self.taps)

    def second(self) -> Array:
        bins = self.bins
        twiddles = np.exp(-2j * np.pi / self.front.fft * bins[..., None] * np.arange(self.phases))
        factors = np.tile([1, -1j], (*bins.shape, 1))  # of the sums with a cosine and with a sine
        factors[0] = np.eye(2)[np.sign(bins[0] % self.taps)]
        weights = factors[..., None] * twiddles[:, :, None]
        return np.stack([weights.real, weights.imag], axis=1).reshape(-1, 2, self.phases)

    def mel_filters(self) -> Array:
        """For the powers in the order of `bins`. No filter reaches the first bin or the middle one."""
        bins, fft = self.bins, self.front.fft
        is_copy = (bins > fft / 2) & (bins % self.taps == 0)
        folded = np.where(is_copy, 0, np.minimum(bins, fft - bins)).ravel()
        return self.front.mel_filters[:, folded, None]
