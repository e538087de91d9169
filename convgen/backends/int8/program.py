"""An int8 graph as C: its kernels, the function that calls them, its read-only data and its arena."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from convgen.backends.common.arena import Lead, place
from convgen.backends.common.line_breaking import broken, listed
from convgen.backends.common.names import Namer, comment
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.units import KernelSource, Source
from convgen.backends.int8.call import Call
from convgen.backends.int8.host import Host
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.selection import planned
from convgen.graph.network import Array
from convgen.graph.quantized import Input, QuantizedGraph, QuantizedTensor
from convgen.util.arithmetic import ceil_div

_COMPILE_COST = 150  # milliseconds for a kernel


@dataclass(frozen=True, eq=False)
class End:
    """An input or an output, with what `ends.h` needs to convert it."""

    tensor: QuantizedTensor
    offset: int  # in the arena
    numbers_at: int = 0  # in the weights: an input's float32 offsets, then its steps


@dataclass(frozen=True, eq=False)
class Step:
    """The calls that compute one tensor, and their lines of C."""

    calls: list[Call]
    lines: list[str]


@dataclass(frozen=True, eq=False)
class Program:
    """Its source defines `run(arena, weights)`. For a host it does not, and the scratch lies outside the arena."""

    source: Source
    weights: bytes
    sections: Mapping[int, str]  # what starts at each offset of the weights
    arena_bytes: int
    inputs: Mapping[str, End]
    outputs: Mapping[str, End]
    steps: list[Step]
    instructions: Instructions


class _Weights:
    """Equal arrays are stored once."""

    def __init__(self, alignment: int) -> None:
        self.content, self.sections, self._alignment = bytearray(), dict[int, str](), alignment
        self._offsets: dict[bytes, int] = {}

    def add(self, title: str, values: Array) -> int:
        raw = values.astype(values.dtype.newbyteorder("<")).tobytes()
        if raw not in self._offsets:
            self._offsets[raw], self.sections[len(self.content)] = len(self.content), title
            self.content += raw + bytes(-len(raw) % self._alignment)
        return self._offsets[raw]


def compile_graph(graph: QuantizedGraph, instructions: Instructions, host: Host | None = None) -> Program:
    is_shared = host is not None and host.threads > 1
    steps = planned(graph, instructions, host)
    offsets, end = _placed(graph, steps, instructions.vector_bytes, has_scratch=not host, overlaps=not is_shared)
    weights, namer, printed = _Weights(instructions.vector_bytes), Namer(), []
    kernels: dict[str, tuple[str, KernelSource]] = {}

    def at(tensor: QuantizedTensor) -> int:
        return offsets[tensor.storage]

    for number, calls in enumerate(steps):
        origin = calls[0].result.origin
        lines = [f"  // {comment(f'{origin.name} (line {origin.line}: {origin.statement})')}"]
        for call in calls:
            parameters, body = _parameters(call, is_shared), _body(call, instructions, is_shared)
            if (key := f"{parameters}{body}") not in kernels:
                name = namer.fresh(f"{origin.kind or 'layer'}_{call.sources[0].shape}_to_{call.result.shape}")
                signature = listed(f"KERNEL void {name}(", parameters) + ")"
                kernels[key] = name, KernelSource(signature, f"{signature} {{\n{body}}}\n", _COMPILE_COST)
            arguments = [f"arena + {at(tensor)}" for tensor in (call.result, *call.sources)]
            arguments += ["scratch" if host else f"arena + {offsets[number]}"] if call.scratch else []
            arguments += [f"arena + {offsets[call]}"] if call.stored else []
            for role, values in call.arrays.items():
                start = weights.add(comment(f"{origin.name}: {role}, as {values.dtype}"), values)
                arguments.append(f"(const void *)(weights + {start})")
            arguments += ["samples" if call.samples > 1 else "1", "ARENA_BYTES"] * bool(call.samples)
            arguments += ["share"] * (is_shared and call.has_share)
            lines.append(listed(f"  {kernels[key][0]}(", arguments) + ");")
        printed.append(Step(calls, lines))
    inputs = {}
    for name, tensor in graph.inputs.items():
        assert isinstance(tensor.op, Input)
        numbers = np.array([tensor.op.offset, tensor.op.step], np.float32)
        inputs[name] = End(tensor, at(tensor), weights.add(f"{name}: offsets and steps, as float32", numbers))
    functions = {name: body for calls in steps for call in calls for name, body in call.functions.items()}
    has_history = any(call.stored for calls in steps for call in calls)
    needs = {"instructions": instructions, "has_history": has_history, "functions": functions, "host": host}
    source = Source(
        support=render("backends/int8/support.h.jinja", **needs),
        kernels=[kernel for _, kernel in kernels.values()],
        programs="" if host else render("backends/int8/run.c.jinja", steps=printed),
    )
    outputs = {name: End(tensor, at(tensor)) for name, tensor in graph.outputs.items()}
    arena_bytes = ceil_div(end + instructions.slack, instructions.vector_bytes) * instructions.vector_bytes
    content = bytes(weights.content + bytes(instructions.slack))
    return Program(source, content, weights.sections, arena_bytes, inputs, outputs, printed, instructions)


def _placed(
    graph: QuantizedGraph, steps: list[list[Call]], alignment: int, *, has_scratch: bool, overlaps: bool
) -> tuple[dict[Hashable, int], int]:
    """Offsets for each tensor that owns memory, for what each call stores, and for each step's scratch by its number.

    Shared kernels allow no `overlaps`.
    """
    stored = {call: call.stored for calls in steps for call in calls if call.stored}
    tensors = [*graph.inputs.values(), *(calls[0].result for calls in steps)]
    sizes: dict[Hashable, int] = {each: each.shape.size for each in tensors}
    sizes |= {number: max(call.scratch for call in calls) for number, calls in enumerate(steps) if has_scratch}
    sizes.update(stored.items())
    times: list[list[Hashable]] = [[*graph.inputs.values(), *stored]]
    leads: dict[tuple[Hashable, Hashable], Lead] = {}
    for number, calls in enumerate(steps):
        call = calls[0]
        times.append([call.result, *(source.storage for each in calls for source in each.sources), number])
        for source, lead in call.leads.items() if overlaps else ():
            if all(each in call.leads for each in call.sources if each.storage is source.storage):
                leads[call.result, source.storage] = Lead(lead)
    times.append([*(tensor.storage for tensor in graph.outputs.values()), *stored])
    return place(times, sizes, leads, alignment)


def _parameters(call: Call, is_shared: bool) -> list[str]:
    numbers = [""] if len(call.sources) == 1 and "places" not in call.values else range(len(call.sources))
    return [
        "int8_t *result",
        *(f"const int8_t *source{number}" for number in numbers),
        *["void *scratch"] * bool(call.scratch),
        *["void *stored"] * bool(call.stored),
        *(f"const {values.dtype}_t *{name}" for name, values in call.arrays.items()),
        *["long samples", "long sample_step"] * bool(call.samples),
        *["Share share"] * (is_shared and call.has_share),
    ]


def _body(call: Call, instructions: Instructions, is_shared: bool) -> str:
    constants = [f"{name} = {value}" for name, value in call.constants.items()]
    enum = listed("  enum { ", constants) + " };\n" if constants else ""
    values = {**call.constants, **call.values, "arrays": call.arrays, "instructions": instructions}
    lines = ["  const Share share = WHOLE;"] * (call.has_share and not is_shared)
    lines += render(f"backends/int8/kernels/{call.template}.c.jinja", has_share=call.has_share, **values).splitlines()
    return enum + "".join(f"{broken(line)}\n" for line in lines if line.strip())
