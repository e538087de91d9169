"""Races each layer, loss and optimiser alone against PyTorch: python -m benchmarks.layers [WORD ...]

A layer's time is its forward pass and its gradients, for its input and its weights, from and to memory. convgen has
no other layer to fuse with, but may join the two passes. PyTorch gets the faster of its layouts. Words pick rows.
"""

from dataclasses import replace

import numpy as np
import torch

from benchmarks import keep_freed_memory
from benchmarks.contenders import prepare_torch
from benchmarks.options import new_parser
from benchmarks.problem import assert_agree
from benchmarks.timing import Contender, Table, lead, time_in_turns
from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.graph.builder import Builder, gradient
from convgen.graph.module import Graph, Module
from convgen.graph.network import Kind
from convgen.graph.primitives import Stored
from convgen.graph.tensor import Origin, rewrite
from convgen.graph.training import TrainingModule
from convgen.language import parse_model
from convgen.runtime.engine import BuildOptions
from tests.oracle import Twin, torch_loss, torch_optimizer

_ON_ANY_MAP = (
    *("conv 24 3 pad=same", "conv 40 1", "conv 28 5 stride=2", "conv 2 3 dilation=3", "conv 24 3 groups=2"),
    *("conv channels 3 pad=same groups=(channels // 4)", "depthwise 3 pad=same", "depthwise 7 stride=2"),
    *(
        "depthwise 3 multiplier=2",
        "separable 20 3",
        "deconv 12 4 stride=2 pad=1",
        "deconv channels 4 stride=2 groups=channels",
    ),
    *("maxpool 2", "maxpool 3 stride=2 pad=1", "maxpool 5 stride=1 pad=2", "avgpool 2", "avgpool 3 stride=1 pad=1"),
    *("global_avgpool", "global_maxpool", "flatten", "batchnorm", "groupnorm 4", "layernorm"),
    *("upsample 2", "upsample 2 mode=bilinear", "pixel_shuffle 2", "crop 9", "softmax"),
)
_ELEMENTWISE = (
    *("relu", "relu6", "clamp -1 1", "leaky_relu", "elu", "prelu", "sigmoid", "tanh", "gelu", "silu", "hardswish"),
    *("hardsigmoid", "dropout 0.3", "scale 2 learn=true", "add x", "mul x", "concat x"),
)
# By batch and input.
LAYERS = {
    (6, "12x11x13"): _ON_ANY_MAP + _ELEMENTWISE,
    (20, "72x45x38"): _ON_ANY_MAP + _ELEMENTWISE,
    (3, "20x9000"): _ON_ANY_MAP,
    (10, "3x150x170"): (
        "conv 20 7 stride=2",
        "conv 3 3",
        "filter edge",
        "batchnorm",
        "maxpool 2",
        "avgpool 2",
        "upsample 2 mode=bilinear",
        "softmax",
    ),
    (7, "90"): ("dense 50", "batchnorm", "layernorm", "softmax"),
    (24, "3000"): ("dense 1100", "reshape 30x10x10"),
    (600, "700"): ("dense 900", "batchnorm", "layernorm", "softmax"),
}
LOSSES = ("cross_entropy", "cross_entropy smoothing=0.1 ignore=255", "binary_cross_entropy", "mse", "mae")
LOSS_INPUTS = ((9, "11"), (300, "900"), (6, "3x130x150"), (6, "21x130x150"))
OPTIMIZERS = ("sgd lr=0.1", "sgd lr=0.1 momentum=0.9 nesterov=true weight_decay=1e-4", "adam", "adamw")
WEIGHT_SIDES = (70, 2100)


def _initial(definition):
    return {each.name: each.initial(np.random.default_rng(0)).astype(np.float32) for each in definition.variables}


def _channels_last(values):
    return np.moveaxis(values, 1, -1).ravel()


def _passes(definition, loss, options, is_loss):
    """An engine whose one program is the layer's passes, and the state tensors x, `seed` and x's gradient."""
    first, output, build = definition.layers[0].output.tensor, definition.output.tensor, Builder(Origin("benchmark"))
    x, seed = (build.tensor(each.shape, Stored(), role) for role, each in (("x", first), ("seed", output)))
    result = loss.objective.loss if is_loss else output
    result = rewrite([result], lambda old, new: x if old is first else new)[result]
    leaves = [x, *(each.tensor for each in definition.variables if each.kind is Kind.TRAINABLE)]
    results = [*(gradient(result, leaf, 1 if is_loss else seed) for leaf in leaves), result]
    writes = {replace(each, op=Stored()): each for each in results}
    state = dict.fromkeys([*(each.tensor for each in definition.variables), x, seed], ())
    module = Module("layer", {"passes": Graph(writes=writes, training=True)}, state)
    engine = pipeline.load(BuildRequest(module, options), "cpu")
    for variable, values in zip(definition.variables, _initial(definition).values(), strict=True):
        engine.write(variable.tensor, variable.to_stored(values))
    return engine, (x, seed, next(iter(writes)))


