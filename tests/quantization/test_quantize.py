"""`convgen quantize`, and what takes its result."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import convgen
from convgen.backends.int8.library import Library
from convgen.errors import Error
from convgen.quantization.simulation import simulated
from convgen.state.model_state import ModelState
from tests import command_line as commands
from tests.int8_models import every_kernel, float_model, pixels, relative_error, reloaded
from tests.onnx_tools import int8_session


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A run, its int8 model, and what the command printed."""
    folder = tmp_path_factory.mktemp("photos")
    commands.write_photos(folder)
    run = commands.trained(folder, commands.PHOTOS)
    return run, folder / "int8", commands.succeed("quantize", run, "-o", folder / "int8").out


def test_the_command_gives_the_scores_that_evaluate_gives(photos):
    run, int8, printed = photos
    before, after = (commands.as_json("evaluate", each) for each in (run, int8))
    assert after["accuracy"] == before["accuracy"] and after["loss"] != before["loss"]
    assert after["loss"] == pytest.approx(before["loss"], rel=0.05)
    assert f"int8  loss {after['loss']:.4g}, accuracy {after['accuracy']:.2%}" in printed
    assert f"float loss {before['loss']:.4g}" in printed
    assert "Layers that lose most" in printed and "conv1" in printed


def test_predict_takes_the_result(photos):
    run, int8, _ = photos
    before, after = (commands.succeed("predict", each, run.parent / "photos", "--csv").out for each in (run, int8))
    assert before != after
    assert [line.rpartition(",")[0] for line in before.splitlines()] == [
        line.rpartition(",")[0] for line in after.splitlines()
    ]


def test_no_model_is_lost_to_the_output(photos):
    run, int8, _ = photos
    assert "has a float model" in commands.refusal("quantize", run, "-o", run, "--overwrite")
    assert "--overwrite" in commands.refusal("quantize", run, "-o", int8)
    assert "an int8 model already" in commands.refusal("quantize", int8, "-o", int8.with_name("twice"))


def test_inputs_alone_are_enough_to_calibrate(photos, tmp_path):
    np.save(tmp_path / "inputs.npy", commands.noise(20, 3, 6, 8))
    printed = commands.succeed("quantize", photos[0], "-o", tmp_path / "int8", "--data", tmp_path / "inputs.npy").out
    assert "calibrated on 20 samples" in printed and "accuracy" not in printed


def test_fine_tuning_learns_through_the_rounding(photos, tmp_path):
    run, int8, _ = photos
    printed = commands.succeed("quantize", run, "-o", tmp_path / "tuned", "--epochs", 2).out
    assert "epoch 2" in printed
    plain, tuned = (convgen.load(each, threads=1) for each in (int8, tmp_path / "tuned"))
    assert all((values != plain.parameters()[name]).any() for name, values in tuned.parameters().items())
    assert tuned.evaluate(run.parent / "photos")["accuracy"] >= plain.evaluate(run.parent / "photos")["accuracy"]


def test_a_short_fine_tuning_keeps_batch_norms_statistics(tmp_path):
    x, y = commands.noise(32, 2, 6), np.arange(32) % 2
    (tmp_path / "toy.net").write_text("input 2x6; conv 4 3; batchnorm; relu; flatten; dense 2; train { batch 8 }")
    model = convgen.compile(tmp_path / "toy.net", target="cpu", threads=1, normalize="none")
    model.fit((x, y), epochs=1, progress=False)
    tuned = model.quantize((x, y), epochs=1)
    for name in ("batchnorm1.running_mean", "batchnorm1.running_var"):
        np.testing.assert_array_equal(tuned.tensors()[name], model.tensors()[name])
    assert tuned.evaluate((x, y))["loss"] == pytest.approx(model.evaluate((x, y))["loss"], rel=0.05)


