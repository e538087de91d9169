"""Prints a scheduled program as C functions that call its kernels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from convgen.backends.common.line_breaking import listed
from convgen.backends.common.names import Namer
from convgen.backends.cpu.emit.buffers import BufferUnion
from convgen.backends.cpu.emit.function import FunctionTable
from convgen.backends.cpu.emit.statements import Functions, Statement, block, joined, statement, titled
from convgen.backends.cpu.kernels.job import Job, PerShare, c_type, is_batched
from convgen.backends.cpu.schedule.bands import sample_pixels
from convgen.backends.cpu.schedule.memory import ScheduledProgram
from convgen.backends.cpu.schedule.prefetch import PrefetchGroup, prefetch_budget
from convgen.backends.cpu.schedule.regions import ParallelRegion, SampleLoop
from convgen.graph.primitives import storage
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor

Instrument: TypeAlias = Callable[[Job, str], str]  # from a job and its call to the call's text
Arguments: TypeAlias = dict[str, Statement]  # for each parameter that a kernel may have beside its pointers

_WHOLE_BATCH: Arguments = {
    "batch": statement("batch", "batch"),
    "first": statement("0"),
    "samples": statement("batch->count", "batch"),
    "share": statement("WHOLE"),
}


def function_name(program: Program) -> str:
    """A graph's own name could be `main`, a keyword, or a function of the support code."""
    return f"{program.name}_program"


_ODD_SAMPLE: Arguments = {"samples": statement("1"), "share": statement("thread", "thread")}


