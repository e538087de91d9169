"""Import of TensorFlow Lite, and of ONNX as ONNX Runtime quantises it."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization

import convgen
from convgen.importers.tflite.to_onnx import read_tflite
from tests.command_line import run
from tests.int8_models import float_model, pixels, relative_error
from tests.onnx_tools import as_the_graph_would, body, error_of, from_onnx, int8_session
from tests.tflite_files import Tflite, byte

SAME, VALID, NONE, RELU, RELU6 = byte(0), byte(1), byte(0), byte(1), byte(3)


def imported(path, *options):
    result = run("import", path, "-o", path.with_suffix(""), *options)
    assert result.status == 0, result.err
    return convgen.load(path.with_suffix(""), target="cpu", threads=1), result.out


def added(file, name, inputs, shape, *options):
    """A list of shapes gives several results."""
    numbers = [file.constant(each) if isinstance(each, np.ndarray) else each for each in inputs]
    return file.add(name, numbers, [*map(file.tensor, shape)] if type(shape) is list else file.tensor(shape), *options)


def float_file(random):
    """Its weights are floats, halves and int8. Also gives the same network in PyTorch, with its channels first."""
    file = Tflite()
    first, halves = np.float32(random.normal(size=(4, 3, 2, 3))), np.float16(random.normal(size=(1, 3, 3, 8)))
    integers, up = random.integers(-127, 128, (5, 6), np.int8), np.float32(random.normal(size=(3, 3, 3, 8)) / 4)
    bias = np.float32(random.normal(size=4))
    add = partial(added, file)
    x = add("PAD", [file.tensor((1, 6, 9, 3)), np.int32([[0, 0], [1, 1], [0, 1], [0, 0]])], (1, 8, 10, 3))
    x = add("CONV_2D", [x, first, bias], (1, 4, 10, 4), SAME, 1, 2, RELU6)
    widened = add("DEQUANTIZE", [halves], halves.shape)
    x = add("DEPTHWISE_CONV_2D", [x, widened, np.zeros(8, np.float32)], (1, 2, 6, 8), VALID, 1, 1, 2, NONE, 2, 1)
    x = add(
        "TRANSPOSE_CONV", [np.int32([1, 4, 12, 3]), up, add("HARD_SWISH", [x], (1, 2, 6, 8))], (1, 4, 12, 3), SAME, 2, 2
    )
    x = add("MAX_POOL_2D", [x], (1, 2, 4, 3), SAME, 3, 2, 3, 2, NONE)
    a = add("RESIZE_BILINEAR", [x, np.int32([4, 8])], (1, 4, 8, 3), 0, 0, byte(0), byte(1))
    b = add("RESIZE_NEAREST_NEIGHBOR", [x, np.int32([4, 8])], (1, 4, 8, 3), byte(0), byte(0))
    x = add("CONCATENATION", [a, add("MUL", [add("LOGISTIC", [b], (1, 4, 8, 3)), a], (1, 4, 8, 3))], (1, 4, 8, 6), -1)
    bounds = np.int32([0, 1, 0, 0]), np.int32([0, 0, 5, 0]), np.int32([1, 1, 1, 1])
    x = add("MEAN", [add("STRIDED_SLICE", [x, *bounds], (1, 3, 5, 6), 13, 11), np.int32([1, 2])], (1, 6), byte(0))
    add("FULLY_CONNECTED", [x, file.constant(integers, scale=0.01), -1], (1, 5), NONE)

    def twin(x):
        weights = [torch.tensor(np.float32(each)) for each in (first, bias, halves, up, integers)]
        x = F.conv2d(F.pad(torch.tensor(x), (0, 2, 1, 2)), weights[0].permute(0, 3, 1, 2), weights[1], (2, 1))
        x = F.conv2d(F.relu6(x), weights[2].permute(3, 0, 1, 2), dilation=(1, 2), groups=4)
        x = F.max_pool2d(
            F.conv_transpose2d(F.hardswish(x), weights[3].permute(3, 0, 1, 2), stride=2)[..., :4, :12], (2, 3)
        )
        a, b = (F.interpolate(x, scale_factor=2, mode=mode) for mode in ("bilinear", "nearest"))
        return F.linear(torch.cat([a, b.sigmoid() * a], 1)[..., 1:, :5].mean((2, 3)), weights[4] * 0.01).numpy()

    return file, twin


def test_a_float_file(tmp_path):
    file, twin = float_file(random := np.random.default_rng(0))
    model, printed = imported(file.save(tmp_path / "net.tflite"))
    x = np.float32(random.normal(size=(3, 3, 6, 9)))
    assert "int8" not in printed and relative_error(model.predict(x), twin(x)) < 1e-5


def test_splits_stacks_and_squares(tmp_path):
    add, whole, half = partial(added, file := Tflite()), (1, 2, 3, 4), (1, 2, 3, 2)
    x = add("SPACE_TO_DEPTH", [add("CAST", [file.tensor((1, 4, 6, 1), "uint8")], (1, 4, 6, 1))], whole, 2)
    a, b = add("SPLIT", [np.array(3, np.int32), add("SQUARE", [x], whole)], [half, half])
    c, d = add("SPLIT_V", [x, np.int32([1, -1]), np.array(-1, np.int32)], [(1, 2, 3, 1), (1, 2, 3, 3)])
    c, d = add("TILE", [c, np.int32([1, 1, 1, 2])], half), add("GATHER", [d, np.int32([2, 0])], half, 3)
    x = add("ADD_N", [add("RSQRT", [a], half), add("SQUARED_DIFFERENCE", [b, c], half), d], half)
    first, second = add("UNPACK", [add("L2_NORMALIZATION", [x], half)], [half[:3]] * 2, 2, 3)
    add("PACK", [second, first], half, 2, 3)

    pixels = np.random.default_rng(0).uniform(1, 2, (2, 4, 6, 1))
    x = pixels.reshape(2, 2, 2, 3, 2).swapaxes(2, 3).reshape(2, 2, 3, 4)
    x = 1 / x[..., :2] + (x[..., 2:] ** 2 - x[..., :1]) ** 2 + x[..., [3, 1]]
    result = from_onnx(read_tflite(file.save(tmp_path / "net.tflite")))
    assert error_of(as_the_graph_would(result, pixels), x[..., ::-1] / np.linalg.norm(x, axis=3, keepdims=True)) < 1e-6


def test_a_volume_and_a_comparison(tmp_path):
    add, shape, random = partial(added, file := Tflite()), (1, 3, 2, 7, 3), np.random.default_rng(0)
    kernel, x = np.float32(random.normal(size=(2, 3, 1, 2, 3))), random.normal(size=(2, 6, 8, 7, 2))
    y = add("CONV_3D", [file.tensor((1, 6, 8, 7, 2)), kernel, -1], shape, VALID, 2, 1, 3, NONE, 1, 1, 2)
    is_large = file.add("GREATER", [y, file.constant(np.float32([0.5]))], file.tensor(shape, "bool"))
    add("SELECT_V2", [is_large, y, add("SQUARE", [y], shape)], shape)
    y = F.conv3d(
        torch.tensor(x).movedim(4, 1),
        torch.tensor(kernel).double().permute(4, 3, 0, 1, 2),
        None,
        (2, 3, 1),
        0,
        (1, 2, 1),
    )
    result = from_onnx(read_tflite(file.save(tmp_path / "net.tflite")))
    assert error_of(as_the_graph_would(result, x), y.where(y > 0.5, y**2).movedim(1, 4).numpy()) < 1e-6


def test_channels_first_as_from_pytorch_and_decoding_left_off(tmp_path):
    add = partial(added, file := Tflite())
    x = add("TRANSPOSE", [file.tensor((1, 3, 6, 8)), np.int32([0, 2, 3, 1])], (1, 6, 8, 3))
    scores = add("CONV_2D", [x, np.ones((5, 1, 1, 3), np.float32), -1], (1, 6, 8, 5), SAME, 1, 1, NONE)
    add("ARG_MAX", [scores, np.array(3, np.int32)], (1, 6, 8))
    path, option = file.save(tmp_path / "net.tflite"), f"--output=t{scores}"
    assert f"in front of that, add {option}" in run("import", path, "-o", tmp_path / "net").err
    assert 'no operator gives "t99"' in run("import", path, "-o", tmp_path / "net", "--output=t99").err
    layers = imported(path, option)[0].definition.layers
    assert [(layer.kind, layer.shape) for layer in layers] == [("input", (3, 6, 8)), ("conv", (5, 6, 8))]


def test_a_detectors_table_with_no_batch_axis(tmp_path):
    add, bounds = partial(added, file := Tflite()), np.int32([[0, 0, 3], [1, 400, 5], [1, 1, 1]])
    x = add("STRIDED_SLICE", [add("RESHAPE", [file.tensor((1, 2400))], (1, 400, 6)), *bounds], (1, 400, 2))
    add("SOFTMAX", [add("RESHAPE", [x], (400, 2))], (400, 2), 1.0)
    result, x = from_onnx(read_tflite(file.save(tmp_path / "net.tflite"))), np.random.default_rng(0).random((2, 2400))
    assert "conv" not in body(result)
    assert error_of(as_the_graph_would(result, x), torch.tensor(x).view(2, 400, 6)[..., 3:5].softmax(2).numpy()) < 1e-9


def rounded_twice(sums, gains):
    """LiteRT's reference: the rounded upper half of a doubled product, then a shift with ties away from zero."""
    fractions, exponents = np.frexp(gains)
    high = (np.int64(sums) * np.int64(np.round(fractions * 2**31)) + 2**30) >> 31
    return np.sign(high) * np.floor(np.abs(high) * 2.0**exponents + 0.5)


