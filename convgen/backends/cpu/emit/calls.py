"""Prints a scheduled program as C functions that call its kernels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from convgen.backends.common.line_breaking import listed
from convgen.backends.common.names import Namer
from convgen.backends.cpu.emit.buffers import BufferUnion
from convgen.backends.cpu.emit.function import FunctionTable
from convgen.backends.cpu.emit.statements import Functions, Statement, block, joined, statement, titled
from convgen.backends.cpu.kernels.job import Job, PerThread
from convgen.backends.cpu.schedule.memory import ScheduledProgram
from convgen.backends.cpu.schedule.prefetch import PrefetchGroup, prefetch_budget, prefetch_groups
from convgen.backends.cpu.schedule.regions import ParallelRegion, SampleLoop, is_batched
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor

Instrument: TypeAlias = Callable[[Job, str], str]  # from a job and its call to the call's text
Arguments: TypeAlias = dict[
    str, Statement
]  # the argument for each parameter that a kernel may have beside its pointers

_WHOLE_BATCH: Arguments = {
    "batch": statement("batch", "batch"),
    "first": statement("0"),
    "samples": statement("batch->count", "batch"),
    "thread": statement("ONE_THREAD"),
    "prefetcher": statement("NO_PREFETCH"),
}


class ProgramPrinter:
    """Make all programs' printers before any prints: a kernel's name and parameters depend on all its calls."""

    def __init__(self, program: ScheduledProgram, table: FunctionTable, instrument: Instrument | None) -> None:
        schedule, setup = program.schedule, program.setup
        self.schedule, self.buffers, self.setup, self.instrument = schedule, program.buffers, setup, instrument
        self.is_threaded = setup.options.threads > 1
        # The layers' kernels come before those that pack weights and combine sums.
        self.kernels = {job: table.function(job) for job in sorted(schedule.jobs, key=is_batched, reverse=True)}
        prefetchers = {job for job, kernel in self.kernels.items() if "prefetcher" in kernel.context}
        regions = (*schedule.preparation, *schedule.regions)
        self.groups = {loop: prefetch_groups(loop, prefetchers, setup) for region in regions for loop in region.loops}
        self.arguments = dict(pair for region in regions for pair in self._arguments(region))
        for job, kernel in self.kernels.items():
            for name, given in kernel.context.items():
                given.add(self.arguments[job][name].text)

    def _arguments(self, region: ParallelRegion) -> Iterator[tuple[Job, Arguments]]:
        whole = dict(_WHOLE_BATCH)
        if self.setup.options.batch == 1 and self.setup.reuses_weights:  # training may get an empty batch
            whole["samples"] = statement("1")
        yield from ((job, whole) for job in (*region.replicated, *region.whole_batch_jobs))
        if self.is_threaded:
            yield from ((job, whole | {"thread": statement("thread", "thread")}) for job in region.parallel)
        for loop in region.loops:
            count = statement("count", "count") if loop.chunk > 1 else statement("1")
            chunk = whole | {"first": statement("first", "first"), "samples": count}
            for number, group in enumerate(self.groups[loop]):
                prefetching = chunk | {"prefetcher": statement(f"&prefetchers[{number}]", "prefetchers")}
                yield from ((job, prefetching if group.prefetched else chunk) for job in group.jobs)

    def print(self, state: BufferUnion, namer: Namer, reserved: Iterable[str]) -> tuple[str, str]:
        """The unions of its temporary buffers, and its functions. The last function has the program's name."""
        name = self.schedule.program.name
        title = name.title().replace("_", "")
        unions = {
            "state": state,
            "arena": BufferUnion(f"{title}Arena", f"Temporary buffers of `{name}`, for all threads.", reserved),
            "scratch": BufferUnion(f"{title}Scratch", "Each thread's own, for one chunk of samples.", reserved),
        }
        self.members = {tensor: unions[buffer.space].member(tensor, buffer) for tensor, buffer in self.buffers.items()}
        self.functions = Functions(namer, self._locals(unions))
        body = []
        if preparation := [part for region in self.schedule.preparation for part in self._region(region)]:
            prepare = self.functions.define(namer.fresh(f"{name}_prepare_weights"), preparation)
            body.append(block(statement("if (!batch->weights_are_prepared)", "batch"), [prepare]))
        parts = [part for region in self.schedule.regions for part in self._region(region)]
        self.functions.define(name, [*body, *self.functions.by_pass(parts)], required=("context", "batch"))
        return f"{unions['arena']}{unions['scratch']}", "\n".join(self.functions.definitions)

    def _locals(self, unions: dict[str, BufferUnion]) -> dict[str, Statement]:
        mine = "thread_range(batch->count, context->thread)" if self.is_threaded else "{0, batch->count}"
        prefetchers = max(map(len, self.groups.values()), default=0)
        return {
            **{
                space: statement(f"{u.type_name} *{space} = context->{space};", "context")
                for space, u in unions.items()
            },
            "thread": statement("const Thread thread = context->thread;", "context"),
            "mine": statement(f"const Range mine = {mine};", "batch", *["context"] * self.is_threaded),
            "prefetcher array": statement(f"Prefetcher prefetchers[{prefetchers}];"),
        }

    def _region(self, region: ParallelRegion) -> list[Statement]:
        """A statement for its whole-batch jobs, and one for each loop."""
        pending = {tensor: job for job in region.replicated for tensor in job.writes.values()}
        calls = list(map(self._call, region.parallel if self.is_threaded else region.whole_batch_jobs))
        for thread, jobs in region.single.items() if self.is_threaded else ():
            test = statement(f"if (thread.index == {thread})", "thread")
            calls.append(block(test, self.functions.shortened(list(map(self._call, jobs)))))
        parts = []
        for body in filter(None, [calls, *([self._loop(loop)] for loop in region.loops)]):
            prologue = self._prologue(joined(body).jobs, pending)
            parts.append(joined(self.functions.shortened([*prologue, *body])))
        assert not pending, "a replicated job's reader is in the same region"
        if self.is_threaded:
            parts[-1] = joined([parts[-1], statement("barrier(context->pool);", "context")])
        return [titled(part) if len(part.jobs) > 1 else part for part in parts]

    def _prologue(self, jobs: Iterable[Job], pending: dict[Tensor, Job]) -> Iterator[Statement]:
        """Zeroes the jobs' partial sums, and runs those of the `pending` replicated jobs that they depend on."""
        for job in jobs:
            for tensor in job.writes.values():
                pending.pop(tensor, None)
                if isinstance(tensor.op, PerThread):
                    sums = self._pointer(tensor, statement("thread.index", "thread"))
                    yield replace(sums, text=f"ZERO({sums.text});")
            for tensor in job.reads.values():
                if producer := pending.get(storage(tensor)):
                    yield from self._prologue([producer], pending)
                    yield self._call(producer)

    def _loop(self, loop: SampleLoop) -> Statement:
        calls = []
        for number, group in enumerate(self.groups[loop]):
            calls += [self._start_prefetch(loop, number, group)] if group.prefetched else []
            calls += map(self._call, group.jobs)
        body = joined(self.functions.shortened(calls))
        count = [statement(f"const long count = imin({loop.chunk}, mine.end - first);")] * ("count" in body.variables)
        step = "first++" if loop.chunk == 1 else f"first += {loop.chunk}"
        variables = ["mine", *["prefetcher array"] * ("prefetchers" in body.variables)]
        head = statement(f"for (long first = mine.begin; first < mine.end; {step})", *variables)
        return block(head, [*count, body], declares=("first", "count", "prefetchers"))

    def _start_prefetch(self, loop: SampleLoop, number: int, group: PrefetchGroup) -> Statement:
        first, count, lines = statement("first"), self.arguments[group.jobs[0]]["samples"], []
        if group is self.groups[loop][-1]:
            first, count = statement("next"), statement("next_count")
            lines = [f"const long next = first + {loop.chunk}, next_count = imin({loop.chunk}, mine.end - next);"]
        lines.append(f"start_prefetch(&prefetchers[{number}], first == mine.begin, (Stream[MAX_STREAMS]){{")
        limit = prefetch_budget(self.setup) // len(group.prefetched)
        pointers = [self._pointer(tensor, first) for tensor in group.prefetched]
        for tensor, pointer in zip(group.prefetched, pointers, strict=True):
            itemsize = tensor.dtype.itemsize(self.setup.options.precision)
            size, most = tensor.shape.size * itemsize, limit * itemsize
            length = min(size, most) if count.text == "1" else f"imin({count.text} * {size}, {most})"
            lines.append(f"  {{{pointer.text}, {length}}},")
        variables = joined([count, *pointers]).variables
        return statement("\n".join([*lines, "});"]), "first", "mine", "prefetchers", *variables)

    def _pointer(self, tensor: Tensor, row: Statement) -> Statement:
        """A C pointer to a tensor's buffer. If the buffer has a row per sample or per thread, it points to `row`."""
        buffer = self.buffers[storage(tensor)]
        member = statement(f"{buffer.space}->{self.members[storage(tensor)]}", buffer.space)
        return Statement(f"{member.text}[{row.text}]", member.variables | row.variables) if buffer.rows > 1 else member

    def _call(self, job: Job) -> Statement:
        kernel, given = self.kernels[job], self.arguments[job]

        def row(tensor: Tensor) -> Statement:
            if not isinstance(tensor.op, PerThread):
                return given["first"]
            return statement("thread.index", "thread") if tensor in job.writes.values() else statement("0")

        pointers = [self._pointer(tensor, row(tensor)) for tensor in job.tensors]
        others = kernel.arguments(job, {name: argument.text for name, argument in given.items()})
        call = listed(f"{kernel.name}(", [*(pointer.text for pointer in pointers), *others], " " * 4, " " * 8)
        call = call.replace("\n    ", "\n").lstrip() + ")"  # it was broken for the deepest indentation
        variables = joined([*pointers, *(given[name] for name in kernel.parameters)]).variables
        if self.instrument:
            call, variables = self.instrument(job, call), variables | {"context"}
        return Statement(f"{call};", variables, (job,))
