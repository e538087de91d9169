"""The source of a library for this machine: a program, its ends, and the threads that run it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from convgen.backends.common.formulas import literal
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.source import thread_pool
from convgen.backends.cpu.emit.units import KernelSource, Source
from convgen.backends.cpu.kernels.sharing import CALL_BARRIERS, barrier_cycles, fastest
from convgen.backends.int8.host import Host
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.program import Program, Step, compile_graph
from convgen.graph.quantized import Conv, QuantizedGraph
from convgen.util.arithmetic import ceil_div

_MOST_SAMPLES = 8  # that a kernel takes at once
_PAGE = 4096  # threads keep to their own, as prefetchers read on to a page's end
_END_COST = 100  # milliseconds to compile


@dataclass(frozen=True)
class HostSource:
    source: Source
    weights: bytes
    workspace_bytes: int


def for_one_sample(graph: QuantizedGraph, instructions: Instructions, threads: int) -> HostSource:
    """Threads share each kernel, if that gains more than the barriers between the kernels cost."""
    work, barriers = _rough_cycles(graph, instructions), len(graph.tensors) + CALL_BARRIERS
    counts = range(1, threads + 1 if instructions.has_vectors else 2)
    threads = fastest(counts, lambda count: work / count + (count > 1) * barriers * barrier_cycles(count))
    return _library(compile_graph(graph, instructions, Host(threads)), threads, is_shared=threads > 1, least=1)


def for_batches(graph: QuantizedGraph, instructions: Instructions, threads: int) -> HostSource:
    """Each thread takes whole samples. Those of a stream go in turn through one arena."""
    program = compile_graph(graph, instructions, Host(samples=1 if graph.is_streamed else _MOST_SAMPLES))
    least = 4 * CALL_BARRIERS * barrier_cycles(threads) / _rough_cycles(graph, instructions)
    return _library(program, 1 if graph.is_streamed else threads, is_shared=False, least=max(2, round(least)))


def _rough_cycles(graph: QuantizedGraph, instructions: Instructions) -> float:
    products = sum(each.shape.pixels * each.op.weights.size for each in graph.tensors if isinstance(each.op, Conv))
    values = sum(each.shape.size for each in graph.tensors)
    return (products / instructions.group / instructions.dots + 4 * values) / instructions.lanes


def _library(program: Program, threads: int, *, is_shared: bool, least: int) -> HostSource:
    calls = [call for step in program.steps for call in step.calls]
    chunk = max([1, *(call.samples for call in calls)])
    scratch_bytes = ceil_div(max([0, *(call.scratch for call in calls)]), _PAGE) * _PAGE
    own_bytes = scratch_bytes + ceil_div(chunk * program.arena_bytes, _PAGE) * _PAGE
    sizes = {"chunk": chunk, "scratch_bytes": scratch_bytes, "own_bytes": own_bytes, "least_for_threads": least}
    has_vectors = program.instructions.has_vectors
    source = replace(
        program.source,
        helpers=render("backends/int8/ends.h") + (render("backends/int8/host_ends.h") if has_vectors else ""),
        threads=f"#define THREADS {threads}\n{thread_pool()}",
        kernels=[*program.source.kernels, *_ends(program, has_vectors)],
        programs=render(
            "backends/int8/library.c.jinja", program=program, loops=_loops(program), is_shared=is_shared, **sizes
        ),
    )
    return HostSource(source, program.weights, threads * own_bytes)


def _loops(program: Program) -> list[list[Step]]:
    """Steps that take several samples at once, and those between them, which go sample by sample, as the ends do."""
    loops = [[*steps] for _, steps in groupby(program.steps, lambda step: step.calls[0].samples > 1)]
    first, last = (bool(loops) and loops[end][0].calls[0].samples > 1 for end in (0, -1))
    return [*([[]] if first or not loops else []), *loops, *([[]] if last else [])]


def _ends(program: Program, has_vectors: bool) -> Iterator[KernelSource]:
    """As kernels, since only those are optimised."""
    part, share = ("share", ", share") if has_vectors else ("sample", "")
    read, write = f"quantize_{part}", f"dequantize_{part}"

    def kernel(name: str, parameters: str, *lines: str) -> KernelSource:
        signature = f"KERNEL void {name}({parameters}, Share share)"
        return KernelSource(signature, "\n  ".join([f"{signature} {{", *lines]) + "\n}\n", _END_COST)

    for number, tensor in enumerate(end.tensor for end in program.inputs.values()):
        shape = tensor.shape
        rest = f"{shape.pixels}, {shape.channels}, numbers, {tensor.quantization.zero_point}{share}"
        yield kernel(
            f"read_input{number}",
            "int8_t *to, const char *from, int is_bytes, int64_t sample, const void *numbers",
            f"if (is_bytes) {read}(to, from + sample * {shape.size}, 1, {rest});",
            f"else {read}(to, from + sample * {shape.size} * sizeof(float), 0, {rest});",
        )
    for number, tensor in enumerate(end.tensor for end in program.outputs.values()):
        shape, scale = tensor.shape, literal(tensor.quantization.scale, "float32")
        rest = f"{shape.pixels}, {shape.channels}, {scale}, {tensor.quantization.zero_point}{share}"
        yield kernel(f"write_output{number}", "float *to, const int8_t *from", f"{write}(to, from, {rest});")
