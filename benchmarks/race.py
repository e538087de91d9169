"""Races a training step of convgen against PyTorch at its best: python -m benchmarks.race [MODEL ...]

A step is the forward pass, the loss, the backward pass and an update by SGD with momentum, through the public API.
"""

import argparse
import statistics
from pathlib import Path

import torch
from loky import cpu_count

from benchmarks import MODELS, keep_freed_memory
from benchmarks.contenders import Problem, check_agreement, convgen_contender, time_in_turns, torch_contenders
from convgen.training.console import plain_failures

NETWORKS = ("lenet", "mnist_cnn", "signal1d", "vgg8", "resnet20", "mobilenet", "unet", "resnet18")


def model_path(name):
    return Path(name) if name.endswith(".net") else MODELS / f"{name}.net"


def race(problem, peers, *, tolerance=1e-3, rounds=5, seconds=0.5):
    """Seconds a step, by contender. `peers` must not have taken a step yet."""
    contenders = [convgen_contender(problem), *peers]
    check_agreement(problem, contenders, tolerance)
    return time_in_turns(contenders, rounds, seconds)


def lead(times):
    """How many times as fast as the fastest peer convgen is."""
    return min(seconds for name, seconds in times.items() if name != "convgen") / times["convgen"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=NETWORKS, metavar="MODEL", help="a name in models/, or a .net path"
    )
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=cpu_count(only_physical_cores=True))
    parser.add_argument("--batch", type=int, help="default: the model's")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--no-compile", action="store_true", help="leaves out torch.compile, which is slow to start")
    options = parser.parse_args()

    keep_freed_memory()
    torch.set_flush_denormal(True)  # as convgen does; threads that start later inherit it
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.benchmark = True
    print(f"PyTorch {torch.__version__}, {options.target}, {options.threads} threads; milliseconds a step")
    leads = []
    for name in options.models:
        problem = Problem(model_path(name), options.target, options.threads, batch=options.batch)
        peers = torch_contenders(problem, compiled=not options.no_compile)
        tolerance = 1e-3 if options.target == "cpu" else 1e-2  # a GPU multiplies in TF32
        times = race(problem, peers, tolerance=tolerance, rounds=options.rounds)
        leads.append(lead(times))
        each = ", ".join(f"{contender} {seconds * 1e3:.4g}" for contender, seconds in times.items())
        definition = problem.definition
        print(f"{definition.name:<12} batch {definition.settings.batch:<4} {leads[-1]:5.2f}x  {each}", flush=True)
    if len(leads) > 1:
        print(f"{'geometric mean':<23} {statistics.geometric_mean(leads):5.2f}x")


if __name__ == "__main__":
    with plain_failures():
        main()