def int8_file(random):
    """Also gives LiteRT's arithmetic for it, on integers with their channels last."""
    file, (s0, s1, s2, s3) = Tflite(), np.float32([0.05, 0.11, 0.13, 0.2]).astype(float)
    kernel, dense = random.integers(-127, 128, (4, 3, 3, 1), np.int8), random.integers(-90, 91, (6, 48), np.int8)
    scales, bias = np.float32(random.uniform(0.005, 0.02, 4)), random.integers(-999, 999, 4, np.int32)
    x = file.tensor((1, 8, 6, 1), "int8", s0, 7)
    operands = [x, file.constant(kernel, scale=scales), file.constant(bias, scale=scales * s0)]
    a = file.add("CONV_2D", operands, file.tensor((1, 8, 6, 4), "int8", s1, -5), SAME, 1, 1, NONE)
    b = file.add("MAX_POOL_2D", [a], file.tensor((1, 8, 6, 4), "int8", s1, -5), SAME, 1, 1, 2, 1, NONE)
    operands[1] = file.constant(kernel[::-1].copy(), scale=scales)
    c = file.add("CONV_2D", operands, file.tensor((1, 8, 6, 4), "int8", s2, 3), SAME, 1, 1, NONE)
    x = file.add("ADD", [b, c], file.tensor((1, 8, 6, 4), "int8", s3, -128), RELU)
    x = file.add("AVERAGE_POOL_2D", [x], file.tensor((1, 4, 3, 4), "int8", s3, -128), VALID, 2, 2, 2, 2, NONE)
    file.add("FULLY_CONNECTED", [x, file.constant(dense, scale=2**-9), -1], file.tensor((1, 6), "int8", 0.25, 1), NONE)

    def reference(q):
        def conv(weights, scale, zero_point):
            sums = F.conv2d(
                torch.tensor(q[:, None, ..., 0] - 7.0), torch.tensor(weights[:, None, ..., 0] * 1.0), padding=1
            )
            sums = sums.permute(0, 2, 3, 1).numpy() + bias
            return (rounded_twice(sums, s0 * scales.astype(float) / scale) + zero_point).clip(-128, 127) - zero_point

        a, c = conv(kernel, s1, -5), conv(kernel[::-1], s2, 3)
        b = np.maximum(a, np.concatenate([a[:, :, 1:], a[:, :, -1:]], 2))
        total = rounded_twice(b * 2**20, s1 / (2 * s2)) + rounded_twice(c * 2**20, 0.5)
        x = (rounded_twice(total, 2 * s2 / (2**20 * s3)) - 128).clip(-128, 127).reshape(-1, 4, 2, 3, 2, 4).sum((2, 4))
        x = np.sign(x) * ((np.abs(x) + 2) // 4) + 128
        return (np.floor(x.reshape(-1, 48) @ dense.T * (s3 * 2**-9 / 0.25) + 0.5) + 1).clip(-128, 127)

    return file, reference


def test_an_int8_file_rounds_as_litert_does(tmp_path):
    file, reference = int8_file(random := np.random.default_rng(0))
    model, printed = imported(file.save(tmp_path / "net.tflite"))
    assert "int8 weights" in printed and model.definition.input_shape == (1, 8, 6)
    q = random.integers(-128, 128, (200, 8, 6, 1))
    assert (model.predict(np.moveaxis(q - 7, -1, 1) * 0.05) / 0.25 + 1 == reference(q)).all()


@pytest.mark.parametrize("step", [1, -1])
def test_scales_stay_with_their_layers_where_a_resize_follows_another_branch(step, tmp_path):
    file, shape = Tflite(), (1, 4, 6, 2)
    x, kernel = file.tensor((1, 2, 3, 2), "int8", 0.5), file.constant(np.ones((2, 2, 2, 2), np.int8), scale=0.1)
    resized = file.add(
        "RESIZE_BILINEAR", [x, file.constant(np.int32([4, 6]))], file.tensor(shape, "int8", 0.25), 0, 0, byte(1)
    )
    operands = [file.constant(np.int32(shape)), kernel, x]
    learnt = file.add("TRANSPOSE_CONV", operands, file.tensor(shape, "int8", 0.125), SAME, 2, 2)
    file.add("CONCATENATION", [resized, learnt][::step], file.tensor((1, 4, 6, 4), "int8", 1.0), 3)
    result = from_onnx(read_tflite(file.save(tmp_path / "net.tflite")))
    scales = {each.kind: result.rounding.activations[f"{each.name}.output"].scale for each in result.definition.layers}
    assert scales == {"input": 0.5, "upsample": 0.25, "deconv": 0.125, "concat": 1}


def test_an_operator_with_no_layer_is_named(tmp_path):
    file = Tflite()
    file.add("LSTM", [file.tensor((1, 4))], file.tensor((1, 4)))
    assert 'no layer for LSTM ("t1")' in run("import", file.save(tmp_path / "net.tflite"), "-o", tmp_path / "net").err
    file = Tflite()
    file.add("LOGISTIC", [file.tensor((1, 4), "int16", 1)], file.tensor((1, 4), "int16", 1))
    assert '"t0" has 16-bit integers' in run("import", file.save(tmp_path / "net.tflite"), "-o", tmp_path / "net").err


def test_a_damaged_file_gets_an_error_and_no_traceback(tmp_path):
    path, random = tmp_path / "net.tflite", np.random.default_rng(0)
    content = int8_file(random)[0].save(path).read_bytes()
    for length in (0, 7, 100, len(content) // 2):
        path.write_bytes(content[:length])
        assert "is cut short, damaged or not a TensorFlow Lite file" in run("import", path, "-o", tmp_path / "net").err
    for at in random.integers(len(content), size=60):
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :])
        assert run("import", path, "-o", tmp_path / "net", "--overwrite").status in (0, 2)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"input": x}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize(
    "options, is_int8",
    [
        ({"per_channel": True}, True),
        ({"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}, True),
        ({"op_types_to_quantize": ["Conv"]}, False),
    ],
    ids=["QDQ", "QOperator", "partly"],
)
def test_onnx_runtimes_quantised_graphs(options, is_int8, tmp_path):
    text = "input 3x8x8; conv 6 3; a: relu; conv 6 3 pad=1; add a; relu6; concat a; maxpool 2; global_avgpool; dense 5"
    model = float_model(text)
    model.load(model.tensors() | {"input.mean": np.zeros(3), "input.std": np.ones(3)})
    x = np.float32(pixels(model, 32) / 64 - 2)
    model.export(tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "net.onnx", Samples(x), **options)
    theirs = int8_session(tmp_path / "net.onnx").run(None, {"input": x})[0]
    ours, printed = imported(tmp_path / "net.onnx")
    assert ("int8 weights" in printed, "It is a float model" in printed) == (is_int8, not is_int8)
    assert relative_error(ours.predict(x), theirs) < (0.005 if is_int8 else 0.02)
