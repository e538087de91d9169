"""Modules that are no network: any named inputs to any named outputs, over a state of any types."""

import numpy as np
import pytest
import torch

from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.graph.builder import Builder, gradient
from convgen.graph.expr import clamp_min
from convgen.graph.geometry import Axis, Window
from convgen.graph.module import Graph, Module
from convgen.graph.primitives import Input, Over, StepInput, Stored
from convgen.graph.tensor import SCALAR, DType, Origin, Shape, Tensor, per_channel
from convgen.runtime.engine import BuildOptions

BUILD = Builder(Origin("test"))
OPTIONS = BuildOptions(batch=4, threads=2, precision="float64")
IMAGE = Shape((3, 5), 6)
COUNT = 11  # two full batches and a short one


def small_integers(*shape, dtype=np.float64):
    return np.random.default_rng(shape).integers(0, 5, shape).astype(dtype)


def mixing_module(offset=1):
    """`mix` has three inputs of each sample, two of each step, and two outputs of both kinds."""
    image = BUILD.tensor(IMAGE, Input("image"), "image")
    mask = BUILD.tensor(Shape(IMAGE.spatial, 1), Input("mask"), "mask")
    gain = BUILD.tensor(Shape((), 6), Input("gain"), "gain")
    scale = BUILD.tensor(SCALAR, StepInput("scale"), "scale")
    shift = BUILD.tensor(per_channel(6), StepInput("shift"), "shift")
    last, total = (BUILD.tensor(per_channel(6), Stored(), role) for role in ("last", "total"))
    mixed = BUILD.map(image * mask * gain * scale + shift + offset)
    sums = BUILD.sum(mixed, Over.BATCH)
    outputs = {"mixed": mixed, "pooled": BUILD.sum(mixed, Over.PIXELS), "count": BUILD.total(mask), "sums": sums}
    graphs = {
        "mix": Graph(outputs, {last: sums}),
        "accumulate": Graph(writes={total: BUILD.map(total + last * scale, "new_total")}),
        "twice": Graph({"doubled": BUILD.map(2 * image), "shifted": BUILD.map(2 * shift, "shifted")}),
    }
    return Module("mixing", graphs), total


def mixing_data(count):
    image, mask = small_integers(count, 6, 3, 5, dtype=np.uint8), small_integers(count, 1, 3, 5, dtype=np.int64)
    return {"gain": small_integers(count, 6, dtype=np.float32), "image": image, "mask": mask}


@pytest.mark.parametrize("programs", [("mix", "accumulate"), ("twice", "mix", "accumulate"), ("mix", "twice")])
def test_several_inputs_and_outputs_of_both_kinds(programs, target):
    module, total = mixing_module()
    engine, data = pipeline.load(BuildRequest(module, OPTIONS), target), mixing_data(7)
    order, scales, shifts = np.arange(COUNT) * 3 % 7, np.array([2.0, 3, 5]), small_integers(3, 6)
    step_inputs = engine.interface.step_inputs.pack({"scale": scales, "shift": shifts}, 3)
    found = engine.run(programs, engine.hold(data), step_inputs, order)

    image, mask, gain = (data[name][order].astype(float) for name in ("image", "mask", "gain"))
    step, starts = np.arange(COUNT) // 4, [0, 4, 8]
    mixed = image * mask * (gain * scales[step, None])[..., None, None] + shifts[step, :, None, None] + 1
    pooled = mixed.sum((2, 3))
    expected = {"mixed": mixed.reshape(COUNT, -1), "pooled": pooled, "sums": np.add.reduceat(pooled, starts)}
    expected["count"] = np.add.reduceat(mask.sum((1, 2, 3)), starts)
    if "twice" in programs:
        expected |= {"doubled": 2 * image.reshape(COUNT, -1), "shifted": 2 * shifts}
    np.testing.assert_equal(found, expected)
    np.testing.assert_array_equal(engine.read(total), scales @ expected["sums"] * ("accumulate" in programs))


