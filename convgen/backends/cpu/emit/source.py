"""Prints schedules as one C file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from convgen.backends.common.line_breaking import listed
from convgen.backends.common.names import Namer, comment, tensor_name
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.function import CONTEXT, Function, names_in
from convgen.backends.cpu.kernels.input_output import array_numbers
from convgen.backends.cpu.kernels.job import Job, PerTask
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.memory import Memory
from convgen.backends.cpu.schedule.prefetch import MOST_STREAMS, Stage, room, stages
from convgen.backends.cpu.schedule.regions import ParallelRegion, SampleLoop, Schedule
from convgen.graph.primitives import storage
from convgen.graph.state import aligned
from convgen.graph.tensor import Tensor

_WHOLE_BATCH = {
    "batch": "batch",
    "first": "0",
    "samples": "batch->count",
    "thread": "ONE_THREAD",
    "prefetcher": "NO_PREFETCH",
}

Instrument: TypeAlias = Callable[[Job, str], str]  # from a job and its call to the call's text


@dataclass(frozen=True)
class LoweredProgram:
    schedule: Schedule
    memory: Memory
    setup: Setup


def listing(
    plans: list[LoweredProgram], instrument: Instrument | None = None, reserved: Iterable[str] = ()
) -> dict[str, object]:
    """What `c/listing.jinja` prints: kernels, and for each plan a function that calls them. Only batches may differ."""
    library = _Library(reserved)
    narrators = [_Narrator(plan, library, instrument) for plan in plans]
    return {
        "setup": plans[0].setup,
        "array_numbers": array_numbers(plan.schedule.program for plan in plans),
        "most_streams": MOST_STREAMS,
        "support": library.support,
        "functions": library.functions.values(),
        "programs": [narrator.narrate() for narrator in narrators],
    }


class _Library:
    """The kernels' functions. Jobs with the same text share one."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.namer = Namer(reserved)
        self.functions: dict[object, Function] = {}
        self.support: dict[str, list[str]] = {}

    def function(self, job: Job) -> Function:
        text = render(f"backends/cpu/kernels/{job.template}.c.jinja", **job.values)
        key = (text, *job.constants.items(), *job.reads, None, *job.writes)
        if key not in self.functions:
            self.support |= job.support
            words = names_in(text)
            context: dict[str, set[str]] = {name: set() for name in CONTEXT if name in words}
            self.functions[key] = Function(self.namer.fresh(job.name), job, text, context)
        self.functions[key].users[comment(job.origins[0].name)] = None
        return self.functions[key]


def _is_minor(job: Job) -> bool:
    """Readers should meet the layers before the jobs that pack weights and combine sums for them."""
    return not any(tensor.shape.batched for tensor in job.tensors)


def _title(region: ParallelRegion) -> str:
    """The layers at work in a region, without those for which it only prepares weights."""
    jobs = [job for job in region.jobs if not (job.prepares and _is_minor(job))] or region.jobs
    origins = [origin for job in jobs for origin in job.origins]
    forward, backward = ({comment(o.name): None for o in origins if o.backward == way} for way in (False, True))
    parts = (("// ", forward), ("// Backward: ", backward))
    return "\n".join(listed(opening, layers, "  ", "  // ") for opening, layers in parts if layers)


