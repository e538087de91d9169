"""What the CPU schedule keeps, repeats and reuses."""

import pytest

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu import machine, toolchain
from convgen.backends.cpu.emit.function import FunctionTable
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule import bands
from convgen.backends.cpu.schedule.memory import assign_memory
from convgen.backends.cpu.schedule.regions import schedule
from convgen.graph.training import TrainingModule
from convgen.language import parse_model
from convgen.profiling import profile
from convgen.runtime.engine import BuildOptions
from tests.agreement import Pair, assert_close

NORMALISED = "input 16x12x12; repeat {} {{ conv 16 3 pad=same bias=false; batchnorm; {} }}; global_avgpool; dense 4"
BRANCHING = """
input 3x20x18
conv 24 3 pad=same; relu; maxpool 2
skip: conv 24 3 pad=same bias=false; batchnorm; relu
depthwise 3 pad=same; batchnorm; relu
conv 24 1; add skip; relu
flatten; dense 33; relu; dense 5; softmax
train { optimizer sgd lr=0.1 }
"""


def network(text):
    definition = parse_model(text, "model.net")
    return definition.network(definition.loss_for(None))


def gradients_program(text):
    return BuildRequest(TrainingModule(network(text)), BuildOptions(1)).program("gradients")


def test_without_batch_norm_samples_meet_no_barrier():
    setup = Setup(machine.AVX2, BuildOptions(batch=16, threads=2))
    text = "input 1x16x16; conv 8 3; relu; maxpool 2; conv 8 3; relu; flatten; dense 10; softmax"
    plan = schedule(gradients_program(text), setup)
    assert sum(bool(region.loops) for region in plan.regions) == 1


@pytest.mark.parametrize("activation", ["relu", "silu", "hardswish", "relu6", "gelu"])
def test_a_normalised_layer_keeps_one_tensor_for_the_backward_pass(activation):
    setup = Setup(machine.AVX2, BuildOptions(batch=64, threads=2))
    shallow, deep = (
        assign_memory(schedule(gradients_program(NORMALISED.format(depth, activation)), setup), setup).arena_size
        for depth in (4, 8)
    )
    assert (deep - shallow) / 4 == pytest.approx(64 * 16 * 12 * 12 * 4, rel=0.05)


@pytest.mark.parametrize(("shape", "batch"), [("19x9x11", 3), ("19x23", 2), ("5x4x6x5", 2), ("19x9x11", 1)])
def test_one_loop_gives_both_gradients_of_a_small_depthwise_kernel(shape, batch, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "machine", machine.NEON)
    size = 2 if shape.count("x") == 3 else 3
    text = f"""input {shape}; conv 19 1; batchnorm; silu; depthwise {size} pad=same dilation=2; batchnorm; relu
        depthwise {size} stride=2 pad=1; tanh; depthwise 2 pad=1; conv 3 1"""
    jobs = schedule(gradients_program(text), Setup(machine.NEON, BuildOptions(batch, 2))).jobs
    assert sum("It also sums the weights' gradient." in job.comments for job in jobs) == 3
    pair = Pair(tmp_path, text, "cpu", batch=batch)
    pair.assert_same_gradients(*pair.samples(batch))


@pytest.mark.parametrize("count", [1, 3, 9], ids="{} samples".format)
def test_predictions_follow_the_weights(count, tmp_path):
    """Packed weights outlive a prediction, so whatever changes weights, or reuses their memory, must say so."""
    pair = Pair(tmp_path, BRANCHING, "cpu", batch=4, class_labels=True)
    x, y = pair.samples(9)
    original = pair.model.tensors()
    changes = [
        lambda: None,
        lambda: pair.model.gradients(x[:4], y[:4]),
        lambda: pair.model.evaluate((x, y)),
        lambda: pair.model.step(x[:4], y[:4]),
        lambda: pair.model.load(original),
    ]
    for change in changes:
        change()
        for name, tensor in pair.twin.tensors().items():
            tensor.data.numpy()[...] = pair.model.tensors()[name]
        for _ in range(2):
            assert_close(*pair.predictions(x[:count]), "the output")


