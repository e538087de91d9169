"""`convgen predict`."""

import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convgen
from convgen.backends.cpu.toolchain import Toolchain
from tests import command_line as toys
from tests.command_line import CLASSES, as_json, load_image, native, noise, refusal, save_image, succeed, trained
from tests.toys import ON_POSIX

EDGE = Path(__file__).parents[2] / "models" / "edge.net"


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    toys.write_photos(folder := tmp_path_factory.mktemp("photos"))
    return trained(folder, toys.PHOTOS)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    toys.write_scenes(folder := tmp_path_factory.mktemp("scenes"))
    return trained(folder, toys.MASKS)


def loaded(run):
    return convgen.load(run, target="cpu", threads=1)


def photo(channel, size=(6, 8)):
    pixels = noise(3, *size) // 16
    pixels[channel] += 120
    return pixels


def test_classes_have_names_and_probabilities(classifier):
    model, pixels = loaded(classifier), np.stack([photo(channel) for channel in range(3)])
    files = [save_image(Path("new", f"{number}.png"), each) for number, each in enumerate(pixels)]
    powers = np.exp(model.predict(pixels))
    results = as_json("predict", classifier, "new", "--top", "all")
    assert [(each["input"], each["class"]) for each in results] == list(zip(map(str, files), CLASSES, strict=True))
    for result, expected in zip(results, powers / powers.sum(axis=1, keepdims=True), strict=True):
        assert [each["probability"] for each in result["top"]] == pytest.approx(sorted(expected)[::-1], rel=1e-5)
        assert model.class_names[result["number"]] == result["class"]


def test_arrays_and_larger_photos_give_what_their_pixels_do(classifier):
    np.save("last.npy", np.moveaxis(photo(1), 0, -1)[None])
    save_image(Path("plain.png"), photo(1))
    save_image(Path("framed.png"), np.pad(photo(1), [(0, 0), (0, 0), (2, 2)]))
    results = as_json("predict", classifier, "plain.png", "last.npy", "framed.png")
    assert [each["input"] for each in results] == ["plain.png", "last.npy:0", "framed.png"]
    assert [each["probability"] for each in results] == pytest.approx([results[0]["probability"]] * 3, rel=1e-5)


@ON_POSIX
def test_names_stay_text(classifier):
    files = [
        save_image(Path(name), photo(number))
        for number, name in enumerate(["@a,b.png", "+1.png", "c\nd\N{NO-BREAK SPACE}.png"])
    ]
    rows = list(csv.reader(succeed("predict", classifier, *files, "--csv").out.splitlines(keepends=True)))
    assert [row[:2] for row in rows] == [
        ["input", "class"],
        ["'@a,b.png", "'=1+1"],
        ["'+1.png", CLASSES[1]],
        ["c\nd\N{NO-BREAK SPACE}.png", "猫?[2J"],
    ]
    lines = succeed("predict", classifier, *files).out.splitlines()
    assert [len(line) + line.count("猫") for line in lines] == [len(lines[0])] * 5
    assert all(line.isprintable() for line in lines)


def test_one_image_needs_no_build_but_the_trainers(classifier, monkeypatch):
    monkeypatch.setattr(Toolchain, "_compile", lambda *_: pytest.fail("it compiled"))
    assert as_json("predict", classifier, save_image(Path("one.png"), photo(0)))[0]["class"] == CLASSES[0]


def test_the_best_weights(classifier):
    shutil.copytree(classifier, "run")
    other = loaded("run")
    other.load({name: -each if name.startswith("dense") else each for name, each in other.tensors().items()})
    other.save("run/best.safetensors")
    file = save_image(Path("one.png"), photo(0))
    latest, best = (as_json("predict", "run", file, *flag) for flag in ([], ["--best"]))
    assert latest[0]["class"] == CLASSES[0] != best[0]["class"]
    assert as_json("predict", "run/best.safetensors", file) == best


def test_a_model_file_with_weights_needs_no_run(classifier):
    file = save_image(Path("one.png"), photo(2))
    Path("toy.net").write_text(text := toys.PHOTOS.replace('data "photos"', f'weights "{classifier}"'))
    assert as_json("predict", "toy.net", file) == as_json("predict", classifier, file)
    Path("toy.net").write_text(text.replace("batch 8", "normalize none; batch 8"))
    unscaled = convgen.compile("toy.net", target="cpu", threads=1).predict(np.stack([photo(2)] * 2))
    succeed("predict", "toy.net", file, "-o", "unscaled.npy")
    assert np.array_equal(np.load("unscaled.npy"), unscaled[:1])
    Path("toy.net").write_text(text.replace("dense 3", "dense 4"))
    assert "do not fit" in refusal("predict", "toy.net", file), "a fresh last layer would predict noise"


