"""Runs that are paused, interrupted, killed or out of disk go on to the bits of an unbroken run."""

import errno
import itertools
import json
import os
import runpy
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import convgen
from convgen import cli
from convgen.util.system import STOP_SIGNALS
from tests.command_line import native, succeed
from tests.toys import (
    LINEAR,
    NOISY,
    assert_same_bits,
    compiled,
    in_a_child,
    metrics,
    pictures,
    points,
    write_idx,
    write_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
DATA = {"data": pictures(43), "validation": pictures(10, seed=1)}


def model_in(folder, text=NOISY, **options):
    return compiled(folder, text, **{"threads": 1} | options)


def train(model, run, after_step=lambda: None, checkpoint_seconds=None, **options):
    with model.trainer(**DATA | options, out=run, progress=False) as trainer:
        if checkpoint_seconds is not None:
            trainer.checkpoint_seconds = checkpoint_seconds
        for _ in trainer.epochs():
            for samples in trainer.slices(trainer.shuffled(), seconds=0):
                trainer.run(samples)
                after_step()
            trainer.finish_epoch()


def assert_same_run(run, other):
    for name in ("model.safetensors", "best.safetensors"):
        assert_same_bits(*(convgen.load(folder / name).tensors() for folder in (run, other)))
    assert metrics(run, timed=False) == metrics(other, timed=False)
    assert sorted(os.listdir(run)) == sorted(os.listdir(other))  # noqa: PTH208


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(model_in(folder), folder / "run")
    return folder / "run"


def kill_at(moment, counted=lambda event, function: True):
    """Sends this process a `kill -9` at its `moment`th call or return: a clock that is the same on any machine."""
    events = itertools.count()

    def watch(frame, event, function):
        if counted(event, function) and next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def test_two_epochs_and_two_are_four(tmp_path, target):
    whole, first, second = (model_in(tmp_path, target=target) for _ in range(3))
    history = whole.fit(**DATA, out=tmp_path / "whole")
    assert len(first.fit(**DATA, out=tmp_path / "run", stop_after=2)) == 2
    resumed = second.fit(**DATA, out=tmp_path / "run", resume=True)
    assert [line["val_loss"] for line in resumed] == [line["val_loss"] for line in history]
    assert_same_bits(second.tensors(), whole.tensors())
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("schedule", ["constant warmup=3", "step every=1 factor=0.5", "plateau patience=0", "cosine"])
def test_a_finished_run_takes_more_epochs(tmp_path, capsys, schedule):
    """The validation labels are wrong, so the loss does not fall, and the best epoch is an early one."""
    data = DATA | {"validation": (DATA["data"][0], (DATA["data"][1] + 1) % 3)}
    model_in(tmp_path, schedule=schedule).fit(**data, out=tmp_path / "whole")
    model_in(tmp_path, schedule=schedule).fit(**data, epochs=2, out=tmp_path / "run")
    history = convgen.load(tmp_path / "run", threads=1).fit(**data, epochs=4, out=tmp_path / "run", resume=True)
    assert ("was spread over 2 epochs" in capsys.readouterr().err) == (schedule == "cosine")
    if schedule == "cosine":
        assert [line["lr"] for line in history[2:]] == [line["lr"] for line in metrics(tmp_path / "whole")[2:]]
    else:
        assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(("number", "step"), [*zip(STOP_SIGNALS, (9, 2, 12), strict=True)])
def test_a_signal_during_a_step_saves_it_and_stops(tmp_path, unbroken, monkeypatch, request, number, step):
    """Step 12 is an epoch's last."""
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(number, usual)  # a background job ignores some
    request.addfinalizer(lambda: signal.signal(number, inherited))
    model, run, steps = model_in(tmp_path), tmp_path / "run", itertools.count(1)
    engine = model.state.engine()
    take_step = engine.run

    def interrupted(programs, *arguments):
        if "update" in programs and next(steps) == step:
            signal.raise_signal(number)
        return take_step(programs, *arguments)

    monkeypatch.setattr(engine, "run", interrupted)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit, match=f"^({128 + number})?$"):
        train(model, run)
    assert model.state.steps == step
    assert signal.getsignal(number) == usual
    assert_same_bits(convgen.load(run).tensors(), model.tensors())
    model_in(tmp_path).fit(**DATA, out=run, resume=True)
    assert_same_run(run, unbroken)


