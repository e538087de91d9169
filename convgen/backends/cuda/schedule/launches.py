"""Packs jobs into few launches, since a launch costs more than most small kernels do.

Carried jobs form megakernels. Jobs that nothing needs yet, such as weight gradients and merges, ride along with others.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from convgen.backends.common.names import Namer
from convgen.backends.cuda.kernels.plan import (
    MULTIPROCESSORS,
    SAMPLES,
    Buffer,
    Call,
    CudaOptions,
    Job,
    Parameter,
    buffer_size,
    tiles_text,
)
from convgen.backends.cuda.kernels.tiles import STATIC_BYTES
from convgen.backends.cuda.schedule.megakernel import megakernel_call, prologue_size, shared_room
from convgen.runtime.cuda.module import Grid

_MOST_PARAMETERS = 400  # of a launch, which may have 4 KB of them
_MOST_STAGES = 64  # bounds the size of one function, and so the compiler's time
_MOST_FUSED = 11
_MOST_EARLY = 3  # places by which a job may move up, to share a launch with one that it does not need
_MOST_WAITING = 1 << 21  # elements, in the operands of weight gradients that wait for a launch
_MOST_STATIC_BYTES = 104  # of shared memory for each thread, if a launch has every kind of merge
_FEW_BLOCKS = 8 * MULTIPROCESSORS  # so few run all at once, whatever their registers
_LEAST_ROOM = 0.75  # of the blocks that a matrix product would have on a multiprocessor, if it ran alone
_FEW_TILES = 2 * MULTIPROCESSORS  # likewise for blocks with tiles in shared memory


def pack_launches(jobs: list[Job], state_offsets: Container[Buffer], options: CudaOptions) -> list[Job]:
    """A job for each launch. What is in `state_offsets` outlives the program."""
    packer = _Packer(jobs, state_offsets, options)
    leading = [job for job in jobs if job.is_root]
    for place, job in enumerate(leading, 1):
        packer.lead(job, leading[place : place + _MOST_EARLY])
    packer.end_megakernel()
    packer.flush(jobs)
    return packer.launches


class _Packer:
    def __init__(self, jobs: list[Job], state_offsets: Container[Buffer], options: CudaOptions) -> None:
        self.launches: list[Job] = []
        self._homes, self._options = state_offsets, options
        self._numbers = {job: number for number, job in enumerate(jobs)}
        self._done: set[Job] = set()
        self._ready = dict.fromkeys(job for job in jobs if not job.needs and not job.is_root)
        self._megakernel: list[Job] = []
        self._followers: defaultdict[Job, list[Job]] = defaultdict(list)
        self._users: defaultdict[Buffer, set[Job]] = defaultdict(set)
        for job in jobs:
            for needed in job.needs:
                self._followers[needed].append(job)
            for parameter in job.call.parameters:
                self._users[parameter.buffer].add(job)

    def lead(self, job: Job, upcoming: list[Job]) -> None:
        if job in self._done:
            return
        if not self._joins_megakernel(job):
            self.end_megakernel()
            if not self._joins_megakernel(job):
                self.flush(self._lacking(job))
        if job.in_megakernel:
            self._megakernel += [*self._lacking(job), job]
        else:
            early = [o for o in upcoming if not o.in_megakernel and o not in self._done and o.needs <= self._done]
            self._launch(job, [*early, *self._ready])
            self._thin_out()

    def end_megakernel(self) -> None:
        megakernel, self._megakernel = self._megakernel, []
        if not megakernel:
            return
        prologue, stages = (
            [job for job in megakernel if not job.in_megakernel],
            [job for job in megakernel if job.in_megakernel],
        )
        buffers = {parameter.buffer for job in megakernel for parameter in job.call.parameters}
        wanted = {buffer for buffer in buffers if buffer in self._homes or self._users[buffer].difference(megakernel)}
        name = f"{stages[0].name}_megakernel"
        summary = ["Each block carries one sample through these kernels, and holds its tensors in shared memory."]
        self.launches.append(Job(name, summary, megakernel_call(prologue, stages, wanted, self._options)))
        self._finish(megakernel)
        self._thin_out()

    def flush(self, jobs: list[Job]) -> None:
        """Launches these, and whatever can ride along."""
        while jobs := [job for job in jobs if job not in self._done]:
            # Light jobs go last: more of them, such as the heavy ones' merges, may be ready by then.
            urgent = sorted((job for job in jobs if job in self._ready), key=lambda job: job.call.light)
            self._launch(urgent[0], [*urgent, *self._ready])

    def _lacking(self, job: Job) -> list[Job]:
        """All that must come first, and is neither launched nor in the megakernel."""
        found: set[Job] = set()
        pending = [job]
        while pending:
            fresh = pending.pop().needs.difference(self._megakernel) - self._done - found
            found |= fresh
            pending += fresh
        return sorted(found, key=self._numbers.__getitem__)

    def _joins_megakernel(self, job: Job) -> bool:
        lacking = self._lacking(job)
        megakernel = [*self._megakernel, *lacking, job]
        return (
            job.in_megakernel is not None
            and all(
                early.prologue and not any(needed.in_megakernel for needed in early.needs - self._done)
                for early in lacking
            )
            and len(megakernel) <= _MOST_STAGES
            and _parameter_count(megakernel) <= _MOST_PARAMETERS
            and prologue_size([member for member in megakernel if not member.in_megakernel])
            <= shared_room(self._options) // 2
        )

    def _thin_out(self) -> None:
        """Few weight gradients wait, so that their operands neither pile up nor leave the cache."""
        while len(heavy := [job for job in self._ready if not job.call.light]) > 1:
            tensors = [p.buffer for job in heavy for p in job.call.parameters if not p.is_written]
            if sum(buffer_size(buffer, self._options.batch) for buffer in tensors) <= _MOST_WAITING:
                return
            self._launch(heavy[0], [*heavy, *self._ready])

    def _launch(self, host: Job, candidates: Iterable[Job]) -> None:
        jobs = [host]
        for job in candidates:
            if len(jobs) > _MOST_FUSED:
                break
            if job not in jobs and self._fit_together([*jobs, job]):
                jobs.append(job)
        self.launches.append(host if len(jobs) == 1 else _fuse_horizontally(jobs))
        self._finish(jobs)

    def _fit_together(self, jobs: list[Job]) -> bool:
        """Blocks of one launch have the same threads, registers and shared memory. That must not slow many."""
        calls, batch = [job.call for job in jobs], self._options.batch
        large = [call for call in calls if not call.any_threads or call.grid.blocks(batch) > MULTIPROCESSORS]
        few = _FEW_TILES if any(call.shared_bytes for call in calls) else _FEW_BLOCKS
        are_alike = all(call.light for call in calls) or self._tiles_keep_room(large, calls)
        static_bytes = _MOST_STATIC_BYTES * max(call.threads for call in calls)
        return (
            len({call.threads for call in calls if not call.any_threads}) <= 1
            and max(call.shared_bytes for call in calls) + static_bytes <= self._options.shared_bytes
            and _parameter_count(jobs) <= _MOST_PARAMETERS
            and (len(large) <= 1 or are_alike or sum(call.grid.blocks(batch) for call in calls) <= few)
        )

    def _tiles_keep_room(self, tiled: list[Call], calls: list[Call]) -> bool:
        """Whether each of these is a matrix product that can keep enough blocks at work in a launch of all `calls`."""

        def at_once(calls: list[Call]) -> int:
            footprint = max(call.shared_bytes + STATIC_BYTES * call.threads for call in calls)
            return min(_min_blocks(calls), self._options.shared_bytes // footprint)

        return all(
            call.shared_bytes
            and at_once(calls)
            >= _LEAST_ROOM * min(at_once([call]), call.grid.blocks(self._options.batch) / MULTIPROCESSORS)
            for call in tiled
        )

    def _finish(self, jobs: list[Job]) -> None:
        self._done.update(jobs)
        for job in jobs:
            self._ready.pop(job, None)
        for job in jobs:
            for follower in self._followers[job]:
                if not follower.is_root and follower not in self._done and follower.needs <= self._done:
                    self._ready[follower] = None


def _parameter_count(jobs: list[Job]) -> int:
    return sum(len(job.call.parameters) for job in jobs)


def _min_blocks(calls: list[Call]) -> int:
    """Tiles need the most registers."""
    return min(call.min_blocks for call in [call for call in calls if call.shared_bytes] or calls)


def _fuse_horizontally(jobs: list[Job]) -> Job:
    """One launch, whose first blocks do one job, the next ones another, and so on."""
    calls = [job.call for job in jobs]
    threads = next((call.threads for call in calls if not call.any_threads), calls[0].threads)
    namer = Namer(["samples", "block"])
    parameters: dict[Buffer, Parameter] = {}
    for parameter in sorted((p for call in calls for p in call.parameters), key=lambda p: not p.is_written):
        if parameter.buffer not in parameters and parameter.buffer != SAMPLES:
            parameters[parameter.buffer] = replace(parameter, name=namer.fresh(parameter.buffer_name))
    parameters[SAMPLES] = Parameter("int", "samples", SAMPLES)
    members = [
        (
            replace(job, call=replace(job.call, threads=threads)),
            tiles_text(job.call.grid, job.call.grid.copies),
            [parameters[p.buffer].name for p in job.call.parameters],
        )
        for job in jobs
    ]
    call = Call(
        "horizontal_fusion",
        {"members": members},
        tuple(parameters.values()),
        Grid(0, 0),
        threads,
        shared_bytes=max(call.shared_bytes for call in calls),
        min_blocks=_min_blocks(calls),
        layer_names=tuple(parameter.name for parameter in parameters.values()),
        fused_grids=tuple(call.grid for call in calls),
    )
    return Job(
        f"{max(jobs, key=lambda job: not job.call.light).name}_and_others",
        ["Kernels that do not depend on each other, in one launch."],
        call,
    )
