"""Maps that go through one sample at a time, as they sum its pixels or have operands for each of its channels."""

from convgen.backends.common.names import kernel_name, local_name
from convgen.backends.cpu.kernels.epilogue import Epilogue, Writer
from convgen.backends.cpu.kernels.job import Job, helper
from convgen.backends.cpu.machine import ceil_div
from convgen.graph.expr import Expr
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Over
from convgen.graph.tensor import Shape, Tensor

_LONGEST_SEGMENT = 4096  # pixels. A segment adds up its strips' sums, and the sum of the segments is compensated.


def goes_by_sample(kernel: Kernel) -> bool:
    return kernel.over is Over.PIXELS or (_has_sample_operands(kernel) and kernel.over is not Over.CHANNELS)


def _has_sample_operands(kernel: Kernel) -> bool:
    return any(each.shape.batched and each.shape.pixels < kernel.domain.pixels for each in kernel.operands)


class SampleWriter(Writer):
    """Its statements also see `item`, which counts the segments of all samples."""

    @property
    def segments(self) -> int:
        """Threads share a large sample where they cannot each have their own."""
        setup, domain = self.setup, self.domain
        sharers = 1 if setup.splits_samples or domain.size < setup.l1_reals else setup.options.threads
        return sharers * ceil_div(domain.pixels // self.fold, sharers * _LONGEST_SEGMENT)

    def write(self) -> Epilogue:
        if _has_sample_operands(self.kernel):
            self.out.open.append("const long sample = item / SEGMENTS;")
        return super().write()

    def is_steady(self, shape: Shape) -> bool:
        return shape.pixels == 1

    def reduce_pixels(self, names: dict[Expr, str]) -> None:
        if self.kernel.over is Over.BATCH:
            super().reduce_pixels(names)
        else:
            for tensor in self.kernel.reductions:
                self._sum_each_sample(tensor, names[tensor.sources[0]])

    def _sum_each_sample(self, tensor: Tensor, term: str) -> None:
        out, parts = self.out, Shape((self.segments * self.fold,), self.domain.channels)
        totals = helper(tensor, f"{tensor.role}_parts", parts) if parts.pixels > 1 else tensor
        name, own = self.namer.fresh(local_name(tensor)), f"{self.pointer(totals, out.writes)} + item * CHANNELS"
        out.open.append(f"clear({own}, CHANNELS);")
        out.before.append(f"vec {name} = splat(0);")
        out.each.append(f"{name} += {term};")
        out.after.append(f"store_first({own} + c, load({own} + c) + {name}, lanes);")
        if totals is not tensor:
            comments = ["Adds up the parts of each sample's sums."]
            constants = {"CHANNELS": parts.channels, "PARTS": parts.pixels}
            title = f"{kernel_name(self.kernel)}_totals"
            out.finishers.append(Job(title, comments, "sum_parts", constants, {"parts": totals}, {"result": tensor}))
