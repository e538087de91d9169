"""Picks the plan for each operation."""

from collections import Counter
from dataclasses import replace
from math import prod

from convgen.backends.common.arena import lead
from convgen.backends.int8 import direct, elementwise, gathered, resampling, winograd
from convgen.backends.int8.call import Call, padded
from convgen.backends.int8.host import Host
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.phases import Phase, conv_phases, first_reads, phases, pooled
from convgen.graph import quantized
from convgen.graph.quantized import QuantizedGraph, QuantizedTensor

_SERIAL = ("permute", "history", "running_sum")  # templates that threads cannot divide


def planned(graph: QuantizedGraph, instructions: Instructions, host: Host | None) -> list[list[Call]]:
    """The calls for each tensor that is stored. With vectors, a convolution takes on a max-pool that alone reads it."""
    readers = Counter([*(source for tensor in graph.tensors for source in tensor.sources), *graph.outputs.values()])
    convs = {t: conv_phases(t, t.op, graph.like_litert) for t in graph.tensors if isinstance(t.op, quantized.Conv)}
    for tensor in graph.tensors if instructions.has_vectors else ():
        if isinstance(tensor.op, quantized.MaxPool) and readers[source := tensor.sources[0]] == 1:
            is_conv = isinstance(source.op, quantized.Conv)
            if is_conv and (both := pooled(convs[source][0], tensor, tensor.op.window)):
                convs[source], convs[tensor] = [], [both]
    steps = []
    for tensor in graph.tensors:
        if tensor in convs:
            calls = [_conv(phase, instructions, host) for phase in convs[tensor]]
            steps.append(calls if len(calls) == 1 else [replace(call, leads={}) for call in calls])
        else:
            calls = _calls_for(tensor, instructions, graph.like_litert)
            steps.append([_in_vectors(call, instructions) for call in calls] if instructions.has_vectors else calls)
    return [calls for calls in steps if calls]


def _conv(phase: Phase, instructions: Instructions, host: Host | None) -> Call:
    if not instructions.has_vectors:
        return gathered.plan(phase, instructions)
    best = min(direct.candidates(phase, instructions, host or Host()), key=lambda plan: plan.cycles)
    if not host:
        return best.call()
    faster = [plan for plan in winograd.candidates(phase, instructions, host) if plan.cycles < best.cycles]
    # Exactness depends on the filterings alone, so only the fastest plan for each is tried.
    by_filterings = {plan.filterings: plan for plan in sorted(faster, key=lambda plan: -plan.cycles)}
    exact = (plan.call() for plan in sorted(by_filterings.values(), key=lambda plan: plan.cycles))
    return next(filter(None, exact), None) or best.call()


def _in_vectors(call: Call, instructions: Instructions) -> Call:
    """For a processor with vectors, and with threads. Those load whole vectors of each channel's numbers."""
    template, arrays, constants = call.template, dict(call.arrays), dict(call.constants)
    match template:
        case "sum" | "product":
            arrays = {name: padded(values, instructions.vector_bytes) for name, values in arrays.items()}
        case "resample" if "scaling" in arrays:
            template, constants["PIXELS"] = "vector_resample", call.result.shape.pixels
            if constants["SCALINGS"] > 1:
                arrays["scaling"] = padded(arrays["scaling"], instructions.vector_bytes)
                constants["SCALINGS"] = arrays["scaling"].shape[1]
        case "lookup" if len(arrays["table"]) == 1:
            template, constants = "vector_lookup", {"PIXELS": 1, "CHANNELS": call.result.shape.size}
        case "maxpool":
            template = "vector_maxpool"
    return replace(call, template=template, arrays=arrays, constants=constants, has_share=template not in _SERIAL)


def _calls_for(tensor: QuantizedTensor, instructions: Instructions, like_litert: bool) -> list[Call]:
    sources, shape = tensor.sources, tensor.shape
    sizes = {"PIXELS": shape.pixels, "CHANNELS": shape.channels}
    match op := tensor.op:
        case quantized.Input() | quantized.Reshape() | quantized.Conv():
            return []
        case quantized.Resample():
            return [resampling.plan_resample(tensor, op, instructions, like_litert)]
        case quantized.RunningSum():
            return [resampling.plan_running_sum(tensor, op, instructions)]
        case quantized.Sum():
            return [elementwise.plan_sum(tensor, op, like_litert)]
        case quantized.Product(affine):
            return [elementwise.plan_product(tensor, affine)]
        case quantized.Concat(channels):
            return list(elementwise.plan_concat(tensor, channels))
        case quantized.Lookup(table):
            return [Call("lookup", tensor, sources, sizes, {"table": table}, leads={sources[0]: 0})]
        case quantized.Softmax():
            return [elementwise.plan_softmax(tensor, sizes)]
        case quantized.MaxPool(window):
            (walks,) = phases(window)
            leads = {sources[0]: lead(first_reads(walks, shape.channels), shape.channels)}
            return [Call("maxpool", tensor, sources, sizes, values={"walks": walks}, leads=leads)]
        case quantized.Permute(axes, order):
            loops = [(axes[axis], prod(axes[axis + 1 :])) for axis in order if axes[axis] > 1]
            return [Call("permute", tensor, sources, {}, values={"loops": loops})]
        case quantized.History(ring, padding):
            return [Call("history", tensor, sources, ring.constants, {"padding": padding}, stored=ring.bytes(1))]
