"""Several inputs and outputs in int8, and in exported C."""

import ctypes
import re

import numpy as np
import pytest

import convgen
from tests.exporters.test_standalone import Library, assert_close, make
from tests.onnx_tools import int8_session
from tests.portability.builds import needs, run
from tests.several.toys import PAIRS, PETS, SCENES, pets, with_gaps
from tests.toys import compiled

pytestmark = needs("make", "cc")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = compiled(tmp_path_factory.mktemp("pets"), PETS, threads=1)
    model.fit(pets(240), epochs=5, progress=False)
    return model


def predicted(library, x, like, as_bytes):
    outputs = {name: np.full_like(each, np.nan) for name, each in like.items()}
    inputs = [each if as_bytes and each.ndim > 2 else each.astype(np.float32) for each in x.values()]
    library.call(
        "predict_bytes" if as_bytes else "predict", *inputs, ctypes.c_size_t(len(inputs[0])), *outputs.values()
    )
    return outputs


def in_arena(library, function, shape, kind):
    """A view, with the channels first."""
    pointer = library.call(function, gives=ctypes.POINTER(np.ctypeslib.as_ctypes_type(kind)))
    return np.moveaxis(np.ctypeslib.as_array(pointer, (*shape[1:], shape[0])), -1, 0)


@pytest.mark.parametrize(("cpu", "batch"), [("native", 1), ("generic", 1), ("native", 3)])
def test_c_predicts_every_output(cpu, batch, model, tmp_path):
    x, _ = pets(4, 1)
    library, expected = Library(model.export(tmp_path, cpu=cpu, batch=batch)), model.predict(x)
    for as_bytes in (False, True):
        for name, values in predicted(library, x, expected, as_bytes).items():
            assert_close(values, expected[name])
    if batch == 1:
        for name, values in x.items():
            in_arena(library, f"input_{name}", values.shape[1:], np.float32)[:] = values[2]
        library.call("run")
        for name, values in expected.items():
            assert_close(in_arena(library, f"output_{name}", values.shape[1:], np.float32), values[2])


def test_an_early_output_outlasts_the_rest_of_a_run(tmp_path):
    text = SCENES.replace("global_avgpool", "conv 8 3 pad=same; relu; conv 8 3 pad=same; global_avgpool")
    model, x = compiled(tmp_path, text, threads=1), np.random.default_rng(0).normal(size=(1, 3, 6, 8))
    library = Library(model.export(tmp_path / "c", cpu="generic"))
    in_arena(library, "input", x.shape[1:], np.float32)[:] = x[0]
    library.call("run")
    for name, values in model.predict(x).items():
        assert_close(in_arena(library, f"output_{name}", values.shape[1:], np.float32), values[0])


def test_c_trains_as_python_does_past_missing_labels(tmp_path):
    model, (x, y) = compiled(tmp_path, PETS, threads=1, normalize="std=50"), pets(8)
    exported, y = model.export(tmp_path / "c", train=True), with_gaps(y)
    library = Library(exported)
    library.init()
    arrays = [*(each.astype(np.float32) for each in x.values()), np.nan_to_num(y["kind"], nan=-1).astype(np.int64)]
    for _ in range(3):
        given = *arrays, y["age"].astype(np.float32), ctypes.c_size_t(8), ctypes.c_float(0.03)
        assert_close(library.call("train", *given, gives=ctypes.c_float), model.step(x, y))
    assert re.search(r"step 10: loss \d.*\nkind = \d: \S+ \S+ \S+; age = \S+\n", run(make(exported.folder)).decode())


def test_int8_is_close_and_its_c_and_onnx_agree(model, tmp_path):
    (x, _), test = pets(60), pets(30, 1)
    model.quantize(x).save(tmp_path / "int8.safetensors")
    int8 = convgen.load(tmp_path / "int8.safetensors", threads=1)
    expected, scores = int8.predict(test[0]), int8.evaluate(test)
    assert scores["kind_accuracy"] == 1 and scores["age_loss"] == pytest.approx(
        model.evaluate(test)["age_loss"], rel=0.3
    )
    library = Library(int8.export(tmp_path / "c", cpu="generic"))
    for name, values in predicted(library, test[0], expected, as_bytes=True).items():
        assert (values == expected[name]).all()
        header = (tmp_path / "c" / f"{library.prefix}.h").read_text()
        scale, zero = (
            float(re.search(rf"#define \w+_OUTPUT_{name.upper()}_{key} \(?([-\d.e]+)", header)[1])
            for key in ("SCALE", "ZERO_POINT")
        )
        assert_close((in_arena(library, f"output_{name}", values.shape[1:], np.int8) - zero) * scale, values[-1])
    int8.export(tmp_path / "int8.onnx")
    given = {name: each.astype(np.float32) for name, each in test[0].items()}
    for found, values in zip(int8_session(tmp_path / "int8.onnx").run(None, given), expected.values(), strict=True):
        assert np.abs(found - values).max() < 0.03 * np.ptp(values)


@pytest.mark.slow
def test_the_manuals_example_is_quantised_with_fine_tuning(tmp_path):
    model, random = (
        compiled(tmp_path, PAIRS.replace("32x32", "5x6"), threads=1, optimizer="adam lr=0.03"),
        np.random.default_rng(0),
    )
    levels = random.integers(0, 200, (2, 256, 3, 1, 1))
    x = dict(zip(("left", "right"), (levels + random.integers(0, 50, (2, 256, 3, 5, 6))).astype(np.uint8), strict=True))
    distance = np.abs(levels[0] - levels[1]).mean(axis=(1, 2, 3)) / 70
    y = {"same": (distance < 1).astype(int), "distance": distance}
    model.fit((x, y), progress=False)
    found, exact = model.quantize((x, y), epochs=1, progress=False).predict(x), model.predict(x)
    for name, values in exact.items():
        assert np.abs(found[name] - values).mean() < 0.03 * np.ptp(values)
