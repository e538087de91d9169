"""Runs a module's launches through CuPy.

Kernels find their batch, controls and metrics by a step counter on the device. So every full step has the
same launches with the same arguments, and the host waits only for the metrics at the end of a call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from convgen.errors import Error
from convgen.runtime import cuda_device
from convgen.runtime.cuda_module import Argument, Module
from convgen.runtime.engine import SAMPLE_TYPES, Array, Samples

DeviceArray: TypeAlias = Any  # a cupy.ndarray
Values: TypeAlias = dict[str, object]  # kernel arguments that change from call to call, by name


@dataclass(frozen=True)
class _HeldSamples:
    count: int
    values: Values

    def __len__(self) -> int:
        return self.count


class CudaEngine:
    """The `Engine` of the current GPU."""

    def __init__(self, module: Module) -> None:
        self._cupy = cupy = import_module("cupy")
        self._module = module
        self._device = cupy.cuda.Device()
        self._architecture = f"sm_{self._device.compute_capability}"

        self._state = self._allocate(
            cupy.zeros, (module.state_size,), module.precision, "the weights", "a smaller model"
        )
        spaces = {"state": self._state, "arena": self._allocate(cupy.empty, (module.arena_size,), module.precision)}
        launches = [launch for program in module.programs.values() for launch in program]
        arguments = {argument for launch in launches for argument in launch.arguments}
        self._tensors = {a: spaces[a.name][a.offset :] for a in arguments if a.name in spaces}

        path = cuda_device.cubin(module.source, self._architecture, cupy.cuda.runtime.runtimeGetVersion())
        library = cupy.RawModule(path=str(path))
        self._kernels = {name: library.get_function(name) for name in {launch.function for launch in launches}}
        for launch in launches:
            self._kernels[launch.function].max_dynamic_shared_size_bytes = launch.shared_bytes

    @property
    def description(self) -> str:
        name = self._cupy.cuda.runtime.getDeviceProperties(self._device.id)["name"].decode()
        return f"cuda ({name}, {self._architecture})"

    def read(self, span: slice) -> Array:
        values: Array = self._state[span].get()
        return values

    def write(self, start: int, values: Array) -> None:
        self._state[start : start + values.size].set(np.ascontiguousarray(values, self._module.precision))

    def hold(self, inputs: Array, targets: Array | None = None) -> Samples:
        values: Values = {}
        for field, array in (("inputs", inputs), ("targets", targets)):
            if array is not None:
                values[field] = self._upload(array, f"the {field}", "fewer samples")
                values[f"{field}_type"] = np.int32(SAMPLE_TYPES.index(array.dtype))
        return _HeldSamples(len(inputs), values)

    def predict(self, samples: Samples) -> Array:
        """Results leave batch by batch: all of them may not fit on the device."""
        module = self._module
        outputs = np.empty((len(samples), module.output_size), module.precision)
        shape = (min(len(samples), module.batch), module.output_size)
        result = self._allocate(self._cupy.empty, shape, module.precision)
        counts = self._batches(len(samples))
        values = self._values(samples, None, len(counts)) | {"result": result}
        for step, count in enumerate(self._steps(["predict", "end_step"], counts, values)):
            outputs[step * module.batch :][:count] = result[:count].get()
        return outputs

    def evaluate(self, samples: Samples) -> Array:
        return self._measure(["evaluate"], samples, None, self._batches(len(samples)), {})

    def gradients(self, samples: Samples, controls: Array) -> Array:
        rows = self._measure(["begin_step", "gradients"], samples, None, [len(samples)], self._controls(controls))
        return rows.reshape(-1)

    def update(self, controls: Array) -> None:
        list(self._steps(["begin_step", "update"], [0], self._controls(controls)))

    def run(self, samples: Samples, order: Array | None, controls: Array) -> Array:
        counts = self._batches(len(samples if order is None else order))
        return self._measure(["begin_step", "gradients", "update"], samples, order, counts, self._controls(controls))

    def _batches(self, total: int) -> list[int]:
        batch = self._module.batch
        return [min(batch, total - start) for start in range(0, total, batch)]

    def _controls(self, controls: Array) -> Values:
        return {"controls": self._upload(np.ascontiguousarray(controls, self._module.precision))}

    def _values(self, samples: Samples, order: Array | None, steps: int) -> Values:
        assert isinstance(samples, _HeldSamples)
        numbers = np.arange(len(samples), dtype=np.int64) if order is None else np.ascontiguousarray(order, np.int64)
        metrics = self._allocate(self._cupy.empty, (steps, self._module.metric_count), self._module.precision)
        return samples.values | {"order": self._upload(numbers), "metrics": metrics}

    def _measure(
        self, programs: Sequence[str], samples: Samples, order: Array | None, counts: list[int], controls: Values
    ) -> Array:
        """Runs programs on each batch, and gives the metrics that each left."""
        values = self._values(samples, order, len(counts)) | controls
        list(self._steps([*programs, "end_step"], counts, values))
        metrics: DeviceArray = values["metrics"]
        rows: Array = metrics.get()
        return rows

    def _steps(self, programs: Sequence[str], counts: list[int], values: Values) -> Iterator[int]:
        """Queues the programs for each count of samples, and then yields that count."""
        counter = self._allocate(self._cupy.zeros, (1,), np.int64)
        for count, steps in groupby(counts):
            known = {Argument(name): value for name, value in values.items()} | self._tensors
            known |= {Argument("step"): counter, Argument("samples"): np.int32(count)}
            calls = [
                (self._kernels[function], (blocks,), (threads,), tuple(known[argument] for argument in arguments), shared)
                for program in programs
                for function, grid, threads, arguments, shared in self._module.programs[program]
                if (blocks := grid.blocks(count))
            ]
            for _ in steps:
                for kernel, *call, shared in calls:
                    kernel(*call, shared_mem=shared)
                yield count

    def _upload(self, array: Array, *complaint: str) -> DeviceArray:
        copy = self._allocate(self._cupy.empty, array.shape, array.dtype, *complaint)
        copy.set(array)
        return copy

    def _allocate(
        self, make: Any, shape: tuple[int, ...], dtype: DTypeLike, what: str = "a batch", mend: str = "a smaller batch"
    ) -> DeviceArray:
        try:
            return make(shape, dtype)
        except MemoryError:
            free, total = self._device.mem_info
            needed = prod(shape) * np.dtype(dtype).itemsize
            sizes = f"{needed / 1e6:,.0f} MB needed, {free / 1e6:,.0f} of {total / 1e6:,.0f} MB free"
            raise Error(f"too little GPU memory for {what}: {sizes}. Use {mend}, or the cpu target.") from None
