"""Peak memory of a training process, against PyTorch's: python -m benchmarks.memory [MODEL ...]

Each process takes a few steps, and convgen's build is in the cache. PyTorch runs as it is smallest: eagerly, in
either layout, with an allocator that hands memory back.
"""

import resource
import sys

from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem
from benchmarks.processes import in_fresh_process, peak_megabytes
from benchmarks.timing import Table, lead
from convgen.util.console import plain_failures

STEPS = 4


def peak_after_steps(contender):
    for _ in range(STEPS):
        contender.step()
    return {contender.name: peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))}


def convgen_peak(path, options):
    peak = peak_after_steps(Problem.chosen(path, options, batches=1).contender())
    assert "torch" not in sys.modules
    return peak


def torch_peak(path, options, channels_last):
    from benchmarks.contenders import TorchPeer, prepare_torch

    prepare_torch(options.threads)
    peer = TorchPeer(Problem.chosen(path, options, batches=1), channels_last=channels_last)
    return peak_after_steps(peer.contender())


def describe(path, options):
    """Also fills the build cache."""
    problem = Problem.chosen(path, options, batches=1)
    problem.contender().step()
    return problem.label(), problem.layouts


def main():
    options = models_parser(__doc__).parse_args()
    table = Table(f"{options.threads} threads; megabytes resident at the peak")
    for path in chosen_paths(options):
        # A child's peak starts from its parent's, so this process does none of the work.
        label, layouts = in_fresh_process(describe, path, options)
        peaks = in_fresh_process(convgen_peak, path, options)
        for channels_last in layouts:
            peaks |= in_fresh_process(torch_peak, path, options, channels_last)
        table.add(label, lead(peaks), peaks)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
