"""Readers, splits and statistics."""

import gzip

import numpy as np
import pytest

import convgen
from convgen.data.dataset import Split, hold_out
from convgen.data.sources import open_dataset
from convgen.data.statistics import balanced_weights, channel_scaling, class_counts
from tests.toys import idx_bytes, write_idx

X = np.random.default_rng(0).integers(0, 256, (30, 4, 5), np.uint8)
Y = np.arange(30) % 3
SHAPE = (1, 4, 5)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train-{}-idx{}-ubyte.gz", "t10k-{}-idx{}-ubyte.gz"),
        ("train-{}-idx{}-ubyte", "t10k-{}-idx{}-ubyte"),
        ("train-{}.idx{}-ubyte", "t10k-{}.idx{}-ubyte.gz"),
        ("emnist-digits-train-{}-idx{}-ubyte.gz", "emnist-digits-test-{}-idx{}-ubyte.gz"),
        ("Train_{}.IDX{}", "Validation_{}.IDX{}"),
        ("{}-idx{}-ubyte", "test-{}-idx{}-ubyte"),
    ],
)
def test_idx_names(tmp_path, train, test):
    write_idx(tmp_path, X, Y, train)
    write_idx(tmp_path, X[:7], Y[:7], test)
    (tmp_path / "._train-images-idx3-ubyte").write_text("macOS leaves these")
    dataset = open_dataset(tmp_path, SHAPE)
    assert dataset.train.inputs.dtype == np.uint8
    np.testing.assert_array_equal(dataset.train.inputs, X[:, None])
    np.testing.assert_array_equal(dataset.train.targets, Y)
    assert len(dataset.test) == 7