def test_files_of_results(classifier):
    np.save("many.npy", x := noise(300, 3, 6, 8))
    for name in ("out.npy", "out.json", "out.csv"):
        assert succeed("predict", classifier, "many.npy", "-o", name).out == ""
    assert np.array_equal(outputs := np.load("out.npy"), loaded(classifier).predict(x))
    assert [each["number"] for each in json.loads(Path("out.json").read_text())] == outputs.argmax(axis=1).tolist()
    assert len(Path("out.csv").read_text().splitlines()) == 301
    assert "there already" in refusal("predict", classifier, "many.npy", "-o", "out.csv")
    assert "one of the inputs" in refusal("predict", classifier, "many.npy", "-o", "./many.npy", "--overwrite")
    Path("bad.png").write_text("no image")
    assert "bad.png" in refusal("predict", classifier, "many.npy", "bad.png", "-o", "out.csv", "--overwrite")
    assert len(Path("out.csv").read_text().splitlines()) == 301


def test_a_bad_image_leaves_the_others_results_as_whole_json(classifier):
    Path("bad.png").write_text("no image")
    good = save_image(Path("good.png"), noise(3, 6, 8))
    result = toys.run("predict", classifier, "bad.png", good, "--json", "--target=cpu", "--threads=1")
    assert (result.status, json.loads(result.out)) == (2, as_json("predict", classifier, good))
    assert "bad.png is damaged" in result.err


@pytest.mark.parametrize("model", ["classifier", "segmenter"])
def test_files_behind_a_bad_image_are_still_predicted(model, request):
    np.save("rows.npy", noise(1, 3, 6, 8))
    for name in ("a.png", "z.png"):
        Path(name).write_text("no image")
    inputs = "a.png", "rows.npy", "z.png"
    result = toys.run("predict", request.getfixturevalue(model), *inputs, "--json", "--target=cpu", "--threads=1")
    assert [each["input"] for each in json.loads(result.out)] == ["rows.npy:0"]
    assert "2 images cannot be used" in result.err


def test_memory_stays_flat(classifier):
    peaks = []
    for count in (100, 30_000, 120_000):
        np.save("many.npy", np.zeros((count, 3, 6, 8), np.uint8))
        tracemalloc.start()
        succeed("predict", classifier, "many.npy", "-o", f"{count}.npy")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_regression_takes_a_tables_columns_by_name(tmp_path):
    toys.write_prices(tmp_path)
    run = trained(tmp_path, toys.PRICES)
    Path("new.csv").write_text("age,size\n1,2\n0,-1\n")
    values = [each["values"] for each in as_json("predict", run, "new.csv")]
    assert values == [pytest.approx(each, abs=0.15) for each in ({"price": 5, "rent": 1}, {"price": -1, "rent": -1})]
    assert succeed("predict", run, "new.csv", "--csv").out.splitlines()[2].split(",")[1].startswith("-")
    assert "Give a .csv" in refusal("predict", run, shutil.copy("new.csv", "new.bin"))
    assert "--top is for" in refusal("predict", run, "new.csv", "--top", "2")


@pytest.mark.parametrize(
    ("layers", "settings"),
    [("dense 32; relu; dense 1", ""), ("dense 1; scale 50000", "optimizer adam lr=0.01"), ("dense 1", "optimizer sgd")],
)
def test_targets_far_from_zero_are_learnt(tmp_path, layers, settings):
    areas = np.random.default_rng(0).integers(500, 4000, 400)
    Path("houses.csv").write_text("area,price\n" + "".join(f"{area},{200_000 + 50 * area}\n" for area in areas))
    run = trained(tmp_path, f'input 1; {layers}; train {{ data "houses.csv"; batch 8; epochs 30; {settings} }}')
    assert as_json("evaluate", run)["r2"] > 0.95


def test_inputs_in_other_units_are_refused_or_pointed_out(classifier):
    for name, factor in [("same", 1), ("shares", 1 / 255), ("words", 257)]:
        np.save(name, photo(0)[None] * np.float32(factor))
    assert "own units" not in succeed("predict", classifier, "same.npy").err
    assert "own units" in succeed("predict", classifier, "same.npy", "words.npy").err
    assert "white is 255" in refusal("predict", classifier, "same.npy", "shares.npy")


def test_bytes_are_refused_by_a_model_of_pixels_from_0_to_1():
    Path("toy.net").write_text("input 3x6x8; flatten; train { normalize mean=0.45 std=0.22 }")
    file = save_image(Path("one.png"), photo(0))
    assert "--image white=1" in refusal("predict", "toy.net", file)


@pytest.mark.parametrize(("labels", "ending"), [("wide, tall", "dense 2; sigmoid"), ("shape", "dense 1")])
def test_several_labels_or_two_classes_from_one_output(tmp_path, labels, ending):
    points = np.random.default_rng(0).normal(size=(80, 2))
    rows = [f"{x},{y},{int(x > 0)},{int(y > 0)},{'long' if x > 0 else 'short'}\n" for x, y in points]
    Path("shapes.csv").write_text("x,y,wide,tall,shape\n" + "".join(rows))
    text = f"input 2; {ending}; train {{ batch 8; epochs 20; optimizer sgd lr=0.1; loss binary_cross_entropy }}"
    dropped = "wide, tall" if labels == "shape" else "shape"
    run = trained(tmp_path, text, "--data=shapes.csv", f"--label={labels}", f"--drop={dropped}")
    np.save("new.npy", np.array([[2, 2], [2, -2], [-2, -2]], np.float32))
    results = as_json("predict", run, "new.npy")
    if labels == "shape":
        assert [each["class"] for each in results] == ["long", "long", "short"]
        assert all(0.9 < each["probability"] < 1 for each in results)
    else:
        assert [each["labels"] for each in results] == [["wide", "tall"], ["wide"], []]
        assert results[1]["probabilities"]["tall"] < 0.1
    assert as_json("evaluate", run)["accuracy"] > 0.8


