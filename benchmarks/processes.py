"""Runs measurements in fresh processes, which import only what they use."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def in_fresh_processes(count, function, *arguments):
    """What `function` gives in each of `count` processes that run at once."""
    with ProcessPoolExecutor(count, get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = [pool.submit(function, *arguments) for _ in range(count)]
        return [future.result() for future in futures]


def in_fresh_process(function, *arguments):
    return in_fresh_processes(1, function, *arguments)[0]


def peak_megabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
