"""Several inputs, outputs and losses: the language, and training from Python."""

import numpy as np
import pytest
import torch

import convgen
from convgen import Error
from convgen.check import check
from convgen.language import parse_model
from convgen.report.summary import summary_lines
from tests.agreement import Pair, assert_close
from tests.oracle import torch_optimizer
from tests.several.toys import PAIRS, PETS, pets, with_gaps
from tests.toys import assert_same_bits, compiled, metrics

HEADS = "input 4; t: dense 4; dense 2; output a; from t; dense 1; output b\n"


def test_the_manuals_example_takes_the_steps_of_pytorch(target, tmp_path):
    pair = Pair(tmp_path, PAIRS.replace("32x32", "5x6"), target, 4, {"same": True, "distance": False})
    optimizer = torch_optimizer(pair.definition.settings, pair.twin.parameters())
    for _ in range(3):
        x, y = pair.samples(4)
        y["same"][0] = y["distance"][1:3] = np.nan
        assert_close(pair.model.step(x, y), pair.twin_loss(x, y), "the loss")
        optimizer.step()
    pair.assert_same_state()
    x, _ = pair.samples(9)
    assert_close(*pair.predictions(x), "the outputs")


def test_vjp_takes_a_gradient_for_each_output(tmp_path):
    pair = Pair(tmp_path, PETS, "cpu", 4)
    x, _ = pair.samples(4)
    outputs, backward = pair.model.vjp(x)
    seeds = {name: pair.generator.normal(size=each.shape) for name, each in outputs.items()}
    for used in (seeds, {"age": seeds["age"]}):
        pair.twin.zero_grad(set_to_none=False)
        expected = pair.twin({name: torch.from_numpy(each) for name, each in x.items()})
        assert_close(outputs, expected, "the outputs")
        sum((expected[name] * torch.from_numpy(seed)).sum() for name, seed in used.items()).backward()
        for name, gradient in backward(used).items():
            assert_close(gradient, pair.twin.tensors()[name].grad, name, floor=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADS + "train { loss mse }", "2:9: the model has several outputs, so `loss` must say"),
        (HEADS + "train { loss mse on=c }", "2:21: the model has no output `c`"),
        (HEADS + "train { loss mse on=a weight=0; loss mse on=b weight=0 }", "2:33: with `weight=0` on every loss"),
        (HEADS + "train { monitor val_accuracy }", "2:17: the model has no metric `val_accuracy`"),
        (HEADS + "train { label x }", "2:9: the model has several outputs"),
        (HEADS + "output A", "2:1: `A` is the name of another input or output"),
        (HEADS + "output val", "2:1: the metrics of `val`"),
        (HEADS + "relu", "2:1: the last layer gives no output"),
        ("a: input 2\nb: input 2; dense 1", "1:4: no output depends on the input `a`"),
        ("a: input 2; b: input 2; add a; output a", "`a` is the name of another"),
        ("a: input 1x4x4; b: input 3x4x4; concat a; train { normalize imagenet }", "but a has 1"),
        ("input 2; dense 1; train { loss (prediction > target) }", "1:32: this loss has no gradient"),
        ("input 2; dense 1; train { loss mse weight=0 }", "1:27: with `weight=0`"),
        ("input 2; dense 1; train { loss (target) }", "1:32: this loss has no `prediction`"),
    ],
)
def test_mistakes_are_located(text, message):
    with pytest.raises(Error) as caught:
        parse_model(text, "m.net")
    assert message in str(caught.value)


def test_output_stays_free_as_a_name():
    for text in ("block output { dense 3 }\ninput 2; output", "let output = 3; input 2; dense output"):
        assert parse_model(text, "m.net").output_shape == (3,)
    text = "let n = 2; block head(name) { dense n; output name }\nt: input 2; head a; from t; head b; from t; output n"
    assert list(parse_model(text, "m.net").outputs) == ["a", "b", "n"]


def test_summary_and_check(tmp_path):
    definition = parse_model(PETS, "m.net", overrides={"augment": "flip; mixup"})
    lines = list(summary_lines(definition))
    assert "Outputs: kind (3, from softmax1), age (1, from dense3)" in lines
    assert not [line for line in lines if "warning" in line]
    assert check(definition, target="cpu").passed


def test_wrong_dicts_are_refused_by_name(tmp_path):
    model, (x, y) = compiled(tmp_path, PETS), pets(4)
    for given, message in (
        ((x["photo"], y), "must be a dict with an array for each of photo, extra"),
        ((x | {"extra": x["extra"][:3]}, y), "photo has 4, extra has 3"),
        ((x | {"extra": x["photo"]}, y), r"the inputs of extra .*have shape \(4, 1, 4, 6\)"),
        ((x, {"kind": y["kind"]}), "the labels lack age"),
        ((x, y | {"ages": 1}), "unknown key 'ages'"),
        ((x, y | {"kind": y["kind"] + 5}), "the labels of kind.* must be whole numbers from 0 to 2"),
    ):
        for call in (model.step, lambda *pair: model.fit(pair)):
            with pytest.raises(Error, match=message):
                call(*given)


