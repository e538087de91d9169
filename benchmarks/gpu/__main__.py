"""Everything that needs a GPU, the most telling first: python -m benchmarks.gpu

It needs no network, writes each result to a file as it comes, and goes on after a part that fails or runs late.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import AIMS, BATCHES, PRECISIONS, add_emulation
from benchmarks.gpu.jobs import Job, module
from benchmarks.timing import lead

# Each part's weight in sharing out the time that is left. What one does not use goes to those after it.
SHARES = {"self-check": 3, "mnist": 4, "races": 75, "tests": 18, "sanitizer": 10, "scaling": 10, "plans": 10}
TURN_SECONDS = 4  # that a race needs the GPU to itself
COMPILE_SHARE = 0.92  # of the time before the turns, after which a race goes on without torch.compile
SANITIZED = ("lenet", "signal1d", "inverted", "segmenter", "bottleneck")
ALL_CASES = ("-m", "slow or not slow")
SANITIZED_PLANS = "whole_slices or 64_bit_offsets or (wgmma and 128x128x32)"  # tiles that small batches never choose
PLANS = "tests/backends/cuda/test_cuda_plans.py"
MANY_CORES = 4
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Parts:
    """Each public method is a part, and takes its deadline."""

    def __init__(self, options):
        self.options, self.flags, self.has_failed = options, ["--emulate"] * options.emulate, False
        self.sizes = [f"--batch={options.batch}"] * bool(options.batch)
        options.results.mkdir(parents=True, exist_ok=True)

    def self_check(self, deadline):
        self._run({"self-check": module("benchmarks.gpu.self_check", *self.flags)}, deadline)

    def mnist(self, deadline):
        self._run({"lenet on MNIST": module("benchmarks.gpu.mnist", self.options.mnist, *self.flags)}, deadline)

    def races(self, deadline):
        """As many as there are cores compile at once. Then each in turn has the machine to itself."""
        self.say("\nms a step    precision batch    convgen    PyTorch    lead   aim  PyTorch's fastest mode")
        races = [(name, precision) for name in self.options.models for precision in PRECISIONS]
        while races:
            group, races, now = races[:CORES], races[CORES:], time.monotonic()
            seconds = (deadline - now) * len(group) / (len(group) + len(races)) - TURN_SECONDS * len(group)
            flags = ["--wait", *[f"--compile-until={time.time() + COMPILE_SHARE * seconds}"] * self.options.compile]
            jobs = [Job([*self._race(*race), *flags]) for race in group]
            for job in jobs:
                job.wait_until_ready(now + seconds)
            for (name, precision), job in zip(group, jobs, strict=True):
                outcome = job.finish(time.monotonic() + 20 * TURN_SECONDS)
                self._append("races.jsonl", *map(json.dumps, outcome.results))
                self._report(race_row(Path(name).stem, precision, outcome), outcome)
        self.say("")

    def tests(self, deadline):
        pytest = module("pytest", "-q", "--tb=short", "-k", "cuda-emulated" if self.options.emulate else "cuda-gpu")
        pytest += [f"--numprocesses={CORES}", *ALL_CASES]
        self._run({"tests": [*pytest, "tests/backends/cuda", "tests/language/test_layers.py"]}, deadline)
        self._run({"without megakernels": [*pytest, "--no-megakernels", "tests/language/test_layers.py"]}, deadline)

    def sanitizer(self, deadline):
        if self.options.emulate:  # the emulator watches for itself
            self._run(
                {"steps": module("benchmarks.gpu.steps", *self.options.models, "--batch=4", "--emulate")}, deadline
            )
        elif sanitizer := shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin"):
            steps = module("benchmarks.gpu.steps", *SANITIZED, "--batch=4")
            tiles, commands = module("pytest", "-q", "--tb=line", *ALL_CASES, PLANS, "-k", SANITIZED_PLANS), {}
            for tool in ("memcheck", "racecheck", "synccheck"):
                # Libraries probe the driver with calls that may fail. One of ours that fails raises an error anyway.
                watched = [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
                commands |= {f"{tool}: models": [*watched, *steps], f"{tool}: tiles": [*watched, *tiles]}
            self._run(commands, deadline)
        else:
            self.say("compute-sanitizer is not installed")

    def scaling(self, deadline):
        if CORES < MANY_CORES:
            self.say(f"the CPU target's scaling is not measured on {CORES} cores")
            return
        command = module(
            "benchmarks.scaling", *self.options.models, "--only=measured", "--rounds=2", "--seconds=0.1", *self.sizes
        )
        self.say(Job(command, self.options.results / "scaling.txt").finish(deadline).output)

    def plans(self, deadline):
        command = module("benchmarks.gpu.plans", *self.options.models, *self.sizes, *self.flags)
        outcome = Job(command, self.options.results / "plans.jsonl").finish(deadline)
        ending = {0: "that is all", None: "then the time was up"}.get(outcome.status, "then it failed")
        self._report(f"{len(outcome.results)} plans timed; {ending}", outcome, may_be_late=True)

    def say(self, text):
        print(text, flush=True)
        self._append("report.txt", text)

    def _race(self, name, precision):
        batch = self.options.batch or BATCHES.get(name)
        flags = [*self.flags, *[f"--batch={batch}"] * bool(batch)]
        return module(
            "benchmarks.gpu.race", Path(name).absolute() if name.endswith(".net") else name, precision, *flags
        )

    def _run(self, commands, deadline):
        for name, job in [(name, Job(command)) for name, command in commands.items()]:
            outcome = job.finish(deadline)
            self._report(f"{name:<22} {outcome.last_line}", outcome)

    def _report(self, row, outcome, may_be_late=False):
        self.say(row)
        if outcome.status or (outcome.status is None and not may_be_late):
            self.has_failed = True
            self._append("failures.txt", row, outcome.output, outcome.errors)

    def _append(self, name, *lines):
        with (self.options.results / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


def race_row(name, precision, outcome):
    if not outcome.results:
        return f"{name:<12} {precision:<9} {outcome.last_line}"
    (result,) = outcome.results
    times = result["times"]
    peer = min((contender for contender in times if contender != "convgen"), key=times.get)
    figures = f"{times['convgen'] * 1e3:>10.4g} {times[peer] * 1e3:>10.4g} {lead(times):>6.2f}x"
    aim = f"{AIMS[name]}x" if name in AIMS else ""
    remark = "" if any(contender.startswith("compile") for contender in times) else " (torch.compile did not run)"
    remark += f"; WRONG: {result['disagreement']}" if outcome.status else ""
    return f"{name:<12} {precision:<9} {result['batch']:>5} {figures} {aim:>5}  {peer}, {PRECISIONS[precision]}{remark}"


def use_wheels(wheels, folder):
    """For the jobs. The machine's own packages stay as they are."""
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run(module("pip", *install, *sorted(wheels.glob("*.whl"))), check=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(AIMS), metavar="MODEL", help="a name in models/, or a path")
    parser.add_argument("--seconds", type=float, default=570, help="the budget for the whole run")
    parser.add_argument("--batch", type=int, help="default: each model's, but 256 for vgg8 and resnet18")
    parser.add_argument("--mnist", default="mnist", help="its folder, on a machine that cannot download it")
    parser.add_argument("--wheels", type=Path, help="a folder of the packages that the machine lacks")
    parser.add_argument("--results", type=Path, default=Path("runs/gpu"), help="the folder for the results")
    parser.add_argument("--parts", nargs="+", default=list(SHARES), choices=SHARES)
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leaves out torch.compile")
    add_emulation(parser)
    return parser.parse_args()


def main():
    options, start = parse_options(), time.monotonic()
    options.mnist = Path(options.mnist).absolute() if Path(options.mnist).exists() else options.mnist
    parts = Parts(options)
    if options.emulate:
        parts.say("A rehearsal on the emulator and the CPU: these times say nothing about a GPU.")
    with tempfile.TemporaryDirectory() as packages:
        if options.wheels:
            use_wheels(options.wheels, packages)
        for place, name in enumerate(options.parts):
            share, now = SHARES[name] / sum(map(SHARES.get, options.parts[place:])), time.monotonic()
            getattr(parts, name.replace("-", "_"))(now + share * (start + options.seconds - now))
    parts.say(f"\n{time.monotonic() - start:.0f} s in all. The results are in {options.results}.")
    return int(parts.has_failed)


if __name__ == "__main__":
    sys.exit(main())
