"""No score counts a sample that the model was trained on, and compared scores come from the same samples."""

import json
import re
import shutil

import numpy as np
import pytest

import convgen
from convgen.data import holdout
from convgen.data.holdout import held_out
from tests.command_line import as_json, noise, refusal, run, save_image, succeed
from tests.data_files import read

# It learns a few hundred random labels by heart.
MEMORISER = """\
let shape = 1x8x8
input shape
flatten; dense 256; relu; dense 2; softmax
train { data "photos"; batch 32; epochs 25; optimizer adam lr=0.01 }
"""
GREY = (1, 8, 8)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.net").write_text(MEMORISER)
    return tmp_path


def add_photos(folder, numbers, name="{}.png"):
    """A photo's number decides its pixels and its random label."""
    for number in numbers:
        label = "ab"[np.random.default_rng([1, number]).integers(2)]
        save_image(folder / label / name.format(number), noise(8, 8, seed=number))


def train(out, *options):
    """Gives the last epoch's metrics."""
    succeed("train", "m.net", "--out", out, *options)
    with open(f"{out}/metrics.jsonl") as log:  # noqa: PTH123
        return json.loads(log.readlines()[-1])


def pixels_of(split):
    return {row.tobytes() for row in split.take(slice(None))[0]}


def test_adding_photos_moves_no_trained_one_into_the_score(project):
    add_photos(project / "photos", range(600))
    first = train("run")
    assert first["accuracy"] > 0.95 and first["val_accuracy"] < 0.7
    add_photos(project / "photos", range(600, 620))
    again = as_json("evaluate", "run")
    assert (again["samples"], again["accuracy"]) == (60, pytest.approx(first["val_accuracy"]))
    assert as_json("evaluate", "run", "--data=photos")["samples"] == 80
    assert as_json("evaluate", "run", "--data=photos", "--include-trained")["accuracy"] > 0.85
    assert train("tuned", "--weights=run", "--seed=5", "--epochs=1")["val_accuracy"] < 0.7
    assert as_json("evaluate", "tuned")["samples"] == 62


def test_a_score_on_nothing_but_trained_samples_is_refused(project):
    add_photos(project / "photos/train", range(30))
    add_photos(project / "photos/val", range(30, 40))
    train("run", "--epochs=1")
    assert "trained on every sample" in refusal("evaluate", "run", "--data=photos/train")
    with pytest.raises(convgen.Error, match="trained on every sample"):
        convgen.load("run").evaluate("photos/train")


def test_copies_stay_on_one_side(project):
    for copy in range(4):
        add_photos(project / "photos", range(300), f"{{}}-{copy}.{('png', 'bmp')[copy % 2]}")
    splits = read(project / "photos", GREY, "flatten; dense 2")
    assert len(splits.validation) == 120
    assert not pixels_of(splits.train) & pixels_of(splits.validation)


def test_roboflows_augmented_copies_stay_on_one_side(project):
    for number in range(120):
        save_image(project / f"photos/{'ab'[number % 2]}/{number % 40}_jpg.rf.{number:x}.png", noise(8, 8, seed=number))
    splits = read(project / "photos", GREY, "flatten; dense 2")
    trained, held = (
        {s.name(at).partition(".rf.")[0] for at in range(len(s))} for s in (splits.train, splits.validation)
    )
    assert (len(trained), len(held), trained & held) == (36, 4, set())


def test_copies_of_training_samples_leave_a_validation_part(project):
    add_photos(project / "photos/train", range(40))
    add_photos(project / "photos/val", range(35, 50), "other {}.bmp")
    result = succeed("train", "m.net", "--out=run", "--epochs=1")
    assert "10 to validate on" in result.out and "left out 5 samples of" in result.err
    assert as_json("evaluate", "run")["samples"] == 10


def test_a_validation_part_of_nothing_but_copies_gives_way_to_a_held_out_one(project):
    add_photos(project / "photos", range(40))
    assert "36 samples to train on and 4 to" in succeed("train", "m.net", "--validation=photos", "--epochs=1").out


def test_evaluate_takes_the_part_that_training_validated_on(project):
    add_photos(project / "photos", range(30))
    add_photos(project / "other/val", range(30, 40))
    add_photos(project / "other/test", range(40, 60))
    last = train("run", "--epochs=1", "--validation=other")
    result = succeed("evaluate", "run", "--json")
    assert (json.loads(result.out)["loss"], result.err) == (pytest.approx(last["val_loss"]), "")


