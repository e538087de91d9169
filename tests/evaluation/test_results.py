"""`convgen evaluate` and `convgen report`."""

import json
import re
import shutil
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import convgen
from convgen.data.schema import Schema
from convgen.evaluation.scorers import ClassScorer, LabelScorer, ValueScorer
from convgen.language import parse_model
from convgen.language.source import printable
from convgen.report import theme
from convgen.report.page import page
from convgen.report.scores import Observations, ReportData, Scores, WorstSample, best_epoch
from tests import command_line as toys
from tests.command_line import CLASSES, MARKUP, as_json, refusal, succeed, trained

PROJECTS = {
    "photos": (toys.write_photos, toys.PHOTOS),
    "scenes": (toys.write_scenes, toys.MASKS),
    "prices": (toys.write_prices, toys.PRICES),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    found = {}
    for name, (write, text) in PROJECTS.items():
        write(folder := tmp_path_factory.mktemp(name))
        found[name] = trained(folder, text, "--seed=3")
    return found


@pytest.fixture
def own_copy(runs, tmp_path):
    return shutil.copytree(runs["photos"].parent, tmp_path / "copy") / "run"


class Page(HTMLParser):
    """Each section's text and images, and the text in its plots."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.section, self.text, self.images = set(), "header", {"header": ""}, {"header": 0}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        assert attributes.get("href", "#").startswith("#")
        if tag == "section":
            self.section = attributes["id"]
            self.text[self.section], self.images[self.section] = "", 0
        if tag == "img":
            kind, content = re.fullmatch(r"data:image/(png|svg\+xml);base64,(.+)", attributes["src"]).groups()
            self.images[self.section] += 1
            if kind != "png":
                self.handle_data(
                    "".join(f"[{t.strip()}]" for t in ElementTree.fromstring(b64decode(content)).itertext())
                )

    def handle_data(self, data):
        self.text[self.section] += data


def test_class_figures():
    scorer = ClassScorer(4, ignore=9, by_pixel=False)
    truth, chosen = np.array([0, 0, 0, 1, 1, 2, 9]), np.array([0, 0, 1, 1, 0, 1, 3])
    badness = np.concatenate([scorer.add(np.eye(4)[chosen[part]], truth[part]) for part in (slice(3), slice(3, 7))])
    totals, rows = scorer.figures()
    assert np.flatnonzero(badness).tolist() == [2, 4, 5]
    assert [[*row.values()] for row in rows] == [
        [2 / 3, 2 / 3, 2 / 3, 3],
        [1 / 3, 1 / 2, 2 / 5, 2],
        [None, 0, 0, 1],
        [None, None, None, 0],
    ]
    assert totals == pytest.approx({"accuracy": 1 / 2, "macro_f1": (2 / 3 + 2 / 5) / 3})


def test_top_5_settles_ties_as_the_accuracy_does():
    scorer = ClassScorer(12, ignore=None, by_pixel=False)
    scorer.add(np.zeros((12, 12)), np.arange(12))
    assert (scorer.figures()[0]["accuracy"], scorer.figures()[0]["top5_accuracy"]) == (1 / 12, 5 / 12)


def test_label_figures():
    scorer = LabelScorer(2, by_pixel=False)
    scorer.add(np.array([[0.9, 0.1], [0.8, 0.7], [0.2, 0.6]]), np.array([[1, 0], [0, 1], [1, 1]], np.uint8))
    totals, rows = scorer.figures()
    assert totals == {"accuracy": 4 / 6, "macro_f1": 0.75, "exact_match": 1 / 3}
    assert rows[0] == {"precision": 0.5, "recall": 0.5, "f1": 0.5, "samples": 2}


def test_errors_of_values_with_a_large_mean():
    scorer, truth = ValueScorer(2), np.array([[1e9, 5], [1e9 + 2, 5]])
    assert scorer.add(truth + np.array([[1, 0], [0, -3]]), truth).tolist() == [0.5, 1.5]
    assert scorer.figures()[1] == [
        pytest.approx({"mae": 0.5, "rmse": 0.5**0.5, "bias": 0.5, "r2": 0.5}),
        pytest.approx({"mae": 1.5, "rmse": 4.5**0.5, "bias": -1.5, "r2": None}),
    ]


def test_a_report_replaces_no_other_page(runs, tmp_path):
    (path := tmp_path / "index.html").write_text("mine")
    assert "there already" in refusal("report", runs["prices"], "-o", path)
    assert path.read_text() == "mine"


def test_spare_outputs_have_no_row():
    rows = [{"f1": None}, {"f1": 0.0}, {"f1": None}]
    assert Scores("classes", "", 1, {}, ["cat", "1", "2"], rows).cells == [["cat", "-"], ["1", "0.00%"]]


def test_evaluating_on_the_training_data_leaves_the_trained_samples_out(runs, tmp_path):
    assert (
        "left out 54 samples" in succeed("evaluate", runs["prices"], "--data", runs["prices"].parent / "prices.csv").err
    )
    (tmp_path / "new.csv").write_text("size,age,price,rent\n1,0,3,1\n")
    assert not succeed("evaluate", runs["prices"], "--data", tmp_path / "new.csv").err


@pytest.mark.parametrize("name", PROJECTS)
def test_evaluate_repeats_the_runs_own_validation(runs, name):
    history = [json.loads(line) for line in (runs[name] / "metrics.jsonl").read_text().splitlines()]
    for flags, epoch in (([], history[-1]), (["--best"], best_epoch(history))):
        logged = {key[4:]: value for key, value in epoch.items() if key.startswith("val_") and value is not None}
        result = as_json("evaluate", runs[name], *flags)
        assert {key: result[key] for key in logged} == pytest.approx(logged, rel=1e-5)


def test_a_mask_from_one_output(tmp_path):
    for number, pixels in enumerate(toys.noise(40, 3, 6, 8)):
        toys.save_image(tmp_path / f"scenes/images/{number}.png", pixels)
        toys.save_image(tmp_path / f"scenes/masks/{number}.png", np.uint8(255) * (pixels[0] > 180))
    run = trained(tmp_path, 'input 3x6x8; conv 1 1; train { data "scenes"; loss binary_cross_entropy }')
    result, logged = as_json("evaluate", run), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert result["mean_iou"] == result["classes"][1]["iou"] == pytest.approx(logged["val_mean_iou"])
    assert result["mean_iou"] != result["classes"][0]["iou"]


def test_other_data_is_matched_by_class_name(runs, tmp_path):
    shutil.copytree(runs["photos"].parent / "photos" / CLASSES[2], tmp_path / CLASSES[2])
    result = as_json("evaluate", runs["photos"], "--data", tmp_path, "--include-trained")
    assert {each["name"]: each["samples"] for each in result["classes"]} == dict(zip(CLASSES, (0, 0, 40), strict=True))
    assert 0.7 < result["accuracy"] < 1
    assert sum(each["count"] for each in result["confusions"]) == round(40 * (1 - result["accuracy"]))
    assert "\x1b" not in succeed("evaluate", runs["photos"], "--data", tmp_path).out
    assert "\n'=1+1," in succeed("evaluate", runs["photos"], "--csv").out


def test_a_run_on_arrays_never_passes_the_files_data_off_as_its_own(runs, tmp_path):
    model = convgen.compile(runs["prices"].parent / "toy.net", target="cpu", threads=1)
    model.fit((np.eye(2), np.eye(2)), epochs=1, out=tmp_path / "run", progress=False)
    assert "Give --data" in refusal("evaluate", tmp_path / "run")


def test_changed_data_is_pointed_out(own_copy):
    assert succeed("evaluate", own_copy).err == ""
    next((own_copy.parent / "photos").rglob("*.png")).unlink()
    assert "has changed" in succeed("evaluate", own_copy).err


@pytest.mark.parametrize("name", PROJECTS)
def test_a_report_has_every_part(runs, name):
    succeed("report", runs[name])
    html = (runs[name] / "report.html").read_text()
    found = Page(html)
    assert not found.tags & {"script", "link", "b", "i"}
    assert "url(" not in html
    wanted = {"architecture", "training", "results", "filters", "feature-maps", "distributions"}
    assert {section for section, count in found.images.items() if count} >= wanted
    assert "[size of the gradients]" in found.text["distributions"]
    assert {"photos": MARKUP, "scenes": "of the pixels", "prices": "price: "}[name] in found.text["mistakes"]
    if name == "photos":
        assert all(printable(each) in found.text["results"] for each in CLASSES)
        assert all(f"[{theme.label(each, 18)}]" in found.text["results"] for each in CLASSES)


def test_a_report_without_the_data(tmp_path):
    toys.write_photos(tmp_path)
    own_copy = trained(tmp_path, toys.PHOTOS, "--seed=3")
    shutil.rmtree(own_copy.parent / "photos")
    with (own_copy / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 7, "lo')
    assert "there is no data at" in refusal("evaluate", own_copy)
    assert "there is no data at" in refusal("report", own_copy, "--data", "absent")
    assert "without data" in succeed("report", own_copy, "-o", own_copy / "bare.html").err
    found = Page((own_copy / "bare.html").read_text())
    assert "there is no data at" in found.text["header"]
    shown = {section for section, count in found.images.items() if count}
    assert shown == {"architecture", "training", "filters", "distributions"}


def test_a_report_replaces_only_a_page(own_copy, monkeypatch):
    assert "must end in .html" in refusal("report", own_copy, "-o", own_copy / "model.safetensors")
    monkeypatch.setattr(theme, "find_spec", lambda name: None)
    assert "`report` extra" in refusal("report", own_copy)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("input 5x40; conv 300 3; softmax", "mask"),
        ("input 2x40; conv 2 1", "map"),
        ("input 7x4x4; conv 2 3x1", "map"),
        ("input 1x4x4; flatten; dense 1000", "classes"),
        ("input 3; scale 1 learn=true; sigmoid", "labels"),
        (Path(__file__).parents[2].joinpath("models/resnet20.net").read_text(), "classes"),
    ],
    ids=["1-D mask", "1-D map", "many channels", "many classes", "no kernel", "deep"],
)
def test_the_page_suits_any_model(text, kind):
    definition, random = parse_model(text, "toy.net"), np.random.default_rng(0)
    channels, *pixels = definition.output_shape
    outputs = {layer.name: random.random(layer.shape) for layer in definition.layers}
    scores = outputs[definition.output.name]
    takes_classes = kind in ("classes", "mask")
    target = np.array(random.integers(channels, size=pixels)) if takes_classes else random.random(scores.shape)
    scorer = ClassScorer(channels, None, bool(pixels)) if takes_classes else ValueScorer(channels)
    scorer.add(scores[None], target[None])
    totals, rows = scorer.figures()
    tensors = {each.name: each.initial(random) for each in definition.variables}
    confusions = scorer.confusions if takes_classes else {}
    figures = Scores(kind, "arrays", 1, totals, Schema().output_names(channels), rows, confusions)
    mistakes = [WorstSample("row 0", outputs["input"], target, scores, 0.5)]
    gradients = {name: 0 * each for name, each in tensors.items()}
    seen = Observations(figures, mistakes, "row 0", outputs["input"], outputs, gradients, 1, None)
    html = page(
        ReportData("toy", definition, Schema(), "mse", [{"epoch": 1, "loss": None}], tensors, {"": (Schema(), seen)})
    )
    found = Page(html)
    assert "row 0" in found.text["mistakes"]
    assert found.images["feature-maps"] and found.images["distributions"]
    assert len(html) < 2_000_000
