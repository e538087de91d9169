"""How much slower two trainers are on the same cores than one alone: python -m benchmarks.sharing [MODEL ...]

Each is a process with all the threads. The ratio is that of the slower one.
"""

import time
from multiprocessing import get_context
from statistics import median

from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem
from benchmarks.processes import in_fresh_processes
from benchmarks.timing import PAUSE, Table
from convgen.util.console import plain_failures

SECONDS = 2  # a turn
PATIENCE = 300  # seconds to wait for the other trainer, which may have failed


def seconds_a_step(step):
    """By the clock and not by a count, so that both trainers stop together."""
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        step()
        steps += 1
    return elapsed / steps


def train(path, options, barrier):
    """In each round one trainer has a turn alone, and then both have one."""
    step = Problem.chosen(path, options).contender().step
    step()
    alone, together = [], []
    for _ in range(options.rounds):
        if barrier.wait() == 0:
            time.sleep(PAUSE)
            alone.append(seconds_a_step(step))
        barrier.wait()
        together.append(seconds_a_step(step))
    return alone, median(together)


def main():
    options = models_parser(__doc__, rounds=3).parse_args()
    table = Table(f"{options.threads} threads each; milliseconds a step", 1e3)
    with get_context("spawn").Manager() as manager:
        for path in chosen_paths(options):
            results = in_fresh_processes(2, train, path, options, manager.Barrier(2, timeout=PATIENCE))
            alone = median(seconds for turns, _ in results for seconds in turns)
            faster, slower = sorted(together for _, together in results)
            label = Problem.chosen(path, options, batches=0).label()
            table.add(label, slower / alone, {"alone": alone, "together": faster, "and": slower})
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
