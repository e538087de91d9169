"""What a user waits for, with LeNet on MNIST: python -m benchmarks.cold_start DATA

Times whole processes from outside. Each figure is the median over the seeds.
"""

import math
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import MODELS
from benchmarks.options import new_parser
from benchmarks.processes import peak_megabytes

GOAL = 99.0  # per cent
RACE_EPOCHS, ACCURACY_EPOCHS = 6, 10
_VALIDATED = re.compile(r"validation [^;\n]*?accuracy ([\d.]+)%")


@dataclass
class Watched:
    """Times are in seconds since the process was started."""

    first_step: float = math.inf
    accuracies: list[tuple[float, float]] = field(default_factory=list)  # each epoch's time and test accuracy
    total: float = 0
    megabytes: float = 0  # the peak of the process or, if larger, of a compiler that it ran

    @property
    def to_goal(self):
        return min((seconds for seconds, accuracy in self.accuracies if accuracy >= GOAL), default=math.inf)


def watch(arguments, folder):
    """Runs Python in `folder`, which also has the build cache."""
    environment = {**os.environ, "CONVGEN_CACHE": str(Path(folder, "cache")), "PYTHONPATH": str(MODELS.parent)}
    command, watched, output, start = [sys.executable, *map(str, arguments)], Watched(), "", time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        while piece := run.stdout.read1():
            now = time.perf_counter() - start
            output += piece.decode(errors="replace")
            if "samples to train on" in output:  # printed just before the first step
                watched.first_step = min(watched.first_step, now)
            watched.accuracies += [(now, float(new)) for new in _VALIDATED.findall(output)[len(watched.accuracies) :]]
        _, status, usage = os.wait4(run.pid, 0)
    watched.total = time.perf_counter() - start
    watched.megabytes = peak_megabytes(usage)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return watched


def show(title, values, unit, decimals=2):
    each = ", ".join(f"{value:.{decimals}f}" for value in values)
    print(f"{title:<58} {median(values):7.{decimals}f} {unit:<2}  ({each})", flush=True)


def main():
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder with MNIST's four IDX files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--no-torch", action="store_true", help="leaves out the PyTorch script")
    options = parser.parse_args()
    lenet = [MODELS / "lenet.net", "--target=cpu", f"--threads={options.threads}"]

    compiles, colds, warms, retrains, peers = [], [], [], [], []
    for seed in options.seeds:
        shared = [f"--data={options.data.absolute()}", f"--seed={seed}", f"--threads={options.threads}"]
        with TemporaryDirectory() as folder:
            compiles.append(watch(["-m", "convgen", "compile", *lenet], folder))
            warms.append(watch(["build/lenet/train.py", *shared, f"--epochs={ACCURACY_EPOCHS}"], folder))
        with TemporaryDirectory() as folder:
            colds.append(watch(["-m", "convgen", "train", *lenet, *shared, f"--epochs={RACE_EPOCHS}"], folder))
            retrains.append(watch(["-m", "convgen", "train", *lenet, *shared, "--epochs=1"], folder))
            if not options.no_torch:
                peers.append(watch(["-m", "benchmarks.torch_lenet", *shared, f"--epochs={RACE_EPOCHS}"], folder))

    show(f"test accuracy after {ACCURACY_EPOCHS} epochs", [run.accuracies[-1][1] for run in warms], "%")
    show("convgen compile, empty cache", [run.total for run in compiles], "s")
    show("train.py, warm, to its first step", [run.first_step for run in warms], "s")
    show("convgen train, warm, to its first step", [run.first_step for run in retrains], "s")
    show("train.py, peak memory", [run.megabytes for run in warms], "MB", 0)
    for name, runs in (("convgen train, empty cache", colds), ("PyTorch script", peers)):
        if runs:
            show(f"{name}, to {GOAL}% on a {RACE_EPOCHS}-epoch schedule", [run.to_goal for run in runs], "s")
            show(f"{name}, all {RACE_EPOCHS} epochs", [run.total for run in runs], "s")
            show(f"{name}, peak memory", [run.megabytes for run in runs], "MB", 0)
    if peers:
        ratio = median(run.to_goal for run in peers) / median(run.to_goal for run in colds)
        print(f"convgen reaches {GOAL}% {ratio:.1f} times as soon" if 0 < ratio < math.inf else f"{GOAL}% was missed")


if __name__ == "__main__":
    main()
