"""Every layer, loss and optimiser against PyTorch in float64, on every target."""

import re
from math import prod
from pathlib import Path

import numpy as np
import pytest
import torch

from convgen.data.arrays import is_ignored
from convgen.language import parse_model
from convgen.layers import LAYERS, LOSSES, OPTIMIZERS, activations
from tests.agreement import Pair, assert_close, compiled
from tests.layer_cases import LAYER_ROWS, LOSS_ROWS, OPTIMIZER_ROWS
from tests.oracle import torch_loss, torch_optimizer

ROWS_IN_A_MODEL = 16
GROUPS = [
    pytest.param(shape, rows[start : start + ROWS_IN_A_MODEL], id=f"{shape}-from-row-{start}")
    for shape, rows in LAYER_ROWS.items()
    for start in range(0, len(rows), ROWS_IN_A_MODEL)
]


def side_by_side(shape, rows):
    """One model runs many rows, each behind a layer of its own whose gradient shows the row's input gradient."""
    probe = "conv channels 1" if "x" in shape else "dense channels"
    lines = [f"start: input {shape}"]
    for i, row in enumerate(rows):
        lines += [f"block body{i} {{ {row} }}", f"from start; probe{i}: {probe}; row{i}: body{i}; end{i}: flatten"]
    lines.append(f"from end0; concat {' '.join(f'end{i}' for i in range(1, len(rows)))}" if len(rows) > 1 else "")
    return "\n".join(lines)


def loss_model(end, line):
    return f"input 2x5x6; conv 3 2; {end}; train {{ {line} }}"


def test_every_layer_loss_and_optimizer_has_a_row():
    layers = [parse_model(side_by_side(shape, rows), "rows.net").layers for shape, rows in LAYER_ROWS.items()]
    in_rows = {layer.kind for model in layers for layer in model if layer.name.startswith("row")}
    assert in_rows == set(LAYERS) - {
        "input",
        "whiten",
        "melspectrogram",
        "mfcc",
        "detect",
    }  # those come first or last, and have own tests
    losses = {parse_model(loss_model(end, line), "rows.net").loss_for(labels).name for end, line, labels in LOSS_ROWS}
    assert losses == {*LOSSES, "formula"} - {"detection"}
    assert {row.split()[1] for row in OPTIMIZER_ROWS} == set(OPTIMIZERS)


@pytest.mark.parametrize(("shape", "rows"), GROUPS)
@pytest.mark.sweep(every=3)
def test_layers(shape, rows, target, tmp_path):
    pair = Pair(tmp_path, side_by_side(shape, rows), target, batch=4)
    x, y = pair.samples(5)
    sizes = [prod(layer.shape) for layer in pair.definition.layers if layer.name.startswith("end")]
    actual, expected = (np.split(np.asarray(values), np.cumsum(sizes)[:-1], axis=1) for values in pair.predictions(x))
    for row, ours, theirs in zip(rows, actual, expected, strict=True):
        assert_close(ours, theirs, row)
    pair.assert_same_gradients(x[:3], y[:3], lambda name: f"{name} in `{rows[int(re.search('[0-9]+', name)[0])]}`")


