"""What it means for each row and column of docs/combinations.md to work. Each check compares numbers."""

import ctypes
import json
import re
from dataclasses import dataclass
from math import prod

import numpy as np
import onnxruntime
import pytest
import torch

import convgen
from convgen.graph.named import as_named, by_name, for_each
from tests.combinations.projects import BATCH, EPOCHS, LEARNING_RATE, NEW_ROWS, as_torch, command, logged
from tests.combinations.samples import CLASSES
from tests.oracle import Twin
from tests.portability.builds import HERE, run
from tests.portability.devices import CORES, Job
from tests.toys import assert_same_bits

CHECKS = {}


def check(*names):
    def register(function):
        CHECKS.update(dict.fromkeys(names, function))
        return function

    return register


def flat(arrays):
    return np.concatenate([np.ravel(each) for each in by_name(arrays).values()])


def assert_close(actual, expected, share):
    """Within a share of each output's largest value."""
    for own, wanted in zip(by_name(actual).values(), by_name(expected).values(), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=0, atol=share * max(np.abs(wanted).max(), 1), equal_nan=False)


def rounding(project):
    """How far two computations of one model may differ."""
    return 0.03 if {"int8", "bfloat16"} & project.traits else 1e-4


def losses(run_folder, name="loss"):
    return [line[name] for line in logged(run_folder)]


def tensors(run_folder):
    return convgen.load(run_folder, target="cpu").tensors()


def in_pytorch(project, model):
    """With `tta`, scores are averaged in front of the softmax, so probabilities take their geometric mean."""
    twin, inputs = Twin(model.definition, model.tensors()).eval(), as_torch(project.x)
    with torch.no_grad():
        outputs = by_name(twin(inputs))
        if "tta" in project:
            for name, other in by_name(twin(for_each(lambda x: x.flip(-1) if x.ndim > 2 else x, inputs))).items():
                other = other.flip(-1) if other.ndim > 2 else other
                roots = (outputs[name] * other).sqrt()
                outputs[name] = (outputs[name] + other) / 2 if name == "place" else roots / roots.sum(1, keepdim=True)
    return as_named({name: each.numpy() for name, each in outputs.items()})


@check("classifier", "map", "inputs", "outputs", "shared", "formulas", "3-D", "detector", "sound", "log")
@check("ONNX", "tta")
def learns(project):
    """The loss falls, and the saved model predicts what PyTorch does with its weights."""
    assert (history := losses(project.run))[-1] < 0.97 * history[0]
    floats = project.without("int8")
    assert_close(floats.model.predict(project.x), in_pytorch(project, floats.model), rounding(floats))


@check("from_torch")
def starts_as_the_module(project):
    learns(project)
    x, converted = as_torch(project.x), convgen.load(project.settings["weights"], target="cpu", threads=1)
    with torch.no_grad():
        expected = project.module(**x) if "inputs" in project else project.module(x)
    assert_close(converted.predict(project.x), for_each(torch.Tensor.numpy, expected), 1e-4)


@check("pretrained")
def keeps_its_backbone(project):
    learns(project)
    assert_close({name: tensors(project.run)[name] for name in project.backbone}, project.backbone, 1e-6)


@check("int8")
def is_near_the_floats(project):
    assert "int8" in repr(project.model)
    assert_close(project.model.predict(project.x), project.without("int8").model.predict(project.x), 0.06)


@check("bfloat16")
def follows_float32(project):
    rounded, exact = (losses(each.run) for each in (project.on_one_cpu, project.on_one_cpu.without("bfloat16")))
    assert rounded == pytest.approx(exact, rel=0.05, abs=0.01)
    assert rounded != exact


@check("CUDA")
def follows_the_cpu(project):
    assert project.without("int8").model.target == "cuda"
    assert_same_history(project, 0.005)


@check("MPI")
def follows_one_process(project):
    """`mixup` pairs the samples within a rank's share, so no single process has the same history."""
    learns(project) if "mixup" in project else assert_same_history(project, 0.002)


def assert_same_history(project, share):
    share = 0.05 if "bfloat16" in project else share
    for name in ("loss", "val_loss"):
        expected = losses(project.on_one_cpu.run, name)
        assert losses(project.run, name) == pytest.approx(expected, rel=share, abs=share / 5)


@check("ema")
def saves_an_average(project):
    averaged, plain = project.on_one_cpu, project.on_one_cpu.without("ema")
    assert losses(averaged.run) == pytest.approx(losses(plain.run), rel=rounding(plain))
    assert losses(averaged.run, "val_loss")[0] != pytest.approx(losses(plain.run, "val_loss")[0], rel=1e-4)
    learns(project)


