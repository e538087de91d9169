"""`melspectrogram` and `mfcc`, and the augmentation of sound."""

import numpy as np
import onnxruntime
import pytest

from convgen.errors import Error
from convgen.language import parse_model
from tests.agreement import assert_close, compiled
from tests.command_line import succeed
from tests.sound_reference import FRONT_ENDS, decibels, mel_power, tones

INPUT = "input 1x1001 rate=8000"
SAMPLES = tones(3, 1001, 8000)


def side_by_side(lines):
    branches = [f"from sound; {line}; end{number}: flatten" for number, line in enumerate(lines)]
    ends = " ".join(f"end{number}" for number in range(1, len(lines)))
    return "\n".join([f"sound: {INPUT}", *branches, f"from end0; concat {ends}", "train { normalize mean=0.1 std=3 }"])


def assert_features(outputs, check):
    for line, reference in FRONT_ENDS.items():
        expected = reference(SAMPLES).reshape(len(SAMPLES), -1)
        own, outputs = np.split(outputs, [expected.shape[1]], axis=1)
        check(own, expected, line)
    assert not outputs.size


def test_the_features_follow_the_formulas_whatever_the_scaling(target, tmp_path):
    assert_features(compiled(tmp_path, side_by_side(FRONT_ENDS), target, batch=3).predict(SAMPLES), assert_close)


def test_onnx_computes_the_same_features(tmp_path):
    def check(actual, expected, line):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max(), err_msg=line)

    compiled(tmp_path, side_by_side(FRONT_ENDS), "cpu", precision="float32").export(path := tmp_path / "model.onnx")
    assert_features(onnxruntime.InferenceSession(path).run(None, {"input": SAMPLES.astype(np.float32)})[0], check)


def test_16_bit_products_leave_the_features_exact(target, tmp_path):
    text = f"{INPUT}; melspectrogram 32 window=256 hop=16 db=true"
    features = compiled(tmp_path, text, target, precision="bfloat16", batch=3).predict(SAMPLES)
    np.testing.assert_allclose(features, decibels(mel_power(SAMPLES, 8000, 32, 256, 16)), atol=0.01)


def test_masks_hide_stripes_of_the_features_in_training_alone(tmp_path):
    """With a rate of zero, the loss against the plain features tells how many of them were hidden."""
    line, count = "melspectrogram 12 window=64 hop=32 db=true; scale 1 learn=true", 400
    features = decibels(mel_power(SAMPLES[:1], 8000, 12, 64, 32))
    x, y = SAMPLES[:1].repeat(count, 0), features.repeat(count, 0)
    squares = (features[0] - features.mean()) ** 2
    for mask, widest, by_stripe in (("time_mask", 5, squares.mean(0)), ("frequency_mask", 3, squares.mean(1))):
        text = f"{INPUT}; {line}\ntrain {{ augment {mask} {widest}; optimizer sgd lr=0; loss mse; batch 100 }}"
        model = compiled(tmp_path, text, "cpu", threads=1)
        hidden = [np.convolve(by_stripe, np.ones(width), "valid").mean() for width in range(1, widest + 1)]
        (epoch,) = model.fit((x, y), epochs=1, progress=False)
        assert epoch["loss"] == pytest.approx(sum(hidden) / (widest + 1) / len(by_stripe), rel=0.15)
        assert_close(model.predict(x[:2]), y[:2], mask)


def test_check_and_summary_take_a_front_end(tmp_path):
    path = tmp_path / "model.net"
    path.write_text(f"{INPUT}; mfcc 5 bands=8 window=64 hop=64; batchnorm; global_avgpool; dense 2; softmax")
    summary = succeed("summary", path, "--cpu", "cortex-m4").out
    assert "5x16" in summary and int(summary.split()[-1].replace(",", "")) > 2 * 1001  # int8's arena has the samples
    succeed("check", path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input 1x800; melspectrogram", "rate=16000"),
        ("input 2x800 rate=8000; mfcc", "one channel"),
        ("input 800 rate=8000", "1x8000"),
        (f"{INPUT}; melspectrogram fmax=5000", "half the rate"),
        (f"{INPUT}; melspectrogram window=256 fft=128", "shorter than the window"),
        (f"{INPUT}; melspectrogram window=2048 pad=valid", "fewer than a frame"),
        (f"{INPUT}; melspectrogram window=16384 hop=441", "multiples of 16"),
        (f"{INPUT}; melspectrogram 10; mfcc 13", "at most 10"),
        (f"{INPUT}; melspectrogram; mfcc hop=3", "already chosen"),
        (f"{INPUT}; conv 2 3; train {{ augment time_mask 3 }}", "add a `melspectrogram`"),
    ],
)
def test_a_wrong_line_is_refused(text, message):
    with pytest.raises(Error, match=message):
        parse_model(text, "model.net")
