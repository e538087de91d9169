"""No value, however large or NaN, changes a causal layer's earlier outputs, or another sample's prediction."""

import numpy as np
import pytest

import convgen
from convgen.backends.cpu import machine, toolchain
from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.direct_conv import DirectPlan
from convgen.backends.cpu.kernels.polyphase import PolyphasePlan
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from tests.agreement import compiled
from tests.portability.builds import EVERY_KERNEL

GLITCHES = (np.nan, np.inf, 1e9)
# Each keeps the length, so that an output's place is that of its newest input.
SIGNAL_LAYERS = [
    "conv 32 3 pad=causal",
    "conv 17 2 pad=causal",
    "conv 17 4 pad=causal dilation=3",
    "conv 20 7 pad=causal dilation=2",
    "conv 18 5 pad=[[4, 0]]",
    "conv 16 3 pad=full; crop 48 at=start",
    "conv 3 3 pad=causal",
    "conv 1 1",
    "conv 2 4 stride=2 pad=causal; deconv 5 3 stride=2 pad=causal",
    "deconv 18 3 pad=causal",
    "deconv 2 5 pad=causal",
    "depthwise 5 pad=causal; layernorm",
]
IMAGE_LAYERS = ["conv 18 3 pad=causal", "conv 2 3x2 pad=causal", "deconv 17 3 pad=causal"]
IMAGE_LAYERS += ["conv 2 4 stride=2 pad=causal; deconv 5 3 stride=2 pad=causal"]


def side_by_side(shape, layers):
    branches = "\n".join(f"from x; {layer}; end{i}: identity" for i, layer in enumerate(layers))
    return f"x: input {shape}\n{branches}\nfrom end0; concat {' '.join(f'end{i}' for i in range(1, len(layers)))}"


def assert_causal(model, axis, steps):
    """Each step and glitch has a sample of its own, and is compared with a clean sample in the same place."""
    cases = [(step, glitch) for step in steps for glitch in GLITCHES]
    clean = np.random.default_rng(0).standard_normal((len(cases), *model.definition.input_shape), np.float32)
    spoilt = clean.copy()
    for sample, (step, glitch) in zip(spoilt, cases, strict=True):
        np.moveaxis(sample, axis, 0)[step] = glitch
    before, after = (np.moveaxis(model.predict(x), axis, 1) for x in (clean, spoilt))
    for old, new, (step, glitch) in zip(before, after, cases, strict=True):
        np.testing.assert_array_equal(new[:step], old[:step], f"{glitch} at step {step}")
        assert not np.array_equal(new[step], old[step])


def test_the_default_plans(target, tmp_path):
    steps = range(256, 262) if target == "cpu" else [259]
    model = compiled(tmp_path, "input 32x300; conv 32 3 pad=causal", target, batch=3, precision="float32")
    assert_causal(model, -1, steps)


@pytest.mark.parametrize(
    ("shape", "layers", "axes"),
    [("6x48", SIGNAL_LAYERS, [-1]), ("4x10x12", IMAGE_LAYERS, [-1, -2])],
    ids=["1-D", "2-D"],
)
class TestEveryKindOfPadding:
    @pytest.mark.parametrize(
        ("family", "chosen"), [(WinogradPlan, machine.AVX512), (DirectPlan, machine.AVX2)], ids=["winograd", "folded"]
    )
    def test_with_the_plans_that_mix_pixels(self, shape, layers, axes, family, chosen, tmp_path, monkeypatch):
        def most_mixing(plans):
            if polyphase := [plan for plan in plans if isinstance(plan, PolyphasePlan)]:
                return polyphase[0]
            own = [plan for plan in plans if isinstance(plan, family)]
            return max(own, key=lambda plan: plan.points if family is WinogradPlan else plan.fold, default=plans[0])

        monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))  # the cache cannot know of forced plans
        monkeypatch.setattr(toolchain.Toolchain, "machine", chosen)
        monkeypatch.setattr(tiles, "choose", most_mixing)
        model = compiled(tmp_path, side_by_side(shape, layers), "cpu", batch=4, threads=1, precision="float32")
        for axis in axes:
            assert_causal(model, axis, range(1, 10))

    def test_on_cuda(self, shape, layers, axes, gpu, no_megakernels, tmp_path):
        model = compiled(tmp_path, side_by_side(shape, layers), gpu, batch=4, precision="float32")
        for axis in axes:
            assert_causal(model, axis, [5, 6])


def test_a_volume_is_causal_along_its_transformed_depth(tmp_path, monkeypatch):
    def deepest(plans):
        own = [plan for plan in plans if isinstance(plan, WinogradPlan)]
        return max(own, key=lambda plan: plan.depth.outputs)

    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tiles, "choose", deepest)
    text = "input 3x9x4x5; conv 5 3 pad=[[2, 0], [1, 1], [1, 1]]"
    assert_causal(compiled(tmp_path, text, "cpu", batch=4, threads=1, precision="float32"), -3, range(1, 9))


@pytest.mark.parametrize("filters", [1, 3])
def test_a_folded_kernel_gives_pytorchs_nans_and_infinities(filters, tmp_path):
    torch = pytest.importorskip("torch")
    model = compiled(tmp_path, f"input 2x64; conv {filters} 3 pad=causal", "cpu", batch=2, precision="float32")
    x = np.random.default_rng(0).standard_normal((2, 2, 64), np.float32)
    x[0, 0, 21], x[1, 1, 42] = np.nan, np.inf
    padded, weight, bias = (
        torch.tensor(v).double() for v in (np.pad(x, [(0, 0), (0, 0), (2, 0)]), *model.parameters().values())
    )
    np.testing.assert_allclose(model.predict(x), torch.conv1d(padded, weight, bias), atol=1e-5)


@pytest.mark.sweep(every=3)
def test_a_nan_stays_in_its_sample(target):
    model = convgen.compile(EVERY_KERNEL, target=target, threads=2, batch=3, set={"wide": 8})
    clean = np.random.default_rng(0).standard_normal((3, *model.definition.input_shape), np.float32)
    spoilt, expected = clean.copy(), model.predict(clean)
    spoilt[1] = np.nan
    actual = model.predict(spoilt)
    assert np.isnan(actual[1]).all()
    np.testing.assert_array_equal(actual[::2], expected[::2])
    np.testing.assert_array_equal(model.predict(clean), expected)  # nor does it wait in the workspace
