"""The example models."""

from pathlib import Path

import pytest

from convgen.language import read_model
from convgen.report.summary import lint
from tests.agreement import Pair, assert_close
from tests.oracle import torch_optimizer

MODELS = Path(__file__).parents[2] / "models"
PARAMETERS = {
    "autoencoder": 65_025,
    "cifar_fast": 1_161_272,
    "detector": 307_351,
    "edge": 0,
    "fashion": 468_010,
    "keywords": 26_698,
    "keywords_stream": 21_002,
    "lenet": 44_426,
    "lenet_classic": 44_426,
    "mnist_cnn": 34_826,
    "mobilenet": 823_722,
    "resnet18": 11_689_512,
    "resnet20": 272_474,
    "siamese": 5_424,
    "signal1d": 25_254,
    "tcn": 4_324,
    "two_heads": 23_891,
    "unet": 107_011,
    "unet3d": 85_186,
    "vgg8": 2_197_706,
}


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.net")), ids=lambda path: path.stem)
def test_parameter_counts(path):
    definition = read_model(path)
    assert sum(v.size for v in definition.variables if v.name.endswith(("weight", "bias"))) == PARAMETERS[path.stem]
    assert [warning for warning in lint(definition) if "drops the last" not in warning] == []


def test_ten_lenet_steps_match_pytorch(target, tmp_path):
    text = (MODELS / "lenet.net").read_text().replace("schedule cosine", "")
    pair = Pair(tmp_path, text, target, batch=4, class_labels=True)
    optimizer = torch_optimizer(pair.definition.settings, pair.twin.parameters())
    for _ in range(10):
        x, y = pair.samples(4)
        assert_close(pair.model.step(x, y), pair.twin_loss(x, y), "the loss")
        optimizer.step()
    pair.assert_same_state()


@pytest.mark.parametrize(
    ("name", "full_size", "small"),
    [("resnet20", "3x32x32", "3x8x12"), ("unet", "3x96x96", "3x12x20"), ("mobilenet", "3x128x128", "3x36x20")],
)
@pytest.mark.sweep(every=6)
def test_gradients_match_pytorch(name, full_size, small, target, tmp_path):
    """On small images, which the emulator can afford."""
    text = (MODELS / f"{name}.net").read_text().replace(f"shape = {full_size}", f"shape = {small}")
    pair = Pair(tmp_path, text, target, batch=3, class_labels=True)
    x, y = pair.samples(3)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x, y)
