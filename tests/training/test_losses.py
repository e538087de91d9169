"""Soft and ignored targets, from files through training to the commands that score a run."""

import json

import numpy as np
import pytest

import convgen
from convgen import cli
from tests.toys import assert_same_bits, write_model


def trained(folder, text, **arrays):
    np.savez(folder / "data.npz", **arrays)
    model = convgen.compile(write_model(folder, text), target="cpu", threads=1, data=folder / "data.npz")
    return model, model.fit(out=folder / "run", epochs=3, progress=False)[-1]


def scored(folder, capsys):
    cli.main(["report", str(folder / "run"), "-o", str(folder / "report.html"), "--target", "cpu"])
    cli.main(["data", str(folder / "run" / "model.net"), "--data", str(folder / "data.npz")])
    capsys.readouterr()
    cli.main(["evaluate", str(folder / "run"), "--json", "--target", "cpu"])
    return json.loads(capsys.readouterr().out)


def test_soft_targets_train_and_class_numbers_validate(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(400, 3))
    soft = np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True)
    text = "input 3; dense 3; softmax; train { optimizer adam 0.1; loss cross_entropy weights=balanced; loss mse }"
    _, last = trained(tmp_path, text, x_train=x[:300], y_train=soft[:300], x_test=x[300:], y_test=x[300:].argmax(1))
    assert last["val_accuracy"] > 0.9
    assert scored(tmp_path, capsys)["accuracy"] == pytest.approx(last["val_accuracy"])


def test_soft_targets_must_add_up(tmp_path):
    model = convgen.compile(write_model(tmp_path, "input 3; dense 3; softmax"), target="cpu")
    with pytest.raises(convgen.Error, match="add up to 1, but row 1"):
        model.step(np.ones((2, 3)), [[0.5, 0.5, 0], [0.5, 0.7, 0]])


def test_gaps_in_the_targets_count_for_nothing(tmp_path, capsys):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 3))
    y = np.where(random.random((300, 2)) < 0.4, np.nan, 100 + x[:, :2])
    text = "input 3; dense 2; train { optimizer adam 0.1; loss huber ignore=nan }"
    model, last = trained(tmp_path, text, x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    error = np.nanmean(abs(model.predict(x[200:]) - y[200:]))
    assert error < 0.3
    assert (last["val_mae"], scored(tmp_path, capsys)["mae"]) == pytest.approx((error, error), rel=1e-3)
    with pytest.raises(convgen.Error, match="ignore=nan"):
        convgen.compile(write_model(tmp_path, "input 3; dense 2")).step(x[:9], y[:9])


@pytest.mark.parametrize(
    "end", ["conv 1 1; train { loss dice", "conv 2 1; train { loss focal ignore=255; augment flip; loss dice"]
)
def test_masks_with_unlabelled_pixels(end, tmp_path, capsys):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 1, 4, 5))
    y = np.where(random.random((200, 4, 5)) < 0.3, 255, x[:, 0] > 0).astype(np.uint8)
    text = f"input 1x4x5; {end} ignore=255; optimizer adam 0.3; batch 8 }}"
    _, last = trained(tmp_path, text, x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:])
    figures = scored(tmp_path, capsys)
    assert last["val_mean_iou"] > 0.8
    assert (figures["mean_iou"], figures["accuracy"]) == pytest.approx((last["val_mean_iou"], last["val_accuracy"]))


def test_a_run_whose_loss_reads_a_label_resumes(tmp_path):
    file = write_model(tmp_path, "input 3; a: dense 3; map (x * a); train { loss (abs(prediction - target) + a / 9) }")
    options = {"data": (np.eye(3), np.eye(3)), "epochs": 2, "out": tmp_path / "run", "progress": False}
    convgen.compile(file, target="cpu").fit(**options, stop_after=1)
    with pytest.raises(convgen.Error, match=r"its `loss` was \(abs"):
        convgen.compile(file, target="cpu", loss="(prediction - target)").fit(**options, resume=True)
    assert len(convgen.compile(file, target="cpu").fit(**options, resume=True)) == 2


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("exp(prediction) - target * prediction", np.log(50)),
        ("(prediction - log(target)) ** 2", np.log(50)),
        ("(log(prediction) - log(target)) ** 2", 50),
        ("abs(prediction - target) ** 1.5", 50),
    ],
)
def test_a_formula_decides_the_units_of_its_predictions(tmp_path, formula, expected):
    x = np.random.default_rng(0).normal(size=(400, 2))
    text = f"input 2; dense 1; train {{ loss ({formula}); batch 4; optimizer adam 0.2; schedule cosine }}"
    model, _ = trained(tmp_path, text, x=x, y=50 + x[:, 0])
    assert model.predict([[0, 0]]).item() == pytest.approx(expected, rel=0.02)


def test_the_best_epoch_of_a_quantile_is_not_the_one_nearest_to_the_median(tmp_path):
    x, y = np.split(np.random.default_rng(0).normal(size=(1000, 3)), [2], axis=1)
    formula = "max(0.9 * (target - prediction), 0.1 * (prediction - target))"
    model, last = trained(tmp_path, f"input 2; dense 1; train {{ loss ({formula}); optimizer adam 0.02 }}", x=x, y=y)
    assert "val_mae" not in last
    assert_same_bits(convgen.load(tmp_path / "run" / "best.safetensors").tensors(), model.tensors())
