"""librosa's features from PyTorch's STFT and the published formulas, and recordings to try them on."""

import numpy as np
import torch


def tones(count, length, rate, seed=0):
    """A loud tone over faint noise, which ends in silence, so that the decibels span their whole range."""
    random, time = np.random.default_rng(seed), np.arange(length) / rate
    sound = 0.5 * np.sin(2 * np.pi * random.uniform(0.05, 0.4, (count, 1, 1)) * rate * time)
    return (sound + random.normal(0, 0.003, sound.shape)) * (np.arange(length) < 0.7 * length)


def mel_power(samples, *arguments, **options):
    return torch_mel_power(torch.from_numpy(samples).double(), *arguments, **options).numpy()


def torch_mel_power(samples, rate, bands, window, hop, fft=None, pad="center", fmin=0, fmax=None):
    fft = fft or window
    samples = torch.nn.functional.pad(samples[:, 0], ((fft - hop) * (pad == "causal"), 0))
    taper = torch.hann_window(window, dtype=samples.dtype)
    spectrum = torch.stft(samples, fft, hop, window, taper, pad == "center", "constant", return_complex=True)
    low, high = (3 * f / 200 if f < 1000 else 15 + 27 * np.emath.logn(6.4, f / 1000) for f in (fmin, fmax or rate / 2))
    edges = [200 * m / 3 if m < 15 else 1000 * 6.4 ** ((m - 15) / 27) for m in np.linspace(low, high, bands + 2)]
    bins = np.arange(fft // 2 + 1) * rate / fft
    filters = [np.interp(bins, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(bands)]
    return samples.new_tensor(np.array(filters)) @ spectrum.abs().square()


def decibels(power, top_db=80):
    values = 10 * np.log10(power.clip(1e-10))
    return np.maximum(values, values.max(axis=(1, 2), keepdims=True) - top_db)


def cepstrum(values, count):
    """The DCT, by the FFT of the mirrored bands."""
    bands = values.shape[1]
    spectrum = np.fft.fft(np.concatenate([values, values[:, ::-1]], axis=1), axis=1)[:, :count]
    turned = (spectrum * np.exp(-0.5j * np.pi * np.arange(count) / bands)[:, None]).real / np.sqrt(2 * bands)
    turned[:, 0] /= np.sqrt(2)
    return turned


# A line behind `input 1x1001 rate=8000`, and its features.
FRONT_ENDS = {
    "melspectrogram 12 window=64 hop=32": lambda x: mel_power(x, 8000, 12, 64, 32),
    "melspectrogram 9 window=45 hop=15 db=true fmin=200 fmax=3000 top_db=60": lambda x: decibels(
        mel_power(x, 8000, 9, 45, 15, fmin=200, fmax=3000), 60
    ),
    "melspectrogram 17 window=100 hop=40 pad=causal db=true top_db=none": lambda x: decibels(
        mel_power(x, 8000, 17, 100, 40, pad="causal"), np.inf
    ),
    "mfcc 7 bands=20 window=101 fft=128 hop=144 pad=valid": lambda x: cepstrum(
        decibels(mel_power(x, 8000, 20, 101, 144, 128, "valid")), 7
    ),
    "melspectrogram 8 window=56 hop=33; mfcc 8": lambda x: cepstrum(decibels(mel_power(x, 8000, 8, 56, 33)), 8),
}
