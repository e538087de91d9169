"""`convgen sweep`."""

import csv
import json
from pathlib import Path

import pytest
from PIL import Image

import convgen
from convgen.data import sources
from convgen.report import theme
from convgen.runtime.cache import cache_folder
from convgen.sweep.trials import Axis, trials_of, values_in
from convgen.training.trainer import Trainer
from tests import command_line as toys
from tests.command_line import as_json, native, refusal, run, succeed
from tests.toys import assert_same_bits

SWEEP = ("sweep", "toy.net", "--epochs=3")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.write_prices(tmp_path)
    Path("toy.net").write_text("let outputs = 2\n" + toys.PRICES.replace("dense 2", "dense outputs"))


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(theme, "find_spec", lambda name: None)


def tensors(folder):
    return convgen.load(folder, target="cpu", threads=1).tensors()


def test_trials_are_ranked_and_a_diverged_one_comes_last():
    results = as_json(*SWEEP, "--lr", "1e9,0.001,0.1")
    assert [(each["choices"]["lr"], each["diverged"]) for each in results] == [
        ("0.1", False),
        ("0.001", False),
        ("1e9", True),
    ]
    assert results[0]["val_mae"] == pytest.approx(as_json("evaluate", results[0]["run"])["mae"], rel=1e-5)
    succeed("train", "toy.net", "--epochs=3", "--optimizer=sgd lr=0.001", "--out=alone")
    assert_same_bits(tensors(results[1]["run"]), tensors("alone"))
    rows = csv.DictReader(Path("runs/toy-sweep/sweep.csv").read_text().splitlines())
    assert [row["run"] for row in rows] == [each["run"] for each in results]
    with Image.open("runs/toy-sweep/sweep.png") as plot:
        assert len(plot.getcolors(2**24)) > 10


def test_rates_seeds_and_initialisers_compile_nothing_and_read_the_data_once(tmp_path, monkeypatch, no_plot):
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))  # other workers write to the shared one
    reads, read = [], sources._from_files
    monkeypatch.setattr(sources, "_from_files", lambda *arguments: reads.append(arguments) or read(*arguments))
    succeed("train", "toy.net", "--epochs=1")
    built, for_one_run = set(cache_folder().rglob("*.so")), len(reads)
    result = succeed(*SWEEP, "--lr=0.1,0.02", "--seed=1,2", "--init=he,xavier")
    assert set(cache_folder().rglob("*.so")) == built
    assert len(reads) == 2 * for_one_run
    assert len({tensors(each)["dense1.weight"].tobytes() for each in Path("runs/toy-sweep").glob("*/")}) == 8
    ranks, over_seeds, _ = result.out.split("\n\n")
    assert (len(ranks.splitlines()), len(over_seeds.splitlines())) == (2 + 8, 2 + 4)
    assert "`report` extra" in result.err


def test_an_interrupted_sweep_goes_on_to_the_same_bits(monkeypatch, no_plot):
    whole = as_json(*SWEEP, "--lr=0.1,0.02,0.03", "--out=whole")
    epochs, finish = [], Trainer.finish_epoch

    def finish_or_stop(trainer):
        epochs.append(finish(trainer))
        if len(epochs) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "finish_epoch", finish_or_stop)
    result = run(*SWEEP, "--lr=0.1,0.02", "--target=cpu", "--threads=1")
    assert (result.status, native("--resume --out=runs/toy-sweep") in result.err) == (130, True)
    assert len(as_json("sweep", "toy.net", "--resume")) == 2
    assert len(epochs) == 6
    resumed = as_json(*SWEEP, "--lr=0.1,0.02,0.03", "--resume")
    assert len(epochs) == 9, "only the new value trains"
    for first, second in zip(whole, resumed, strict=True):
        assert_same_bits(tensors(first["run"]), tensors(second["run"]))
    assert "leave out or change" in refusal(*SWEEP, "--lr=0.1,0.5", "--resume")
    assert "already holds a sweep" in refusal(*SWEEP, "--lr=0.1,0.5", "--out=whole")
    Path("toy.net").write_text(toys.PRICES)
    assert "has changed" in refusal("sweep", "toy.net", "--resume")


def test_a_sweep_that_was_stored_with_fewer_options_gains_trials(no_plot):
    """As by 0.1.0, whose optimisers had no `decay=`."""
    as_json(*SWEEP, "--lr=0.1,0.02")
    path = Path("runs/toy-sweep/sweep.json")
    assert " decay=all" in path.read_text()
    path.write_text(path.read_text().replace(" decay=all", ""))
    runs = [Path(each["run"]).name for each in as_json(*SWEEP, "--lr=0.1,0.02,0.03", "--resume")]
    assert sorted(runs) == ["1-lr=0.1", "2-lr=0.02", "3-lr=0.03"]


def test_best_ranks_by_the_epoch_whose_weights_are_kept(no_plot):
    as_json(*SWEEP, "--lr=0.1,0.001")
    log = Path("runs/toy-sweep/2-lr=0.001/metrics.jsonl")
    first, *others = log.read_text().splitlines(keepends=True)
    log.write_text("".join([json.dumps(json.loads(first) | {"val_loss": 0, "val_mae": 0}) + "\n", *others]))
    winners = [as_json("sweep", "toy.net", "--resume", *flag)[0] for flag in ([], ["--best"])]
    assert [(each["choices"], each["epoch"]) for each in winners] == [({"lr": "0.1"}, 3), ({"lr": "0.001"}, 1)]


def test_an_option_of_the_optimiser_keeps_the_others():
    optimizers = Axis("setting", "optimizer", values_in("sgd momentum=0.5, adam betas=[0.1, 0.2]"))
    trials = trials_of(Path("toy.net"), [optimizers, Axis("optimizer", "lr", ["0.3"]), Axis("let", "outputs", "12")])
    models = [convgen.compile("toy.net", set=trial.lets, **trial.settings).definition for trial in trials]
    assert [each.output_shape for each in models] == [(1,), (2,), (1,), (2,)]
    assert models[0].settings.optimizer.arguments.items() >= {"lr": 0.3, "momentum": 0.5}.items()
    assert models[3].settings.optimizer.arguments.items() >= {"lr": 0.3, "betas": (0.1, 0.2)}.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lr=0.1,-1"], "trial with lr=-1"),
        (["--init=he,hee"], "trial with init=hee"),
        (["--set=outputs=2,3"], "trial with outputs=3"),
        (["--grid=data=prices.csv,absent.csv"], "there is no data at"),
        (["--grid=momentum=0,0.9", "--optimizer=sgd,adam"], "trial with optimizer=adam, momentum=0,"),
        (["--grid=momentun=0,0.9"], "did you mean `momentum`"),
        (["--lr=0.1"], "nothing to vary"),
        (["--lr=0.1,0.1"], "the same value twice"),
        (["--lr=0.1,0.2", "--grid=lr=1,2"], "given twice"),
        ([f"--{name}={','.join(map(str, range(1, 41)))}" for name in ("seed", "batch")], "1,600 trials"),
        (["--lr=0.1,0.2", "--rank=luck"], "cannot rank"),
        (["--lr=0.1,0.2", "--out=."], "neither empty nor"),
    ],
)
def test_the_grid_is_checked_before_anything_trains(options, message):
    assert message in refusal(*SWEEP, *options)
    assert not Path("runs").exists()
