"""The commands, on models with several inputs and outputs."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import convgen
from tests.command_line import as_json, load_image, noise, refusal, save_image, succeed, trained
from tests.several.toys import KINDS, PETS, SCENES, write_pets, write_scenes
from tests.toys import compiled, metrics


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    write_pets(folder := tmp_path_factory.mktemp("pets"), 180)
    return trained(folder, PETS, "--data", folder / "pets.csv", "--drop=owner", "--epochs=8")


def test_data_shows_each_input_and_output(run):
    shown = succeed("data", run / "model.net", "--data", run.parent / "pets.csv", "--drop=owner").out
    for line in ("Inputs of photo", "from the columns weight, height", "Targets of age", 'label "kind" on=kind', "eel"):
        assert line in shown


def test_evaluate_repeats_the_log(run):
    scores, last = as_json("evaluate", run), metrics(run)[-1]
    for name in ("loss", "kind_loss", "kind_accuracy", "age_mae"):
        assert scores[name] == pytest.approx(last[f"val_{name}"], rel=1e-5)
    assert [each["name"] for each in scores["outputs"]["kind"]["classes"]] == list(KINDS)
    rows = list(csv.DictReader(succeed("evaluate", run, "--csv").out.splitlines()))
    assert [(row["output"], bool(row["mae"])) for row in rows] == [*[("kind", False)] * 3, ("age", True)]
    assert "mean absolute error" in succeed("evaluate", run).out


def test_predict_gives_every_output_for_tables_and_arrays(run, tmp_path):
    x, y = write_pets(tmp_path, 9)
    expected, table = convgen.load(run, threads=1).predict(x), tmp_path / "pets.csv"
    unlabelled = [
        {name: row[name] for name in ("height", "id", "photo", "weight")}
        for row in csv.DictReader(table.read_text().splitlines())
    ]
    table.write_text("\n".join(map(",".join, [unlabelled[0], *(row.values() for row in unlabelled)])))
    records = as_json("predict", run, table)
    assert [each["kind"]["class"] for each in records] == KINDS[y["kind"]].tolist()
    np.testing.assert_allclose([[each["age"]["values"]["age"]] for each in records], expected["age"], rtol=1e-5)
    assert records[2]["input"].endswith(":p2")
    assert succeed("predict", run, table, "--csv").out.startswith("input,kind,kind_probability,age\n")
    np.savez(tmp_path / "new.npz", **x)
    succeed("predict", run, tmp_path / "new.npz", "-o", tmp_path / "out.npz")
    for name, values in np.load(tmp_path / "out.npz").items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-5)
    assert "for each of photo, extra" in refusal("predict", run, tmp_path / "photos/0.png")


def test_the_report_has_results_for_each_output(run, tmp_path):
    succeed("report", run, "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count("<h3><code>age</code></h3>") == 2 and "Confusion matrix" in page and "Predicted against" in page


def test_a_sweep_ranks_by_one_outputs_metric(run, tmp_path):
    options = [f"--data={run.parent / 'pets.csv'}", "--drop=owner", "--epochs=1", "--seed=0,1", "--rank=val_age_mae"]
    ranked = as_json("sweep", run / "model.net", *options, "--out", tmp_path / "sweep")
    assert ranked[0]["val_age_mae"] < ranked[1]["val_age_mae"] and "val_kind_accuracy" in ranked[0]


def test_a_mask_lies_on_its_photo_beside_a_class(tmp_path):
    images, masks = write_scenes(tmp_path, 80)
    run = trained(tmp_path, SCENES, "--data", tmp_path / "scenes")
    photo = save_image(tmp_path / "new/big.png", images[1].repeat(2, 1).repeat(2, 2))
    (record,) = json.loads(succeed("predict", run, photo.parent, "-o", tmp_path / "out", "--json").out)
    assert record["light"]["class"] == "night" and record["mask"]["output"] == str(tmp_path / "out/mask/big.png")
    assert (load_image(record["mask"]["output"]) == masks[1].repeat(2, 0).repeat(2, 1)).mean() > 0.7
    assert as_json("evaluate", run)["mask_mean_iou"] == pytest.approx(metrics(run)[-1]["val_mask_mean_iou"])


def test_the_shipped_siamese_network_gives_distances_and_reports_the_pairs_on_the_wrong_side(tmp_path):
    shades = np.random.default_rng(0).integers(0, 2, (2, 200, 1, 1, 1))
    left, right = (shades * 150 + noise(400, 1, 8, 8).reshape(2, 200, 1, 8, 8) // 3).astype(np.uint8)
    alike = (shades[0] == shades[1]).ravel()
    np.savez(tmp_path / "pairs.npz", left=left, right=right, alike=alike)
    text = (Path(__file__).parents[2] / "models/siamese.net").read_text().replace("1x28x28", "1x8x8")
    run = trained(tmp_path, text, "--data", tmp_path / "pairs.npz")
    assert as_json("evaluate", run)["accuracy"] == 1
    distances = [each["values"]["distance"] for each in as_json("predict", run, tmp_path / "pairs.npz")]
    assert ((np.array(distances) < 0.5) == alike).all()

    np.savez(wrong := tmp_path / "wrong.npz", left=left + 1, right=right, alike=alike ^ np.isin(range(200), (7, 31)))
    assert as_json("evaluate", run, "--data", wrong)["accuracy"] == 0.99
    succeed("report", run, "--data", wrong, "-o", page := tmp_path / "report.html")
    mistakes = page.read_text(encoding="utf-8").partition("Worst mistakes</h")[2].partition("<h2")[0]
    assert sorted(re.findall(r"row (\d+)", mistakes)) == ["31", "7"]
    assert [mistakes.count(each) for each in ('alt="left"', 'alt="right"', "<dt>distance")] == [2, 2, 2]


def test_contrastive_labels_must_say_which_pairs_are_alike(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    is_alike = abs(x[:, 0] - x[:, 1]) < 1
    text = """a: input 1; b: input 1; map (abs(a - b)); scale 1 learn=true; output pair
        train { normalize none; optimizer adam 0.02; loss contrastive weight=2 }"""
    with pytest.raises(convgen.Error, match="must lie from 0 to 1"):
        compiled(tmp_path, text).step({"a": x[:8, :1], "b": x[:8, 1:]}, np.resize([-1, 1], 8))
    rows = [f"{a},{b},{'genuine' if each else 'impostor'}" for (a, b), each in zip(x, is_alike, strict=True)]
    (table := tmp_path / "pairs.csv").write_text("\n".join(["a,b,pair", *rows]))
    with pytest.raises(convgen.Error, match="which of the classes genuine, impostor"):
        compiled(tmp_path, text).fit(table)
    run = trained(tmp_path, text, "--data", table, "--class-names=impostor,genuine")
    assert as_json("evaluate", run)["accuracy"] == pytest.approx(metrics(run)[-1]["val_accuracy"])
    distances = np.array([each["values"]["distance"] for each in as_json("predict", run, table)])
    assert ((distances < 0.5) == is_alike).mean() > 0.8
