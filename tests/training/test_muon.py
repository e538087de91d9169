"""Muon, against PyTorch's, and the matrix products that it is made of."""

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import convgen
from convgen.graph.training import TRAINING_STEP
from tests import agreement
from tests.agreement import Pair, assert_close
from tests.oracle import MuonWithAdamW, torch_optimizer
from tests.toys import CLASSIFIER, LINEAR, assert_same_bits, compiled, pictures, points

# Its kernels are wide, tall, square and a single row, as matrices.
EVERY_SHAPE = "input 2x5x5; conv 36 2; tanh; depthwise 2; deconv 9 2 groups=3; global_avgpool; dense 9; tanh; dense 1"


def test_kernels_of_every_shape_match_pytorch(target, tmp_path):
    pair = Pair(tmp_path, f"{EVERY_SHAPE}; train {{ optimizer muon 0.05 adamw_lr=0.01 }}", target, batch=4)
    optimizer = torch_optimizer(pair.definition.settings, pair.twin.parameters())
    for count in (4, 3):
        x, y = pair.samples(count)
        assert_close(pair.model.step(x, y), pair.twin_loss(x, y), "the loss")
        optimizer.step()
    pair.assert_same_state()


def test_it_accumulates_clips_averages_and_scales_rates(target, tmp_path):
    recipe = "optimizer muon 0.05 ns_steps=2 unit_norm=true; ema 0.7; accumulate 2; clip 0.01"
    pair = Pair(tmp_path, f"input 5; dense 7 lr_scale=0.5; tanh; dense 4; train {{ {recipe} }}", target, batch=6)
    parameters, arguments = list(pair.twin.parameters()), pair.definition.settings.optimizer.arguments
    optimizers = MuonWithAdamW(parameters[:2], **arguments | {"lr": 0.025}), MuonWithAdamW(parameters[2:], **arguments)
    average = AveragedModel(pair.twin, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for _ in range(3):
        x, y = pair.samples(12)
        for half in (slice(6), slice(6, None)):
            pair.model.step(x[half], y[half])
        pair.twin_loss(x, y)
        assert torch.nn.utils.clip_grad_norm_(parameters, 0.01) > 0.01
        for optimizer in optimizers:
            optimizer.step()
        average.update_parameters(pair.twin)
    pair.twin = average.module
    pair.assert_same_state()


@pytest.mark.parametrize("threads", [1, 5])
def test_a_gradient_of_low_rank_is_orthogonalised_closely_in_16_bit_training(threads, tmp_path):
    """The Gram matrix's rounding errors are all that fills its null space, and each step magnifies them."""
    text = "input 700; dense 80 bias=false init=zeros; train { optimizer muon 1 }"
    model = agreement.compiled(tmp_path, text, "cpu", precision="bfloat16", threads=threads)
    random = np.random.default_rng(0)
    gradient = (random.normal(size=(80, 20)) * 0.7 ** np.arange(20)) @ random.normal(size=(20, 700))
    model.apply({"dense1.weight": gradient})
    expected = torch.zeros(80, 700, dtype=torch.float64, requires_grad=True)
    expected.grad = torch.from_numpy(gradient)
    torch_optimizer(model.definition.settings, [expected]).step()
    error = model.tensors()["dense1.weight"] - expected.detach().numpy()
    assert np.linalg.norm(error, 2) < 1e-3  # the singular values are about 1


def test_steps_that_only_accumulate_skip_the_update_and_change_no_bit(tmp_path, monkeypatch):
    def fitted():
        model = compiled(tmp_path, LINEAR, optimizer="muon 0.02 ns_steps=1", accumulate=3)
        return model.fit(points(18), epochs=2, progress=False)[-1]["loss"], model.tensors(), model.state.module

    loss, tensors, module = fitted()
    assert [module.programs_at(step)[-1] for step in range(3)] == ["accumulate", "accumulate", "update"]
    monkeypatch.setattr(type(module), "programs_at", lambda *_: TRAINING_STEP)
    np.testing.assert_equal(fitted()[:2], (loss, tensors))


def test_a_run_resumes_to_the_same_bits_but_not_with_adamw(tmp_path):
    whole, paused, resumed = (compiled(tmp_path, CLASSIFIER, optimizer="muon 0.02 ns_steps=1") for _ in range(3))
    data = {"data": pictures(40), "validation": pictures(9, 1), "epochs": 2, "progress": False}
    whole.fit(**data)
    paused.fit(**data, out=tmp_path / "run", stop_after=1)
    with pytest.raises(convgen.Error, match="its `optimizer` was"):
        compiled(tmp_path, CLASSIFIER, optimizer="adamw").fit(**data, out=tmp_path / "run", resume=True)
    resumed.fit(**data, out=tmp_path / "run", resume=True)
    assert_same_bits(whole.tensors(), resumed.tensors())
