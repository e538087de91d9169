"""Runs bare contractions on a target, in all three passes, and compares them exactly on small integers.

All the cases of one call share a program, so they cost one build.
"""

from dataclasses import dataclass, replace
from uuid import uuid4

import numpy as np
import torch

from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.graph.alignment import aligned
from convgen.graph.builder import Builder
from convgen.graph.geometry import Axis, Window, output_size
from convgen.graph.module import Graph, Module
from convgen.graph.primitives import Over, PoolGather, Stored, WeightGradient
from convgen.graph.tensor import SCALAR, Origin, Shape, per_channel
from convgen.runtime.engine import BuildOptions


@dataclass(frozen=True)
class Case:
    """Pairs are (rows, columns); `pad` is (top, bottom, left, right).

    With `pool`, a (size, stride, padding), the gradient comes back through the indices of such a max-pool.
    """

    channels: int
    filters: int
    size: tuple = (1, 1)
    kernel: tuple = (1, 1)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    pad: tuple = (0, 0, 0, 0)
    groups: int = 1
    pool: tuple | None = None

    @property
    def window(self):
        axes = []
        for i in range(2):
            size, kernel, stride, dilation = self.size[i], self.kernel[i], self.stride[i], self.dilation[i]
            windows = output_size(size, kernel, stride, dilation, sum(self.pad[2 * i : 2 * i + 2]))
            axes.append(Axis(size, windows, kernel, stride, dilation, self.pad[2 * i]))
        return Window(tuple(axes))

    @property
    def pool_window(self):
        size, stride, pad = self.pool
        cells = [axis.windows for axis in self.window.axes_in(len(self.size))]
        return Window(tuple(Axis(n, output_size(n, size, stride, 1, 2 * pad), size, stride, 1, pad) for n in cells))


def _pooled(out, size, stride, pad):
    pooled, cells = torch.nn.functional.max_pool2d(out, size, stride, pad, return_indices=True)
    top, left = (torch.arange(n) * stride - pad for n in pooled.shape[2:])
    width = out.shape[3]
    return pooled, {"indices": (cells // width - top[:, None]) * size + cells % width - left}


def _expected(case, samples, random):
    """Operands and results by role, in the layouts of the graph's tensors."""

    def integers(*shape):
        return torch.tensor(random.integers(-2, 3, shape), dtype=torch.float64, requires_grad=True)

    image = integers(samples, case.channels, *case.size)
    weight = integers(case.filters, case.channels // case.groups, *case.kernel)
    bias = integers(case.filters)
    padded = torch.nn.functional.pad(image, (*case.pad[2:], *case.pad[:2]))
    out = torch.nn.functional.conv2d(padded, weight, bias, case.stride, 0, case.dilation, case.groups)
    last, maps = _pooled(out, *case.pool) if case.pool else (out, {})
    gradient = integers(*last.shape)
    last.backward(gradient)
    maps |= {"image": image, "gradient": gradient, "out": out, "in_grad": image.grad}
    values = {role: tensor.permute(0, 2, 3, 1) for role, tensor in maps.items()}
    values |= {"weight": weight.permute(2, 3, 1, 0), "weight_grad": weight.grad.permute(2, 3, 1, 0)}
    values |= {"bias": bias, "sum": out.sum((0, 2, 3))}
    return {role: tensor.detach().numpy().ravel() for role, tensor in values.items()}


def _graph(case, name):
    """Stored operands, and results. The forward pass has an epilogue that loads, stores and sums."""
    builder, window = Builder(Origin(name, kind="conv")), case.window
    shapes = {
        "image": Shape(tuple(case.size), case.channels),
        "gradient": Shape(window.result, case.filters),
        "weight": Shape((window.taps, case.channels // case.groups), case.filters, batched=False),
        "bias": per_channel(case.filters),
    }
    image, gradient, weight, bias = (builder.tensor(shape, Stored(), role) for role, shape in shapes.items())
    operands = [image, gradient, weight, bias]
    if case.pool:
        pool = case.pool_window
        small = Shape(pool.result, case.filters)
        pooled, indices = (builder.tensor(small, Stored(), role) for role in ("gradient", "indices"))
        operands[1:2] = pooled, indices
        gradient = builder.tensor(gradient.shape, PoolGather(pooled, indices, pool, transposed=True), "scattered")
    out = builder.map(builder.conv(image, weight, window, case.groups, role="product") + bias)
    results = [
        out,
        builder.sum(out, Over.BATCH),
        builder.conv(gradient, weight, window, case.groups, transposed=True, role="in_grad"),
        builder.tensor(weight.shape, WeightGradient(image, gradient, window, case.groups), "weight_grad"),
    ]
    return operands, results


def check_contractions(cases, target, options=BuildOptions(batch=3), sample_counts=None, rounded=False):  # noqa: B008
    """Builds afresh, so that whatever plans the caller has forced take effect. Winograd needs `rounded`."""
    graphs = [_graph(case, f"case{number}") for number, case in enumerate(cases)]
    stored = {result: replace(result, op=Stored()) for _, results in graphs for result in results}
    parts = (*(tensor for operands, _ in graphs for tensor in operands), *stored.values())
    everything = Builder(Origin("all")).tensor(SCALAR, Stored())
    passes = Graph(writes={tensor: result for result, tensor in stored.items()})
    request = BuildRequest(Module("contractions", {"passes": passes}, {everything: parts}), options)
    request.key = uuid4().hex
    engine = pipeline.load(request, target)

    random = np.random.default_rng(0)
    for samples in sample_counts or (options.batch, 1):
        engine.write(everything, np.full_like(engine.read(everything), np.nan))
        expected = [_expected(case, samples, random) for case in cases]
        for (operands, _), values in zip(graphs, expected, strict=True):
            for tensor in operands:
                engine.write(tensor, values[tensor.role])
        engine.run(("passes",), order=np.arange(samples))
        state = engine.read(everything)
        for case, (_, results), values in zip(cases, graphs, expected, strict=True):
            for tensor in results:
                wanted = values[tensor.role]
                written = state[request.state_offsets[stored[tensor]] // state.itemsize :][: aligned(wanted.size)]
                what = f"{tensor.role} of {case}, {samples} samples"
                values_written = written[: wanted.size].round() if rounded else written[: wanted.size]
                np.testing.assert_array_equal(values_written, wanted, what)
                assert np.isnan(written[wanted.size :]).all(), f"wrote past the {what}"
