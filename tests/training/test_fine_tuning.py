"""The `weights` and `freeze` settings, and what a model remembers of its data."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import convgen
from convgen import cli
from tests.toys import CLASSIFIER, assert_same_bits, compiled, pictures, points, write_idx, write_model

PHOTOS = "let classes = 3\ninput 1x2x2; flatten; dense 4; tanh; dense classes\ntrain { batch 4; epochs 1 }"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    compiled(folder).fit(pictures(32), out=folder / "run", progress=False)
    return folder / "run"


def write_photos(folder, *classes):
    for shade, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(12):
            Image.new("L", (2, 2), 60 * shade + number).save(folder / name / f"{number}.png")
    return folder


def test_weights_that_fit_are_all_taken(tmp_path, trained, capsys):
    for path in (trained, trained / "model.safetensors", trained / "checkpoint.safetensors"):
        assert_same_bits(compiled(tmp_path, weights=path).tensors(), convgen.load(trained).tensors())
    assert capsys.readouterr().err == ""


def test_a_last_layer_of_another_size_starts_afresh_on_frozen_ones(tmp_path, trained, capsys):
    model, (x, y) = compiled(tmp_path, weights=trained, set={"units": 4}, freeze="until=relu1"), pictures(32, seed=1)
    assert "note: dense1 starts afresh: dense1.weight has shape (4, 18), but (3, 18)" in capsys.readouterr().err
    assert_same_bits(model.parameters(), dict(list(compiled(tmp_path, set={"units": 4}).parameters().items())[-2:]))
    history = model.fit((x, y + 1), epochs=8, progress=False)
    assert history[-1]["loss"] < history[0]["loss"] * 0.8
    old, new = convgen.load(trained).tensors(), model.tensors()
    assert [name for name in old if not np.array_equal(old[name], new[name])] == ["dense1.weight", "dense1.bias"]


@pytest.mark.parametrize(
    ("head", "notes"),
    [
        ("head: dense 3", ["head starts afresh", "no use for dense1."]),
        ("dense 5; relu; dense 2", ["dense1, dense2 start afresh"]),
        ("", ["no use for dense1."]),
    ],
)
def test_other_heads(tmp_path, trained, capsys, head, notes):
    model = compiled(tmp_path, CLASSIFIER.replace("dense units", head), weights=trained)
    assert np.array_equal(model.parameters()["conv1.weight"], convgen.load(trained).parameters()["conv1.weight"])
    output = capsys.readouterr().err
    assert all(note in output for note in notes)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLASSIFIER.replace("conv 3", "conv 4"), {}, r"conv1.weight has shape \(3, 2, 3, 3\)"),
        (CLASSIFIER.replace(" bias=false", ""), {}, "lack conv1.bias"),
        (CLASSIFIER.replace("dense units", "dense units bias=false"), {}, "has no dense1.bias"),
        (CLASSIFIER.replace("relu", "relu; conv 3 1"), {}, "lack conv2.weight"),
        (CLASSIFIER, {"set": {"units": 4}, "freeze": "dense1"}, "dense1, which is frozen"),
        (CLASSIFIER, {"weights": "nowhere"}, "cannot read weights"),
        (CLASSIFIER, {"weights": ""}, "is empty"),
    ],
)
def test_weights_of_another_model_are_refused(tmp_path, trained, text, settings, message):
    with pytest.raises(convgen.Error, match=message):
        compiled(tmp_path, text, **{"weights": trained} | settings)


def test_which_input_scaling_holds(tmp_path, trained, capsys):
    x, y = pictures(16, seed=1)
    theirs, foreign = convgen.load(trained).tensors(), tmp_path / "foreign.safetensors"
    safetensors.numpy.save_file({name: theirs[name] for name in theirs if "input" not in name}, foreign)
    learnt = (x // 2).std(axis=(0, 2, 3))
    for model, expected in [
        (compiled(tmp_path, weights=trained), theirs["input.std"]),
        (compiled(tmp_path, weights=trained, normalize="std=7"), 7),
        (compiled(tmp_path, weights=trained, normalize="auto"), learnt),
        (convgen.load(trained, normalize="std=7"), 7),
        (compiled(tmp_path, weights=foreign), learnt),
        (compiled(tmp_path, weights=foreign, normalize="none"), 1),
    ]:
        model.fit((x // 2, y), epochs=1, progress=False)
        np.testing.assert_allclose(model.tensors()["input.std"], expected, rtol=1e-5)
    assert capsys.readouterr().err.count("`normalize` replaces the input scaling") == 3


@pytest.mark.parametrize("route", ["imported", "foreign", "load imported", "load foreign", "dict", "open"])
def test_weights_that_nobody_has_scaled_for_get_scaled_pixels(tmp_path, capsys, route):
    """As PyTorch's, or an imported model's. Numbers that are not bytes may well be in their own units."""
    (x, y), path = pictures(16), tmp_path / "weights.safetensors"
    source = compiled(tmp_path, "# To normalize, see the manual.\n" + CLASSIFIER)
    source.save(path)
    if "foreign" in route:
        safetensors.numpy.save_file(
            {name: each for name, each in source.tensors().items() if "input" not in name}, path
        )
    for inputs, expected in [(x, x.std(axis=(0, 2, 3))), (x / 255, 1)]:
        model = (
            convgen.load(path)
            if route == "open"
            else compiled(tmp_path, weights=path if route in ("imported", "foreign") else None)
        )
        if route.startswith(("load", "dict")):
            model.load(source.parameters() if route == "dict" else path)
        model.fit((inputs, y), epochs=1, progress=False)
        np.testing.assert_allclose(model.tensors()["input.std"], expected, rtol=1e-5)
        assert capsys.readouterr().err.count("the weights have no input scaling") == 1


def test_a_scaling_that_somebody_chose_holds(tmp_path):
    """The last is an imported model whose file has been given a `normalize` line."""
    compiled(tmp_path, normalize="none").save(tmp_path / "raw.safetensors")
    compiled(tmp_path).save(tmp_path / "imported/model.safetensors")
    write_model(tmp_path / "imported", CLASSIFIER.replace("train {", "train { normalize std=255; "), "model.net")
    (explicit := compiled(tmp_path, normalize="std=7")).load(compiled(tmp_path).tensors())
    for model, expected in [
        (explicit, 1),
        (compiled(tmp_path, weights=tmp_path / "raw.safetensors"), 1),
        (convgen.load(tmp_path / "imported"), 255),
    ]:
        model.fit(pictures(16), epochs=1, progress=False)
        assert model.tensors()["input.std"].tolist() == [expected] * 2


def test_a_pickle_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "model.pth").write_bytes(b"PK\3\4" + bytes(100))
    with pytest.raises(convgen.Error, match=r"nothing is ever unpickled\. Use save_file"):
        compiled(tmp_path, weights=tmp_path / "model.pth")


def test_freezing_random_weights_is_pointed_out(tmp_path, trained, capsys):
    for weights in (None, trained):
        compiled(tmp_path, weights=weights, set={"units": 4}, freeze="until=relu1").fit(pictures(16), progress=False)
        assert ("random first weights" in capsys.readouterr().err) == (weights is None)


def test_a_tables_columns_keep_their_places_and_another_label_holds(tmp_path):
    def table(name, header):
        rows = [
            ",".join(str({"a": n, "b": n * 100, "y": n / 7, "z": n / 9}[each]) for each in header) for n in range(9)
        ]
        (tmp_path / name).write_text("\n".join([",".join(header), *rows]))
        return tmp_path / name

    text, run = "let n = 1; input 2; dense 2; dense n; train { epochs 1; label y; drop z }", tmp_path / "run"
    compiled(tmp_path, text).fit(table("old.csv", "abyz"), out=run, progress=False)
    for data, settings, label in [("bayz", {}, "y"), ("abyz", {"label": "z", "drop": "y"}, "z")]:
        model = compiled(tmp_path, text, weights=run, **settings)
        model.fit(table("new.csv", data), progress=False)
        assert (model.schema.feature_columns, model.schema.label_columns) == (("a", "b"), (label,))
    with pytest.raises(convgen.Error, match="another order than the weights were trained on: a, b"):
        compiled(tmp_path, text, weights=run, set={"n": 2}, label="y,z", drop="").fit(table("new.csv", "bayz"))


def test_which_class_names_hold(tmp_path, capsys):
    run, pets = tmp_path / "run", write_photos(tmp_path / "pets", "cat", "dog", "eel")
    fewer, trees = write_photos(tmp_path / "fewer", "dog", "eel"), write_photos(tmp_path / "trees", "ash", "elm", "oak")
    compiled(tmp_path, PHOTOS).fit(pets, out=run, progress=False)
    assert convgen.load(run).class_names == convgen.load(run / "best.safetensors").class_names == ("cat", "dog", "eel")
    for data, classes, names in [
        (fewer, 3, ("cat", "dog", "eel")),
        (fewer, 2, ("dog", "eel")),
        (trees, 3, ("ash", "elm", "oak")),
    ]:
        model = compiled(tmp_path, PHOTOS, weights=run, set={"classes": classes})
        model.fit(data, progress=False)
        assert model.class_names == names
        assert ("the data has other classes" in capsys.readouterr().err) == (data == trees)
    with pytest.raises(convgen.Error, match="ash"):
        convgen.load(run).fit(trees)
    numbered = np.zeros((6, 1, 2, 2), np.uint8), np.arange(6) % 3
    for data in (numbered, write_idx(tmp_path / "numbered", numbered[0][:, 0], numbered[1])):
        tuned, continued = compiled(tmp_path, PHOTOS, weights=run), convgen.load(run)
        continued.load(continued.parameters())
        for model in (tuned, continued):
            model.fit(data, progress=False)
        assert (tuned.class_names, continued.class_names) == ((), ("cat", "dog", "eel"))
        assert capsys.readouterr().err.count("no longer called cat, dog, eel") == 1


def test_a_run_on_photos_resumes_until_one_changes(tmp_path):
    run, pets = tmp_path / "run", write_photos(tmp_path / "pets", "cat", "dog", "eel")
    compiled(tmp_path, PHOTOS).fit(pets, out=run, progress=False)
    whole, resumed = compiled(tmp_path, PHOTOS), compiled(tmp_path, PHOTOS)
    whole.fit(pets, epochs=2, progress=False)
    resumed.fit(epochs=2, out=run, resume=True, progress=False)
    assert_same_bits(resumed.tensors(), whole.tensors())
    assert resumed.class_names == ("cat", "dog", "eel")
    Image.new("L", (2, 2), 255).save(pets / "dog" / "3.png")
    with pytest.raises(convgen.Error, match="is not what it was trained on"):
        compiled(tmp_path, PHOTOS).fit(epochs=3, out=run, resume=True)


def test_a_fine_tuned_run_does_without_the_weights_that_it_started_from(tmp_path, trained, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(trained, "start")
    write_idx(tmp_path / "data", *pictures(40))
    write_model(tmp_path, CLASSIFIER.replace("train {", 'train { data "data"; weights "start"; '))
    cli.main(["train", "toy.net", "--out=whole"])
    cli.main(["train", "toy.net", "--out=run", "--stop-after=1"])
    shutil.rmtree("start")
    cli.main(["train", "toy.net", "--out=run", "--resume"])
    assert_same_bits(convgen.load("run").tensors(), convgen.load("whole").tensors())
    assert np.array_equal(convgen.load("run").tensors()["input.std"], convgen.load(trained).tensors()["input.std"])


def test_the_weights_remember_their_task_and_data(tmp_path):
    model = compiled(tmp_path, "input 2\ndense 3\ntrain { batch 4; optimizer sgd lr=0.1; data mnist_sample }")
    model.fit((points(4)[0], np.ones((4, 3))), epochs=1, progress=False)
    model.save(tmp_path / "w.safetensors")
    loaded = convgen.load(tmp_path / "w.safetensors")
    assert (loaded.state.task().loss.name, loaded.definition.settings.data) == ("mse", None)
