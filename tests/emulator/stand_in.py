"""The few calls of CuPy that convgen makes. Where CuPy would trust its caller, these check."""

import ctypes
import json
from types import SimpleNamespace

import numpy as np

from tests.emulator.build import scheduler

DEVICE_BYTES = 8 * 10**9
_FENCE = 4096  # bytes of NaN on each side of an allocation
_TYPES = {"int": np.int32, "long long": np.int64, "float": np.float32, "double": np.float64}


class KernelFault(Exception):
    """Something that would crash, hang or go wrong unnoticed on a GPU."""


class DeviceArray:
    def __init__(self, values, allocation):
        self._values = values
        self._allocation = allocation
        self.dtype = values.dtype
        self.address = values.ctypes.data

    def __getitem__(self, span):
        assert isinstance(span, slice) and span.step is None, "anything else would make CuPy compile a kernel"
        return DeviceArray(self._values[span], self._allocation)

    def get(self):
        return self._values.copy()

    def set(self, values):
        assert isinstance(values, np.ndarray) and (values.dtype, values.shape) == (self.dtype, self._values.shape)
        self._values[...] = values

    def fence_is_whole(self):
        whole = b"\xff" * _FENCE
        return self._allocation[:_FENCE].tobytes() == whole == self._allocation[-_FENCE:].tobytes()


def empty(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size > DEVICE_BYTES:
        raise MemoryError  # as CuPy's OutOfMemoryError is
    allocation = np.full(size + 2 * _FENCE, 0xFF, np.uint8)
    return DeviceArray(allocation[_FENCE : _FENCE + size].view(dtype).reshape(shape), allocation)


def zeros(shape, dtype):
    array = empty(shape, dtype)
    array._values[...] = 0
    return array


class RawKernel:
    """Launches take turns in the order of their blocks and warps, so two of them show both."""

    def __init__(self, library, name, threads, types):
        self._entry = ctypes.cast(getattr(library, f"run_{name}"), ctypes.c_void_p)
        self._name, self._threads, self._types = name, threads, types
        self._flipped = True

    def __call__(self, grid, block, arguments, *, shared_mem=0):
        (blocks,), (threads,) = grid, block
        if not (0 < blocks < 2**31 and threads == self._threads <= 1024 and threads % 32 == 0):
            raise KernelFault(f"{self._name}: cannot launch {blocks} blocks of {threads} threads")
        if len(arguments) != len(self._types):
            raise KernelFault(f"{self._name} takes {len(self._types)} arguments, not {len(arguments)}")
        values = (ctypes.c_int64 * len(arguments))(*map(self._bits, self._types, arguments))
        if hasattr(scheduler(), 'set_shared_bytes'):
            scheduler().set_shared_bytes(shared_mem)
        self._flipped = not self._flipped
        if fault := scheduler().launch(self._entry, values, blocks, threads, self._flipped):
            raise KernelFault(f"{self._name}: {fault.decode()}")
        arrays = {id(each._allocation): each for each in arguments if isinstance(each, DeviceArray)}
        if not all(array.fence_is_whole() for array in arrays.values()):
            raise KernelFault(f"{self._name} wrote outside an allocation")

    def _bits(self, declared, argument):
        if declared.endswith("*"):
            element = declared.removeprefix("const ").removesuffix("*")
            # `void*` takes any array, and so do accumulators, which lie in the arena.
            if isinstance(argument, DeviceArray) and argument.dtype == _TYPES.get(element, argument.dtype):
                return argument.address
        elif type(argument) is _TYPES[declared]:
            return int.from_bytes(argument.tobytes(), "little")
        given = (
            f"an array of {argument.dtype}"
            if isinstance(argument, DeviceArray)
            else f"a Python {type(argument).__name__}"
        )
        raise KernelFault(f"{self._name} takes {declared}, but got {given}")


class RawModule:
    def __init__(self, *, path):
        assert isinstance(path, str)
        scheduler()
        self._library = ctypes.CDLL(path)
        self._library.signatures.restype = ctypes.c_char_p
        self._kernels = json.loads(self._library.signatures())

    def get_function(self, name):
        return RawKernel(self._library, name, **self._kernels[name])


class _Device:
    id = 0
    compute_capability = "90"

    @property
    def mem_info(self):
        return DEVICE_BYTES, DEVICE_BYTES


cuda = SimpleNamespace(
    Device=_Device,
    runtime=SimpleNamespace(getDeviceProperties=lambda device: {"name": b"emulator"}, runtimeGetVersion=lambda: 13000),
)
