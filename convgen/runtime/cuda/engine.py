"""Runs a module's launches through CuPy.

Kernels find their samples, controls and metrics through a `Feed` on the device, which each step moves on. So every
full step is the same launches with the same arguments. They are captured once, as a graph of many steps, and the host
waits only for the metrics at the end of a call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from convgen.errors import Error
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.cuda import nvrtc as cuda_compiler
from convgen.runtime.cuda.memory import DeviceArray, allocate, has_room, pinned, upload
from convgen.runtime.cuda.module import Argument, Module
from convgen.runtime.cuda.samples import Resident, Streamed
from convgen.runtime.engine import SAMPLE_TYPES, Array, Samples
from convgen.runtime.parallel_build import compile_all

Step: TypeAlias = tuple[str, ...]  # the names of its programs

_PREDICT, _EVALUATE, _GRADIENTS, _UPDATE = ("predict",), ("evaluate",), ("gradients",), ("update",)
_FEED_WORDS = 7  # the members of the generated `Feed`, which have 64 bits each
_GRAPH_LAUNCHES = 128  # a graph repeats a step up to this size
_RESULT_BYTES = 1 << 22  # of predictions that leave the device between two waits
_PRODUCTS = {"exact": "", "tf32": ", TF32 products", "bfloat16": ", bfloat16 products"}


class CudaEngine:
    """The `Engine` of the GPU that is current when it is made. All its work goes to one stream of its own."""

    def __init__(self, module: Module) -> None:
        self._cupy = cupy = import_module("cupy")
        self._module = module
        self._device = cupy.cuda.Device()
        self._card = cuda_device.card()
        self._graphs: dict[tuple[Step, int], Any] = {}
        self._kernels: dict[str, Any] = {}
        self._results: Array | None = None
        itemsize = np.dtype(module.precision).itemsize
        with _clear_errors():
            self._stream = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot be captured
        with self._working():
            self._state = allocate((module.state_size // itemsize,), module.precision, "the weights", "a smaller model")
            self._state.data.memset_async(0, self._state.nbytes)
            self._arena = allocate((module.arena_size // itemsize,), module.precision)
            self._feed = allocate((_FEED_WORDS,), np.int64)
        spaces = {"state": self._state, "arena": self._arena, "feed": self._feed}
        arguments = {a for launch in chain(*module.programs.values()) for a in launch.arguments}
        self._pointers = {a: spaces[a.name][a.offset // itemsize :] for a in arguments if a.name in spaces}

    @property
    def description(self) -> str:
        return f"cuda ({self._card.name}, sm_{self._card.architecture}{_PRODUCTS[self._module.products]})"

    def build_ahead(self) -> None:
        with self._working():
            self._load(tuple(self._module.programs))

    def read(self, span: slice) -> Array:
        with self._working():
            values: Array = self._state[span].get()
        return values

    def write(self, start: int, values: Array) -> None:
        values = np.ascontiguousarray(values, self._module.precision)
        with self._working():
            self._state[start : start + values.size].set(values)
            self._stream.synchronize()

    def hold(self, inputs: Array, targets: Array | None = None) -> Samples:
        arrays = [inputs] if targets is None else [inputs, targets]
        with self._working():
            if len(inputs) <= self._module.batch or has_room(sum(array.nbytes for array in arrays)):
                arrays = list(map(np.ascontiguousarray, arrays))
                samples = Resident(arrays)
                self._stream.synchronize()
                return samples
            return Streamed(arrays, self._module.batch)

    def predict(self, samples: Samples) -> Array:
        """Results leave batch by batch: all of them may not fit on the device."""
        batch, each, start = self._module.batch, self._module.output_size, self._module.result_offset
        outputs = np.empty((len(samples), each), self._module.precision)
        with self._working(_PREDICT), self._fed(samples, None, None) as (counts, _):
            if self._results is None:
                self._results = pinned((max(batch, _RESULT_BYTES // (each * outputs.itemsize)), each), outputs.dtype)
            done = waiting = 0
            for size in (min(batch, count - first) for count in counts for first in range(0, count, batch)):
                self._queue_batch(_PREDICT, size)
                if start is not None:
                    rows = self._results[waiting : waiting + size].reshape(-1)
                    self._arena[start // rows.itemsize :][: rows.size].get(out=rows, blocking=False)
                waiting += size
                if waiting + batch > len(self._results) or done + waiting == len(samples):
                    self._stream.synchronize()
                    outputs[done : done + waiting], done, waiting = self._results[:waiting], done + waiting, 0
        return outputs

    def evaluate(self, samples: Samples) -> Array:
        return self._measure(_EVALUATE, samples, None, None)

    def gradients(self, samples: Samples, controls: Array) -> Array:
        start = self._module.metrics_offset
        with self._working(_GRADIENTS), self._fed(samples, None, controls) as (counts, _):
            for count in counts:
                self._queue_batch(_GRADIENTS, count)
            metrics: Array = self._state[start : start + self._module.metric_count].get()
        return metrics

    def update(self, controls: Array) -> None:
        self.write(self._module.controls_offset, controls)
        with self._working(_UPDATE), self._fed(Resident([np.empty(0, np.uint8)]), None, None):
            self._queue_batch(_UPDATE, self._module.batch)

    def run(self, samples: Samples, order: Array | None, controls: Array) -> Array:
        return self._measure(_GRADIENTS + _UPDATE, samples, order, controls)

    def _load(self, step: Step) -> None:
        """Builds the pieces that a step still lacks."""
        module = self._module
        lacking = {launch.function for name in step for launch in module.programs[name]}.difference(self._kernels)
        if not lacking:
            return
        pieces = [piece for piece in module.pieces if not lacking.isdisjoint(piece.kernels)]
        architecture = self._card.architecture
        paths = compile_all(lambda piece: cuda_compiler.cubin(module.header + piece.text, architecture), pieces)
        launches = sorted(chain(*module.programs.values()), key=lambda launch: launch.shared_bytes)
        most_shared = {launch.function: launch.shared_bytes for launch in launches}
        for piece, path in zip(pieces, paths, strict=True):
            library = self._cupy.RawModule(path=str(path))
            for name in piece.kernels:
                kernel = library.get_function(name)
                # CuPy looks a function up at its first use. This is one, so that none falls in a capture.
                kernel.max_dynamic_shared_size_bytes = most_shared[name]
                self._kernels[name] = kernel

    @contextmanager
    def _working(self, step: Step = ()) -> Iterator[None]:
        """On this engine's device and stream, with the kernels of `step` at hand."""
        with _clear_errors(), self._device, self._stream:
            self._load(step)
            yield

    @contextmanager
    def _fed(
        self, samples: Samples, order: Array | None, controls: Array | None
    ) -> Iterator[tuple[Iterator[int], DeviceArray]]:
        """Points the feed at these. Gives the counts of samples as they become ready, and the rows for the metrics."""
        assert isinstance(samples, Resident | Streamed)
        module = self._module
        order = np.arange(len(samples)) if order is None else order
        on_host = [np.ascontiguousarray(samples.places(order), np.int64)]  # kept until their copies are surely over
        places = upload(on_host[-1])
        rows = self._state[module.controls_offset :]  # the last ones, for a program that takes none
        if controls is not None:
            on_host.append(np.ascontiguousarray(controls, module.precision))
            rows = upload(on_host[-1])
        metrics = allocate((max(1, -(-len(order) // module.batch)), module.metric_count), module.precision)
        inputs, targets = samples.on_device[0], samples.on_device[-1]
        types = [SAMPLE_TYPES.index(array.dtype) for array in (inputs, targets)]
        addresses = [places.data.ptr, rows.data.ptr, metrics.data.ptr]
        on_host.append(np.array([inputs.data.ptr, targets.data.ptr, *types, *addresses], np.int64))
        self._feed.set(on_host[-1])
        try:
            yield samples.deliver(order, self._stream), metrics
        finally:
            self._stream.synchronize()  # the feed's buffers are freed after this

    def _measure(self, step: Step, samples: Samples, order: Array | None, controls: Array | None) -> Array:
        """Runs a step on each batch, and gives the metrics that each left."""
        steps = 0
        with self._working(step), self._fed(samples, order, controls) as (counts, metrics):
            for count in counts:
                self._queue(step, count)
                steps += -(-count // self._module.batch)
            rows: Array = metrics[:steps].get()
        return rows

    def _queue(self, step: Step, samples: int) -> None:
        """A step for each batch of so many samples."""
        full, rest = divmod(samples, self._module.batch)
        repeats = max(1, _GRAPH_LAUNCHES // sum(len(self._module.programs[program]) for program in step))
        for _ in range(full // repeats):
            self._graph(step, repeats).launch()
        for count in [self._module.batch] * (full % repeats) + ([rest] if rest else []):
            self._queue_batch(step, count)

    def _queue_batch(self, step: Step, samples: int) -> None:
        if samples == self._module.batch:
            self._graph(step, 1).launch()
        else:
            self._launch(step, samples)

    def _graph(self, step: Step, repeats: int) -> Any:
        if (step, repeats) not in self._graphs:
            self._stream.begin_capture()
            try:
                self._launch(step * repeats, self._module.batch)
            finally:
                graph = self._stream.end_capture()
            self._graphs[step, repeats] = graph
        return self._graphs[step, repeats]

    def _launch(self, step: Step, samples: int) -> None:
        known = self._pointers | {Argument("samples"): np.int32(samples)}  # CuPy would pass an int as 64 bits
        for program in step:
            for launch in self._module.programs[program]:
                if blocks := launch.blocks(samples):
                    arguments = tuple(known[argument] for argument in launch.arguments)
                    kernel = self._kernels[launch.function]
                    kernel((blocks,), (launch.threads,), arguments, shared_mem=launch.shared_bytes)


@contextmanager
def _clear_errors() -> Iterator[None]:
    """The driver itself needs memory: for its context, the kernels, graphs and pinned buffers."""
    try:
        yield
    except RuntimeError as error:
        if getattr(error, "status", None) != cuda_device.OUT_OF_MEMORY:
            raise
        mend = "See what else uses the GPU (nvidia-smi), or use a smaller batch, or the cpu target."
        raise Error(f"too little memory for the GPU's driver ({error}). {mend}") from None
