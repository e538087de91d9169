"""What plans need to know about a processor and a build."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convgen.graph.tensor import Shape
from convgen.runtime.engine import BuildOptions
from convgen.util.arithmetic import ceil_div

SLACK = 64  # elements behind the last tensor, for vectors that start inside it
INT16_NORM = 32000  # the Euclidean norm of the factors of a sum in int16: see `pairs.h`
LEAST_SHARES = 3  # for each thread; with fewer, a core at half speed has begun its last before another can steal it
_SLOW_CORE_PENALTY = 1.4  # for work that is too coarse to steal


@dataclass(frozen=True)
class Machine:
    """Cache sizes are per core, and at the low end of what chips with these instructions have."""

    name: str
    vector_bytes: int
    registers: int
    spare_registers: int = 2  # that a tile leaves for its scalars; with fewer, compilers spill a sum
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    saves_memory: bool = False  # so plans must not inflate the weights, and work on one sample at a time
    # How many instructions that multiply pairs of 16-bit factors it begins, in the time of two multiply-adds of reals.
    bfloat16_dots: float = 0
    int16_dots: float = 0
    rounds_to_bfloat16: bool = False  # in one instruction, not eight

    @staticmethod
    def from_macros(macros: Container[str]) -> Machine:
        """The machine that a C compiler with these predefined macros builds for."""
        machine = next((machine for macro, machine in _BY_MACRO.items() if macro in macros), PORTABLE)

        def rate(rates: dict[tuple[str, ...], float]) -> float:
            return max((each for needed, each in rates.items() if all(name in macros for name in needed)), default=0)

        bfloat16, int16 = rate(_BFLOAT16_DOTS), rate(_INT16_DOTS.get(machine, {}))
        return replace(machine, bfloat16_dots=bfloat16, int16_dots=int16, rounds_to_bfloat16="__AVX512BF16__" in macros)


AVX512 = Machine("AVX-512", 64, 32, spare_registers=1, l2_bytes=1 << 20)
AVX2 = Machine("AVX2", 32, 16)
NEON = Machine("NEON", 16, 32, spare_registers=4)
PORTABLE = Machine("128-bit vectors", 16, 16)
# Microcontrollers: with Helium's vectors or WebAssembly's, with a floating-point unit, and with none.
SMALL = Machine("small devices", 16, 8, spare_registers=1, l1_bytes=8 << 10, l2_bytes=32 << 10, saves_memory=True)
SCALAR = replace(SMALL, name="scalar floats", vector_bytes=4, registers=32, spare_registers=2)
SOFT_FLOAT = replace(SCALAR, name="floats in software", registers=8)
_BY_MACRO = {"__AVX512F__": AVX512, "__AVX2__": AVX2, "__AVX__": Machine("AVX", 32, 16), "__aarch64__": NEON}
# Only AMD has SSE4A, and SVE tells Arm's own cores from Apple's. On the others, bfloat16 gains nothing.
_BFLOAT16_DOTS: dict[tuple[str, ...], float] = {
    ("__AVX512BF16__", "__SSE4A__"): 2,
    ("__ARM_FEATURE_BF16_VECTOR_ARITHMETIC", "__ARM_FEATURE_SVE"): 2,
}
# Without VNNI, the products and their sum take an instruction each.
_INT16_DOTS: dict[Machine, dict[tuple[str, ...], float]] = {
    AVX512: {("__AVX512VNNI__",): 2, ("__AVX512BW__",): 1},
    AVX2: {("__AVXVNNI__",): 2, (): 1.25},
}


@dataclass(frozen=True)
class Setup:
    machine: Machine
    options: BuildOptions
    reuses_weights: bool = False  # as in inference, where packing them costs nothing per batch
    sample_types: tuple[tuple[str, str], ...] = ()  # the only pairs of a field and a type that callers give, if known
    is_aligned: bool = True  # exported code takes any memory that its caller gives
    # How threads divide the kernel that is being planned: see `kernels/sharing.py`.
    splits_samples: bool = True  # or else they split the tiles of the whole batch
    shares_per_thread: int = 1

    def with_threads(self, threads: int) -> Setup:
        return replace(self, options=replace(self.options, threads=threads))

    def takes(self, field: str, element_type: str) -> bool:
        return not self.sample_types or (field, element_type) in self.sample_types

    @property
    def allows_16_bits(self) -> bool:
        return self.options.products == "bfloat16" and self.options.precision == "float32"

    @property
    def packing_share(self) -> float:
        """The part of packing the weights that falls on each sample."""
        return 0 if self.reuses_weights else 1 / self.options.batch

    @cached_property
    def real_bytes(self) -> int:
        return np.dtype(self.options.precision).itemsize

    @cached_property
    def lanes(self) -> int:
        return max(1, self.machine.vector_bytes // self.real_bytes)

    @cached_property
    def l1_reals(self) -> int:
        return self.machine.l1_bytes // self.real_bytes

    @cached_property
    def l2_reals(self) -> int:
        return self.machine.l2_bytes // self.real_bytes

    @cached_property
    def thread_samples(self) -> int:
        """The most samples that one thread gets."""
        return ceil_div(self.options.batch, self.options.threads)

    def exceeds_l2(self, shape: Shape) -> bool:
        """Whether a thread's part of a whole batch's tensor is too large to wait in its L2 cache."""
        return shape.batched and self.thread_samples * shape.size > self.l2_reals // 4 and not self.machine.saves_memory

    def moving_cycles(self, shapes: Iterable[Shape]) -> float:
        """To read or write a whole batch's tensors on one thread."""
        return 2 * sum(shape.size * (self.options.batch if shape.batched else 1) for shape in shapes) / self.lanes

    @cached_property
    def shares(self) -> int:
        return self.options.threads * self.shares_per_thread

    @cached_property
    def call_samples(self) -> int:
        """The most samples that one call of the kernel gets."""
        if self.machine.saves_memory and self.splits_samples:
            return 1
        return ceil_div(self.options.batch, self.shares) if self.splits_samples else self.options.batch

    @cached_property
    def has_many_threads(self) -> bool:
        """Two threads lose little to an uneven division, and only processors with more mix fast and slow cores."""
        return self.options.threads > 2

    def imbalance(self, items: int) -> float:
        """How many times longer than an even division the threads take over so many equal items."""
        most = ceil_div(items, self.options.threads)
        is_too_coarse = self.shares_per_thread > 1 and most < LEAST_SHARES
        return most * self.options.threads / items * (_SLOW_CORE_PENALTY if is_too_coarse else 1)
