"""A library's C source in pieces, and compilation units assembled from them, to compile in parallel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_HIDDEN_KERNELS = '#undef KERNEL\n#define KERNEL __attribute__((visibility("hidden")))\n'  # static in a single file
# Compile times, in milliseconds with gcc.
_PER_PROGRAM_LINE = 0.25
_MIN_PER_UNIT = 150  # starting the compiler takes a fifth of this


class KernelSource(NamedTuple):
    signature: str
    definition: str
    compile_cost: int


@dataclass(frozen=True)
class Source:
    """Joined in this order, the pieces are one C file. `support` and `threads` do not depend on the network."""

    support: str
    helpers: str = ""  # constants and inline functions for these kernels
    threads: str = ""
    interface: str = ""  # the buffers' declarations, and the entry points
    kernels: Sequence[KernelSource] = ()
    programs: str = ""  # the functions that call the kernels

    def __str__(self) -> str:
        kernels = (kernel.definition for kernel in self.kernels)
        return "\n".join([self.support, self.helpers, self.threads, self.interface, *kernels, self.programs])


class Unit(NamedTuple):
    text: str
    is_hot: bool  # or else it only calls kernels, and is not worth optimising
    compile_cost: float = 0


def compilation_units(source: Source, cores: int) -> list[Unit]:
    """The slowest first. There are more units than cores, and ever smaller ones, so that all cores finish together."""
    if not source.kernels:
        return [Unit(str(source), is_hot=True)]
    prelude = source.support + source.helpers + _HIDDEN_KERNELS
    prototypes = "".join(f"{kernel.signature};\n" for kernel in source.kernels)
    callers = source.threads + source.interface + prototypes + source.programs
    units = [Unit(prelude + callers, False, _PER_PROGRAM_LINE * callers.count("\n"))]
    kernels = sorted(source.kernels, key=lambda kernel: -kernel.compile_cost)
    while kernels:
        wanted = max(sum(kernel.compile_cost for kernel in kernels) / (2 * cores - 1), _MIN_PER_UNIT)
        cost, text = 0, prelude
        while kernels and cost < wanted:
            kernel = kernels.pop(0)
            cost += kernel.compile_cost
            text += kernel.definition
        units.append(Unit(text, True, cost))
    return sorted(units, key=lambda unit: -unit.compile_cost)
