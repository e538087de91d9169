"""`window`: logs are cut into samples, never across a gap, a group or a label."""

import csv
import json
import tracemalloc
from datetime import datetime, timedelta, timezone

import numpy as np
import openpyxl
import pytest

import convgen
from convgen.errors import Error
from convgen.runtime.engine import Windows
from tests.command_line import refusal, succeed
from tests.log_files import ACTIVITIES, CLASSIFIER, TAGGER, first_rows, log_rows, write_log
from tests.toys import compiled, write_model

WITH_SUBJECT = ("time", "ax", "ay", "activity", "subject")


def read(folder, data, text=CLASSIFIER, **settings):
    return compiled(folder, text, threads=1, **settings).training_data(data)


def everything(splits):
    """The first row of every window, with its target."""
    whole = splits.train.inputs[:], splits.train.targets[:]
    return dict(zip(np.rint(whole[0][:, 1, 0] * 1024).astype(int).tolist(), whole[1].tolist(), strict=True))


def pure_windows(firsts):
    return {row: row // 100 % 3 for row in firsts if row // 100 == (row + 15) // 100}


def test_windows_have_their_readings_and_one_label(tmp_path):
    rows = log_rows()
    rows[250][3] = "walk "
    rows[251][3] = "wALK"
    splits = read(tmp_path, write_log(tmp_path / "log.csv", rows))
    assert everything(splits) == pure_windows(range(0, 1185, 4))
    inputs, _ = splits.train.take(slice(3, 4))
    first = first_rows(splits.train)[3]
    np.testing.assert_allclose(inputs[0].T, [row[1:3] for row in rows[first : first + 16]], 1e-6)
    assert tuple(map(str.lower, splits.schema.class_names)) == ACTIVITIES
    assert splits.left_out() == [
        f"33 windows of {tmp_path / 'log.csv'} with two labels, such as that from {tmp_path / 'log.csv'}:90"
    ]


START, MIDNIGHT = datetime(2025, 3, 30, 0, 59, 50), datetime(2025, 3, 2)
CLOCKS = {
    "seconds": lambda seconds: seconds,
    "nanoseconds": lambda seconds: 1_743_296_390 * 10**9 + round(seconds * 1e9),
    "dates": lambda seconds: (START + timedelta(seconds=seconds)).isoformat(" "),
    "slashes": lambda seconds: (START + timedelta(seconds=seconds)).strftime("%Y/%m/%d %H:%M:%S.%f"),
    "time of day": lambda seconds: (START + timedelta(seconds=seconds)).time().isoformat(),
    "dots": lambda seconds: (START + timedelta(seconds=seconds)).strftime("%d.%m.%Y %H:%M:%S,%f"),
    "dots throughout": lambda seconds: (START + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H.%M.%S.%f"),
    "minutes in quotes": lambda seconds: "'{:.0f}:{:06.3f}'".format(*divmod(seconds + 50, 60)),
    "duration": lambda seconds: str(timedelta(seconds=seconds + 86391)),
    "named month": lambda seconds: (START + timedelta(seconds=seconds)).strftime("%d-%b-%y %H:%M:%S.%f"),
    "past midnight": lambda seconds: (MIDNIGHT + timedelta(seconds=seconds - 9)).time().isoformat(),
    "day first": lambda seconds: (MIDNIGHT + timedelta(seconds=seconds - 9)).strftime("%d/%m/%Y %H:%M:%S.%f"),
    "month first": lambda seconds: (MIDNIGHT + timedelta(seconds=seconds - 9)).strftime("%m/%d/%y %I:%M:%S.%f %p"),
    "zones": lambda seconds: (
        (START.replace(tzinfo=timezone(timedelta())) + timedelta(seconds=seconds))
        .astimezone(timezone(timedelta(hours=2 if seconds >= 10 else 1)))
        .isoformat()
    ),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_one_missing_reading_is_a_gap_and_jitter_is_none(clock, tmp_path):
    jitter = np.random.default_rng(0).uniform(-0.002, 0.002, 1200)
    rows = [[CLOCKS[clock](round(row[0] + jitter[at], 5)), *row[1:]] for at, row in enumerate(log_rows()) if at != 250]
    log = write_log(tmp_path / "log.csv", rows, ("when", "ax", "ay", "activity"))
    splits = read(tmp_path, log, window="stride=4" + " time=when" * ("seconds" in clock))
    assert everything(splits) == pure_windows([*range(0, 235, 4), *range(251, 1185, 4)])
    assert f"the windows across 1 gap in {log}, such as before {log}:252" in splits.left_out()


@pytest.mark.parametrize("names", [("Date", "Time"), ("time", "seconds_elapsed"), ("epoch (ms)", "t")])
def test_no_column_of_times_is_a_channel(names, tmp_path):
    seconds = [at + 86400 * (at >= 250) for at in range(1200)]  # by the time of day alone, there is no gap
    moments = [(START + timedelta(seconds=each)).isoformat().split("T") for each in seconds]
    times = moments if "Date" in names else [(10**12 + 1000 * each, each) for each in seconds]
    rows = [[*own, *row[1:]] for own, row in zip(times, log_rows(), strict=True)]
    splits = read(tmp_path, write_log(tmp_path / "log.csv", rows, (*names, "ax", "ay", "activity")))
    assert everything(splits) == pure_windows([*range(0, 235, 4), *range(250, 1185, 4)])


@pytest.mark.parametrize(
    "top",
    [
        "time,ax,ay,activity\ns,m/s^2,m/s^2,-",
        "time,ax,ay,activity\n,-,-,",
        "time,ax,ay,activity\nticks,raw,raw,",
        "time,ax,ay,label\n[s],[g],°C,",
        "Logger 5\nRate,50,,\ntime,ax,ay,activity\nms,kPa,degC",
        "Rate,50,,\nDevice,AX3,,\ntime,ax,ay,activity",
        '"TOA5","a","CR1000","1","b"\n"TIMESTAMP","ax","ay","activity"\n"TS","Volts","%",""\n"","Smp","Avg",""',
    ],
)
def test_notes_and_units_around_the_header_are_passed_over(top, tmp_path):
    log = write_log(tmp_path / "log.csv", log_rows(), None)
    log.write_text(f"{top}\n{log.read_text()}", encoding="utf-8")
    splits = read(tmp_path, log)
    assert splits.schema.feature_columns == ("ax", "ay") and everything(splits) == pure_windows(range(0, 1185, 4))
    assert any(f"{top.count(chr(10))} title row" in line for line in splits.left_out())


def test_dates_with_dots_are_no_numbers(tmp_path):
    moments = [(START + timedelta(seconds=at + 86400 * (at >= 250))).strftime("%d.%m.%Y %X") for at in range(1200)]
    rows = [[*own.split(), *row[1:]] for own, row in zip(moments, log_rows(), strict=True)]
    log = write_log(tmp_path / "log.csv", rows, ("Datum", "Uhrzeit", "ax", "ay", "Zustand"))
    assert everything(read(tmp_path, log)) == pure_windows([*range(0, 235, 4), *range(250, 1185, 4)])


def test_a_counter_is_no_label(tmp_path):
    for name in ACTIVITIES:
        write_log(tmp_path / f"data/{name}.csv", [[2 * at, *row[1:3]] for at, row in enumerate(log_rows(1))], "Nxy")
    with pytest.raises(Error, match='N only rises: write `drop "N"`'):
        read(tmp_path, tmp_path / "data")


def test_a_sheet_of_notes_is_no_recording(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Rate", 50])
    sheet = book.create_sheet("walks")
    for row in [("time", "ax", "ay", "activity"), *log_rows()]:
        sheet.append(row)
    book.save(tmp_path / "log.xlsx")
    splits = read(tmp_path, tmp_path / "log.xlsx")
    assert everything(splits) == pure_windows(range(0, 1185, 4))
    assert f"1 sheet of {tmp_path / 'log.xlsx'}: Sheet" in splits.left_out()


def test_zero_bytes_from_a_power_cut_are_named_with_their_line(tmp_path):
    log = write_log(tmp_path / "log.csv", log_rows())
    log.write_bytes(log.read_bytes().replace(b"\n2.0,", b"\n" + bytes(300) + b"2.0,"))
    with pytest.raises(Error, match=r"log.csv:102: this line has a zero byte"):
        read(tmp_path, log)


def test_a_header_from_r_has_no_cell_for_the_rows_names(tmp_path):
    rows = [[str(at + 140), *row] for at, row in enumerate(log_rows())]
    splits = read(tmp_path, write_log(tmp_path / "log.csv", rows, quoting=csv.QUOTE_NONNUMERIC))
    assert splits.schema.feature_columns == ("ax", "ay") and everything(splits) == pure_windows(range(0, 1185, 4))


def test_a_phone_has_a_table_for_each_sensor(tmp_path):
    for number in range(6):
        rows = [[*row[:3], row[1] ** 2] for row in log_rows()[100 * number :][:100]]
        folder = tmp_path / f"data/{ACTIVITIES[number % 3]}-2025-03-0{number + 1}_12-00-00"
        for name in ("Accelerometer", "Gyroscope"):
            write_log(folder / f"{name}.csv", rows, ("time", "acc x", "acc y", "acc z"))
        write_log(folder / "Metadata.csv", [[3, "phone"]], ("version", "device"))
    with pytest.raises(Error, match="different sensors") as error:
        read(tmp_path, tmp_path / "data")
    pattern = str(error.value).splitlines()[1].removeprefix("  data ")
    with pytest.raises(Error, match="has 3 columns of inputs"):  # `acc y` is no label
        read(tmp_path, pattern)
    splits = read(tmp_path, pattern, features=["acc x", "acc y"])
    assert splits.schema.class_names == ACTIVITIES and everything(splits) == pure_windows(range(0, 585, 4))


def test_gap_names_the_longest_step(tmp_path):
    log = write_log(tmp_path / "log.csv", [row for at, row in enumerate(log_rows()) if at % 8])
    with pytest.raises(
        Error, match=r"no 16 readings in a row.* most is 7\. It has 149 gaps, .* 0.04 .* 0.02: `window gap=`"
    ):
        read(tmp_path, log)
    assert len(everything(read(tmp_path, log, window="stride=4 gap=0.05"))) > 200


def saved_otherwise(kind, folder, rows):
    if kind == "semicolons":
        rows = [[str(cell).replace(".", ",") for cell in row] for row in rows]
        return write_log(folder / "LOG.CSV", rows, delimiter=";", encoding="utf-16")
    columns = dict(zip(WITH_SUBJECT, map(list, zip(*rows, strict=True)), strict=False))
    columns["time"] = [START + timedelta(seconds=each) for each in columns["time"]]
    if kind == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").table(columns), folder / "log.parquet"
        )
        return folder / "log.parquet"
    book = pytest.importorskip("openpyxl").Workbook()
    for row in ([*columns], *zip(*columns.values(), strict=True)):
        book.active.append(row)
    book.save(folder / "log.xlsx")
    return folder / "log.xlsx"


@pytest.mark.parametrize("kind", ["semicolons", "parquet", "xlsx"])
def test_other_formats_give_the_same_windows(kind, tmp_path):
    rows = [row for at, row in enumerate(log_rows()) if at != 250]
    plain, other = (
        read(tmp_path, write_log(tmp_path / "a.csv", rows)),
        read(tmp_path, saved_otherwise(kind, tmp_path, rows)),
    )
    assert other.fingerprints == plain.fingerprints


@pytest.mark.parametrize("take_turns", [False, True])
def test_no_window_crosses_a_group_and_groups_stay_on_one_side(take_turns, tmp_path):
    rows = [[at % 150, *row[1:], f"s{at // 150}"] for at, row in enumerate(log_rows())]
    log = write_log(tmp_path / "log.csv", sorted(rows, key=lambda row: row[0]) if take_turns else rows, WITH_SUBJECT)
    splits = read(tmp_path, log, group="subject")
    assert everything(splits) == pure_windows(first + at for first in range(0, 1200, 150) for at in range(0, 135, 4))
    trained, held = ({*(first_rows(each) // 150).tolist()} for each in (splits.train, splits.validation))
    assert held and not trained & held
    with pytest.raises(Error, match=r"log.csv:\d+: the time 0 .* with `group`"):
        read(tmp_path, log, drop="subject")


@pytest.mark.parametrize(
    "layout", ["{label}/{number}.csv", "{label}_{number}.csv", "s{number}/{label}.csv", "s{number}.csv"]
)
def test_a_file_for_each_recording(layout, tmp_path):
    has_column = "label" not in layout
    for number in range(12):
        rows = [[at, *row[1 : 3 + has_column]] for at, row in enumerate(log_rows()[100 * number :][:100])]
        name = layout.format(label=ACTIVITIES[number % 3], number=number)
        write_log(tmp_path / "data" / name, rows, WITH_SUBJECT[: 3 + has_column])
    (tmp_path / "data/.DS_Store").write_text("litter")
    splits = read(tmp_path, tmp_path / "data")
    assert everything(splits) == pure_windows(range(0, 1185, 4))
    assert splits.schema.class_names == ACTIVITIES and splits.left_out() == []
    assert len({*(first_rows(splits.validation) // 100).tolist()}) == 3 and len(splits.validation) == 3 * 22
    grouped = read(tmp_path, tmp_path / "data", group='"([0-9])[./]"')
    assert sorted({*grouped.train.groups.tolist()}) == [*"0123456789"]


def test_names_that_may_be_no_classes_are_not_taken_for_them(tmp_path):
    for number, name in enumerate(["a/ann/sit.csv", "a/bob/run.csv", "b/day1.csv", "b/day2.csv"]):
        write_log(tmp_path / name, [row[:3] for row in log_rows(1, seed=number)], WITH_SUBJECT[:3])
    with pytest.raises(Error, match="Write `class_names ann bob` or `class_names sit run`"):
        read(tmp_path, tmp_path / "a")
    assert read(tmp_path, tmp_path / "a", class_names="sit,run").schema.class_names == ("sit", "run")
    with pytest.raises(Error, match="no column of labels"):
        read(tmp_path, tmp_path / "b")


def test_parts_by_folder_and_by_column(tmp_path):
    rows = log_rows()
    write_log(tmp_path / "data/train/a.csv", rows[:900])
    write_log(tmp_path / "data/test/a.csv", rows[900:])
    marked = [[*row, "train" if at < 900 else "test"] for at, row in enumerate(rows)]
    for data in (tmp_path / "data", write_log(tmp_path / "log.csv", marked, (*WITH_SUBJECT[:4], "split"))):
        splits = read(tmp_path, data)
        assert first_rows(splits.train).max() == 884 and first_rows(splits.validation).min() == 900


@pytest.mark.parametrize(
    ("layers", "offsets"),
    [("conv 3 5 pad=same", range(16)), ("conv 3 5", range(4, 16)), ("conv 3 3 pad=causal; maxpool 4", range(3, 16, 4))],
)
@pytest.mark.parametrize("labels", [ACTIVITIES, (1, 2, 3)])
def test_a_label_for_each_reading(layers, offsets, labels, tmp_path):
    rows = [[*row[:3], labels[ACTIVITIES.index(row[3])]] for row in log_rows()]
    layers = layers.replace("conv 3", "conv classes")
    text = f"let classes = auto(5)\ninput 2x16\n{layers}; softmax\ntrain {{ window stride=5; label activity }}"
    splits = read(tmp_path, write_log(tmp_path / "log.csv", rows), text)
    assert everything(splits) == {row: [(row + at) // 100 % 3 for at in offsets] for row in range(0, 1185, 5)}
    assert splits.schema.class_names == tuple(map(str, labels))


def test_values_for_each_window_or_reading_and_no_targets(tmp_path):
    log = write_log(
        tmp_path / "log.csv", [[*row[:3], at / 2] for at, row in enumerate(log_rows())], (*WITH_SUBJECT[:3], "target")
    )
    firsts = range(0, 1185, 8)
    last = read(tmp_path, log, "input 2x16; flatten; dense 1\ntrain { window }")
    assert everything(last) == {row: [(row + 15) / 2] for row in firsts}
    each = read(tmp_path, log, "input 2x16; conv 1 1\ntrain { window }")
    assert everything(each) == {row: [[(row + at) / 2 for at in range(16)]] for row in firsts}
    own = read(tmp_path, log, "input 2x16; conv 2 1\ntrain { window; drop target }")
    np.testing.assert_array_equal(*own.validation.take(slice(None)))


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (0, 9.98, r"log.csv:502: the time 9.98 repeats that of .*log.csv:501"),
        (0, 3.5, r"log.csv:552: the time 3.5 is before 10.98, that of .*log.csv:551"),
        (0, "soon", r"log.csv:552: column time holds 'soon'"),
        (0, "", r"log.csv:552: column time is empty"),
        (1, "nan", r"log.csv:552: column ax holds 'nan'"),
        (3, "", r"log.csv:552: the label in column activity is missing"),
    ],
)
def test_a_bad_row_is_named_with_its_line(column, cell, message, tmp_path):
    rows = log_rows()
    rows[500 if cell == 9.98 else 550][column] = cell
    with pytest.raises(Error, match=message):
        read(tmp_path, write_log(tmp_path / "log.csv", rows))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLASSIFIER.replace("window stride=4;", ""), "one reading of a log, write `window stride=8`"),
        (CLASSIFIER.replace("stride=4", "time=when"), "`time=` names the column when"),
        (CLASSIFIER.replace("2x16", "2x200"), "every window .* spans two labels"),
        (CLASSIFIER.replace("2x16", "3x16"), "2 columns of numbers beside activity.* Write `input 2x16`"),
        ("input 2; dense 3\ntrain { window }", "time as its last axis"),
        ("input 2x16; conv 3 3 pad=same; maxpool 2; softmax\ntrain { window }", "cannot tell which readings"),
        ("a: input 2x16; b: input 2x16; add a; conv 3 1\ntrain { window }", "one input and one output"),
    ],
)
def test_a_model_that_does_not_fit_is_told_why(text, message, tmp_path):
    with pytest.raises(Error, match=message):
        read(tmp_path, write_log(tmp_path / "log.csv", log_rows()), text)


def test_windows_are_not_copied(tmp_path):
    log = write_log(tmp_path / "log.csv", log_rows(12, 1000))
    model = compiled(tmp_path, TAGGER.replace("2x16", "2x512"), window="stride=1")
    model.training_data(log)  # fills the data cache
    tracemalloc.start()
    splits = model.training_data(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < splits.train.inputs.size * 4 / 4


@pytest.mark.parametrize("text", [CLASSIFIER, TAGGER], ids=["windows", "readings"])
def test_training_is_that_on_the_same_windows_as_arrays(text, target, tmp_path):
    log = write_log(tmp_path / "log.csv", log_rows(6))
    first, second = (compiled(tmp_path, text, target, threads=1, epochs=1) for _ in range(2))
    splits = first.training_data(log)
    assert isinstance(splits.train.inputs.in_place(splits.train.rows), Windows)
    first.fit(log, progress=False)
    second.fit(splits.train.take(slice(None)), progress=False)
    for name, values in first.tensors().items():
        np.testing.assert_array_equal(values, second.tensors()[name])


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = log_rows()
    write_log(tmp_path / "log.csv", rows)
    new = write_log(
        tmp_path / "new.csv", [[row[2], row[0], row[1]] for row in rows[90:120] + rows[200:221]], ("ay", "time", "ax")
    )
    values = np.float32([row[1:3] for row in rows]).T
    for name, text in (("windows", CLASSIFIER), ("readings", TAGGER)):
        succeed("train", write_model(tmp_path, text, f"{name}.net"), "--data=log.csv")
    shown = succeed("data", "windows.net", "--data=log.csv").out
    assert "train: 198 windows" in shown and 'window stride=4 time="time"' in shown and "33 windows" in shown

    found = json.loads(succeed("predict", "runs/windows", new.name, "--json").out)
    firsts = [90, 94, 98, 102, 200, 204]
    assert [(each["start"], each["end"]) for each in found] == [(rows[at][0], rows[at + 15][0]) for at in firsts]
    assert [each["input"] for each in found] == [f"new.csv:{row}" for row in (0, 4, 8, 12, 30, 34)]
    expected = convgen.load("runs/windows", target="cpu", threads=1).predict([values[:, at : at + 16] for at in firsts])
    np.testing.assert_allclose([each["probability"] for each in found], expected.max(axis=1), 1e-5)

    for name, scale in (("slower.csv", 2), ("in_ms.csv", 1000)):
        write_log(tmp_path / name, [[row[0] * scale, *row[1:]] for row in rows[:40]])
    assert "are 0.04 apart in time, and the model's own 0.02" in refusal("predict", "runs/windows", "slower.csv")
    assert len(json.loads(succeed("predict", "runs/windows", "in_ms.csv", "--json").out)) == 7

    found = json.loads(succeed("predict", "runs/readings", new.name, "--json").out)
    assert [each["time"] for each in found] == [row[0] for row in rows[90:120] + rows[200:221]]
    stream = convgen.load("runs/readings", target="cpu").stream()
    np.testing.assert_allclose(
        [each["probability"] for each in found[:30]], stream.push(values[:, 90:120]).max(0), 1e-4
    )
