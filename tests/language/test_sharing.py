"""Shared blocks, test-time flips and whitening."""

import numpy as np
import pytest
import torch

import convgen
from convgen.data.schema import Schema
from convgen.exporters.onnx.graph import onnx_model
from convgen.language import parse_model
from tests.agreement import Pair, assert_close
from tests.onnx_tools import error_of, in_runtime
from tests.oracle import torch_optimizer
from tests.toys import compiled

SHARED = """
shared block gate { conv channels 1; sigmoid; mul in }
shared block encoder { conv 3 3 bias=false; batchnorm momentum=0.3; prelu; gate }
pair: input 2x6x7
slice 0 1; a: encoder
from pair; slice 1; b: encoder
map (a - 2 * b); gate
train { optimizer sgd lr=0.1 }
"""


def exported(pair, x):
    return in_runtime(onnx_model(pair.definition, pair.model.tensors(), Schema()), x.astype(np.float32))


def test_every_use_of_a_shared_block_has_the_first_ones_weights(target, tmp_path):
    pair = Pair(tmp_path, SHARED, target, batch=3)
    assert {name.partition(".")[0] for name in pair.model.tensors()} == {"input", "a"}
    optimizer = torch_optimizer(pair.definition.settings, pair.twin.parameters())
    for _ in range(2):
        x, y = pair.samples(3)
        assert_close(pair.model.step(x, y), pair.twin_loss(x, y), "the loss")
        optimizer.step()
    pair.assert_same_state()
    assert error_of(exported(pair, x), pair.predictions(x)[1].numpy()) < 1e-5


def test_freezing_the_first_use_freezes_all():
    definition = parse_model(SHARED, "model.net", overrides={"freeze": "until=a"})
    assert [layer.arguments["frozen"] for layer in definition.layers if layer.kind == "batchnorm"] == [True, True]


def test_a_shared_norms_statistics_are_estimated_over_all_its_uses(tmp_path):
    text = "shared block n { batchnorm }; both: input 2; slice 0 1; a: n; from both; slice 1; n; add a"
    model, x = compiled(tmp_path, text, normalize="none"), np.random.default_rng(0).normal(5, 1, (64, 2))
    model.fit((x, x[:, :1]), epochs=1, progress=False)
    assert model.tensors()["a.batchnorm1.running_mean"] == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize(
    ("end", "line", "views"), [("flatten; dense 3", "flip", [[3]]), ("conv 3 1", "flip both", [[2], [3], [2, 3]])]
)
def test_flips_are_averaged_in_evaluation_alone(end, line, views, target, tmp_path):
    text = f"input 2x4x5; conv 4 3 pad=same; batchnorm; {end}; softmax; train {{ tta {line} }}"
    pair = Pair(tmp_path, text, target, batch=3, class_labels=True)
    x, y = pair.samples(3)
    with torch.no_grad():
        logits = [pair.twin.eval()(torch.from_numpy(x).flip(axes), "softmax") for axes in ([], *views)]
    mean = sum(each.flip(axes if y.ndim > 1 else []) for each, axes in zip(logits, ([], *views), strict=True)) / len(
        logits
    )
    assert_close(pair.model.predict(x), mean.softmax(1), "the output")
    assert_close(
        pair.model.evaluate((x, y))["loss"], torch.nn.functional.cross_entropy(mean, torch.from_numpy(y)), "loss"
    )
    assert error_of(exported(pair, x), mean.softmax(1).numpy()) < 1e-5
    pair.assert_same_gradients(x, y)


def test_shifted_views_join_the_mirror_images(target, tmp_path):
    pair = Pair(tmp_path, "input 2x4x5; flatten; dense 3; tanh; train { tta flip shift=1 }", target, batch=3)
    x = pair.samples(3)[0]
    padded = torch.nn.functional.pad(torch.from_numpy(x), [1] * 4, "replicate")
    views = [padded[..., at : at + 4, at : at + 5].flip(axes) for at in range(3) for axes in ([], [3])]
    mean = sum(map(pair.twin.eval(), views)).detach() / 6
    assert_close(pair.model.predict(x), mean, "the output")
    assert error_of(exported(pair, x), mean.numpy()) < 1e-5
    with pytest.raises(convgen.Error, match="cannot have `tta`"):
        pair.model.quantize(x)


def test_whitened_patches_are_uncorrelated(target, tmp_path):
    text = "input 2x6x7; whiten 2x3 eps=1e-9"
    pair = Pair(tmp_path, text, target, batch=8)
    x, y = pair.samples(8)
    pair.assert_same_gradients(x, y)
    assert error_of(exported(pair, x), pair.predictions(x)[1].numpy()) < 1e-5

    model, x = compiled(tmp_path, text, target, precision="float64", batch=8, threads=2), 9 + x.cumsum(2).cumsum(3)
    model.fit((x, y), epochs=0, progress=False)
    positive, negative = np.split(np.moveaxis(model.predict(x), 1, 0).reshape(24, -1), 2)
    np.testing.assert_allclose(positive @ positive.T / positive.shape[1], np.eye(12), atol=1e-5)
    assert_close(negative, -positive, "the second half")
