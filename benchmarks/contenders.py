"""One training problem, and the ways to take a step on it."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import convgen
from tests.oracle import Twin, torch_loss, torch_optimizer

OPTIMIZER = "sgd lr=0.01 momentum=0.9"
BATCHES = 16  # in turn, so that no contender works from a cached input
UPDATE_SLACK = 50  # times the tolerance: PyTorch's own float32 updates are up to 3% off the float64 ones
PAUSE = 0.25  # seconds: longer than any thread pool spins before it sleeps


class Problem:
    """A model with its first weights, and batches of random real values. `settings` go to `convgen.compile`."""

    def __init__(self, path, target="cpu", threads=None, **settings):
        self.model = convgen.compile(path, target=target, threads=threads, **{"optimizer": OPTIMIZER, **settings})
        self.definition, self.weights = self.model.definition, self.model.tensors()
        self.device = torch.device(self.model.target)
        self.loss = self.definition.loss_for(None)
        random, batch = np.random.default_rng(0), self.definition.settings.batch

        def targets():
            shape = (batch, *self.loss.target_shape)
            if self.loss.takes_classes:
                return random.integers(self.definition.output_shape[0], size=shape)
            return random.random(shape, np.float32)

        shape = (batch, *self.definition.input_shape)
        self.batches = [(random.standard_normal(shape, np.float32), targets()) for _ in range(BATCHES)]


@dataclass
class Contender:
    """`step` trains on the next batch and gives its loss. `wait` returns once all steps have really ended."""

    name: str
    step: Callable[[], object]
    predict: Callable[[np.ndarray], np.ndarray]
    wait: Callable[[], object] = lambda: None


def convgen_contender(problem):
    model, batches = problem.model, itertools.cycle(problem.batches)
    model.load(problem.weights)
    return Contender("convgen", lambda: model.step(*next(batches)), model.predict)


class TorchPeer:
    """PyTorch on the problem's device, where its data already lies. `switch` is "fused" or "foreach"."""

    def __init__(self, problem, *, channels_last=False, compiled=False, switch="fused"):
        self.name = ("compile" if compiled else "eager") + (" channels-last" if channels_last else "")
        self.device, self.clip = problem.device, problem.definition.settings.clip
        self.layout = torch.channels_last if channels_last else torch.preserve_format
        self.twin = Twin(problem.definition, problem.weights).to(self.device, memory_format=self.layout)
        self.optimizer = torch_optimizer(problem.definition.settings, self.twin.parameters(), **{switch: True})
        self.batches = [[torch.from_numpy(part).to(self.device) for part in batch] for batch in problem.batches]
        measure = torch_loss(problem.loss)

        def loss(x, y):
            return measure(self.twin, x.to(memory_format=self.layout), y)

        self.loss = torch.compile(loss, dynamic=False, fullgraph=True) if compiled else loss

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.twin.parameters(), self.clip)
        self.optimizer.step()
        return loss.detach()

    def predict(self, x):
        with torch.no_grad():
            output = self.twin.eval()(torch.from_numpy(x).to(self.device))
        self.twin.train()
        return output.cpu().numpy()

    def contender(self):
        batches = itertools.cycle(self.batches)
        wait = getattr(torch, self.device.type).synchronize
        return Contender(self.name, lambda: self.step(*next(batches)), self.predict, wait)


def torch_contenders(problem, *, compiled=True):
    """Eager in each layout, and `torch.compile` in the faster one, all with the faster kind of optimiser."""
    torch.compiler.reset()
    switch = min(("fused", "foreach"), key=lambda switch: _update_seconds(problem, switch))
    layouts = [False, True] if len(problem.definition.input_shape) == 3 else [False]
    modes = [{"channels_last": layout, "switch": switch} for layout in layouts]
    if compiled:
        best = min(modes, key=lambda mode: _trial(TorchPeer(problem, **mode).contender()))
        modes.append({**best, "compiled": True})
    return [TorchPeer(problem, **mode).contender() for mode in modes]


def check_agreement(problem, contenders, tolerance=1e-3):
    """Fresh contenders, convgen first, must predict alike and, unless dropout makes them differ, step alike.

    Only the first step can be compared: in float32, a deep network's losses soon part even between PyTorch's modes.
    """

    def compare(what, values, expected, allowed):
        error = np.linalg.norm(values - expected) / np.linalg.norm(expected)
        if not error <= allowed:
            raise AssertionError(f"{what} differ by {error:.1e}")

    def update(tensors):
        return np.concatenate([(tensors[name] - problem.weights[name]).ravel() for name in problem.model.parameters()])

    has_dropout = any(layer.kind == "dropout" for layer in problem.definition.layers)
    (outputs, loss), *others = [(each.predict(problem.batches[0][0]), float(each.step())) for each in contenders]
    for peer, (peer_outputs, peer_loss) in zip(contenders[1:], others, strict=True):
        compare(f"the predictions of convgen and {peer.name}", outputs, peer_outputs, tolerance)
        if not has_dropout:
            compare(f"the losses of convgen and {peer.name}", loss, peer_loss, tolerance)
    if not has_dropout:
        eager = TorchPeer(problem)
        eager.step(*eager.batches[0])
        expected = update({name: tensor.numpy(force=True) for name, tensor in eager.twin.tensors().items()})
        compare(
            "the updates of convgen and PyTorch", update(problem.model.tensors()), expected, UPDATE_SLACK * tolerance
        )


def time_in_turns(contenders, rounds=5, seconds=0.5):
    """Each contender's seconds a step: the median of its turns."""
    counts = [max(1, round(seconds / _trial(contender))) for contender in contenders]
    turns = {contender.name: [] for contender in contenders}
    for _ in range(rounds):
        for contender, count in zip(contenders, counts, strict=True):
            time.sleep(PAUSE)
            turns[contender.name].append(_seconds_a_step(contender, count))
    return {name: statistics.median(times) for name, times in turns.items()}


def _seconds_a_step(contender, count):
    contender.step()  # wakes its threads and refills the caches
    contender.wait()
    start = time.perf_counter()
    for _ in range(count):
        contender.step()
    contender.wait()
    return (time.perf_counter() - start) / count


def _trial(contender):
    return _seconds_a_step(contender, max(1, round(0.1 / _seconds_a_step(contender, 1))))


def _update_seconds(problem, switch):
    peer = TorchPeer(problem, switch=switch)
    peer.step(*peer.batches[0])
    return _trial(Contender(switch, peer.optimizer.step, peer.predict, peer.contender().wait))