def assert_adam_began(model, before, gradients):
    """Its first update is the rate, against the gradient's sign. The average of `ema` starts there."""
    moved, slope = flat(model.parameters()) - flat(before), flat(gradients)
    is_clear = np.abs(slope) > 0.02 * np.abs(slope).max()
    np.testing.assert_allclose(moved[is_clear], -LEARNING_RATE * np.sign(slope[is_clear]), rtol=0.01)


@check("accumulate")
def updates_by_the_mean(project):
    learns(project)
    model, samples = project.without("int8").load(), project.samples
    before, batches = model.parameters(), [(samples.x(rows), samples.y(rows)) for rows in np.split(NEW_ROWS, 2)]
    first, second = (model.gradients(*batch)[1] for batch in batches)
    model.step(*batches[0])
    assert_same_bits(model.parameters(), before)
    model.step(*batches[1])
    assert_adam_began(model, before, {name: first[name] + second[name] for name in first})


@check("mixup")
def learns_from_blends(project):
    assert losses(project.on_one_cpu.run) != losses(project.on_one_cpu.without("mixup").run)
    learns(project)


@check("--resume")
def resumes_to_the_same_bits(project):
    assert len(logged(project.train("paused", "--stop-after=1"))) == 1
    resumed = project.train("paused", "--resume")
    assert logged(resumed) == logged(project.run)
    assert_same_bits(tensors(resumed), tensors(project.run))


@check("fine-tuning")
def trains_only_the_head(project):
    tuned = project.train("tuned", weights=project.saved, freeze="true", epochs=1)
    assert losses(tuned)[0] < losses(project.run)[0]
    before, after = project.model.parameters(), tensors(tuned)
    changed = [name for name in before if not np.allclose(before[name], after[name], atol=1e-6)]
    assert 0 < len(changed) <= 2 * len(project.model.definition.outputs) < len(before)


@check("sweep")
def has_the_run_among_its_trials(project):
    options = *project.options(), f"--lr=0,{LEARNING_RATE}", "--rank=loss", "--json"
    best, other = json.loads(command("sweep", project.model_file, *options, "--out", project.folder / "sweep"))
    assert best["loss"] < other["loss"]
    assert_same_bits(tensors(best["run"]), tensors(project.run))


@check("check")
def passes_the_check(project):
    assert command("check", project.model_file, *project.options()).endswith("Passed.\n")


@check("profile")
def accounts_for_the_step(project):
    printed = command("profile", project.model_file, *project.options())
    assert sum(map(float, re.findall(r"(-?\d+\.\d)%", printed))) == pytest.approx(100, abs=3)


@check("summary --cpu")
def foretells_the_arena(project):
    printed = command("summary", project.model_file, *project.options(), "--cpu=cortex-m4")
    (foretold,) = re.findall(rf"^{'int8' if 'int8' in project else 'float'} .* (\S+)$", printed, re.MULTILINE)
    arena = project.model.export(project.folder / "summed", cpu="cortex-m4").arena_bytes
    assert int(foretold.replace(",", "")) == pytest.approx(arena, rel=0.1 * ("int8" in project))


@check("predict")
def reads_new_files_alike(project):
    out = project.folder / f"outputs.np{'z' if 'outputs' in project else 'y'}"
    project.command("predict", project.saved, project.new_files, "-o", out)
    outputs, expected = np.load(out), project.model.predict(project.x)
    assert_close(dict(outputs) if "outputs" in project else outputs, expected, 1e-5)
    writes_files = project.samples.target != "classes" and "log" not in project
    maps = ["-o", project.folder / "maps"] * writes_files
    records = json.loads(project.command("predict", project.saved, project.new_files, "--json", *maps))
    if project.samples.target == "classes":
        found = [each["found"] if "outputs" in project else each for each in records]
        scores = next(iter(by_name(expected).values()))
        assert [each["probability"] for each in found] == pytest.approx(scores.max(1), abs=1e-5)
    elif writes_files:
        assert len(records) == len(NEW_ROWS) == len([*(project.folder / "maps").rglob("*.*")])
    else:
        assert [each["class"] for each in records] == [CLASSES[at] for at in expected.argmax(1).ravel()]


def scored(project, folder, *options):
    return json.loads(project.command("evaluate", folder, "--json", *options))["loss"]


@check("evaluate")
def repeats_the_log(project):
    assert scored(project, project.saved) == pytest.approx(losses(project.run, "val_loss")[-1], abs=rounding(project))


