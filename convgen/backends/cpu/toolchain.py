"""Finds a C compiler, asks it about this machine, and builds libraries with it."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from convgen.backends.cpu.emit.units import Source, Unit, compilation_units
from convgen.backends.cpu.machine import Machine
from convgen.errors import Error
from convgen.runtime.cache import cached
from convgen.runtime.parallel_build import compile_all

# No -ffast-math, which hides NaN. Contraction gives fused multiply-adds.
SPEED_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno")
_FLAGS = ("-std=gnu11", *SPEED_FLAGS, "-g0", "-fPIC", "-pthread")
_EXACT = ("-fno-unsafe-math-optimizations", "-fno-finite-math-only")  # last, as kernels rely on rounding and NaN
# These passes, and collecting garbage early, take a sixth of gcc's time and make no kernel faster.
_GCC_SHORTCUTS = (
    *("-fno-tree-pre", "-fno-code-hoisting", "-fno-gcse", "-fno-predictive-commoning", "-fno-ipa-icf"),
    *("-fno-tree-loop-distribute-patterns", "-fira-region=one", "--param=ggc-min-heapsize=262144"),
)
NATIVE = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"


@dataclass(frozen=True)
class Toolchain:
    """`macros` name the compiler's version and every instruction set that it will use."""

    command: tuple[str, ...]
    macros: tuple[str, ...]

    @property
    def machine(self) -> Machine:
        return Machine.from_macros(self._names)

    @property
    def name(self) -> str:
        return "zig cc" if "ziglang" in self.command else "clang" if "__clang__" in self._names else "gcc"

    @property
    def _names(self) -> set[str]:
        return {macro.split()[1] for macro in self.macros}

    def build(self, source: Source) -> Path:
        """A shared library, cached by all that goes into it."""
        return cached((self, source), ".so", lambda library: self._compile(source, library))

    def _compile(self, source: Source, library: Path) -> None:
        from loky import cpu_count  # type: ignore[import-untyped]

        folder, units = library.parent, compilation_units(source, cpu_count())
        hot, cold = (_GCC_SHORTCUTS, ("-Og",)) if self.name == "gcc" else ((), ("-O1",))

        def compile_unit(number: int, unit: Unit) -> str:
            name = f"unit{number}"
            (folder / f"{name}.c").write_text(unit.text, encoding="utf-8")
            _run([*self.command, *(hot if unit.is_hot else cold), "-c", f"{name}.c", "-o", f"{name}.o"], folder)
            return f"{name}.o"

        objects = compile_all(lambda pair: compile_unit(*pair), list(enumerate(units)))
        link = [*self.command, "-shared", *objects, "-o", library.name, "-lm"]
        compile_all(lambda command: _run(command, folder), [link])  # zig's first link takes seconds, so it has a bar


def find_toolchain() -> Toolchain:
    """`CC`, or else the system's compiler, or else the one from the `cc` extra. `CFLAGS` adds flags."""
    if chosen := os.environ.get("CC"):
        program, *options = shlex.split(chosen) or [chosen]
        if not (found := shutil.which(program)):
            raise Error(f"the C compiler that CC names, {chosen!r}, was not found")
        compiler = [str(Path(found).absolute()), *options]
    elif system := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        compiler = [system]
    elif find_spec("ziglang"):
        compiler = [sys.executable, "-m", "ziglang", "cc"]
    else:
        raise Error(
            "no C compiler was found. Install gcc or clang, or convgen's `cc` extra, which brings one from PyPI"
            " (`pip install ziglang` does the same)."
        )
    flags = shlex.split(os.environ.get("CFLAGS", ""))
    native = [] if any(flag.startswith(("-march=", "-mcpu=")) for flag in (*compiler, *flags)) else [NATIVE]
    return _probe((*compiler, *native, *_FLAGS, *flags, *_EXACT))


@cache
def _probe(command: tuple[str, ...]) -> Toolchain:
    lines = _run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines()
    return Toolchain(command, tuple(sorted(line for line in lines if line.startswith("#define "))))


def _run(command: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Error(f"the C compiler failed: {shlex.join(command)}\n{done.stderr[:4000]}")
    return done.stdout
