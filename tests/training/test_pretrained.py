"""Weights from the hub, PyTorch's names for them, and `convgen new`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import convgen
from convgen.language import read_model
from convgen.report.summary import lint
from convgen.runs.hub import read_from_hub
from tests.command_line import as_json, noise, refusal, run, save_image, succeed

PRETRAINED = Path(__file__).parents[2] / "models" / "pretrained"
TINY = """\
let classes = auto(7)
block unit { conv 4 3; batchnorm; relu }
block units { unit; unit }
input 3x8x8
body: units
global_avgpool
head: dense classes; softmax
train { weights "hf://maker/tiny"; batch 4; epochs 1 }
"""
CONFIG = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25], "crop_pct": 0.8, "interpolation": "bicubic"}
NAMES = list("ABCDEFG")


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Sequential(nn.Conv2d(n, 4, 3), nn.BatchNorm2d(4), nn.ReLU()) for n in (3, 4)))
        self.head = nn.Conv2d(4, 7, 1)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3), keepdim=True)).flatten(1).softmax(1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """No network, and a cache that holds one model. Gives that model's folder."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    repository, commit = tmp_path / "hub" / "models--maker--tiny", "0" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    save_file(tiny().state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": CONFIG, "label_names": NAMES}))
    Path("tiny.net").write_text(TINY)
    return folder


def tiny():
    torch.manual_seed(0)
    module = Tiny()
    for _ in range(30):  # running statistics that make the outputs depend on the pixels
        module(torch.randn(8, 3, 8, 8))
    return module.eval()


def as_timm_would(path):
    """Scales the shorter side to 8 / 0.8 pixels, and cuts the centre."""
    image = Image.open(path)
    width, height = (10 * side // min(image.size) for side in image.size)
    left, top = round((width - 8) / 2), round((height - 8) / 2)
    pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 8, top + 8)))
    return torch.tensor((pixels / 255 - CONFIG["mean"]) / CONFIG["std"]).float().permute(2, 0, 1)[None]


def photos(classes):
    for number, pixels in enumerate(noise(12, 3, 12, 15)):
        save_image(Path("photos", classes[number % len(classes)], f"{number}.png"), pixels)


@pytest.mark.parametrize("size", [(23, 37), (31, 20), (5, 5)])
def test_files_are_read_as_the_config_says(hub, size):
    save_image(Path("photo.png"), noise(3, *size))
    succeed("predict", "tiny.net", "photo.png", "-o", "scores.npy")
    np.testing.assert_allclose(np.load("scores.npy"), tiny()(as_timm_would("photo.png")).detach(), atol=1e-4)


def test_the_config_names_the_classes(hub):
    assert convgen.compile("tiny.net").class_names == tuple(NAMES)


def test_fine_tuning_keeps_the_preprocessing_and_needs_the_hub_no_more(hub):
    photos(["cat", "dog", "frog"])
    assert succeed("train", "tiny.net", "--data", "photos").err.count("head starts afresh") == 1
    (hub / "model.safetensors").unlink()
    succeed("train", "tiny.net", "--resume", "--epochs", 2)
    model = convgen.load("runs/tiny")
    assert model.class_names == ("cat", "dog", "frog")
    assert (model.schema.resize, model.schema.image.crop_share, model.schema.image.interpolation) == (
        "crop",
        0.8,
        "bicubic",
    )
    np.testing.assert_allclose(model.tensors()["input.mean"], np.multiply(CONFIG["mean"], 255))
    assert as_json("evaluate", "runs/tiny", "--data", "photos", "--include-trained")["samples"] == 12


def test_data_with_only_known_classes_keeps_the_head(hub):
    photos(["B", "D"])
    model = convgen.compile("tiny.net", target="cpu", threads=1)
    model.fit("photos", progress=False)
    assert model.class_names == tuple(NAMES)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://maker/other", "the Hugging Face hub cannot be reached, and its cache has no copy"),
        ("hf://tiny", "Write hf://OWNER/MODEL"),
    ],
)
def test_errors_name_their_cause(hub, name, message):
    assert message in refusal("train", "tiny.net", "--weights", name, "--data", "photos")


def test_a_config_that_cannot_be_followed_is_refused(hub):
    (hub / "config.json").write_text(json.dumps({"pretrained_cfg": CONFIG | {"crop_mode": "border"}}))
    with pytest.raises(convgen.Error, match="no resizing like crop_mode border"):
        convgen.compile("tiny.net")


def test_a_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(convgen.Error, match="the `hub` extra"):
        convgen.compile("tiny.net")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("mobilenetv3_small", 2_542_856),
        ("efficientnet_b0", 5_288_548),
    ],
)
def test_the_backbones_have_their_published_sizes(name, parameters):
    definition = read_model(PRETRAINED / f"{name}.net")
    assert sum(each.size for each in definition.variables if each.name.endswith(("weight", "bias"))) == parameters
    assert [warning for warning in lint(definition) if "drops the last" not in warning] == []


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenetv3_small", "efficientnet_b0", "unet_resnet18", "detector_resnet18"]
)
def test_the_hubs_weights_fit(name, capsys):
    try:
        theirs, _ = read_from_hub(read_model(PRETRAINED / f"{name}.net").settings.weights)
    except convgen.Error as error:
        pytest.skip(f"needs the hub: {error}")
    own = {
        values.astype(np.float32).tobytes() for values in convgen.compile(PRETRAINED / f"{name}.net").tensors().values()
    }
    unused = {key for key, values in theirs.items() if values.ndim and values.astype(np.float32).tobytes() not in own}
    assert unused == ({"fc.weight", "fc.bias"} if name.endswith("_resnet18") else set())


def test_new_copies_a_model_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listed = [line.split()[0] for line in run("new").out.splitlines()]
    assert len({*listed}) == len([*PRETRAINED.parent.rglob("*.net")])
    assert run("new", "resnet18").status == 0
    assert Path("resnet18.net").read_bytes() == (PRETRAINED / "resnet18.net").read_bytes()
    Path("lenet.net").write_text("mine")
    assert "lenet.net is already there" in run("new", "lenet").err
    assert Path("lenet.net").read_text() == "mine"
    assert "mobilenetv3_small" in run("new", "mobilenet3_small").err
