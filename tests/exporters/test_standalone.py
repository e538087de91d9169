"""Exported C: built as its Makefile says, on this machine and for others, against the Python API."""

import ctypes
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen.cli import main
from convgen.data.schema import Schema
from convgen.exporters.c import export_c, weights
from tests.portability.builds import ARM_LIBRARIES, EVERY_KERNEL, HERE, ON_LINUX, ZIG, needs, run
from tests.toys import CLASSIFIER, LINEAR, compiled, pictures, points

STRICT = "-Wall -Wextra -Wshadow -Werror"
SEGMENTER = """\
input 2x6
conv 5 3 pad=same; prelu; conv 3 1
train { batch 4; optimizer sgd lr=0.1 momentum=0.9; loss cross_entropy ignore=255; augment flip }
"""

pytestmark = needs("make", "cc")


def trained(model, count=5):
    """With weights, statistics and input scaling that are not the initial ones. Gives some inputs."""
    random = np.random.default_rng(0)
    tensors = {name: values * random.uniform(0.8, 1.2, values.shape) + 0.01 for name, values in model.tensors().items()}
    mean, std = model.definition.input_mean, model.definition.input_std
    model.load(tensors | {mean.name: 100 + 9 * random.random(mean.shape), std.name: 70 + random.random(std.shape)})
    return random.integers(256, size=(count, *model.definition.input_shape), dtype=np.uint8)


def make(folder, **variables):
    run("make", "-C", folder, *(f"{name}={value}" for name, value in ({"CFLAGS": STRICT} | variables).items()))
    return folder / "example"


def predicted_by(command, x, folder):
    np.savetxt(folder / "samples.csv", x.reshape(len(x), -1), "%g", delimiter=",")
    lines = run(*command, folder / "samples.csv").decode().splitlines()
    return np.array([line.rpartition(":")[2].split() for line in lines], float)


def losses_of(command):
    return [float(loss) for loss in re.findall(r"loss (\S+)", run(*command).decode())]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.reshape(expected, np.shape(actual)), rtol=1e-4, atol=1e-5)


class Library:
    """An export's functions. Its arena starts as rubbish, and with no more alignment than malloc gives."""

    def __init__(self, exported, real=np.float32):
        folder, self.prefix, self.real = exported.folder, exported.prefix, np.dtype(real)
        sources = f"{self.prefix}.c", f"{self.prefix}_weights.c"
        run("cc", "-O2", *STRICT.split(), "-shared", "-fPIC", *sources, "-lm", "-o", "library.so", cwd=folder)
        self.c, self.arena = (
            ctypes.CDLL(str(folder / "library.so")),
            np.full(exported.arena_bytes + 16, 255, np.uint8)[16:],
        )
        count = re.search(rf"{self.prefix.upper()}_WEIGHT_COUNT (\d+)", (folder / f"{self.prefix}.h").read_text())
        self.weight_bytes = int(count[1]) * self.real.itemsize

    def call(self, name, *arguments, gives=None):
        function = getattr(self.c, f"{self.prefix}_{name}")
        function.restype = gives
        return function(*(each.ctypes if isinstance(each, np.ndarray) else each for each in (self.arena, *arguments)))

    def init(self, stored=None):
        self.call("init", stored or ctypes.byref(ctypes.c_char.in_dll(self.c, f"{self.prefix}_weights")))

    def predict(self, x, shape):
        outputs = np.full((len(x), *shape), np.nan, self.real)
        self.call("predict_bytes" if x.dtype == np.uint8 else "predict", x, ctypes.c_size_t(len(x)), outputs)
        return outputs

    def train(self, x, y, rate):
        number = np.ctypeslib.as_ctypes_type(self.real)
        return self.call("train", x.astype(self.real), y, ctypes.c_size_t(len(x)), number(rate), gives=number)


@pytest.fixture(scope="module")
def every_kernel():
    model = convgen.compile(EVERY_KERNEL, target="cpu", threads=2)
    x = trained(model)
    return model, x, model.predict(x)


