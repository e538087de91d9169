"""The C files of a build folder are short enough to read, and compile as they stand."""

import re
from pathlib import Path

import pytest

import convgen
from convgen import pipeline
from convgen.backends.cpu import toolchain
from convgen.backends.cpu.emit import statements
from convgen.backends.cpu.machine import AVX512
from tests.agreement import Pair, assert_close
from tests.portability.builds import needs, run

MODELS = Path(convgen.__file__).parent.parent / "models"
DEEP = "input 8x6x6; repeat 80 { conv 8 3 pad=same; relu }; flatten; dense 3"


def c_files(path, **options):
    state = convgen.compile(path, target="cpu", **options).state
    printers = pipeline.source_files(state.build_request(), path.stem)
    return {name: printed() for name, printed in printers.items() if not name.endswith((".cu", ".cuh"))}


def function_lengths(text):
    functions = re.finditer(r"^(?:static|KERNEL) void (\w+)\(.*?^}", text, re.MULTILINE | re.DOTALL)
    return {function[1]: function[0].count("\n") + 1 for function in functions}


@pytest.mark.parametrize(("model", "threads"), [("resnet20", 1), ("resnet20", 64), ("deep", 2), ("deep", 100)])
def test_no_function_has_over_200_lines(model, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "machine", AVX512)
    (tmp_path / "deep.net").write_text(DEEP)
    files = c_files((tmp_path if model == "deep" else MODELS) / f"{model}.net", threads=threads)
    training, inference = (function_lengths(files[f"{model}{suffix}.c"]) for suffix in ("", "_inference"))
    assert max([*training.values(), *inference.values()]) <= 200
    assert {"gradients_program", "update_program"} <= training.keys()
    assert model == "deep" or {"forward", "backward"} <= training.keys()


@needs("cc")
def test_each_file_compiles_whatever_the_models_name(tmp_path):
    path = tmp_path / 'é "1" ??.net'
    path.write_text("input 1x6x6; conv 4 3; batchnorm; relu; maxpool 2; flatten; dense 3")
    files = c_files(path, threads=2)
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    sources = [f"{path.stem}.c", f"{path.stem}_inference.c"]
    assert ["weight_grad" in files[name] for name in sources] == [True, False]
    run("cc", toolchain.NATIVE, "-Wall", "-Wextra", "-Wshadow", "-Werror", "-c", *sources, cwd=tmp_path)


@pytest.mark.parametrize("batch", [1, 6])
def test_splitting_every_body_changes_no_result(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(statements, "_MAX_LINES", 3)
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    text = "input 3x8x8; conv 8 3; batchnorm; relu; conv 8 3; relu; maxpool 2; flatten; dense 3"
    pair = Pair(tmp_path, text, "cpu", batch=batch, class_labels=True)
    x, y = pair.samples(batch)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x, y)


def test_lenet_is_short_and_has_nothing_that_it_does_not_use(monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "machine", AVX512)
    training = c_files(MODELS / "lenet.net", threads=2)["lenet.c"]
    assert training.count("\n") < 1000
    assert not re.findall(r"GROUPS|PHASES|SEGMENTS|_table\b|[*/%] 1\b|< 1;", training)


def test_a_shared_function_is_named_for_no_layer(monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "machine", AVX512)
    training = c_files(MODELS / "resnet20.net", threads=2)["resnet20.c"]
    shared = re.findall(r"Serves\b.*?^KERNEL void (\w+)", training, re.MULTILINE | re.DOTALL)
    assert "conv_forward_16x32x32" in shared
    assert not [name for name in shared if re.search(r"basic|down|conv\d|norm\d", name)]


def test_the_trainer_builds_the_source_that_was_made_for_the_folder(tmp_path, monkeypatch):
    (path := tmp_path / "model.net").write_text("input 5; dense 3")
    state = convgen.compile(path, target="cpu", threads=1).state
    pipeline.source_files(state.build_request(), "model")["model.h"]()
    monkeypatch.setattr("convgen.backends.cpu.library.plan_library", lambda *_: pytest.fail("it planned again"))
    state.engine().build_ahead()
