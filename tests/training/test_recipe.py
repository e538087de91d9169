"""Weight averaging, accumulation, rates by layer, mixing and `monitor`."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import convgen
from convgen.check import check
from convgen.report.scores import best_epoch
from convgen.state.step_inputs import RandomStream
from tests.agreement import Pair, assert_close
from tests.toys import CLASSIFIER, assert_same_bits, compiled, pictures

RECIPE = """
block body { dense 7 bias=false lr_scale=0.5; batchnorm; tanh }
input 5; body lr_scale=0.2; dense 4
train { optimizer adamw lr=0.05 weight_decay=0.3 decay=kernels; ema 0.7; accumulate 2; clip 0.1 }
"""


def test_the_whole_recipe_matches_pytorch(target, tmp_path):
    pair = Pair(tmp_path, RECIPE, target, batch=6)
    scales = {"body1.dense1": 0.1, "body1.batchnorm1": 0.2, "dense1": 1}
    groups = [
        {"params": [each], "lr": 0.05 * scales[name.rpartition(".")[0]], "weight_decay": 0.3 * (each.ndim > 1)}
        for name, each in pair.twin.tensors().items()
        if each.requires_grad
    ]
    optimizer, average = torch.optim.AdamW(groups), AveragedModel(pair.twin, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for step in range(1, 9):
        x, y = pair.samples(6)
        loss = F.mse_loss(pair.twin.train()(torch.from_numpy(x)), torch.from_numpy(y))
        assert_close(pair.model.step(x, y), loss, "the loss")
        (loss / 2).backward()
        if step % 2 == 0:
            assert torch.nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(pair.twin)
    pair.twin = average.module
    pair.assert_same_state()
    assert_close(*pair.predictions(x), "the output")


@pytest.mark.parametrize(
    ("line", "end"), [("mixup 1", "flatten; dense 3"), ("cutmix", "conv 3 5x6"), ("cutmix", "conv 3 1")]
)
def test_mixing_is_training_on_mixed_samples_with_soft_targets(line, end, target, tmp_path):
    text = f"input 2x5x6; {end}; train {{ normalize none; optimizer sgd lr=0; augment {line} }}"
    pair = Pair(tmp_path, text, target, batch=4, class_labels=True)
    (x, y), state, shares = pair.samples(4), pair.model.state, []
    with pair.model.trainer((x, y), progress=False) as trainer:
        for step, _ in enumerate(trainer.epochs()):
            drawn = state.augmenter.mixing_inputs(state.random(RandomStream.MIXING, step))
            rows, columns = (
                (drawn[f"first_{axis}"] < centres) & (centres < drawn[f"last_{axis}"])
                for axis, centres in (("row", np.arange(5) - 2), ("column", np.arange(6) - 2.5))
            )
            other = np.outer(rows, columns) + drawn["blend"]
            shares.append(other.mean())
            one_hot, share = np.moveaxis(np.eye(3)[y], -1, 1), other if y[0].size > 1 else other.mean()
            inputs, targets = x + (x[::-1] - x) * other, one_hot + (one_hot[::-1] - one_hot) * share
            assert_close(trainer.run(np.arange(4)).loss, pair.twin_loss(inputs, targets), "the loss")
    assert len(set(shares)) > 3
    pair.assert_same_gradients(x, y)  # which mixes nothing


def test_a_run_with_the_recipe_resumes_to_the_same_bits_and_passes_the_check(tmp_path):
    recipe = {"ema": "0.9 warmup=true", "accumulate": 3, "augment": "mixup; cutmix; flip", "monitor": "val_loss"}
    whole, paused = (compiled(tmp_path, CLASSIFIER, **recipe) for _ in range(2))
    data = {"data": pictures(40), "validation": pictures(9, 1), "epochs": 3, "progress": False}
    whole.fit(**data)
    paused.fit(**data, out=tmp_path / "run", stop_after=1)
    resumed = compiled(tmp_path, CLASSIFIER, **recipe)
    resumed.fit(**data, out=tmp_path / "run", resume=True)
    assert_same_bits(whole.tensors(), convgen.load(tmp_path / "run").tensors())
    assert check(whole.definition, target="cpu").passed
    with pytest.raises(convgen.Error, match="cannot train with `augment mixup`"):
        whole.export(tmp_path / "c", train=True)


def test_patience_follows_the_monitored_metric(tmp_path):
    x = np.linspace(-1, 1, 32)[:, None]
    text = "input 1; dense 1 init=zeros; train { patience 2; optimizer sgd 0.05 }"
    data = {"data": (x, x), "validation": (x, -x), "epochs": 6, "progress": False}
    assert [len(compiled(tmp_path, text, monitor=name).fit(**data)) for name in (None, "loss")] == [3, 6]
    with pytest.raises(convgen.Error, match="It has loss, val_loss, val_mae"):
        compiled(tmp_path, text, monitor="val_accuracy").fit(**data)


def test_validation_waits_for_every_third_epoch_and_the_last(tmp_path):
    """The training loss is lower than any validation loss, and still no epoch without validation is the best."""
    x, text = np.linspace(-1, 1, 32)[:, None], "input 1; dense 1 init=zeros; train { optimizer sgd 0.05 }"
    data = {"data": (x, x), "validation": (x, -x), "epochs": 7, "progress": False, "out": tmp_path / "run"}
    compiled(tmp_path, text, validate_every=3).fit(**data, stop_after=4)
    compiled(tmp_path, text, validate_every=3).fit(**data, resume=True)
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines if "val_loss" in line] == [3, 4, 6, 7]
    assert best_epoch(lines)["epoch"] == 3
    assert len(compiled(tmp_path, text, validate_every=3, patience=1).fit(**data | {"out": None})) == 6
    with pytest.raises(convgen.Error, match="needs each epoch's validation loss"):
        compiled(tmp_path, text, validate_every=3, schedule="plateau")


def test_alternating_flips_go_through_each_mirror_image_in_turn(target, tmp_path):
    text = "input 1x2x3; flatten; dense 2; train { normalize none; optimizer sgd 0; augment flip both alternate=true }"
    pair = Pair(tmp_path, text, target, batch=4, class_labels=True)
    x, y = pair.samples(4)
    with pair.model.trainer((x, y), epochs=5, progress=False) as trainer:
        for _, axes in zip(trainer.epochs(), [(), 3, 2, (2, 3), ()], strict=True):
            assert_close(trainer.run(np.arange(4)).loss, pair.twin_loss(np.flip(x, axes).copy(), y), "the loss")
            trainer.finish_epoch()
    pair.assert_same_gradients(x, y)
    with pytest.raises(convgen.Error, match="counts no epochs"):
        pair.model.export(tmp_path / "c", train=True)


def test_identity_passes_the_input_through_and_leaves_no_filter_at_zero(tmp_path):
    weight = compiled(tmp_path, "input 4x5x5; conv 6 3 groups=2 init=identity").tensors()["conv1.weight"]
    dirac = torch.nn.init.dirac_(torch.empty(6, 2, 3, 3), groups=2).numpy()
    np.testing.assert_array_equal(weight[[0, 1, 3, 4]], dirac[[0, 1, 3, 4]])
    assert 0 < np.abs(weight[[2, 5]]).min() < np.abs(weight[[2, 5]]).max() < 18**-0.5
