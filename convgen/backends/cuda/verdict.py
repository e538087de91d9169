"""Runs the self-check on a GPU at its first use, and keeps the verdict.

The check has a process of its own. A faulting kernel spoils its process's CUDA context for good, for other libraries
too, and a hanging one can be stopped only with its process.
"""

import json
import subprocess
import sys
from pathlib import Path

from convgen.errors import Error
from convgen.runtime.cache import cached, compiler_fingerprint
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.cuda import nvrtc as cuda_compiler
from convgen.runtime.cuda.device import Card

_MAX_SECONDS = 120
_KERNEL_FAULTS = {700, 701, *range(714, 720)}  # CUDA's statuses for a bad address, instruction or launch
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from convgen.backends.cuda.verdict import main; main(int(sys.argv[1]))"
)


def require_pass(card: Card) -> None:
    """A check that could not finish, as on a full GPU, leaves no verdict, and runs again at the next use."""
    cuda_compiler.require_support(card.architecture)
    versions = cuda_device.driver_version(), cuda_compiler.version(), compiler_fingerprint()

    def write(path: Path) -> None:
        outcome = _run_in_child(card.number)
        if "unfinished" in outcome:
            raise Error(f"the self-check could not finish: {outcome['unfinished']}")
        path.write_text(outcome.get("fault", ""), "utf-8")

    path = cached(("self-check", card.uuid, card.name, card.architecture, versions), ".txt", write)
    if fault := path.read_text("utf-8"):
        raise Error(f"{card} failed its self-check: {fault} (delete {path} to check it again)")


def _run_in_child(number: int) -> dict[str, str]:
    command = [sys.executable, "-c", _CHILD, str(number), *map(str, sys.path)]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MAX_SECONDS)
    except subprocess.TimeoutExpired:
        return {"unfinished": f"it was stopped after {_MAX_SECONDS} seconds"}
    except OSError as error:
        return {"unfinished": f"Python does not start: {error}"}
    try:
        return dict(json.loads(child.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        return {"unfinished": ": ".join([f"its process ended with status {child.returncode}", *last_words])}


def run_here(number: int) -> dict[str, str]:
    """Empty for a pass. Otherwise it has a "fault" of the GPU or its kernels, or why the check is "unfinished"."""
    from convgen.backends.cuda.self_check import wrong_result

    try:
        card = cuda_device.card(number)
        cuda_device.claim(card)
        fault = wrong_result(card.architecture)
    except (Error, RuntimeError) as error:
        if getattr(error, "status", None) not in _KERNEL_FAULTS:
            return {"unfinished": str(error)}
        fault = f"a kernel stopped with {error}"
    return {"fault": fault} if fault else {}


def main(number: int) -> None:
    print(json.dumps(run_here(number)), flush=True)
