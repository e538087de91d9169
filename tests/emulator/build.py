"""Compiles CUDA source for the host, and reads its kernels' signatures."""

import ctypes
import json
import platform
import re
import subprocess
from functools import cache
from pathlib import Path

from convgen.runtime.cache import cached

HERE = Path(__file__).parent
# A GPU fuses a product into the sum that follows it. gcc does so only among its expensive optimisations.
FLAGS = (
    "-O1",
    "-ffp-contract=fast",
    "-fexpensive-optimizations",
    *["-march=native"] * (platform.machine() == "x86_64"),
)

_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\((\d+)[^)]*\) (\w+)\(([^)]*)\)')
_DYNAMIC = re.compile(r"extern __shared__ [^;]* launch_shared\[\];")  # device.h declares it
_SHARED = re.compile(r"__shared__ ([^;]*?(\w+)(?:\[[^\]]*\])*);")


@cache
def scheduler():
    """Loaded for all to see, so that kernels find the barriers in it."""
    source = (HERE / "scheduler.cpp").read_text()
    library = ctypes.CDLL(_compile(source, ("-O2",)), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    library.launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_bool]
    return library


def build_library(source):
    """The source is unchanged, but for its casts and the declarations of shared variables."""
    real = re.search(r"using real = (\w+);", source)[1]
    source, kernels, entries = source.replace("reinterpret_cast<", "aligned_cast<"), {}, []
    for threads, name, parameters in _KERNEL.findall(source):
        types = [" ".join(p.replace("__restrict__", "").split()[:-1]) for p in parameters.split(",")]
        kernels[name] = {"threads": int(threads), "types": [re.sub(r"\breal\b", real, each) for each in types]}
        values = ", ".join(f"*({each}*)(values + {place})" for place, each in enumerate(types))
        entries.append(f"EXPORTED void run_{name}(void** values) {{ {name}({values}); }}")
    text = [
        (HERE / "device.h").read_text(),
        (HERE / "instructions.h").read_text(),
        _SHARED.sub(r"static \1; START_AS_NAN(\2);", _DYNAMIC.sub("", source)),
        *entries,
        f'EXPORTED const char* signatures() {{ return R"({json.dumps(kernels)})"; }}',
    ]
    # Hidden, or libraries would share the shared variables of like-named templates.
    return _compile("\n".join(text), (*FLAGS, "-fvisibility=hidden", "-fno-strict-aliasing"))


def _compile(source, flags):
    def build(path):
        command = ["c++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-w", *flags]
        done = subprocess.run([*command, "-xc++", "-", "-o", path], input=source, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return cached((source, flags), ".so", build)
