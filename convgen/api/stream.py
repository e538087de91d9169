"""A causal model that takes a few new readings at a time."""

from math import prod
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.backends.int8.library import Library
from convgen.data.arrays import as_numbers, check_sound
from convgen.data.schema import sizes
from convgen.errors import Error
from convgen.graph.module import Graph, Module
from convgen.language import Definition
from convgen.language.front_end import Division, divided
from convgen.quantization.state import Int8State
from convgen.runtime.engine import Array, BuildOptions
from convgen.state.model_state import ModelState
from convgen.streaming.steps import histories, streamed, streamed_int8
from convgen.streaming.timing import Timing
from convgen.util.forking import fork_safe_lock


class Stream:
    """From `Model.stream`. It has the weights of that moment, and runs on one thread of the CPU.

    The first result needs `first_result` readings, and another follows every `hop`.
    """

    def __init__(self, state: ModelState) -> None:
        self._steps: _Steps = _Int8Steps(state) if isinstance(state, Int8State) else _FloatSteps(state)
        self._timing, self._lock = self._steps.timing, fork_safe_lock()
        self.hop, self.first_result = self._timing.hop, self._timing.first_result
        self._input_shape, self._output_shape = state.input_shape, state.output_shape
        self._centre = state.variables.centre
        self._precision, self._is_sound = state.precision, bool(state.definition.rate)
        self.reset()

    def reset(self) -> None:
        """Forgets all readings, as before a new recording."""
        with self._lock:
            self._steps.reset()
            self._waiting = np.zeros((self._input_shape[0] * self._timing.rows, self._timing.lead), self._precision)
            self._warm_up = self._timing.warm_up

    def push(self, readings: ArrayLike) -> Array:
        """Takes one reading, or any number along the last axis, and gives the results that they complete.

        A map's new columns lie along its time axis, as in one sample of `predict`. A result for a whole window has a
        row of its own, as if `predict` had been given each window.
        """
        columns, hop = self._checked(readings), self._timing.hop
        with self._lock:
            columns = np.concatenate([self._waiting, columns], axis=1, dtype=self._precision)
            count = columns.shape[1] // hop
            blocks = np.ascontiguousarray(columns[:, : count * hop].reshape(len(columns), count, hop).swapaxes(0, 1))
            results = self._steps.run(blocks)[self._warm_up :]
            self._waiting, self._warm_up = columns[:, count * hop :].copy(), max(self._warm_up - count, 0)
        results = results.reshape(len(results), *self._timing.result_shape(self._output_shape))
        return np.moveaxis(results, 0, self._timing.output_axis(self._output_shape) or 0)

    def _checked(self, readings: ArrayLike) -> Array:
        """With a column for each reading."""
        values, shape = as_numbers(readings, "the readings"), self._input_shape
        reading = self._timing.reading_shape(shape)
        if values.ndim == len(reading) + 2 and len(values) == 1:  # a batch of one
            values = values[0]
        if not (reading in (values.shape, values.shape[:-1]) or (prod(reading) == 1 and values.ndim <= 1)):
            raise Error(
                f"the readings have shape {values.shape}, but one reading is {sizes(reading)}, and N of them are "
                f"{sizes(reading)}xN, with time last"
            )
        if self._is_sound:
            check_sound(values.reshape(-1), "the readings")
        if self._centre is not None:
            values = values.reshape(shape[0], -1) - self._centre[:, None]
        return values.reshape(prod(reading), -1)


class _Int8SoundStream(Stream):
    """A float stream of the features, which feeds the stream of the int8 network."""

    def __init__(self, state: Int8State, division: Division) -> None:
        division.front_end.check_causal()
        self._features = Stream(ModelState(division.features, "cpu", 1))
        network, tensors = Int8State(division.network, state.rounding, 1), state.read(state.saved_variables)
        network.write({variable: tensors[variable.name] for variable in network.saved_variables})
        super().__init__(network)
        self._frames_lock = fork_safe_lock()
        self.hop, self.first_result = (
            self.hop * division.front_end.hop,
            division.front_end.samples_for(self.first_result),
        )

    def reset(self) -> None:
        self._features.reset()
        super().reset()

    def push(self, readings: ArrayLike) -> Array:
        with self._frames_lock:
            return super().push(self._features.push(readings))


def check_can_stream(definition: Definition) -> None:
    """Whether its layers are causal is for the pass to find."""
    if definition.has_several:
        raise Error("only a model with one input and one output can be streamed")
    if definition.detector:
        raise Error("a detector finds its boxes in whole images, so it cannot be streamed")
    if definition.settings.tta:
        hint = 'Train with `--tta none`, or stream `convgen.load(RUN, tta="none")`'
        raise Error(f"a stream takes one view of its readings, so it cannot have `tta`. {hint}")


def stream_of(state: ModelState) -> Stream:
    check_can_stream(state.definition)
    if isinstance(state, Int8State) and (division := divided(state.definition)):
        return _Int8SoundStream(state, division)
    return Stream(state)


class _Steps(Protocol):
    timing: Timing

    def reset(self) -> None: ...

    def run(self, blocks: Array) -> Array:
        """Takes a step on each block of readings, and gives a flat row for each."""


class _FloatSteps:
    def __init__(self, state: ModelState) -> None:
        output, self.timing = streamed(state.definition.output.tensor)
        module = Module(state.definition.name, {"step": Graph({"output": output})})
        self._engine = pipeline.load(BuildRequest(module, BuildOptions(1, 1, state.precision)), "cpu")
        self._histories = histories(output)
        state.variables.copy_to(self._engine)

    def reset(self) -> None:
        for tensor in self._histories:
            self._engine.write(tensor, np.zeros(tensor.shape.size))

    def run(self, blocks: Array) -> Array:
        return self._engine.run(("step",), self._engine.hold({"inputs": blocks}))["output"]


class _Int8Steps:
    def __init__(self, state: Int8State) -> None:
        graph, self.timing = streamed_int8(state.centred_graph({"output": state.definition.output.tensor}))
        self._library = Library(graph, threads=1)

    def reset(self) -> None:
        self._library.clear()

    def run(self, blocks: Array) -> Array:
        return self._library.run(blocks)["output"]