def test_content_tells_whether_a_file_is_packed(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(idx_bytes(X))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(gzip.compress(idx_bytes(Y.astype(np.int32))))
    train = open_dataset(str(tmp_path), SHAPE).train
    np.testing.assert_array_equal(train.inputs[:, 0], X)
    np.testing.assert_array_equal(train.targets, Y)


def test_torchvision_folder(tmp_path):
    write_idx(tmp_path / "raw", X, Y)
    write_idx(tmp_path / "raw", X, Y, "train-{}-idx{}-ubyte")
    assert "ubyte and" in open_dataset(tmp_path, SHAPE).train.origin


@pytest.mark.parametrize("given", [".", "MNIST/train-images-idx3-ubyte.gz"])
def test_a_path_next_to_the_data_gets_a_hint(tmp_path, given):
    write_idx(tmp_path / "MNIST", X, Y)
    with pytest.raises(convgen.Error, match=r"Try .*MNIST$"):
        open_dataset(tmp_path / given, SHAPE)


def test_one_of_several_data_sets_is_named(tmp_path):
    write_idx(tmp_path, X, Y, "emnist-digits-train-{}-idx{}-ubyte.gz")
    write_idx(tmp_path, X[:9], Y[:9], "emnist-letters-train-{}-idx{}-ubyte.gz")
    with pytest.raises(convgen.Error, match="several data sets: emnist-digits, emnist-letters"):
        open_dataset(tmp_path, SHAPE)
    assert len(open_dataset(tmp_path / "emnist-letters", SHAPE).train) == 9


def test_samples_take_the_models_shape(tmp_path):
    write_idx(tmp_path, X.astype(np.float32), Y)
    for shape, expected in [((20,), X.reshape(30, 20)), ((4, 5), X), ((5, 4), X.transpose(0, 2, 1))]:
        np.testing.assert_array_equal(open_dataset(tmp_path, shape).train.inputs, expected)
    with pytest.raises(convgen.Error, match="are 4x5, but the model's input is 1x5x4"):
        open_dataset(tmp_path, (1, 5, 4))


PACKED = gzip.compress(idx_bytes(X))
DAMAGE = {
    "empty": (b"", "cut short"),
    "in the header": (idx_bytes(X)[:9], "cut short"),
    "in the values": (idx_bytes(X)[:-1], "cut short"),
    "in the packing": (PACKED[:-30], "cut short"),
    "in the checksum": (PACKED[:-3], "cut short"),
    "packed when cut": (gzip.compress(idx_bytes(X)[:-1]), "cut short"),
    "vast": (bytes([0, 0, 8, 3]) + b"\xff" * 40, "cut short"),
    "flipped bits": (PACKED[:200] + bytes([PACKED[200] ^ 1]) + PACKED[201:], "damaged gzip"),
    "bad block": (PACKED[:10] + b"\xff" * 50, "damaged gzip"),
    "too long": (idx_bytes(X) + b"\0", "longer than the 30x4x5"),
    "no samples": (idx_bytes(X[:0]), "no samples"),
    "web page": (b"\n<!DOCTYPE html><title>403</title>", "web page"),
    "packed web page": (gzip.compress(b"<html>"), "web page"),
    "git lfs": (b"version https://git-lfs", "not an IDX file"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, damage):
    content, message = DAMAGE[damage]
    (write_idx(tmp_path, X, Y) / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(convgen.Error, match=f"train-images-idx3-ubyte.gz .*{message}"):
        open_dataset(tmp_path, SHAPE)


def test_missing_data(tmp_path):
    with pytest.raises(convgen.Error, match=r"no data at .*mnist_sample"):
        open_dataset("mnist_smple", SHAPE)
    with pytest.raises(convgen.Error, match=r"cannot find a data set .* IDX"):
        open_dataset(tmp_path, SHAPE)
    with pytest.raises(convgen.Error, match="pair of arrays"):
        open_dataset(X, SHAPE)
    (write_idx(tmp_path, X, Y) / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(convgen.Error, match="no file of labels"):
        open_dataset(tmp_path, SHAPE)


def test_the_built_in_sample_is_balanced():
    dataset = open_dataset("mnist_sample", (1, 28, 28))
    assert np.bincount(dataset.train.targets).tolist() == [600] * 10
    assert np.bincount(dataset.test.targets).tolist() == [100] * 10


def test_holding_out_is_stratified_and_seeded():
    samples = Split(np.arange(231), np.repeat([0, 1, 2], [200, 30, 1]), "numbers")
    train, held = hold_out(samples, np.random.default_rng(1), by_class=True)
    assert np.bincount(held.targets).tolist() == [20, 3]
    assert sorted([*train.inputs, *held.inputs]) == list(range(231))
    np.testing.assert_array_equal(samples.targets[held.inputs], held.targets)
    again, other = (hold_out(samples, np.random.default_rng(seed), by_class=True)[1].inputs for seed in (1, 2))
    assert again.tolist() == held.inputs.tolist() != other.tolist()
    assert hold_out(Split(X[:3], Y[:3], "few"), np.random.default_rng(1), by_class=False)[1] is None


@pytest.mark.parametrize(
    "make",
    [
        lambda random: random.integers(250, 256, (1000, 3, 9, 7), np.uint8),
        lambda random: random.integers(0, 256, (2, 2, 600, 500), np.uint8),
        lambda random: random.normal([[1e9], [0]], [[1], [1e-9]], (3000, 2, 100)),
        lambda random: random.normal(1e4, 1, (5000, 4)).astype(np.float32),
        lambda random: random.integers(-(2**40), 2**40, (50, 2)),
    ],
)
def test_scaling_is_accurate(make):
    inputs = make(np.random.default_rng(0))
    by_channel = np.moveaxis(inputs, 1, 0).reshape(inputs.shape[1], -1).astype(np.longdouble)
    mean, deviation = channel_scaling(inputs)
    np.testing.assert_allclose(mean, by_channel.mean(1), rtol=1e-9)
    np.testing.assert_allclose(deviation, by_channel.std(1), rtol=1e-9)


def test_scaling_of_constant_channels_and_flat_pixels():
    assert np.array(channel_scaling(np.full((7, 1, 3), 0.1))).tolist() == [[0.1], [1]]
    assert np.array(channel_scaling(np.full((7, 1, 3), 9, np.uint8))).tolist() == [[9], [1]]
    assert np.array(channel_scaling(np.uint8([[0, 4], [0, 4]]))).tolist() == [[2, 2], [2, 2]]


def test_balanced_weights_skip_ignored_and_absent_classes():
    counts = class_counts(np.uint8([0, 0, 0, 255, 2]), 3, ignore=255)
    assert counts.tolist() == [3, 0, 1]
    np.testing.assert_allclose(balanced_weights(counts), [2 / 3, 1, 2])
