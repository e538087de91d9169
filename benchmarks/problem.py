"""One training problem, and convgen's way to take a step on it. Nothing here imports PyTorch."""

import itertools
from functools import cached_property

import numpy as np

import convgen
from benchmarks.timing import Contender
from convgen.graph.network import Kind
from convgen.graph.primitives import Conv
from convgen.graph.tensor import ancestry

OPTIMIZER = "sgd lr=0.01 momentum=0.9"
BATCHES = 16  # in turn, so that no contender works from a cached input


class Problem:
    """A model, and batches of random real values. `settings` go to `convgen.compile`."""

    def __init__(self, path, target="cpu", threads=None, batches=BATCHES, **settings):
        self.model = convgen.compile(path, target=target, threads=threads, **{"optimizer": OPTIMIZER, **settings})
        self.definition, self.device = self.model.definition, self.model.target
        self.batch, self.loss = self.definition.settings.batch, self.definition.loss_for(None)
        self.layouts = [False, True] if len(self.definition.input_shape) > 2 else [False]  # is it channels-last?
        random = np.random.default_rng(0)

        def targets():
            shape = (self.batch, *self.loss.target_shape)
            if self.loss.takes_classes:
                return random.integers(self.definition.output_shape[0], size=shape)
            return random.random(shape, np.float32)

        shape = (self.batch, *self.definition.input_shape)
        self.batches = [(random.standard_normal(shape, np.float32), targets()) for _ in range(batches)]

    @classmethod
    def chosen(cls, path, options, **changes):
        """With the threads and the batch of a command line."""
        return cls(path, **{"threads": options.threads, "batch": options.batch} | changes)

    @cached_property
    def weights(self):
        """Those that every contender starts from: the model's, when this is first asked."""
        return self.model.tensors()

    def label(self, samples=None):
        return f"{self.definition.name:<15} batch {samples or self.batch}"

    def contender(self, name="convgen"):
        batches = itertools.cycle(self.batches)
        return Contender(name, lambda: self.model.step(*next(batches)), self.model.predict)

    def step_flops(self):
        """Of the convolutions and dense layers, by the direct method, in each pass that training needs."""
        network = self.definition.network(self.loss)
        with_gradient = {variable.tensor for variable in network.variables if variable.kind is Kind.TRAINABLE}
        flops = 0
        for tensor in ancestry(network.outputs.values()):
            gradients = len(with_gradient.intersection(tensor.sources))
            if gradients:
                with_gradient.add(tensor)
            if isinstance(op := tensor.op, Conv):
                flops += (1 + gradients) * 2 * op.weights.shape.size * op.window.positions
        return flops * self.batch


def assert_agree(what, values, expected, allowed):
    error = np.linalg.norm(values - expected) / np.linalg.norm(expected)
    if not error <= allowed:
        raise AssertionError(f"{what} differ by {error:.1e}")