def test_one_sample_no_sample_and_a_missing_input(target):
    engine = pipeline.load(BuildRequest(mixing_module()[0], OPTIONS), target)
    for count in (1, 0):
        image = mixing_data(count)["image"]
        step_inputs = engine.interface.step_inputs.pack({"scale": 1, "shift": 3}, count)
        found = engine.run(("twice",), engine.hold({"image": image}), step_inputs)
        np.testing.assert_array_equal(found["doubled"], 2 * image.reshape(count, IMAGE.size), strict=False)
        np.testing.assert_array_equal(found["shifted"], np.full((count, 6), 6.0), strict=True)
    with pytest.raises(AssertionError, match="inputs"):
        engine.run(("mix",), engine.hold({"image": image}), step_inputs)


def test_a_backward_pass_from_an_outside_gradient(target):
    image = BUILD.tensor(IMAGE, Input("image"), "image")
    weight = BUILD.tensor(Shape((9, 6), 2, batched=False), Stored(), "weight")
    unused = BUILD.tensor(per_channel(3), Stored(), "unused")
    output = BUILD.map(clamp_min(BUILD.conv(image, weight, Window(tuple(Axis(n, n, 3, 1, 1, 1) for n in (3, 5)))), 0))
    seed = BUILD.tensor(output.shape, Input("seed"), "seed")
    gradients = {f"d{leaf.role}": gradient(output, leaf, seed) for leaf in (image, weight, unused)}
    module = Module("layer", {"forward": Graph({"output": output}), "backward": Graph(gradients, training=True)})
    engine = pipeline.load(BuildRequest(module, OPTIONS), target)

    x, w = (torch.tensor(small_integers(*shape) - 2, requires_grad=True) for shape in ((COUNT, 6, 3, 5), (2, 6, 3, 3)))
    y, outside = torch.nn.functional.conv2d(x, w, padding=1).relu(), small_integers(COUNT, 2, 3, 5)
    y.backward(torch.tensor(outside))
    engine.write(weight, w.detach().permute(2, 3, 1, 0).ravel().numpy())
    found = engine.run(("forward", "backward"), engine.hold({"image": x.detach().numpy(), "seed": outside}))
    np.testing.assert_array_equal(found["output"], y.detach().flatten(1))
    np.testing.assert_array_equal(found["dimage"], x.grad.flatten(1))
    np.testing.assert_array_equal(found["dweight"].sum(0), w.grad.permute(2, 3, 1, 0).ravel())
    np.testing.assert_array_equal(found["dunused"], np.zeros((3, 3)))


def test_a_graph_may_have_any_name(target):
    tensor = Tensor(per_channel(3), Stored(), Origin("test"), "kept")
    graphs = {name: Graph({"copied": tensor}) for name in ("main", "int", "load")}
    engine = pipeline.load(BuildRequest(Module("main", graphs), OPTIONS), target)
    engine.write(tensor, np.arange(3))
    assert [engine.run((name,))["copied"].tolist() for name in graphs] == [[[0, 1, 2]]] * 3


def test_the_state_holds_every_element_type(target):
    tensors = [Tensor(per_channel(3), Stored(), Origin("test"), dtype.value, dtype) for dtype in DType]
    graphs = {"read_back": Graph({"copied": tensors[0]})}
    engine = pipeline.load(BuildRequest(Module("typed", graphs, dict.fromkeys(tensors, ())), OPTIONS), target)
    for number, tensor in enumerate(tensors):
        engine.write(tensor, np.array([number, 7, 200]))
    assert [engine.read(tensor).tolist() for tensor in tensors] == [[number, 7, 200] for number in range(len(tensors))]
    assert engine.run(("read_back",))["copied"].tolist() == [[0, 7, 200]]

    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, np.nan])  # both ties round to even
    engine.write(bfloat16 := next(each for each in tensors if each.dtype is DType.BFLOAT16), values)
    np.testing.assert_array_equal(engine.read(bfloat16), torch.tensor(values).bfloat16().float())


def test_the_key_follows_all_that_decides_the_code():
    module = mixing_module()[0]
    mix = module.graphs["mix"]
    others = [
        Graph({f"{name}2": tensor for name, tensor in mix.outputs.items()}, mix.writes),
        Graph(mix.outputs),
        Graph(mix.outputs, mix.writes, training=True),
    ]
    modules = [module, mixing_module(2)[0], *(Module("mixing", {**module.graphs, "mix": each}) for each in others)]
    keys = [BuildRequest(each, OPTIONS).key for each in modules]
    assert len(set(keys)) == len(keys)
    assert BuildRequest(mixing_module()[0], OPTIONS).key == keys[0]