def passes_contenders(batch, shape, threads, layer="identity", loss_line=None):
    definition = parse_model(f"x: input {shape}; {layer}; train {{ loss {loss_line or 'mse'} }}", "layer.net")
    loss, random = definition.loss_for(False), np.random.default_rng(0)
    x, seed = (
        random.standard_normal((batch, *each), np.float32) for each in (definition.input_shape, definition.output_shape)
    )
    size = (batch, *loss.target_shape)
    y = (
        random.integers(definition.output_shape[0], size=size)
        if loss.takes_classes
        else random.random(size, np.float32)
    )
    engine, (stored_x, stored_seed, stored_gradient) = _passes(
        definition, loss, BuildOptions(batch, threads), loss_line
    )
    engine.write(stored_x, _channels_last(x))
    engine.write(stored_seed, _channels_last(seed))
    samples = engine.hold({"targets": y})
    contenders = [Contender("convgen", lambda: engine.run(("passes",), samples), None)]
    contenders[0].step()
    found = engine.read(stored_gradient)

    def peer(name, layout):
        def laid_out(values):
            return torch.from_numpy(values).contiguous(
                memory_format=layout if values.ndim == 4 else torch.contiguous_format
            )

        twin = Twin(definition, _initial(definition)).to(memory_format=layout)
        twin.steps[0].run = lambda own, x: x  # no input scaling
        given, targets, output_gradient, measure = (
            laid_out(x).requires_grad_(),
            laid_out(y),
            laid_out(seed),
            torch_loss(loss),
        )
        leaves = [given, *twin.parameters()]

        def step():
            if loss_line:
                return torch.autograd.grad(measure(twin, given, targets), leaves)
            return torch.autograd.grad(twin(given), leaves, output_gradient)

        if "drop" not in layer:
            assert_agree(f"the gradients of {layer}", found, _channels_last(step()[0].numpy()), 1e-3)
        return Contender(name, step, None)

    layouts = {"eager": torch.contiguous_format} | ({"channels-last": torch.channels_last} if x.ndim == 4 else {})
    return contenders + [peer(*layout) for layout in layouts.items()]


def optimizer_contenders(side, line, threads):
    definition = parse_model(f"input {side}; dense {side}; train {{ optimizer {line} }}", "optimizer.net")
    module = TrainingModule(definition.network(definition.loss_for(None)))
    engine = pipeline.load(BuildRequest(module, BuildOptions(1, threads)), "cpu")
    for tensor in module.state:
        engine.write(tensor, np.full(tensor.shape.size, 0.01))
    step_inputs = np.full((1, engine.interface.step_inputs.width), 0.001, np.float32)

    def peer(switch):
        weights = list(Twin(definition, _initial(definition)).parameters())
        for each in weights:
            each.grad = torch.full_like(each, 0.01)
        return Contender(switch, torch_optimizer(definition.settings, weights, **{switch: True}).step, None)

    return [
        Contender("convgen", lambda: engine.run(("update",), None, step_inputs), None),
        peer("fused"),
        peer("foreach"),
    ]


def rows(threads):
    """Each row's label, and a function that makes its contenders."""
    for (batch, shape), layers in LAYERS.items():
        for layer in layers:
            yield f"{batch} of {shape}: {layer}", (passes_contenders, batch, shape, threads, layer)
    for batch, shape in LOSS_INPUTS:
        for line in LOSSES:
            yield f"{batch} of {shape}: loss {line}", (passes_contenders, batch, shape, threads, "identity", line)
    for side in WEIGHT_SIDES:
        for line in OPTIMIZERS:
            yield f"{side * (side + 1):,} weights: optimizer {line}", (optimizer_contenders, side, line, threads)


def main():
    parser = new_parser(__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only rows whose label has one of these")
    options = parser.parse_args()
    keep_freed_memory()
    prepare_torch(options.threads)
    table = Table(f"PyTorch {torch.__version__}, {options.threads} threads; microseconds", 1e6, width=66)
    for label, (make, *arguments) in rows(options.threads):
        if any(word in label for word in options.words or [""]):
            times = time_in_turns(make(*arguments), rounds=3, seconds=0.03, pause=0.03)
            table.add(label, lead(times), times)
    table.finish()


if __name__ == "__main__":
    main()
