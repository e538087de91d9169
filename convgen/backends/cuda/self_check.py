"""Tries a GPU on one padded 3x3 convolution, in all three passes.

The operands are small integers, which tf32 and bfloat16 hold exactly, so every result must equal NumPy's.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, product

import numpy as np

from convgen.backends.cuda.kernels.plan import CudaOptions, LaunchPlan
from convgen.backends.cuda.module import render_module
from convgen.backends.cuda.schedule.programs import schedule
from convgen.backends.cuda.target import FIRST_WITH_TENSOR_CORES
from convgen.graph.builder import Builder
from convgen.graph.geometry import Axis, Window
from convgen.graph.primitives import Stored, WeightGradient
from convgen.graph.programs import Program, Programs, program
from convgen.graph.state import METRICS, StateLayout, aligned
from convgen.graph.tensor import SCALAR, Origin, Shape, Tensor
from convgen.runtime.cuda.engine import CudaEngine
from convgen.runtime.cuda.module import Module
from convgen.runtime.engine import Array, Products

_BATCH, _HEIGHT, _WIDTH, _CHANNELS, _FILTERS = 3, 6, 7, 32, 64
# The engine captures a graph for the first full batch and replays it for the next. A short batch has no graph.
_RUNS = {"in plain launches": _BATCH - 1, "in a graph": _BATCH, "when a graph is replayed": _BATCH}
_PASSES = "forward pass", "input gradient", "weight gradient"
_CONTROLS = "rate", "noise_key"


def wrong_result(architecture: int) -> str | None:
    """Runs on the current GPU, and says what came out wrong, if anything did."""
    kinds: list[Products] = ["tf32", "bfloat16"] if architecture >= FIRST_WITH_TENSOR_CORES else ["exact"]
    random = np.random.default_rng(0)
    for products in kinds:
        module, offsets = build(CudaOptions(_BATCH, products=products, architecture=architecture))
        engine = CudaEngine(module)
        for how, samples in _RUNS.items():
            operands, results = _example(samples, random)
            engine.write(0, np.full(module.state_size // 4, np.nan))
            for offset, operand in zip(offsets, operands, strict=False):
                engine.write(offset, operand.ravel())
            engine.gradients(engine.hold(np.zeros((samples, 1), np.float32)), np.zeros(len(_CONTROLS)))
            for name, offset, result in zip(_PASSES, offsets[len(operands) :], results, strict=True):
                if not np.array_equal(engine.read(slice(offset, offset + result.size)), result.ravel()):
                    return f"a convolution's {name} is wrong {how}, with {products} products"
    return None


def build(options: CudaOptions) -> tuple[Module, list[int]]:
    """Also gives the offsets in the state of `_example`'s operands, and then of its results."""
    operands, results = _convolution()
    controls, nothing = slice(0, len(_CONTROLS)), slice(0, 0)
    metrics = slice(aligned(controls.stop), aligned(controls.stop) + len(METRICS))
    sizes = [aligned(each.shape.size * (_BATCH if each.shape.batched else 1)) for each in (*operands, *results)]
    *offsets, end = accumulate(sizes, initial=aligned(metrics.stop))
    layout = StateLayout({}, nothing, nothing, controls, _CONTROLS, metrics, nothing, nothing, {}, end)
    outputs = list(zip(offsets[len(operands) :], results, strict=True))
    gradients = program("gradients", layout, outputs, dict(zip(operands, offsets, strict=False)))
    empty = {name: Program(name, (), {}) for name in ("predict", "evaluate", "update")}
    programs = Programs("self_check", layout, replace(SCALAR, batched=True), gradients=gradients, **empty)
    tile = "tile " if options.products == "exact" else f"tile {options.products}"

    def prefer_tile(plans: Sequence[LaunchPlan]) -> LaunchPlan:
        return min(plans, key=lambda plan: (not plan.name.startswith(tile), plan.cost))

    return render_module(programs, schedule(programs.all, options, prefer_tile)), offsets


def _convolution() -> tuple[list[Tensor], list[Tensor]]:
    builder = Builder(Origin("conv", kind="conv"))
    window = Window(tuple(Axis(size, size, 3, 1, 1, 1) for size in (_HEIGHT, _WIDTH)))
    image = builder.tensor(Shape((_HEIGHT, _WIDTH), _CHANNELS), Stored(), "image")
    gradient = builder.tensor(Shape((_HEIGHT, _WIDTH), _FILTERS), Stored(), "gradient")
    weight = builder.tensor(Shape((window.taps, _CHANNELS), _FILTERS, batched=False), Stored(), "weight")
    return [image, gradient, weight], [
        builder.conv(image, weight, window, 1, role="product"),
        builder.conv(gradient, weight, window, 1, transposed=True, role="in_grad"),
        builder.tensor(weight.shape, WeightGradient(image, gradient, window, 1), "weight_grad"),
    ]


def _example(samples: int, random: np.random.Generator) -> tuple[list[Array], list[Array]]:
    """Values for the tensors of `_convolution`."""
    image, gradient = (random.integers(-2, 3, (samples, _HEIGHT, _WIDTH, depth)) for depth in (_CHANNELS, _FILTERS))
    weight = random.integers(-2, 3, (3, 3, _CHANNELS, _FILTERS))
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    output, padded_gradient, weight_gradient = map(np.zeros_like, (gradient, padded, weight))
    for row, column in product(range(3), repeat=2):
        under_tap = np.s_[:, row : row + _HEIGHT, column : column + _WIDTH]
        output += padded[under_tap] @ weight[row, column]
        padded_gradient[under_tap] += gradient @ weight[row, column].T
        weight_gradient[row, column] = np.einsum("nyxc,nyxf->cf", padded[under_tap], gradient)
    return [image, gradient, weight], [output, padded_gradient[:, 1:-1, 1:-1], weight_gradient]
