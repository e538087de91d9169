"""The commands and the generated trainer, run as users run them."""

import ast
import json
import os
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version

import pytest

import convgen
from convgen import cli
from convgen.language import Settings
from convgen.runtime.cuda import device as cuda_device
from convgen.util.console import SETTINGS
from tests.command_line import native, run
from tests.portability import consoles
from tests.toys import CLASSIFIER, LINEAR, ON_POSIX, assert_same_bits, pictures, write_idx, write_model

WITH_DATA = CLASSIFIER.replace("train {", 'train { data "../my data"; ')


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "my data", *pictures(60))
    write_model(tmp_path / "nets", WITH_DATA)
    return tmp_path


def test_every_setting_has_an_option():
    assert set(SETTINGS) == {field.name for field in fields(Settings)} - {"on"}  # part of other settings


def test_compile_then_train_is_fit(project, monkeypatch):
    assert run("compile", "nets/toy.net").status == 0
    build = project / "build" / "toy"
    assert "__global__" in (build / "toy.cu").read_text()
    assert "conv1" in (build / "toy.c").read_text()
    monkeypatch.chdir(project / "nets")
    with monkeypatch.context() as warm:  # the trainer plans and compiles nothing
        warm.delattr("convgen.backends.cpu.library.plan_library")
        warm.delattr("convgen.backends.cpu.toolchain.Toolchain._compile")
        result = run(str(build / "train.py"))
    assert result.status == 0
    assert all(part in result.out for part in ("float32 on c", "epoch 2: loss", "accuracy", "samples/s"))
    assert native("runs/toy") in result.out
    assert not result.err, "a log gets no bars"
    model = convgen.compile("toy.net")
    model.fit()
    assert_same_bits(convgen.load("runs/toy").tensors(), model.tensors())
    assert len(convgen.load("runs/toy").fit(epochs=1)) == 1, "the run's model finds the data too"


def test_options_override_the_model(project):
    write_idx(project / "other", *pictures(30))
    options = ["--data", "other", "--epochs", "3", "--optimizer", "adam lr=0.5", "--set", "units=4", "--batch=8"]
    result = run("train", "nets/toy.net", *options, "--out", "mine", "--target", "cpu", "--threads", "1")
    assert "27 samples to train on" in result.out
    assert "(1 thread," in result.out
    lines = (project / "mine" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["lr"] for line in lines] == [0.5] * 3
    definition = convgen.load("mine").definition
    assert (definition.output_shape, definition.settings.batch) == ((4,), 8)
    assert "2 epochs at batch 16" in run("build/toy/train.py").out, "they were for that run alone"


def test_options_of_compile_are_the_trainers_defaults():
    run("compile", "nets/toy.net", "-o", "out", "--epochs", "3", "--seed", "5")
    assert "1 epoch at" in run("out/train.py", "--epochs", "1").out
    assert convgen.load("runs/toy").definition.settings.seed == 5


def test_runs_never_overwrite_each_other(project):
    for _ in range(2):
        run("train", "nets/toy.net")
    assert run("train", "nets/toy.net", "--data", "nowhere").status == 2
    assert sorted(path.name for path in (project / "runs").iterdir()) == ["toy", "toy-2"]
    assert run("train", "nets/toy.net", "--out", "runs/toy").status == 2
    assert run("train", "nets/toy.net", "--out", "runs/toy", "--overwrite").status == 0


def test_edits_are_never_lost(project):
    run("compile", "nets/toy.net")
    trainer, copy = project / "build/toy/train.py", project / "build/toy/toy.net"
    fresh = trainer.read_text()
    trainer.write_text(edited := fresh.replace("print(", 'print("mine", '))
    copy.write_text("input 7")
    for _ in range(2):
        result = run("train", "nets/toy.net")
        assert "mine epoch 2" in result.out
        assert "train.py has been edited, so it is kept" in result.err
    assert trainer.read_text() == edited
    assert copy.with_name("toy.net.1.bak").read_text() == "input 7"
    trainer.unlink()
    assert run("compile", "nets/toy.net").err == ""
    assert trainer.read_text() == fresh


def test_an_edited_trainer_knows_its_rank(project):
    run("compile", "nets/toy.net")
    trainer = project / "build/toy/train.py"
    trainer.write_text(trainer.read_text().replace("print(", "print(vars(trainer.learner.team), "))
    assert "{'rank': 0, 'size': 1, 'leads': True} epoch 2" in run(trainer).out


def test_an_edited_trainer_never_trains_another_model_than_was_asked_for(project):
    write_model(project / "nets", WITH_DATA, "other.net")
    run("compile", "nets/other.net", "-o", "out")
    assert "toy: " in run("train", "nets/toy.net", "-o", "out").out
    trainer = project / "out/train.py"
    trainer.write_text(trainer.read_text() + "# mine\n")
    result = run("train", "nets/other.net", "-o", "out")
    assert result.status == 2
    assert "has been edited, and trains toy.net" in result.err
    trainer.write_text(trainer.read_text().replace("toy.net", "other.net"))
    assert "other: " in run("train", "nets/other.net", "-o", "out").out