@pytest.mark.parametrize(
    ("cpu", "train", "variables"),
    [
        pytest.param("native", True, {"CC": "clang"}, marks=needs("clang"), id="clang"),
        pytest.param("native", True, {"CC": "gcc"}, marks=needs("gcc"), id="gcc"),
        pytest.param(
            "native",
            False,
            {"CC": "gcc", "CFLAGS": f"{STRICT} -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"},
            marks=[ON_LINUX, needs("gcc")],
            id="sanitised",
        ),
    ],
)
@pytest.mark.slow
def test_it_builds_without_warnings_and_agrees_with_python(cpu, train, variables, every_kernel, tmp_path):
    model, x, expected = every_kernel
    model.export(tmp_path, cpu=cpu, train=train)
    example = make(tmp_path, **variables)
    assert_close(predicted_by([example], x, tmp_path), expected)
    if train:
        losses = losses_of([example])
        assert losses[-1] < losses[0]


@needs("qemu-aarch64")
@pytest.mark.skipif(not ARM_LIBRARIES.is_dir(), reason="needs libc6-arm64-cross")
@pytest.mark.parametrize("train", [False, True], ids=["predict", "train"])
@pytest.mark.slow
def test_it_runs_on_aarch64(train, every_kernel, tmp_path):
    if train:
        model = compiled(tmp_path)
        expected = model.predict(x := trained(model))
    else:
        model, x, expected = every_kernel
    model.export(tmp_path, cpu="neon", train=train)
    example = make(tmp_path, CC=shlex.join([*ZIG, "-target", "aarch64-linux-gnu", "-g0"]), LDFLAGS="-O2 -s")
    command = ["qemu-aarch64", "-L", ARM_LIBRARIES, example]
    assert_close(predicted_by(command, x, tmp_path), expected)
    if train:
        losses = losses_of(command)
        assert losses[-1] < losses[0]


@needs("qemu-arm", "nm")
def test_a_cortex_m_predicts_from_read_only_weights_with_no_c_library(every_kernel, tmp_path):
    """Its `long` has 32 bits. Of musl, only the headers are used."""
    model, x, expected = every_kernel
    exported = model.export(tmp_path, cpu="generic", name="net")
    assert exported.weight_bytes < 1.2 * sum(values.nbytes for values in model.tensors().values())
    compiler, objects = [*ZIG, "-mcpu=cortex_m4+vfp4d16sp", "-g0", "-fno-PIC"], ["net.o", "net_weights.o"]
    building = [*compiler, "-target", "thumb-linux-musleabihf", "-fno-unwind-tables", "-fno-stack-protector"]
    run("make", "-C", tmp_path, f"CC={shlex.join(building)}", f"CFLAGS={STRICT}", *objects)
    assert not re.search(" [bBdD] ", run("nm", *objects, cwd=tmp_path).decode())
    run(*building, "-O1", "-I.", "-c", HERE / "bare.c", "-o", "bare.o", cwd=tmp_path)
    run(*ZIG[:-1], "ld.lld", "bare.o", *objects, "-o", "bare", cwd=tmp_path)
    assert_close(np.frombuffer(run("qemu-arm", tmp_path / "bare", input=x[0].tobytes()), np.float32), expected[0])


@pytest.mark.parametrize(("batch", "limit"), [(None, None), (4, None), (None, "MOST_AS_NUMBERS"), (4, "MOST_AS_TEXT")])
def test_any_count_of_floats_or_bytes(batch, limit, tmp_path, monkeypatch):
    """It is built without the instructions that it was planned for."""
    if limit:
        monkeypatch.setattr(weights, limit, 0)
    model = compiled(tmp_path)
    x, library = trained(model, 9), Library(model.export(tmp_path / "c", cpu="avx512", batch=batch))
    assert (tmp_path / "c/toy_weights.bin").exists() == (limit == "MOST_AS_TEXT")
    for inputs in (x, x.astype(np.float32) + 0.5, x[:1], x[:0]):
        assert_close(library.predict(inputs, (3,)), model.predict(inputs))


@pytest.mark.parametrize(
    "layers", ["a: conv 16 3 pad=same; maxpool 2; upsample like=a; concat a; conv 16 3", "conv 64 1; relu; conv 64 1"]
)
def test_one_sample_that_overflows_the_cache(layers, tmp_path):
    model = compiled(tmp_path, f"input 3x96x96; {layers}; relu; conv 3 1; softmax")
    x, library = trained(model, 1), Library(model.export(tmp_path / "c", cpu="avx2"))
    assert_close(library.predict(x, model.definition.output_shape), model.predict(x))


