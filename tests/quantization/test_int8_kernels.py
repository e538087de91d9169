"""Each int8 kernel against its definition, and the same bits from every instruction set."""

from dataclasses import replace

import numpy as np
import pytest

from convgen.backends.int8 import instructions
from convgen.backends.int8.library import Library
from convgen.backends.int8.program import compile_graph
from convgen.errors import Error
from convgen.graph.quantized import Input, Quantization
from convgen.quantization.calibration import Observer
from convgen.quantization.lowering import lower, named_points, rounding_points
from convgen.quantization.rounding import Rounding, weight_scales
from tests.int8_models import every_kernel, expected_steps, float_model, pixels, relative_error
from tests.layer_cases import LAYER_ROWS

SETS = (
    instructions.VNNI,
    instructions.AVX2,
    instructions.NEON,
    instructions.HELIUM,
    instructions.DSP,
    instructions.PLAIN,
)


def integers_of(graph, x):
    """Every tensor, as [sample][y][x][channel]. As outputs they all keep their memory, so that none overlaps."""
    named = {str(number): tensor for number, tensor in enumerate(graph.tensors)}
    found = Library(replace(graph, outputs=named), 1).run(x)
    return {
        t: np.moveaxis(t.quantization.integers(found[name]).reshape(len(x), -1, *t.shape.spatial_in(2)), 1, -1).astype(
            int
        )
        for name, t in named.items()
    }


def assert_rounds_correctly(graph, x, allowed=0.52):
    found = integers_of(graph, x)
    for tensor in (each for each in graph.tensors if not isinstance(each.op, Input)):
        expected = expected_steps(tensor, [found[source] for source in tensor.sources])
        # A bias is a whole number of the sum's steps, which can be as large as the result's.
        gain = (
            np.abs(affine.gain).max() / tensor.quantization.scale
            if (affine := getattr(tensor.op, "affine", None))
            else 0
        )
        slack = min(gain, 1) / 2 * hasattr(tensor.op, "weights")
        assert np.abs(found[tensor] - expected).max() <= allowed + slack, (tensor.origin, type(tensor.op))
    overlapped = Library(graph, 1).run(x)
    for name, tensor in graph.outputs.items():
        apart = np.moveaxis(found[tensor], -1, 1).reshape(len(x), -1)
        assert (tensor.quantization.integers(overlapped[name]) == apart).all()


@pytest.mark.parametrize("like_litert", [False, True])
@pytest.mark.sweep(every=2)
def test_every_kernel_rounds_its_formula(like_litert):
    _, model, x = every_kernel()
    assert_rounds_correctly(replace(model.state.graph(), like_litert=like_litert), x, 0.76 if like_litert else 0.52)


@pytest.mark.parametrize("chosen", SETS, ids=lambda each: each.name)
@pytest.mark.sweep(every=3)
def test_every_instruction_set_gives_the_same_bits(chosen):
    """Where this machine lacks one, its plans and packing run on the portable code."""
    _, model, x = every_kernel()
    logits = model.definition.output.pre_activation.tensor
    graph = replace(model.state.graph({"logits": logits}), like_litert=True)
    assert (Library(graph, 1, chosen).run(x)["logits"] == Library(graph, 1).run(x)["logits"]).all()


