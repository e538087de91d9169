"""A run saves batch-norm statistics that fit its weights."""

import numpy as np
import pytest

import convgen
from convgen.training import precise_norm
from tests.runs.test_history import as_version_1
from tests.toys import CLASSIFIER, assert_same_bits, compiled, pictures


def assert_fits(model, x):
    """`x` was one batch."""
    values, tensors = model.state.layer_outputs(x)["conv1"], model.tensors()
    np.testing.assert_allclose(tensors["batchnorm1.running_mean"], values.mean((0, 2, 3)), atol=2e-3)
    np.testing.assert_allclose(tensors["batchnorm1.running_var"], values.var((0, 2, 3), ddof=1), rtol=2e-3)


def test_a_short_run_saves_the_statistics_of_its_last_weights(tmp_path, target):
    data = pictures(16)
    compiled(tmp_path, target=target).fit(data, out=tmp_path / "run", progress=False)
    assert_fits(convgen.load(tmp_path / "run", target="cpu"), data[0])


def test_averaged_weights_get_their_own_statistics_however_long_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(precise_norm, "_TIME_CONSTANTS", 0.1)
    model, data = compiled(tmp_path, ema="0.9 warmup=true", optimizer="adam 0.1"), pictures(16)
    model.fit(data, epochs=6, progress=False)
    assert_fits(model, data[0])


def test_an_interrupted_run_and_fine_tuning_save_statistics_that_fit(tmp_path):
    x, y = pictures(16)
    with pytest.raises(KeyboardInterrupt), compiled(tmp_path).trainer((x, y), out=tmp_path / "run") as trainer:
        trainer.run(np.arange(16))
        raise KeyboardInterrupt
    assert_fits(convgen.load(tmp_path / "run"), x)
    tuned = compiled(tmp_path, weights=tmp_path / "run")
    tuned.fit((x // 3, y), progress=False)
    assert_fits(tuned, x // 3)


@pytest.mark.parametrize(
    ("text", "settings"),
    [(CLASSIFIER, {"freeze": True}), (CLASSIFIER.replace("batchnorm", "batchnorm momentum=0"), {})],
)
def test_statistics_that_are_meant_to_stay_do(tmp_path, text, settings):
    model = compiled(tmp_path, text, **settings)
    model.fit(pictures(16), progress=False)
    assert model.tensors()["batchnorm1.running_var"].tolist() == [1, 1, 1]


def test_batches_of_one_value_leave_the_variance(tmp_path):
    model = compiled(tmp_path, "input 2; batchnorm; dense 3; train { batch 1; normalize none; epochs 1 }")
    model.fit((np.float32([[1, 2], [3, 6]]), [0, 1]), progress=False)
    np.testing.assert_allclose(model.tensors()["batchnorm1.running_mean"], [2, 4], rtol=1e-6)
    assert model.tensors()["batchnorm1.running_var"].tolist() == [1, 1]


@pytest.mark.parametrize("reason", ["long", "older"])
def test_a_long_run_and_an_older_one_keep_running_averages(tmp_path, monkeypatch, reason):
    (x, y), run = pictures(16), tmp_path / "run"
    first, resumed = compiled(tmp_path), compiled(tmp_path)
    first.fit((x, y), out=run, stop_after=1, progress=False)
    as_version_1(run) if reason == "older" else monkeypatch.setattr(precise_norm, "_TIME_CONSTANTS", 0.1)
    with resumed.trainer((x, y), out=run, resume=True) as trainer:
        order = trainer.shuffled()
        trainer.run(order)
        trainer.finish_epoch()
    first.step(x[order], y[order])
    assert_same_bits(resumed.tensors(), first.tensors())