def test_simulated_rounding_is_the_int8_models(photos):
    int8, x = convgen.load(photos[1], threads=1), commands.noise(8, 3, 6, 8) // 4
    definition = simulated(int8.definition, int8.state.rounding, int8.definition.settings.schedule)
    state, tensors = ModelState(definition, "cpu", 1), int8.tensors()
    state.write({each: tensors[each.name] for each in state.saved_variables})
    steps = (state.predict(x) - int8.predict(x)) / int8.state.graph().outputs["output"].quantization.scale
    assert np.abs(steps - steps.round()).max() < 1e-3 and np.abs(steps).max() < 1.5


def test_an_int8_model_refuses_training_and_float_weights(photos):
    model, x = convgen.load(photos[1], threads=1), commands.noise(2, 3, 6, 8)
    for call in (model.fit, lambda: model.vjp(x), lambda: model.step(x, [0, 1]), lambda: model.export("c", train=True)):
        with pytest.raises(Error, match="an int8 model cannot be trained"):
            call()
    with pytest.raises(Error, match="are floats, and this is an int8 model"):
        model.load(photos[0])


def test_a_float_model_starts_from_int8_weights(photos):
    int8 = convgen.load(photos[1])
    model = convgen.compile(photos[1] / "model.net", weights=photos[1], target="cpu")
    assert all((values == int8.tensors()[name]).all() for name, values in model.tensors().items())


def test_the_stored_format(photos):
    tensors = load_file(photos[1] / "model.safetensors")
    assert (tensors["int8_version"], tensors["int8_like_litert"]) == (1, False)
    assert {name: (str(values.dtype), values.shape) for name, values in tensors.items() if "conv1" in name} == {
        "conv1.weight": ("int8", (4, 3, 3, 3)),
        "conv1.weight_scale": ("float32", (4, 1, 1, 1)),
        "conv1.bias": ("float32", (4,)),
    }
    assert (tensors["input.input_scale"], tensors["input.input_zero_point"]) == (1, -128)  # bytes stay exact
    assert {name for name in tensors if name.endswith("output_scale")} == {"relu1.output_scale", "dense1.output_scale"}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"int8_version": np.array(2)}, "int8 format version 2, from a newer convgen"),
        ({"conv1.weight_scale": None}, "conv1.weight_scale is missing"),
        ({"conv1.weight_scale": np.float32([1, 2, 3]).reshape(1, 3, 1, 1)}, "several scales for one filter"),
        ({"relu1.output_scale": np.array(-1, np.float32)}, "relu1.output_scale is missing, misshapen or not above"),
        ({"relu1.output_zero_point": np.zeros(2, np.int8)}, "relu1.output_zero_point is not one int8"),
        ({"relu1.output_scale": None, "relu1.output_zero_point": None}, "no scale for relu1.output"),
    ],
)
def test_damage_is_named(photos, tmp_path, change, message):
    with safe_open(photos[1] / "model.safetensors", "numpy") as file:
        metadata = file.metadata()
    tensors = load_file(photos[1] / "model.safetensors") | change
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, tmp_path / "bad.safetensors", metadata
    )
    with pytest.raises(Error, match=message):
        convgen.load(tmp_path / "bad.safetensors").predict(commands.noise(1, 3, 6, 8))


def test_saving_keeps_every_bit_and_the_model_stays_near_its_float_form(tmp_path):
    model, int8, x = every_kernel()
    assert (reloaded(int8, tmp_path).predict(x) == int8.predict(x)).all()
    assert (int8.predict(np.float64(x)) == int8.predict(x)).all()
    assert 0 < relative_error(int8.predict(x), model.predict(x)) < 0.15


def test_threads_change_nothing(tmp_path):
    _, int8, x = every_kernel()
    many = np.tile(x, (200, 1, 1, 1))
    int8.save(tmp_path / "int8.safetensors")
    threaded = convgen.load(tmp_path / "int8.safetensors", threads=3, batch=len(many))
    assert (threaded.predict(many) == np.tile(int8.predict(x), (200, 1))).all()


def test_padding_is_the_mean_even_where_no_sample_reaches_it():
    model = float_model("input 1x3x3; conv 4 3 pad=1")
    model.load(model.tensors() | {"input.mean": [0.5], "input.std": [0.25]})
    dark = np.random.default_rng(0).uniform(0, 0.2, (20, 1, 3, 3))
    assert relative_error(model.quantize(dark).predict(dark), model.predict(dark)) < 0.02


