"""The C statements for a kernel's steps, stores and reductions, on one vector of channels."""

from dataclasses import dataclass, field, replace

from convgen.backends.common.formulas import assignments, uses
from convgen.backends.common.names import Namer, kernel_name, local_name
from convgen.backends.cpu.kernels.job import Job, per_task
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.expr import CHANNEL, SAMPLES, Expr
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Concat, Conv, MaxPool, Over, Reduce
from convgen.graph.state import aligned
from convgen.graph.tensor import Shape, Tensor

_LEAST_PREFETCH = 4096  # bytes
_CACHE_LINE = 64
_PLAIN_TERMS = 256  # in each lane of a sum over channels; longer ones are compensated


@dataclass
class Epilogue:
    """Statements for a template to place. They use its `c`, `lanes`, `pixel` and, after a head, `value`.

    A strip is the vector of channels from `c` on, at each of some pixels.
    """

    on_entry: list[str] = field(default_factory=list)
    open: list[str] = field(default_factory=list)  # around all strips of a pixel, or of a sample's segment
    before: list[str] = field(default_factory=list)  # around a strip
    each: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    close: list[str] = field(default_factory=list)
    reads: dict[str, Tensor] = field(default_factory=dict)
    writes: dict[str, Tensor] = field(default_factory=dict)
    finishers: list[Job] = field(default_factory=list)  # they combine partial sums
    streamable: dict[str, str] = field(default_factory=dict)  # by pointer, a store that goes past the caches

    def streaming(self, pointers: list[str]) -> "Epilogue":
        plain = tuple(f"{call}({pointer} " for pointer in pointers for call in ("store_first", "prefetch"))
        kept = [statement for statement in self.each if not statement.startswith(plain)]
        return replace(self, each=kept + [self.streamable[pointer] for pointer in pointers])


def can_stream(size: int, setup: Setup) -> bool:
    """Whether so many reals would leave the caches anyway, and a vector is a whole line, which needs no fetching."""
    is_large = size >= setup.l2_reals * setup.options.threads
    return is_large and setup.is_aligned and setup.machine.vector_bytes == _CACHE_LINE


def can_fold(kernel: Kernel, by_sample: bool = False) -> bool:
    """Whether neighbouring pixels may share a vector, as if their channels were one pixel's.

    Values that vary from sample to sample need a template that goes `by_sample`.
    """
    repeated = [operand.shape for operand in kernel.operands if operand.shape != kernel.domain]
    plain = all(shape.pixels == 1 and (by_sample or not shape.batched) for shape in repeated)
    return plain and kernel.over is not Over.CHANNELS and not uses(kernel.steps) & {CHANNEL, "uniform"}


def is_one_pixel(kernel: Kernel) -> bool:
    """Whether it only maps a value for each channel, such as a layer's statistics."""
    return kernel.domain.pixels == 1 and not (kernel.domain.batched or kernel.head or kernel.reductions)


def write_epilogue(kernel: Kernel, setup: Setup, fold: int = 1, lookahead: int = 1) -> Epilogue:
    """`lookahead` is how many pixels further on the template will be when memory should have answered."""
    return Writer(kernel, setup, fold, lookahead).write()


