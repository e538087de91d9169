"""A digest of all that generated code depends on in a network. With it, a warm start skips the compiler."""

import hashlib
from dataclasses import fields, is_dataclass

from convgen.graph.builder import Builder
from convgen.graph.expr import Apply, Expr
from convgen.graph.network import Network
from convgen.graph.primitives import Stored
from convgen.graph.state import METRICS
from convgen.graph.tensor import SCALAR, Origin, Tensor, ancestry


def fingerprint(network: Network) -> str:
    variables = (*network.variables, *network.objective.variables)
    roots = [
        network.output,
        *(getattr(network.objective, name) for name in METRICS),
        *(tensor for variable in variables for tensor in (variable.tensor, variable.successor) if tensor),
        *network.augmented.values(),
        *_sample_update(network),
    ]
    numbers: dict[Expr, int] = {}
    records: list[object] = []

    def describe(value: object) -> object:
        if isinstance(value, Tensor | Apply):
            if value not in numbers:
                assert isinstance(value, Apply)
                define(value, (value.function, describe(value.arguments)))
            return [numbers[value]]
        if is_dataclass(value):
            return (type(value).__name__, *(describe(getattr(value, item.name)) for item in fields(value)))
        return tuple(map(describe, value)) if isinstance(value, tuple) else value

    def define(expr: Expr, record: object) -> None:
        numbers[expr] = len(records)
        records.append(record)

    for tensor in ancestry(roots):
        define(tensor, (tensor.shape, tensor.dtype, tensor.origin, tensor.role, describe(tensor.op)))
    summary = [(variable.kind, variable.size, variable.successor is None) for variable in variables]
    whole = (network.name, network.clip, summary, describe(tuple(roots)), records)
    return hashlib.sha256(ascii(whole).encode()).hexdigest()


def _sample_update(network: Network) -> list[Tensor]:
    """The optimiser's rule, applied to stand-ins."""
    builder, optimizer = Builder(Origin("optimizer")), network.optimizer
    names = ("weights", "gradient", *optimizer.slots, *optimizer.controls)
    named = {name: builder.tensor(SCALAR, Stored(), name) for name in names}
    weights, slots = optimizer.rule(named["weights"], named["gradient"], named)
    return [*named.values(), builder.map(weights), *(builder.map(expr, name) for name, expr in slots.items())]
