"""macOS, on any system: the code compiles and links against Apple's headers and libSystem, which zig brings."""

import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

import convgen
from convgen.backends.cpu import toolchain
from convgen.backends.cpu.machine import AVX2, NEON
from convgen.util import cores, system
from tests.portability.builds import EVERY_KERNEL, HERE, ZIG, library_source, run

MODELS = sorted((HERE.parents[1] / "models").glob("*.net"))
# Other threads than the first have 512 kB of stack, and calls nest only a few deep.
STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Wframe-larger-than=65536", "-Werror")
APPLE_SILICON, INTEL = ("-target", "aarch64-macos", "-mcpu=apple_m1"), ("-target", "x86_64-macos", "-mcpu=haswell")
MACH_O = bytes.fromhex("cffaedfe")


def built_for(target, path, monkeypatch):
    """Training and inference, in the steps and with the flags of a real build."""
    model = convgen.compile(path, target="cpu", threads=4)
    monkeypatch.setenv("CC", shlex.join([*ZIG, *target]))
    monkeypatch.setenv("CFLAGS", " ".join(STRICT))
    compiler = toolchain.find_toolchain()
    assert compiler.machine.name == (NEON if target is APPLE_SILICON else AVX2).name
    return compiler.build(library_source(model, compiler.machine)).read_bytes()


@pytest.mark.parametrize(
    "path", [EVERY_KERNEL, *(pytest.param(path, marks=pytest.mark.slow) for path in MODELS)], ids=lambda path: path.stem
)
@pytest.mark.slow
def test_every_model_links_for_apple_silicon_with_no_warning(path, monkeypatch):
    library = built_for(APPLE_SILICON, path, monkeypatch)
    assert library.startswith(MACH_O) and b"_convgen_run\0" in library


@pytest.mark.slow
def test_lenet_links_for_intel_macs_with_no_warning(monkeypatch):
    assert built_for(INTEL, HERE.parents[1] / "models/lenet.net", monkeypatch).startswith(MACH_O)


def test_an_export_links_for_apple_silicon_with_no_warning(tmp_path):
    convgen.compile(HERE.parents[1] / "models/lenet.net", target="cpu").export(tmp_path, train=True, cpu="neon")
    run(*ZIG, *APPLE_SILICON, *toolchain.SPEED_FLAGS, *STRICT, *tmp_path.glob("*.c"), "-lm", "-o", tmp_path / "example")
    assert (tmp_path / "example").read_bytes().startswith(MACH_O)


@pytest.fixture
def mac(monkeypatch):
    """Gives a function that sets what the system's commands answer."""
    for module in (cores, system, toolchain):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin", executable=sys.executable))

    def answer(status, text=b""):
        monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, status, text))

    return answer


@pytest.mark.parametrize(("status", "text", "threads"), [(0, b"6\n", 6), (1, b"", 10)], ids=["macOS 12", "older"])
def test_training_takes_the_performance_cores(mac, monkeypatch, status, text, threads):
    monkeypatch.setattr("loky.cpu_count", lambda **_: 10)
    monkeypatch.setattr(cores, "_quotas", list)
    mac(status, text)
    assert (cores.usable_cores(), cores.usable_cores(physical=False)) == (threads, 10)


@pytest.mark.parametrize(("status", "compiler"), [(0, ("/usr/bin/cc",)), (2, ZIG)], ids=["with", "without"])
def test_the_systems_compiler_counts_only_with_the_command_line_tools(mac, monkeypatch, status, compiler):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    mac(status)
    assert toolchain._find_compiler() == (compiler, ())


@pytest.mark.parametrize(("has_barriers", "expected"), [(True, ["barrier"]), (False, ["fsync"])])
def test_a_file_is_synced_with_a_barrier_where_there_is_one(mac, monkeypatch, has_barriers, expected):
    def control(_, command):
        assert f"#define F_BARRIERFSYNC {command}" in macros
        if not has_barriers:
            raise OSError
        calls.append("barrier")

    calls, macros = [], toolchain._macros((*ZIG, *APPLE_SILICON, "-include", "fcntl.h"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=control))
    monkeypatch.setattr("os.fsync", lambda _: calls.append("fsync"))
    system.sync_file(3)
    assert calls == expected
