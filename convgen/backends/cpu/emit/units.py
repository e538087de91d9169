"""Cuts one generated C file into units that compile at the same time."""

import re
from dataclasses import dataclass

_KERNEL = re.compile(r"^KERNEL (void \w+\([^)]*\)) \{\n(.*?)^\}\n", re.MULTILINE | re.DOTALL)
_SHARED = '__attribute__((visibility("hidden")))'
# Compile times, in milliseconds with gcc.
_PER_KERNEL, _PER_UNROLLED_LOOP, _PER_CALLER_LINE = 8, 8, 0.25
_LEAST_PER_UNIT = 150  # starting the compiler takes a fifth of this


@dataclass(frozen=True)
class Unit:
    text: str
    is_hot: bool  # or else it only calls kernels, and is not worth optimising


def split(source: str, cores: int) -> list[Unit]:
    """Each unit repeats what stands in front of the first kernel. The slowest to compile come first.

    There are more units than cores, and they get ever smaller, so that all cores finish together.
    """
    kernels = sorted(_KERNEL.finditer(source), key=_cost, reverse=True)
    if not kernels:
        return [Unit(source, is_hot=True)]
    start = min(kernel.start() for kernel in kernels)
    callers = _KERNEL.sub(rf"{_SHARED} \1;\n", source[start:])
    units = [(_PER_CALLER_LINE * callers.count("\n"), Unit(source[:start] + callers, is_hot=False))]
    while kernels:
        wanted = max(sum(map(_cost, kernels)) / (2 * cores - 1), _LEAST_PER_UNIT)
        cost, text = 0, source[:start]
        while kernels and cost < wanted:
            kernel = kernels.pop(0)
            cost += _cost(kernel)
            text += f"{_SHARED} {kernel[1]} {{\n{kernel[2]}}}\n"
        units.append((cost, Unit(text, is_hot=True)))
    return [unit for _, unit in sorted(units, key=lambda pair: -pair[0])]


def _cost(kernel: re.Match[str]) -> int:
    return _PER_KERNEL + _PER_UNROLLED_LOOP * len(re.findall(r"\bUNROLL\b|FOR_TILE", kernel[2]))
