"""The processors that exported C can be planned for."""

from dataclasses import dataclass

from convgen.backends.cpu import machine, toolchain
from convgen.errors import Error


@dataclass(frozen=True)
class Processor:
    machine: machine.Machine
    flags: str  # that let a compiler use its instructions


_OTHERS = {
    "avx2": Processor(machine.AVX2, "-march=haswell"),
    "avx512": Processor(machine.AVX512, "-march=skylake-avx512"),
    "neon": Processor(machine.NEON, ""),
    "generic": Processor(machine.SMALL, ""),
}


def processor(name: object) -> Processor:
    """None means native."""
    key = "native" if name is None else str(name).lower()
    if key == "native":
        return Processor(toolchain.find_toolchain().machine, toolchain.NATIVE)
    if key not in _OTHERS:
        raise Error(f"unknown cpu {name!r}: use one of native, {', '.join(_OTHERS)}")
    return _OTHERS[key]