@pytest.mark.parametrize(("batch", "l1_bytes"), [(7, 1 << 10), (1, 32 << 10)])
@pytest.mark.sweep(every=3)
def test_tiny_caches_change_no_result(batch, l1_bytes, tmp_path, monkeypatch):
    """Bands, chunks, blocks and fetching ahead then all come into play at small sizes."""
    tiny = machine.Machine("tiny", 32, 16, l1_bytes=l1_bytes, l2_bytes=8 << 10)
    monkeypatch.setattr(toolchain.Toolchain, "machine", tiny)
    pair = Pair(tmp_path, BRANCHING, "cpu", batch=batch, class_labels=True)
    x, y = pair.samples(batch)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x, y)


@pytest.mark.parametrize(("batch", "threads"), [(5, 2), (9, 3)])
def test_pointwise_layers_go_band_by_band(batch, threads, tmp_path, monkeypatch):
    tiny = machine.Machine("tiny", 32, 16, l1_bytes=4 << 10, l2_bytes=32 << 10)
    monkeypatch.setattr(toolchain.Toolchain, "machine", tiny)
    text = """input 3x23x26; conv 12 3 pad=1; batchnorm; skip: relu; conv 22 1; batchnorm; silu; conv 12 1; layernorm
        add skip; conv 8 1 groups=2; tanh; conv 9 3 stride=2; conv 7 1"""
    plan = schedule(gradients_program(text), Setup(tiny, BuildOptions(batch, threads, "float64")))
    assert {job.algorithm for job in plan.jobs if job.band} >= {"map", "reduction", "GEMM", "direct"}
    assert any(region.splits_odd_sample for region in plan.regions) == (threads == 2)
    pair = Pair(tmp_path, text, "cpu", batch=batch, threads=threads)
    x, y = pair.samples(batch)
    assert_close(*pair.predictions(x), "the output")
    for count in (batch, batch - 1, 1):
        pair.assert_same_gradients(x[:count], y[:count])


@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (3, 2), (2, 3)])
def test_threads_share_the_sums_over_one_samples_pixels(batch, threads, tmp_path):
    text = "input 3x34x45; conv 6 1; wide: groupnorm 2; global_avgpool; sigmoid; mul wide; global_avgpool"
    pair = Pair(tmp_path, text, "cpu", batch=batch, threads=threads)
    x, y = pair.samples(batch)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x, y)


@pytest.mark.parametrize(("batch", "l2_bytes"), [(1, 512 << 10), (3, 8 << 10), (4, 32 << 10)])
def test_blocks_of_pixels_go_through_every_panel(batch, l2_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "machine", machine.Machine("tiny", 16, 16, 2, 2 << 10, l2_bytes))
    monkeypatch.setattr(bands, "_band", lambda *_: 0)  # which would take the place of a GEMM's blocks
    text = "input 3x29x31; conv 21 2 stride=2; conv 18 1; batchnorm; conv 6 1 groups=3; conv 22 2 stride=2 groups=2"
    pair = Pair(tmp_path, text, "cpu", batch=batch)
    setup = Setup(toolchain.find_toolchain().machine, BuildOptions(batch, 2, "float64"))
    jobs = schedule(gradients_program(text), setup).jobs
    table = FunctionTable(setup)
    functions = [table.function(job) for job in jobs]
    for function in functions:
        for name, arguments in function.context.items():
            arguments.add(name)
    assert {each.job.algorithm for each in functions if "for all panels" in each.body} == {"direct", "GEMM"}
    x, y = pair.samples(batch)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x, y)


def test_profile_names_kernels_algorithms_and_peaks(monkeypatch):
    monkeypatch.setattr("convgen.profiling._MIN_SHARE", 0)  # so that no timing decides which rows there are
    report = profile(
        parse_model(NORMALISED.format(2, "relu"), "model.net"), BuildOptions(batch=8, threads=2), seconds=0
    )
    contractions = [line for line in report.splitlines() if "conv2_" in line and "GFLOP/s" in line]
    assert len(contractions) == 3
    assert all("Winograd" in line and line.endswith("% FMA") for line in contractions)
