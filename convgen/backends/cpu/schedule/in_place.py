"""Shrinks the memory of a microcontroller's sample loops, in which results overlap the sources that they use up.

Where the most is in use, neighbouring jobs become a chain. And as each result starts in front of its source, a long
run of layers would creep through memory, so now and then a source is moved back.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import inf

from convgen.backends.common.arena import place
from convgen.backends.cpu.kernels.chains import can_follow, chain
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.job import Job, helper, side_job
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.memory import leads_of, tensors_of, users_of
from convgen.backends.cpu.schedule.prefetch import PrefetchGroup
from convgen.backends.cpu.schedule.regions import SampleLoop, Schedule
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor

_LONGEST_CHAIN = 4
_CHAIN_GAIN = 1.05  # a smaller gain in memory is not worth the narrower tiles and the longer code


def compacted(schedule: Schedule, setup: Setup) -> Schedule:
    users = users_of(schedule.jobs)

    def compact(loop: SampleLoop) -> SampleLoop:
        jobs = set(loop.jobs)
        outside = {tensor for tensor, own in users.items() if not own <= jobs} | schedule.program.state_offsets.keys()
        planner = _Planner(outside, setup)
        planned = planner.with_moves(planner.with_chains(loop.jobs))
        return SampleLoop(1, planned, [PrefetchGroup(planned)])

    return replace(schedule, regions=[replace(each, loops=[*map(compact, each.loops)]) for each in schedule.regions])


class _Planner:
    def __init__(self, outside: set[Tensor], setup: Setup) -> None:
        self.outside, self.setup = outside, setup

    def sizes(self, jobs: Sequence[Job]) -> dict[Tensor, int]:
        """Of the tensors that live in the loop alone."""
        own = (tensor for tensor in tensors_of(jobs) if tensor.shape.batched and tensor not in self.outside)
        return {tensor: tensor.shape.size * tensor.dtype.itemsize(self.setup.options.precision) for tensor in own}

    def placed_size(self, jobs: Sequence[Job]) -> int:
        return place([tensors_of([job]) for job in jobs], self.sizes(jobs), leads_of(jobs, self.setup))[1]

    def with_chains(self, jobs: list[Job]) -> list[Job]:
        """The fewest links that bring the peak close to its lowest."""
        users, sizes, times = users_of(jobs), self.sizes(jobs), {job: time for time, job in enumerate(jobs)}
        lives = {tensor: sorted(times[job] for job in users[tensor]) for tensor in sizes}
        links = [
            can_follow(a, b) and lives.get(b.reads["source"]) == [time, time + 1]
            for time, (a, b) in enumerate(pairwise(jobs))
        ]

        @cache
        def joined(start: int, stop: int) -> tuple[Job, int]:
            """With the bytes that are in use while it runs."""
            job = jobs[start] if stop == start + 1 else chain(jobs[start:stop], self.setup)
            waiting = {t: sizes[t] for t, life in lives.items() if life[0] < start and life[-1] >= stop}
            own = self.sizes([job])
            leads = {pair: lead for pair, lead in leads_of([job], self.setup).items() if pair[1] not in waiting}
            steps = [[*map(storage, job.reads.values())], [*own], [*job.writes.values()]]
            return job, place(steps, own, leads)[1] + sum(size for t, size in waiting.items() if t not in own)

        def cheapest(cost: Callable[[float, int, int], float]) -> tuple[float, list[Job]]:
            """`cost` takes that of the jobs in front, and a chain's links and bytes."""
            best: list[tuple[float, list[Job]]] = [(0, [])]
            for stop in range(1, len(jobs) + 1):
                starts = [at for at in range(max(0, stop - _LONGEST_CHAIN), stop) if all(links[at : stop - 1])]
                least, start = min((cost(best[at][0], stop - 1 - at, joined(at, stop)[1]), at) for at in starts)
                best.append((least, [*best[start][1], joined(start, stop)[0]]))
            return best[-1]

        limit = _CHAIN_GAIN * cheapest(lambda before, _, size: max(before, size))[0]
        return cheapest(lambda before, count, size: before + (count if size <= limit else inf))[1]

    def with_moves(self, jobs: list[Job]) -> list[Job]:
        """Starts with a move in front of each overlap, and drops those that gain nothing, many at a time."""
        sizes, last_users = self.sizes(jobs), {tensor: job for job in jobs for tensor in tensors_of([job])}
        moves: dict[Job, list[Job]] = {}
        for job in jobs:
            used_up = [t for (_, t), lead in leads_of([job], self.setup).items() if lead.least and last_users[t] is job]
            if source := max(filter(sizes.__contains__, used_up), key=sizes.__getitem__, default=None):
                moves[job] = _moved(job, source)

        def planned(kept: set[Job]) -> list[Job]:
            return [each for job in jobs for each in (moves[job] if job in kept else [job])]

        kept, groups = set(moves), [list(moves)]
        limit = self.placed_size(planned(kept))
        while groups:
            group = groups.pop()
            if self.placed_size(planned(kept.difference(group))) <= limit:
                kept.difference_update(group)
            elif len(group) > 1:
                groups += group[: len(group) // 2], group[len(group) // 2 :]
        return planned(kept)


def _moved(job: Job, source: Tensor) -> list[Job]:
    """The job, behind one that moves its source. Source and copy may overlap in any way."""
    moved = helper(source, f"{source.role}_moved", source.shape)

    def body(code: Code) -> None:
        code.call("move", code["result"], code["source"], source.shape.size)

    comment = "Makes room for a result in front of it."
    move = side_job(source, "move", comment, body, {"source": source}, {"result": moved})
    reads = {name: moved if storage(tensor) is source else tensor for name, tensor in job.reads.items()}
    return [replace(move, leads={"source": -source.shape.size}), replace(job, reads=reads)]
