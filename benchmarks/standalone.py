"""Exported C against model.predict, on one thread: python -m benchmarks.standalone [MODEL ...]

Each row is for one export, which predicts that many samples at once. It is built by its own Makefile.
"""

import ctypes
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem, assert_agree
from benchmarks.timing import Contender, Table, time_in_turns
from convgen.runtime.cpu_engine import page_aligned_zeros
from convgen.util.console import plain_failures


def built(exported):
    """The export's predict function."""
    objects = [f"{exported.prefix}.o", f"{exported.prefix}_weights.o"]
    subprocess.run(["make", "-s", "CFLAGS=-fPIC", *objects], cwd=exported.folder, check=True)
    subprocess.run(["cc", "-shared", *objects, "-lm", "-o", "model.so"], cwd=exported.folder, check=True)
    function = getattr(ctypes.CDLL(str(exported.folder / "model.so")), f"{exported.prefix}_predict")
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return function


def race(problem, samples, options, folder):
    start = time.perf_counter()
    exported = problem.model.export(folder, "c", cpu=options.cpu, batch=samples)
    written = time.perf_counter()
    predict = built(exported)
    remark = (
        f"; export {written - start:.1f} s, make {time.perf_counter() - written:.1f} s,"
        f" weights {exported.weight_bytes / 1e3:,.0f} kB, arena {exported.arena_bytes / 1e3:,.0f} kB"
    )
    x = problem.batches[0][0][:samples]
    expected = problem.model.predict(x)
    arena, outputs = page_aligned_zeros(exported.arena_bytes, np.uint8), np.empty_like(expected)
    arguments = arena.ctypes.data, x.ctypes.data, samples, outputs.ctypes.data
    predict(*arguments)
    assert_agree("the predictions of C and Python", outputs, expected, 1e-4)
    steps = {"C": lambda: predict(*arguments), "Python": lambda: problem.model.predict(x)}
    return time_in_turns([Contender(name, step, None) for name, step in steps.items()], options.rounds, 0.1), remark


def main():
    parser = models_parser(__doc__, rounds=5)
    parser.add_argument("--cpu", help="what to plan the export for; default: native")
    options = parser.parse_args()
    table = Table("1 thread; milliseconds a call", 1e3)
    for path in chosen_paths(options):
        problem = Problem.chosen(path, options, threads=1, batches=1)
        for samples in sorted({1, problem.batch}):
            with TemporaryDirectory() as folder:
                times, remark = race(problem, samples, options, Path(folder))
            table.add(problem.label(samples), times["Python"] / times["C"], times, remark)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
