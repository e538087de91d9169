"""At full size, tiles give the result of the model built at the photo's size."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import convgen
from convgen.graph.named import SOLE
from convgen.language import parse_model
from convgen.prediction import image_runner
from convgen.prediction.tiling import stitch
from tests.command_line import as_json, noise, save_image
from tests.oracle import Twin


@pytest.fixture(autouse=True)
def _small_tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(image_runner, "_TILE_SIDES", (12,))


def run_by_torch(definition, tensors):
    twin = Twin(definition, tensors, torch.float64).eval()
    return lambda x: twin(torch.tensor(x, dtype=torch.float64)).detach().numpy()


class TilesByTorch(image_runner.FullSizeRunner):
    """Needs no builds, so that many models can be tried."""

    def _new_state(self, height, width):
        definition = self._resized(height, width)
        predict = run_by_torch(definition, self._model.tensors())
        sizes = {"input_shape": definition.input_shape, "options": SimpleNamespace(batch=1)}
        return SimpleNamespace(outputs=lambda x: {SOLE: predict(x)}, **sizes)


def random_layers(pick):
    def pad():
        return pick(["valid", "same", "same", "same", "full", "causal", 1, [[0, 1], [1, 0]]])

    def shrinking():
        return pick(
            [
                f"conv 2 {pick([2, 3, '4x3'])} stride={pick([2, 3, '2x1'])} pad={pad()}",
                f"{pick(['maxpool', 'avgpool'])} {pick([2, 3])} stride=2 pad={pad()} ceil={pick(['true', 'false'])}",
            ]
        )

    def mode():
        return pick(["nearest", "nearest", "bilinear", "bilinear", "bilinear align_corners=true"])

    lines = ["conv 2 1"]
    for number in range(pick([1, 2, 3])):
        here, place = f"t{number}", pick(["center", "start", "end"])
        choices = [
            f"conv 2 {pick([1, 2, 3, 5])} dilation={pick([1, 2])} pad={pad()}; tanh",
            shrinking(),
            f"upsample 2 mode={mode()}",
            f"deconv 2 {pick([2, 3, 4])} stride={pick([1, 2, 3])} dilation={pick([1, 2])} pad={pad()}",
            "conv 8 3 pad=same; pixel_shuffle 2",
            f"pad {pick([1, [[0, 1], [1, 1]]])} mode={pick(['zeros', 'reflect', 'replicate', 'circular'])}; conv 2 3",
            pick([f"upsample {pick([0.5, 1.5])} mode={mode()}", f"reduce max; map (x * {here})", "instancenorm"]),
            *[f"{shrinking()}; upsample like={here} mode={mode()}; add {here}"] * 3,
            f"conv 2 4; a{here}: tanh; from {here}; crop like=a{here} at={place}; mul a{here}",
            pick(["groupnorm 1", "layernorm", "batchnorm", f"global_maxpool; mul {here}"]),
            pick([f"upsample size=5; upsample like={here}", f"crop 2; upsample like={here}; add {here}"]),
        ]
        lines += [f"{here}: identity", pick(choices)]
    return "; ".join(lines)


@pytest.mark.slow
def test_random_models_give_the_whole_images_result():
    tiled = compared = 0
    for seed in range(60):
        pick = random.Random(seed).choice
        layers, size = random_layers(pick), (pick(range(40, 200)), pick(range(40, 200)))
        Path("toy.net").write_text(f"input 1x{pick([24, 25, 30])}x{pick([24, 27, 32])}; {layers}")
        try:
            model = convgen.compile("toy.net", target="cpu", threads=1)
            runner = TilesByTorch(model)
        except convgen.Error:
            continue
        x = np.random.default_rng(seed).normal(size=(1, *size))
        outputs = runner.outputs("x", x, on_image=False)
        result, axes = stitch(outputs.tiles, outputs.axes, lambda block: block), outputs.axes
        # Where the model would give no output for the photo's end, that end is repeated.
        paddings = [(0, each.tiles.starts[-1] + each.tiles.length - n) for each, n in zip(axes, size, strict=True)]
        own = parse_model(f"input {[*x.shape]}; {layers}", "toy.net").output_shape[1:]
        for (_, padding), cells, kept in zip(paddings, own, result.shape[1:], strict=True):
            assert not padding or cells < kept, layers
        x = np.pad(x, [(0, 0), *paddings], "edge")
        whole = run_by_torch(parse_model(f"input {[*x.shape]}; {layers}", "toy.net"), model.tensors())(x[None])[0]
        assert all(0 <= full - kept < 8 for full, kept in zip(whole.shape, result.shape, strict=True)), layers
        np.testing.assert_allclose(result, whole[:, : result.shape[1], : result.shape[2]], atol=1e-9, err_msg=layers)
        compared += x.shape[1:] == size
        tiled += any(each.tiles.seams for each in axes)
    assert tiled >= 25 and compared >= 40


@pytest.mark.parametrize(
    "layers",
    [
        "avgpool 2 ceil=true; upsample like=x mode=bilinear align_corners=true",
        "filter gaussian stride=2 pad=same; upsample like=x",
    ],
)
def test_the_command_gives_the_whole_images_result(layers):
    pixels, text = noise(1, 101, 90), "x: input {}; {}; concat x"
    Path("toy.net").write_text(text.format("1x16x16", layers))
    (result,) = as_json("predict", "toy.net", save_image(Path("photo.png"), pixels[0]))
    expected = run_by_torch(parse_model(text.format("1x101x90", layers), "toy.net"), {})(pixels[None])[0]
    np.testing.assert_allclose(np.load(result["output"]), expected, atol=1e-3)


@pytest.mark.parametrize("layers", ["conv 3 3 stride=2 pad=same", "conv 3 1; upsample 2 mode=bilinear"])
def test_a_resized_mask_has_no_seams(layers, monkeypatch):
    Path("toy.net").write_text(f"input 1x12x12; {layers}")
    model, x, results = convgen.compile("toy.net", target="cpu", threads=1), noise(1, 77, 90), []
    for side in (12, 1000):
        monkeypatch.setattr(image_runner, "_TILE_SIDES", (side,))
        axes = (outputs := TilesByTorch(model).outputs("x", x, on_image=True)).axes
        assert [bool(each.tiles.seams) for each in axes] == [side == 12] * 2
        results.append(stitch(outputs.tiles, axes, lambda block: block))
    assert results[0].shape == (3, 77, 90)
    np.testing.assert_allclose(*results, atol=1e-9)


def test_a_model_that_cannot_take_a_size_gets_the_photos_end_repeated():
    Path("toy.net").write_text("x: input 1x8x8; maxpool 4; upsample 4; add x")
    runner, x = TilesByTorch(convgen.compile("toy.net", target="cpu", threads=1)), np.ones((1, 61, 7))
    outputs = runner.outputs("x", x, on_image=False)
    result = stitch(outputs.tiles, outputs.axes, lambda block: block)
    assert np.array_equal(result, 2 * x)
