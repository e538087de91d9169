"""Races one network on the GPU, for benchmarks.gpu, and prints the result as a line of JSON.

Both sides keep their data on the device, and wait for it only at the end of a turn.
"""

import argparse
import itertools
import json

import numpy as np
import pytest
import torch

from benchmarks.contenders import TorchPeer, check_agreement, torch_contenders
from benchmarks.options import model_path
from benchmarks.problem import Problem
from benchmarks.timing import Contender, time_in_turns
from convgen import Error
from convgen.training.console import plain_failures
from tests import emulator

TOLERANCE = 1e-2  # PyTorch multiplies in TF32
WARM_UP_STEPS = 3


class ResidentSteps:
    """Hands the engine many steps in one call, as the trainer does. They gather until a loss or a wait is due."""

    def __init__(self, problem):
        problem.model.load(problem.weights)
        self.learner = problem.model._learner
        task, *data = self.learner.checked(*map(np.concatenate, zip(*problem.batches, strict=True)))
        self.engine = self.learner.engine(task)
        self.samples = self.engine.hold(*data)
        self.pending, self.loss = 0, None

    def step(self):
        self.pending += 1
        return self

    def wait(self):
        learner, batch = self.learner, self.learner.options.batch
        if self.pending:
            order = (learner.steps * batch + np.arange(self.pending * batch)) % len(self.samples)
            controls = learner.controls(np.full(self.pending, learner.settings.optimizer.rate))
            self.loss = self.engine.run(self.samples, order, controls)[-1, 0]
            learner.steps, self.pending = learner.steps + self.pending, 0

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


def peers(problem, compiled):
    """Eager and captured in each layout. `torch.compile` chooses its convolutions' layout for itself."""
    modes = [{"channels_last": layout} for layout in problem.layouts]
    if compiled:
        modes.append({"channels_last": problem.layouts[-1], "compiled": True})
    captured = [graphed(TorchPeer(problem, **mode)) for mode in modes] if problem.device == "cuda" else []
    return [*torch_contenders(problem, compiled=False), *captured]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=3, help="with 0, only compiles and checks the results")
    parser.add_argument("--compile", action="store_true", help="also races torch.compile")
    parser.add_argument("--emulate", action="store_true")
    options = parser.parse_args()
    if options.emulate:
        emulator.install(pytest.MonkeyPatch())
    elif not torch.cuda.is_available():
        raise Error(f"PyTorch {torch.__version__} cannot use the GPU: install a build for CUDA")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")

    problem = Problem(model_path(options.model), "cuda", batch=options.batch)
    if options.emulate:
        problem.device = "cpu"
    steps = ResidentSteps(problem)
    contenders = [Contender("convgen", steps.step, problem.model.predict, steps.wait), *peers(problem, options.compile)]
    check_agreement(problem, contenders, TOLERANCE)
    result = {
        "machine": f"{steps.engine.description}, PyTorch {torch.__version__}",
        "batch": problem.definition.settings.batch,
        "compiled": any("compile" in contender.name for contender in contenders),
        "times": time_in_turns(contenders, options.rounds, seconds=0.2) if options.rounds else {},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    with plain_failures():
        main()
