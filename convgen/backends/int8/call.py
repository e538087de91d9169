"""A planned kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from convgen.graph.network import Array
from convgen.graph.quantized import QuantizedTensor


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a template in templates/backends/int8/kernels/. A result may take several, each for a part.

    With a `lead`, the result may overlap a source of which this is the last reader, if it starts at least so many
    bytes in front of it.
    """

    template: str
    result: QuantizedTensor
    sources: tuple[QuantizedTensor, ...]
    constants: Mapping[str, int]  # they become an enum
    arrays: Mapping[str, Array] = field(default_factory=dict)  # read-only data, by the name of its parameter
    values: Mapping[str, object] = field(default_factory=dict)  # for the template
    scratch: int = 0  # bytes
    leads: Mapping[QuantizedTensor, int] = field(default_factory=dict)
    stored: int = 0  # bytes of the arena that it keeps from one run to the next
    has_share: bool = False  # it runs one `share` of its work, so threads can divide it
    samples: int = 0  # if its template takes several samples at once, how many it is planned for
    cycles: float = 0  # for one sample on each thread, where plans compete
    functions: Mapping[str, list[str]] = field(default_factory=dict)  # the statements of inline ones, by signature


def padded(values: Array, *multiples: int) -> Array:
    """With zeros, so that its last axes are multiples of these numbers."""
    each = (1,) * (values.ndim - len(multiples)) + multiples
    return np.pad(values, [(0, -size % multiple) for size, multiple in zip(values.shape, each, strict=True)])


def by_tile(rows: Array, width: int) -> Array:
    """Rows with a number for each channel, as [tile][row][channel in the tile]."""
    return padded(rows, width).reshape(len(rows), -1, width).transpose(1, 0, 2)
