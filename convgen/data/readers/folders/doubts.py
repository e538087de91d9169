"""Refuses a layout that has several readings."""

from convgen.data.model_spec import ModelSpec
from convgen.errors import Error


def ambiguous(reason: str, *lines: str) -> Error:
    """`lines` are the model file's settings that each settle it."""
    advice = "Say which in the train section:" if len(lines) > 1 else "If that is meant, write in the train section:"
    return Error("\n  ".join([f"{reason}. {advice}", *lines]))


def is_legacy(spec: ModelSpec) -> bool:
    """Weights with a schema of version 1 go on taking the reading that they were trained with."""
    return spec.schema.version == 1
