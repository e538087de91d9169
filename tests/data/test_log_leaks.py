"""Windows that share a reading never lie on both sides of a split."""

import json

import numpy as np
import pytest

import convgen
from convgen.data.log import Log
from convgen.errors import Error
from convgen.training.splits import evaluation_split
from tests.log_files import CLASSIFIER, TAGGER, first_rows, log_rows, rows_in, write_log
from tests.toys import compiled


@pytest.mark.parametrize("text", [CLASSIFIER, TAGGER], ids=["windows", "readings"])
@pytest.mark.parametrize(("runs", "length"), [(3, 1000), (30, 100)])
def test_the_held_out_part_shares_no_reading(text, runs, length, tmp_path):
    log = write_log(tmp_path / "log.csv", log_rows(runs, length))
    splits = compiled(tmp_path, text, window="stride=1").training_data(log)
    assert not rows_in(splits.train) & rows_in(splits.validation)
    assert 0.05 < len(splits.validation) / len(splits.train) < 0.2
    if text is CLASSIFIER:
        assert {*splits.validation.take(slice(None))[1].tolist()} == {0, 1, 2}
    if text is CLASSIFIER and runs == 30:  # whole runs, as neighbours within one are alike too
        assert not {*(first_rows(splits.train) // 100)} & {*(first_rows(splits.validation) // 100)}


def test_validation_data_that_overlaps_the_training_data(tmp_path):
    rows = log_rows()
    first, second = write_log(tmp_path / "a.csv", rows[:850]), write_log(tmp_path / "b.csv", rows[703:])
    splits = compiled(tmp_path, CLASSIFIER).training_data(first, second)
    assert max(rows_in(splits.train)) == 847 and first_rows(splits.validation).min() == 851


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder, with a paused run on the first 3,000 rows, and the rows that it is trained on."""
    folder = tmp_path_factory.mktemp("run")
    log = write_log(folder / "log.csv", log_rows(4, 1000)[:3000])
    model = compiled(folder, CLASSIFIER, threads=1, data=log)
    trained = rows_in(model.training_data().train)
    model.fit(out=folder / "run", stop_after=2, progress=False)
    return folder, trained


@pytest.mark.parametrize(
    ("first", "stop", "stride"), [(0, 3000, 1), (7, 3000, 4), (1501, 2950, 3), (0, 4000, 4)], ids=str
)
def test_evaluating_on_the_log_however_it_is_cut(run, first, stop, stride, tmp_path):
    folder, trained = run
    rows = [[at / 10, *row[1:]] for at, row in enumerate(log_rows(4, 1000)[first:stop])]
    model = convgen.load(folder / "run", target="cpu", window=f"stride={stride}")
    split = evaluation_split(model.state, write_log(tmp_path / "copy.csv", rows), model.schema, model.sample_record())
    windows = (range(row, row + 16) for row in range(first, stop - 15, stride))
    fresh = [each[0] for each in windows if trained.isdisjoint(each) and each[0] // 1000 == each[-1] // 1000]
    assert first_rows(split).tolist() == fresh


def test_a_trained_stretch_has_no_score(run, tmp_path):
    folder, trained = run
    first = next(row for row in sorted(trained) if trained.issuperset(range(row, row + 90))) + 1
    log = write_log(tmp_path / "copy.csv", log_rows(4, 1000)[first : first + 80])
    with pytest.raises(Error, match="trained on every sample"):
        convgen.load(folder / "run", target="cpu").evaluate(log)


def test_resuming_evaluating_and_fine_tuning_keep_the_split(run):
    folder, trained = run
    model = compiled(folder, CLASSIFIER, threads=1, data=folder / "log.csv")
    model.fit(out=folder / "run", resume=True, progress=False)
    logged = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert model.evaluate(folder / "log.csv")["loss"] == pytest.approx(logged["val_loss"], 1e-5)
    longer = compiled(folder / "next", CLASSIFIER.replace("2x16", "2x24"), weights=folder / "run", window="stride=3")
    splits = longer.training_data(folder / "log.csv")
    assert not rows_in(splits.validation) & (trained | rows_in(splits.train))


def test_pieces_are_found_by_windows_of_another_length():
    readings, starts = np.random.default_rng(0).normal(size=(900, 2)), np.arange(800)
    for trained, scored in ((5, 70), (70, 5), (20, 24)):
        first, second = (Log(readings, np.array([0, 900]), size, starts, starts) for size in (trained, scored))
        found = second.overlap(first.select(slice(300, 401)).pieces())
        np.testing.assert_array_equal(found, (starts > 300 - scored) & (starts < 400 + trained))


def test_flat_lines_do_not_tie_windows_together():
    readings = np.random.default_rng(0).normal(size=(4000, 1)).astype(np.float32)
    readings[np.arange(4000) % 100 < 50] = 0
    starts = np.arange(0, 3900, 10)
    log = Log(readings, np.array([0, 4000]), 64, starts, starts)
    np.testing.assert_array_equal(log.overlap(log.select(starts <= 2000).pieces()), starts < 2064)
