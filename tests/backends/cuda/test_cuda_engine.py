"""Whole models on the CUDA engine, at sizes where blocks must share a reduction."""

import numpy as np
import pytest
import torch

import convgen
from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cuda.emit import units
from convgen.backends.cuda.schedule import programs as schedule
from convgen.check import check
from convgen.graph.training import TRAINING_STEP, TrainingModule
from convgen.language import parse_model
from convgen.runtime.cuda import nvrtc as cuda_compiler
from convgen.runtime.engine import BuildOptions
from tests import emulator
from tests.emulator import build
from tests.oracle import Twin, torch_loss

pytestmark = pytest.mark.usefixtures("gpu")

BRANCHED = """
input 3x9x7
a: conv 6 3 pad=same; batchnorm; relu; dropout 0.25; depthwise 3 pad=1; concat a
maxpool 3 stride=2 pad=1; upsample 2 mode=bilinear; conv 5 3 stride=2; flatten; dense 4; softmax
train { batch 4; optimizer adam lr=0.01; clip 0.5 }
"""


@pytest.fixture
def compiled(tmp_path):
    def compile_text(text, target="cuda", **settings):
        path = tmp_path / "model.net"
        path.write_text(text)
        return convgen.compile(path, target=target, **settings)

    return compile_text


def samples_for(model, count):
    random, definition = np.random.default_rng(0), model.definition
    classes, *pixels = definition.output_shape
    return random.normal(size=(count, *definition.input_shape)), random.integers(0, classes, (count, *pixels))


def request_for(text, batch=4):
    definition = parse_model(text, "model.net")
    return BuildRequest(TrainingModule(definition.network(definition.loss_for(None))), BuildOptions(batch))


def assert_matches_pytorch(model, count):
    x, y = samples_for(model, count)
    twin = Twin(model.definition, model.parameters(), torch.float64)
    wanted = torch_loss(model.definition.loss_for(True))(twin, torch.tensor(x), torch.tensor(y))
    wanted.backward()
    loss, gradients = model.gradients(x, y)
    assert loss == pytest.approx(wanted.item(), rel=1e-12)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, twin.tensors()[name].grad, rtol=1e-9, atol=1e-13, err_msg=name)


@pytest.mark.parametrize(
    "text",
    [
        "input 3x37x41; conv 35 1; batchnorm; tanh; groupnorm 5; global_avgpool; dense 3",
        "input 4x23x19; depthwise 5 pad=2; batchnorm; maxpool 2; batchnorm; deconv 3 3 stride=2; batchnorm",
        "input 5; dense 1100; layernorm; softmax",
    ],
    ids=["samples in parts", "moments after each head", "long rows"],
)
def test_reductions_that_blocks_share(text, compiled, no_megakernels):
    model = compiled(text, batch=3, precision="float64")
    assert_matches_pytorch(model, 3)
    assert_matches_pytorch(model, 2)


@pytest.mark.parametrize("plan", ["direct", "tile", "megakernel"])
def test_moments_survive_a_large_mean(plan, compiled, replanned, monkeypatch):
    monkeypatch.setattr(schedule, "choose", lambda plans: min(plans, key=lambda each: not each.name.startswith(plan)))
    text = "input 1x40x40; conv 1 1 init=dirac; batchnorm momentum=1"
    model = compiled(text, batch=8, optimizer="sgd lr=0", precision="float32")
    x = np.random.default_rng(0).normal(5000, 1, (8, 1, 40, 40)).astype(np.float32)
    model.step(x, np.zeros_like(x))
    assert model.tensors()["batchnorm1.running_var"] == pytest.approx(x.var(dtype=np.float64, ddof=1), rel=1e-4)
    assert model.tensors()["batchnorm1.running_mean"] == pytest.approx(x.mean(dtype=np.float64), abs=2e-3)


def test_training_follows_the_cpu(compiled):
    """The same shuffles, dropout masks and rates, through a short last batch."""
    models = [compiled(BRANCHED, target, precision="float64") for target in ("cpu", "cuda")]
    data = samples_for(models[0], 11)
    wanted, history = (model.fit(data, validation=data, epochs=2, progress=False) for model in models)
    for key in ("loss", "val_loss", "val_accuracy"):
        assert [epoch[key] for epoch in history] == pytest.approx([epoch[key] for epoch in wanted], rel=1e-7)
    np.testing.assert_allclose(*(model.predict(data[0]) for model in models), rtol=1e-7)


