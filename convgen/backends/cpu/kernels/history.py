"""The kernel that keeps a streamed layer's history."""

from convgen.backends.common.formulas import literal
from convgen.backends.common.line_breaking import listed
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.job import Job, main_job
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import History


def plan_history(kernel: Kernel, op: History, setup: Setup) -> list[Job]:
    assert setup.options.batch == setup.options.threads == 1

    def body(code: Code) -> None:
        code.line(listed("enum { ", [f"{name} = {value}" for name, value in op.ring.constants.items()]) + " };")
        code.line(f"static const real padding = {literal(op.padding, setup.options.precision)};")
        code.call(
            "step_history", code["result"], code["source"], code["stored"], "&padding, sizeof padding, RING(real)"
        )

    writes = {"result": kernel.members[0], "stored": op.stored}
    return [main_job(kernel, "history", body, {"source": op.source}, writes, header="backends/common/history.h")]