def test_masks_never_collide_or_replace_an_input(segmenter):
    names = [*map(native, ["in/a/1.png", "in/a/1.bmp", "in/b/1.png"])]
    pixels = dict(zip(names, noise(3, 3, 6, 8), strict=True))
    for name in names:
        save_image(Path(name), pixels[name])
    expected = dict(zip(names, loaded(segmenter).predict(np.stack([*pixels.values()])).argmax(axis=1), strict=True))
    for options in ([], [], ["-o", "in", "--overwrite"]):
        for result in (results := as_json("predict", segmenter, *names, *options)):
            assert np.array_equal(load_image(result["output"]), expected[result["input"]])
        assert len({each["output"] for each in results}) == 3
    assert all(np.array_equal(load_image(name), pixels[name]) for name in names)
    assert len([*Path("predictions").rglob("*.png")]) == 6
    assert Image.open("predictions/b/1.png").mode == "P"
    assert not any("predictions" in each["input"] for each in as_json("predict", segmenter, "."))


def test_a_mask_from_one_plain_output_is_no_black_picture(tmp_path):
    for number, pixels in enumerate(images := (noise(20, 6, 8) > 127) * np.uint8(255)):
        save_image(Path(f"d/images/{number}.png"), pixels)
        save_image(Path(f"d/masks/{number}.png"), pixels)
    run = trained(tmp_path, 'input 1x6x8; conv 1 1; train { data "d"; epochs 30; optimizer sgd lr=0.1 }')
    (result,) = as_json("predict", run, "d/images/0.png")
    assert np.array_equal(Image.open(result["output"]).convert("L"), images[0])
    assert as_json("evaluate", run)["mean_iou"] == 1


def test_a_trained_model_sees_its_own_size_unless_asked(segmenter):
    file = save_image(Path("large.png"), pixels := noise(3, 20, 31))
    assert "--full-size" in succeed("predict", segmenter, file, "-o", "small.png").err
    assert load_image("small.png").shape == (20, 31)
    succeed("predict", segmenter, file, "-o", "full.png", "--full-size")
    corner = loaded(segmenter).predict(np.stack([pixels[:, :6, :8]] * 2)).argmax(axis=1)[0]
    assert load_image("full.png").shape == (20, 31)
    assert np.array_equal(load_image("full.png")[:5, :7], corner[:5, :7])
    assert "class numbers" in refusal("predict", segmenter, file, "-o", "mask.jpg")


def test_the_edge_filter_works_on_a_photo_of_any_size():
    def filtered(pixels, kernel):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(pixels, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
        return (windows * kernel).sum(axis=(3, 4))

    pixels = noise(3, 101, 150)
    (result,) = as_json("predict", EDGE, save_image(Path("photo.png"), pixels))
    edges = filtered(filtered(pixels, np.outer([1, 2, 1], [1, 2, 1]) / 16), np.pad([[8]], 1, constant_values=-1))
    assert np.abs(load_image(result["output"]) - edges.clip(0, 255)).max() <= 0.501
    for name in ("a.png", "z.png"):
        Path(name).write_text("no image")
    message = refusal("predict", EDGE, "a.png", "photo.png", "z.png", "-o", "some")
    assert "a.png is damaged" in message and "z.png is damaged" in message
    assert [path.name for path in Path("some").iterdir()] == ["photo.png"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (toys.PHOTOS, [], "is not trained"),
        ("input 3x6x8; relu", ["--best"], "--best needs a run folder"),
        ("input 3x6x8; crop 4", ["--full-size"], "has a fixed size"),
        ("input 3x6x8; relu", ["-o", "one.png", "--overwrite"], "one of the inputs"),
        ("input 3x6x8; relu", ["-o", "list.csv"], "cannot hold"),
        ("input 3x6x8; flatten", ["-o", "results"], "must be a file whose name ends in"),
        ("input 3x6x8; flatten", ["--top", "0"], "whole number from 1"),
    ],
)
def test_mistakes(text, options, message):
    Path("toy.net").write_text(text)
    assert message in refusal("predict", "toy.net", save_image(Path("one.png"), photo(0)), *options)


def test_wrong_paths_are_named(classifier):
    assert "there is no file or folder absent.png" in refusal("predict", classifier, "absent.png")
    assert f"Try {classifier}" in refusal("predict", classifier.parent, "absent.png")
    assert "there is no run" in refusal("predict", "absent", "absent.png")
    np.save("none.npy", np.zeros((0, 3, 6, 8)))
    assert "none.npy" in refusal("predict", classifier, "none.npy")
