"""The Python API, but for `fit`."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import convgen
from convgen import cli, pipeline
from tests.toys import CLASSIFIER, LINEAR, ON_POSIX, assert_same_bits, compiled, pictures, points, write_model


@pytest.fixture
def model(tmp_path):
    return compiled(tmp_path)


@pytest.fixture
def builds(monkeypatch):
    """The batch size of each engine that gets built."""
    batches, load = [], pipeline.load
    monkeypatch.setattr(
        pipeline, "load", lambda order, target: batches.append(order.options.batch) or load(order, target)
    )
    return batches


def test_importing_is_cheap():
    code = "import sys, convgen.cli, convgen.script; print(sorted({'numpy', 'lark'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_parameters_are_copies_in_source_order(model):
    shapes = {name: values.shape for name, values in model.parameters().items()}
    assert list(shapes.items()) == [
        ("conv1.weight", (3, 2, 3, 3)),
        ("batchnorm1.weight", (3,)),
        ("batchnorm1.bias", (3,)),
        ("dense1.weight", (3, 18)),
        ("dense1.bias", (3,)),
    ]
    assert set(model.tensors()) - set(shapes) == {
        *("input.mean", "input.std", "batchnorm1.running_mean", "batchnorm1.running_var")
    }
    before = model.parameters()
    model.parameters()["dense1.bias"][:] = 7
    model.predict(pictures(1)[0])
    assert_same_bits(model.parameters(), before)


def test_lets_and_settings_are_keywords(tmp_path):
    model = compiled(tmp_path, set={"units": 5}, precision="float64", init="zeros")
    weight = model.parameters()["dense1.weight"]
    assert (weight.shape, weight.dtype, weight.any()) == ((5, 18), np.float64, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bach": 3}, "unknown setting 'bach'"),
        ({"batch": 0}, "batch"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"target": "gpu"}, "unknown target"),
        ({"set": {"unit": 3}}, "units"),
        ({"set": ["units"]}, "takes a dict"),
        ({"data": pictures(2)}, "Pass arrays to fit"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(convgen.Error, match=message):
        compiled(tmp_path, **options)


def test_default_threads_follow_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    with compiled(tmp_path, LINEAR).trainer(points(4)) as trainer:
        assert "(1 thread," in trainer.description


def test_the_seed_decides_every_bit(tmp_path):
    def trained(seed):
        model = compiled(tmp_path, seed=seed)
        for _ in range(3):
            model.step(*pictures(16))
        return model.tensors()

    assert_same_bits(trained(1), trained(1))
    assert not np.array_equal(trained(1)["dense1.weight"], trained(2)["dense1.weight"])


def test_dropout_draws_afresh_for_each_step(tmp_path):
    model = compiled(tmp_path, optimizer="adam lr=0")
    losses = [model.step(*pictures(16)) for _ in range(600)]
    assert len(set(losses[:50] + losses[512:562])) > 95


def test_predict_takes_any_number_of_samples(model):
    x, _ = pictures(100)
    outputs = model.predict(x)
    assert outputs.shape == (100, 3)
    for count in (0, 1, 16, 17):
        np.testing.assert_allclose(model.predict(x[:count]), outputs[:count], rtol=1e-5, atol=1e-4)


def unaligned(array):
    raw = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    raw[:] = array
    return raw


FORMS = {
    "list": lambda array: array.tolist(),
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=0)[::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "unaligned": lambda array: unaligned(array.astype(np.float64)),
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    **{
        dtype: lambda array, dtype=dtype: array.astype(dtype)
        for dtype in ("u1", "i2", "i4", "u8", "q", "f2", "f4", "f8", "g", ">f4", ">i8")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_array_gives_the_same_result(model, form):
    x, y = pictures(8)
    loss, gradients = model.gradients(x, y)
    other_loss, other = model.gradients(FORMS[form](x), FORMS[form](y))
    assert other_loss == loss
    assert_same_bits(other, gradients)
    assert model.gradients(x, y[:, None])[0] == loss


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[0], y), r"pass x\[None\]"),
        (lambda x, y: (np.moveaxis(x, 1, -1), y), "Channels come first"),
        (lambda x, y: (x[..., :4], y), r"\(6, 2, 4, 4\), but the model takes \(n, 2, 4, 5\)"),
        (lambda x, y: (x[:0], y[:0]), "no samples"),
        (lambda x, y: (None, y), "not NoneType"),
        (lambda x, y: (x * 1j, y), "real numbers"),
        (lambda x, y: ([[1], [1, 2]], y), "array of numbers"),
        (lambda x, y: (np.ma.masked_less(x, 50), y), "masked"),
        (lambda x, y: (x, y.astype(str)), "real numbers"),
        (lambda x, y: (x, 1), "shape"),
        (lambda x, y: (x, y[:5]), "have 5 rows, but there are 6 inputs"),
        (lambda x, y: (x, np.zeros((6, 2))), "shape"),
        (lambda x, y: (x, y + 1), "from 0 to 2.* row 2 has 3. They look 1-based"),
        (lambda x, y: (x, y * 2), "row 2 has 4$"),
        (lambda x, y: (x, y - 1), "row 0 has -1$"),
        (lambda x, y: (x, y / 2), "row 1 has 0.5$"),
        (lambda x, y: (x, np.where(y == 1, np.nan, y)), "row 1 has nan$"),
        (lambda x, y: (x, y + 2**32), "row 0 has 4294967296$"),
        (lambda x, y: (x, np.full((6, 3), np.inf)), r"row 0 has inf at \[0\]"),
    ],
)
def test_bad_samples_are_refused_and_change_nothing(model, change, message):
    before, (x, y) = model.tensors(), change(*pictures(6))
    for call in (model.step, model.gradients, lambda *data: model.evaluate(data), lambda *data: model.fit(data)):
        with pytest.raises(convgen.Error, match=message):
            call(x, y)
    assert_same_bits(model.tensors(), before)


def test_targets_must_suit_the_loss(tmp_path):
    x, y = points(400)
    y[399] = 255
    with pytest.raises(convgen.Error, match="row 399 has 255"):
        compiled(tmp_path, LINEAR).evaluate((x, y))
    with pytest.raises(convgen.Error, match="one class with 1"):
        compiled(tmp_path, LINEAR, loss="cross_entropy").step(x[:3], np.ones((3, 3)))
    with pytest.raises(convgen.Error, match=r"from 0 to 1 .* row 0 has 2"):
        compiled(tmp_path, LINEAR, loss="binary_cross_entropy").step(x[:3], 2 * np.eye(3))
    ignoring = compiled(tmp_path, LINEAR, loss="cross_entropy ignore=255")
    assert ignoring.evaluate((x, y)) == pytest.approx(ignoring.evaluate((x[:399], y[:399])))
    with pytest.raises(convgen.Error, match="at most 4 samples"):
        ignoring.step(x[:5], y[:5])


def test_gradients_change_nothing(tmp_path, target):
    model, untouched = compiled(tmp_path, target=target), compiled(tmp_path, target=target)
    model.gradients(*pictures(16, seed=1))
    model.gradients(*pictures(40, seed=2))
    assert_same_bits(model.tensors(), untouched.tensors())
    assert model.step(*pictures(16)) == untouched.step(*pictures(16))
    assert_same_bits(model.tensors(), untouched.tensors())


def test_gradients_of_more_than_a_batch_are_exact(tmp_path):
    small, large, data = compiled(tmp_path), compiled(tmp_path, batch=40), pictures(40)
    small.gradients(*data)
    small.step(*pictures(16))
    large.load(small.tensors())
    small.load(small.tensors())
    assert_same_bits(small.gradients(*data)[1], large.gradients(*data)[1])


def test_compiling_then_training_builds_once(tmp_path, builds):
    model, (x, _) = compiled(tmp_path, LINEAR), points(8)
    model.load(model.parameters())
    model.save(tmp_path / "weights.safetensors")
    assert builds == []
    model.fit((x, np.ones((8, 3))), epochs=1, progress=False)
    model.predict(x)
    assert builds == [4]


def test_another_kind_of_label_keeps_weights_and_momentum(tmp_path):
    model, (x, y) = compiled(tmp_path, LINEAR, optimizer="sgd lr=0.1 momentum=0.5"), points(4)
    expected, velocity = model.parameters(), dict.fromkeys(model.parameters(), 0)
    for targets in (y, np.ones((4, 3)), y):
        for name, gradient in model.gradients(x, targets)[1].items():
            velocity[name] = 0.5 * velocity[name] + gradient
            expected[name] -= 0.1 * velocity[name]
        model.step(x, targets)
    for name, values in model.parameters().items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)


def test_evaluate_weighs_every_sample_alike(tmp_path):
    model, (x, y) = compiled(tmp_path, LINEAR), points(101)
    logits = model.predict(x).astype(np.float64)
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(101), y])
    assert model.evaluate((x, y)) == pytest.approx({"loss": loss, "accuracy": np.mean(logits.argmax(1) == y)})
    assert model.evaluate((x, logits + 2)) == {"loss": pytest.approx(4), "accuracy": None}


def test_threads_take_turns(tmp_path):
    model, alone, data = compiled(tmp_path), compiled(tmp_path), pictures(16)

    def work(_):
        model.predict(data[0])
        return model.step(*data)

    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(work, range(200)))
    assert sorted(losses) == sorted(alone.step(*data) for _ in range(200))
    assert_same_bits(model.tensors(), alone.tensors())


def test_a_model_with_no_parameters_predicts(tmp_path):
    model = compiled(tmp_path, "input 1x4\nmaxpool 2")
    model.save(tmp_path / "pool.safetensors")
    assert model.parameters() == {}
    assert convgen.load(tmp_path / "pool.safetensors").predict([[[1, 2, 4, 3]]]).tolist() == [[[2, 4]]]
    with pytest.raises(convgen.Error, match="no parameters to train"):
        model.fit((np.ones((1, 1, 4)), np.ones((1, 1, 2))))


def test_a_saved_file_is_the_whole_model(tmp_path):
    model, (x, y) = compiled(tmp_path, set={"units": np.int64(4)}, batch=8, loss="mse"), pictures(20)
    model.fit((x, y), epochs=1, progress=False)
    model.save(tmp_path / "new" / "toy.safetensors")
    (tmp_path / "toy.net").unlink()
    loaded = convgen.load(tmp_path / "new" / "toy.safetensors", target="cpu")
    assert_same_bits(loaded.tensors(), model.tensors())
    assert loaded.evaluate((x, y)) == model.evaluate((x, y))
    assert (loaded.definition.name, loaded.definition.settings.batch) == ("toy", 8)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["toy.safetensors"]


def test_format_version_1_stays_readable(tmp_path):
    note = {"version": 1, "name": "old", "text": "let n = 9\ninput 2\ndense n", "lets": {"n": 1}, "settings": {}}
    values = {"input.mean": [1, 1], "input.std": [2, 4], "dense1.weight": [[1, 10]], "dense1.bias": [100]}
    tensors, path = {name: np.float32(value) for name, value in values.items()}, tmp_path / "old.safetensors"
    safetensors.numpy.save_file(tensors, path, {"convgen": json.dumps(note)})
    assert convgen.load(path).predict([[3, 9]]).tolist() == [[121]]
    safetensors.numpy.save_file(tensors, path, {"convgen": json.dumps({**note, "version": 2})})
    with pytest.raises(convgen.Error, match="newer convgen"):
        convgen.load(path)


def test_weights_from_pytorch_load(model, tmp_path):
    weights = {name: np.full_like(values, 2, np.float16) for name, values in model.parameters().items()}
    safetensors.numpy.save_file({**weights, "batchnorm1.num_batches_tracked": np.array(5)}, tmp_path / "w.safetensors")
    model.load(tmp_path / "w.safetensors")
    assert all((values == 2).all() for values in model.parameters().values())
    with pytest.raises(convgen.Error, match="weights but no model"):
        convgen.load(tmp_path / "w.safetensors")


def test_bad_weights_are_refused_and_change_nothing(model, tmp_path):
    before, good = model.tensors(), {name: values + 1 for name, values in model.parameters().items()}
    other, cut = tmp_path / "other.safetensors", tmp_path / "cut.safetensors"
    convgen.compile(write_model(tmp_path, CLASSIFIER), set={"units": 4}).save(other)
    cut.write_bytes(other.read_bytes()[:-5])
    for weights, message in [
        ({name: good[name] for name in list(good)[:-1]}, "lack dense1.bias"),
        ({**good, "dense2.bias": [1]}, "has no dense2.bias"),
        ({**good, "dense1.weight": good["dense1.weight"].T}, r"dense1.weight has shape \(18, 3\)"),
        ({**good, "dense1.bias": "abc"}, "dense1.bias must be"),
        (other, r"dense1.weight has shape \(4, 18\), but the model needs \(3, 18\)"),
        (cut, "cut short"),
        (tmp_path / "toy.net", "not a safetensors file"),
        (tmp_path / "absent.safetensors", "cannot read"),
        (5, "expected a path"),
    ]:
        with pytest.raises(convgen.Error, match=message):
            model.load(weights)
    assert_same_bits(model.tensors(), before)


def test_a_failed_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "weights" / "toy.safetensors"
    model.save(path)
    old = path.read_bytes()
    model.step(*pictures(4))
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(convgen.Error, match="No space left"):
        model.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == old


@ON_POSIX
def test_a_pipe_or_a_device_is_neither_replaced_nor_renamed(model, tmp_path):
    pytest.importorskip("onnx")
    path = tmp_path / "out" / "pipe.onnx"
    path.parent.mkdir()
    os.mkfifo(path)
    for write in (model.save, model.export):
        with pytest.raises(convgen.Error, match="a device or a pipe"):
            write(path)
    assert [each.is_fifo() for each in path.parent.iterdir()] == [True]


def test_export_loses_no_file(model, tmp_path):
    pytest.importorskip("onnx")
    path = tmp_path / "out" / "toy.onnx"
    path.parent.mkdir()
    path.write_bytes(b"mine")
    assert "is now toy.onnx.1.bak" in model.export(path)
    assert model.export(path) == f"Wrote {path}"
    assert sorted(each.name for each in path.parent.iterdir()) == ["toy.onnx", "toy.onnx.1.bak"]
    assert path.with_name("toy.onnx.1.bak").read_bytes() == b"mine"
    for name, options, message in [
        ("toy.onx", {}, "neither a .onnx file nor a folder"),
        ("toy", {"format": "tflite"}, "unknown format"),
        ("toy.onnx", {"train": True}, "for the c format alone"),
    ]:
        with pytest.raises(convgen.Error, match=message):
            model.export(tmp_path / name, **options)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    root, names = Path(__file__).parents[2], {}
    monkeypatch.chdir(tmp_path)
    shutil.copytree(root / "models", tmp_path / "models")
    exec((root / "docs" / "python.md").read_text().split("```python")[1].split("```")[0], names)
    assert len(names["history"]) == 3
    np.testing.assert_allclose(names["probabilities"].sum(axis=1), np.ones(200), rtol=1e-5)


def test_the_manual_names_every_command_option_and_call(capsys):
    page = "".join((Path(__file__).parents[2] / "docs" / name).read_text() for name in ("usage.md", "python.md"))
    names = {f"model.{name}" for name in vars(convgen.Model) if not name.startswith("_")}
    for command in cli.COMMANDS:
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        names |= {f"convgen {command}", *re.findall(r"\[(--[a-z-]+)", capsys.readouterr().out)}
    assert {name for name in names if name not in page} == set()


def test_paths_that_cannot_be_meant(tmp_path, monkeypatch):
    model = compiled(tmp_path, LINEAR)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME" if os.name == "posix" else "USERPROFILE", str(tmp_path / "home"))
    model.save("~/weights.safetensors")
    assert (tmp_path / "home/weights.safetensors").exists()
    with pytest.raises(convgen.Error, match="the path is empty"):
        model.fit(points(4), out="")
    with pytest.raises(convgen.Error, match="is a model file"):
        convgen.load("toy.net")
