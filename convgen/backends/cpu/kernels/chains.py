"""Runs neighbouring jobs as one, row by row, so that each tensor between them is a ring of a few rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convgen.backends.common.arena import lead
from convgen.backends.common.names import Namer
from convgen.backends.cpu.kernels.code import NO_UNROLL, Code
from convgen.backends.cpu.kernels.index import Index, as_index, minimum
from convgen.backends.cpu.kernels.job import Job, Ring, Rows
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import AxisReads
from convgen.graph.tensor import DType, Tensor


def can_follow(producer: Job, reader: Job) -> bool:
    """Whether the two can be in a chain, if no other job reads what is between them."""
    if not (producer.rows and producer.rows.may_write_ring and reader.rows):
        return False
    (result,) = producer.writes.values()
    is_source = [name for name, tensor in reader.reads.items() if tensor is result] == ["source"]
    has_rows = _span(reader.rows.reads) < reader.rows.reads.source_size == producer.rows.reads.result_size
    return is_source and has_rows and result.dtype is DType.REAL


def chain(jobs: Sequence[Job], setup: Setup) -> Job:
    """Before each row of a job, the job in front of it makes the rows that this needs."""
    stages = [job.rows for job in jobs if job.rows]
    rings = {
        job.reads["source"]: _ring(job.reads["source"], rows) for job, rows in zip(jobs[1:], stages[1:], strict=True)
    }
    kept = [0, *(_span(each.reads) for each in stages[1:]), 0]
    namer, names = Namer(), dict[Tensor, str]()
    for job in jobs:
        for name, tensor in {**job.reads, **job.writes}.items():
            names[tensor] = names.get(tensor) or namer.fresh("ring" if tensor in rings else name)
    written = [tensor for job in jobs for tensor in job.writes.values()]
    reads = {name: tensor for tensor, name in names.items() if tensor not in written}

    def body(code: Code) -> None:
        made = [Index(code.declare("long", f"{job.origins[0].kind or 'layer'}_row", "0"), 0) for job in jobs]

        def make_rows(at: int, end: Index) -> None:
            job, axis = jobs[at], stages[at].reads
            for _ in code.block(f"{NO_UNROLL}for (; {made[at] < end}; {made[at]}++)"):
                if at:
                    needed = made[at] * axis.stride + (axis.phases[0].origin + _span(axis))
                    make_rows(at - 1, minimum(needed, axis.source_size))
                own = {name: code[names[tensor]] for name, tensor in {**job.reads, **job.writes}.items()}
                code.line(f"// {job.comments[0]}")
                row = made[at].within(0, axis.result_size - 1)
                for inner in code.scope(own | {"samples": as_index(1)}, setup):
                    stages[at].body(inner, row, *kept[at : at + 2])

        make_rows(len(jobs) - 1, as_index(stages[-1].reads.result_size))

    return replace(
        jobs[-1],
        name=f"{jobs[0].origins[0].name}_to_{jobs[-1].name}",
        operation=f"chain_to_{jobs[-1].operation}",
        algorithm="chain",
        comments=[f"{len(jobs)} layers, row by row. Between them, a ring holds only the rows that are still needed."],
        body=body,
        reads=reads,
        writes={names[tensor]: rings.get(tensor, tensor) for tensor in written},
        members=tuple(member for job in jobs for member in job.members),
        leads={name: _lead(jobs, stages, tensor) for name, tensor in reads.items() if _has_lead(jobs, tensor)},
        exact_leads={},
        rows=None,
    )


def _span(axis: AxisReads) -> int:
    """Of a window, in rows."""
    return (len(axis.phases[0].taps) - 1) * axis.tap_step + 1


def _ring(tensor: Tensor, reader: Rows) -> Tensor:
    shape = replace(tensor.shape, spatial=(_span(reader.reads), tensor.shape.pixels // reader.reads.source_size))
    return Tensor(shape, Ring(), tensor.origin, f"{tensor.role}_ring")


def _has_lead(jobs: Sequence[Job], tensor: Tensor) -> bool:
    return all(name in job.leads for job in jobs for name, each in job.reads.items() if each is tensor)


def _lead(jobs: Sequence[Job], stages: Sequence[Rows], tensor: Tensor) -> int:
    """While the last job writes a row, each of the others will go on from the row behind the last that it has made."""
    rows = last = np.arange(stages[-1].reads.result_size)
    leads = [0]
    written = next(iter(jobs[-1].writes.values())).shape.size // len(rows)
    for job, axis in zip(jobs[::-1], [each.reads for each in stages[::-1]], strict=True):
        first = rows * axis.stride + axis.phases[0].origin
        for name in (name for name, each in job.reads.items() if each is tensor):
            needed, height = (first.clip(0), axis.source_size) if name == "source" else (rows, axis.result_size)
            leads.append(lead(needed * (tensor.shape.size // height), written))
        rows = np.where(last < 0, 0, last * axis.stride + axis.phases[0].origin + _span(axis)).clip(0, axis.source_size)
        last = rows - 1
    return max(leads)
