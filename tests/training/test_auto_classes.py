"""`let classes = auto(N)`."""

from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen.language import parse_model
from tests.command_line import noise, refusal, save_image, succeed

CLASSIFIER = "let classes = auto(4)\ninput 3x4x4; flatten; dense 2; dense classes\ntrain { batch 4; epochs 1 }"
SEGMENTER = "let classes = auto(4)\ninput 3x4x4; conv classes 1; softmax"
X = noise(24, 3, 4, 4)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toy.net").write_text(CLASSIFIER)


def outputs_for(data, **options):
    model = convgen.compile("toy.net", target="cpu", threads=1, **options)
    model.training_data(data)
    return model.definition.output_shape[0]


def photos(count):
    for number, pixels in enumerate(X):
        save_image(Path("photos", f"kind{number % count}", f"{number}.png"), pixels)
    return "photos"


@pytest.mark.parametrize("count", [2, 4, 6])
def test_it_follows_class_folders_and_says_nothing(count, capsys):
    assert outputs_for(photos(count)) == count
    assert "outputs" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "count"),
    [([0, 1, 2], 3), ([0, 6], 7), ([1, 2, 3], 3), ([-1, 1], 2), (["a", "b", "c"], 3), (np.eye(6), 6), ([0, 0], 4)],
)
def test_it_follows_the_labels_in_a_file(labels, count):
    labels = np.asarray(labels)
    np.savez("data.npz", x=X, y=labels[np.arange(len(X)) % len(labels)])
    assert outputs_for("data.npz") == count


def test_arrays_hold_class_numbers():
    assert outputs_for((X, np.arange(len(X)) % 2 + 1)) == 3


@pytest.mark.parametrize(("greys", "count"), [([0, 1, 2], 3), ([0, 255], 2), ([0, 100, 200], 3), ([0, 1, 7], 8)])
@pytest.mark.parametrize("default", [2, 4])
def test_it_follows_masks(greys, count, default):
    Path("toy.net").write_text(SEGMENTER.replace("auto(4)", f"auto({default})"))
    for number, pixels in enumerate(X):
        save_image(Path(f"scenes/images/{number}.png"), pixels)
        save_image(Path(f"scenes/masks/{number}.png"), np.resize(np.uint8(greys), (4, 4)))
    assert outputs_for("scenes") == count


def test_a_plain_number_is_never_overridden():
    assert outputs_for(photos(2), set={"classes": 5}) == 5
    Path("toy.net").write_text(CLASSIFIER.replace("auto(4)", "4"))
    assert outputs_for("photos") == 4


def test_a_run_keeps_its_number_and_passes_it_on():
    succeed("train", "toy.net", "--data", photos(3), "--out", "run")
    succeed("train", "toy.net", "--out", "run", "--resume", "--epochs", 2)
    trained = convgen.load("run")
    assert trained.class_names == ("kind0", "kind1", "kind2")
    assert convgen.compile("toy.net", weights="run").definition.output_shape == (3,)
    assert convgen.compile("toy.net", target="cpu", threads=1).fit(out="run", resume=True, epochs=3, progress=False)
    assert "107" in succeed("summary", "toy.net", "--data", "photos").out  # the parameters of three outputs

    model = convgen.compile("toy.net")
    with pytest.raises(convgen.Error, match="do not fit"):
        model.load(trained.parameters() | {"other.weight": X})
    assert model.definition.output_shape == (4,)
    model.load(trained.parameters())
    assert model.definition.output_shape == (3,)
    model.training_data((X, np.arange(len(X)) % 2))  # weights that were loaded whole have settled it
    assert model.definition.output_shape == (3,)
    assert outputs_for((X, np.arange(len(X)) % 2), weights="run") == 2


def test_data_that_cannot_be_read_gets_its_usual_error():
    assert "nowhere" in refusal("train", "toy.net", "--data", "nowhere")


@pytest.mark.parametrize("text", ["input 4; dense (auto(3))", "input 4; repeat 1 { let n = auto(3); dense n }"])
def test_it_belongs_in_a_let_of_the_file(text):
    with pytest.raises(convgen.Error, match="this `auto` is out of place"):
        parse_model(text, "toy.net")


def test_it_needs_a_number():
    with pytest.raises(convgen.Error, match=r"(?s)`auto` takes one number.*auto\(10\)"):
        parse_model("let classes = auto(); input 4; dense classes", "toy.net")