def test_the_references_new_activation_needs_nothing_but_its_function(target, tmp_path, monkeypatch):
    monkeypatch.setitem(LAYERS, "softsign", None)  # so that it is removed afterwards
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(@activation.*?)```", page, re.DOTALL)[1], dict(vars(activations)))
    pair = Pair(tmp_path, "input 3; dense 5; softsign", target, batch=2)
    pair.assert_same_gradients(*pair.samples(2))


@pytest.mark.parametrize(("end", "line", "class_labels"), LOSS_ROWS)
@pytest.mark.sweep(every=3)
def test_losses(end, line, class_labels, target, tmp_path):
    pair = Pair(tmp_path, loss_model(end, line), target, batch=8, class_labels=class_labels)
    x, y = pair.samples(7)
    pair.assert_same_gradients(x, y)

    scores = pair.model.evaluate((x, y))
    assert_close(scores["loss"], pair.twin_loss(x, y), "the loss in evaluation")
    output = pair.predictions(x)[1].numpy()
    kept = ~is_ignored(y, pair.loss.ignore)
    if class_labels == "soft":
        assert scores["accuracy"] == pytest.approx((output.argmax(1) == y.argmax(1)).mean())
    elif class_labels:
        assert scores["accuracy"] == pytest.approx((output.argmax(1) == y)[kept].mean())
    elif pair.loss.activation or "contrastive" in line:
        chosen = output < 0.75 if "contrastive" in line else output > (0.5 if "sigmoid" in end else 0)
        assert scores["accuracy"] == pytest.approx((chosen == (y > 0.5))[kept].mean())
    else:
        assert scores["accuracy"] is None


def test_several_losses_add_up_by_their_weights(target, tmp_path):
    terms = {"cross_entropy weights=[1, 2, 3]": 1, "dice": 0.5, "(abs(prediction - target))": 2}
    given = "; ".join(f"{line} weight={weight}" for line, weight in terms.items()).replace("]", "] ignore=1")
    pair = Pair(tmp_path, loss_model("softmax", "loss mse"), target, batch=4, class_labels=True, loss=given)
    x, y = pair.samples(4)
    alone = (parse_model(loss_model("softmax", f"loss {line} ignore=1"), "m.net").loss_for(True) for line in terms)
    means = (torch_loss(loss)(pair.twin, torch.from_numpy(x), torch.from_numpy(y)) for loss in alone)
    (total := sum(mean * weight for mean, weight in zip(means, terms.values(), strict=True))).backward()
    loss, gradients = pair.model.gradients(x, y)
    assert_close(loss, total, "the loss")
    assert_close(gradients["conv1.weight"], pair.twin.tensors()["conv1.weight"].grad, "the gradient")


def test_balanced_weights_make_up_for_rare_classes(target, tmp_path):
    end, line, _ = next(row for row in LOSS_ROWS if "balanced" in row[1])
    pair = Pair(tmp_path, loss_model(end, line), target, batch=8, class_labels=True)
    x, y = pair.samples(8)
    y[:5] = 1
    pair.model.fit((x, y), validation=(x, y), epochs=0, progress=False)
    _ignored, *counts = np.bincount(y.ravel())
    class_weights = torch.tensor([1, *np.mean(counts) / counts])
    assert_close(pair.model.gradients(x, y)[0], pair.twin_loss(x, y, class_weights), "the loss")


@pytest.mark.parametrize("line", OPTIMIZER_ROWS)
@pytest.mark.sweep(every=3, of="cuda")
def test_optimizers(line, target, tmp_path):
    text = f"input 5; dense 7 bias=false; batchnorm momentum=0.3; tanh; dense 4 frozen=true; train {{ {line} }}"
    pair = Pair(tmp_path, text, target, batch=6)
    settings = pair.definition.settings
    optimizer = torch_optimizer(settings, pair.twin.parameters())
    for count in (6, 6, 3, 6):
        x, y = pair.samples(count)
        assert_close(pair.model.step(x, y), pair.twin_loss(x, y), "the loss")
        if settings.clip:
            assert torch.nn.utils.clip_grad_norm_(pair.twin.parameters(), settings.clip) > settings.clip
        optimizer.step()
    pair.assert_same_state()


def test_dropout_draws_a_fresh_mask_and_uses_it_in_both_directions(target, tmp_path):
    text = "input 4000; scale 1 learn=true; dropout 0.25; dropout 0.2; train { optimizer sgd lr=0 }"
    model = compiled(tmp_path, text, target, batch=2)
    x, y = np.ones((2, 4000)), np.zeros((2, 4000))
    assert (model.predict(x) == 1).all()

    def survivors():
        """In how many samples each element was kept. One that was adds (1 / 0.6)**2 to the squared error."""
        loss, gradients = model.gradients(x, y)
        counts = gradients["scale1.weight"] * 4000 * 0.6**2
        assert_close(counts, counts.round(), "the kept elements' scale")
        assert_close(loss, counts.sum() / 0.6**2 / 8000, "the forward pass's mask")
        return counts.round().astype(int)

    first = survivors()
    assert np.bincount(first) / 4000 == pytest.approx([0.16, 0.48, 0.36], abs=0.03)
    model.step(x, y)
    assert abs(np.corrcoef(first, survivors())[0, 1]) < 0.06


@pytest.mark.parametrize(("layer", "alike"), [("dropout 0.25 per_channel=true", (2, 3)), ("droppath 0.25", (1, 2, 3))])
def test_whole_channels_or_samples_are_dropped(layer, alike, target, tmp_path):
    model = compiled(tmp_path, f"input 5x2x3; scale 1 learn=true; out: {layer}", target, batch=600)
    x = np.ones((600, 5, 2, 3))
    y = model.state.layer_outputs(x, training=True)["out"]
    assert set(np.unique(y)) == {0, 1 / 0.75} and (y.min(alike) == y.max(alike)).all()
    assert y.mean() == pytest.approx(1, abs=0.08)
    assert ((y.min((1, 2, 3)) < y.max((1, 2, 3))).mean() > 0.5) == (1 not in alike)
    assert_close(model.gradients(x, 0 * x)[1]["scale1.weight"], 2 * (y**2).mean((0, 2, 3)) / 5, "the gradient")


def test_norms_that_correct_a_long_sums_mean(target, tmp_path):
    text = "input 6x19x20; scale 1 learn=true; groupnorm 2; tanh; flatten; layernorm; train { loss mse }"
    pair = Pair(tmp_path, text, target, batch=2)
    x, y = pair.samples(2)
    assert_close(*pair.predictions(x), "the predictions")
    pair.assert_same_gradients(x, y)
