"""Runs convgen's CUDA source on the CPU, under the real engine. It says nothing about speed.

`build` compiles the source with the host's C++ compiler against `device.h`, `scheduler.cpp` runs its threads,
and `stand_in` takes CuPy's place.
"""

import sys

from convgen.cuda import pieces
from convgen.runtime import cuda_device
from tests.emulator import build, stand_in


def install(monkeypatch):
    """Until `monkeypatch` is undone, this process has a usable GPU."""
    for name in [name for name in sys.modules if name.startswith("cupy")]:
        monkeypatch.delitem(sys.modules, name)  # some of the real ones load lazily, and would import the stand-in
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    monkeypatch.setattr(cuda_device, "why_unusable", lambda: None)
    monkeypatch.setattr(pieces, "_MOST_CHARACTERS", sys.maxsize)  # the host's compiler is quicker with one piece
    monkeypatch.setattr(cuda_device, "cubin", lambda source, *machine: build.build_library(source))
