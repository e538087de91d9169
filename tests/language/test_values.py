"""Values worked out by hand, each of which some other tool has got wrong. They hold on every target."""

from math import prod

import numpy as np
import pytest

import convgen
from convgen.language import parse_model
from tests.agreement import compiled

NAN = float("nan")
SQUARE = [[1, 3, 2, 4], [5, 6, 7, 8], [9, 2, 3, 1], [4, 5, 6, 0]]

# A layer, its input with channels first, its one weight if any, and its output.
FORWARD = [
    ("conv 1 3 bias=false", [[1, 2, 3, 4, 5]], [1, 0, -1], [-2, -2, -2]),
    ("conv 1 3 bias=false pad=same", [[1, 2, 3, 4, 5]], [1, 0, -1], [-2, -2, -2, -2, 4]),
    ("conv 1 2 bias=false pad=same", [[1, 2, 3, 4]], [1, 10], [21, 32, 43, 4]),
    ("conv 1 3 bias=false stride=2 pad=same", [[1, 2, 3, 4]], [1, 1, 1], [6, 7]),
    ("conv 1 3 bias=false stride=2 pad=1", [[1, 2, 3, 4]], [1, 1, 1], [3, 9]),
    ("conv 1 3 bias=false dilation=2 pad=same", [[1, 2, 3, 4, 5]], [1, 1, 1], [4, 6, 9, 6, 8]),
    ("conv 1 2 bias=false pad=causal", [[1, 2, 3]], [1, 10], [10, 21, 32]),
    ("conv 1 1 bias=false stride=2000000000 dilation=2000000000", [[1, 2, 3]], [10], [10]),
    ("deconv 1 3 bias=false stride=2 pad=1 output_pad=1", [[1, 2]], [1, 10, 100], [10, 102, 20, 200]),
    ("deconv 1 3 bias=false stride=2 pad=causal", [[1, 2]], [1, 10, 100], [1, 10, 102, 20]),
    ("maxpool 2 pad=1 ceil=true", [[1, 2, 3, 4, 5]], None, [1, 3, 5]),
    ("maxpool 3 stride=1 pad=1", [[-3, -1, -2]], None, [-1, -1, -1]),
    ("maxpool 2", [SQUARE], None, [6, 8, 9, 6]),
    ("avgpool 2", [SQUARE], None, [3.75, 5.25, 5, 2.5]),
    ("softmax", [-1000, -1001], None, [0.731059, 0.268941]),
    ("sigmoid", [-1000, 1000], None, [0, 1]),
    ("tanh", [-1000, 1000], None, [-1, 1]),
    ("flatten; dense 1 bias=false", [[1, 2], [3, 4]], [1, 10, 100, 1000], [4321]),
    ("relu", [NAN, -1, 1], None, [NAN, 0, 1]),
    ("relu6", [NAN, 7], None, [NAN, 6]),
    ("maxpool 2", [[NAN, 1, 1, NAN, 1, 2]], None, [NAN, NAN, 2]),
]


def test_outputs(target, tmp_path):
    """One model runs all the cases, each on its own part of the input."""
    longest = max(np.size(x) for _, x, _, _ in FORWARD)
    lines, inputs, weights = [f"all: input 1x{len(FORWARD)}x{longest}"], np.zeros((len(FORWARD), longest)), []
    for i, (layer, x, weight, _) in enumerate(FORWARD):
        own_part = f"crop {i + 1}x{np.size(x)} at=start; crop 1x{np.size(x)} at=end; reshape {list(np.shape(x))}"
        lines.append(f"from all; {own_part}; {layer}; end{i}: flatten")
        inputs[i, : np.size(x)] = np.ravel(x)
        weights += [weight] if weight else []
    lines.append(f"from end0; concat {' '.join(f'end{i}' for i in range(1, len(FORWARD)))}")
    model = compiled(tmp_path, "\n".join(lines), target, batch=1, precision="float32")
    pairs = zip(model.parameters().items(), weights, strict=True)
    model.load({name: np.reshape(weight, old.shape) for (name, old), weight in pairs})

    sizes = [prod(layer.shape) for layer in model.definition.layers if layer.name.startswith("end")]
    outputs = np.split(model.predict(inputs[None, None])[0], np.cumsum(sizes)[:-1])
    for (layer, _, _, expected), output in zip(FORWARD, outputs, strict=True):
        assert output.tolist() == pytest.approx(expected, abs=1e-6, nan_ok=True), layer


