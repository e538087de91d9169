"""The data that a report shows."""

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
    badness: float  # for a mask, the fraction of wrong pixels; for values, the mean absolute error


@dataclass(frozen=True)
class Observations:
    """The results of running a model on a data set."""

    scores: Scores
    mistakes: Sequence[WorstSample]  # the worst first
    sample: str  # the name of the sample that gave `input` and `outputs`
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
    warning: str = ""  # about the observations, or why there are none
    best_by_loss: bool = False
