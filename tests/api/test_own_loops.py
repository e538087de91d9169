"""Losses, rates and batches that come from the caller."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import convgen
from tests.agreement import Pair, assert_close
from tests.toys import LINEAR, assert_same_bits, compiled, points

NORMED = "input 5; dense 7 bias=false; batchnorm; tanh; dense 3; train { optimizer adam; clip 0.5 }"


def test_a_triplet_loss_in_pytorch_trains_through_vjp_and_apply(target, tmp_path):
    pair = Pair(tmp_path, NORMED, target, batch=4)
    optimizer = torch.optim.Adam(pair.twin.train().parameters())
    for rate in (0.1, 0.03, 0.2):
        batches = [pair.samples(4)[0] for _ in range(3)]
        outputs, backwards = zip(*map(pair.model.vjp, batches), strict=True)
        leaves = [torch.tensor(each, requires_grad=True) for each in outputs]
        torch.nn.functional.triplet_margin_loss(*leaves).backward()
        parts = [backward(leaf.grad) for backward, leaf in zip(backwards, leaves, strict=True)]
        gradients = {name: sum(part[name] for part in parts) for name in pair.model.parameters()}
        gradients["dense2.bias"] *= 0  # it cancels, and Adam would follow the rounding errors
        pair.model.apply(gradients, lr=rate)

        optimizer.zero_grad()
        torch.nn.functional.triplet_margin_loss(*(pair.twin(torch.from_numpy(x)) for x in batches)).backward()
        pair.twin.tensors()["dense2.bias"].grad *= 0
        torch.nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    pair.assert_same_state()
    with pytest.raises(convgen.Error, match="weights have changed"):
        backwards[0](outputs[0])


def test_each_vjp_has_its_own_dropout_mask_in_both_directions(tmp_path):
    model, x = compiled(tmp_path, "input 200; scale 1 learn=true; dropout 0.5"), np.ones((1, 200))
    (first, backward), (second, _) = model.vjp(x), model.vjp(x)
    assert (first != second).any()
    assert (backward(x)["scale1.weight"] == first[0]).all()


def test_a_rate_for_each_step(tmp_path):
    model, x = compiled(tmp_path, "input 1; scale 0 learn=true; train { optimizer sgd lr=0.25 }"), np.ones((1, 1))
    for rate, weight in ((0.125, 0.25), (0, 0.25), (None, 0.625)):
        model.step(x, x, lr=rate)
        assert model.parameters()["scale1.weight"] == weight


def test_bad_arguments_change_nothing(tmp_path):
    model = compiled(tmp_path, NORMED)
    before, ones = model.tensors(), {name: np.ones_like(each) for name, each in model.parameters().items()}
    for gradients, rate, words in [
        (ones, -1, "lr must be"),
        ({"dense1.weight": ones["dense1.weight"]}, 1, "lack batchnorm1.bias"),
        (ones | {"other": 1}, 1, "unknown other"),
        (ones | {"dense2.bias": [1, 2]}, 1, r"must have \(3,\)"),
        (ones | {"dense2.bias": [1, 2, np.nan]}, 1, "must be finite"),
    ]:
        with pytest.raises(convgen.Error, match=words):
            model.apply(gradients, rate)
    assert_same_bits(model.tensors(), before)


def test_fit_takes_a_step_for_each_batch_of_a_data_loader(tmp_path):
    x = torch.randn(22, 5, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=8)
    text = "input 5; dense 3; train { batch 8; normalize none; optimizer sgd 0.5; schedule linear }"
    fitted, stepped = compiled(tmp_path, text), compiled(tmp_path, text)
    history = fitted.fit(loader, validation=loader, epochs=2, out=tmp_path / "run", progress=False)
    for step, batch in enumerate([*loader, *loader]):
        stepped.step(*batch, lr=0.5 * (1 - step / 6))
    assert_same_bits(convgen.load(tmp_path / "run").tensors(), stepped.tensors())
    assert history[1]["val_loss"] == pytest.approx(stepped.evaluate((x, x[:, :3].argmax(1)))["loss"])

    batches, model = list(loader), compiled(tmp_path, text, schedule="constant", normalize="auto")
    assert len(model.fit(iter(batches))) == 1
    assert_close(model.tensors()["input.mean"].round(4), x.double().mean(0).float().numpy().round(4), "the scaling")
    for data, options, words in [
        (iter(batches), {"epochs": 2}, "lasts for one epoch"),
        (DataLoader(loader.dataset, batch_size=9), {}, "Compile with batch=9"),
        (iter([]), {}, "no batches"),
        (iter([x]), {}, "must be a pair"),
    ]:
        with pytest.raises(convgen.Error, match=words):
            model.fit(data, progress=False, **options)


def test_no_score_counts_a_sample_of_an_iterable(tmp_path, monkeypatch):
    monkeypatch.setattr("convgen.training.batches._SAMPLES_KEPT", 4)
    model, (x, y) = compiled(tmp_path, LINEAR), points(20)
    model.fit([(x[at : at + 4], y[at : at + 4]) for at in range(0, 16, 4)], out=tmp_path / "run", progress=False)
    np.savez(tmp_path / "all.npz", x=x, y=y)
    for each in (model, convgen.load(tmp_path / "run")):
        assert each.evaluate(tmp_path / "all.npz") == model.evaluate((x[16:], y[16:]))
