"""How many threads divide a network, and that no division or theft of work changes a result."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu import toolchain
from convgen.backends.cpu.kernels import sharing
from convgen.backends.cpu.kernels.job import PartialSums, PerShare, is_batched
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.backends.cpu.library import plan_library
from convgen.backends.cpu.machine import AVX512, Setup
from convgen.graph.training import TRAINING_STEP, TrainingModule
from convgen.language import read_model
from convgen.runtime.cpu_engine import Library
from convgen.runtime.engine import BuildOptions
from tests.agreement import Pair, assert_close
from tests.backends.cpu.test_cpu_plans import GEOMETRIES, SHAPES, SPARSE_SHAPES, WINOGRAD_SHAPES, force_plans
from tests.backends.cpu.test_generated_files import c_files
from tests.contractions import check_contractions
from tests.portability.builds import needs, run
from tests.toys import assert_same_bits, compiled

MODELS = Path(convgen.__file__).parent.parent / "models"
MIXED = """
input 3x18x20
conv 40 3 pad=same bias=false; batchnorm; relu; maxpool 2
skip: conv 40 3 pad=same bias=false; batchnorm; relu
depthwise 3 pad=same; groupnorm 2
conv 72 1; batchnorm; concat skip
conv 24 3 stride=2 pad=1; relu
flatten; dense 33; relu; dense 5; softmax
train { optimizer sgd lr=0.01 momentum=0.9; clip 1 }
"""


@pytest.fixture
def free_threads(monkeypatch, tmp_path):
    """Barriers and shares cost next to nothing, so small networks are divided as large ones are."""
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CFLAGS", "-O1")
    monkeypatch.setattr("convgen.backends.cpu.library.useful_threads", lambda _, setup: setup.options.threads)
    monkeypatch.setattr(sharing, "barrier_cycles", lambda _: 0)
    monkeypatch.setattr(sharing, "_SHARE_PAYBACK", 1e-9)


@cache
def planned(name, threads, batch=None):
    """The gradients' program."""
    definition = read_model(MODELS / f"{name}.net")
    options = BuildOptions(batch or definition.settings.batch, threads)
    request = BuildRequest(TrainingModule(definition.network(definition.loss_for(None))), options)
    return plan_library(request, Library(TRAINING_STEP), Setup(AVX512, options))[0]


@pytest.mark.usefixtures("free_threads")
@pytest.mark.parametrize(("batch", "threads"), [(72, 24), (7, 24), (70, 64), (7, 2)])
@pytest.mark.sweep(every=6)
def test_many_threads_agree_with_pytorch(batch, threads, tmp_path):
    pair = Pair(tmp_path, MIXED, "cpu", batch=batch, class_labels=True, threads=threads)
    x, y = pair.samples(batch)
    for count in (batch, 1):
        assert_close(*pair.predictions(x[:count]), "the output")
    for count in (batch, 2):  # a short batch leaves most shares empty
        pair.assert_same_gradients(x[:count], y[:count])


@pytest.mark.usefixtures("free_threads")
@pytest.mark.parametrize("family", [None, WinogradPlan], ids=["exact", "Winograd"])
@pytest.mark.parametrize(("batch", "threads"), [(5, 24), (12, 3), (3, 2)])
@pytest.mark.sweep(every=6)
def test_geometries_in_shares(batch, threads, family, monkeypatch):
    force_plans(monkeypatch, family=family)
    cases = WINOGRAD_SHAPES if family else GEOMETRIES + SHAPES + SPARSE_SHAPES
    check_contractions(cases, "cpu", BuildOptions(batch, threads), rounded=bool(family))


