"""A damaged model, run, build folder, sweep or option works, or gives an error that names the file."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import convgen
from convgen import Error
from convgen.backends.int8.host_source import for_batches
from convgen.backends.int8.library import native_instructions
from convgen.exporters.onnx.graph import SCHEMA_KEY
from convgen.report.ranking import Ranking
from convgen.sweep.trials import named_axis, trials_of, values_in
from tests.command_line import noise, run, save_image, succeed
from tests.fuzz.mutants import assert_survives, in_bytes, in_json, in_json_lines, in_message, in_safetensors, in_words
from tests.importers.test_onnx_import import SPELLINGS
from tests.importers.test_quantized_import import float_file, int8_file
from tests.onnx_tools import graph

MODEL = 'input 1x4x4; conv 2 3; relu; flatten; dense 2; softmax; train { data "photos"; batch 4; epochs 2 }'
VALID = "weights|class|own units"  # a valid mutant may have weights that are not finite, or other classes or units
CPU = "--target=cpu", "--threads=1"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        Path("toy.net").write_text(MODEL)
        for number, pixels in enumerate(noise(20, 4, 4)):
            save_image(Path("photos", "ab"[number % 2], f"{number}.png"), pixels)
        succeed("train", "toy.net", "--stop-after=1")
    return folder


@pytest.fixture(autouse=True)
def copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))


def command(*arguments):
    if (result := run(*arguments)).status:
        assert result.status == 2
        raise Error(result.err)


def resumed():
    """In a copy, as resuming rewrites the run."""
    shutil.rmtree("runs/again", ignore_errors=True)
    command(
        "build/toy/train.py", "--resume", "--stop-after=2", "--out", shutil.copytree("runs/toy", "runs/again"), *CPU
    )


@pytest.mark.parametrize("use", ["predict", "evaluate", "fine-tune"])
def test_weights(use):
    path = "runs/toy/model.safetensors"
    arguments = {
        "predict": ("predict", "runs/toy", "photos/a/0.png", "photos/b/1.png"),
        "evaluate": ("evaluate", path),
        "fine-tune": ("data", "toy.net", "--weights", path),
    }
    assert_survives(
        path, [*in_safetensors(path), in_bytes], lambda: command(*arguments[use], *CPU), named=f"runs/toy|{VALID}"
    )


def test_int8_weights():
    convgen.load("runs/toy", target="cpu").quantize(noise(4, 1, 4, 4)).save(path := "int8.safetensors")

    def lowered():
        state = convgen.load(path).state
        assert for_batches(state.graph(), native_instructions(), 1).source

    assert_survives(path, in_safetensors(path)[1:], lowered, named="int8|quantise")


def test_a_checkpoint():
    path = "runs/toy/checkpoint.safetensors"
    assert_survives(path, in_safetensors(path), resumed, named=f"runs/again|checkpoint|in an option|{VALID}")


def test_a_build_folder():
    def compiled():
        shutil.rmtree("build/again", ignore_errors=True)
        shutil.copytree("build/toy", "build/again")
        command("build/again/train.py", "--epochs=1", "--out=again", "--overwrite", *CPU)
        command("compile", "toy.net", "-o", "build/again", *CPU)

    succeed("compile", "toy.net")
    assert_survives("build/toy/build.json", [in_json], compiled, 4)


@pytest.mark.parametrize("name", ["sweep.json", "1-seed=0/metrics.jsonl"])
def test_a_sweep(name, monkeypatch):
    monkeypatch.setattr(Ranking, "plot", lambda _: b"")  # which is slow
    succeed("sweep", "toy.net", "--seed=0,1", "--out=sweep")

    def ranked():
        shutil.rmtree("again", ignore_errors=True)
        command("sweep", "toy.net", "--resume", "--best", "--out", shutil.copytree("sweep", "again"), *CPU)

    assert_survives(f"sweep/{name}", [in_json if name == "sweep.json" else in_json_lines], ranked, named="again")


def test_the_hubs_config(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / "models--maker--toy/snapshots/main").mkdir(parents=True)
    save_file(convgen.load("runs/toy").parameters(), folder / "model.safetensors")
    stated = {"mean": [0.4], "std": [0.2], "crop_pct": 0.8, "crop_mode": "center", "interpolation": "bicubic"}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": stated, "label_names": ["a", "b"]}))
    Path("hub.net").write_text(MODEL.replace("batch 4", 'batch 4; weights "hf://maker/toy"'))
    predicted = lambda: command("predict", "hub.net", "photos/a/0.png", "photos/b/1.png", *CPU)  # noqa: E731
    assert_survives(folder / "config.json", [in_json], predicted, named="hf://maker/toy")


def imported(path):
    """What an import writes must open."""
    command("import", path, "-o", "imported", "--overwrite")
    try:
        convgen.load("imported", target="cpu")
    except Error as error:
        raise AssertionError(str(error)) from error


@pytest.mark.parametrize("make", [float_file, int8_file])
def test_tflite(make):
    path = make(np.random.default_rng(0))[0].save(Path("net.tflite"))
    assert_survives(path, [in_bytes], lambda: imported(path))


def in_fields(content, draw):
    return in_message(onnx.load_from_string(content), draw).SerializeToString()


@pytest.mark.parametrize("is_int8", [False, True])
def test_exported_onnx(is_int8):
    def in_schema(content, draw):
        model = onnx.load_from_string(content)
        (entry,) = (each for each in model.metadata_props if each.key == SCHEMA_KEY)
        entry.value = in_json(entry.value, draw)
        return model.SerializeToString()

    model = convgen.load("runs/toy", target="cpu")
    (model.quantize(noise(4, 1, 4, 4)) if is_int8 else model).export("net.onnx")
    assert_survives("net.onnx", [in_fields, in_fields, in_schema, in_bytes], lambda: imported("net.onnx"))


@pytest.mark.parametrize("names", ['["a", "b"]', "{0: 'a', 1: 'b'}", "{1e999: 'a'}"])
def test_class_names_in_other_tools_onnx(names):
    def in_names(content, draw):
        model = onnx.load_from_string(content)
        model.metadata_props[0].value = in_words(names.encode(), draw).decode(errors="replace")
        return model.SerializeToString()

    convgen.load("runs/toy", target="cpu").export("net.onnx")
    onnx.helper.set_model_props(model := onnx.load("net.onnx"), {"names": names})
    onnx.save(model, "net.onnx")
    assert_survives("net.onnx", [in_names], lambda: imported("net.onnx"), 4)


OPTIONS = [
    "--data=images='photos/*/[0-9]*.png'",
    '--data=images="photos/a/*.png" targets=photos/b/**',
    "--group=([0-9]{1,2})\\.png",
    "--class-names=a,b",
    "--label=-1,a",
    "--optimizer=adam lr=1e-3 betas=[0.9, 0.99]",
    "--augment=flip; shift 1",
    "--image=white=255 bands=[0]",
]


def test_options():
    def mutated(_, draw):
        name, _, value = draw.choice(OPTIONS).partition("=")
        return f"{name}=".encode() + in_words(value.encode(), draw).replace(b"\0", b"")  # which no shell passes

    (path := Path("option")).write_text(OPTIONS[0])
    assert_survives(path, [mutated], lambda: command("data", "toy.net", path.read_text(errors="replace")), 40, ".")


@pytest.mark.parametrize(
    "name, value", [("group", "9" * 5000), ("group", f"(a{{{2**62}}})"), ("data", 'images="a\\"')], ids=range(3)
)
def test_an_odd_option_is_refused(name, value):
    assert run("data", "toy.net", f"--{name}={value}").status == 2


def test_the_values_of_a_sweep():
    def expanded():
        name, _, values = path.read_text(errors="replace").partition("=")
        assert trials_of(Path("toy.net"), [named_axis(Path("toy.net"), name, values_in(values))])

    (path := Path("option")).write_text("betas=[0.9, 0.99], [0.5,0.9]")
    assert_survives(path, [in_words], expanded, named=".")


def test_each_spelling_in_onnx():
    def any_mutant(_, draw):
        return in_message(spelt(draw.choice([*SPELLINGS])), draw).SerializeToString()

    def spelt(name):
        shape, nodes, _, *opset = SPELLINGS[name]
        return graph(shape, nodes, *opset)

    onnx.save(spelt("channels last"), "net.onnx")
    assert_survives("net.onnx", [any_mutant], lambda: imported("net.onnx"), 20)
