"""Everything that needs a GPU, in one table: python -m benchmarks.gpu

First the tests and compute-sanitizer run, while both sides of the races compile. Then LeNet trains on MNIST, and the
networks race one at a time. Every job is a process of its own, so that a crash or a slow compiler costs one row.
"""

import argparse
import json
import os
import shutil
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
from convgen.util.console import plain_failures

PRECISIONS = {"auto": "TF32", "bfloat16": "autocast"}  # convgen's, and PyTorch's that each races
AIMS = {
    "lenet": 3,
    "mnist_cnn": 3,
    "signal1d": 3,
    "resnet20": 2,
    "mobilenet": 2,
    "unet": 2,
    "vgg8": 0.7,
    "resnet18": 0.7,
}
BATCHES = {"vgg8": 256, "resnet18": 256}  # the others take their own
SANITIZED = ("lenet", "signal1d", "inverted", "segmenter", "bottleneck")
SANITIZED_PLANS = "whole_slices or 64_bit_offsets"  # exact and halo tiles, which such small batches never choose
CONFORMANCE, PLANS = (f"tests/backends/cuda/test_cuda_{name}.py" for name in ("conformance", "plans"))
PARTS = ("tests", "sanitizer", "mnist", "compile")
UNTIMED_SHARE = 0.55  # of the budget, for the tests and the compilers
MNIST_SHARE = 0.08


@dataclass
class Outcome:
    status: int | None  # None: out of time
    output: str
    errors: str = ""

    @property
    def last_line(self):
        text = self.errors if self.status and not self.output.strip() else self.output
        return "out of time" if self.status is None else text.strip().rpartition("\n")[2]

    @property
    def results(self):
        return [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]


def add_emulation(parser):
    parser.add_argument("--emulate", action="store_true", help="rehearses with no GPU; the times then mean nothing")


def choose_gpu(options):
    if options.emulate:
        import pytest

        from tests import emulator

        emulator.install(pytest.MonkeyPatch())
    pipeline.choose_target("cuda")


def module(*arguments):
    return [sys.executable, "-m", *arguments]


def run(command, deadline):
    """At the deadline the command is ended, with any compilers that it started."""
    if time.monotonic() >= deadline:
        return Outcome(None, "")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=MODELS.parent, process_group=0, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired as late:
            return Outcome(None, (late.output or b"").decode(errors="replace"))
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return Outcome(process.returncode, output, errors)


def race_rows(name, outcome):
    rows = []
    for result in outcome.results:
        times = result["times"]
        peer = min((contender for contender in times if contender != "convgen"), key=times.get)
        figures = f"{times['convgen'] * 1e3:>10.4g} {times[peer] * 1e3:>10.4g} {lead(times):>6.2f}x"
        aim = f"{AIMS[name]}x" if name in AIMS else ""
        mode = (
            f"{peer}, {PRECISIONS[result['precision']]}{'' if result['compiled'] else ' (torch.compile did not run)'}"
        )
        rows.append(f"{name:<12} {result['precision']:<9} {result['batch']:>5} {figures} {aim:>5}  {mode}")
    if outcome.status != 0:
        rows.append(f"{name:<12} {Outcome(outcome.status, outcome.errors).last_line}")
    return rows