class _Narrator:
    """Turns one schedule into pointers and calls. Calls are settled only once the library has met every schedule."""

    def __init__(self, placed: LoweredProgram, library: _Library, instrument: Instrument | None) -> None:
        plan, setup = placed.schedule, placed.setup
        self.plan, self.places, self.setup, self.instrument = plan, placed.memory.places, setup, instrument
        self.is_alone = setup.options.threads == 1
        self.functions = {job: library.function(job) for job in sorted(plan.jobs, key=_is_minor)}
        fetchers = {job for job, function in self.functions.items() if "prefetcher" in function.context}
        self.stages = {one: stages(one, fetchers, setup) for region in plan.regions for one in region.loops}
        self.contexts = dict(pair for region in (*plan.preparation, *plan.regions) for pair in self._contexts(region))
        for job, function in self.functions.items():
            for name, given in function.context.items():
                given.add(self.contexts[job][name])
        # Local names must not hide the functions that the program calls.
        namer = Namer(function.name for function in self.functions.values())
        self.names = {tensor: namer.fresh(tensor_name(tensor)) for tensor in self.places}
        self.declared: set[Tensor] = set()

    def narrate(self) -> dict[str, object]:
        return {
            "name": self.plan.program.name,
            "pointers": self._new_pointers(self.plan.preparation),
            "reads_batch": any(
                "batch" in self.contexts[job][name]
                for job, function in self.functions.items()
                for name in function.context
            ),
            "has_chunks": any(region.loops for region in self.plan.regions),
            "prefetchers": max((len(cut) for cut in self.stages.values() if any(s.fetched for s in cut)), default=0),
            "preparation": [self._region(region) for region in self.plan.preparation],
            "regions": [self._region(region) for region in self.plan.regions],
        }

    def _contexts(self, region: ParallelRegion) -> Iterator[tuple[Job, dict[str, str]]]:
        whole = dict(_WHOLE_BATCH)
        if self.setup.options.batch == 1 and self.setup.reuses_weights:  # training may get an empty batch
            whole["samples"] = "1"
        for job in (*region.each, *region.unchunked):
            yield job, whole | ({"thread": "task->thread"} if job in region.parallel and not self.is_alone else {})
        for one in region.loops:
            chunk = {"first": "first", "samples": "count" if one.chunk > 1 else "1"}
            for number, stage in enumerate(self.stages[one]):
                ahead = {"prefetcher": f"&prefetchers[{number}]"} if stage.fetched else {}
                yield from ((job, whole | chunk | ahead) for job in stage.jobs)

    def _new_pointers(self, regions: list[ParallelRegion]) -> list[dict[str, object]]:
        """Each tensor is declared in front of the first region that uses it."""
        used = dict.fromkeys(storage(tensor) for region in regions for job in region.jobs for tensor in job.tensors)
        new = [tensor for tensor in used if tensor not in self.declared]
        self.declared.update(new)
        return [{"name": self.names[tensor], "place": self.places[tensor], "shape": tensor.shape} for tensor in new]

    def _region(self, region: ParallelRegion) -> dict[str, object]:
        sums = [tensor for job in region.jobs for tensor in job.writes.values() if isinstance(tensor.op, PerTask)]
        clears = [
            f"memset({self._own_copy(tensor)}, 0, {aligned(tensor.shape.size)} * sizeof(real))" for tensor in sums
        ]
        together, solo = (region.unchunked, {}) if self.is_alone else (region.parallel, region.solo)
        return {
            "title": _title(region),
            "pointers": self._new_pointers([region]),
            "shared": [*clears, *map(self._call, (*region.each, *together))],
            "solo": {thread: list(map(self._call, jobs)) for thread, jobs in solo.items()},
            "passes": [self._pass(one) for one in region.loops],
        }

    def _pass(self, one: SampleLoop) -> dict[str, object]:
        cut = self.stages[one]
        counts = any("samples" in self.functions[job].context for job in one.jobs) or any(s.fetched for s in cut[:-1])
        printed = [
            {"streams": self._streams(stage, one, stage is cut[-1]), "calls": list(map(self._call, stage.jobs))}
            for stage in cut
        ]
        return {"chunk": one.chunk, "counts": counts and one.chunk > 1, "stages": printed}

    def _streams(self, stage: Stage, one: SampleLoop, is_last: bool) -> list[str]:
        first, count = ("next", "coming") if is_last else ("first", "count" if one.chunk > 1 else "")
        most = room(self.setup) // max(1, len(stage.fetched))
        streams = []
        for tensor in stage.fetched:
            size = tensor.shape.size
            length = f"imin({count} * {size}, {most})" if count else min(size, most)
            streams.append(f"{{{self._pointer(tensor, first)}, {length}}}")
        return streams

    def _pointer(self, tensor: Tensor, first: str) -> str:
        """To the sample `first`. Scratch holds only the chunk at work."""
        owner = storage(tensor)
        if first != "0" and tensor.shape.batched and self.places[owner].region != "scratch":
            return f"{self.names[owner]} + {first} * {tensor.shape.size}".removesuffix(" * 1")
        return self.names[owner]

    def _own_copy(self, tensor: Tensor) -> str:
        return self.names[tensor] + ("" if self.is_alone else f" + task->thread.index * {aligned(tensor.shape.size)}L")

    def _call(self, job: Job) -> str:
        function, context = self.functions[job], self.contexts[job]

        def pointer(tensor: Tensor) -> str:
            is_own = isinstance(tensor.op, PerTask) and tensor in job.writes.values()
            return self._own_copy(tensor) if is_own else self._pointer(tensor, context["first"])

        arguments = [*map(pointer, job.tensors), *(context[name] for name in function.parameters)]
        call = listed(f"{function.name}(", arguments, " " * 6, " " * 8).lstrip() + ")"
        return self.instrument(job, call) if self.instrument else call