def test_a_changed_model_is_compiled_again(project):
    run("compile", "nets/toy.net")
    write_model(project / "nets", LINEAR)
    assert run("compile", "nets/toy.net").err == ""
    assert (project / "build/toy/toy.net").read_text() == LINEAR
    assert "conv1" not in (project / "build/toy/toy.c").read_text()


def test_compiling_beside_the_model_leaves_it_alone(project):
    assert run("train", "nets/toy.net", "-o", "nets").status == 0
    assert (project / "nets/toy.net").read_text() == WITH_DATA


@ON_POSIX
def test_a_files_name_stays_text(project):
    name = 'é """ \\n %s {{ x }}\'); exit(9) #'
    write_model(project / "nets", WITH_DATA, f"{name}.net")
    assert run("train", f"nets/{name}.net", "--epochs", "1").status == 0
    trainer = project / "build" / name / "train.py"
    assert f"{name}.net" in [
        node.value for node in ast.walk(ast.parse(trainer.read_text())) if type(node) is ast.Constant
    ]
    assert run(str(trainer), "--help").status == 0


@pytest.mark.parametrize(
    ("name", "folder"), [("...net", "model"), ("two\nlines.net", "two lines"), ("\udce9.net", "?")]
)
def test_any_files_name_gives_one_folder_under_build(project, name, folder):
    try:
        write_model(project / "nets", WITH_DATA, name)
    except OSError:
        pytest.skip("this file system refuses the name")
    assert run("train", f"nets/{name}", "--epochs", "1").status == 0
    assert (project / "build" / folder / "train.py").exists()
    assert convgen.load(project / "runs" / folder).definition.name == folder


def test_output_suits_any_terminal_or_pipe(project):
    write_model(project, "input 3; \N{GREEK SMALL LETTER PI}: dense 3")
    command = [sys.executable, "-m", "convgen", "summary", "toy.net"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"\\u03c0" in result.stdout
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_version():
    assert run("--version").out == f"convgen {version('convgen')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["summary", "typo.net"], "typo.net:2:1:"),
        (["compile", "absent.net"], "cannot read the model absent.net"),
        (["compile", "nets/toy.net", "-o", "typo.net"], "cannot write"),
        (["train", "nets/toy.net", "--batch", "many"], "batch many"),
        (["train", "nets/toy.net", "--set", "units"], "NAME=VALUE"),
        (["train", "nets/toy.net", "--set", "units=2"], "from 0 to 1"),
        (["train", "nets/toy.net", "--data", "mnist_sample"], "are 28x28, but the model's input is 2x4x5"),
        (["train", "nets/toy.net", "--data", "~$no one"], "there is no data at"),
        (["train", "nets/toy.net", "--data", ""], "is empty"),
        (["train", "nets/toy.net", "--out", ""], "--out: the path is empty"),
        (["compile", "nets/toy.net", "-o", ""], "-o: the path is empty"),
        ([], "required"),
    ],
)
def test_mistakes_exit_with_status_2(project, arguments, message):
    write_model(project, "input 4\ndens 3", "typo.net")
    result = run(*arguments) if arguments else run("--")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize("content", ["{", "[]", '{"name": "another tool"}', '{"written": 3}', '{"options": [3]}'])
def test_a_foreign_build_json_is_named_and_kept(project, content):
    write_model(project / "out", content, "build.json")
    result = run("compile", "nets/toy.net", "-o", "out")
    assert (result.status, (project / "out/build.json").read_text()) == (2, content)
    assert "build.json is damaged, or not convgen's" in result.err


def test_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(cuda_device, "why_unusable", lambda: "there is no driver")
    result = run("train", "nets/toy.net", "--target", "cuda")
    assert (result.status, result.err) == (2, "cannot use the cuda target: there is no driver\n")
    assert "float32 on cpu" in run("train", "nets/toy.net").out


def test_summary():
    result = run("summary", "nets/toy.net", "--set", "units=7")
    assert f"Parameters: {54 + 6 + 19 * 7}" in result.out
    assert "Memory" in result.out


def test_ctrl_c_keeps_the_weights():
    command = [sys.executable, "-m", "convgen", "train", "nets/toy.net", "--epochs", "1000000"]
    with consoles.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            next(line for line in process.stdout if "epoch 20: loss" in line)
            consoles.press_ctrl_c(process)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Stopped" in output
    assert "Traceback" not in output
    assert convgen.load("runs/toy").evaluate(pictures(30, seed=1))["accuracy"] > 0.9


@pytest.mark.parametrize(("stop", "status"), [("KeyboardInterrupt", 130), ("SystemExit(143)", 143)])
def test_a_signal_inside_a_constructor_leaves_no_traceback(stop, status):
    program = f"""
from convgen.util.console import plain_failures
class Bar:
    def __init__(self): raise {stop}
    def __del__(self): self.position
with plain_failures(): Bar()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (status, "")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "convgen", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in cli.COMMANDS)
    heavy = {"numpy", "lark", "jinja2", "tqdm", "PIL", "dataclasses"}
    assert not {line.split()[-1] for line in result.stderr.splitlines()} & heavy


def test_predicting_imports_no_code_for_images_boxes_sound_or_logs():
    code = "import sys, convgen.prediction.predict; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {name.rpartition(".")[2] for name in modules} & {"PIL", "jinja2", "decoding", "recordings", "logs"}
