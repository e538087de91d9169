"""Kernels that interpolate between pixels, each channel independently: `Resample` and `GridSample`."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from convgen.backends.common.formulas import literal
from convgen.backends.cpu.kernels.axes import axis_names, axis_sizes, axis_strides, each_row
from convgen.backends.cpu.kernels.code import Code, load
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import Index, Range, all_of, block_at, is_index, maximum, minimum, ravel
from convgen.backends.cpu.kernels.job import Job, main_job
from convgen.backends.cpu.kernels.maps import strip_length
from convgen.backends.cpu.kernels.tiles import segments
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import BandMatrix
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import GridSample, Resample
from convgen.graph.tensor import DType


def plan_resample(kernel: Kernel, op: Resample, setup: Setup) -> list[Job]:
    shifts, result = [matrix.shift for matrix in op.matrices if matrix.shift is not None], kernel.members[0]
    if len(kernel.members) == 1 and len(shifts) == len(op.matrices) and result.dtype is DType.REAL:
        body = partial(_shift, op, shifts, setup)
        return [main_job(kernel, "crop or pad", body, {"source": op.source}, {"result": result})]
    epilogue = Epilogue(kernel, setup)
    return epilogue.jobs("resample", partial(_resample, op, epilogue), {"source": op.source}, converts={"source"})


def _rows(code: Code, op: Resample, setup: Setup) -> Iterator[tuple[Index, Index, list[Index], Range]]:
    """Like `each_row`, but with the segment's columns."""
    sizes = axis_sizes(code, [len(matrix.starts) for matrix in op.matrices])
    length, count = segments(code, sizes["x"].low, op.source.shape.channels, setup)
    for row, sample, place, segment in each_row(code, sizes, count):
        yield row, sample, place, block_at(code.let("start", segment * length), length, sizes["x"])


def _shift(op: Resample, shifts: list[int], setup: Setup, code: Code) -> None:
    *sizes, source_width = axis_sizes(code, [matrix.size for matrix in op.matrices], "SOURCE_").values()
    width, channels = code.constants(WIDTH=len(op.matrices[-1].starts), CHANNELS=op.source.shape.channels)
    for row, sample, place, columns in _rows(code, op, setup):
        seen = list(map(Index.__add__, place, shifts))
        left = code.let("left", maximum(columns.begin, -shifts[-1]))
        right = code.let("right", minimum(columns.end, source_width - shifts[-1]))
        overlaps = code.let("overlaps", all_of([*map(is_index, seen, sizes), left < right]))
        for _ in code.when((overlaps < 1) | (columns.begin < left) | (right < columns.end)):
            code.line(
                f"clear({code['result'] + (row * width + columns.begin) * channels}, {columns.length * channels});"
            )
        for _ in code.when(overlaps):
            source = code["source"] + ravel(sample, (*seen, left + shifts[-1]), (*sizes, source_width)) * channels
            code.line(
                f"copy({code['result'] + (row * width + left) * channels}, {source}, {(right - left) * channels});"
            )


class _Band:
    """A result's row of a banded matrix: `length` weights for the source's cells from `start` on."""

    def __init__(self, code: Code, matrix: BandMatrix, letter: str, result: Index, setup: Setup) -> None:
        lengths = [len(band) for band in matrix.weights]
        self.letter, self.start = letter, code.lookup(f"start_{letter}", matrix.starts, result)
        self.length = code.lookup(f"taps_{letter}", lengths, result)
        self.weights = [literal(weight, setup.options.precision) for band in matrix.weights for weight in band] or ["0"]
        self.table = code.static_array("const real", f"weights_{letter}", len(self.weights), self.weights)
        self.offset = code.lookup(f"offset_{letter}", list(accumulate(lengths[:-1], initial=0)), result)

    def weighted(self, tap: Index, vector: str) -> str:
        if len(set(self.weights)) > 1:
            return f"{self.table[self.offset + tap]} * {vector}"
        return vector if self.weights[0] in ("1.0", "1.0f") else f"{self.weights[0]} * {vector}"


