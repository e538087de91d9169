"""Everything that needs a GPU, in one table: python -m benchmarks.gpu

First the conformance tests and the layer tests run, while both sides of the race compile. Then the networks race
one at a time. Every job is a process of its own, so that a crash or a slow compiler costs one row.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from loky import cpu_count

from benchmarks import MODELS
from benchmarks.options import NETWORKS, model_path
from benchmarks.timing import lead
from convgen import pipeline
from convgen.training.console import plain_failures

CONFORMANCE = "tests/test_cuda_conformance.py"
UNTIMED_SHARE = 0.55  # of the budget, for the tests and the compilers


@dataclass
class Outcome:
    status: int | None  # None: out of time
    output: str

    @property
    def last_line(self):
        return "out of time" if self.status is None else self.output.strip().rpartition("\n")[2]


def run(arguments, deadline):
    """Runs a Python module. At the deadline it is ended, with any compilers that it started."""
    if time.monotonic() >= deadline:
        return Outcome(None, "")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=MODELS.parent, process_group=0, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return Outcome(None, "")
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return Outcome(process.returncode, output or errors)


def race_row(name, outcome):
    if outcome.status != 0:
        return f"{name:<12} {outcome.last_line}"
    result = json.loads(outcome.last_line)
    times = result["times"]
    peer = min((contender for contender in times if contender != "convgen"), key=times.get)
    figures = f"{result['batch']:>5} {times['convgen'] * 1e3:>10.4g} {times[peer] * 1e3:>10.4g} {lead(times):>6.2f}x"
    return f"{name:<12} {figures}  {peer}{'' if result['compiled'] else ' (torch.compile did not run)'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=NETWORKS, metavar="MODEL", help="a name in models/, or a path")
    parser.add_argument("--seconds", type=float, default=570, help="the budget for the whole run")
    parser.add_argument("--batch", type=int, help="default: each model's")
    parser.add_argument("--emulate", action="store_true", help="rehearses with no GPU; the times then mean nothing")
    options = parser.parse_args()
    start = time.monotonic()
    if not options.emulate:
        pipeline.choose_target("cuda")
    else:
        print("A rehearsal on the emulator and the CPU: these times say nothing about a GPU.", flush=True)

    workers = max(1, min(8, cpu_count() // 3))
    pytest = ["pytest", "-q", "--tb=line", "-k", "cuda-emulated" if options.emulate else "cuda-gpu"]
    suites = {
        "conformance tests": [*pytest, CONFORMANCE],
        "layer and plan tests": [*pytest, f"--numprocesses={workers}", f"--ignore={CONFORMANCE}"],
    }
    flags = [*(["--emulate"] if options.emulate else []), *([f"--batch={options.batch}"] if options.batch else [])]
    races = {name: ["benchmarks.gpu_race", model_path(name).absolute(), *flags] for name in options.models}
    untimed = suites | {name: [*race, "--compile", "--rounds=0"] for name, race in races.items()}
    with ThreadPoolExecutor(1 + workers) as pool:
        deadline = start + options.seconds * UNTIMED_SHARE
        outcomes = dict(zip(untimed, pool.map(lambda job: run(job, deadline), untimed.values()), strict=True))
    for name in suites:
        print(f"{name:<22} {outcomes[name].last_line}", flush=True)
    failures = {name: outcomes[name] for name in suites if outcomes[name].status != 0}

    print(f"\n{'ms a step':<12} batch    convgen    PyTorch    lead  PyTorch's fastest mode", flush=True)
    machine = "no race ended"
    for done, (name, race) in enumerate(races.items()):
        left = start + options.seconds - time.monotonic()
        share = min(left, 2 * left / (len(races) - done))  # so that one that hangs leaves time for the others
        if outcomes[name].status:
            failures[f"{name}, with torch.compile"] = outcomes[name]
        outcome = run([*race, *(["--compile"] if outcomes[name].status == 0 else [])], time.monotonic() + share)
        print(race_row(model_path(name).stem, outcome), flush=True)
        if outcome.status != 0:
            failures[name] = outcome
        else:
            machine = json.loads(outcome.last_line)["machine"]
    print(f"\n{machine}; {time.monotonic() - start:.0f} s in all")
    for name, outcome in failures.items():
        if outcome.output:
            print(f"\n{name}:", *outcome.output.splitlines()[-20:], sep="\n  ", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    with plain_failures():
        sys.exit(main())