@check("report")
def shows_results(project):
    project.command("report", project.saved, "-o", page := project.folder / "report.html")
    text = page.read_text(encoding="utf-8")
    assert "Feature maps" in text and "without data" not in text
    assert f"{scored(project, project.saved):.4f}"[:-2] in text


@check("quantize --epochs")
def is_tuned_for_int8(project):
    project.command("quantize", project.saved, "-o", folder := project.folder / "tuned_int8", "--epochs=1")
    assert "int8" in repr(convgen.load(folder))
    assert scored(project, folder) == pytest.approx(scored(project, project.saved), rel=0.15, abs=0.05)


def as_onnx(project):
    command("export", project.saved, "-o", path := project.folder / "exported.onnx")
    return path


@check("ONNX export")
def runs_in_onnx_runtime(project):
    session = onnxruntime.InferenceSession(as_onnx(project))
    feeds = {
        each.name: np.float32(by_name(project.x).get(each.name, project.samples.signals[NEW_ROWS]))
        for each in session.get_inputs()
    }
    outputs = dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))
    boxes = outputs.pop("boxes", None)
    assert_close(outputs, project.model.predict(project.x), rounding(project))
    if "detector" in project and rounding(project) < 0.01:
        found = [box["score"] for image in project.model.detect(project.x) for box in image["boxes"]]
        assert sorted(boxes[:, 5]) == pytest.approx(sorted(found), abs=1e-4)


@check("ONNX, imported again")
def comes_back_whole(project):
    """It reads the same files, too."""
    command("import", as_onnx(project), "-o", folder := project.folder / "again")
    model = convgen.load(folder, target="cpu", threads=1)
    assert ("int8" in repr(model)) == ("int8" in project)
    assert_close(model.predict(project.x), project.model.predict(project.x), rounding(project))
    if "formulas" not in project:  # whose loss is no part of the file
        own, again = (
            scored(project, each, "--data", project.data, "--include-trained") for each in (project.saved, folder)
        )
        assert again == pytest.approx(own, abs=rounding(project))


class InC:
    """An export, built with every warning as an error and called through ctypes."""

    def __init__(self, project, *options):
        self.shapes, folder = project.model.definition.output_shapes, project.folder / f"c{''.join(options)}"
        printed = command("export", project.saved, "-o", folder, "--name=net", "--cpu=generic", *options)
        run(
            "gcc",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            *folder.glob("*.c"),
            "-lm",
            "-o",
            folder / "net.so",
        )
        size = int(re.search(r"arena of ([\d,]+)", printed)[1].replace(",", ""))
        self.library, memory = ctypes.CDLL(str(folder / "net.so")), np.zeros(size + 64, np.uint8)
        self.arena = memory[-memory.ctypes.data % 64 :]

    def __call__(self, name, *arguments, gives=None):
        def word(each):
            if isinstance(each, float):
                return ctypes.c_float(each)
            return ctypes.c_size_t(each.ctypes.data if isinstance(each, np.ndarray) else each)

        (function := getattr(self.library, f"net_{name}")).restype = gives
        return function(*map(word, (self.arena, *arguments)))

    def predict(self, x):
        outputs = {name: np.empty((BATCH, *shape), np.float32) for name, shape in self.shapes.items()}
        self("predict", *map(np.float32, by_name(x).values()), BATCH, *outputs.values())
        return as_named(outputs)

    def run(self, sample):
        """Gives the first output. In the arena, channels come last."""

        def array(function, shape):
            values = np.ctypeslib.as_array(self(function, gives=ctypes.POINTER(ctypes.c_float)), (*shape[1:], shape[0]))
            return np.moveaxis(values, -1, 0)

        for name, values in by_name(sample).items():
            array(f"input_{name}".rstrip("_"), values.shape)[...] = values
        return array("run", next(iter(self.shapes.values()))).copy()


def exactness(project):
    """Exported int8 has Python's bits, but for the rounding of the features of sound."""
    return 1e-6 if "int8" in project and "sound" not in project else rounding(project)


@check("C export")
def predicts_in_c(project):
    assert_close(InC(project).predict(project.x), project.model.predict(project.x), exactness(project))


@check("C with --batch")
def predicts_batches_in_c(project):
    assert_close(InC(project, "--batch=3").predict(project.x), project.model.predict(project.x), rounding(project))


