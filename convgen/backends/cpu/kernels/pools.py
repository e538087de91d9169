"""Max-pools, and their backward pass."""

from collections.abc import Iterator

from convgen.backends.cpu.kernels.axes import (
    AxisWindow,
    WindowAxis,
    each_row,
    taps_pragma,
    unpadded_axes,
)
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, load
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import Index, all_of, block_at, ravel
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.tiles import segments
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import MaxPool, PoolGather


def plan_pool(kernel: Kernel, op: MaxPool | PoolGather, setup: Setup) -> list[Job]:
    epilogue = Epilogue(kernel, setup, ahead=kernel.domain.width)
    if isinstance(op, PoolGather):
        algorithm, body, reads = "argmax gather", _Loops.gather, {"source": op.source, "indices": op.indices}
    else:
        algorithm, body, reads = "max pool", _Loops.max_pool, {"source": op.source}
    return epilogue.jobs(algorithm, lambda code: body(_Loops(code, op, epilogue)), reads, converts=reads.keys())


class _Loops:
    """The loops over a window's results: segments of rows, vectors of channels, and then the pixels."""

    def __init__(self, code: Code, op: MaxPool | PoolGather, epilogue: Epilogue) -> None:
        self.code, self.epilogue = code, epilogue
        self.transposed = not isinstance(op, MaxPool) and op.transposed
        self.axes = unpadded_axes(code, op.window, self.transposed)
        *self.outer, self.last = self.axes
        self.channels = code.constant("CHANNELS", op.source.shape.channels)
        self.pragma = taps_pragma(self.axes)

    def rows(self) -> Iterator[list[AxisWindow]]:
        """Yields the windows along the outer axes."""
        code, width = self.code, self.last.reads.phases[0].results
        self.length, count = segments(code, width, self.channels.low, self.epilogue.setup)
        for row, sample, place, segment in each_row(code, {axis.letter: axis.size for axis in self.axes}, count):
            self.row, self.sample, self.start = row, sample, code.let("start", segment * self.length)
            yield list(map(WindowAxis.window_of, self.outer, place))

    def pixels(self) -> Iterator[tuple[Index, AxisWindow]]:
        """Yields a result's pixel, and its window along the last axis."""
        code, last = self.code, self.last
        for number in code.loop("phase", last.phases, pragma=UNROLL if last.phases.value == 2 else ""):
            phase = last.phase(number)
            for x in code.loop("x", block_at(self.start, self.length, phase.results), pragma=NO_UNROLL):
                pixel = code.let("pixel", self.row * last.size + phase.first + x * last.result_step)
                yield pixel, last.window(phase, x)

    def taps(self, windows: list[AxisWindow], c: Index) -> Iterator[tuple[Index, Index, Index]]:
        """For the taps inside the source: the element that each reads, its kernel cell, and whether it is the first."""
        code, inside = self.code, [window.taps_inside() for window in windows]
        names = [f"k{axis.letter}" for axis in self.axes]
        for taps in code.nest(names, [axis.most_taps for axis in self.axes] if self.pragma else inside, self.pragma):
            pairs = list(zip(taps, inside, strict=True))
            tests = [test for tap, each in pairs for test in (tap >= each.begin, tap < each.end) if self.pragma]
            for _ in code.when(all_of(tests)):
                pixel = ravel(self.sample, map(AxisWindow.source, windows, taps), (a.source_size for a in self.axes))
                cell = ravel(0, map(AxisWindow.cell, windows, taps), (axis.kernel for axis in self.axes))
                is_first = all_of(tap.equals(each.begin) for tap, each in pairs)
                yield code.let("seen", pixel * self.channels + c), cell, is_first

    def max_pool(self) -> None:
        code = self.code
        for outer in self.rows():
            for c, finish in self.epilogue.strips(code):
                for pixel, column in self.pixels():
                    code.declare("vec", "value", "splat(-INFINITY)")
                    index = code.declare("vec", "argmax", "splat(0)") if self.epilogue.indices else ""
                    for seen, cell, is_first in self.taps([*outer, column], c):
                        element = load(code["source"] + seen)
                        if index:
                            code.line(f"value = update_argmax(value, {element}, &{index}, {cell}, {is_first});")
                        else:
                            code.line(f"value = max_or_nan(value, {element});")
                    finish(pixel, "value", index)

    def gather(self) -> None:
        code = self.code
        for outer in self.rows():
            for c, finish in self.epilogue.strips(code):
                for pixel, column in self.pixels():
                    code.declare("vec", "value", "splat(0)")
                    for seen, cell, _ in self.taps([*outer, column], c):
                        index = load(code["indices"] + (seen if self.transposed else pixel * self.channels + c))
                        element = load(code["source"] + seen)
                        code.line(f"value += choose({index} == (real){cell.operand}, {element}, splat(0));")
                    finish(pixel, "value")
