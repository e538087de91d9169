"""Adds up a model's hits and errors, one chunk of samples after another."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from convgen.data.arrays import is_ignored
from convgen.data.split import Split
from convgen.detection.matching import matched
from convgen.detection.precision import MEASURES, AveragePrecision
from convgen.layers.boxes import Detector
from convgen.report.scores import Metrics
from convgen.runtime.engine import Array

_TOP = 5


class Scorer(Protocol):
    def add(self, scores: Array, targets: Array) -> Array:
        """Gives each sample's error, which is 0 for a right answer."""

    def figures(self) -> tuple[Metrics, list[Metrics]]:
        """The metrics of the whole, and those of each class or output."""


class ClassScorer:
    """For one class to a sample, or to each pixel."""

    def __init__(self, classes: int, ignore: float | None, by_pixel: bool) -> None:
        self.confusions: Counter[tuple[int, int]] = Counter()  # a full matrix would not do for many classes
        self._classes, self._ignore, self._by_pixel = classes, ignore, by_pixel
        self._near_hits = 0

    def add(self, scores: Array, targets: Array) -> Array:
        chosen = scores.argmax(axis=1)
        counted = ~is_ignored(targets.reshape(chosen.shape), self._ignore)
        truth = np.where(counted, targets.reshape(chosen.shape), 0).astype(np.int64)
        pairs, counts = np.unique((truth * self._classes + chosen)[counted], return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            self.confusions[divmod(pair, self._classes)] += count
        wrong = (chosen != truth) & counted
        if self._by_pixel:
            return _flat(wrong).sum(axis=1) / np.maximum(_flat(counted).sum(axis=1), 1)  # type: ignore[no-any-return]
        own = np.take_along_axis(scores, truth[:, None], axis=1)
        ahead = (scores > own) | ((scores == own) & (np.arange(self._classes) < truth[:, None]))
        self._near_hits += int(((ahead.sum(axis=1) < _TOP) & counted).sum())
        return np.where(wrong, 1.0 + scores.max(axis=1).astype(float) - own[:, 0], 0)

    def figures(self) -> tuple[Metrics, list[Metrics]]:
        hits, present, chosen = ([0] * self._classes for _ in range(3))
        for (truth, choice), count in self.confusions.items():
            present[truth] += count
            chosen[choice] += count
            hits[truth] += count * (truth == choice)
        rows = [_detection(*counts, self._by_pixel) for counts in zip(hits, present, chosen, strict=True)]
        totals = {"accuracy": _ratio(sum(hits), sum(present))}
        if self._classes > 2 * _TOP and not self._by_pixel:
            totals["top5_accuracy"] = _ratio(self._near_hits, sum(present))
        if self._by_pixel:
            totals["mean_iou"] = _mean(rows, "iou")
        return totals | {"macro_f1": _mean(rows, "f1")}, rows


class LabelScorer:
    """For outputs that each say yes or no."""

    def __init__(self, labels: int, by_pixel: bool, ignore: float | None = None) -> None:
        self._counts = np.zeros((3, labels), np.int64)
        self._ignore, self._by_pixel = ignore, by_pixel
        self._samples = self._exact = self._answers = self._wrong = 0

    def add(self, scores: Array, targets: Array) -> Array:
        counted = ~is_ignored(targets, self._ignore)
        scores, targets = scores * counted, np.where(counted, targets, 0)
        chosen, present = scores > 0.5, targets > 0.5
        self._counts += [_by_channel(marks).sum(axis=1) for marks in (chosen & present, present, chosen)]
        wrong = _flat(chosen != present)
        self._samples += len(wrong)
        self._exact += int((~wrong.any(axis=1)).sum())
        self._answers += int(counted.sum())
        self._wrong += int(wrong.sum())
        errors: Array = (wrong * _flat(np.abs(scores - targets))).mean(axis=1)
        return errors

    def figures(self) -> tuple[Metrics, list[Metrics]]:
        rows = [_detection(hits, present, chosen, self._by_pixel) for hits, present, chosen in self._counts.T.tolist()]
        totals = {"accuracy": _ratio(self._answers - self._wrong, self._answers), "macro_f1": _mean(rows, "f1")}
        if self._by_pixel:
            return totals | {"mean_iou": _mean(rows, "iou")}, rows
        return totals | {"exact_match": _ratio(self._exact, self._samples)}, rows


class ValueScorer:
    def __init__(self, channels: int, ignore: float | None = None) -> None:
        self._sums, self._ignore = np.zeros((6, channels)), ignore
        self._centre = np.full((channels, 1), np.nan)  # a target: plain squares would cancel where the mean is large

    def add(self, scores: Array, targets: Array) -> Array:
        truth = _by_channel(targets).astype(float)
        counted = ~is_ignored(truth, self._ignore)
        first = np.take_along_axis(np.where(counted, truth, np.nan), counted.argmax(axis=1, keepdims=True), 1)
        self._centre = np.where(np.isnan(self._centre), first, self._centre)
        error, offset = (np.where(counted, each, 0) for each in (_by_channel(scores) - truth, truth - self._centre))
        size = np.abs(error)
        self._sums += [terms.sum(axis=1) for terms in (counted, error, size, error**2, offset, offset**2)]
        total, count = (each.reshape(len(size), len(scores), -1).sum(axis=(0, 2)) for each in (size, counted))
        errors: Array = total / count.clip(min=1)
        return errors

    def figures(self) -> tuple[Metrics, list[Metrics]]:
        counts, sums = self._sums[0], self._sums[1:]
        rows: list[Metrics] = []
        for count, (bias, size, square, offset, offset_square) in zip(
            counts, (sums / counts.clip(min=1)).T.tolist(), strict=True
        ):
            variance = offset_square - offset**2
            explained = 1 - square / variance if variance > 0 else None
            row = {"mae": size, "rmse": math.sqrt(square), "bias": bias, "r2": explained}
            rows.append(row if count else dict.fromkeys(row))
        _, size, square, *_ = (sums.sum(axis=1) / max(counts.sum(), 1)).tolist()
        return {"mae": size, "rmse": math.sqrt(square), "r2": _mean(rows, "r2")}, rows


class DistanceScorer:
    """For `contrastive`: a pair is alike below the threshold. Its error is how far it lies on the wrong side."""

    def __init__(self, threshold: float, ignore: float | None) -> None:
        self._threshold, self._ignore = threshold, ignore
        self._pairs = self._wrong = 0

    def add(self, scores: Array, targets: Array) -> Array:
        distances, truth = _flat(scores), _flat(targets)
        counted = ~is_ignored(truth, self._ignore)
        wrong = ((distances < self._threshold) != (truth > 0.5)) & counted
        self._pairs += int(counted.sum())
        self._wrong += int(wrong.sum())
        errors: Array = (wrong * np.abs(distances - self._threshold)).mean(axis=1)
        return errors

    def figures(self) -> tuple[Metrics, list[Metrics]]:
        totals = {"accuracy": _ratio(self._pairs - self._wrong, self._pairs)}
        return totals, [totals]


class BoxScorer:
    """It takes the split's samples in order. A sample's error is its number of misses, and extra boxes break ties."""

    def __init__(self, detector: Detector, split: Split, conf: float | None) -> None:
        self._conf, self._precision = detector.conf, AveragePrecision(detector, split, conf)
        self._counts = np.zeros((3, detector.classes), np.int64)  # hits, extra and missed boxes

    def add(self, scores: Array, targets: Array) -> Array:
        numbers, errors = len(self._precision.found) + np.arange(len(scores)), []
        self._precision.add(numbers, scores)
        for number, own in zip(numbers.tolist(), targets, strict=True):
            found = self._precision.found[number]
            hits, extra, missed = matched(own, found[found["score"] > self._conf])
            for counts, labels in zip(self._counts, (hits["label"], extra["label"], missed[:, 0]), strict=True):
                np.add.at(counts, labels.astype(int), 1)
            errors.append(len(missed) + len(extra) / (len(extra) + 1))
        return np.array(errors)

    def figures(self) -> tuple[Metrics, list[Metrics]]:
        by_class, rows = self._precision.by_class(), list[Metrics]()
        for averages, (hits, extra, missed) in zip(by_class.tolist(), self._counts.T.tolist(), strict=True):
            row = {name: value if hits + missed else None for name, value in zip(MEASURES, averages, strict=True)}
            row |= {"precision": _ratio(hits, hits + extra), "recall": _ratio(hits, hits + missed)}
            rows.append(row | {"boxes": hits + missed})
        return {name: _mean(rows, name) for name in (*MEASURES, "precision", "recall")}, rows


def _detection(hits: int, present: int, chosen: int, by_pixel: bool) -> Metrics:
    row = {"precision": _ratio(hits, chosen), "recall": _ratio(hits, present), "f1": _ratio(2 * hits, present + chosen)}
    if by_pixel:
        return row | {"iou": _ratio(hits, present + chosen - hits), "pixels": present}
    return row | {"samples": present}


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _mean(rows: list[Mapping[str, float | None]], name: str) -> float | None:
    values = [value for row in rows if (value := row[name]) is not None]
    return sum(values) / len(values) if values else None


def _flat(samples: Array) -> Array:
    return samples.reshape(len(samples), -1)


def _by_channel(samples: Array) -> Array:
    return _flat(np.moveaxis(samples, 1, 0))