@check("C with --train")
def trains_in_c(project):
    export, model = InC(project, "--train"), project.load()
    export("init", ctypes.addressof(ctypes.c_float.in_dll(export.library, "net_weights")))
    arrays = *map(np.float32, by_name(project.x).values()), *map(np.ascontiguousarray, by_name(project.y).values())
    for _ in range(4):
        loss = export("train", *arrays, BATCH, LEARNING_RATE, gives=ctypes.c_float)
        assert loss == pytest.approx(model.step(project.x, project.y), abs=10 * rounding(project))
    in_arena = export.run(for_each(lambda x: x[0], project.x))  # before anything else has prepared the new weights
    outputs = export.predict(project.x)
    assert_close(outputs, model.predict(project.x), max(0.01, 3 * rounding(project)))
    assert_close(in_arena, next(iter(by_name(outputs).values()))[0], 1e-6)


@dataclass(frozen=True)
class OnDevice(Job):
    """The inputs lie one after another in `device.c`'s array, and so do the outputs."""

    sizes: tuple

    @property
    def main(self):
        inputs, outputs = (
            ", ".join(f"{array} + count * {sum(sizes[:at])}" for at in range(len(sizes)))
            for array, sizes in zip(("inputs", "outputs"), self.sizes, strict=True)
        )
        call = f"#define net_predict(arena, inputs, count, outputs) net_predict(arena, {inputs}, count, {outputs})"
        (self.folder / "call.h").write_text(f'#include "net.h"\n{call}\n')
        return "-include", self.folder / "call.h", *super().main


@dataclass(frozen=True)
class Pushes(Job):
    @property
    def main(self):
        return f"-DREADINGS={self.samples}", "-I", self.folder, HERE / "pushes.c"


@check("Cortex-M4")
def predicts_on_a_microcontroller(project):
    definition, folder, is_stream = project.model.definition, project.folder / "m4", "causal" in project
    command("export", project.saved, "-o", folder, "--name=net", "--cpu=cortex-m4", *["--stream"] * is_stream)
    if is_stream:
        job, given, expected = Pushes(folder, definition.input_shape[-1]), *one_stream(project)
        expected = np.tile(expected.ravel(), 2)
    else:
        sizes = tuple([*map(prod, each.values())] for each in (definition.input_shapes, definition.output_shapes))
        job, given, expected = OnDevice(folder, BATCH, sizes), flat(project.x), flat(project.model.predict(project.x))
    (folder / "given").write_bytes(np.float32(given).tobytes())
    assert_close(job.on_cortex_m(CORES["m4"], "gcc"), expected, exactness(project))


def one_stream(project):
    """A sample's readings and results, each with time first."""
    readings, output = project.x[0], project.model.predict(project.x)[0]
    return np.moveaxis(readings, -1, 0), np.moveaxis(output, -1, 0) if output.ndim > 1 else output[None]


@check("causal")
def streams(project):
    learns(project)
    export, stream, (readings, expected) = InC(project, "--stream"), project.model.stream(), one_stream(project)
    pushed = np.concatenate(
        [stream.push(np.moveaxis(part, 0, -1)) for part in np.split(readings, [3])], -("map" in project)
    )
    assert_close(np.moveaxis(pushed, -1, 0) if "map" in project else pushed, expected, exactness(project))
    results = np.empty((len(readings), *expected.shape[1:]), np.float32)
    push = "push_reals" if {"int8", "sound"} & project.traits else "push"
    count = export(push, np.ascontiguousarray(readings, np.float32), len(readings), results, gives=ctypes.c_size_t)
    assert_close(results[:count], expected, exactness(project))


@check("fit")
def fits_as_the_command_does(project):
    model = project.load() if "int8" in project else convgen.compile(project.model_file, **project.settings)
    assert len(model.fit(progress=False)) == EPOCHS
    assert_same_bits(model.tensors(), tensors(project.run))


@check("step")
def steps_down_the_gradient(project):
    model = project.load()
    before, (loss, gradients) = model.parameters(), model.gradients(project.x, project.y)
    for _ in range(model.definition.settings.accumulate or 1):
        assert model.step(project.x, project.y) == pytest.approx(loss, rel=1e-5)
    assert_adam_began(model, before, gradients)


@check("vjp")
def has_pytorchs_gradients(project):
    model = project.load()
    twin, (outputs, backward) = Twin(model.definition, model.tensors()), model.vjp(project.x)
    seeds = for_each(lambda each: np.float32(np.random.default_rng(0).normal(size=each.shape)), outputs)
    wanted = by_name(twin(as_torch(project.x)))
    torch.autograd.backward([*wanted.values()], [*by_name(as_torch(seeds)).values()])
    gradients = backward(seeds)
    expected = {name: twin.tensors()[name].grad.numpy() for name in gradients}
    assert_close(flat(gradients), flat(expected), 3 * rounding(project))
