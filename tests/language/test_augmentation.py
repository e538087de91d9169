"""What training reads in place of the samples, taken from the generated code itself."""

from itertools import product

import numpy as np
import pytest

import convgen
from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.graph.module import Graph, Module
from convgen.language import parse_model
from convgen.runtime.engine import BuildOptions
from tests.toys import compiled

BATCH = 96


def augmenter(target, lines, layers="input 2x5x7; conv 3 1", class_labels=True):
    """Gives a function from (x, y, key, on) to the augmented inputs and, if they move, targets."""
    definition = parse_model(f"{layers}\ntrain {{ normalize mean=-5; {lines} }}", "augmented.net")
    network = definition.network(definition.loss_for(class_labels))
    tensors = {f"augmented{number}": tensor for number, tensor in enumerate(network.augmented.values())}
    mean, std = definition.input_mean, definition.input_std
    module = Module("augmented", {"augment": Graph(tensors)}, {mean.tensor: (), std.tensor: ()})
    engine = pipeline.load(BuildRequest(module, BuildOptions(BATCH, 2)), target)
    engine.write(mean.tensor, mean.initial(None))
    engine.write(std.tensor, np.full(std.size, 2.0))

    def run(x, y, key=1, on=1):
        step_inputs = engine.interface.step_inputs.pack({"noise_key": key, "augmenting": on, "first_position": 0}, 1)
        outputs = engine.run(("augment",), engine.hold({"inputs": x, "targets": y}), step_inputs)
        return [outputs[name].reshape(BATCH, -1, t.shape.height, t.shape.width) for name, t in tensors.items()]

    return run


def numbered(channels=2, height=5, width=7):
    """Each pixel holds its number, in the inputs and in the mask."""
    x = np.arange(channels * height * width, dtype=np.float32).reshape(channels, height, width)
    return np.tile(x, (BATCH, 1, 1, 1)), np.tile(x[0].astype(np.int64), (BATCH, 1, 1))


def test_flips_and_shifts_move_whole_pixels_and_their_masks(target):
    x, y = numbered()
    run = augmenter(target, "augment flip both; augment shift 1x2")
    padded = np.pad(x[0], ((0, 0), (1, 1), (2, 2)), mode="edge")
    moves = product((1, -1), (1, -1), range(3), range(5))
    possible = {padded[:, ::v, ::h][:, i : i + 5, j : j + 7].tobytes() for v, h, i, j in moves}
    seen = set()
    for key in range(8):
        inputs, masks = run(x, y, key)
        np.testing.assert_array_equal(masks[:, 0], inputs[:, 0])
        seen |= {sample.tobytes() for sample in inputs}
    assert seen == possible
    np.testing.assert_array_equal(run(x, y, 7)[0], inputs)


def test_a_volume_moves_along_all_three_axes_with_its_mask(target):
    x = np.tile(np.arange(60, dtype=np.float32).reshape(1, 3, 4, 5), (BATCH, 1, 1, 1, 1))
    y, layers = x[:, 0].astype(np.int64), "input 1x3x4x5; conv 3 1"
    run = augmenter(target, "augment flip all; augment shift 1x0x0", layers)
    padded = np.pad(x[0, 0], ((1, 1), (0, 0), (0, 0)), mode="edge")
    possible = {padded[::d, ::v, ::h][i : i + 3].tobytes() for d, v, h, i in product(*[(1, -1)] * 3, range(3))}
    results = [run(x, y, key) for key in range(3)]
    assert {sample.tobytes() for inputs, _ in results for sample in inputs} == possible
    np.testing.assert_array_equal(*results[0])

    run = augmenter(target, "augment crop 0.2 ratio=1; augment cutout 1x1x1", layers)
    inputs = run(x, y)[0].reshape(BATCH, 3, 4, 5)
    assert ((inputs == -5).sum((1, 2, 3)) == 1).all()
    assert 12 < np.median(np.diff(inputs, axis=1)) < 19  # slices lie 20 apart, and a crop draws them closer
    np.testing.assert_allclose(run(x, y, on=0)[0].ravel(), x.ravel(), atol=1e-4)


