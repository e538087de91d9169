"""A network's entry points as lists of kernels: the last form that both targets share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from convgen.graph.builder import Builder
from convgen.graph.expr import Expr, clamp_max, sqrt, substitute
from convgen.graph.network import AUGMENTING, FIRST_POSITION, NOISE_KEY, RATE, Kind, Network
from convgen.graph.passes.autodiff import differentiate
from convgen.graph.passes.fusion import Kernel, fuse
from convgen.graph.passes.simplify import simplify
from convgen.graph.primitives import Map, Output, Reshape, Stored
from convgen.graph.state import ALIGNMENT, METRICS, StateLayout, lay_out_state
from convgen.graph.tensor import SCALAR, Origin, Shape, Tensor, rewrite


@dataclass(frozen=True, eq=False)
class Program:
    """`state_offsets` has the byte offset of each tensor that lives in the state. All others are temporary."""

    name: str
    kernels: tuple[Kernel, ...]
    state_offsets: dict[Tensor, int]
    layout: StateLayout | None = None

    def __str__(self) -> str:
        return "\n  ".join([f"{self.name}:", *map(str, self.kernels)])


@dataclass(frozen=True)
class Programs:
    """`evaluate` and `gradients` write the metrics. Only `update` changes weights or statistics."""

    name: str
    layout: StateLayout
    output: Shape
    predict: Program
    evaluate: Program
    gradients: Program
    update: Program

    @property
    def all(self) -> tuple[Program, ...]:
        return self.predict, self.evaluate, self.gradients, self.update


def derive_programs(network: Network, precision: str = "float32") -> Programs:
    layout = lay_out_state(network, precision)
    (output,) = simplify([network.output], training=False)
    result = Builder(Origin("output")).tensor(output.shape, Output(output, "output"))
    metrics = simplify(_metrics(network), training=False)
    return Programs(
        network.name,
        layout,
        output.shape,
        predict=Program("predict", fuse([result]), _in_bytes(_stored_homes(layout), layout), layout),
        evaluate=program("evaluate", layout, list(enumerate(metrics, layout.metrics.start))),
        gradients=_gradients(network, layout),
        update=_update(network, layout),
    )


def program(
    name: str,
    layout: StateLayout,
    results: Sequence[tuple[int, Tensor]],
    stored: dict[Tensor, int] | None = None,
) -> Program:
    """Writes each result to its offset in the state. `stored` places further tensors that it reads there."""
    state_offsets = _stored_homes(layout) | (stored or {})
    outputs = []
    for offset, tensor in results:
        if tensor in state_offsets or isinstance(tensor.op, Reshape):
            tensor = replace(tensor, op=Map(tensor))  # a tensor has one home, so this takes a copy
        state_offsets[tensor] = offset
        outputs.append(tensor)
    return Program(name, fuse(outputs), _in_bytes(state_offsets, layout), layout)


def _in_bytes(offsets: dict[Tensor, int], layout: StateLayout) -> dict[Tensor, int]:
    return {tensor: offset * layout.itemsize for tensor, offset in offsets.items()}


def _metrics(network: Network) -> list[Tensor]:
    return [getattr(network.objective, name) for name in METRICS]


def _stored_homes(layout: StateLayout) -> dict[Tensor, int]:
    state_offsets = {variable.tensor: span.start for variable, span in layout.variables.items()}
    for control in (RATE, NOISE_KEY, FIRST_POSITION, AUGMENTING):
        if control.role in layout.control_names:
            state_offsets[control] = layout.controls.start + layout.control_names.index(control.role)
    return state_offsets


def _gradients(network: Network, layout: StateLayout) -> Program:
    successors = {variable: variable.successor for variable in network.variables if variable.successor}
    outputs = simplify([*_metrics(network), *successors.values()], training=True)
    if network.augmented:
        swapped = rewrite(outputs, lambda old, copy: network.augmented.get(old, copy))
        outputs = [swapped[output] for output in outputs]
    offsets = [
        *range(layout.metrics.start, layout.metrics.stop),
        *(layout.mirrored(variable, layout.successors).start for variable in successors),
    ]
    trainable = {variable.tensor: variable for variable in network.variables if variable.kind is Kind.TRAINABLE}
    gradients = differentiate(outputs[METRICS.index("loss")], trainable)
    results = [
        *zip(offsets, outputs, strict=True),
        *((layout.mirrored(trainable[t], layout.gradients).start, grad) for t, grad in gradients.items()),
    ]
    return program("gradients", layout, results)


def _update(network: Network, layout: StateLayout) -> Program:
    """The optimiser sees all weights as one tensor, so it is one kernel."""
    builder = Builder(Origin("optimizer"))
    stored: dict[Tensor, int] = {}
    results: list[tuple[int, Tensor]] = []

    def section(role: str, span: slice) -> Tensor:
        shape = Shape(((span.stop - span.start) // ALIGNMENT,), ALIGNMENT, batched=False)
        tensor = builder.tensor(shape, Stored(), role)
        stored[tensor] = span.start
        return tensor

    if layout.trainable.stop > layout.trainable.start:
        weights = section("weights", layout.trainable)
        gradient: Expr = section("gradient", layout.gradients)
        if network.clip is not None:
            norm = sqrt(builder.total(gradient * gradient, "squares"))
            gradient *= builder.map(clamp_max(network.clip / (norm + 1e-6), 1), "clipping")
        named = {name: section(name, span) for name, span in layout.slots.items()}
        for name in network.optimizer.controls:
            named[name] = builder.tensor(SCALAR, Stored(), name)
            stored[named[name]] = layout.controls.start + layout.control_names.index(name)
        new_weights, new_slots = network.optimizer.rule(weights, gradient, named)
        results += _simultaneous(
            builder,
            [(layout.slots[name].start, f"new_{name}", expr) for name, expr in new_slots.items()]
            + [(layout.trainable.start, "new_weights", new_weights)],
        )
    if layout.statistics.stop > layout.statistics.start:
        successors = section("successors", layout.successors)
        copy = Builder(Origin("statistics")).tensor(successors.shape, Map(successors))
        results.append((layout.statistics.start, copy))
    return program("update", layout, results, stored)


def _simultaneous(builder: Builder, updates: list[tuple[int, str, Expr]]) -> list[tuple[int, Tensor]]:
    """Maps that overwrite their own operands. Later ones use the earlier results, not what those replaced."""
    made: dict[Expr, Tensor] = {}
    results = []
    for offset, role, expr in updates:
        made[expr] = builder.map(substitute(expr, made.get), role)
        results.append((offset, made[expr]))
    return results
