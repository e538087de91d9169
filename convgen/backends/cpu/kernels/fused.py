"""Joins a main loop to its epilogue."""

from collections.abc import Mapping, Sequence

from convgen.backends.common.names import kernel_name, kernel_summary
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.job import Job
from convgen.graph.passes.fusion import Kernel
from convgen.graph.tensor import Tensor


def fused_jobs(
    kernel: Kernel,
    epilogue: Epilogue,
    template: str,
    constants: Mapping[str, int],
    reads: Mapping[str, Tensor],
    plan: object,
    notes: Sequence[str] = (),
    *,
    wanted_samples: int = 1,
    overread: int = 0,
) -> list[Job]:
    job = Job(
        kernel_name(kernel),
        [*kernel_summary(kernel), *notes],
        template,
        constants,
        {**reads, **epilogue.reads},
        epilogue.writes,
        {"plan": plan, "epilogue": epilogue},
        wanted_samples=wanted_samples,
        overread=overread,
        members=kernel.members,
        may_be_nontemporal=tuple(epilogue.streamable),
    )
    return [job, *epilogue.finishers]
