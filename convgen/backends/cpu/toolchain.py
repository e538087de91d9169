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
from convgen.runtime.parallel_build import CompileAll, compile_all
from convgen.util.system import shell_quote, with_slashes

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
if sys.platform == "darwin" and platform.machine() == "arm64":
    NATIVE = ""  # compilers default to the M1, which has all that kernels use, and not every Xcode knows `native`
_SUFFIX = ".dll" if sys.platform == "win32" else ".so"


@dataclass(frozen=True)
class Toolchain:
    """`macros` name the compiler's version and every instruction set that it will use."""

    command: tuple[str, ...]
    linker: tuple[str, ...]  # lld-link's command, or empty if the compiler links
    macros: tuple[str, ...]

    @property
    def machine(self) -> Machine:
        return Machine.from_macros(self._names)

    @property
    def name(self) -> str:
        if self.linker or "ziglang" in self.command:
            return "zig cc"
        return "clang" if "__clang__" in self._names else "gcc"

    @property
    def _names(self) -> set[str]:
        return {macro.split()[1] for macro in self.macros}

    def build(self, source: Source, compile_all: CompileAll = compile_all) -> Path:
        """A shared library, cached by all that goes into it."""
        return cached((self, source), _SUFFIX, lambda library: self._compile(source, library, compile_all))

    def _compile(self, source: Source, library: Path, compile_all: CompileAll) -> None:
        from loky import cpu_count  # type: ignore[import-untyped]

        folder, units = library.parent, compilation_units(source, cpu_count())
        hot, cold = (_GCC_SHORTCUTS, ("-Og",)) if self.name == "gcc" else ((), ("-O1",))

        def compile_unit(number: int, unit: Unit) -> str:
            name = f"unit{number}"
            (folder / f"{name}.c").write_text(unit.text, encoding="utf-8")
            _run([*self.command, *(hot if unit.is_hot else cold), "-c", f"{name}.c", "-o", f"{name}.o"], folder)
            return f"{name}.o"

        objects = compile_all(lambda pair: compile_unit(*pair), list(enumerate(units)))
        if self.linker:
            link = [*self.linker, *objects, f"-out:{library.name}"]
        else:
            link = [*self.command, "-shared", *objects, "-o", library.name, "-lm"]
        compile_all(lambda command: _run(command, folder), [link])  # zig's first link takes seconds, so it has a bar


def find_toolchain() -> Toolchain:
    """`CC`, or else the system's compiler, or else the one from the `cc` extra. `CFLAGS` adds flags."""
    compiler, linker = _find_compiler()
    flags = _words(os.environ.get("CFLAGS", ""))
    native = [] if any(flag.startswith(("-march=", "-mcpu=")) for flag in (*compiler, *flags)) else NATIVE.split()
    command = (*compiler, *native, *_FLAGS, *flags, *_EXACT)
    return Toolchain(command, linker, _macros(command))


def _find_compiler() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Its command, and that of a linker if it needs one."""
    if chosen := os.environ.get("CC"):
        program, *options = _words(chosen) or [chosen]
        if not (found := shutil.which(program)):
            raise Error(f"the C compiler that CC names, {chosen!r}, was not found")
        return (str(Path(found).absolute()), *options), ()
    if system := _system_compiler():
        return (system,), ()
    if not (zig := find_spec("ziglang")):
        advice = "Install" if sys.platform == "win32" else "Install gcc or clang, or"
        raise Error(
            f"no C compiler was found. {advice} convgen's `cc` extra, which brings one from PyPI"
            " (`pip install ziglang` does the same)."
        )
    if sys.platform == "win32":
        return _zig_for_windows(Path(str(zig.origin)).parent)
    return (sys.executable, "-m", "ziglang", "cc"), ()


def _system_compiler() -> str | None:
    if sys.platform == "win32":  # MinGW's gcc misaligns AVX vectors on the stack, and LLVM's clang needs Visual Studio
        return None
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if found and sys.platform == "darwin" and found.startswith("/usr/bin/"):  # a shim, there with or without the tools
        has_tools = subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode == 0
        return found if has_tools else None
    return found


def _zig_for_windows(folder: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The clang and lld inside zig. `zig cc` would first spend a minute on start-up code, which kernels do not need.

    The library is linked straight to Windows' own DLLs. ntdll has the stack probe, under another name than MinGW's.
    """
    zig, system = str(folder / "zig.exe"), Path(os.environ["SYSTEMROOT"], "System32")
    headers = [f"-isystem{folder / 'lib' / each}" for each in ("include", "libc/include/any-windows-any")]
    libraries = [str(system / f"{name}.dll") for name in ("ucrtbase", "kernel32", "ntdll")]
    options = ("-lldmingw", "-dll", "-noentry", "-alternatename:___chkstk_ms=__chkstk")
    return (zig, "clang", "-nostdinc", *headers), (zig, "lld-link", *options, *libraries)


def _words(text: str) -> list[str]:
    """Splits as a POSIX shell does, but keeps the backslashes of Windows' paths."""
    return shlex.split(with_slashes(text))


@cache
def _macros(command: tuple[str, ...]) -> tuple[str, ...]:
    lines = _run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines()
    return tuple(sorted(line for line in lines if line.startswith("#define ")))


def _run(command: list[str], folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if done.returncode:
        raise Error(f"the C compiler failed: {' '.join(map(shell_quote, command))}\n{done.stderr[:4000]}")
    return done.stdout