def test_colours_turn_and_fade_and_noise_is_gaussian(target):
    x, y = np.zeros((BATCH, 3, 12, 15), np.float32), np.zeros(BATCH, np.int64)
    x[:, 0] = 1

    def augmented(line, **options):
        return augmenter(target, f"augment {line}", "input 3x12x15; flatten; dense 2")(x, y, **options)[0]

    faded = augmented("saturation 0.5")
    np.testing.assert_allclose(np.tensordot([0.299, 0.587, 0.114], faded, (0, 1)), 0.299, atol=1e-6)
    assert 0.5 <= (faded[:, 0] - faded[:, 1]).min() < 0.6 and 1.4 < (faded[:, 0] - faded[:, 1]).max() <= 1.5
    turned = augmented("hue 0.5")
    np.testing.assert_allclose([turned.sum(1), (turned**2).sum(1)], 1, atol=1e-5)
    assert turned[:, 1].max() > 0.95 and turned[:, 2].max() > 0.95
    noise = (augmented("noise 0.25") - x) / 0.5
    assert (noise.mean(), noise.std(), (noise**4).mean() / 3) == pytest.approx((0, 1, 1), abs=0.1)
    np.testing.assert_allclose(augmented("noise; augment hue; augment saturation", on=0), x, atol=1e-6)


def test_a_larger_target_moves_with_its_input(target):
    x, _ = numbered(1)
    y = x.repeat(2, 2).repeat(2, 3)
    inputs, targets = augmenter(target, "augment shift 2; augment flip", "input 1x5x7; upsample 2; conv 1 1", False)(
        x, y
    )
    np.testing.assert_array_equal(targets, inputs.repeat(2, 2).repeat(2, 3))
    assert (inputs != x).any()


def test_a_crop_is_a_box_of_the_stated_area_and_masks_stay_whole(target):
    _, y = numbered(2, 16, 20)
    x = np.tile(np.mgrid[:16, :20].astype(np.float32), (BATCH, 1, 1, 1))
    inputs, masks = augmenter(target, "augment crop 0.3 ratio=1.5", "input 2x16x20; conv 3 1")(x, y)
    tall, wide = inputs[:, 0, 8, 9] - inputs[:, 0, 7, 9], inputs[:, 1, 8, 10] - inputs[:, 1, 8, 9]
    assert 0.3 - 1e-4 < (tall * wide).min() < 0.4 and 0.85 < (tall * wide).max() < 1 + 1e-4
    assert 1 / 1.5 - 1e-4 < (wide / tall).min() < 0.8 and 1.25 < (wide / tall).max() < 1.5 + 1e-4
    np.testing.assert_allclose(np.diff(inputs[:, 1, :, 1:-1]) / wide[:, None, None], 1, atol=1e-4)
    np.testing.assert_array_equal(masks, masks.round())
    assert np.abs(np.concatenate(np.divmod(masks, 20), axis=1) - inputs).max() <= 0.5 + 1e-4


def test_a_rotation_keeps_distances_and_its_bound(target):
    x = np.tile(np.mgrid[-4:5, -4:5].astype(np.float32), (BATCH, 1, 1, 1))
    (inputs,) = augmenter(target, "augment rotate 40", "input 2x9x9; flatten; dense 3")(x, np.zeros(BATCH, np.int64))
    sine, cosine = inputs[:, :, 4, 5].T
    np.testing.assert_allclose(np.hypot(sine, cosine), 1, atol=1e-5)
    np.testing.assert_allclose(inputs[:, :, 6, 4].T, [2 * cosine, -2 * sine], atol=1e-5)
    angles = np.degrees(np.arctan2(sine, cosine))
    assert -40.001 < angles.min() < -33 and 33 < angles.max() < 40.001


def test_cutout_hides_one_box_of_the_inputs_alone(target):
    x, y = numbered()
    (inputs,) = augmenter(target, "augment cutout 2x3")(x, y)
    hidden = inputs != x
    assert (inputs[hidden] == -5).all()
    boxes = set()
    for row, column in product(range(5), range(7)):
        box = np.zeros((2, 5, 7), bool)
        box[:, max(0, row - 1) : row + 1, max(0, column - 1) : column + 2] = True
        boxes.add(box.tobytes())
    seen = {sample.tobytes() for sample in hidden}
    assert seen <= boxes and len(seen) > 25


