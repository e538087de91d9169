"""What a kernel does with each vector of its results: the fused maps, the stores, and the sums over pixels."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from convgen.backends.common.formulas import assignments, uses
from convgen.backends.common.names import Namer, local_name
from convgen.backends.cpu.kernels.code import Code, load
from convgen.backends.cpu.kernels.index import Index, Integer, Range, as_index
from convgen.backends.cpu.kernels.job import Body, Job, helper, main_job, per_share
from convgen.backends.cpu.kernels.partial_sums import sum_segments, sum_shares, totals_stride
from convgen.backends.cpu.machine import Setup
from convgen.graph.alignment import aligned
from convgen.graph.expr import CHANNEL, SAMPLES, Expr
from convgen.graph.passes.casts import uncast
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Concat, Conv, Over, Reduce
from convgen.graph.tensor import DType, Shape, Tensor
from convgen.util.arithmetic import ceil_div

Names: TypeAlias = dict[Expr, str]  # the C for each value
Finish: TypeAlias = Callable[..., Names]

_LEAST_PREFETCH = 4096  # bytes
_CACHE_LINE = 64


def suits_nontemporal(size: int, setup: Setup) -> bool:
    """Whether so many reals would leave the caches anyway, and a vector is a whole line, which needs no fetching."""
    is_large = size >= setup.l2_reals * setup.options.threads
    return is_large and setup.is_aligned and setup.machine.vector_bytes == _CACHE_LINE


def can_fold(kernel: Kernel, by_sample: bool = False) -> bool:
    """Whether neighbouring pixels may share a vector, as if their channels were one pixel's.

    Operands that vary from sample to sample need a loop that goes `by_sample`.
    """
    repeated = [operand.shape for operand in kernel.operands if operand.shape != kernel.domain]
    plain = all(shape.pixels == 1 and (by_sample or not shape.batched) for shape in repeated)
    return plain and kernel.over is not Over.CHANNELS and not uses(kernel.steps) & {CHANNEL, "uniform"}


def reduction_kind(tensor: Tensor) -> str:
    assert isinstance(tensor.op, Reduce)
    return tensor.op.kind


def identity(tensor: Tensor) -> str:
    return "-INFINITY" if reduction_kind(tensor) == "max" else "0"


def reduction_step(tensor: Tensor, name: str, term: str) -> str:
    steps = {"max": f"{name} = clamp_min({name}, {term});", "moments": f"gather_moments(&{name}, {term});"}
    return steps.get(reduction_kind(tensor), f"{name} += {term};")


def _to_store(tensor: Tensor) -> Tensor:
    """A store of bfloat16 rounds by itself."""
    return uncast(tensor) if tensor.dtype is DType.BFLOAT16 else tensor


class Epilogue:
    """`fold` pixels count as one. Prefetches go at least `ahead` pixels in front of the loop; 0 if it has no strips.

    `segments` says that the main loop goes through one sample at a time, in so many pieces.
    """

    def __init__(self, kernel: Kernel, setup: Setup, fold: int = 1, ahead: int = 1, segments: int = 0) -> None:
        self.kernel, self.setup, self.fold, self.ahead, self.segments = kernel, setup, fold, ahead, segments
        self.domain, self.channels = kernel.domain, kernel.domain.channels * fold
        least_pixels = ceil_div(_LEAST_PREFETCH, self.channels * setup.real_bytes)
        self.prefetch_distance = max(ahead, least_pixels) * self.channels
        self.indices = kernel.second_outputs.get(kernel.head) if kernel.head else None  # of a max-pool
        self.stores = [*kernel.stores, *([self.indices] if self.indices else [])]
        self.sums = {tensor: self._partial_sums(tensor) for tensor in kernel.reductions}
        written, namer = [*self.stores, *self.sums.values()], Namer()
        self.pointers = {tensor: namer.fresh(f"{local_name(tensor)}_data") for tensor in (*kernel.operands, *written)}
        self.reads = {self.pointers[tensor]: tensor for tensor in kernel.operands}
        self.writes = {self.pointers[tensor]: tensor for tensor in written}

    def _partial_sums(self, tensor: Tensor) -> Tensor:
        """Where the kernel leaves a reduction's sums."""
        if self.kernel.over is Over.BATCH:
            size = totals_stride(self.channels, self.setup) * (2 if reduction_kind(tensor) == "moments" else 1)
            return per_share(tensor, f"{tensor.role}_totals", size, self.setup, DType.FLOAT64)
        if self.kernel.over is Over.PIXELS and self.segments * self.fold > 1:
            return helper(tensor, f"{tensor.role}_parts", Shape((self.segments * self.fold,), self.domain.channels))
        return tensor

    def jobs(
        self,
        algorithm: str,
        body: Body,
        reads: Mapping[str, Tensor],
        notes: Sequence[str] = (),
        *,
        spaces: Mapping[str, Tensor] = {},
        converts: Collection[str] = (),
        **fields: Any,
    ) -> list[Job]:
        """The main loop's job, with its `reads` and working `spaces`, and then those that add up its partial sums."""
        kernel = self.kernel
        fields |= {
            "members": kernel.members,
            "converts": {*converts, *(name for name, tensor in self.reads.items() if tensor.shape == self.domain)},
            "may_be_nontemporal": tuple(self.pointers[tensor] for tensor in self.stores if self._may_bypass(tensor)),
        }
        main = main_job(kernel, algorithm, body, {**reads, **self.reads}, {**self.writes, **spaces}, notes, **fields)
        if kernel.over is Over.BATCH:
            return [main, sum_shares(kernel, self.sums, self.fold, self.setup)]
        return [main, *(sum_segments(parts, tensor) for tensor, parts in self.sums.items() if parts is not tensor)]

    @property
    def is_pointwise(self) -> bool:
        """Whether it needs to know neither a pixel's sample nor its place."""
        kernel, domain = self.kernel, self.domain
        shapes = (operand.shape for operand in kernel.operands)
        is_plain = all(shape.pixels == (domain.pixels if shape.batched else 1) for shape in shapes)
        has_places = kernel.over is Over.PIXELS or bool(uses(kernel.steps) & {SAMPLES, "uniform"})
        return domain.batched and domain.pixels > 1 and is_plain and not has_places

    def leads(self, pixels: int) -> dict[str, int]:
        """For the operands that the results may overlap, if the main loop finishes so many pixels at a time."""
        return {name: pixels * self.channels for name, tensor in self.reads.items() if tensor.shape == self.domain}

    def _may_bypass(self, tensor: Tensor) -> bool:
        """Non-temporal stores write whole, aligned cache lines."""
        op, setup = self.kernel.members[0].op, self.setup
        is_grouped = isinstance(op, Conv) and 1 < op.groups < op.weights.shape.width * op.weights.shape.channels
        is_aligned = self.channels % setup.lanes == 0 and not is_grouped and not isinstance(op, Concat)
        is_large = suits_nontemporal(self.domain.size * setup.options.batch, setup)
        return is_aligned and is_large and tensor.dtype is DType.REAL

    def is_invariant(self, shape: Shape) -> bool:
        """Whether an operand is the same all along a strip."""
        return shape != self.domain and shape.pixels == 1 and (self.segments > 0 or not shape.batched)

    def repeat_operands(self, code: Code, sample: Index | None = None) -> None:
        """Lays per-channel operands out for folded pixels: those of `sample`, or else those of the whole batch."""
        for name, operand in self.reads.items() if self.fold > 1 else ():
            shape, size = operand.shape, aligned(self.channels)
            if self.is_invariant(shape) and shape.channels > 1 and shape.batched == (sample is not None):
                start = code[name] + as_index(sample or 0) * shape.channels
                code.declare("real", f"{name}_repeated", size=f"[{size}]")
                code.line(f"repeat_channels({name}_repeated, {size}, {start}, {shape.channels});")

    def strip(self, code: Code, c: Index, lanes: Index, segment: Integer = 0) -> Iterator[Finish]:
        """Goes around a loop over a strip of pixels, for the vector of channels from `c` on.

        The loop calls what this yields with each pixel, the head's value there and, for a max-pool, its index.
        `segment` numbers the segments of all samples.
        """
        sample = as_index(segment) // max(1, self.segments)
        invariants: Names = {
            operand: code.vector(local_name(operand), self._invariant(code, operand, sample, c))
            for operand in self.kernel.operands
            if self.is_invariant(operand.shape)
        }
        sums = {}
        for tensor in self.kernel.reductions if self.kernel.over is not Over.CHANNELS else ():
            c_type, zero = ("Moments", "{.count = 0}") if reduction_kind(tensor) == "moments" else ("vec", "splat(0)")
            sums[tensor] = code.declare(c_type, f"{local_name(tensor)}_strip", zero)

        def finish(pixel: Index, value: str = "", index: str = "") -> Names:
            pixel = code.let("pixel", pixel)
            at = code.let("at", pixel * self.channels + c)
            names = self._compute(code, dict(invariants), pixel, c, at, value)
            self._store(code, names | ({self.indices: index} if self.indices else {}), at, lanes)
            for tensor, name in sums.items():
                code.line(reduction_step(tensor, name, names[tensor.sources[0]]))
            return names

        yield finish
        for tensor, name in sums.items():
            totals = code[self.pointers[self.sums[tensor]]]
            if self.kernel.over is Over.PIXELS:
                own = totals + as_index(segment) * self.channels + c
                code.store(own, f"load({own}) + {name}", lanes)
            elif reduction_kind(tensor) == "moments":
                code.line(f"add_moments({totals + c}, {totals_stride(self.channels, self.setup)}, &{name}, {lanes});")
            else:
                code.line(f"add_sum({totals + c}, {name}, {lanes});")

    def strips(self, code: Code, over: Range | None = None, segment: Integer = 0) -> Iterator[tuple[Index, Finish]]:
        """A strip for each vector of channels, with its first channel."""
        for c, lanes in code.vectors(as_index(self.channels), over):
            yield from ((c, finish) for finish in self.strip(code, c, lanes, segment))

    def formulas(self, code: Code, leaves: Names) -> Names:
        """Declares each step's value, and gives their variables together with the leaves."""
        if SAMPLES in uses(self.kernel.steps):
            leaves[SAMPLES] = f"splat((real){code['samples']})"
        read = {source for tensor in (*self.kernel.steps, *self.kernel.reductions) for source in tensor.sources}
        steps = [step for step in self.kernel.steps if step in read or _to_store(step) is step]
        formulas, names = assignments(steps, leaves, Namer(code.names), self.setup.options.precision)
        for name, formula in formulas:
            code.vector(name, formula)
        return names

    def _compute(self, code: Code, leaves: Names, pixel: Index, c: Index, at: Index, value: str) -> Names:
        kernel, used = self.kernel, uses(self.kernel.steps)
        if "uniform" in used:
            code.declare("const long", "element", pixel % self.domain.pixels * self.channels + c)
        if CHANNEL in used:
            leaves[CHANNEL] = "lane_numbers()" if c.value == 0 else f"(lane_numbers() + (real){c.operand})"
        if kernel.head:
            is_plain = value.isidentifier() or len(kernel.members) == 1
            leaves[kernel.head] = value if is_plain else code.vector("value", value)
        for operand in kernel.operands:
            if operand not in leaves:
                loaded = self._varying(code[self.pointers[operand]], operand.shape, pixel, c, at)
                leaves[operand] = code.vector(local_name(operand), loaded)
        return self.formulas(code, leaves)

    def _invariant(self, code: Code, operand: Tensor, sample: Index, c: Index) -> str:
        name, shape = self.pointers[operand], operand.shape
        first = sample * shape.channels if shape.batched else 0
        if shape.channels == 1:
            return f"splat({code[name][first]})"
        return load((code[name] + first if self.fold == 1 else Index(f"{name}_repeated")) + c)

    def _varying(self, pointer: Index, shape: Shape, pixel: Index, c: Index, at: Index) -> str:
        """Loads an operand that varies along a strip, though it may lack some axis of the domain."""
        if shape == self.domain:
            return load(pointer + at)
        if shape.pixels < self.domain.pixels:
            pixel //= self.domain.pixels
        elif shape.batched != self.domain.batched:
            pixel %= self.domain.pixels
        return f"splat({pointer[pixel]})" if shape.channels == 1 else load(pointer + pixel * shape.channels + c)

    def _store(self, code: Code, names: Names, at: Index, lanes: Index) -> None:
        for tensor in self.stores:
            if (name := self.pointers[tensor]) in code.nontemporal:
                code.line(f"store_nontemporal({code[name] + at}, {names[tensor]});")
            else:
                code.store(code[name] + at, names[_to_store(tensor)], lanes)
        # Strips cut across memory, which defeats the processor's own prefetching.
        is_shared = self._lies_in_other_caches()
        is_far = self.ahead > 0 and self.setup.exceeds_l2(self.domain) and not code.has_band
        for name, tensor in (self.reads | self.writes).items() if is_shared or is_far else ():
            if tensor.shape == self.domain and name not in code.nontemporal:
                prefetch = "prefetch_for_write" if is_shared and name in self.writes else "prefetch"
                code.line(f"{prefetch}({code[name] + at + self.prefetch_distance});")

    def _lies_in_other_caches(self) -> bool:
        """True of weights and their gradients, unless they are very large. Stores would wait for each line in turn."""
        setup, threads = self.setup, self.setup.options.threads
        fits = setup.l1_reals < self.domain.size < 4 * threads * setup.l2_reals
        return fits and threads > 1 and not self.domain.batched
