"""Sensor logs for the tests."""

import csv

import numpy as np

ACTIVITIES = ("run", "sit", "walk")
CLASSIFIER = """\
let classes = auto(3)
input 2x16
conv 6 5; relu; global_avgpool; dense classes; softmax
train { window stride=4; batch 16; epochs 3; optimizer adam lr=0.03 }
"""
TAGGER = CLASSIFIER.replace(
    "conv 6 5; relu; global_avgpool; dense classes", "conv 6 5 pad=causal; relu; conv classes 1"
)


def log_rows(runs=12, length=100, seed=0):
    """Rows of time, ax, ay and activity. `ax` is near the class's number, and `ay` tells the row's own."""
    count = runs * length
    classes = np.arange(count) // length % 3
    ax = classes + np.random.default_rng(seed).normal(0, 0.2, count)
    return [[round(row * 0.02, 2), round(ax[row], 4), row / 1024, ACTIVITIES[classes[row]]] for row in range(count)]


def write_log(path, rows, header=("time", "ax", "ay", "activity"), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        csv.writer(file, **options).writerows([header, *rows] if header else rows)
    return path


def first_rows(split):
    """Of a split's windows."""
    return np.rint(split.take(slice(None))[0][:, 1, 0] * 1024).astype(int)


def rows_in(split):
    return {*np.rint(split.take(slice(None))[0][:, 1] * 1024).astype(int).ravel().tolist()}
