"""Runs bare graphs on the CPU, and gives their tensors as PyTorch lays them out."""

from dataclasses import replace
from uuid import uuid4

import numpy as np

from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.graph.builder import Builder
from convgen.graph.module import Graph, Module
from convgen.graph.primitives import Stored
from convgen.graph.tensor import Origin, Shape

BUILD = Builder(Origin("layer", kind="test"))


class Bench:
    """Collects operands and expected results, so that many cases cost one build."""

    def __init__(self):
        self.operands, self.expected = {}, {}

    def stored(self, values, shape=None):
        """`values` are channels first, unless a `shape` is given that they already have."""
        values = np.asarray(values)
        tensor = BUILD.tensor(shape or Shape(values.shape[2:], values.shape[1]), Stored(), "operand")
        self.operands[tensor] = values if shape else np.moveaxis(values, 1, -1)
        return tensor

    def expect(self, tensor, values):
        self.expected[tensor] = np.moveaxis(np.asarray(values), 1, -1) if tensor.shape.batched else np.asarray(values)

    def run(self, results, options):
        """Builds afresh, so that whatever plans the caller has forced take effect."""
        stored = {replace(result, op=Stored()): result for result in results}
        request = BuildRequest(Module("bench", {"cases": Graph(writes=stored)}), options)
        request.key = uuid4().hex
        engine = pipeline.load(request, "cpu")
        for tensor, values in self.operands.items():
            engine.write(tensor, values.ravel())
        engine.run(("cases",), order=np.arange(options.batch))
        return [engine.read(tensor) for tensor in stored]

    def check(self, options, rounded=False):
        """Results are whole numbers, so a `rounded` one that is within a tenth has the right terms."""
        for number, (result, values) in enumerate(zip(self.expected, self.run(self.expected, options), strict=True)):
            what = f"result {number}, a {type(result.op).__name__} of {result.shape}"
            np.testing.assert_allclose(values, self.expected[result].ravel(), 0, 0.1 * rounded, err_msg=what)