def test_the_same_seed_gives_the_same_bits(compiled):
    models = [compiled(BRANCHED), compiled(BRANCHED)]
    x, y = samples_for(models[0], 4)
    models[1].gradients(x, y)  # on the emulator, this turns round the order of its warps and blocks
    for model in models:
        model.step(x, y)
        model.step(x[:3], y[:3])
    np.testing.assert_equal(*(model.tensors() for model in models))


def test_convgen_check_passes():
    """It moves a pool's indices between precisions, so they must be stored as ordinary numbers."""
    report = check(
        parse_model("input 2x7x6; conv 3 2; relu; maxpool 3 stride=2; flatten; dense 2", "x.net"), target="cuda"
    )
    assert report.passed, report


def started(request):
    engine, random = pipeline.load(request, "cuda"), np.random.default_rng(0)
    for variable in request.module.variables:
        engine.write(variable.tensor, variable.to_stored(variable.initial(random)))
    return engine


def test_a_step_in_one_call_equals_its_programs_in_turn_and_leaves_gaps_zero():
    request = request_for(BRANCHED)
    whole, stepwise, module, row = started(request), started(request), request.module, request.interface.step_inputs
    random = np.random.default_rng(1)
    x, y = random.integers(0, 4, (9, 3, 9, 7), np.uint8), random.integers(0, 4, 9)
    order = np.array([8, 3, 3, 0, 5, 1])
    rows = row.pack(dict.fromkeys(row.columns, 0.5) | {"rate": [0.01, 0.02], "noise_key": [1, 2]}, 2)
    metrics = whole.run(TRAINING_STEP, whole.hold({"inputs": x, "targets": y}), rows, order)
    for step, batch in enumerate((order[:4], order[4:])):
        samples = stepwise.hold({"inputs": x[batch], "targets": y[batch]})
        wanted = {name: values[step : step + 1] for name, values in metrics.items()}
        np.testing.assert_equal(stepwise.run(("gradients",), samples, rows[step : step + 1]), wanted)
        stepwise.run(("update",), None, rows[step : step + 1])
    np.testing.assert_equal(*([engine.read(tensor) for tensor in module.state] for engine in (whole, stepwise)))

    for buffer in (module.weights, module.gradients, *module.slots.values()):
        values = whole.read(buffer.tensor)
        assert np.isfinite(values).all()
        for part in buffer.split(values).values():
            part.fill(0)
        assert not values.any()


def test_a_warm_load_lowers_nothing(monkeypatch):
    pipeline.load(request_for("input 3; dense 2"), "cuda")
    monkeypatch.delattr(BuildRequest, "program")
    assert pipeline.load(request_for("input 3; dense 2"), "cuda").description.startswith("cuda (")


def test_a_call_builds_only_the_units_that_it_lacks(compiled, replanned, monkeypatch):
    monkeypatch.setattr(units, "_MOST_CHARACTERS", 15_000)
    built, cubin = [], cuda_compiler.cubin
    monkeypatch.setattr(
        cuda_compiler, "cubin", lambda source, *machine: built.append(source) or cubin(source, *machine)
    )
    model = compiled("input 2x6x6; conv 3 3; relu; flatten; dense 2", batch=3, precision="float64")
    model.predict(samples_for(model, 4)[0])
    assert built and not any("conv1_weight_grad" in source for source in built)
    assert_matches_pytorch(model, 3)
    assert any("conv1_weight_grad" in source for source in built)
    assert len(built) == len(set(built))


def test_too_little_memory_is_a_clear_error():
    request = request_for("input 1x1000x1000; conv 64 1; relu; conv 1 1", batch=4000)
    assert pipeline.memory(request, "cuda") > 1e12
    with pytest.raises(convgen.Error, match=r"too little GPU memory for a batch: [\d,]+ MB needed.*smaller batch"):
        pipeline.load(request, "cuda")


def test_kernels_are_clean_under_the_undefined_behaviour_sanitiser(compiled, monkeypatch, capfd):
    """It sees overflow, misalignment, and indices past a shared array or a table."""
    emulator.install(monkeypatch)
    monkeypatch.setattr(build, "FLAGS", ("-Og", "-fsanitize=undefined"))
    model = compiled(BRANCHED, batch=40)
    assert np.isfinite(model.step(*samples_for(model, 3)))
    assert "runtime error" not in capfd.readouterr().err