def test_brightness_and_contrast_scale_each_sample(target):
    x, y = numbered()
    (inputs,) = augmenter(target, "augment brightness 0.3; augment contrast 0.5")(x, y)
    brightness = inputs.mean((1, 2, 3), keepdims=True) / x.mean()
    contrast = inputs.std((1, 2, 3), keepdims=True) / x.std() / brightness
    np.testing.assert_allclose(inputs, brightness * (x.mean() + (x - x.mean()) * contrast), atol=1e-3)
    assert 0.7 <= brightness.min() < 0.75 and 1.25 < brightness.max() <= 1.3
    assert 0.5 <= contrast.min() < 0.6 and 1.4 < contrast.max() <= 1.5


def test_a_signal_takes_every_kind_and_is_untouched_outside_a_run(target):
    kinds = ("flip", "shift 3", "crop", "cutout 4", "brightness", "contrast")
    run = augmenter(target, "; ".join(f"augment {kind}" for kind in kinds), "input 3x21; conv 2 1")
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(BATCH, 3, 21)).astype(np.float32), generator.integers(2, size=(BATCH, 21))
    inputs, masks = run(x, y, on=0)
    np.testing.assert_array_equal(inputs[:, :, 0], x)
    np.testing.assert_array_equal(masks[:, 0, 0], y)
    assert (run(x, y)[0][:, :, 0] != x).any((1, 2)).all()


def test_sound_is_shifted_and_changes_its_gain_and_speed(target):
    x, y = np.tile(np.arange(140, dtype=np.float32).reshape(2, 70), (BATCH, 1, 1)), np.zeros(BATCH, np.int64)

    def changed(line):
        return augmenter(target, f"augment {line}", "input 2x70 rate=100; flatten; dense 2")(x, y)[0][:, :, 0]

    shifted = changed("shift 9")
    shifts = shifted[:, 0, 35].astype(int) - 35
    np.testing.assert_array_equal(shifted, [x[0][:, (np.arange(70) + each).clip(0, 69)] for each in shifts])
    assert (shifts.min(), shifts.max()) == (-9, 9)
    decibels = 20 * np.log10(changed("gain 6")[:, 1, 0] / 70)
    assert -6 <= decibels.min() < -5 and 5 < decibels.max() <= 6
    factors = (faster := changed("speed 0.2"))[:, 0, 50] / 50
    np.testing.assert_allclose(faster[:, 0], np.outer(factors, np.arange(70)).clip(max=69), atol=1e-4)
    assert 0.8 <= factors.min() < 0.83 and 1.17 < factors.max() <= 1.2


def test_only_a_training_run_augments(tmp_path):
    (tmp_path / "m.net").write_text("input 1x2; flatten; dense 2\ntrain { augment flip; optimizer sgd lr=0.5 }")
    y = np.arange(64) % 2
    x = np.eye(2, dtype=np.float32)[y][:, None]  # a flip swaps the classes
    model = convgen.compile(tmp_path / "m.net", target="cpu", threads=1)
    assert model.fit((x, y), epochs=10, progress=False)[-1]["loss"] > 0.5
    assert [model.step(x[:32], y[:32]) for _ in range(30)][-1] < 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input 9; dense 2; train { augment flip }", "needs an image or a signal"),
        ("input 1x9; conv 2 1; train { augment rotate 5 }", "needs an image"),
        ("input 1x9; conv 2 1; train { augment shift 2x2 }", "2 sizes"),
        ("input 1x9; conv 2 1; train { augment flip; augment flip }", "set twice"),
        ("input 1x9; conv 2 1; train { augment filp }", "flip"),
    ],
)
def test_a_mistake_is_located(text, message):
    with pytest.raises(convgen.Error, match=f"(?s)^m.net:1:.*{message}"):
        parse_model(text, "m.net")


@pytest.mark.parametrize(("option", "kinds"), [("shift 2; cutout 3", ["shift", "cutout"]), (["crop"], ["crop"])])
def test_an_option_replaces_all_of_the_files_lines(option, kinds):
    definition = parse_model("input 1x9; conv 2 1; train { augment flip }", "m.net", overrides={"augment": option})
    assert [call.name for call in definition.settings.augment] == kinds


def test_each_input_gets_noise_of_its_own(tmp_path):
    text = "a: input 64; b: input 64; map (a - b); scale 1 learn=true; train { augment noise 1; normalize none }"
    zeros = np.zeros((32, 64))
    (epoch,) = compiled(tmp_path, text).fit(({"a": zeros, "b": zeros}, zeros), epochs=1, progress=False)
    assert epoch["loss"] == pytest.approx(2, rel=0.1)