def test_an_output_with_no_weights_of_its_own_needs_no_targets(tmp_path):
    model = compiled(tmp_path, "input 2; dense 4; output embedding; dense 1; output value", threads=1)
    x = np.ones((3, 2))
    assert model.step(x, {"value": x[:, 0]}) > 0
    assert {name: each.shape for name, each in model.predict(x).items()} == {"embedding": (3, 4), "value": (3, 1)}


def test_fit_learns_each_output_from_the_labels_that_it_has(tmp_path):
    model, (x, y), test = compiled(tmp_path, PETS, threads=1, monitor="val_age_mae"), pets(240), pets(30, 1)
    last = model.fit((x, with_gaps(y)), validation=test, epochs=8, out=tmp_path / "run", progress=False)[-1]
    assert last["val_kind_accuracy"] == 1 and last["val_age_mae"] < 0.25
    assert last["val_loss"] == pytest.approx(last["val_kind_loss"] + last["val_age_loss"])
    loaded = convgen.load(tmp_path / "run", threads=1)
    assert loaded.evaluate(test)["age_loss"] == pytest.approx(last["val_age_loss"])
    assert_same_bits(loaded.predict(test[0]), model.predict(test[0]))
    batches = [tuple({name: each[at : at + 8] for name, each in side.items()} for side in (x, y)) for at in (0, 8)]
    assert loaded.fit(batches, validation=batches, epochs=1, progress=False)[0]["val_kind_accuracy"] == 1


def test_a_resumed_run_has_the_same_bits(target, tmp_path):
    options = {"ema": 0.9, "accumulate": 2, "augment": "shift 1; keep_targets; mixup; cutmix", "threads": 1}
    (x, y), runs = pets(20), [tmp_path / "whole", tmp_path / "paused"]
    fit = {"data": (x, with_gaps(y)), "validation": pets(8, 1), "progress": False}
    whole, paused = (compiled(tmp_path, PETS, target, **options) for _ in runs)
    whole.fit(**fit, out=runs[0])
    with paused.trainer(**fit, out=runs[1]) as trainer:
        for epoch in trainer.epochs():
            trainer.run(trainer.shuffled()[: 8 if epoch == 2 else None])
            if epoch == 2:
                break
            trainer.finish_epoch()
    resumed = compiled(tmp_path, PETS, target, **options)
    resumed.fit(**fit, out=runs[1], resume=True)
    assert_same_bits(resumed.tensors(), whole.tensors())
    assert metrics(runs[0], timed=False) == metrics(runs[1], timed=False)


def test_inputs_of_a_shared_block_learn_one_scaling(tmp_path):
    model, random = compiled(tmp_path, PAIRS.replace("32x32", "5x6"), threads=1), np.random.default_rng(0)
    x = {"left": random.normal(0, 1, (8, 3, 5, 6)), "right": random.normal(9, 2, (8, 3, 5, 6))}
    model.fit((x, {"same": np.arange(8) % 2, "distance": np.ones(8)}), epochs=0, progress=False)
    both, tensors = np.concatenate([*x.values()]), model.tensors()
    for name in x:
        np.testing.assert_allclose(tensors[f"{name}.mean"], both.mean(axis=(0, 2, 3)), rtol=1e-6)
        np.testing.assert_allclose(tensors[f"{name}.std"], both.std(axis=(0, 2, 3)), rtol=1e-6)


def test_images_and_their_targets_are_augmented_together(tmp_path):
    """Each output repeats an input, and its targets are that input, so any loss means that they moved apart."""
    text = "a: input 1x4x6; scale 1 learn=true; output first; b: input 2x4x6; scale 1 learn=true; output second"
    model = compiled(tmp_path, text, threads=1, normalize="none", augment="flip both; shift 2; cutmix", optimizer="sgd")
    a, b = np.split(np.random.default_rng(0).normal(size=(64, 3, 4, 6)), [1], axis=1)
    assert model.fit(({"a": a, "b": b}, {"first": a, "second": b}), epochs=1, progress=False)[0]["loss"] < 1e-12


@pytest.mark.parametrize("head", ["dense 3", "fc: dense 3"])
def test_two_heads_are_fine_tuned_on_a_frozen_backbone(head, tmp_path):
    start, end = "input 1x4x6; first: conv 16 3; early: relu\n", "second: conv 32 2; relu; flatten\n"
    backbone = compiled(tmp_path / "old", f"{start}{end}fc: dense 7", normalize="mean=80 std=60")
    backbone.save(tmp_path / "backbone.safetensors")
    text = f"{start}global_avgpool; side: dense 1; output level\nfrom early; {end}{head}; softmax; output kind\n"
    model = compiled(tmp_path, text + 'train { weights "backbone.safetensors"; freeze; optimizer adam lr=0.03 }')
    x, y = pets(96)
    y = {"kind": with_gaps(y)["kind"], "level": x["photo"].mean(axis=(1, 2, 3)) / 80}
    model.fit((x["photo"], y), progress=False)
    scores, old, new = model.evaluate((x["photo"], y)), backbone.tensors(), model.tensors()
    assert scores["kind_accuracy"] == 1 and scores["level_loss"] < 0.05
    assert all((new[name] == old[name]).all() for name in ("input.mean", "first.weight", "second.weight"))
