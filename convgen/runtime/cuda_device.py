"""Finds out whether there is a GPU to use, and builds CUDA source for one."""

import ctypes
import io
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Lock

from convgen.errors import Error
from convgen.runtime.cache import cached

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_DRIVER_MENDS = {
    34: "only the toolkit's stub of it was found: take the stubs folder out of LD_LIBRARY_PATH",
    803: "its library and its kernel module are of different versions: reboot, or install it again",
    804: "this container's CUDA is too new for the host's driver: update that",
}
_OLDEST_ARCHITECTURE = 75  # the first that NVRTC 13 builds for
_NVRTC_VERSION = 13  # of the `cuda` extra; older drivers cannot load what it builds
_INSTALL = "install convgen with its `cuda` extra"
_IMPORTING = Lock()  # cuda.core replaces itself as it loads, so another thread could find it half made


@cache
def why_unusable() -> str | None:
    """What keeps convgen from a GPU, and the mend. Importing CuPy takes half a second, so the driver is asked first."""
    missing = None if find_spec("cupy") else f"CuPy is not installed ({_INSTALL})"
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        absent = "there is no NVIDIA driver (install one, or give this container access to the GPU)"
        return f"{absent}, and {missing}" if missing else absent
    return missing or _driver_fault(driver) or _cupy_fault() or _compiler_fault()


def _driver_fault(driver: ctypes.CDLL) -> str | None:
    status = driver.cuInit(0)
    if status == _NO_DEVICE:
        return "the NVIDIA driver sees no GPU (check nvidia-smi and CUDA_VISIBLE_DEVICES)"
    mend = _DRIVER_MENDS.get(status, "check nvidia-smi")
    return f"the NVIDIA driver fails to start, with error {status} ({mend})" if status else None


def _cupy_fault() -> str | None:
    try:
        cupy = import_module("cupy")
        offered = cupy.cuda.runtime.driverGetVersion() // 1000
        needed = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if offered < needed:
            return f"this CuPy is built for CUDA {needed}, but the driver goes up to CUDA {offered} (update the driver)"
        if offered < _NVRTC_VERSION:
            return (
                f"the driver goes up to CUDA {offered}, but kernels are built for {_NVRTC_VERSION} (update the driver)"
            )
        capability = architecture()
    except (ImportError, RuntimeError) as error:
        cause = str(error).strip("=\n ").splitlines()[-1:]
        return f"CuPy does not work: {''.join(cause).strip()} (remove every cupy package, then {_INSTALL})"
    if capability < _OLDEST_ARCHITECTURE:
        return f"the GPU has compute capability {capability / 10}, and {_OLDEST_ARCHITECTURE / 10} is the least"
    return None


def _compiler_fault() -> str | None:
    """CuPy may have come from elsewhere, without the rest of the extra."""
    is_there = find_spec("cuda") and find_spec("cuda.core")
    return None if is_there else f"CuPy is there, but cuda-core, which builds the kernels, is not ({_INSTALL})"


def architecture() -> int:
    """The current GPU's compute capability: 90 for sm_90."""
    return int(import_module("cupy").cuda.Device().compute_capability)


def take_turn(local_rank: int) -> None:
    """Makes one GPU the current one, so that the ranks on a machine each take their own while there are enough."""
    cupy = import_module("cupy")
    cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()


def compile_cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """Machine code for, say, "sm_90", and the assembler's report of registers and spills. It needs no GPU."""
    report = io.StringIO()
    try:
        with _IMPORTING:
            core = import_module("cuda.core")
            _, known = import_module("cuda.bindings.nvrtc").nvrtcGetSupportedArchs()
        options = core.ProgramOptions(name="convgen.cu", arch=architecture, std="c++17", ptxas_options="-v")
        program = core.Program(source, "c++", options)
    except (ImportError, RuntimeError) as error:
        raise Error(f"cannot load NVRTC, the CUDA compiler: {error} ({_INSTALL})") from error
    if int(architecture.removeprefix("sm_")) not in known:
        raise Error(f"this NVRTC cannot build for {architecture}: upgrade nvidia-cuda-nvrtc, or use the cpu target")
    return bytes(program.compile("cubin", logs=report).code), report.getvalue()


def cubin(source: str, architecture: str, cuda_version: int) -> Path:
    """Named by its content, as it must be: CuPy remembers modules by path."""
    return cached(
        (source, architecture, cuda_version),
        ".cubin",
        lambda path: path.write_bytes(compile_cubin(source, architecture)[0]),
    )
