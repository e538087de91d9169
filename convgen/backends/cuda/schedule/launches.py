"""Packs jobs into few launches, since a launch costs more than most small kernels do.

Per-sample jobs form megakernels. Jobs that nothing needs yet, such as weight gradients and merges, are fused
horizontally with others: they get blocks of their own in the same launch.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from convgen.backends.common.names import Namer, local_name, tensor_name
from convgen.backends.cuda.kernels.call import SAMPLES, Buffer, Call, Job, Naming, Parameter, buffer_bytes
from convgen.backends.cuda.kernels.gpu import MULTIPROCESSORS
from convgen.backends.cuda.kernels.grids import tiles_text
from convgen.backends.cuda.kernels.plan import CudaOptions
from convgen.backends.cuda.kernels.tiles import STATIC_BYTES
from convgen.backends.cuda.schedule.megakernel import megakernel_call, prologue_bytes, shared_room
from convgen.runtime.cuda.module import Grid

_MOST_PARAMETERS = 400  # of a launch, which may have 4 KB of them
_MOST_STAGES = 64  # bounds the size of one function, and so the compiler's time
_MOST_FUSED = 12  # jobs in one horizontal fusion
_MOST_EARLY = 3  # places by which a job may move up, to share a launch with one that it does not need
_MOST_WAITING = 1 << 21  # reals, in the operands of weight gradients that wait for a launch
_MOST_STATIC_BYTES = 104  # of shared memory for each thread, if a launch has every kind of merge
_FEW_BLOCKS = 8 * MULTIPROCESSORS  # so few run all at once, whatever their registers
_LEAST_OCCUPANCY = 0.75  # of the blocks that a GEMM would have on a multiprocessor, if it ran alone
_FEW_TILES = 2 * MULTIPROCESSORS  # likewise for blocks with tiles in shared memory


def pack_launches(jobs: list[Job], outputs: Container[Buffer], options: CudaOptions) -> list[Job]:
    """A job for each launch. `outputs` outlive the program."""
    packer = _Packer(jobs, outputs, options)
    critical = [job for job in jobs if job.is_critical]
    for place, job in enumerate(critical, 1):
        packer.add(job, critical[place : place + _MOST_EARLY])
    packer.end_megakernel()
    packer.flush(jobs)
    return packer.launches


class _Packer:
    def __init__(self, jobs: list[Job], outputs: Container[Buffer], options: CudaOptions) -> None:
        self.launches: list[Job] = []
        self._outputs, self._options = outputs, options
        self._numbers = {job: number for number, job in enumerate(jobs)}
        self._done: set[Job] = set()
        self._ready = dict.fromkeys(job for job in jobs if not job.needs and not job.is_critical)
        self._megakernel: list[Job] = []
        self._dependents: defaultdict[Job, list[Job]] = defaultdict(list)
        self._users: defaultdict[Buffer, set[Job]] = defaultdict(set)
        for job in jobs:
            for needed in job.needs:
                self._dependents[needed].append(job)
            for parameter in job.call.parameters:
                self._users[parameter.buffer].add(job)

    def add(self, job: Job, upcoming: list[Job]) -> None:
        if job in self._done:
            return
        if not self._joins_megakernel(job):
            self.end_megakernel()
            if not self._joins_megakernel(job):
                self.flush(self._unmet_needs(job))
        if job.sample_shape:
            self._megakernel += [*self._unmet_needs(job), job]
        else:
            early = [o for o in upcoming if not o.sample_shape and o not in self._done and o.needs <= self._done]
            self._launch(job, [*early, *self._ready])
            self._launch_backlog()

    def end_megakernel(self) -> None:
        jobs, self._megakernel = self._megakernel, []
        if not jobs:
            return
        buffers = {parameter.buffer for job in jobs for parameter in job.call.parameters}
        wanted = {buffer for buffer in buffers if buffer in self._outputs or self._users[buffer].difference(jobs)}
        call, first = megakernel_call(jobs, wanted, self._options), next(job for job in jobs if job.sample_shape)
        self.launches.append(Job(f"megakernel_from_{first.name}", [], call, f"megakernel_from_{first.operation}"))
        self._finish(jobs)
        self._launch_backlog()

    def flush(self, jobs: list[Job]) -> None:
        """Launches these, and whatever can be fused with them."""
        while jobs := [job for job in jobs if job not in self._done]:
            # Light jobs go last: more of them, such as the heavy ones' merges, may be ready by then.
            urgent = sorted((job for job in jobs if job in self._ready), key=lambda job: job.call.light)
            self._launch(urgent[0], [*urgent, *self._ready])

    def _unmet_needs(self, job: Job) -> list[Job]:
        """All that must come first, and is neither launched nor in the megakernel."""
        found: set[Job] = set()
        pending = [job]
        while pending:
            fresh = pending.pop().needs.difference(self._megakernel) - self._done - found
            found |= fresh
            pending += fresh
        return sorted(found, key=self._numbers.__getitem__)

    def _joins_megakernel(self, job: Job) -> bool:
        unmet = self._unmet_needs(job)
        jobs = [*self._megakernel, *unmet, job]
        return (
            job.sample_shape is not None
            and all(early.prologue and not any(j.sample_shape for j in early.needs - self._done) for early in unmet)
            and len(jobs) <= _MOST_STAGES
            and _parameter_count(jobs) <= _MOST_PARAMETERS
            and prologue_bytes(jobs, self._options) <= shared_room(self._options) // 2
        )

    def _launch_backlog(self) -> None:
        """Lets few weight gradients wait, so that their operands neither pile up nor leave the cache."""
        options = self._options
        while len(heavy := [job for job in self._ready if not job.call.light]) > 1:
            operands = [p.buffer for job in heavy for p in job.call.parameters if not p.is_written]
            waiting = sum(buffer_bytes(buffer, options.batch, options.precision) for buffer in operands)
            if waiting <= _MOST_WAITING * options.real_bytes:
                return
            self._launch(heavy[0], [*heavy, *self._ready])

    def _launch(self, first: Job, candidates: Iterable[Job]) -> None:
        jobs = [first]
        for job in candidates:
            if len(jobs) == _MOST_FUSED:
                break
            if job not in jobs and self._fit_together([*jobs, job]):
                jobs.append(job)
        self.launches.append(first if len(jobs) == 1 else _fuse_horizontally(jobs))
        self._finish(jobs)

    def _fit_together(self, jobs: list[Job]) -> bool:
        """Blocks of one launch have the same threads, registers and shared memory. That must not slow many."""
        calls, batch = [job.call for job in jobs], self._options.batch
        large = [call for call in calls if not call.any_threads or call.grid.blocks(batch) > MULTIPROCESSORS]
        few = _FEW_TILES if any(call.shared_bytes for call in calls) else _FEW_BLOCKS
        are_alike = all(call.light for call in calls) or self._keep_occupancy(large, calls)
        static_bytes = _MOST_STATIC_BYTES * max(call.threads for call in calls)
        return (
            len({call.threads for call in calls if not call.any_threads}) <= 1
            and max(call.shared_bytes for call in calls) + static_bytes <= self._options.shared_bytes
            and _parameter_count(jobs) <= _MOST_PARAMETERS
            and (len(large) <= 1 or are_alike or sum(call.grid.blocks(batch) for call in calls) <= few)
        )

    def _keep_occupancy(self, tiled: list[Call], calls: list[Call]) -> bool:
        """Whether each of these is a GEMM that keeps enough blocks resident in a launch of all `calls`."""

        def resident(calls: list[Call]) -> int:
            footprint = max(call.shared_bytes + STATIC_BYTES * call.threads for call in calls)
            return min(_min_blocks(calls), self._options.shared_bytes // footprint)

        alone = [min(resident([call]), call.grid.blocks(self._options.batch) / MULTIPROCESSORS) for call in tiled]
        return all(call.shared_bytes for call in tiled) and resident(calls) >= _LEAST_OCCUPANCY * max(alone, default=0)

    def _finish(self, jobs: list[Job]) -> None:
        self._done.update(jobs)
        for job in jobs:
            self._ready.pop(job, None)
            for dependent in self._dependents[job]:
                if not dependent.is_critical and dependent not in self._done and dependent.needs <= self._done:
                    self._ready[dependent] = None


def _parameter_count(jobs: list[Job]) -> int:
    return sum(len(job.call.parameters) for job in jobs)


def _min_blocks(calls: list[Call]) -> int:
    """Tiles need the most registers."""
    return min(call.min_blocks for call in [call for call in calls if call.shared_bytes] or calls)


def _fuse_horizontally(jobs: list[Job]) -> Job:
    threads = next((job.call.threads for job in jobs if not job.call.any_threads), jobs[0].call.threads)
    callees = tuple(replace(job, call=replace(job.call, threads=threads)) for job in jobs)
    call = replace(_horizontal_call(callees, tensor_name), generic=_horizontal_call(callees, local_name))
    main = max(jobs, key=lambda job: not job.call.light)
    return Job(f"{main.name}_and_others", [], call, f"{main.operation or main.name}_and_others")


def _horizontal_call(jobs: tuple[Job, ...], name_of: Naming) -> Call:
    """One launch, whose first blocks do one job, the next ones another, and so on."""
    calls, namer = [job.call for job in jobs], Namer(["samples", "block"])
    parameters: dict[Buffer, Parameter] = {}
    for parameter in sorted((p for call in calls for p in call.parameters), key=lambda p: not p.is_written):
        if parameter.buffer not in parameters and parameter.buffer != SAMPLES:
            parameters[parameter.buffer] = replace(parameter, name=namer.fresh(parameter.buffer_name(name_of)))
    if any("samples" in call.uses for call in calls) or any(call.grid.per_sample for call in calls[:-1]):
        parameters[SAMPLES] = Parameter("int", "samples", SAMPLES)
    branches = [
        (job, tiles_text(call.grid, call.grid.copies), [parameters[p.buffer].name for p in call.parameters])
        for job, call in zip(jobs, calls, strict=True)
    ]
    return Call(
        "horizontal_fusion",
        {"branches": branches},
        tuple(parameters.values()),
        Grid(0, 0),
        calls[0].threads,
        frozenset(parameter.name for parameter in parameters.values()),
        "Independent kernels in one launch, each on blocks of its own.",
        max(call.shared_bytes for call in calls),
        _min_blocks(calls),
        callees=jobs,
        fused_grids=tuple(call.grid for call in calls),
    )