@pytest.mark.parametrize(
    ("pool", "x", "expected"),
    [
        ("maxpool 2", [5, 5], [1, 0]),
        ("maxpool 3 stride=1 pad=1", [1, 9, 2, 3], [0, 3, 0, 1]),
        ("reshape 1x3x3; maxpool 5 stride=1 pad=2", [0, 0, 7, 7, 0, 0, 0, 7, 0], [0, 0, 9, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_a_pools_gradient_goes_to_the_first_winner_and_adds_up(pool, x, expected, target, tmp_path):
    """The dense layer's bias is the pool's input, and `mae` far below gives each output the same gradient."""
    text = f"input 1; dense {len(x)} init=zeros; reshape 1x{len(x)}; {pool}; train {{ loss mae }}"
    model = compiled(tmp_path, text, target, batch=1)
    model.load(model.parameters() | {"dense1.bias": np.array(x)})
    shape = model.definition.output_shape
    _, gradients = model.gradients([[0]], np.full((1, *shape), -100.0))
    assert (gradients["dense1.bias"] * prod(shape)).tolist() == expected


def test_a_float32_mean_over_millions_of_pixels_keeps_its_digits(tmp_path):
    model = compiled(tmp_path, "input 1x1999x2003; global_avgpool", "cpu", batch=1, precision="float32")
    assert model.predict(np.full((1, 1, 1999, 2003), 0.1, np.float32)).item() == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "norm", "groups"),
    [("1x1000x1000", "groupnorm 1", 1), ("6x401x409", "groupnorm 2", 2), ("1000000", "layernorm", 1)],
)
def test_a_float32_norm_of_a_million_values_around_1000_keeps_its_digits(shape, norm, groups, tmp_path):
    """PyTorch is off by 1e-5 to 4e-5. A constant input has nothing but the error of its mean."""
    model = compiled(tmp_path, f"input {shape}; {norm}", "cpu", batch=2, precision="float32")
    x = np.random.default_rng(0).normal(1000, 1, (2, *model.definition.input_shape)).astype(np.float32)
    x[1] = 1000.1
    exact = x.reshape(2, groups, -1).astype(float)
    exact = (exact - exact.mean(2, keepdims=True)) / np.sqrt(exact.var(2, keepdims=True) + 1e-5)
    assert np.abs(model.predict(x).reshape(exact.shape) - exact).max() < 3e-6


def test_a_float32_global_pool_is_rounded_once_and_keeps_infinity(tmp_path):
    model = compiled(tmp_path, "input 2x1999x2003; global_avgpool", "cpu", batch=1, precision="float32")
    x = np.random.default_rng(0).normal(1000, 1, (1, 2, 1999, 2003)).astype(np.float32)
    x[0, 1, 5, 5] = np.inf
    assert model.predict(x)[0] == pytest.approx(x[0].mean((1, 2), float), abs=2**-14)  # the step between floats there


def test_a_nan_wins_its_own_window_only(target, tmp_path):
    text = "input 1; dense 6 init=zeros; reshape 1x6; scale 1 learn=true; maxpool 2; train { loss mse }"
    model = compiled(tmp_path, text, target, batch=1)
    model.load(model.parameters() | {"dense1.bias": np.array([1, NAN, NAN, NAN, 3, 2])})
    loss, gradients = model.gradients([[0]], np.zeros((1, 1, 3)))
    assert np.isnan(loss)
    gradient = gradients["dense1.bias"]
    assert [*gradient[:2], *gradient[4:]] == pytest.approx([0, NAN, 2, 0], nan_ok=True)
    assert np.isnan(gradient[2:4]).sum() == 1


def test_batch_norm_statistics(target, tmp_path):
    model = compiled(tmp_path, "input 1; batchnorm", target, batch=2)
    model.step([[1], [3]], [[0], [0]])
    statistics = ("batchnorm1.running_mean", "batchnorm1.running_var")
    assert [model.tensors()[name].item() for name in statistics] == pytest.approx([0.2, 1.1])
    assert np.isfinite(model.step([[5]], [[0]]))
    assert [model.tensors()[name].item() for name in statistics] == pytest.approx([0.68, 1.1])


@pytest.mark.parametrize("norm", ["batchnorm", "groupnorm 1", "layernorm"])
def test_a_large_mean_does_not_cancel_the_variance(norm, target, tmp_path):
    model = compiled(tmp_path, f"input 9x10x11; {norm}", target, batch=16, precision="float32")
    x = np.random.default_rng(0).normal(5000, 1, (16, 9, 10, 11))
    mean_square, _ = model.gradients(x, np.zeros_like(x))
    assert mean_square == pytest.approx(1, abs=1e-3)


def test_cross_entropy_of_extreme_and_equal_logits(target, tmp_path):
    text = "input 2; scale 1 learn=true; softmax; train { loss cross_entropy ignore=255 }"
    model = compiled(tmp_path, text, target, batch=2, precision="float32")
    loss, gradients = model.gradients([[1000, 0]], [1])
    assert (loss, gradients["scale1.weight"].tolist()) == (1000, [1000, 0])
    assert [model.evaluate(([[3, 3]], [label]))["accuracy"] for label in (0, 1)] == [1, 0]
    loss, gradients = model.gradients([[1, 2]], [255])
    assert (loss, gradients["scale1.weight"].tolist()) == (0, [0, 0])


def test_binary_cross_entropy_of_extreme_and_zero_logits(target, tmp_path):
    model = compiled(tmp_path, "input 3; dense 3 init=dirac; sigmoid", target, batch=1, precision="float32")
    loss, gradients = model.gradients([[1000, -1000, 0]], [[0, 0, 1]])
    assert 3 * loss == pytest.approx(1000 + np.log(2))
    assert 3 * gradients["dense1.bias"] == pytest.approx([1, 0, -0.5])


def test_a_last_batch_of_one(target, tmp_path):
    model = compiled(tmp_path, "input 5; dense 8; batchnorm; relu; dense 3; softmax", target, batch=16)
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(17, 5)), generator.integers(3, size=17)
    history = model.fit((x, y), validation=(x, y), epochs=2, progress=False)
    assert all(np.isfinite(values).all() for values in [history[-1]["loss"], *model.tensors().values()])
    right = model.predict(x)[np.arange(17), y]
    assert model.evaluate((x, y))["loss"] == pytest.approx(-np.log(right).mean())


def test_a_model_with_no_parameters_predicts(target, tmp_path):
    model = compiled(tmp_path, "input 1x3x4; filter sobel_x", target, batch=1)
    assert model.parameters() == {}
    assert model.predict(np.arange(12).reshape(1, 1, 3, 4)).tolist() == [[[[8, 8]]]]


def test_fixed_input_scaling_applies_from_the_start(target, tmp_path):
    model = compiled(tmp_path, "input 2x1; train { normalize mean=[1, 2] std=4 }", target, batch=1)
    assert model.predict(np.array([[[9], [6]]], np.uint8)).tolist() == [[[2], [1]]]


@pytest.mark.parametrize(("options", "size"), [("", 26), ("pad=1", 28), ("pad=1 stride=2", 14)])
def test_sizes_and_parameters_of_a_convolution(options, size):
    definition = parse_model(f"input 3x28x28; conv 64 3 {options}", "model.net")
    assert definition.output_shape == (64, size, size)
    assert sum(variable.size for variable in definition.layers[1].variables) == 1792


def test_hostile_names_stay_names(target, tmp_path):
    names = ["int", "float", "main", "__global__", "größe", "große", "权重", "A", "a", "_", "threadIdx", "NAN", "vec"]
    layers = "\n".join(f'{name}: dense 2 init=dirac # */ "; #error \\ ??/ {{{{ 1 }}}}' for name in names)
    text = f'let unused = "*/ \'\\"\nblock def(x) {{ class: dense 2 init=dirac }}\ninput 2\n{layers}\ndef "*/ ??/ \\"'
    path = tmp_path / "1 */ \"é' {0}.net".replace("/", "")
    path.write_text(text, encoding="utf-8")
    model = convgen.compile(path, target=target, batch=1)
    assert [name for name in model.parameters() if "weight" in name] == [f"{n}.weight" for n in [*names, "def1.class"]]
    assert model.predict([[1, 2]]).tolist() == [[1, 2]]
    assert model.step([[1, 2]], [[1, 0]]) == 2
