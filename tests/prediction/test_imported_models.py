"""`convgen predict` on what `convgen import` wrote."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from convgen.cli import main
from tests.command_line import as_json, noise, refusal, save_image
from tests.onnx_tools import graph, in_runtime

PIXELS = noise(2, 3, 4, 4)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(scaling, *options):
    model = graph("N,3,H,W", f"s={scaling}; a=Conv(s,w2x3x3x3,w2); p=GlobalAveragePool(a); f=Flatten(p); y=Softmax(f)")
    onnx.save(model, "net.onnx")
    main(["import", "net.onnx", "--shape", "3x4x4", *options])
    return model


@pytest.mark.parametrize("how", [["Sub(x,0.5f)"], ["Mul(x,2f)"], ["Identity(x)", "--white", "1"]])
def test_bytes_are_refused_by_a_model_that_takes_pixels_from_0_to_1(how):
    model = imported(*how)
    for dtype in (np.uint8, np.float32):
        np.save("bytes.npy", PIXELS.astype(dtype))
        assert "Divide arrays by 255" in refusal("predict", "net", "bytes.npy")
    np.save("unit.npy", x := PIXELS / np.float32(255))
    found = [row["probability"] for row in as_json("predict", "net", "unit.npy")]
    np.testing.assert_allclose(found, in_runtime(model, x).max(axis=1), atol=1e-5)


def test_the_model_file_takes_another_shape():
    model, pixels = imported("Div(x,255f)"), noise(1, 3, 6, 7)
    path = save_image(Path("photo.png"), pixels[0])
    (row,) = as_json("predict", "net/model.net", path, "--set", "shape=3x6x7")
    assert row["probability"] == pytest.approx(in_runtime(model, np.float32(pixels)).max(), abs=1e-5)