def _resample(op: Resample, epilogue: Epilogue, code: Code) -> None:
    setup, sizes = epilogue.setup, axis_sizes(code, [matrix.size for matrix in op.matrices], "SOURCE_")
    width, channels = code.constants(WIDTH=epilogue.domain.width, CHANNELS=epilogue.channels)

    def weighted_sum(bands: Sequence[_Band], strides: Sequence[Index], corner: Index) -> str:
        if not bands:
            return load(corner)
        total = code.declare("vec", f"sum_{bands[0].letter}", "splat(0)")
        for tap in code.loop(f"k{bands[0].letter}", bands[0].length):
            inner = weighted_sum(bands[1:], strides[1:], corner + tap * strides[0])
            code.line(f"{total} += {bands[0].weighted(tap, inner)};")
        return total

    for row, sample, place, columns in _rows(code, op, setup):
        outer = [_Band(code, *each, setup) for each in zip(op.matrices, sizes, place, strict=False)]
        for strip in code.blocks("strip", columns, strip_length(epilogue.kernel, channels.low, setup)):
            for c, finish in epilogue.strips(code):
                for x in code.loop("x", strip):
                    bands = [*outer, _Band(code, op.matrices[-1], "x", x, setup)]
                    first = ravel(sample, (band.start for band in bands), sizes.values()) * channels + c
                    corner = code.pointer("corner", code["source"] + first)
                    finish(row * width + x, weighted_sum(bands, axis_strides(sizes, channels), corner))


def plan_grid_sample(kernel: Kernel, op: GridSample) -> list[Job]:
    shape, letters = kernel.domain, [letter for letter, _ in axis_names(len(op.coordinates))]

    def interpolated(code: Code, names: Sequence[str], at: Index, i: Index) -> str:
        if not names:
            return Index("from")[at]
        near, far = (interpolated(code, names[1:], at + step, i) for step in (0, Index(f"step_{names[0]}")))
        return code.declare("const real", "blend", f"{near} + fraction_{names[0]}[{i}] * ({far} - {near})")

    def scattered_lanes(code: Code, source: Index, to: Index, lanes: Index, channels: Index) -> Iterator[Index]:
        """A shifted signal's vectors mostly read neighbours, which one copy moves."""
        if op.interpolates or len(letters) > 1:
            yield from code.loop("i", lanes)
            return
        code.declare("const mask", "neighbours", f"corner[0] + truncated(lane_numbers()) * (int){channels.operand}")
        for _ in code.block("if (!memcmp(&corner, &neighbours, sizeof corner))"):
            code.call("memcpy", to, f"{source} + corner[0]", f"{(lanes * channels).operand} * sizeof(real)")
        for _ in code.block("else"):
            yield from code.loop("i", lanes)

    def body(code: Code) -> None:
        pixels, channels = code.constants(PIXELS=shape.pixels, CHANNELS=shape.channels)
        sizes, half = axis_sizes(code, shape.spatial_in(len(letters))), "" if op.interpolates else " + (real)0.5"
        strides = dict(zip(letters, axis_strides(sizes, channels), strict=True))
        for (sample,) in code.parallel(sample=code.samples):
            for first, lanes in code.vectors(pixels):
                pixel = code.let("pixel", sample * pixels + first)
                for name, size in sizes.items():
                    place = load(code[f"{name}s"] + pixel)
                    code.vector(name, f"clamp_max(clamp_min({place}, splat(0)), splat({size} - 1))")
                    if op.interpolates:
                        code.vector(f"fraction_{name}", f"{name} - floor_of({name})")
                offsets = (f"truncated({name}{half}) * (int){stride.operand}" for name, stride in strides.items())
                code.declare("const mask", "corner", " + ".join(offsets))
                source = code["source"] + sample * pixels * channels
                for i in scattered_lanes(code, source, code["result"] + pixel * channels, lanes, channels):
                    code.line(f"const real *from = {source} + corner[{i}];")
                    to = code["result"] + (pixel + i) * channels
                    if not op.interpolates:
                        code.call("memcpy", to, "from", f"{channels} * sizeof(real)")
                        continue
                    for name, stride in strides.items():
                        code.declare("const long", f"step_{name}", f"fraction_{name}[{i}] > 0 ? {stride} : 0")
                    for c in code.loop("channel", channels):
                        code.line(f"{to[c]} = {interpolated(code, letters, c, i)};")

    coordinates = {f"{letter}s": tensor for letter, tensor in zip(letters, op.coordinates, strict=True)}
    return [main_job(kernel, "grid sample", body, {"source": op.source, **coordinates}, {"result": kernel.members[0]})]
