"""What a compiled module offers, on any target."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convgen.runtime.interface import Interface

Array: TypeAlias = NDArray[Any]
Precision: TypeAlias = Literal["float32", "float64"]
Products: TypeAlias = Literal["exact", "tf32", "bfloat16"]

# How each `precision` setting lets factors be rounded. With any other setting, products are exact.
ROUNDED_PRODUCTS: dict[str, Products] = {"auto": "tf32", "bfloat16": "bfloat16"}

# The element types of per-sample inputs. Generated code knows them by their index here.
SAMPLE_TYPES = tuple(map(np.dtype, (np.uint8, np.int64, np.float32, np.float64)))


@dataclass(frozen=True)
class BuildOptions:
    """What generated code is specialised for, beside the module and the machine."""

    batch: int
    threads: int = 1
    precision: Precision = "float32"
    products: Products = "exact"  # how the factors of a matrix product may be rounded; a CPU has no tf32


@dataclass(frozen=True)
class Windows:
    """1-D samples that are the rows of `readings` from each of `starts` on. A CPU's engine reads them in place."""

    readings: Array
    starts: Array

    def __len__(self) -> int:
        return len(self.starts)


class Samples(Protocol):
    """Per-sample inputs, held where an engine's kernels can read them."""

    def __len__(self) -> int: ...


class Engine(Protocol):
    """Runs a module's programs on its state, which starts as zeros.

    Engines trust their arguments, and serve one caller at a time.
    """

    interface: Interface
    description: str  # for the user: "cpu (2 threads, AVX2, gcc)"

    def build_ahead(self) -> None:
        """Builds now what would otherwise be built at its first use."""

    def read(self, tensor: Hashable) -> Array:
        """A flat copy of a state tensor."""

    def write(self, tensor: Hashable, values: Array) -> None:
        """Overwrites a state tensor, from its start, with a flat array of any number type."""

    def hold(self, arrays: Mapping[str, Array]) -> Samples:
        """Takes aligned, C-contiguous, channels-first arrays of `SAMPLE_TYPES`, by name. It may keep them uncopied."""

    def run(
        self,
        programs: tuple[str, ...],
        samples: Samples | None = None,
        step_inputs: Array | None = None,
        order: Array | None = None,
    ) -> dict[str, Array]:
        """Takes a step, which runs the programs in turn, on each batch. The last batch may be short.

        `order` has int64 sample numbers, and is all samples in turn by default. With neither there is one full batch.
        `step_inputs` has a row for each step, from `Interface.step_inputs.pack`, if the programs read any.
        Gives each output by name, with a flat row of reals for each sample or step. A step's scalar has no row axis.
        """