class Writer:
    channel = "(lane_numbers() + (real)c)"

    def __init__(self, kernel: Kernel, setup: Setup, fold: int, lookahead: int) -> None:
        self.kernel, self.setup, self.fold = kernel, setup, fold
        self.domain = kernel.domain
        self.channels = kernel.domain.channels * fold
        self.here = "c" if is_one_pixel(kernel) else f"pixel * {self.channels} + c".replace(" * 1 ", " ")
        self.ahead = max(lookahead, ceil_div(_LEAST_PREFETCH, self.channels * setup.real_bytes)) * self.channels
        self.namer = Namer()
        self.out = Epilogue()

    def write(self) -> Epilogue:
        kernel, out = self.kernel, self.out
        leaves: dict[Expr, str] = {CHANNEL: self.channel, SAMPLES: "splat((real)samples)"}
        leaves |= {operand: self.load(operand) for operand in kernel.operands}
        if kernel.head:
            leaves[kernel.head] = "value"
        if "uniform" in uses(kernel.steps):
            out.each.append(f"const long element = pixel % {self.domain.pixels} * {self.channels} + c;")
        formulas, names = assignments(kernel.steps, leaves, self.namer, self.setup.options.precision)
        out.each += [f"const vec {name} = {formula};" for name, formula in formulas]

        stores = {tensor: names[tensor] for tensor in kernel.stores}
        stores |= {second: "winner" for first, second in kernel.second_outputs.items() if isinstance(first.op, MaxPool)}
        self.store(stores)
        if kernel.over is Over.CHANNELS:
            for tensor in kernel.reductions:
                self.reduce_channels(tensor, names[tensor.sources[0]])
        elif kernel.over:
            self.reduce_pixels(names)
        return out

    def store(self, stores: dict[Tensor, str]) -> None:
        out = self.out
        for tensor, name in stores.items():
            pointer = self.pointer(tensor, out.writes)
            out.each.append(f"store_first({pointer} + {self.here}, {name}, lanes);")
            if self._vectors_are_whole() and can_stream(self.domain.size * self.setup.options.batch, self.setup):
                out.streamable[pointer] = f"stream({pointer} + {self.here}, {name});"
        # Strips cut across memory, which defeats the processor's own prefetching.
        streams = [name for name, tensor in (out.reads | out.writes).items() if tensor.shape == self.domain]
        if self.setup.is_far(self.domain):
            out.each += [f"prefetch({name} + {self.here} + {self.ahead});" for name in streams]
        elif self._lies_in_other_caches():
            calls = {name: "claim" if name in out.writes else "prefetch" for name in streams}
            out.each += [f"{call}({name} + {self.here} + {self.ahead});" for name, call in calls.items()]

    def _lies_in_other_caches(self) -> bool:
        """As weights and their gradients do, unless they are very large. Stores would claim their lines one by one."""
        setup, threads = self.setup, self.setup.options.threads
        fits = setup.l1_reals < self.domain.size < 4 * threads * setup.l2_reals
        return fits and threads > 1 and not self.domain.batched

    def _vectors_are_whole(self) -> bool:
        op = self.kernel.members[0].op
        is_grouped = isinstance(op, Conv) and 1 < op.groups < op.weights.shape.width * op.weights.shape.channels
        return self.channels % self.setup.lanes == 0 and not is_grouped and not isinstance(op, Concat)

    def pointer(self, tensor: Tensor, arguments: dict[str, Tensor]) -> str:
        name = self.namer.fresh(f"{local_name(tensor)}_data")
        arguments[name] = tensor
        return name

    def load(self, operand: Tensor) -> str:
        """Loads an operand as rarely as its shape allows."""
        shape, domain, out = operand.shape, self.domain, self.out
        pointer, name = self.pointer(operand, out.reads), self.namer.fresh(local_name(operand))
        if shape == domain:
            out.each.append(f"const vec {name} = load({pointer} + {self.here});")
        elif self.is_steady(shape):
            out.before.append(f"const vec {name} = {self._steady(name, pointer, shape)};")
        else:
            out.each.append(f"const vec {name} = {self._spread(pointer, shape)};")
        return name

    def is_steady(self, shape: Shape) -> bool:
        """Whether an operand is the same all along a strip."""
        return shape.pixels == 1 and not shape.batched

    def _steady(self, name: str, pointer: str, shape: Shape) -> str:
        start = f"{pointer} + sample * {shape.channels}" if shape.batched else pointer
        if shape.channels == 1:
            return f"splat({pointer}[sample])" if shape.batched else f"splat(*{pointer})"
        if self.fold == 1:
            return f"load({start} + c)"
        repeated, size = self.namer.fresh(f"{name}_repeated"), aligned(self.channels)
        statements = self.out.open if shape.batched else self.out.on_entry
        statements += [f"real {repeated}[{size}];", f"repeat_channels({repeated}, {size}, {start}, {shape.channels});"]
        return f"load({repeated} + c)"

    def _spread(self, pointer: str, shape: Shape) -> str:
        """Reads a tensor that varies by sample or by pixel, but lacks some axis of the domain."""
        pixels = self.domain.pixels
        if shape.pixels < pixels:
            place = f"pixel / {pixels}"
        else:
            place = "pixel" if shape.batched == self.domain.batched else f"pixel % {pixels}"
        if shape.channels == 1:
            return f"splat({pointer}[{place}])"
        return f"load({pointer} + {place} * {shape.channels} + c)"

    def reduce_channels(self, tensor: Tensor, term: str) -> None:
        assert isinstance(tensor.op, Reduce)
        out = self.out
        result, name = self.pointer(tensor, out.writes), self.namer.fresh(local_name(tensor))
        if tensor.op.kind == "max":
            out.open.append(f"vec {name} = splat(-INFINITY);")
            out.each.append(f"{name} = clamp_min({name}, first_lanes({term}, lanes, -INFINITY));")
            out.close.append(f"{result}[pixel] = max_of_lanes({name});")
        else:
            out.open.append(f"vec {name} = splat(0);")
            out.each.append(f"{name} += first_lanes({term}, lanes, 0);")
            if self.channels > _PLAIN_TERMS * self.setup.lanes:
                total = self.namer.fresh(f"{name}_total")
                carry = f"add_compensated(&{total}, {name})"
                out.open.append(f"Compensated {total} = {{splat(0), splat(0)}};")
                out.each.append(f"if ((c + LANES) % ({_PLAIN_TERMS} * LANES) == 0) {carry}, {name} = splat(0);")
                out.close += [f"{carry};", f"{name} = compensated_sum({total});"]
            out.close.append(f"{result}[pixel] = sum_of_lanes({name});")

    def sum_strip(self, name: str, term: str, totals: str) -> None:
        self.out.before.append(f"vec {name} = splat(0);")
        self.out.each.append(f"{name} += {term};")
        self.out.after.append(f"add_sum({totals}, {name}, lanes);")

    def reduce_pixels(self, names: dict[Expr, str]) -> None:
        """Those of the whole batch."""
        kernel, out = self.kernel, self.out
        pitch = aligned(self.channels + self.setup.lanes)  # in doubles; the last vector may start at any channel
        reads: dict[str, Tensor] = {}
        writes: dict[str, Tensor] = {}
        sums, moments = [], []
        for tensor in kernel.reductions:
            assert isinstance(tensor.op, Reduce)
            term, name = names[tensor.op.source], self.namer.fresh(local_name(tensor))
            rows = 2 if tensor.op.kind == "moments" else 1
            partial = per_task(tensor, f"{tensor.role}_totals", rows * pitch * 8 // self.setup.real_bytes)
            totals = self.pointer(partial, out.writes)
            reads[totals] = partial
            entry = {"totals": totals, "result": self.pointer(tensor, writes)}
            if tensor.op.kind == "moments":
                out.before.append(f"Moments {name} = {{.count = 0}};")
                out.each.append(f"gather_moments(&{name}, {term});")
                out.after.append(f"add_moments((wide *){totals} + c, {pitch}, &{name}, lanes);")
                variance = kernel.second_outputs.get(tensor)
                moments.append(entry | {"variance": self.pointer(variance, writes) if variance else ""})
            else:
                self.sum_strip(name, term, f"(wide *){totals} + c")
                sums.append(entry)
        constants = {"CHANNELS": self.domain.channels, "PIXELS": self.domain.pixels, "FOLD": self.fold, "PITCH": pitch}
        comments = ["Combines the tasks' sums over the batch."]
        values = {"plan": {"sums": sums, "moments": moments}}
        out.finishers.append(Job(f"{kernel_name(kernel)}_totals", comments, "finish", constants, reads, writes, values))
