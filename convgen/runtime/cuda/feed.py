"""The host's side of the generated `Feed`, which tells each step on the device where its inputs and outputs are."""

from collections.abc import Mapping

import numpy as np

from convgen.runtime.cuda.memory import DeviceArray, allocate, upload
from convgen.runtime.engine import SAMPLE_TYPES, Array
from convgen.runtime.interface import Interface, Row
from convgen.util.arithmetic import ceil_div

_WORDS = 5  # the members between the step inputs and the input arrays, which have 64 bits each


def step_input_count(interface: Interface) -> int:
    """A multiple of four, so that both copies in the feed are aligned for the widest load."""
    return 4 * max(1, ceil_div(interface.step_inputs.width, 4))


class Feed:
    def __init__(self, interface: Interface, state: DeviceArray) -> None:
        self._interface, self._state, self._width = interface, state, step_input_count(interface)
        self._row_bytes = self._width * interface.step_inputs.dtype.itemsize
        self.memory = allocate((2 * self._row_bytes + 8 * (_WORDS + 2 * len(interface.inputs)),), np.uint8)
        self._in_use: list[object] = []  # what the device may read until the call's stream has been waited for

    def step_input(self, state_offset: int, *, after_end: bool) -> DeviceArray:
        """Where kernels read a step input, before or after the step has advanced the feed."""
        return self.memory[state_offset - self._interface.step_inputs.start + after_end * self._row_bytes :]

    def start(
        self, inputs: Mapping[str, DeviceArray], order: Array, step_inputs: Array | None, outputs: Row
    ) -> DeviceArray:
        """Points the feed at a call's first step. Gives the rows that will receive the step outputs."""
        interface = self._interface
        steps = ceil_div(len(order), interface.batch)
        rows = np.zeros((steps + 1, self._width), interface.precision)  # the last step loads one more
        if step_inputs is not None:
            rows[:steps, : step_inputs.shape[1]] = step_inputs
        order = np.ascontiguousarray(order, np.int64)
        later_rows = upload(rows[1:]) if steps > 1 and step_inputs is not None else None
        on_device, results = upload(order), allocate((max(1, steps), outputs.width), interface.precision)
        words = [0 if later_rows is None else later_rows.data.ptr, on_device.data.ptr]
        words += [self._state.data.ptr + outputs.start, results.data.ptr, outputs.width]
        for array in map(inputs.get, interface.inputs):
            words += (0, 0) if array is None else (array.data.ptr, SAMPLE_TYPES.index(array.dtype))
        content = np.frombuffer(2 * rows[0].tobytes() + np.array(words, np.int64).tobytes(), np.uint8)
        self.memory.set(content)
        self._in_use = [rows, order, later_rows, on_device, content]
        return results[:steps]
