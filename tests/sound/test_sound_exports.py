"""Models of sound in int8, as streams, and as C that takes 16-bit samples."""

import ctypes
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest

import convgen
from convgen.api.int8 import quantize
from convgen.errors import Error
from convgen.quantization.errors import layer_errors
from tests.agreement import compiled
from tests.onnx_tools import assert_agrees, body, from_onnx
from tests.portability.builds import needs
from tests.portability.devices import ARM_GCC, CORES, WITH_NEWLIB, Job
from tests.sound_reference import FRONT_ENDS, tones

INPUT = "input 1x1001 rate=8000"
WORDS = (tones(24, 1001, 8000) * 32768).round().astype(np.int16)
SAMPLES = WORDS / np.float32(32768)
CLASSIFIER = f"""{INPUT}; melspectrogram 12 window=64 hop=32 db=true; mfcc 9; batchnorm
conv 8 3; relu; global_avgpool; dense 2; softmax
train {{ batch 8; augment time_mask 2; optimizer adam lr=0.02 }}"""
CAUSAL = f"{INPUT}; melspectrogram 12 window=64 hop={{hop}} pad=causal db=true top_db=none; conv 3 2 stride=2 pad=valid"

needs_gcc = needs("gcc")


class Export:
    """Built with every warning as an error, and called through ctypes."""

    def __init__(self, model, folder, **options):
        exported = model.export(folder, name="net", cpu="generic", **options)
        flags = "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
        subprocess.run(["gcc", *flags, *map(str, folder.glob("*.c")), "-lm", "-o", folder / "net.so"], check=True)
        self.library, self.memory = ctypes.CDLL(str(folder / "net.so")), np.zeros(exported.arena_bytes + 64, np.uint8)
        self.arena = self.memory[-self.memory.ctypes.data % 64 :]

    def __call__(self, function, *arguments):
        words = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in (self.arena, *arguments))
        return getattr(self.library, f"net_{function}")(*map(ctypes.c_size_t, words))

    def predict(self, inputs, shape):
        outputs = np.empty((len(inputs), *shape), np.float32)
        self("predict_int16" if inputs.dtype == np.int16 else "predict", inputs, len(inputs), outputs)
        return outputs


