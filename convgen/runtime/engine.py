"""What a compiled network offers, on any target."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Precision: TypeAlias = Literal["float32", "float64"]
Products: TypeAlias = Literal["exact", "tf32", "bfloat16"]

# What each `precision` setting allows tensor cores. With any other, products are exact.
ROUNDED_PRODUCTS: dict[str, Products] = {"auto": "tf32", "bfloat16": "bfloat16"}

# The element types that kernels read from the caller. Generated code knows them by their place here.
SAMPLE_TYPES = tuple(map(np.dtype, (np.uint8, np.int64, np.float32, np.float64)))


@dataclass(frozen=True)
class BuildOptions:
    """What generated code is specialised for, beside the network and the machine."""

    batch: int
    threads: int = 1
    precision: Precision = "float32"
    products: Products = "exact"  # how tensor cores may round the factors of a matrix product; the CPU ignores it


class Samples(Protocol):
    """Inputs, and perhaps targets, held where an engine's kernels can read them."""

    def __len__(self) -> int: ...


class Engine(Protocol):
    """Engines trust their arguments, and serve one caller at a time.

    The state starts as zeros. Arrays that go in or out have the build's precision unless said otherwise.
    A row of `controls` follows `StateLayout.control_names`, and a row of metrics follows `METRICS`.
    """

    @property
    def description(self) -> str:
        """Where it runs, for the user: "cpu (2 threads, AVX2, gcc)"."""

    def build_ahead(self) -> None:
        """Builds now what training and validation would otherwise build at their first use."""

    def read(self, span: slice) -> Array:
        """A copy of part of the state."""

    def write(self, start: int, values: Array) -> None:
        """Overwrites part of the state with a flat array of any number type."""

    def hold(self, inputs: Array, targets: Array | None = None) -> Samples:
        """Takes aligned, C-contiguous, channels-first arrays of `SAMPLE_TYPES`. It may keep them uncopied."""

    def predict(self, samples: Samples) -> Array:
        """One flat, channels-first row for each of any number of samples."""

    def evaluate(self, samples: Samples) -> Array:
        """A row of metrics for each batch of any number of samples, in evaluation mode."""

    def gradients(self, samples: Samples, controls: Array) -> Array:
        """Fills the state's gradients and successors from one batch at most. Gives one row of metrics."""

    def update(self, controls: Array) -> None:
        """Applies the state's gradients and successors."""

    def run(self, samples: Samples, order: Array | None, controls: Array) -> Array:
        """`gradients` then `update` for each batch of `order`: int64 sample numbers, or all samples in turn.

        The last batch may be short. Takes a row of controls, and gives a row of metrics, for each step.
        """
