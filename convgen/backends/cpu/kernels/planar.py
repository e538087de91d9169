"""Maps and reductions on a few channels, with vectors along the pixels.

Where a formula needs a value for each pixel, as a softmax does, pixels cannot simply share a vector with their
channels. So each vector's worth of pixels is deinterleaved into one plane for each channel.
"""

from dataclasses import replace
from functools import partial

from convgen.backends.common.formulas import uses
from convgen.backends.common.names import local_name
from convgen.backends.cpu.kernels.code import UNROLL, Code, load
from convgen.backends.cpu.kernels.epilogue import Epilogue, can_fold, identity, reduction_kind, reduction_step
from convgen.backends.cpu.kernels.index import Index
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.expr import CHANNEL, Expr
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Over
from convgen.graph.tensor import DType


def suits_planes(kernel: Kernel, setup: Setup) -> bool:
    domain = kernel.domain
    if not domain.batched or domain.pixels < setup.lanes or not 1 < domain.channels <= setup.lanes * 3 // 8:
        return False
    shapes = (domain, replace(domain, channels=1))
    plain = all(o.shape in shapes or (o.shape.pixels == 1 and not o.shape.batched) for o in kernel.operands)
    plain &= all(tensor.dtype is DType.REAL for tensor in (*kernel.operands, *kernel.stores))
    has_moments = "moments" in map(reduction_kind, kernel.reductions)
    is_possible = plain and kernel.over is not Over.PIXELS and not has_moments and "uniform" not in uses(kernel.steps)
    return is_possible and not can_fold(kernel)


def plan_planar(kernel: Kernel, setup: Setup) -> list[Job]:
    epilogue, notes = Epilogue(kernel, setup), ["Vectors run along the pixels, one channel at a time."]
    return epilogue.jobs("planar", partial(_body, epilogue), {}, notes, overread=setup.lanes * kernel.domain.channels)


def _body(epilogue: Epilogue, code: Code) -> None:
    kernel, domain = epilogue.kernel, epilogue.domain
    pixels, channels = code.constants(PIXELS=domain.pixels, CHANNELS=domain.channels)
    pointers, size = {tensor: code[name] for tensor, name in epilogue.pointers.items()}, f"[{channels} * LANES]"
    for block in code.blocks("pixel", code.split(code.samples * pixels), code.lanes):
        pixel, lanes = block.begin, code.let("lanes", block.length)
        whole = [tensor for tensor in (*kernel.operands, *kernel.stores) if tensor.shape == domain]
        planes = {tensor: Index(code.declare("real", f"{local_name(tensor)}_planes", size=size)) for tensor in whole}
        for tensor in filter(planes.__contains__, kernel.operands):
            code.call("to_planes", planes[tensor], pointers[tensor] + pixel * channels, channels)
        by_pixel = kernel.reductions if kernel.over is Over.CHANNELS else ()
        sums = {t: code.declare("vec", f"{local_name(t)}_lanes", f"splat({identity(t)})") for t in by_pixel}
        for c in code.loop("c", channels, pragma=UNROLL):
            leaves: dict[Expr, str] = {CHANNEL: f"splat((real){c})"}
            for tensor in kernel.operands:
                start = planes[tensor] + c * code.lanes if tensor in planes else pointers[tensor] + pixel
                loaded = (
                    load(start) if tensor.shape.batched else f"splat({pointers[tensor][c % tensor.shape.channels]})"
                )
                leaves[tensor] = code.vector(local_name(tensor), loaded)
            names = epilogue.formulas(code, leaves)
            for tensor in kernel.stores:
                code.call("store", planes[tensor] + c * code.lanes, names[tensor])
            for tensor, totals in epilogue.sums.items():
                term = names[tensor.sources[0]]
                if tensor in sums:
                    code.line(reduction_step(tensor, sums[tensor], term))
                else:
                    code.line(f"{pointers[totals][c]} += sum_of_lanes(first_lanes({term}, {lanes}, 0));")
        for tensor in kernel.stores:
            code.call("from_planes", pointers[tensor] + pixel * channels, planes[tensor], channels, lanes)
        for tensor, name in sums.items():
            code.store(pointers[tensor] + pixel, name, lanes)