def small(folder, text):
    return compiled(folder, text, "cpu", precision="float32", threads=1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A trained classifier, and its int8 form."""
    model = small(tmp_path_factory.mktemp("classifier"), CLASSIFIER)
    labels = (np.abs(np.fft.rfft(SAMPLES[:, 0])).argmax(axis=1) > 230).astype(int)
    model.fit((SAMPLES, labels), epochs=12, progress=False)
    return model, model.quantize(SAMPLES)


@needs_gcc
@pytest.mark.parametrize("line", FRONT_ENDS)
def test_exported_c_computes_the_features(line, tmp_path):
    export, expected = Export(small(tmp_path, f"{INPUT}; {line}"), tmp_path / "c"), FRONT_ENDS[line](SAMPLES[:2])
    features = np.empty(expected.shape[1:], np.float32)
    export("features", WORDS[1], features)
    for actual in (export.predict(each[:2], features.shape) for each in (WORDS, SAMPLES)):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
        np.testing.assert_array_equal(actual[1], features)


@needs_gcc
def test_int8_agrees_with_floats_in_python_c_and_onnx(models, tmp_path):
    floats, integers = (each.predict(SAMPLES) for each in models)
    assert np.ptp(floats[:, 0]) > 0.5
    np.testing.assert_allclose(integers, floats, atol=0.05)
    np.testing.assert_allclose(Export(models[0], tmp_path / "float").predict(WORDS, (2,)), floats, atol=1e-4)
    np.testing.assert_allclose(Export(models[1], tmp_path / "int8").predict(WORDS, (2,)), integers, atol=1 / 256)
    models[1].export(tmp_path / "model.onnx")
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": SAMPLES})
    np.testing.assert_allclose(outputs, integers, atol=0.03)
    models[1].save(tmp_path / "int8.safetensors")
    np.testing.assert_array_equal(convgen.load(tmp_path / "int8.safetensors", threads=1).predict(SAMPLES), integers)


def test_masked_features_may_be_what_is_rounded_first(tmp_path):
    text = f"{INPUT}; melspectrogram 12 window=64 hop=32 db=true; clamp -60; conv 2 1; train {{ augment time_mask 2 }}"
    result = quantize(small(tmp_path, text), SAMPLES, 0)
    errors = {name: total for name, _, total in layer_errors(result.model.state, result.floats, result.inputs)}
    assert 0 < errors["conv1"] < 0.03


@pytest.mark.parametrize("kind", [0, 1], ids=["float", "int8"])
def test_an_onnx_export_comes_back_as_a_model_of_sound(kind, models, tmp_path):
    models[kind].export(tmp_path / "model.onnx")
    result = from_onnx(onnx.load(tmp_path / "model.onnx"))
    assert "input 1x1001 rate=8000; melspectrogram bands=12 window=64 hop=32 db=true; mfcc coefficients=9;" in body(
        result
    )
    result.write(tmp_path)
    again = convgen.load(tmp_path, target="cpu", threads=1)
    np.testing.assert_allclose(again.predict(SAMPLES), models[kind].predict(SAMPLES), atol=0.03 if kind else 1e-6)


def test_an_edited_onnx_export_is_imported_by_its_nodes(tmp_path):
    model = small(tmp_path, f"{INPUT}; melspectrogram 12 window=64 hop=32 db=true; map (x / 20 + 1)")
    model.export(tmp_path / "model.onnx")
    file = onnx.load(tmp_path / "model.onnx")
    assert "melspectrogram" in body(assert_agrees(file))
    next(node for node in file.graph.node if node.op_type == "Log").op_type = "Sqrt"
    assert "melspectrogram" not in body(assert_agrees(file))


@needs(ARM_GCC, "qemu-system-arm")
@WITH_NEWLIB
@pytest.mark.parametrize("core", ["m0plus", "m4"])
def test_cortex_m(core, models, tmp_path):
    job = Job.of(models[1], tmp_path, SAMPLES[:3], cpu=f"cortex-{core.removesuffix('plus')}")
    outputs = job.on_cortex_m(CORES[core], "gcc", "-O2")
    np.testing.assert_allclose(outputs, models[1].predict(SAMPLES[:3]).ravel(), atol=1 / 256)


@needs_gcc
@pytest.mark.parametrize(("hop", "is_int8"), [(32, True), (80, False)])
def test_a_stream_takes_samples(hop, is_int8, tmp_path):
    model = small(tmp_path, CAUSAL.format(hop=hop))
    model = model.quantize(SAMPLES) if is_int8 else model
    expected, stream = model.predict(SAMPLES[:2])[0], model.stream()
    error = np.ptp(expected) * (1 / 200 if is_int8 else 1e-5)
    assert (stream.first_result, stream.hop) == (hop + min(hop, 64), 2 * hop)
    pushed = np.concatenate([stream.push(piece) for piece in np.split(SAMPLES[0], [7, 500], axis=1)], axis=1)
    np.testing.assert_allclose(pushed, expected, atol=error)
    export, results = Export(model, tmp_path / "c", stream=True), np.empty((99, 3), np.float32)
    np.testing.assert_allclose(results[: export("push_reals", SAMPLES[0], 1001, results)].T, expected, atol=error)


@pytest.mark.parametrize(
    ("layers", "message"),
    [("melspectrogram 8; conv 2 1", "db=true"), ("a: mfcc 3; from sound; mfcc 3 bands=9; add a", "from one")],
)
def test_quantising_refuses_other_front_ends(layers, message, tmp_path):
    with pytest.raises(Error, match=message):
        small(tmp_path, f"sound: {INPUT}; {layers}").quantize(SAMPLES)


def test_a_stream_refuses_a_cut_off_below_the_peak(models, tmp_path):
    for attempt in (models[1].stream, lambda: models[1].export(tmp_path / "c", stream=True)):
        with pytest.raises(Error, match="top_db=none"):
            attempt()
