"""What small float64 models miss on the CPU: the plans of large ones, special values, and unusual compiler flags."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from convgen import Error
from convgen.backends.cpu import machine, toolchain
from tests.agreement import Pair, assert_close, compiled
from tests.portability.builds import ON_LINUX, ON_X86, compile_for, generated, needs
from tests.random_models import random_model

WIDE_POOL = "maxpool 7 stride=1 pad=3"


@pytest.mark.parametrize(("seed", "batch", "threads"), [(39, 2, 3), (49, 3, 1)])
def test_large_random_model(seed, batch, threads, tmp_path, monkeypatch):
    """With small caches, so that rows have several segments, passes have stages, and stores stream."""
    small = machine.Machine("small caches", 64, 32, l1_bytes=4 << 10, l2_bytes=16 << 10)
    monkeypatch.setattr(toolchain.Toolchain, "machine", small)
    text, class_labels = random_model(seed, large=True)
    print(text)
    pair = Pair(tmp_path, text, "cpu", batch, class_labels, seed, threads=threads)
    x, y = pair.samples(batch)
    for count in (batch, batch - 1):
        pair.assert_same_gradients(x[:count], y[:count])


def test_a_pool_by_axis_keeps_infinities_and_nan(tmp_path):
    x = np.random.default_rng(0).choice(np.float32([0, -0.0, -1, -np.inf]), (4, 3, 12, 13))
    x[0], x[1, :, 2, 3], x[2, :, 9, 9] = -np.inf, np.nan, np.inf
    model = compiled(tmp_path, f"input 3x12x13; {WIDE_POOL}", "cpu", precision="float32", threads=1)
    np.testing.assert_array_equal(model.predict(x), functional.max_pool2d(torch.from_numpy(x), 7, 1, 3))


def test_a_pool_by_axis_breaks_ties_as_pytorch_does(tmp_path):
    """Whole numbers tie at pixels whose inputs differ, so the gradient shows which won."""
    pair = Pair(tmp_path, f"input 3x12x13; conv 5 1; {WIDE_POOL}", "cpu", batch=4, threads=1)
    weights = {name: np.sign(values) for name, values in pair.model.tensors().items()}
    pair.model.load(weights)
    for name, tensor in pair.twin.tensors().items():
        tensor.data.numpy()[...] = weights[name]
    x, y = pair.samples(4)
    pair.assert_same_gradients(np.sign(x), y)


@ON_LINUX
@ON_X86
@needs("gcc")
def test_inline_assembly_holds_in_either_dialect(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("CFLAGS", "-masm=intel")
    model = compiled(tmp_path, "input 3; relu6; softmax", "cpu", precision="float32", threads=1)
    np.testing.assert_allclose(model.predict([[-1, 2, 9]])[0], np.exp([0, 2, 6]) / np.exp([0, 2, 6]).sum(), rtol=1e-6)


@ON_LINUX
@ON_X86
@needs("gcc")
def test_float64_builds_with_sse2_alone(tmp_path, monkeypatch):
    """It cannot compare 64-bit integers, and gcc 12 crashes on some masks of two doubles."""
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("CFLAGS", "-march=x86-64")
    pair = Pair(tmp_path, f"input 3x12x13; {WIDE_POOL}", "cpu", batch=4, threads=1)
    x, y = pair.samples(4)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x, y)


@ON_LINUX
@ON_X86
@needs("gcc")
def test_a_kernel_that_only_streams_gives_no_warning(tmp_path):
    model = compiled(tmp_path, "input 64x64x64; batchnorm; conv 64 3", "cpu", precision="float32", batch=8, threads=1)
    text = generated(model, machine.AVX512)
    assert "  store_nontemporal(" in text
    (tmp_path / "model.c").write_text(text, encoding="utf-8")
    compile_for(machine.AVX512, ("gcc",), "-Wall", "-Wextra", "-Werror", "-fsyntax-only", tmp_path / "model.c")


def test_augmenting_refuses_more_pixels_than_float32_can_number(tmp_path):
    x = np.zeros((1, 1, 3000, 3000), np.float32)
    with pytest.raises(Error, match="at most 8,388,608 pixels"):
        compiled(tmp_path, "input 1x3000x3000; conv 1 1; train { augment flip }", "cpu", batch=1).gradients(x, x)
