"""Maps and reductions on a few channels, with vectors along the pixels.

Where a formula needs a value for each pixel, as a softmax does, pixels cannot simply share a vector with their
channels. So each vector's worth of pixels is taken apart into one plane for each channel.
"""

from dataclasses import replace

from convgen.backends.common.formulas import uses
from convgen.backends.common.names import local_name
from convgen.backends.cpu.kernels.epilogue import Writer, can_fold
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Over, Reduce
from convgen.graph.tensor import Tensor


def suits_planes(kernel: Kernel, setup: Setup) -> bool:
    domain = kernel.domain
    if not domain.batched or domain.pixels < setup.lanes or not 1 < domain.channels <= setup.lanes * 3 // 8:
        return False
    shapes = (domain, replace(domain, channels=1))
    plain = all(o.shape in shapes or (o.shape.pixels == 1 and not o.shape.batched) for o in kernel.operands)
    has_moments = any(isinstance(each.op, Reduce) and each.op.kind == "moments" for each in kernel.reductions)
    is_possible = plain and kernel.over is not Over.PIXELS and not has_moments and "uniform" not in uses(kernel.steps)
    return is_possible and not can_fold(kernel)


def plan_planar(kernel: Kernel, setup: Setup) -> list[Job]:
    domain, epilogue = kernel.domain, _PlanarWriter(kernel, setup, fold=1, lookahead=0).write()
    constants = {"PIXELS": domain.pixels, "CHANNELS": domain.channels}
    notes = ["Vectors run along the pixels, one channel at a time."]
    return fused_jobs(kernel, epilogue, "planar", constants, {}, {}, notes, overread=setup.lanes * domain.channels)


class _PlanarWriter(Writer):
    """Its statements see `lanes` pixels from `pixel` on, and the one channel `c`."""

    channel = "splat((real)c)"

    def load(self, operand: Tensor) -> str:
        out, shape = self.out, operand.shape
        pointer, name = self.pointer(operand, out.reads), self.namer.fresh(local_name(operand))
        if shape == self.domain:
            planes = self._planes(name)
            out.open.append(f"to_planes({planes}, {pointer} + pixel * CHANNELS, CHANNELS);")
            out.each.append(f"const vec {name} = load({planes} + c * LANES);")
        elif shape.batched:
            out.open.append(f"const vec {name} = load({pointer} + pixel);")
        else:
            out.each.append(f"const vec {name} = splat({pointer}[{'c' if shape.channels > 1 else 0}]);")
        return name

    def store(self, stores: dict[Tensor, str]) -> None:
        for tensor, name in stores.items():
            pointer, planes = self.pointer(tensor, self.out.writes), self._planes(name)
            self.out.each.append(f"store({planes} + c * LANES, {name});")
            self.out.close.append(f"from_planes({pointer} + pixel * CHANNELS, {planes}, CHANNELS, lanes);")

    def reduce_channels(self, tensor: Tensor, term: str) -> None:
        assert isinstance(tensor.op, Reduce)
        out, is_max = self.out, tensor.op.kind == "max"
        result, name = self.pointer(tensor, out.writes), self.namer.fresh(local_name(tensor))
        out.open.append(f"vec {name} = splat({'-INFINITY' if is_max else 0});")
        out.each.append(f"{name} = clamp_min({name}, {term});" if is_max else f"{name} += {term};")
        out.close.append(f"store_first({result} + pixel, {name}, lanes);")

    def sum_strip(self, name: str, term: str, totals: str) -> None:
        self.out.each.append(f"*({totals}) += sum_of_lanes(first_lanes({term}, lanes, 0));")

    def _planes(self, name: str) -> str:
        planes = self.namer.fresh(f"{name}_planes")
        self.out.open.append(f"real {planes}[CHANNELS * LANES];")
        return planes
