"""Tensor cores read bfloat16 copies. Where it can, the kernel that makes a tensor stores that copy itself.

If nothing else reads the tensor, it then stores only the copy, in half the bytes.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from convgen.backends.cuda.kernels.epilogue import Epilogue
from convgen.backends.cuda.kernels.plan import Buffer, Call, Job, Parameter


def fold_rounding(jobs: list[Job], state_offsets: Container[Buffer]) -> list[Job]:
    """Plans ask for a rounding of each operand. This leaves one for each copy, or none."""
    rounds: dict[Buffer, Job] = {}
    for job in jobs:
        if job.call.template == "round":
            rounds.setdefault(job.call.parameters[0].buffer, job)
    others = [job for job in jobs if job.call.template != "round"]
    makers = {p.buffer: job for job in others for p in job.call.parameters if p.is_written}
    reads = Counter(p.buffer for job in others for p in job.call.parameters if not p.is_written)
    left = set(others)
    for job in rounds.values():
        copy, source = job.call.parameters[:2]
        maker = makers.get(source.buffer)
        call = maker and _storing(
            maker.call, source.buffer, copy, source.buffer in state_offsets or reads[source.buffer] > 0
        )
        if maker and call:
            maker.call = call
        else:
            left.add(job)
    return [job for job in jobs if job in left]


def _storing(call: Call, tensor: Buffer, copy: Parameter, keeps_tensor: bool) -> Call | None:
    epilogue = call.values.get("epilogue")
    written = next(parameter for parameter in call.parameters if parameter.buffer is tensor)
    if not isinstance(epilogue, Epilogue) or epilogue.width == 1:
        return None
    store = next((store for store in epilogue.stores if store.pointer == written.name), None)
    if store is None:
        return None
    copy = replace(copy, name=f"{written.name}_rounded")
    rounding = replace(store, pointer=store.pointer if keeps_tensor else "", rounded=copy.name)
    epilogue = replace(epilogue, stores=[rounding if each is store else each for each in epilogue.stores])
    parameters = (copy, *(parameter for parameter in call.parameters if keeps_tensor or parameter is not written))
    return replace(call, values={**call.values, "epilogue": epilogue}, parameters=parameters)
