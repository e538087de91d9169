"""`Model.stream`: the batch's results, a few readings at a time."""

import numpy as np
import pytest

from convgen.errors import Error
from convgen.graph.primitives import Conv
from convgen.graph.tensor import ancestry
from convgen.streaming.steps import streamed
from tests.int8_models import float_model
from tests.streaming_models import HEADS, MAPS, model_of, readings, windows_of, with_length

KINDS = pytest.mark.parametrize("kind", ["float", "int8"])


def pushed(stream, log, axis):
    """In pieces of all sizes, some of them empty."""
    cuts = np.cumsum([1, 1, 0, 2, 1, 7, 1, 1, 30, 3])
    return np.concatenate([stream.push(piece) for piece in np.split(log, cuts, axis=-1)], axis=axis)


def assert_same(found, expected, kind):
    assert found.shape == expected.shape and np.ptp(expected) > 0.01
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 if kind == "float" else 0)


@KINDS
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.sweep(every=3)
def test_a_map_has_the_columns_of_a_batch_of_any_length(name, kind):
    model = model_of(MAPS[name], kind)
    log, stream = readings(model, 200), model.stream()
    expected = with_length(model, MAPS[name], 200).predict(log[None])[0]
    assert_same(pushed(stream, log, -1), expected, kind)
    assert expected.shape[-1] == (200 - stream.first_result) // stream.hop + 1
    stream.push(np.full_like(log[..., :5], np.nan))
    stream.reset()
    assert_same(stream.push(log), expected, kind)


@KINDS
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.sweep(every=6)
def test_a_head_gives_the_result_of_the_last_window(name, kind):
    model = model_of(HEADS[name], kind)
    log, stream = readings(model, 103), model.stream()
    expected = model.predict(windows_of(model, log, stream.hop))
    found = pushed(stream, log, 0)
    assert len(found) - len(expected) in (0, 1)  # a window's last reading may be one that no layer reads
    assert_same(found[: len(expected)], expected, kind)


@pytest.mark.parametrize(
    "layers",
    [
        "mfcc 8 bands=12 window=128 hop=64 pad=valid top_db=none; conv 4 3; relu; global_avgpool; dense 3",
        "melspectrogram 8 window=100 hop=30 pad=valid db=true top_db=none; reshape 1x8x31; conv 2 3; flatten; dense 3",
    ],
)
def test_sound_is_streamed_from_its_samples(layers):
    model = float_model(f"input 1x1001 rate=8000\n{layers}")
    log, stream = readings(model, 1700) / 255 - 0.5, model.stream()
    expected = model.predict(windows_of(model, log, stream.hop))
    np.testing.assert_allclose(pushed(stream, log[0], 0)[: len(expected)], expected, atol=1e-4, rtol=1e-4)
    assert len(expected) > 10


def test_single_readings_and_streams_side_by_side():
    model = model_of(MAPS["dilated"])
    log, first, second = readings(model, 72), model.stream(), model.stream()
    results = []
    for reading in log.T:
        second.push(reading[::-1])
        results.append(first.push(reading.tolist()))
    assert {each.shape for each in results} == {(5, 1)}
    assert_same(np.hstack(results), model.predict(log[None])[0], "float")
    with pytest.raises(Error, match=r"shape \(72, 3\), but one reading is 3, and N of them are 3xN"):
        first.push(log.T)


def test_a_nan_leaves_with_its_receptive_field():
    model = model_of(HEADS["average"])
    log = readings(model, 140)
    log[1, 50] = np.nan
    stream = model.stream()
    is_nan = np.isnan(stream.push(log)).any(axis=1)
    starts = np.arange(len(is_nan)) * stream.hop
    np.testing.assert_array_equal(is_nan, (starts <= 50) & (starts + stream.first_result > 50))


def test_a_step_costs_one_column():
    output, _ = streamed(model_of(MAPS["dilated"]).definition.output.tensor)
    convs = [each for each in ancestry([output]) if isinstance(each.op, Conv)]
    assert [(each.shape.pixels, each.op.source.shape.pixels) for each in convs] == [(1, 3), (1, 3), (1, 5), (1, 3)]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("conv 4 3 pad=causal\nconv 4 3 pad=same", r"conv2 \(line 3\): it is not causal"),
        ("maxpool 3 ceil=true", "maxpool1 .* not causal"),
        ("pad 1; conv 4 3", "pad1 .* not causal"),
        ("pad [[2, 0]] mode=reflect; conv 4 3", "pad1 .* does not treat all columns alike"),
        ("a: conv 4 1; global_avgpool; sigmoid; mul a", "global_avgpool1 .* whole window, and mul1"),
        ("instancenorm", "instancenorm1 .* whole window"),
        ("conv 4 3 pad=causal; global_avgpool; dense 2", "conv1 .* pads the start .* in front of global_avgpool1"),
        ("conv 4 3 pad=causal; flatten; dense 2", "conv1 .* pads the start"),
        ("upsample 2", "upsample1 .* does not treat all columns alike"),
        ("deconv 2 3", "deconv1 .* transposed"),
        ("reshape 2x4x4; permute [0, 2, 1]; reshape 2x16; conv 2 3", "conv1 .* mixes time"),
        ("a: conv 2 1; b: maxpool 2; from a; conv 2 9; add b", "add1 .* strides"),
    ],
)
def test_what_cannot_stream_is_refused_by_its_layer(layers, message):
    with pytest.raises(Error, match=f"cannot stream {message}"):
        float_model(f"input 2x16\n{layers}").stream()


def test_several_inputs_are_refused():
    with pytest.raises(Error, match="input"):
        float_model("a: input 2x8; b: input 2x8; add a").stream()


def test_a_flat_input_is_refused():
    with pytest.raises(Error, match="no axis of time"):
        float_model("input 8; dense 2").stream()
