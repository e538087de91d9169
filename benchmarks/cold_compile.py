"""Seconds to the end of the first step, against torch.compile: python -m benchmarks.cold_compile [MODEL ...]

Each side has a fresh process and empty caches. PyTorch's clock starts once it is imported.
"""

import os
import time
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem
from benchmarks.processes import in_fresh_process
from benchmarks.timing import Table, lead
from convgen.util.console import plain_failures

# torch.compile keeps precompiled headers in the folder for temporary files.
CACHES = ("CONVGEN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


def convgen_seconds(path, options):
    start = time.perf_counter()
    Problem.chosen(path, options, batches=1).contender().step()
    return time.perf_counter() - start


def torch_seconds(path, options):
    from benchmarks.contenders import TorchPeer, prepare_torch

    prepare_torch(options.threads)
    peer = TorchPeer(Problem.chosen(path, options, batches=1), compiled=True)
    start = time.perf_counter()
    peer.contender().step()
    return time.perf_counter() - start


def main():
    options = models_parser(__doc__).parse_args()
    table = Table(f"{options.threads} threads; seconds")
    for path in chosen_paths(options):
        times = {}
        for name, measure in (("convgen", convgen_seconds), ("torch.compile", torch_seconds)):
            with TemporaryDirectory() as folder, patch.dict(os.environ, dict.fromkeys(CACHES, folder)):
                times[name] = in_fresh_process(measure, path, options)
        table.add(Problem.chosen(path, options, batches=0).label(), lead(times), times)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
