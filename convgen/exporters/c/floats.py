"""Exports a float model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu.emit.source import print_programs
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.memory import workspace_sizes
from convgen.backends.cpu.toolchain import SPEED_FLAGS
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.c import interface, plans
from convgen.exporters.c.folder import Exported, Folder, Sizes
from convgen.exporters.c.processors import processor
from convgen.exporters.c.sound import SoundFolder
from convgen.exporters.c.stream import PROGRESS_BYTES, Streaming
from convgen.exporters.c.weights import form_of, weight_files
from convgen.graph.alignment import aligned
from convgen.graph.module import Graph, Module
from convgen.graph.named import Named, array_name
from convgen.graph.network import Kind
from convgen.graph.tensor import Tensor
from convgen.graph.training import TrainingModule
from convgen.language import Definition, Loss
from convgen.language.front_end import divided
from convgen.runtime.engine import Array, BuildOptions, Precision
from convgen.state.model_state import ModelState
from convgen.streaming.steps import streamed

_MAX_BYTES = 2**31 - 2**24  # linkers place no more, and a 32-bit `long` reaches no further
_COUNTER_BYTES = 64  # a training arena's step count and flag, padded to its alignment
_MISSING = -1  # in place of a class number, as C's are integers and cannot be NaN
_SUFFIXES = ("arena", "input", "run", "predict", "predict_bytes", "init", "train", "push", "reset")
_WEIGHTS_SUFFIXES = ("weights", "frozen_weights", "weights_anchor", "current_weights")


def export_c(
    definition: Definition,
    tensors: Mapping[str, Array],
    schema: Schema,
    folder: str | os.PathLike[str],
    *,
    train: bool = False,
    cpu: str | None = None,
    name: str | None = None,
    batch: int | None = None,
    class_labels: Named[bool | None] = None,
    stream: bool = False,
) -> Exported:
    """`batch` is the most samples in a training step, or without `train`, those that predict takes at once."""
    chosen, output = processor(cpu), Folder.of(definition, Path(folder), name)
    is_plain = not train and batch in (None, 1) and definition.settings.precision != "float64"
    if is_plain and (division := divided(definition)):
        definition, output = division.network, SoundFolder.around(output, division.front_end)
    machine, prefix = chosen.machine, output.prefix
    if batch is not None and (isinstance(batch, bool) or not isinstance(batch, Integral) or batch < 1):
        raise Error(f"batch must be a whole number from 1 up, not {batch!r}")
    state = ModelState(definition, "cpu", threads=1)
    if train and not state.trainable:
        raise Error(f"{definition.name} has no trainable weights, so there is no training step to export")
    if state.precision == "float32":
        interface.check_float32_inputs(definition, tensors)

    flat = [name for name, shape in definition.output_shapes.items() if name and len(shape) == 1]
    loss = definition.loss_for(class_labels, dict.fromkeys(flat, _MISSING))
    module, real = TrainingModule(definition.network(loss)), state.precision
    variables = _variables(module, tensors, state)
    options = BuildOptions(int(batch or (definition.settings.batch if train else 1)), 1, real)
    frozen = {each.tensor for each in module.variables if each.kind in (Kind.FIXED, Kind.CONSTANT)}
    request, streaming = BuildRequest(module, options, frozen if train else ()), None
    if stream:
        step, timing = streamed(definition.output.tensor)
        request = BuildRequest(Module(module.name, {"predict": Graph({"output": step})}), options)
        streaming = Streaming.of(definition, timing)
    setup = Setup(machine, options, sample_types=_sample_types(definition, loss, real), is_aligned=False)
    if train:
        bundle = plans.for_training(request, setup, variables)
    else:
        bundle = plans.for_inference(request, replace(setup, reuses_weights=True), variables)
    weight_bytes = sum(each.values.nbytes for each in bundle.weights.values())

    sizes = workspace_sizes(bundle.plans)
    state_reals = aligned(request.interface.state_bytes // setup.real_bytes + setup.lanes) if train else 0
    progress_at = aligned(sizes["WORKSPACE_SIZE"] // setup.real_bytes) * setup.real_bytes
    workspace = (progress_at + PROGRESS_BYTES * stream) // setup.real_bytes
    arena_bytes = (state_reals + workspace) * setup.real_bytes + _COUNTER_BYTES * train
    batch_bytes = options.batch * sum(map(prod, definition.input_shapes.values())) * setup.real_bytes
    _check_room(arena_bytes + weight_bytes + batch_bytes)

    described: dict[str, Any] = interface.predicting(definition, tensors, schema, loss, real, streaming)
    own = (function for each in (*described["inputs"], *described["outputs"]) for function in each.functions)
    reserved = [f"{prefix}_{suffix}" for suffix in (*_SUFFIXES, *_WEIGHTS_SUFFIXES, *own)]
    source = print_programs(bundle.plans, reserved=reserved)
    values = {
        "planned_for": machine.name,
        "flags": {"machine": chosen.flags, "speed": " ".join(SPEED_FLAGS)},
        "sizes": {
            "state": state_reals,
            "workspace": workspace,
            "scratch_at": sizes["ARENA_SIZE"],
            "bytes": arena_bytes,
        },
        "progress_at": progress_at,
        "weights": {name: each.values for name, each in bundle.weights.items()},
        "weight_form": form_of(bundle.weights),
        "ends": {
            name: end.offset + sizes["ARENA_SIZE"] * (end.space == "scratch") for name, end in bundle.ends.items()
        },
        "predicted_at_once": bundle.plans[-1].setup.options.batch,
        "training": interface.training(state, loss, module, request.interface) if train else None,
        **described,
        "setup": setup,
        "source": source,
    }
    templates = {f"{prefix}.h": "model.h", f"{prefix}.c": "model.c", f"{prefix}_support.h": "support.h"}
    weights = weight_files(prefix, bundle.weights, {**values, **output.names})
    return output.write(templates, weights, values, Sizes(weight_bytes, arena_bytes, len(source.kernels)))


def _sample_types(definition: Definition, loss: Loss, real: Precision) -> tuple[tuple[str, str], ...]:
    """Each array that the public functions take, with each of its types."""
    inputs = ((array_name("inputs", name), kind) for name in definition.inputs for kind in ("uint8", real))
    parts = loss.by_output.items()
    return (*inputs, *((array_name("targets", name), "int64" if part.takes_classes else real) for name, part in parts))


def _check_room(needed: int) -> None:
    if needed > _MAX_BYTES:
        raise Error(
            f"the weights, the arena and a batch would take {needed / 2**30:,.1f} GiB, and exported C has room for 2. "
            "Use a smaller batch, input or network"
        )


def _variables(module: TrainingModule, tensors: Mapping[str, Array], state: ModelState) -> dict[Tensor, Array]:
    saved, random = set(state.saved_variables), np.random.default_rng(0)
    return {v.tensor: v.to_stored(tensors[v.name] if v in saved else v.initial(random)) for v in module.variables}