@pytest.mark.usefixtures("free_threads")
@pytest.mark.parametrize(("batch", "threads"), [(72, 24), (8, 64)])
@pytest.mark.sweep(every=2)
def test_stealing_changes_no_bit(batch, threads, tmp_path, monkeypatch):
    """The second build steals nothing. In the first, threads that outnumber the cores steal in ever other orders."""
    random, build = np.random.default_rng(0), toolchain.Toolchain.build
    x, y = random.standard_normal((batch, 3, 18, 20), np.float32), random.integers(5, size=batch)

    def trained():
        model = compiled(tmp_path, MIXED, threads=threads, batch=batch)
        for step in range(6):
            model.step(x[step % 2 :], y[step % 2 :])
        return model.tensors()

    def without_stealing(self, source):
        assert "FOR_SHARES" in source.programs
        own_only = source.threads.replace("owner = (owner + 1) % THREADS;", "")
        assert own_only != source.threads
        return build(self, replace(source, threads=own_only))

    stolen = trained()
    monkeypatch.setattr(toolchain.Toolchain, "build", without_stealing)
    assert_same_bits(stolen, trained())


def test_a_models_libraries_may_take_different_numbers_of_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    counts = iter([3, 6, 5])
    monkeypatch.setattr("convgen.backends.cpu.library.useful_threads", lambda *_: next(counts))
    pair = Pair(tmp_path, "input 3x8x8; conv 8 3; relu; flatten; dense 3", "cpu", batch=8, threads=8)
    x, y = pair.samples(8)
    for _ in range(2):
        assert_close(*pair.predictions(x), "the output")
        pair.assert_same_gradients(x, y)
    assert not list(counts)


def test_no_library_keeps_a_workspace_that_a_later_one_outgrew(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    counts = iter([1, 2])
    monkeypatch.setattr("convgen.backends.cpu.library.useful_threads", lambda *_: next(counts))
    model = compiled(tmp_path, "input 3x8x8; conv 8 3; relu; flatten; dense 3; softmax", threads=2, batch=8)
    x, pool = np.ones((8, 3, 8, 8), np.float32), model.state.engine()._pools[0]
    model.predict(x)
    outgrown = pool._workspace
    model.step(x, np.arange(8) % 3)
    assert pool._workspace is not outgrown
    outgrown[:] = 0
    model.predict(x)
    assert not outgrown.any()


def test_small_networks_take_fewer_threads():
    taken = [planned("lenet", threads).setup.options.threads for threads in (1, 2, 8, 24, 64, 1024)]
    assert taken[:2] == [1, 2]
    assert taken == sorted(taken)
    assert taken[-1] == taken[-2] <= 32
    assert planned("resnet18", 64).setup.options.threads == 64


def test_only_long_kernels_leave_the_sample_loops():
    whole = {job.name: job.whole_batch for job in planned("resnet18", 24).schedule.jobs if is_batched(job)}
    assert whole["conv1_forward"]
    assert not whole["compute_loss_max"]


def test_threads_split_batch_norms_channels_within_one_region():
    (region,) = (
        region
        for region in planned("vgg8", 16).schedule.regions
        if any(job.name == "finish_stage3.batchnorm1_mean" for job in region.jobs)
    )
    assert sum("stage3.batchnorm1" in job.name for job in region.parallel) == 3
    assert not region.single


def test_larger_weights_have_fewer_copies_of_their_gradient():
    ops = [job.writes["result"].op for job in planned("resnet18", 16).schedule.jobs if job.name.endswith("weight_grad")]
    assert isinstance(ops[-1], PerShare)  # the first layer's
    assert {op.copies if isinstance(op, PartialSums) else 1 for op in ops} >= {1, 4, 8, 16}


@needs("cc")
@pytest.mark.usefixtures("free_threads")
@pytest.mark.parametrize(
    ("batch", "threads", "sign"), [(72, 24, "FOR_SHARES"), (8, 64, "FOR_SHARES"), (7, 2, "if (batch->count % 2)")]
)
def test_loops_over_shares_compile_without_warnings(batch, threads, sign, tmp_path):
    (tmp_path / "mixed.net").write_text(MIXED)
    for name, text in c_files(tmp_path / "mixed.net", batch=batch, threads=threads).items():
        (tmp_path / name).write_text(text)
    warnings = "-Wall", "-Wextra", "-Wshadow", "-Werror"
    run("cc", toolchain.NATIVE, *warnings, "-c", "mixed.c", "mixed_inference.c", cwd=tmp_path)
    assert sign in (tmp_path / "mixed.c").read_text()