@pytest.mark.parametrize("pattern", [r"(p\d+)_", r"^(p\d+)", r"photos/./(p\d+)_"])
def test_groups_of_files_stay_on_one_side(project, pattern):
    for patient in range(5):
        add_photos(project / "photos", range(20 * patient, 20 * patient + 20), f"p{patient}_{{}}.png")
    splits = read(project / "photos", GREY, "flatten; dense 2", f'group "{pattern}"')
    trained, held = (
        {split.name(at).rpartition("/")[2][:2] for at in range(len(split))}
        for split in (splits.train, splits.validation)
    )
    assert (len(trained), len(held), trained & held) == (4, 1, set())


def test_new_samples_of_a_trained_group_are_not_scored(project):
    for patient in range(5):
        add_photos(project / "photos", range(20 * patient, 20 * patient + 20), f"p{patient}_{{}}.png")
        add_photos(project / "later", range(100 + 4 * patient, 104 + 4 * patient), f"p{patient}_{{}}.png")
    train("run", "--epochs=1", r"--group=(p\d)_")
    add_photos(project / "later", [999], "stranger.png")
    assert as_json("evaluate", "run", "--data=later")["samples"] == 5
    (next(project.glob("later/*/stranger.png"))).unlink()
    assert len(convgen.compile("m.net", weights="run").training_data("later").validation) == 4


