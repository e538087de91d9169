"""Exports an int8 model."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from convgen.backends.common.formulas import literal
from convgen.backends.int8.program import End, Program, compile_graph
from convgen.data.schema import Schema
from convgen.exporters.c import interface
from convgen.exporters.c.folder import Exported, Folder, Sizes
from convgen.exporters.c.processors import processor
from convgen.exporters.c.sound import SoundFolder
from convgen.exporters.c.stream import PROGRESS_BYTES, Streaming
from convgen.graph.quantized import Input, QuantizedGraph
from convgen.language import Definition, Loss
from convgen.language.front_end import divided
from convgen.runtime.engine import Array
from convgen.streaming.steps import streamed_int8

_MOST_AS_NUMBERS = 2**19  # gcc reads these in under a second
_PER_LINE = 20


def export_int8(
    definition: Definition,
    tensors: Mapping[str, Array],
    graph: QuantizedGraph,
    schema: Schema,
    loss: Loss,
    path: Path,
    *,
    cpu: str | None = None,
    name: str | None = None,
    stream: bool = False,
) -> Exported:
    folder, chosen = Folder.of(definition, path, name), processor(cpu)
    if division := divided(definition):
        definition, folder = division.network, SoundFolder.around(folder, division.front_end)
    interface.check_float32_inputs(definition, tensors)
    streaming = None
    if stream:
        graph, timing = streamed_int8(graph)
        streaming = Streaming.of(definition, timing)
    program, prefix = compile_graph(graph, chosen.instructions), folder.prefix
    progress_at = program.arena_bytes
    program = replace(program, arena_bytes=progress_at + PROGRESS_BYTES * stream)
    values = {
        "training": None,
        "planned_for": chosen.instructions.name,
        "flags": {"machine": chosen.flags, "speed": "-O2 -ftree-vectorize"},
        **interface.predicting(definition, tensors, schema, loss, "float32", streaming, is_int8=True),
        "program": program,
        "progress_at": progress_at,
        "alignment": chosen.instructions.vector_bytes,
        "ends": {name: end.offset for name, end in (*program.inputs.items(), *program.outputs.items())},
        "input_scalings": {name: _input_scaling(end) for name, end in program.inputs.items()},
        "output_scales": {
            name: literal(end.tensor.quantization.scale, "float32") for name, end in program.outputs.items()
        },
        "sections": _sections(program),
        "has_predict_file": not chosen.has_floats,
    }
    templates = {
        f"{prefix}.h": "int8/model.h",
        f"{prefix}.c": "int8/model.c",
        f"{prefix}_support.h": "int8/support.h",
        f"{prefix}_weights.c": "int8/weights.c",
        **({} if chosen.has_floats else {f"{prefix}_predict.c": "int8/predict.c"}),
    }
    sizes = Sizes(len(program.weights), program.arena_bytes, len(program.source.kernels))
    return folder.write(templates, {}, values, sizes)


def _input_scaling(end: End) -> dict[str, object]:
    """One scale and no offset, if they serve all channels."""
    op = end.tensor.op
    assert isinstance(op, Input)
    if not (op.offset.any() or np.ptp(op.step)):
        return {"scale": literal(float(op.step[0]), "float32")}
    numbers = {"scales": op.step, "offsets": op.offset}
    return {name: [literal(each, "float32") for each in values.tolist()] for name, values in numbers.items()}


def _sections(program: Program) -> list[tuple[str, list[str]]]:
    """The weights as lines of numbers, or of a string where numbers would compile slowly."""
    weights = program.weights
    if len(weights) <= _MOST_AS_NUMBERS:
        words, form = [f"{(byte ^ 128) - 128}," for byte in range(256)], "{}"
    else:
        words, form = [f"\\x{byte:02x}" for byte in range(256)], '"{}"'

    def lines(part: bytes) -> list[str]:
        rows = (part[at : at + _PER_LINE] for at in range(0, len(part), _PER_LINE))
        return [form.format("".join(map(words.__getitem__, row))) for row in rows]

    bounds = pairwise([*program.sections, len(weights)])
    return [(f"{program.sections[start]}, from {start}", lines(weights[start:stop])) for start, stop in bounds]