@pytest.mark.parametrize("shape", ["6x13", "4x7x9", "6", "4x5x6x7"])
@pytest.mark.sweep(every=4)
def test_each_layer_is_near_its_float_form_or_is_refused_by_name(shape):
    """The rows are branches of one model, so that they share their builds."""

    rows = []
    for row in LAYER_ROWS[shape]:
        alone = float_model(f"input {shape}\nblock row {{ {row} }}\nrow")
        try:
            rounding_points(alone.definition, alone.tensors())
        except Error as error:
            assert "has no int8 form" in str(error)
            assert any(word in row for word in ("norm", "lrn", "log_softmax", "map ")), (row, error)
            continue
        rows.append(row)
    text = "".join(f"block row{n}x {{ {row} }}\n" for n, row in enumerate(rows)) + f"start: input {shape}\n"
    model = float_model(text + "".join(f"from start; end{n}: row{n}x\n" for n in range(len(rows))))
    definition, tensors, x = model.definition, model.tensors(), pixels(model, 8)
    by_name = {layer.name: layer for layer in definition.layers}
    ends = [[layer for name, layer in by_name.items() if name.startswith(f"end{n}.")][-1] for n in range(len(rows))]
    needed = {"start.output"}
    for end in ends:
        needed.update(rounding_points(replace(definition, outputs={"": end.output}), tensors))
    points = {name: tensor for name, tensor in named_points(definition).items() if name in needed}
    outputs = {f"row{n}": end.output.tensor for n, end in enumerate(ends)}
    (exact,) = Observer(model.state, points | outputs, tensors).batches(x, "")
    activations = {name: Quantization.covering(exact[name].min(), exact[name].max()) for name in points}
    graph = lower(definition, tensors, Rounding(activations, weight_scales(definition, tensors)), outputs)
    found = Library(graph, 1).run(x)
    # A formula with a jump turns its input's rounding into a large error, whatever computes it.
    errors = {row: relative_error(found[name], exact[name]) for row, name in zip(rows, outputs, strict=True)}
    assert {row: error for row, error in errors.items() if not error < 0.06 and "where(" not in row} == {}
    if len(definition.input_shape) < 4:  # the definitions are written for images
        assert_rounds_correctly(graph, x)


def test_no_sum_overflows_at_the_largest_inputs():
    """140,000 products of 127 and 255 would pass 32 bits twice over."""
    model = float_model("input 140000; dense 3")
    weights = np.outer([1, -1, 1e-9], np.ones(140000))
    model.load(
        {"dense1.weight": weights, "dense1.bias": [0, 0, 1e7], "input.mean": weights[0] * 0, "input.std": weights[0]}
    )
    x = np.uint8([[0], [255], [100]]).repeat(140000, 1)
    int8 = model.quantize(x)
    step = int8.state.graph().outputs["output"].quantization.scale
    assert np.abs(int8.predict(x) - (x @ weights.T + [0, 0, 1e7])).max() <= step


def test_a_chain_of_layers_works_in_little_more_than_one_map():
    model = float_model("input 16x24x24; repeat 3 { depthwise 3 pad=same; relu; conv 16 1; relu }")
    graph = model.quantize(pixels(model, 4)).state.graph()
    assert compile_graph(graph, instructions.DSP).arena_bytes < 1.2 * 16 * 24 * 24


def test_a_channel_that_batch_norm_has_silenced_keeps_its_bias():
    """Behind a pool or a product there are no weights to make coarser. A larger gain costs up to a quarter step."""
    text = "input 3x12x12; a: relu; global_avgpool; batchnorm; g: sigmoid; from a; mul g; batchnorm"
    model = float_model(f"{text}; upsample 2 mode=bilinear; batchnorm")
    model.load(model.tensors() | {f"batchnorm{n}.weight": [1e-9, 0, 1] for n in (1, 2, 3)})
    x = pixels(model, 4)
    assert_rounds_correctly(model.quantize(x).state.graph(), x, allowed=0.75)


def test_statistics_that_give_nan_are_refused_by_layer():
    model = float_model("input 2x3x3\nconv 2 1; batchnorm")
    int8 = model.quantize(pixels(model, 4))
    damaged = int8.tensors() | {"batchnorm1.running_var": -np.ones(2)}
    graph = lower(model.definition, damaged, int8.state.rounding, {"output": model.definition.output.tensor})
    with pytest.raises(Error, match=r"conv1 \(line 2\): its weights or statistics give NaN"):
        compile_graph(graph, instructions.PLAIN)