def test_a_sample_that_all_groups_share_does_not_tie_them_together(project):
    x = noise(100, *GREY)
    x[::10] = 0
    np.savez("d.npz", x=x, y=np.arange(100) % 2, subject=np.arange(100) // 10)
    assert "90 samples to train on and 9 to" in succeed("train", "m.net", "--data=d.npz", "--group=subject").out
    assert "and 9 to" in succeed("train", "m.net", "--resume", "--epochs=26").out
    assert as_json("evaluate", "runs/m")["samples"] == 9


def test_a_sample_is_known_in_a_wider_type(project):
    x, y = 50_000 + np.random.default_rng(0).normal(0, 100, (100, *GREY)), np.arange(100) % 2
    np.savez("narrow.npz", x=x.astype(np.float32), y=y)
    np.savez("wide.npz", x=x, y=y)
    for trained, other in (("narrow", "wide"), ("wide", "narrow")):
        train(trained, f"--data={trained}.npz", "--epochs=1")
        assert as_json("evaluate", trained, f"--data={other}.npz")["samples"] == 10


def test_an_export_that_is_imported_again_knows_its_training_data(project):
    add_photos(project / "photos", range(100))
    add_photos(project / "new", range(100, 120))
    train("run", "--epochs=1")
    convgen.load("run").export("m.onnx")
    assert run("import", "m.onnx", "-o", "again").status == 0
    assert "may have been trained" in refusal("evaluate", "again", "--data=photos")
    assert as_json("evaluate", "again", "--data=new")["samples"] == 20


def test_a_sweep_does_not_go_on_with_changed_data(project):
    add_photos(project / "photos", range(40))
    succeed("sweep", "m.net", "--epochs=1", "--lr=0.1,0.2")
    add_photos(project / "photos", range(40, 50))
    assert "the data has changed" in refusal("sweep", "m.net", "--epochs=1", "--lr=0.1,0.2,0.3", "--resume")


def test_groups_in_an_archive(project):
    subjects = np.arange(100) // 10
    np.savez("d.npz", x=noise(100, *GREY), y=np.arange(100) % 3, subject=subjects)
    splits = read("d.npz", GREY, train="group subject")
    assert len({*subjects[splits.validation.rows]}) == 1 and len(splits.validation) == 10


@pytest.mark.parametrize(
    ("group", "message"), [("patient", "parentheses"), ("(", "no regular expression"), ("(q)", "does not match .*/a/")]
)
def test_a_group_that_cannot_be_found_is_refused(project, group, message):
    add_photos(project / "photos", range(10))
    assert re.search(message, refusal("data", "m.net", "--group", group))


def test_the_split_follows_the_samples_and_not_their_order_type_or_seed(project):
    x, y, order = noise(200, *GREY), np.arange(200) % 3, np.random.default_rng(0).permutation(200)
    np.savez("a.npz", x=x, y=y)
    np.savez("b.npz", x=x[order].astype(float), y=y[order])
    first, second = read("a.npz", GREY), read("b.npz", GREY, train="seed 7")
    assert sorted(order[second.validation.rows]) == first.validation.rows.tolist()
    assert np.bincount(y[first.validation.rows]).tolist() == [7, 7, 7]


def test_samples_that_only_float64_tells_apart_are_no_copies(project):
    np.savez("d.npz", x=1e7 + np.random.default_rng(0).normal(0, 0.01, (100, 1, 8)), y=np.arange(100) % 2)
    assert len(read("d.npz", (1, 8)).validation) == 10


@pytest.mark.parametrize("seed", range(20))
def test_clusters_are_never_cut_and_trained_ones_never_held_out(seed):
    random = np.random.default_rng(seed)
    hashes = random.integers(0, 3000, (500, 2)).astype(np.uint64)
    is_trained = random.random(500) < 0.3
    is_held = held_out(hashes, random.integers(0, 3, 500), is_trained, np.zeros(500, bool), grouped=bool(seed % 2))
    assert 35 <= is_held.sum() <= 65 and not (is_held & is_trained).any()
    assert all(not {*column[is_held]} & {*column[~is_held]} for column in hashes.T)


def test_data_too_large_to_record_counts_as_trained_but_for_its_held_out_part(project, monkeypatch):
    monkeypatch.setattr(holdout, "_MOST_RECORDED", 10)
    add_photos(project / "photos", range(100))
    train("run", "--epochs=1")
    add_photos(project / "photos", range(100, 150))
    assert as_json("evaluate", "run", "--data=photos")["samples"] == as_json("evaluate", "run")["samples"] == 10
    add_photos(project / "other", range(140, 160))
    assert "and 10 to validate" in succeed("train", "m.net", "--validation=other", "--epochs=1").out


def test_a_sweep_scores_all_trials_on_the_same_samples(project):
    rows = np.random.default_rng(0).normal(size=(100, 3))
    lines = [f"{a},{b},{c},{'uv'[at % 2]}\n" for at, (a, b, c) in enumerate(rows)]
    (project / "t.csv").write_text("a,b,c,label\n" + "".join(lines))
    (project / "t.net").write_text('input 2; dense 2; train { data "t.csv"; epochs 1 }')
    succeed("sweep", "t.net", "--grid=drop=a,b", "--seed=0,1", "--out=sweep")
    held = {tuple(convgen.load(run).training_data().validation.rows) for run in (project / "sweep").glob("*/")}
    assert len(held) == 1 and len(held.pop()) == 10
    (project / "u.csv").write_text("a,b,c,label\n" + "".join(lines[:50]))
    assert "Give --validation" in refusal("sweep", "t.net", "--drop=a", "--grid=data=t.csv,u.csv")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sweep(every=3)
def test_no_history_scores_random_labels_above_chance(project, seed):
    """Each step changes the data or trains on, and every score on the way is counted."""
    random, photos, latest = np.random.default_rng(seed), project / "photos", "run"
    add_photos(photos, range(300))
    scores = [(train(latest)["val_accuracy"], 30)]

    def some(count):
        files = sorted(photos.rglob("*.*"))
        return [files[at] for at in random.permutation(len(files))[:count]]

    for step in range(8):
        change, action = random.integers(4), (step + seed) % 4
        if change == 0:
            add_photos(photos, range(300 + 20 * step, 320 + 20 * step))
        for file in some(40) if change else ():
            other = file.with_name(f"{random.integers(10**9)}.png")
            {1: lambda: file.unlink(), 2: lambda: file.rename(other), 3: lambda: shutil.copy(file, other)}[change]()  # noqa: B023
        if action == 0:
            train(f"run{step}", f"--weights={latest}", f"--seed={step}", "--epochs=3")
            latest = f"run{step}"
        elif action == 1:
            succeed("sweep", "m.net", f"--weights={latest}", "--seed=1,2", "--epochs=2", f"--out=sweep{step}")
            latest = min((project / f"sweep{step}").glob("*/"))
        elif action == 2:
            assert "not what it was" in refusal("train", "m.net", "--resume", f"--out={latest}", "--epochs=40")
        for options in ([], ["--data=photos"]):
            result = as_json("evaluate", latest, *options)
            scores.append((result["accuracy"], result["samples"]))
    # Three standard deviations of guessing, with room for copies among the scored samples.
    assert all(accuracy < 0.5 + 1.7 / count**0.5 for accuracy, count in scores), scores
    assert as_json("evaluate", latest, "--data=photos", "--include-trained")["accuracy"] > 0.8
