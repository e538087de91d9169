"""A frozen backbone runs once."""

import numpy as np
import pytest

import convgen
from convgen.training import fine_tuning
from tests.command_line import noise
from tests.toys import compiled

MODEL = """\
input 3x6x6
skip: conv 4 3 pad=1; batchnorm; relu
conv 8 3 pad=1; backbone: relu
concat skip; dropout 0.2
conv 3 1; batchnorm
train { freeze until=backbone; batch 4; epochs 3; precision float64 }
"""
X, Y = noise(14, 3, 6, 6), noise(14, 6, 6) % 3


@pytest.fixture
def fitted(tmp_path):
    def fit(target="cpu", augment=None, **options):
        (tmp_path / "toy.net").write_text(MODEL)
        model = convgen.compile(tmp_path / "toy.net", target=target, threads=1, augment=augment)
        return model.fit((X[:10], Y[:10]), validation=(X[10:], Y[10:]), progress=False, **options), model.tensors()

    return fit


@pytest.fixture
def computed(monkeypatch):
    """The number of samples in each split whose features are computed."""
    counts, bar = [], fine_tuning.bar
    monkeypatch.setattr(fine_tuning, "bar", lambda text, count: counts.append(count) or bar(text, count))
    return counts


def test_the_result_is_that_of_running_the_backbone_each_time(fitted, computed, target, monkeypatch):
    history, tensors = fitted(target)
    assert computed == [10, 4]
    monkeypatch.setattr(fine_tuning, "_MEMORY_SHARE", 0)
    expected_history, expected = fitted(target)
    assert computed == [10, 4]
    for name in ("loss", "val_loss", "val_accuracy"):
        np.testing.assert_allclose([each[name] for each in history], [each[name] for each in expected_history])
    for name, values in expected.items():
        np.testing.assert_allclose(tensors[name], values, atol=1e-7)


def test_a_resumed_run_has_the_same_bits(fitted, tmp_path):
    fitted(out=tmp_path / "run", stop_after=1)
    np.testing.assert_equal(fitted(out=tmp_path / "run", resume=True)[1], fitted()[1])


def test_augmented_samples_are_not_cached(fitted, computed):
    fitted(augment="flip")
    assert computed == []


def test_a_loss_may_read_a_frozen_branch_that_no_output_needs(tmp_path, computed, monkeypatch):
    text = """input 8; trunk: dense 32; teacher: dense 1; from trunk; relu; dense 32; relu; dense 1
        train { freeze; epochs 2; loss ((prediction - target) ** 2 + (prediction - teacher) ** 2) }"""
    data = noise(14, 8), noise(14, 1) / 255
    losses = [compiled(tmp_path, text).fit(data, progress=False)[-1]["loss"]]
    monkeypatch.setattr(fine_tuning, "_MEMORY_SHARE", 0)
    losses += [compiled(tmp_path, text).fit(data, progress=False)[-1]["loss"]]
    assert computed == [14] and losses[0] == pytest.approx(losses[1], rel=1e-5)
