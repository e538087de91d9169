"""Races one network on the GPU, for benchmarks.gpu, and prints a line of JSON for each precision.

Both sides keep their data on the device, and wait for it only at the end of a turn.
"""

import argparse
import itertools
import json

import numpy as np
import torch

from benchmarks.contenders import TorchPeer, check_agreement
from benchmarks.gpu import PRECISIONS, add_emulation, choose_gpu
from benchmarks.options import model_path
from benchmarks.problem import Problem
from benchmarks.timing import Contender, time_in_turns
from convgen import Error
from convgen.graph.training import TRAINING_STEP
from convgen.util.console import plain_failures

TOLERANCES = {"auto": 1e-2, "bfloat16": 5e-2}  # both sides round their factors, to 11 bits or to 8
WARM_UP_STEPS = 3


class ResidentSteps:
    """Hands the engine many steps in one call, as the trainer does. They gather until a loss or a wait is due."""

    def __init__(self, problem):
        problem.model.load(problem.weights)
        self.state = problem.model.state
        task, *data = self.state.checked(*map(np.concatenate, zip(*problem.batches, strict=True)))
        self.engine = self.state.engine(task)
        self.samples = self.state.variables.hold(self.engine, *data)
        self.pending, self.loss = 0, None

    def step(self):
        self.pending += 1
        return self

    def wait(self):
        state, batch = self.state, self.state.options.batch
        if self.pending:
            order = (state.steps * batch + np.arange(self.pending * batch)) % len(self.samples)
            step_inputs = state.begin_steps(np.full(self.pending, state.settings.optimizer.rate), augmenting=False)
            self.loss, self.pending = self.engine.run(TRAINING_STEP, self.samples, step_inputs, order)["loss"][-1], 0

    def __float__(self):
        self.wait()
        return float(self.loss)


def graphed(peer):
    """The peer's whole step as one CUDA graph. Capture needs steps before it, which are then undone."""
    weights = {name: tensor.clone() for name, tensor in peer.twin.state_dict().items()}
    x, y = (part.clone() for part in peer.batches[0])
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            peer.step(x, y)
    peer.optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss = peer.step(x, y)
    torch.cuda.synchronize()
    peer.twin.load_state_dict(weights)
    for state in peer.optimizer.state.values():
        state["momentum_buffer"].zero_()
    batches = itertools.cycle(peer.batches)

    def step():
        for fixed, part in zip((x, y), next(batches), strict=True):
            fixed.copy_(part)
        graph.replay()
        return loss

    return Contender(f"{peer.name} graph", step, peer.predict, torch.cuda.synchronize)


def peers(problem, precision, compiled):
    """Captured in each layout, and eager in the last. `torch.compile` chooses its convolutions' layout for itself."""

    def peer(channels_last, compiled=False):
        made = TorchPeer(problem, channels_last=channels_last, compiled=compiled)
        if precision == "bfloat16":  # a graph cannot use autocast's cache of weights
            made.loss = torch.autocast(problem.device, torch.bfloat16, cache_enabled=False)(made.loss)
        return made

    last = problem.layouts[-1]
    wanted = [*map(peer, problem.layouts), *([peer(last, compiled=True)] if compiled else [])]
    if problem.device != "cuda":
        return [each.contender() for each in wanted]
    return [peer(last).contender(), *map(graphed, wanted)]


def race(options, precision):
    torch.compiler.reset()
    problem = Problem(model_path(options.model), "cuda", batch=options.batch, precision=precision)
    if options.emulate:
        problem.device = "cpu"
    steps = ResidentSteps(problem)
    ours = Contender("convgen", steps.step, problem.model.predict, steps.wait)
    contenders = [ours, *peers(problem, precision, options.compile)]
    check_agreement(problem, contenders, TOLERANCES[precision])
    return {
        "machine": f"{steps.engine.description}, PyTorch {torch.__version__}",
        "precision": precision,
        "batch": problem.definition.settings.batch,
        "compiled": options.compile,
        "times": time_in_turns(contenders, options.rounds, seconds=0.15, pause=0.02) if options.rounds else {},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=3, help="with 0, only compiles and checks the results")
    parser.add_argument("--compile", action="store_true", help="also races torch.compile")
    add_emulation(parser)
    options = parser.parse_args()
    choose_gpu(options)
    if not options.emulate and not torch.cuda.is_available():
        raise Error(f"PyTorch {torch.__version__} cannot use the GPU: install a build for CUDA")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    for precision in PRECISIONS:
        print(json.dumps(race(options, precision)), flush=True)


if __name__ == "__main__":
    with plain_failures():
        main()
