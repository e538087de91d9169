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

from convgen.cpu.machine import Machine
from convgen.errors import Error
from convgen.runtime.cache import cached

# No -ffast-math, which hides NaN. Contraction gives fused multiply-adds.
_FLAGS = ("-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-pthread")
_NATIVE = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"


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

    @property
    def _parallel(self) -> tuple[str, ...]:
        """From version 10 on, gcc can spread one file's functions over the cores."""
        version = next((int(macro.split()[2]) for macro in self.macros if macro.startswith("#define __GNUC__ ")), 0)
        return ("-flto=auto", "--param=lto-min-partition=1500") if self.name == "gcc" and version >= 10 else ()

    def build(self, source: str) -> Path:
        """A shared library, cached by all that goes into it."""

        def compile_to(library: Path) -> None:
            file = library.with_suffix(".c")
            file.write_text(source, encoding="utf-8")
            _run([*self.command, *self._parallel, "-shared", file.name, "-o", library.name, "-lm"], library.parent)

        return cached((self, source), ".so", compile_to)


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
    native = [] if any(flag.startswith(("-march=", "-mcpu=")) for flag in (*compiler, *flags)) else [_NATIVE]
    return _probe((*compiler, *native, *_FLAGS, *flags))


@cache
def _probe(command: tuple[str, ...]) -> Toolchain:
    lines = _run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines()
    return Toolchain(command, tuple(sorted(line for line in lines if line.startswith("#define "))))


def _run(command: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Error(f"the C compiler failed: {shlex.join(command)}\n{done.stderr[:4000]}")
    return done.stdout