class ProgramPrinter:
    """Make all programs' printers before any prints: a kernel's name and parameters depend on all its calls."""

    def __init__(self, program: ScheduledProgram, table: FunctionTable, instrument: Instrument | None) -> None:
        schedule, setup = program.schedule, program.setup
        self.schedule, self.buffers, self.setup, self.instrument = schedule, program.buffers, setup, instrument
        self.is_threaded = setup.options.threads > 1
        # The layers' kernels come before those that pack weights and combine sums.
        self.kernels = {job: table.function(job) for job in sorted(schedule.jobs, key=is_batched, reverse=True)}
        regions = (*schedule.preparation, *schedule.regions)
        self.steals_samples = any(self._is_stealable(loop.jobs[0]) for region in regions for loop in region.loops)
        self.arguments = dict(pair for region in regions for pair in self._arguments(region))
        split = (job for region in regions if region.splits_odd_sample for loop in region.loops for job in loop.jobs)
        self.odd_arguments = {job: self.arguments[job] | ({} if job.band else _ODD_SAMPLE) for job in split}
        for job, arguments in (*self.arguments.items(), *self.odd_arguments.items()):
            for name, given in self.kernels[job].context.items():
                given.add(arguments[name].text)

    def _is_stealable(self, job: Job) -> bool:
        return job.shares > self.setup.options.threads

    def _share(self, job: Job) -> Statement:
        name = "share" if self._is_stealable(job) else "thread"
        return statement(name, name)

    def _arguments(self, region: ParallelRegion) -> Iterator[tuple[Job, Arguments]]:
        whole = dict(_WHOLE_BATCH)
        if self.setup.options.batch == 1 and self.setup.reuses_weights:  # training may get an empty batch
            whole["samples"] = statement("1")
        yield from ((job, whole) for job in (*region.replicated, *region.whole_batch_jobs))
        if self.is_threaded:
            yield from ((job, whole | {"share": self._share(job)}) for job in region.parallel)
        for loop in region.loops:
            count = statement("count", "count") if loop.chunk > 1 else statement("1")
            chunk = whole | {"first": statement("first", "first"), "samples": count}
            chunk |= {name: statement(name, name) for name in ("band", "prefetcher")}
            yield from ((job, chunk) for job in loop.jobs)

    def print(self, state: BufferUnion, namer: Namer, reserved: Iterable[str]) -> tuple[str, str]:
        """The unions of its temporary buffers, and its functions. The last function runs the program."""
        name = self.schedule.program.name
        title = name.title().replace("_", "")
        unions = {
            "state": state,
            "frozen": BufferUnion(f"{title}Frozen", f"What `{name}` reads and no step changes.", reserved, True),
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
        body += self.functions.by_pass(parts)
        self.functions.define(function_name(self.schedule.program), body, required=("context", "batch"))
        return f"{unions['frozen']}{unions['arena']}{unions['scratch']}", "\n".join(self.functions.definitions)

    def _locals(self, unions: dict[str, BufferUnion]) -> dict[str, Statement]:
        share = statement("share", "share") if self.steals_samples else statement("context->thread", "context")
        mine = replace(share, text=f"share_range(batch->count, {share.text})")
        mine = mine if self.is_threaded else statement("{0, batch->count}")
        return {
            **{
                space: statement(f"{u.type_name} *{space} = context->{space};", "context")
                for space, u in unions.items()
            },
            "shared": statement(f"{unions['scratch'].type_name} *shared = context->first_scratch;", "context"),
            "pairs": statement(
                "const Range pairs = share_range(batch->count / 2 * 2, context->thread);", "batch", "context"
            ),
            "thread": statement("const Share thread = context->thread;", "context"),
            "mine": statement(f"const Range mine = {mine.text};", "batch", *mine.variables),
        }

    def _region(self, region: ParallelRegion) -> list[Statement]:
        """A statement for its whole-batch jobs, and one for each loop. Work that can be stolen comes last."""
        pending = {tensor: job for job in region.replicated for tensor in job.writes.values()}
        shared = region.parallel if self.is_threaded else region.whole_batch_jobs
        calls = [each for job in shared if not self._is_stealable(job) for each in self._zeroed(self._call(job))]
        for thread, jobs in region.single.items() if self.is_threaded else ():
            test = statement(f"if (thread.index == {thread})", "thread")
            calls.append(block(test, self.functions.shortened(list(map(self._call, jobs)))))
        calls += (self._each_share(self._zeroed(self._call(job))) for job in shared if self._is_stealable(job))
        loops = [self._zeroed(self._loop(loop, "mine")) for loop in region.loops if not region.splits_odd_sample]
        if region.splits_odd_sample:
            loops = [[*self._zeroed(self._odd_sample(region)), *(self._loop(loop, "pairs") for loop in region.loops)]]
        if loops and self.steals_samples:
            body = [each for loop in loops for each in loop]
            loops = [[self._each_share([self.functions.define(self.functions.name_for(joined(body).jobs), body)])]]
        parts = []
        for body in filter(None, [calls, *loops]):
            parts.append(joined(self.functions.shortened([*self._replicated(joined(body).jobs, pending), *body])))
        assert not pending, "a replicated job's reader is in the same region"
        if self.is_threaded:
            parts[-1] = joined([parts[-1], statement("barrier(context->pool);", "context")])
        return [titled(part) if len(part.jobs) > 1 else part for part in parts]

    def _replicated(self, jobs: Iterable[Job], pending: dict[Tensor, Job]) -> Iterator[Statement]:
        """Runs those of the `pending` replicated jobs that `jobs` depend on."""
        for job in jobs:
            for tensor in job.writes.values():
                pending.pop(tensor, None)
            for tensor in job.reads.values():
                if producer := pending.get(storage(tensor)):
                    yield from self._replicated([producer], pending)
                    yield self._call(producer)

    def _zeroed(self, body: Statement) -> list[Statement]:
        """Behind the zeroing of its jobs' partial sums."""
        written = ((job, tensor) for job in body.jobs for tensor in job.writes.values())
        sums = [self._pointer(tensor, self._copy(job)) for job, tensor in written if isinstance(tensor.op, PerShare)]
        return [*(replace(each, text=f"ZERO({each.text});") for each in sums), body]

    def _copy(self, job: Job) -> Statement:
        """Which copy of its partial sums a job adds to."""
        share = self._share(job)
        return replace(share, text=f"{share.text}.index")

    def _each_share(self, body: list[Statement]) -> Statement:
        head = statement(f"FOR_SHARES(share, {joined(body).jobs[0].shares}, context)", "context")
        return block(head, body, declares=["share"])

    def _loop(self, loop: SampleLoop, samples: str) -> Statement:
        """Over the `Range` that `samples` names."""
        count, calls = self.arguments[loop.jobs[0]]["samples"], []
        for group in loop.groups:
            if group.band:
                calls.append(self._bands(group, count, "0", group.band))
                continue
            calls += [self._start_prefetch(loop, group, samples)] if group.prefetched else []
            calls += map(self._call, group.jobs)
        body = joined(self.functions.shortened(calls))
        declared = {
            "count": f"const long count = imin({loop.chunk}, {samples}.end - first);",
            "prefetcher": "Prefetcher prefetcher[1];",
        }
        step = "first++" if loop.chunk == 1 else f"first += {loop.chunk}"
        head = statement(f"for (long first = {samples}.begin; first < {samples}.end; {step})", samples)
        declarations = [statement(text) for name, text in declared.items() if name in body.variables]
        return block(head, [*declarations, body], declares=["first", *declared])

    def _odd_sample(self, region: ParallelRegion) -> Statement:
        """Both threads take it through each job together, and so what lies between jobs is in the first's scratch."""
        barrier = statement("barrier(context->pool);", "context")
        calls = [barrier] if region.whole_batch_jobs else []  # those may still be using that scratch
        for group in (group for loop in region.loops for group in loop.groups):
            if group.band:
                own = self._bands(group, statement("1"), f"thread.index * {group.band}", 2 * group.band, is_odd=True)
                calls += [replace(own, variables=own.variables | {"thread"}), barrier]
            for job in () if group.band else group.jobs:
                call, first_thread = self._call(job, is_odd=True), statement("if (thread.index == 0)", "thread")
                calls += [call if "share" in self.kernels[job].context else block(first_thread, [call]), barrier]
        body = joined(self.functions.shortened(calls))
        declared = {
            "first": "const long first = batch->count - 1;",
            "prefetcher": "Prefetcher prefetcher[1] = {{.next = 0}};",
        }
        declarations = [statement(text) for name, text in declared.items() if name in body.variables]
        return block(statement("if (batch->count % 2)", "batch"), [*declarations, body], declares=declared)

    def _bands(self, group: PrefetchGroup, count: Statement, start: str, step: int, is_odd: bool = False) -> Statement:
        pixels = sample_pixels(group.jobs[0])
        end = str(pixels) if count.text == "1" else f"{count.text} * {pixels}"
        calls = [self._call(job, is_odd) for job in group.jobs]
        if group.prefetched:
            starts = [self._band_pointer(t, pixels, f"(pixel + {step})", is_odd) for t in group.prefetched]
            sizes = (str(group.band * self._bytes(tensor, tensor.shape.size // pixels)) for tensor in group.prefetched)
            calls.insert(0, _prefetcher(starts, sizes))
        head = replace(count, text=f"for (long pixel = {start}; pixel < {end}; pixel += {step})")
        length = statement(f"const long band = imin({group.band}, {end} - pixel);")
        return block(head, [length, *calls], declares=["band"])

    def _start_prefetch(self, loop: SampleLoop, group: PrefetchGroup, samples: str) -> Statement:
        first, count, lines = statement("first", "first"), self.arguments[group.jobs[0]]["samples"], []
        if group is loop.groups[-1]:
            end = statement(f"{samples}.end", samples)
            if self.steals_samples:  # prefetching goes on from one of a thread's shares to the next
                end = statement("share_range(batch->count, context->thread).end", "batch", "context")
            first, count = statement("next"), statement("next_count")
            text = f"const long next = first + {loop.chunk}, next_count = imin({loop.chunk}, {end.text} - next);"
            lines = [statement(text, "first", *end.variables)]
        share = min(1, prefetch_budget(self.setup) / (loop.chunk * sum(t.shape.size for t in group.prefetched)))
        sizes = (self._bytes(tensor, int(tensor.shape.size * share)) for tensor in group.prefetched)
        lengths = (str(size) if count.text == "1" else f"{count.text} * {size}" for size in sizes)
        start = _prefetcher([self._pointer(tensor, first) for tensor in group.prefetched], lengths)
        return joined([*lines, replace(start, variables=start.variables | count.variables)])

    def _bytes(self, tensor: Tensor, elements: int) -> int:
        return elements * tensor.dtype.itemsize(self.setup.options.precision)

    def _band_pointer(self, tensor: Tensor, pixels: int, pixel: str, is_odd: bool) -> Statement:
        pointer = self._pointer(tensor, statement("first", "first"), is_odd)
        if self.buffers[storage(tensor)].is_band:
            return pointer
        return replace(pointer, text=f"{pointer.text} + {pixel} * {tensor.shape.size // pixels}")

    def _pointer(self, tensor: Tensor, row: Statement, is_odd: bool = False) -> Statement:
        """A C pointer to a tensor's buffer. If the buffer has a row per sample or per share, it points to `row`."""
        buffer = self.buffers[storage(tensor)]
        view = f"(const {c_type(tensor)} *)" * (tensor.dtype is not storage(tensor).dtype)
        is_shared = is_odd and buffer.space == "scratch" and tensor.shape.batched and not buffer.is_band
        space = "shared" if is_shared else buffer.space
        member = statement(f"{view}{space}->{self.members[storage(tensor)]}", space)
        return Statement(f"{member.text}[{row.text}]", member.variables | row.variables) if buffer.rows > 1 else member

    def _call(self, job: Job, is_odd: bool = False) -> Statement:
        kernel, given = self.kernels[job], (self.odd_arguments if is_odd else self.arguments)[job]

        def pointer(tensor: Tensor) -> Statement:
            if isinstance(tensor.op, PerShare):
                return self._pointer(tensor, self._copy(job) if tensor in job.writes.values() else statement("0"))
            if job.band and tensor.shape.batched:
                return self._band_pointer(tensor, sample_pixels(job), "pixel", is_odd)
            return self._pointer(tensor, given["first"], is_odd)

        pointers = list(map(pointer, job.tensors))
        others = kernel.arguments(job, {name: argument.text for name, argument in given.items()})
        call = listed(f"{kernel.name}(", [*(each.text for each in pointers), *others], " " * 4, " " * 8)
        call = call.replace("\n    ", "\n").lstrip() + ")"  # it was broken for the deepest indentation
        variables = joined([*pointers, *(given[name] for name in kernel.parameters)]).variables
        if self.instrument:
            call, variables = self.instrument(job, call), variables | {"context"}
        return Statement(f"{call};", variables, (job,))


def _prefetcher(starts: list[Statement], sizes: Iterable[str]) -> Statement:
    streams = (f"  {{{start.text}, {size}}}," for start, size in zip(starts, sizes, strict=True))
    text = "\n".join(["*prefetcher = (Prefetcher){.streams = {", *streams, "}};"])
    return statement(text, "prefetcher", *joined(starts).variables)
