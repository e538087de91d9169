"""The processors that exported C can be planned for."""

from dataclasses import dataclass

from convgen.backends.cpu.machine import AVX2, AVX512, NEON, SCALAR, SMALL, SOFT_FLOAT, Machine
from convgen.backends.cpu.toolchain import NATIVE, find_toolchain
from convgen.backends.int8 import instructions as integers
from convgen.backends.int8.library import native_instructions
from convgen.errors import Error


@dataclass(frozen=True)
class Processor:
    machine: Machine  # for floats
    instructions: integers.Instructions  # for int8
    flags: str = ""  # that make a compiler use them
    has_floats: bool = True
    kernel_bytes: int = 0  # of machine code, in the mean over many networks. Only microcontrollers have a figure


_PROCESSORS = {
    "avx2": Processor(AVX2, integers.AVX2, "-march=haswell"),
    "avx512": Processor(AVX512, integers.AVX2, "-march=skylake-avx512"),
    "vnni": Processor(AVX512, integers.VNNI, "-march=cascadelake"),
    "neon": Processor(NEON, integers.NEON),
    "cortex-m0": Processor(
        SOFT_FLOAT, integers.PLAIN, "-mcpu=cortex-m0plus -mthumb -mfloat-abi=soft", has_floats=False, kernel_bytes=900
    ),
    "cortex-m4": Processor(
        SCALAR, integers.DSP, "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16", kernel_bytes=1300
    ),
    "cortex-m55": Processor(SMALL, integers.HELIUM, "-mcpu=cortex-m55 -mthumb -mfloat-abi=hard", kernel_bytes=700),
    "generic": Processor(SMALL, integers.PLAIN),
}


def processor(name: object) -> Processor:
    """None means native."""
    key = "native" if name is None else str(name).lower()
    if key not in ("native", *_PROCESSORS):
        raise Error(f"unknown cpu {name!r}: use one of native, {', '.join(_PROCESSORS)}")
    return _PROCESSORS.get(key) or Processor(find_toolchain().machine, native_instructions(), NATIVE)
