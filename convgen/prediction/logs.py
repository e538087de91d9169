"""Predictions for logs: one for each window, or for each reading, with their times."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from convgen.api import Model
from convgen.data.arrays import blocks
from convgen.data.readers.tabular.cells import loose_number
from convgen.data.readers.tabular.logs import input_windows, output_readings, usual_step
from convgen.data.readers.tabular.recordings import Recordings
from convgen.data.readers.tabular.selection import stated_sheets
from convgen.data.readers.tabular.timestamps import time_texts
from convgen.data.schema import ModelSpec
from convgen.data.sources import reading
from convgen.prediction.inference import Postprocessor, Predictor
from convgen.prediction.records import Chunk, chunk_of
from convgen.runtime.engine import Array
from convgen.util.progress import note

_BLOCK = 1 << 18  # elements


def log_chunks(model: Model, files: Sequence[Path], spec: ModelSpec, top: int | None) -> Iterator[Chunk]:
    """A result is named for its first row, from 0. A reading gets that of the first window with an output for it."""
    post, predictor = Postprocessor(model).for_one_pixel(), Predictor(model)
    offsets = np.array(output_readings(spec)) if spec.gives_map else None
    for log in _logs(files, spec):
        starts, done, latest = log.starts(), 0, -1
        if offsets is not None:
            hop = int(offsets[1] - offsets[0])
            starts = log.starts(min(-(-log.stride // hop), len(offsets)) * hop, to_the_end=hop == 1)
        texts = None if log.time is None else time_texts(log.table, log.time)
        for block in blocks(input_windows(log, starts), elements=_BLOCK):
            firsts, done = starts[done : done + len(block)], done + len(block)
            results = predictor.predicted([(_names(log, firsts), block)])
            scores = post.scores(np.concatenate([outputs for _, _, outputs in results]))
            times = {"start": firsts, "end": firsts + log.length - 1}
            if offsets is not None:
                readings = (firsts[:, None] + offsets).ravel()
                is_new = readings > np.maximum.accumulate(np.append(latest, readings[:-1]))
                firsts, latest = readings[is_new], readings[-1]
                scores, times = scores.swapaxes(1, 2).reshape(len(readings), -1)[is_new], {"time": firsts}
            chunk = chunk_of(_names(log, firsts), scores.reshape(len(firsts), -1), post, top)
            yield _with_times(chunk, log, times, texts) if texts else chunk


def _logs(files: Sequence[Path], spec: ModelSpec) -> Iterator[Recordings]:
    for path in files:
        with reading(path):
            logs = [Recordings([source], spec, labelled=False) for source in stated_sheets(path, spec)[0]]
        for log in logs:
            if spec.schema.time_step:
                usual_step(log, spec, must_fit=True)
            for line in log.left_out():
                note(f"left out {line}")
            yield log


def _names(log: Recordings, readings: Array) -> list[str]:
    return [f"{log.table.where}:{row}" for row in log.rows(readings).tolist()]


def _with_times(
    chunk: Chunk, log: Recordings, readings: dict[str, Array], texts: Callable[[Array], list[str]]
) -> Chunk:
    """As they are written in the file, and in JSON as numbers if they are."""
    assert log.time is not None
    times = [*zip(*(texts(log.rows(each)) for each in readings.values()), strict=True)]
    return chunk.with_columns([*readings], times, _number if log.table.is_numeric(log.time) else str)


def _number(text: str) -> float | None:
    return int(text) if text.isdecimal() else loose_number(text)