def test_a_volume_with_formulas_shared_weights_and_flips(tmp_path):
    text = """shared block b { pad 1 mode=reflect; conv 4 3; instancenorm; map (sin(3 * x) + abs(x) ** 1.5) }
    input 4x3x4x5; b; shuffle 2; b; slice 1; mish; flatten; dense 3; train { tta flip; loss focal; batch 2 }"""
    model, x = compiled(tmp_path, text), np.random.default_rng(0).normal(size=(2, 4, 3, 4, 5)).astype(np.float32)
    library = Library(model.export(tmp_path / "c", train=True, cpu="generic"))
    library.init()
    assert_close(library.predict(x, (3,)), model.predict(x))
    assert_close(library.train(x, np.array([2, 0]), 0.001), model.step(x, [2, 0]))
    assert "INPUT_DEPTH 3" in (tmp_path / "c" / "toy.h").read_text()


@pytest.mark.parametrize(
    ("text", "data", "settings"),
    [
        (CLASSIFIER, pictures(16), {}),
        (LINEAR, (points(4)[0], np.arange(12.0).reshape(4, 3)), {"precision": "float64", "clip": 1}),
        (LINEAR, points(4), {"ema": "0.6 warmup=true", "accumulate": 2, "optimizer": "adamw 0.1 decay=kernels"}),
        (LINEAR, points(4), {"optimizer": "muon 0.1"}),
    ],
    ids=["adam, dropout and batch norm", "regression in float64", "averaging and accumulation", "muon"],
)
@pytest.mark.sweep(every=3)
def test_steps_are_those_of_python(text, data, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MOST_AS_NUMBERS", 0)  # so floats and doubles both go through a string
    model, (x, y), real = compiled(tmp_path, text, **settings), data, settings.get("precision", "float32")
    model.step(x, y)  # settles the loss
    trained(model)
    library, rate = (
        Library(model.export(tmp_path / "c", train=True, cpu="generic"), real),
        model.definition.settings.optimizer.rate,
    )
    library.init()
    for count in (len(x), len(x) - 1, 2, len(x)):
        assert_close(library.predict(x.astype(real), (3,)), model.predict(x))
        assert_close(library.train(x[:count], y[:count], rate), model.step(x[:count], y[:count]))

    stored = ctypes.string_at(library.call("current_weights", gives=ctypes.c_void_p), library.weight_bytes)
    library.arena[:] = 255
    library.init(stored)
    assert_close(library.predict(x.astype(real), (3,)), model.predict(x))


def test_a_bad_step_gives_nan_and_changes_nothing(tmp_path):
    library = Library(compiled(tmp_path, SEGMENTER).export(tmp_path / "c", train=True, batch=2))
    library.init()
    x, y, before = np.ones((3, 2, 6)), np.array([[0, 1, 2, 255, 0, 1]] * 3), library.arena.copy()
    for inputs, targets in ((x, y), (x[:0], y), (x[:2], y + 1), (x[:2], y * -1)):
        assert np.isnan(library.train(inputs, targets, 0.1))
    np.testing.assert_array_equal(library.arena, before)
    assert np.isfinite(library.train(x[:2], y, 0.1))


def test_a_sample_that_is_not_finite_teaches_nothing(tmp_path):
    """Weights, statistics, the optimiser's state and its count of steps all go on as if it had never come."""
    model, (x, y) = compiled(tmp_path), pictures(16)
    library = Library(model.export(tmp_path / "c", train=True, cpu="generic"))
    library.init()
    for glitch in (np.nan, np.inf):
        spoilt = x.astype(np.float32)
        spoilt[3, 0, 1, 1] = glitch
        assert np.isnan(library.train(spoilt, y, 0.1))
        assert np.isnan(library.train(x, y, glitch))
        assert_close(library.train(x, y, model.definition.settings.optimizer.rate), model.step(x, y))
        assert_close(library.predict(x.astype(np.float32), (3,)), model.predict(x))


@pytest.mark.parametrize("compiler", [pytest.param(name, marks=needs(name)) for name in ("gcc", "clang")])
@pytest.mark.parametrize("flag", ["-Ofast", "-funsafe-math-optimizations", "-ffinite-math-only"])
def test_loose_arithmetic_is_refused_or_does_no_harm(compiler, flag, tmp_path):
    model = compiled(tmp_path, "input 2; dense 3; softmax")
    x = trained(model)
    model.export(tmp_path)
    attempt = subprocess.run(["make", "-C", tmp_path, f"CC={compiler}", f"SPEED=-O2 {flag}"], capture_output=True)
    if attempt.returncode:
        assert b"-fno-fast-math" in attempt.stderr
        make(tmp_path, CC=compiler, CFLAGS=f"{flag} -fno-fast-math")
    assert_close(predicted_by([tmp_path / "example"], x, tmp_path), model.predict(x))


def test_the_example_reads_files_as_they_are_saved_and_refuses_a_label_column(tmp_path):
    compiled(tmp_path, "input 2; dense 3").export(tmp_path)
    example = make(tmp_path)

    def result(text):
        (tmp_path / "samples").write_bytes(text.encode())
        done = subprocess.run([example, tmp_path / "samples"], capture_output=True, text=True)
        return done.returncode, done.stdout

    status, lines = result("1,2\n3,4\n")
    assert (status, len(set(lines.splitlines()))) == (0, 2)
    for text in ("\ufeff1,2\r\n3,4\r\n", " 1\t2 \n\n3 , 4,", "1\n2\n3\n4", "1;2\n3;4", '"1","2"\n"3","4"\n'):
        assert result(text) == (0, lines)
    for text in ("0,1,2\n1,3,4\n", "a,b\n1,2\n", "1\n", "1-2\n", "1,nan\n", "inf,1\n", "0,,1\n", "0; ;1\n", ""):
        assert result(text) == (1, "")
    compiled(tmp_path, "input 2x2; flatten; dense 3").export(tmp_path)
    make(tmp_path)
    for row in ("1,5;2,5\n", "1,5\t2,5\n", '"1,5","2,5"\n'):  # a row for each channel, with decimal commas
        assert result(row * 2) == (1, "")


@pytest.mark.parametrize(
    ("layers", "remarks"),
    [
        ("input 2x1; flatten; dense 2", {"taken apart", "a softmax turns"}),
        ("input 2; dense 2; softmax", set()),
        ("input 2; dense 1; sigmoid", {"second class"}),
        ("input 2; dense 1; train { loss binary_cross_entropy }", {"second class", "a sigmoid turns"}),
    ],
)
def test_the_header_says_what_inputs_and_outputs_mean(layers, remarks, tmp_path):
    model = compiled(tmp_path, layers)
    export_c(model.definition, model.tensors(), Schema("classes", ("no", "yes")), tmp_path, class_labels=True)
    assert set(re.findall(r"taken apart|second class|a \w+ turns", (tmp_path / "toy.h").read_text())) == remarks


@needs("c++")
def test_two_models_link_into_one_cpp_program_and_names_stay_text(tmp_path):
    names = ('say "hi" \\', "??/ %s */ $(x)\n1", "čaj 茶\u202e")
    first, second = compiled(tmp_path / "a"), convgen.compile(_written(tmp_path / "3 é*$(rm)??.net", LINEAR))
    export_c(first.definition, first.tensors(), Schema("classes", names), tmp_path / "first", train=True)
    assert second.export(tmp_path / "second").prefix == "model_3_e_rm"
    make(tmp_path / "first"), make(tmp_path / "second")
    program = """
        #include <cstdio>
        #include "first/toy.h"
        #include "second/model_3_e_rm.h"
        static toy_arena first;
        static model_3_e_rm_arena second;
        int main() {
          float inputs[TOY_INPUT_SIZE] = {1, 2}, a[TOY_OUTPUT_SIZE], b[MODEL_3_E_RM_OUTPUT_SIZE];
          toy_init(&first, toy_weights);
          toy_predict(&first, inputs, 1, a);
          model_3_e_rm_predict(&second, inputs, 1, b);
          std::printf("%g|%g", a[0], b[0]);
          for (const char *name : toy_class_names) std::printf("|%s", name);
        }
    """
    objects = [path for path in tmp_path.glob("*/*.o") if path.name != "example.o"]
    run(
        "c++", *STRICT.split(), "-pedantic", _written(tmp_path / "both.cpp", program), *objects, "-o", tmp_path / "both"
    )
    a, b, *printed = run(tmp_path / "both").decode().split("|")
    x = np.float32([1, 2, *[0] * 38])
    assert_close([float(a), float(b)], [first.predict(x.reshape(1, 2, 4, 5))[0, 0], second.predict([x[:2]])[0, 0]])
    assert tuple(printed) == names


def _written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(("stem", "prefix"), [("math", "math_model"), ("example", "example_model"), ("模型", "model")])
def test_no_name_hides_another_file(stem, prefix, tmp_path):
    assert convgen.compile(_written(tmp_path / f"{stem}.net", LINEAR)).export(tmp_path / "c").prefix == prefix


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled(tmp_path, LINEAR).save("toy.safetensors")
    return "toy.safetensors"


def test_the_command_loses_nothing(saved, capsys):
    command = ["export", saved, "--format", "c", "-o", "out", "--name", "Net"]
    main(command)
    stated = re.search(r"arena of ([\d,]+) bytes", capsys.readouterr().out)[1].replace(",", "")
    assert f"#define NET_ARENA_BYTES {stated}\n" in Path("out/Net.h").read_text()
    files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    builds = {"Makefile", "CMakeLists.txt", "library.properties"}
    assert set(files) == {"Net.h", "Net.c", "Net_support.h", "Net_weights.c", "example.c", *builds}

    Path("out/example.c").write_text("mine")
    Path("out/notes").write_text("too")
    main(command)
    assert "example.c.1.bak" in capsys.readouterr().out
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == files | {
        "example.c.1.bak": b"mine",
        "notes": b"too",
    }


@pytest.mark.parametrize("out", ["c", "out.onnx"])
def test_exporting_again_keeps_a_copy_of_edited_files_alone(out, tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.setattr(weights, "MOST_AS_TEXT", 0)
    model, folder = compiled(tmp_path, LINEAR), tmp_path / "exports"

    def exported(value):
        model.load({name: np.full_like(values, value) for name, values in model.parameters().items()})
        model.export(folder / out)
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    first, second = exported(1), exported(2)
    assert first != second
    assert first.keys() == second.keys()
    for edit, number in ((lambda content: b"x" + content[1:], 1), (lambda content: content + b"x", 2)):
        for path, content in second.items():
            path.write_bytes(edit(content))
        now = exported(2)
        for path, content in second.items():
            assert (now[path], now[Path(f"{path}.{number}.bak")]) == (content, edit(content))


def test_the_command_takes_the_best_weights_or_a_model_that_needs_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = compiled(tmp_path, LINEAR), points(4)[0]
    model.fit((x, np.ones((4, 3))), epochs=1, out="run", progress=False)
    trained(model)
    model.save("run/best.safetensors")
    main(["export", "run", "--best", "-o", "best"])
    assert_close(predicted_by([make(Path("best"))], x, tmp_path), model.predict(x))
    main(["export", str(_written(Path("fixed.net"), "input 1x3; filter edge")), "-o", "fixed"])
    assert_close(predicted_by([make(Path("fixed"))], np.array([[1, 5, 2]]), tmp_path), [7])


def test_the_command_keeps_what_was_in_an_onnx_files_place(saved):
    onnx = pytest.importorskip("onnx")
    Path("out.onnx").write_text("mine")
    main(["export", saved, "-o", "out.onnx"])
    onnx.checker.check_model("out.onnx")
    assert Path("out.onnx.1.bak").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cpu m4", "unknown cpu 'm4'.*generic"),
        ("--name 2-fast", "cannot start a C symbol.*model_2_fast"),
        ("--name stdio", "would hide"),
        ("--batch 0", "from 1 up"),
        ("--train --batch 2000000000", "room for 2"),
        ("--format c -o toy.safetensors", "is a file"),
        ("--format onnx --train", "c format"),
    ],
)
def test_mistakes_are_named_and_write_nothing(arguments, message, saved, capsys):
    before = set(Path().iterdir())
    with pytest.raises(SystemExit, match="2"):
        main(["export", saved, "-o", "out", *arguments.split()])
    assert re.search(message, capsys.readouterr().err)
    assert set(Path().iterdir()) == before
