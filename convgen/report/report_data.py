"""All that a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from convgen.data.schema import Schema
from convgen.language import Definition
from convgen.report.scores import Metrics, Scores
from convgen.runtime.engine import Array


@dataclass(frozen=True)
class WorstSample:
    name: str
    input: Array
    target: Array  # a class number, a mask of them, or values shaped like the output
    scores: Array  # probabilities, or else the outputs
    badness: float  # for a mask, the share of wrong pixels; for values, the mean absolute error


@dataclass(frozen=True)
class Observations:
    """What a model did with some data."""

    scores: Scores
    mistakes: Sequence[WorstSample]  # the worst first
    sample: str  # the name of the one that gave `outputs`
    input: Array
    outputs: Mapping[str, Array]  # by layer
    gradients: Mapping[str, Array]  # by parameter
    gradient_samples: int
    fit: tuple[Array, Array] | None  # some samples' targets and outputs, for regression


@dataclass(frozen=True)
class ReportData:
    origin: str  # the weights' file
    definition: Definition
    schema: Schema  # for drawing targets and scores
    loss: str
    history: Sequence[Metrics]  # the lines of metrics.jsonl
    tensors: Mapping[str, Array]
    observations: Observations | None
    remark: str = ""  # why there are none, or what to beware of in them