def test_columns_in_different_units_are_rounded_after_their_scaling():
    model, random = float_model("input 3; dense 8; tanh; dense 2"), np.random.default_rng(0)
    mean, std = np.array([0, 5e4, 1e9]), np.array([1e-3, 1e3, 1.0])
    model.load(model.tensors() | {"input.mean": mean, "input.std": std})
    x = random.normal(mean, std, (200, 3))
    assert relative_error(model.quantize(x).predict(x), model.predict(x)) < 0.05


@pytest.mark.parametrize(
    "text, samples, message",
    [
        (
            "input 4x3x3\nconv 4 1\ngroupnorm 2",
            1,
            r"cannot quantise groupnorm1 \(line 3\): this `groupnorm` has no int8",
        ),
        ("input 4; dense 2", 0, "no samples"),
    ],
)
def test_refusals(text, samples, message):
    model = float_model(text)
    with pytest.raises(Error, match=message):
        model.quantize(pixels(model, samples))


def test_onnx_runtime_runs_the_export_and_it_imports_again(tmp_path):
    model = float_model(
        "input 3x9x8; conv 8 3 bias=false; batchnorm; a: relu; separable 8 3 pad=1; add a; relu6; maxpool 2\n"
        "deconv 4 2 stride=2; hardswish; flatten; dropout 0.1; dense 6"
    )
    x = np.float32(pixels(model, 32))
    int8 = model.quantize(x)
    int8.export(tmp_path / "int8.onnx")
    exported = onnx.load(tmp_path / "int8.onnx")
    onnx.checker.check_model(exported, full_check=True)
    operators = {node.op_type for node in exported.graph.node}
    assert "QuantizeLinear" in operators and "BatchNormalization" not in operators
    assert all(each.data_type == onnx.TensorProto.INT8 for each in exported.graph.initializer if np.prod(each.dims) > 8)
    theirs = int8_session(tmp_path / "int8.onnx").run(None, {"input": x})[0]
    assert relative_error(theirs, int8.predict(x)) < 0.03
    assert "int8 weights" in commands.run("import", tmp_path / "int8.onnx", "-o", tmp_path / "again").out
    assert relative_error(convgen.load(tmp_path / "again").predict(x), int8.predict(x)) < 0.03


def test_summary_gives_the_sizes_of_both_exports_before_training(photos, tmp_path):
    run, int8, _ = photos
    printed = commands.succeed("summary", run.parent / "toy.net", "--cpu", "cortex-m4").out
    found = {words[0]: words[1:] for words in map(str.split, printed.splitlines()[-2:])}
    for kind, folder in (("float", run), ("int8", int8)):
        exported = convgen.load(folder, target="cpu").export(tmp_path / kind, cpu="cortex-m4")
        weights, _, arena = found[kind]
        assert [weights, arena] == [f"{exported.weight_bytes:,}", f"{exported.arena_bytes:,}"]


def test_a_segmenter_is_scored_reported_and_run_at_full_size(tmp_path):
    commands.write_scenes(tmp_path)
    run, int8 = commands.trained(tmp_path, commands.MASKS), tmp_path / "int8"
    commands.succeed("quantize", run, "-o", int8)
    before, after = (commands.as_json("evaluate", each)["mean_iou"] for each in (run, int8))
    assert after == pytest.approx(before, abs=0.03)
    photo = commands.save_image(tmp_path / "large.png", commands.noise(3, 13, 20))
    with patch.object(Library, "run", autospec=True, side_effect=Library.run) as in_integers:
        commands.succeed("predict", int8, photo, "--full-size", "-o", tmp_path / "mask.png")
    assert commands.load_image(tmp_path / "mask.png").shape[-2:] == (13, 20)
    assert min(in_integers.call_args.args[1]["inputs"].shape[2:]) >= 13
    assert "report.html" in commands.succeed("report", int8).out
