"""A digest of all that generated code depends on in a module. With it, a warm start skips the compiler."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from convgen.graph.expr import Apply, Expr
from convgen.graph.module import Module
from convgen.graph.tensor import Tensor


def fingerprint(module: Module) -> str:
    numbers: dict[Expr, int] = {}
    records: list[object] = []

    def describe(value: object) -> object:
        if value is None or type(value) in (int, float, bool, str):  # most values, so they are tested first
            return value
        if isinstance(value, Tensor | Apply):
            if value not in numbers:
                assert isinstance(value, Apply)
                define(value, (value.function, describe(value.arguments)))
            return [numbers[value]]
        if isinstance(value, tuple):
            return tuple(map(describe, value))
        if is_dataclass(value):
            return (type(value).__name__, *(describe(getattr(value, item.name)) for item in fields(value)))
        return describe(tuple(value.items())) if isinstance(value, Mapping) else value

    def define(expr: Expr, record: object) -> None:
        numbers[expr] = len(records)
        records.append(record)

    for tensor in module.tensors:
        define(tensor, (tensor.shape, tensor.dtype, tensor.origin, tensor.role, describe(tensor.op)))
    return hashlib.sha256(ascii((describe(module), records)).encode()).hexdigest()
