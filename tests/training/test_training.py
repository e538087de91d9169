"""`fit`, the trainer and run folders."""

from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen.state.model_state import ModelState
from convgen.state.time_slicer import TimeSlicer
from tests.toys import (
    LINEAR,
    NOISY,
    SEGMENTER,
    assert_same_bits,
    compiled,
    masks,
    metrics,
    pictures,
    points,
    write_idx,
    write_model,
)

MODELS = Path(__file__).parents[2] / "models"
RUN_FILES = ["best.safetensors", "checkpoint.safetensors", "metrics.jsonl", "model.net", "model.safetensors"]


def test_lenet_learns_the_built_in_digits(capsys):
    history = convgen.compile(MODELS / "lenet.net").fit()
    assert history[-1]["val_accuracy"] >= 0.96
    output = capsys.readouterr()
    assert output.out.count("samples/s") == 10
    assert "chance" not in output.err


def test_a_run_folder_is_the_model(tmp_path, target):
    model, held, run = compiled(tmp_path, target=target), pictures(21, seed=1), tmp_path / "run"
    history = model.fit(pictures(70), validation=held, epochs=5, out=run)
    assert sorted(path.name for path in run.iterdir()) == RUN_FILES
    assert metrics(run) == history
    assert [line["epoch"] for line in history] == [1, 2, 3, 4, 5]
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert history[-1]["seconds"] > 0
    loaded = convgen.load(run, target=target)
    assert_same_bits(loaded.tensors(), model.tensors())
    assert loaded.evaluate(held) == {"loss": history[-1]["val_loss"], "accuracy": history[-1]["val_accuracy"]}


def test_fit_is_steps_in_slices_of_any_size(tmp_path):
    (x, y), models = pictures(100), [compiled(tmp_path, normalize="none") for _ in range(3)]
    history = models[0].fit((x, y), progress=False)
    with models[1].trainer((x, y)) as trainer:
        for _ in trainer.epochs():
            order = trainer.shuffled()
            assert sorted(order) == list(range(100)) != order.tolist()
            for samples in trainer.slices(order, seconds=0):
                trainer.run(samples)
                models[2].step(x[samples], y[samples])
            trainer.finish_epoch()
        for samples in ([], [100], [-1], [0.5]):
            with pytest.raises(convgen.Error, match="sample numbers from 0 to 99"):
                trainer.run(samples)
    assert [epoch.training.loss for epoch in trainer.history] == [line["loss"] for line in history]
    assert_same_bits(models[1].tensors(), models[0].tensors())
    assert_same_bits(models[2].parameters(), models[0].parameters())


def test_slices_grow_to_the_time_allowed(monkeypatch):
    now, sizes = [0.0], []
    monkeypatch.setattr("convgen.state.time_slicer.perf_counter", lambda: now[0])
    for part in TimeSlicer(batch=10).slices(2005, seconds=512):
        sizes.append(part.stop - part.start)
        now[0] += sizes[-1]
    assert sizes == [10, 80, 510, 510, 510, 385]


def test_a_last_batch_of_one(tmp_path):
    model, data = compiled(tmp_path, "input 2\ndense 3; batchnorm\ntrain { batch 16 }"), points(17)
    history = model.fit(data, validation=data, epochs=2, progress=False)
    assert all(np.isfinite(values).all() for values in model.tensors().values())
    assert history[-1]["val_accuracy"] == np.mean(model.predict(data[0]).argmax(1) == data[1])


