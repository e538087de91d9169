"""A microcontroller's plans give Python's numbers in little memory. They run on this machine, which can emulate any."""

import ctypes
import os
from random import Random

import numpy as np
import pytest

from tests.exporters.test_standalone import Library, assert_close, trained
from tests.portability.builds import needs
from tests.random_models import random_model
from tests.toys import compiled

pytestmark = needs("cc")
MODELS = int(os.environ.get("CONVGEN_TEST_MODELS", "24"))
CPUS = ("cortex-m4", "cortex-m55", "cortex-m0")
SEPARABLE = "input 1x24x8; conv 32 3 pad=same; relu; repeat 4 { depthwise 3 pad=same; relu; conv 32 1; relu }"
INVERTED = """block inverted(width, k, d) {
  let narrow = channels
  conv width k pad=same; relu; depthwise 3 pad=same dilation=d; conv narrow k pad=same; add in
}"""
# With the largest map's bytes, and how many times those the arena may take.
LEAN = {
    "in place": (SEPARABLE, 32 * 24 * 8, 1.12),
    "residual": (
        "input 8x40x9; block b { conv 8 3 pad=same; relu; conv 8 3 pad=same; add in }; b; b",
        8 * 40 * 9,
        1.25,
    ),
    "inverted": ("input 4x33x7; conv 24 1; relu; depthwise 3 stride=2 pad=1; gelu; conv 4 1", 24 * 33 * 7, 0.3),
    "pooled": ("input 1x30x11; conv 13 5 dilation=2 pad=7x3; maxpool 3 stride=2 pad=1; conv 3 2", 13 * 36 * 9, 0.35),
    "causal": ("input 12x5x11; conv 8 3 pad=causal; maxpool 2", 12 * 5 * 11, 1.4),
    "volume": ("input 2x14x4x5; conv 12 3 pad=1 groups=2; tanh; conv 2 3x1x2 stride=3x1x1", 12 * 14 * 4 * 5, 0.5),
    "signal": ("input 3x301; conv 8 5 pad=same; relu; conv 8 3 dilation=4 pad=same; maxpool 2", 8 * 301, 1.1),
    "transposed": ("input 5x6x7; deconv 5 3 stride=2 pad=1 groups=5; deconv 3 4 stride=3", 3 * 34 * 40, 1.2),
}


def library_for(model, folder, **options):
    """With a border behind the arena, which must stay as it is."""
    exported = model.export(folder, **options)
    library = Library(exported)
    library.arena = np.full(exported.arena_bytes + 256, 255, np.uint8)
    return library, exported.arena_bytes


def assert_predicts(model, folder, cpu):
    x = trained(model, 2).astype(np.float32)
    (library, size), expected = library_for(model, folder, cpu=cpu), model.predict(x)
    scale = np.abs(expected).max() or 1
    assert_close(library.predict(x, expected.shape[1:]) / scale, expected / scale)
    assert_runs(library, x[0], expected[0], scale)
    assert (library.arena[size:] == 255).all()
    return size


def assert_runs(library, sample, expected, scale=1):
    """Inside the arena."""
    numbers = library.arena.view(np.float32)

    def at(function):
        return numbers[(library.call(function, gives=ctypes.c_void_p) - numbers.ctypes.data) // 4 :]

    at("input")[: sample.size] = np.moveaxis(sample, 0, -1).ravel()
    assert_close(at("run")[: expected.size] / scale, np.moveaxis(expected, 0, -1).ravel() / scale)


@pytest.mark.parametrize("cpu", CPUS[:2])
@pytest.mark.parametrize("name", LEAN)
@pytest.mark.sweep(every=6)
def test_the_arena_is_about_one_map_or_less(name, cpu, tmp_path):
    text, largest, share = LEAN[name]
    assert assert_predicts(compiled(tmp_path, text, threads=1), tmp_path / "c", cpu) <= 4 * largest * share


def random_stack(seed):
    """Windows of all kinds on tall maps, which make for leads, chains and moves."""
    random = Random(seed)

    def window():
        kernel = random.choice([1, 2, 3, 3, 5])
        return f"{kernel} stride={random.choice([1, 1, 1, 2])} pad={random.choice(['same', kernel // 2])}"

    def layer():
        filters = random.choice([3, 8, 16, 21, 48])
        branch = f"inverted {filters} {random.choice([1, 3])} {random.choice([1, 1, 2])}"
        return random.choice([f"conv {filters} {window()}", f"depthwise {window()}", f"maxpool {window()}", branch])

    shape = f"{random.choice([1, 3, 16])}x{random.randrange(20, 40)}x{random.randrange(3, 20)}"
    layers = (layer() + random.choice(["", "; relu", "; tanh"]) for _ in range(5))
    return "; ".join([INVERTED, f"input {shape}", *layers])


@pytest.mark.parametrize("seed", range(MODELS))
@pytest.mark.sweep(every=16)
def test_random_model(seed, tmp_path):
    text = random_stack(seed) if seed % 2 else random_model(seed)[0]
    assert_predicts(compiled(tmp_path, text, threads=1), tmp_path / "c", CPUS[seed % 3])


@pytest.mark.parametrize("cpu", ["cortex-m4", "native"])
@pytest.mark.sweep(every=4)
def test_training_a_head(cpu, tmp_path):
    """Frozen layers drop out as they do in Python, and their weights stay out of the arena."""
    text = """input 1x24x8; conv 32 3 pad=same; batchnorm; relu; dropout 0.2; repeat 2 { conv 32 3 pad=same; relu }
    global_avgpool; dense 4; train { batch 4; optimizer adam; freeze }"""
    model = compiled(tmp_path, text, threads=1)
    x, y = trained(model, 4), np.arange(4)
    library, size = library_for(model, tmp_path / "c", cpu=cpu, train=True)
    library.init()
    for count in (4, 3):
        assert_close(library.train(x[:count], y[:count], 0.001), model.step(x[:count], y[:count], lr=0.001))
        assert_close(library.predict(x, (4,)), model.predict(x))
    assert library.weight_bytes < 4 * 200
    if cpu != "native":
        assert size < 1.15 * model.export(tmp_path / "predicting", cpu=cpu).arena_bytes


def test_an_input_in_the_arena_outlasts_the_packing_of_new_weights(tmp_path):
    unit = "conv 16 3 pad=same bias=false; batchnorm; relu"  # such a bias's gradient is noise, which Adam magnifies
    text = f"input 16x8x8; repeat 2 {{ {unit} }}; global_avgpool; dense 4; train {{ batch 2 }}"
    model = compiled(tmp_path, text, threads=1)
    x, y = trained(model, 2), np.arange(2)
    library, _ = library_for(model, tmp_path / "c", train=True)
    library.init()
    assert_close(library.train(x, y, 0.01), model.step(x, y, lr=0.01))
    for sample, expected in zip(x, model.predict(x), strict=True):
        assert_runs(library, sample, expected)