def test_an_edited_loop_resumes_within_its_epoch(tmp_path):
    def own_loop(run, stop=None, **options):
        with model_in(tmp_path).trainer(**DATA, out=run, **options) as trainer:
            for epoch in trainer.epochs():
                for number, samples in enumerate(np.array_split(np.random.default_rng(epoch).integers(43, size=50), 4)):
                    if (epoch, number) == stop:
                        raise LookupError
                    trainer.run(samples)
                trainer.finish_epoch()

    own_loop(tmp_path / "whole")
    with pytest.raises(LookupError):
        own_loop(tmp_path / "run", stop=(2, 3))
    own_loop(tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path, capsys):
    """A checkpoint follows each step, so most kills land in one."""
    run, events = tmp_path / "run", itertools.count()
    models = [model_in(tmp_path, epochs=12) for _ in range(3)]
    for model in models:
        model.state.engine().build_ahead()
    train(models[0], tmp_path / "whole")
    sys.setprofile(lambda *_: next(events))
    try:
        train(models[1], tmp_path / "measured", checkpoint_seconds=0)
    finally:
        sys.setprofile(None)
    whole, logged = metrics(tmp_path / "whole", timed=False), []
    for number, moment in enumerate(np.random.default_rng(0).integers(next(events) // 12, size=20)):

        def attempt(moment=moment, while_starting=number % 4 == 0):
            def start_the_clock():
                if not sys.getprofile():
                    kill_at(moment)

            if while_starting:
                start_the_clock()
            train(models[2], run, start_the_clock, checkpoint_seconds=0, resume=True)

        assert in_a_child(attempt) == signal.SIGKILL
        if (run / "metrics.jsonl").exists():
            logged = metrics(run, timed=False)
            assert logged == whole[: len(logged)]
            assert convgen.load(run).definition.name == "toy"
    assert len(logged) >= 3, "the attempts got somewhere"
    train(models[2], run, resume=True)
    assert_same_run(run, tmp_path / "whole")


def test_a_kill_before_each_rename_of_a_run_that_overwrites_another(tmp_path):
    model = model_in(tmp_path, epochs=2)
    model.state.engine().build_ahead()
    train(model_in(tmp_path, epochs=2), tmp_path / "whole")
    for moment in itertools.count(1):  # the first notes that the run has started
        run = tmp_path / f"run{moment}"
        compiled(tmp_path, LINEAR, threads=1).fit(points(4), epochs=3, out=run, progress=False)

        def attempt(moment=moment, run=run):
            kill_at(moment, lambda event, function: event == "c_call" and function in (os.replace, os.unlink))
            train(model, run, overwrite=True)

        if not in_a_child(attempt):
            break
        train(model_in(tmp_path, epochs=2), run, resume=True)
        assert_same_run(run, tmp_path / "whole")
        assert (run / "model.net").read_text() == NOISY
    assert moment > 8


def test_a_disk_that_fills_at_any_write(tmp_path, unbroken, monkeypatch):
    flush = os.fsync
    for room in range(1, 11):
        run, writes, model = tmp_path / f"run{room}", itertools.count(), model_in(tmp_path)

        def flush_while_there_is_room(descriptor, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            flush(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", flush_while_there_is_room)
            with pytest.raises(convgen.Error, match=r"cannot write .*: No space left on device. .* --resume continues"):
                train(model, run)
        shutil.copytree(run, copy := tmp_path / f"copy{room}")
        for resume_checks, folder in [(model, run), (model_in(tmp_path), copy)]:
            train(resume_checks, folder, resume=True)
            assert_same_run(folder, unbroken)


def test_a_write_that_the_system_cuts_short(tmp_path, unbroken):
    resource = pytest.importorskip("resource")
    run = tmp_path / "run"
    train(model_in(tmp_path), run, stop_after=1)
    model = model_in(tmp_path)

    def attempt():
        limit = (run / "checkpoint.safetensors").stat().st_size + 300  # it grows with each epoch
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(convgen.Error, match=r"checkpoint.safetensors: File too large"):
            train(model, run, resume=True)

    assert not in_a_child(attempt)
    train(model, run, resume=True)
    assert_same_run(run, unbroken)


def test_a_long_epoch_has_checkpoints_within_it(tmp_path, monkeypatch):
    now, saved = [0.0], []
    for module in ("trainer", "checkpointer"):
        monkeypatch.setattr(f"convgen.training.{module}.perf_counter", lambda: now[0])

    def a_slow_step():
        now[0] += 100
        saved.append((tmp_path / "run" / "checkpoint.safetensors").exists())

    train(model_in(tmp_path), tmp_path / "run", a_slow_step, epochs=1)
    assert saved == [False, False, True, True, True, True]
    assert metrics(tmp_path / "run")[0]["seconds"] == 600


@pytest.mark.parametrize(
    ("text", "settings", "arguments", "message"),
    [
        (NOISY.replace("relu", "tanh"), {}, {}, "the model has changed, at tanh1"),
        (NOISY.replace("0.2", "0.3"), {}, {}, "the model has changed, at dropout1"),
        (NOISY.replace("dense 3", "dense 3; softmax"), {}, {}, "the model has changed, at softmax1"),
        (NOISY, {"batch": 16}, {}, "its `batch` was 8, and is now 16"),
        (NOISY, {"seed": 1}, {}, "its `seed` was 0, and is now 1"),
        (NOISY, {"optimizer": "sgd"}, {}, "its `optimizer` was adam lr=0.01"),
        (NOISY, {"augment": "none"}, {}, "its `augment` was flip"),
        (NOISY, {"normalize": "std=2"}, {}, "its `normalize` was learn=True .*, and is now learn=False"),
        (NOISY, {}, {"data": pictures(43, seed=2)}, "the training data .* is not what it was trained on"),
        (NOISY, {}, {"validation": None}, r"the validation data \(none\)"),
        (NOISY, {}, {"epochs": 1}, "has had 2 epochs already"),
        (NOISY, {}, {"overwrite": True}, "leave out `overwrite`"),
    ],
)
def test_another_model_or_other_data_is_refused(tmp_path, text, settings, arguments, message):
    run = tmp_path / "run"
    train(model_in(tmp_path), run, stop_after=2)
    files = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(convgen.Error, match=message):
        train(model_in(tmp_path, text, **settings), run, resume=True, **arguments)
    assert {path: path.read_bytes() for path in run.iterdir()} == files


def test_comments_and_spelling_are_no_change(tmp_path, unbroken):
    train(model_in(tmp_path), tmp_path / "run", stop_after=1)
    text = "# A note.\nlet k = 3\n" + NOISY.replace("conv 3 3", "CONV filters=3 kernel=k").replace("; ", "\n")
    train(model_in(tmp_path, text), tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", unbroken)


def test_a_checkpoint_that_cannot_serve_is_refused(tmp_path):
    run = tmp_path / "run"
    train(model_in(tmp_path), run, stop_after=1)
    path = run / "checkpoint.safetensors"
    content, tensors = path.read_bytes(), safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        note = json.loads(file.metadata()["convgen.checkpoint"])

    def changed(tensors, **fields):
        return safetensors.numpy.save(tensors, {"convgen.checkpoint": json.dumps(note | fields)})

    for spoilt, message in [
        (content[:-5], "cut short"),
        (b"", "cut short"),
        ((run / "model.safetensors").read_bytes(), "damaged"),
        (changed(tensors, position=None), "damaged"),
        (changed(tensors, version=2), "newer convgen"),
        (changed(tensors | {"dense1.bias": np.zeros(4)}), r"no dense1.bias of shape \(3,\)"),
        (None, "has no checkpoint.safetensors to resume from"),
    ]:
        path.unlink() if spoilt is None else path.write_bytes(spoilt)
        with pytest.raises(convgen.Error, match=message):
            train(model_in(tmp_path), run, resume=True)
        assert len(metrics(run)) == 1


def test_checkpoint_format_version_1_stays_readable(tmp_path):
    """One step of two is done. The inputs are zero, so the other moves the bias by the velocity and its gradient."""
    text = "input 2; dense 1; train { batch 1; normalize none; optimizer sgd lr=1 momentum=0.5 }"
    note = {
        "version": 1,
        "provenance": {"name": "toy", "text": text, "lets": {}, "settings": {}},
        "epochs": 1,
        "machine": {"target": "cpu", "threads": 1, "ranks": 1, "threads_were_given": True},
        "train_fingerprint": "2-2144df1c-6522df69-20114bcb",
        "validation_fingerprint": None,
        "position": {
            "steps": 1,
            "rate": 1.0,
            "epoch_steps": 1,
            "epoch_samples": 1,
            "epoch_seconds": 1.0,
            "tally": {"loss": 11.0, "weight": 1.0, "correct": 0.0, "judged": 0.0},
        },
        "optimizer_steps": 1,
        "is_best": False,
    }
    values = {"input.mean": [0, 0], "input.std": [1, 1], "dense1.weight": [[0, 0]], "dense1.bias": [3]}
    values |= {"optimizer/velocity/dense1.weight": [[2, 4]], "optimizer/velocity/dense1.bias": [8]}
    tensors = {name: np.float32(value) for name, value in values.items()} | {"log/metrics.jsonl": np.uint8([])}
    model = model_in(tmp_path, text)
    safetensors.numpy.save_file(tensors, tmp_path / "checkpoint.safetensors", {"convgen.checkpoint": json.dumps(note)})
    (line,) = model.fit((np.zeros((2, 2), np.uint8), np.zeros((2, 1), np.float32)), out=tmp_path, resume=True)
    assert line["loss"] == 10
    assert [each.tolist() for each in model.parameters().values()] == [[[-1, -2]], [-7]]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the compiled trainer in this process."""
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "data", *pictures(50))
    cli.main(["compile", str(write_model(tmp_path, "let n = 9\n" + NOISY.replace("dense 3", "dense n")))])

    def command(*arguments, status=None):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        with pytest.raises(SystemExit, match=str(status)) if status else nullcontext():
            runpy.run_path(str(tmp_path / "build/toy/train.py"), run_name="__main__")
        out, err = capsys.readouterr()
        return SimpleNamespace(out=out, err=err)

    return command


OPTIONS = ["--data=data", "--set=n=3", "--seed=5", "--threads=1", "--schedule=step every=3"]


def test_resume_finds_the_latest_run_and_takes_its_options(command):
    command(*OPTIONS)
    command(*OPTIONS, "--epochs=2")
    compiled(Path("other"), LINEAR).fit(points(4), epochs=1, out="runs/toy-3")
    Path("runs/toy-3/checkpoint.safetensors").unlink()
    result = command("--resume")
    assert native("runs/toy-2") in result.out
    assert "has had all of its epochs. For more, give --epochs above 2" in result.err
    assert "Paused after epoch 3 of 4" in command("--resume", "--epochs=4", "--stop-after=3").out
    Path("data").rename("moved")
    assert "there is no data at" in command("--resume", status=2).err
    result = command("--resume", "--data=moved")
    assert "Resuming after epoch 3\nepoch 4: loss" in result.out
    assert "note" not in result.err
    assert_same_run(Path("runs/toy-2"), Path("runs/toy"))
    assert "its `seed` was 5, and is now 6" in command("--resume", "--seed=6", status=2).err


def test_two_epochs_and_two_give_the_same_file(command):
    command(*OPTIONS, "--out=whole")
    command(*OPTIONS, "--out=halves", "--epochs=2")
    command("--out=halves", "--epochs=4", "--resume")
    assert Path("halves/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_resume_takes_the_run_and_not_a_copy_of_it(command):
    """Nor an older run whose files are newer, as after `cp -r` of the whole project."""
    for _ in range(2):
        command(*OPTIONS, "--stop-after=1")
    for name in ("backup", "toy-2 copy", "zz"):
        shutil.copytree("runs/toy-2", f"runs/{name}", copy_function=shutil.copy)
    Path("runs/toy/checkpoint.safetensors").touch()
    assert native(", in runs/toy-2\nResuming") in command("--resume", "--stop-after=2").out
    command("--resume", "--out=runs/backup", "--stop-after=2")
    assert native(", in runs/backup\nResuming") in command("--resume").out


def test_a_moved_run_finds_its_data_and_resumes_from_its_own_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_idx(tmp_path / "données 1", *pictures(50))
    write_model(tmp_path, NOISY.replace("train {", 'train { data "données 1"; '))
    succeed("train", "toy.net", "--out=whole")
    succeed("train", "toy.net", "--stop-after=1")
    Path("runs/toy").rename("moved")
    for path in ("moved", "moved/best.safetensors"):
        assert convgen.load(path).definition.settings.data == str(data)
    succeed("train", "moved/model.net", "--out=moved", "--resume", "--stop-after=2")
    convgen.load("moved", threads=1).fit(out="moved", resume=True)
    assert_same_run(Path("moved"), Path("whole"))
    assert convgen.load("moved").definition.name == "toy"


def test_resuming_never_passes_over_given_weights_in_silence(command):
    for name in ("a", "b"):
        command(*OPTIONS, f"--out={name}", "--stop-after=1")
    assert "it did not start from the weights in" in command("--out=a", "--resume", "--weights=b", status=2).err
    assert "note: the run goes" not in command(*OPTIONS, "--out=c", "--weights=a", "--stop-after=1").err
    assert "note" not in command("--out=c", "--resume", "--weights=a", "--stop-after=2").err
    assert f"does not read {Path('b').absolute()}" in command("--out=c", "--resume", "--weights=b").err


def test_a_run_killed_before_its_first_checkpoint_starts_again_with_its_options(command, monkeypatch):
    assert "starts from the beginning" in command(*OPTIONS, "--resume").err

    def attempt():
        monkeypatch.setattr("convgen.api.base.load_splits", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        command(*OPTIONS)

    assert in_a_child(attempt) == signal.SIGKILL
    assert "there is no data at" in command("--resume", "--data=typo", status=2).err
    assert "starts from the beginning" in command("--resume").err
    assert_same_run(Path("runs/toy-2"), Path("runs/toy"))


def test_a_running_run_cannot_be_resumed_or_overwritten(tmp_path):
    train(model_in(tmp_path), tmp_path / "run", stop_after=1)
    with model_in(tmp_path).trainer(**DATA, out=tmp_path / "run", resume=True):
        for how in ("resume", "overwrite"):
            with pytest.raises(convgen.Error, match="in use by another trainer"):
                train(model_in(tmp_path), tmp_path / "run", **{how: True})