def test_scaling_is_learnt_once_and_from_training_data_only(tmp_path):
    (x, y), fresh, loaded, stepped = pictures(30), *(compiled(tmp_path) for _ in range(3))
    for model in (loaded, stepped):
        model.step(x[:16], y[:16])
    loaded.load(fresh.parameters())
    for model in (fresh, loaded, stepped):
        model.fit((x, y), validation=(x // 3, y), epochs=1, progress=False)
        model.fit((x // 2, y), epochs=1, progress=False)
    np.testing.assert_allclose(fresh.tensors()["input.mean"], x.mean((0, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(fresh.tensors()["input.std"], x.std((0, 2, 3)), rtol=1e-6)
    assert loaded.tensors()["input.std"].tolist() == stepped.tensors()["input.std"].tolist() == [1, 1]


def test_given_scaling_is_kept(tmp_path):
    model = compiled(tmp_path, normalize="mean=[1, 2] std=50")
    model.fit(pictures(16), progress=False)
    assert [model.tensors()[name].tolist() for name in ("input.mean", "input.std")] == [[1, 2], [50, 50]]


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant warmup=2", [1 / 2, 1, 1, 1]),
        ("step every=2 factor=0.5", [1, 1, 0.5, 0.5]),
        ("linear", [7 / 8, 5 / 8, 3 / 8, 1 / 8]),
        ("cosine", (1 + np.cos(np.pi * np.array([1, 3, 5, 7]) / 8)) / 2),
        ("plateau patience=0 factor=0.5", [1, 1, 0.5, 0.25]),
    ],
)
def test_schedules_set_each_epochs_last_rate(tmp_path, schedule, shares):
    """Validation has the opposite targets, so its loss only rises."""
    model, x = compiled(tmp_path, LINEAR, schedule=schedule, init="zeros"), points(7)[0]
    history = model.fit((x, np.ones((7, 3))), validation=(x, -np.ones((7, 3))), epochs=4, progress=False)
    np.testing.assert_allclose([line["lr"] for line in history], 0.1 * np.array(shares))
    assert history[0]["val_accuracy"] is None


@pytest.mark.parametrize("schedule", ["constant", "step every=3"])
def test_two_fits_are_one_longer_fit_or_say_why_not(tmp_path, capsys, schedule):
    whole, halves = (compiled(tmp_path, NOISY, schedule=schedule, threads=1) for _ in range(2))
    for model, epochs in [(whole, 4), (halves, 2), (halves, 2)]:
        model.fit(pictures(20), epochs=epochs, progress=False)
    is_same = np.array_equal(*(model.parameters()["dense1.weight"] for model in (whole, halves)))
    assert (is_same, capsys.readouterr().err.count("starts anew")) == (
        (True, 0) if schedule == "constant" else (False, 1)
    )


def test_scheduled_rates_reach_the_update(tmp_path):
    model = compiled(tmp_path, LINEAR, schedule="linear", init="zeros")
    model.fit((np.zeros((8, 2)), np.ones((8, 3))), epochs=2, progress=False)
    left = np.prod(1 - 2 / 3 * 0.1 * np.array([1, 0.75, 0.5, 0.25]))
    np.testing.assert_allclose(model.parameters()["dense1.bias"], 1 - left, rtol=1e-6)


def test_balanced_weights_come_from_the_training_labels(tmp_path):
    model = compiled(tmp_path, LINEAR, loss="cross_entropy weights=balanced", optimizer="sgd lr=0")
    x, y = points(10)[0], np.array([0] * 7 + [1] * 2 + [2])
    history = model.fit((x, y), epochs=1, progress=False)
    logits = model.predict(x)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(10), y]
    assert history[0]["loss"] == pytest.approx(np.mean([losses[y == label].mean() for label in range(3)]), rel=1e-5)


def test_samples_past_two_to_the_31_elements_are_found(tmp_path):
    """The zeros take no memory, as nothing reads them."""
    model = compiled(
        tmp_path, "input 4096; dense 1 init=zeros bias=false; train { normalize none; optimizer sgd lr=1 }"
    )
    x, y = np.zeros((2**19 + 2, 4096), np.uint8), np.ones((2**19 + 2, 1), np.float32)
    x[-1] = np.arange(4096) % 251
    with model.trainer((x, y)) as trainer:
        trainer.run([len(x) - 1])
    assert model.parameters()["dense1.weight"].tolist() == [(2.0 * x[-1]).tolist()]


def test_files_with_no_test_part_hold_one_out(tmp_path):
    x, y = pictures(60)
    with compiled(tmp_path).trainer(write_idx(tmp_path / "data", x, y)) as trainer:
        assert "54 samples to train on and 6 to validate on" in trainer.description
    held = write_idx(tmp_path / "held", *pictures(9, seed=1), "test-{}-idx{}-ubyte")
    with compiled(tmp_path, data=tmp_path / "data", validation=held).trainer() as trainer:
        assert "60 samples to train on and 9 to validate on" in trainer.description


def test_bad_data_is_refused_before_anything_is_written(tmp_path):
    (x, y), model = pictures(60), compiled(tmp_path)
    wrong, holed = np.where(np.arange(60) == 41, 7, y), x.astype(np.float32)
    holed[12, 1, 2, 3] = np.nan
    for arguments, message in [
        ({}, "no data to train on"),
        ({"data": write_idx(tmp_path / "data", x, wrong)}, r"train-labels-idx1-ubyte.gz .* row 41 has 7"),
        ({"data": (x, y), "validation": (x, wrong)}, r"validation arrays .* row 41 has 7"),
        ({"data": (x, y), "validation": (x, np.ones((60, 3)))}, "another kind"),
        ({"data": (holed, y)}, r"row 12 has nan at \[1, 2, 3\]"),
        ({"data": (x, y), "epochs": -1}, "epochs must be"),
    ]:
        with pytest.raises(convgen.Error, match=message):
            model.fit(**arguments, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_earlier_run_is_replaced_only_when_asked(tmp_path):
    run, data = tmp_path / "run", points(8)
    compiled(tmp_path, LINEAR).fit(data, epochs=3, out=run)
    files = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(convgen.Error, match="already holds a run"):
        compiled(tmp_path, LINEAR).fit(data, out=run)
    with pytest.raises(convgen.Error, match="Try a lower lr"):
        compiled(tmp_path, LINEAR, optimizer="sgd lr=1e30").fit(
            (points(40)[0], np.ones((40, 3))), out=run, overwrite=True
        )
    with pytest.raises(KeyboardInterrupt), compiled(tmp_path, LINEAR).trainer(data, out=run, overwrite=True):
        raise KeyboardInterrupt
    assert {path: path.read_bytes() for path in run.iterdir()} == files
    compiled(tmp_path).fit(pictures(16), epochs=1, out=run, overwrite=True)
    assert len(metrics(run)) == 1
    assert convgen.load(run).definition.input_shape == (2, 4, 5)


def test_a_folder_in_use_is_refused(tmp_path):
    write_model(tmp_path / "mine", "input 5", "model.net")
    with compiled(tmp_path, LINEAR).trainer(points(8), out=tmp_path / "running"):
        for name in ("running", "mine", "toy.net"):
            with pytest.raises(convgen.Error, match=r"in use by another|already holds|cannot use"):
                compiled(tmp_path, LINEAR).fit(points(8), out=tmp_path / name)


def test_divergence_keeps_the_last_good_weights(tmp_path):
    model, run = compiled(tmp_path, LINEAR, optimizer="sgd lr=1000"), tmp_path / "run"
    data = points(8)[0], np.ones((8, 3))
    with pytest.raises(convgen.Error, match=r"loss became (inf|nan) in epoch 4.* The weights of epoch 3 are kept"):
        model.fit(data, validation=data, epochs=100, out=run)
    assert all(np.isfinite(values).all() for values in model.tensors().values())
    assert_same_bits(convgen.load(run).tensors(), model.tensors())


def test_weights_that_only_validation_shows_to_be_ruined_are_not_saved(tmp_path):
    model, (x, y) = compiled(tmp_path, LINEAR, optimizer="sgd lr=1e30"), points(4)
    before = model.parameters()
    with pytest.raises(convgen.Error, match="validation loss became nan in epoch 1"):
        model.fit((x, y), validation=(x * 1e20, y), out=tmp_path / "run")
    assert_same_bits(model.parameters(), before)
    assert not (tmp_path / "run").exists()


def test_an_infinite_metric_is_logged_as_null(tmp_path):
    x, y = points(4)[0], np.ones((4, 3))
    history = compiled(tmp_path, LINEAR).fit((x, y), validation=(x * 1e30, y), epochs=1, out=tmp_path / "run")
    assert (history[0]["val_loss"], metrics(tmp_path / "run")[0]["val_loss"]) == (np.inf, None)


def test_a_run_that_saved_nothing_can_be_repeated(tmp_path):
    data = points(40)[0], np.ones((40, 3))
    with pytest.raises(convgen.Error, match="in epoch 1"):
        compiled(tmp_path, LINEAR, optimizer="sgd lr=1e30").fit(data, out=tmp_path / "run")
    assert len(compiled(tmp_path, LINEAR).fit(data, epochs=1, out=tmp_path / "run")) == 1


def test_an_interrupt_saves_the_latest_weights(tmp_path):
    model = compiled(tmp_path, LINEAR)
    with pytest.raises(KeyboardInterrupt), model.trainer(points(8), out=tmp_path / "run") as trainer:
        trainer.run(np.arange(4))
        raise KeyboardInterrupt
    assert_same_bits(convgen.load(tmp_path / "run").tensors(), model.tensors())


def test_a_loss_at_chance_is_pointed_out_once(capsys):
    convgen.compile(MODELS / "lenet.net", init="normal std=0.01").fit(epochs=2, progress=False)
    assert capsys.readouterr().err.count("the loss sits at chance: guessing gives 2.303") == 1


def test_good_masks_of_a_rare_class_are_not_called_chance(tmp_path, capsys):
    masks = (np.random.default_rng(0).random((8, 8, 8)) < 0.1).astype(np.int64)
    data = masks[:, None].astype(np.float32), masks
    text = "input 1x8x8; conv 2 1 init=zeros; softmax\ntrain { batch 8; optimizer sgd lr=0.1 }"
    (tmp_path / "masks.net").write_text(text)
    model = convgen.compile(tmp_path / "masks.net", target="cpu", threads=1)
    last = model.fit(data, validation=data, epochs=2, progress=False)[-1]
    assert last["val_mean_iou"] == 1 and last["loss"] > 0.5
    assert "at chance" not in capsys.readouterr().err


@pytest.mark.parametrize("bound", [0.01, 100])
def test_clipping_bounds_the_whole_gradients_norm(tmp_path, bound):
    model, data = compiled(tmp_path, LINEAR, clip=bound, normalize="none"), points(4)
    before, gradients = model.parameters(), model.gradients(*data)[1]
    norm = np.sqrt(sum((values**2).sum() for values in gradients.values()))
    assert 0.01 < norm < 100
    model.fit(data, epochs=1, progress=False)
    for name, values in model.parameters().items():
        np.testing.assert_allclose(before[name] - values, 0.1 * min(1, bound / norm) * gradients[name], atol=1e-7)


def test_patience_stops_early_and_the_best_weights_are_kept(tmp_path, capsys):
    """Training takes the outputs from 0 to 1, and so past the validation targets."""
    x, run, options = np.zeros((4, 2)), tmp_path / "run", {"init": "zeros", "epochs": 12}
    data = {"data": (x, np.ones((4, 3))), "validation": (x, np.full((4, 3), 0.19)), "out": run}
    history = compiled(tmp_path, LINEAR, patience=2, **options).fit(**data)
    assert len(history) == 5
    assert "Stopped early after epoch 5, at `patience 2`. Epoch 3 had the lowest mean abs" in capsys.readouterr().out
    assert convgen.load(run / "best.safetensors").evaluate(data["validation"])["loss"] == history[2]["val_loss"]
    assert convgen.load(run).evaluate(data["validation"])["loss"] == history[4]["val_loss"]
    assert compiled(tmp_path, LINEAR, patience=2, **options).fit(**data, resume=True) == history
    assert len(compiled(tmp_path, LINEAR, patience=4, **options).fit(**data, resume=True)) == 7


def test_a_segmenter_weighs_classes_ignores_pixels_and_reports_mean_iou(tmp_path, target):
    model, (x, y), (held_x, held_y) = (
        compiled(tmp_path, SEGMENTER, target, precision="float32"),
        masks(60),
        masks(19, 1),
    )
    last = model.fit((x, y), validation=(held_x, held_y), epochs=12, out=tmp_path / "run", progress=False)[-1]
    logits, labels = np.moveaxis(model.predict(held_x), 1, -1)[held_y != 255], held_y[held_y != 255]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
    chosen = logits.argmax(1)
    ious = [((chosen == k) & (labels == k)).sum() / ((chosen == k) | (labels == k)).sum() for k in range(3)]
    assert last["val_loss"] == pytest.approx(np.average(losses, weights=1 / np.bincount(y.ravel())[labels]), rel=1e-5)
    assert last["val_accuracy"] == pytest.approx(np.mean(chosen == labels))
    assert last["val_mean_iou"] == pytest.approx(np.mean(ious))
    assert np.mean(chosen[labels == 2] == 2) > 0.7, "the rare class is found"
    assert metrics(tmp_path / "run")[-1] == last


def test_regression_reports_its_mean_absolute_error_from_the_same_pass(tmp_path, monkeypatch):
    model, x = compiled(tmp_path, LINEAR), points(11)[0]
    y = np.random.default_rng(0).random((11, 3))
    with monkeypatch.context() as patch:
        patch.delattr(ModelState, "predict")
        line = model.fit((x, y), validation=(x, y), epochs=2, progress=False)[-1]
    assert line["val_mae"] == pytest.approx(np.abs(model.predict(x) - y).mean())
    assert "val_mae" not in model.fit(points(8), validation=points(8), epochs=1, progress=False)[0]


def test_masks_of_zeros_and_ones_get_an_iou_and_shades_an_error(tmp_path):
    model, (x, _) = compiled(tmp_path, "input 2x4x5; conv 1 1", loss="binary_cross_entropy"), masks(9)
    mask, shades = x[:, :1] > 128, x[:, :1] / 255
    (line,) = model.fit((x, mask), validation=(x, mask), epochs=1, progress=False)
    chosen = model.predict(x) > 0
    assert line["val_mean_iou"] == pytest.approx((chosen & mask).sum() / (chosen | mask).sum())
    (line,) = model.fit((x, shades), validation=(x, shades), epochs=1, progress=False)
    assert line["val_mae"] == pytest.approx(np.abs(1 / (1 + np.exp(-model.predict(x))) - shades).mean())


STACK = """\
input 2
first: dense 1 bias=false
middle: dense 1 bias=false
last: dense 1 bias=false
train { batch 1; normalize none; loss mae; optimizer sgd lr=0 }
"""


@pytest.mark.parametrize(
    ("weights", "sample", "lr", "fault"),
    [
        ((1, 1e20, 1), 1e20, 0, r"the output of middle \(line 3\)"),
        ((1e-30, 1e25, 1e25), 1, 0, r"the gradient of first.weight \(line 2\)"),
        ((1, 1e-20, 1), 1e20, 1e20, r"the update of middle.weight \(line 3\)"),
    ],
)
def test_a_nan_names_the_first_layer_that_went_wrong(tmp_path, weights, sample, lr, fault):
    """One sample does it, in the middle of a slice. By the slice's end every weight is ruined."""
    model, x = compiled(tmp_path, STACK, optimizer=f"sgd lr={lr}"), np.zeros((20, 2))
    before = {
        name: np.full_like(old, new) for (name, old), new in zip(model.parameters().items(), weights, strict=True)
    }
    model.load(before)
    x[11, 0] = sample
    message = rf"by its step 1[23]\. The first to go wrong was {fault}"
    with pytest.raises(convgen.Error, match=message), model.trainer((x, np.zeros((20, 1)))) as trainer:
        trainer.run(np.arange(20))
    assert_same_bits(model.parameters(), before)


def test_weights_that_are_broken_from_the_start_are_named(tmp_path):
    model = compiled(tmp_path, LINEAR)
    model.load(model.parameters() | {"dense1.bias": [0, np.nan, 0]})
    with pytest.raises(convgen.Error, match=r"cannot train from these weights: dense1\.bias is not finite"):
        model.fit(points(4))


def test_a_diverged_run_resumes_with_a_lower_rate(tmp_path, capsys):
    data, run = (points(8)[0], np.ones((8, 3))), tmp_path / "run"
    with pytest.raises(convgen.Error, match="loss itself overflowed: the output of dense1"):
        compiled(tmp_path, LINEAR, optimizer="sgd lr=1000").fit(data, epochs=6, out=run)
    history = compiled(tmp_path, LINEAR).fit(data, out=run, resume=True)
    assert [line["lr"] for line in history] == [1000] * 3 + [0.1] * 3
    assert "`optimizer` was sgd lr=1000" in capsys.readouterr().err


def test_each_layers_output(tmp_path, target):
    model, (x, _) = compiled(tmp_path, target=target), pictures(17)
    outputs = model.state.layer_outputs(x)
    assert list(outputs) == ["input", "conv1", "batchnorm1", "relu1", "flatten1", "dropout1", "dense1"]
    assert np.array_equal(outputs["input"], x)
    assert np.array_equal(outputs["dropout1"], np.maximum(outputs["batchnorm1"], 0).reshape(17, -1))
    np.testing.assert_allclose(outputs["dense1"], model.predict(x), rtol=1e-5, atol=1e-4)
    in_training = model.state.layer_outputs(x, training=True)
    np.testing.assert_allclose(in_training["batchnorm1"].std(axis=(0, 2, 3)), 1, rtol=1e-4)
    assert np.count_nonzero(in_training["dropout1"]) < np.count_nonzero(in_training["flatten1"])
