"""The processors that exported C can be planned for."""

from convgen.backends.cpu.machine import AVX2, AVX512, NEON, SMALL, Machine
from convgen.backends.cpu.toolchain import NATIVE, find_toolchain
from convgen.errors import Error

_PROCESSORS = {
    "avx2": (AVX2, "-march=haswell"),
    "avx512": (AVX512, "-march=skylake-avx512"),
    "neon": (NEON, ""),
    "generic": (SMALL, ""),
}


def processor(name: object) -> tuple[Machine, str]:
    """Also gives the compiler flags that enable its instructions. None means native."""
    key = "native" if name is None else str(name).lower()
    if key not in ("native", *_PROCESSORS):
        raise Error(f"unknown cpu {name!r}: use one of native, {', '.join(_PROCESSORS)}")
    return _PROCESSORS.get(key) or (find_toolchain().machine, NATIVE)