def checks(options, flags, workers):
    """The commands that say whether the kernels are right, and a reason for each that cannot run."""
    commands, absent = {}, {}
    if "tests" not in options.skip:
        pytest = module("pytest", "-q", "--tb=line", "-k", "cuda-emulated" if options.emulate else "cuda-gpu")
        spread = [*pytest, f"--numprocesses={workers}"]
        commands["conformance tests"] = [*pytest, CONFORMANCE]
        commands["layer and plan tests"] = [*spread, f"--ignore={CONFORMANCE}"]
        commands["layers without megakernels"] = [*spread, "--no-megakernels", "tests/language/test_layers.py"]
    if "sanitizer" not in options.skip:
        steps = module("benchmarks.gpu_steps", *(options.models if options.emulate else SANITIZED), "--batch=4", *flags)
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if options.emulate:
            commands["the sanitizer's steps"] = steps
        elif not sanitizer:
            absent["compute-sanitizer"] = "not run: it is not on PATH"
        else:
            plans = module("pytest", "-q", "--tb=line", PLANS, "-k", SANITIZED_PLANS)
            for tool in ("memcheck", "racecheck", "synccheck"):
                # Libraries probe the driver with calls that may fail. One of ours that fails raises an error anyway.
                watched = [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
                commands |= {f"{tool}: models": [*watched, *steps], f"{tool}: tiles": [*watched, *plans]}
    return commands, absent


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=NETWORKS, metavar="MODEL", help="a name in models/, or a path")
    parser.add_argument("--seconds", type=float, default=570, help="the budget for the whole run")
    parser.add_argument("--batch", type=int, help="default: each model's, but 256 for vgg8 and resnet18")
    parser.add_argument("--mnist", default="mnist", help="its folder, on a machine that cannot download it")
    parser.add_argument("--skip", action="append", default=[], choices=PARTS, help="`compile` is torch.compile")
    add_emulation(parser)
    return parser.parse_args()


def main():
    options, start = parse_options(), time.monotonic()
    if options.emulate:
        print("A rehearsal on the emulator and the CPU: these times say nothing about a GPU.", flush=True)
    else:
        pipeline.choose_target("cuda")
    workers, flags = max(1, min(8, cpu_count() // 3)), ["--emulate"] if options.emulate else []
    races = {}
    for name in options.models:
        races[name] = module("benchmarks.gpu_race", model_path(name).absolute(), *flags)
        if batch := options.batch or BATCHES.get(name):
            races[name].append(f"--batch={batch}")
    warm_ups = {
        name: [*race, "--compile", "--rounds=0"] for name, race in races.items() if "compile" not in options.skip
    }
    commands, absent = checks(options, flags, workers)

    deadline = start + options.seconds * UNTIMED_SHARE
    with ThreadPoolExecutor(workers) as checkers, ThreadPoolExecutor(min(len(races), 2 * workers)) as compilers:
        pending = {name: checkers.submit(run, command, deadline) for name, command in commands.items()}
        pending |= {name: compilers.submit(run, command, deadline) for name, command in warm_ups.items()}
    outcomes = {name: future.result() for name, future in pending.items()}
    if "mnist" not in options.skip:
        commands["lenet on MNIST"] = mnist = module("benchmarks.gpu_mnist", options.mnist, *flags)
        outcomes["lenet on MNIST"] = run(mnist, time.monotonic() + options.seconds * MNIST_SHARE)
    for name, line in ({name: outcomes[name].last_line for name in commands} | absent).items():
        print(f"{name:<22} {line}", flush=True)
    failures = {name: outcomes[name] for name in commands if outcomes[name].status != 0}

    print("\nms a step    precision batch    convgen    PyTorch    lead   aim  PyTorch's fastest mode", flush=True)
    machine = "no race ended"
    for done, (name, race) in enumerate(races.items()):
        left = start + options.seconds - time.monotonic()
        share = min(left, 2 * left / (len(races) - done))  # so that one that hangs leaves time for the others
        is_compiled = name in warm_ups and outcomes[name].status == 0
        if name in warm_ups and outcomes[name].status:
            failures[f"{name}, with torch.compile"] = outcomes[name]
        outcome = run([*race, *["--compile"] * is_compiled], time.monotonic() + share)
        print(*race_rows(model_path(name).stem, outcome), sep="\n", flush=True)
        machine = next((result["machine"] for result in outcome.results), machine)
        if outcome.status != 0:
            failures[name] = outcome
    print(f"\n{machine}; {time.monotonic() - start:.0f} s in all")
    for name, outcome in failures.items():
        if lines := (outcome.output + outcome.errors).splitlines():
            print(f"\n{name}:", *lines[-20:], sep="\n  ", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    with plain_failures():
        sys.exit(main())
