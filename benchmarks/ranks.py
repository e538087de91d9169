"""The speed of one-thread MPI ranks, as a share of one process's with as many threads: python -m benchmarks.ranks

Both train through the trainer, at the same total batch, in turns. --threads is also the number of ranks.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import time
from statistics import median

import numpy as np

from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem
from benchmarks.timing import Table
from convgen.util.console import plain_failures

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"


def take_a_turn(path, options):
    """Prints the seconds a step, from the median pass over the samples."""
    problem = Problem.chosen(path, options, distributed=True, batches=8)
    world, passes = problem.model.state.world, []
    with problem.model.trainer(tuple(map(np.concatenate, zip(*problem.batches, strict=True)))) as trainer:
        while len(passes) < 3 or min(world.allgather(sum(passes))) < options.seconds:
            start = time.perf_counter()
            for samples in trainer.slices(trainer.shuffled()):
                trainer.run(samples)
            passes.append(time.perf_counter() - start)
    if world.is_root:
        print(median(passes) / len(problem.batches))


def seconds_a_step(path, options, ranks):
    command = [sys.executable, "-m", __spec__.name, str(path), "--turn", f"--seconds={options.seconds}"]
    command += [f"--threads={options.threads // ranks}", *[f"--batch={options.batch}"] * bool(options.batch)]
    return float(subprocess.check_output([MPIEXEC, "-n", str(ranks), *command], stdin=subprocess.DEVNULL))


def main():
    parser = models_parser(__doc__, rounds=3)
    parser.set_defaults(models=["resnet20"])
    parser.add_argument("--seconds", type=float, default=2, help="the length of a turn")
    parser.add_argument("--turn", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.turn:
        take_a_turn(*chosen_paths(options), options)
        return
    table = Table("milliseconds a step", 1e3)
    for path in chosen_paths(options):
        turns = [
            [seconds_a_step(path, options, ranks) for ranks in (1, options.threads)] for _ in range(options.rounds)
        ]
        alone, shared = map(median, zip(*turns, strict=True))
        times = {f"{options.threads} threads": alone, f"{options.threads} ranks": shared}
        table.add(Problem.chosen(path, options, batches=0).label(), alone / shared, times)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
