"""Megakernels, horizontal fusion, maps that are inlined into their readers, and the direct loops."""

import re
from itertools import chain, permutations

import numpy as np
import pytest

from benchmarks import MODELS
from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cuda.emit import source as render
from convgen.backends.cuda.emit.functions import declarations
from convgen.backends.cuda.kernels import direct
from convgen.backends.cuda.kernels.call import buffer_bytes
from convgen.backends.cuda.module import schedule_module
from convgen.backends.cuda.schedule import launches, megakernel
from convgen.backends.cuda.schedule import programs as schedule
from convgen.graph.training import TrainingModule
from convgen.language import parse_model
from convgen.runtime.cuda import nvrtc as cuda_compiler
from convgen.runtime.engine import BuildOptions
from tests.agreement import Pair, assert_close, compiled
from tests.backends.cuda import test_cuda_build
from tests.backends.cuda.test_cuda_build import disassembled, needs_nvrtc
from tests.backends.cuda.test_cuda_engine import BRANCHED, samples_for
from tests.backends.cuda.test_cuda_plans import FULL_SWEEP, GEOMETRIES, force
from tests.contractions import Case, check_contractions

SEPARABLE = """
input 3x11x10
conv 8 3 pad=1 bias=false; batchnorm; relu
depthwise 3 pad=1 bias=false; batchnorm; relu6
skip: depthwise 3 stride=2 pad=1; batchnorm; silu; maxpool 3 stride=1 pad=1
batchnorm; relu; upsample 2 mode=bilinear; avgpool 2; concat skip; layernorm; global_avgpool; dense 3
"""
PASSES = {"direct": 3, "megakernel": 2}  # no megakernel has a weight gradient
DEPTHWISE = [
    Case(8, 8, (6, 9), (3, 3), pad=(1, 1, 1, 1), groups=8),
    Case(132, 132, (5, 7), (3, 3), stride=(2, 2), pad=(1, 0, 1, 0), groups=132),
    Case(6, 6, (4, 21), (2, 5), dilation=(1, 2), pad=(0, 1, 7, 2), groups=6),
]


def module_of(text, products="tf32", batch=None):
    return test_cuda_build.module_of(text, "float32", products, 90, batch)


def step_launches(module):
    return [*module.programs["gradients"], *module.programs["update"]]


def assert_matches_pytorch(folder, text, batch=4):
    pair = Pair(folder, text, "cuda", batch, class_labels=True)
    x, y = pair.samples(batch + 1)
    assert_close(*pair.predictions(x), "the output")
    pair.assert_same_gradients(x[:batch], y[:batch])
    pair.assert_same_gradients(x[-2:], y[-2:])


@pytest.mark.parametrize("name, most", [("lenet", 4), ("mnist_cnn", 7), ("signal1d", 13)])
def test_small_networks_take_few_launches(name, most):
    assert len(step_launches(module_of((MODELS / f"{name}.net").read_text()))) <= most


def test_a_normalised_layer_takes_three_launches_each_way():
    text = "input 32x32x32; repeat %d { conv 32 3 pad=1 bias=false; batchnorm; relu }; train { batch 64 }"
    counts = [len(step_launches(module_of(text % layers))) for layers in (4, 5)]
    assert counts[1] - counts[0] <= 6


def test_independent_matrix_products_share_a_launch_if_both_keep_their_room():
    text = "input 32x16x16; repeat 2 { conv 32 3 pad=1 bias=false; batchnorm; relu }; train { batch 128 }"
    source = module_of(text).source
    (launch,) = re.findall(r"void __launch_bounds__\S+ \S+ conv2_data_grad_and_others\(.*?\n}", source, re.DOTALL)
    assert re.search(r"_weight_grad\w*\(block", launch) and "CopiedAsPaddedHalo" in source


def test_padded_halos_in_shared_launches_give_the_gradients_of_plain_tiles(gpu, no_megakernels, monkeypatch, tmp_path):
    """Both have the same forward pass and round the same factors, so only the order of their sums differs."""
    text = "input 16x7x6; repeat 2 { conv 16 3 pad=1 bias=false; batchnorm; relu }"

    def gradients(way):
        def choose(plans):
            return min(
                plans, key=lambda p: (("padded halo" in p.name) != (way == "padded halo"), "tile" not in p.name, p.cost)
            )

        monkeypatch.setattr(schedule, "choose", choose)
        assert ("CopiedAsPaddedHalo" in module_of(text, batch=5).source) == (way == "padded halo")
        model = compiled(tmp_path, text, "cuda", batch=5, precision="auto")
        return [gradient for count in (5, 2) for gradient in model.gradients(*samples_for(model, count))[1].values()]

    for gradient, wanted in zip(gradients("padded halo"), gradients("plain"), strict=True):
        np.testing.assert_allclose(gradient, wanted, atol=1e-5 * np.abs(wanted).max())


def test_like_layers_share_megakernels():
    text = "input 8x8x8; repeat %d { conv 8 3 pad=same; batchnorm; relu }"
    sources = [module_of(text % layers).source for layers in (24, 72)]
    assert all("megakernel_from_" in source for source in sources)
    assert sources[1].count("__global__") < 1.5 * sources[0].count("__global__")


def test_no_activation_is_stored_in_front_of_a_depthwise_layer():
    text = "input 32x64x64; batchnorm; relu; depthwise 3 pad=1 bias=false; batchnorm; relu; conv 64 1"
    source = module_of(text, batch=32).source
    assert "// Applies batchnorm1, relu1 as it loads." in source
    assert not re.search(r"void batchnorm1_forward", source)


def test_maps_that_move_into_their_readers(gpu, no_megakernels, tmp_path):
    assert module_of(SEPARABLE).source.count("as it loads") >= 4
    assert_matches_pytorch(tmp_path, SEPARABLE)


@pytest.mark.parametrize(
    "text, applied",
    [
        ("input 2x9x9; conv 4 3; relu; maxpool 3 stride=2 pad=1; flatten; dense 3", "maxpool1"),
        ("input 2x6x6; a: conv 4 3; batchnorm; maxpool 2; conv 8 1; upsample 2; concat a; conv 3 1", "concat1"),
    ],
)
def test_gradients_that_only_move_values_are_never_stored(text, applied, gpu, no_megakernels, tmp_path):
    assert f"// Applies {applied} as it loads." in module_of(text).source
    assert_matches_pytorch(tmp_path, text)


def test_whole_vectors_of_float32_follow_the_cpu(gpu, no_megakernels, tmp_path):
    models = [compiled(tmp_path, SEPARABLE, target, batch=5, precision="float32") for target in ("cpu", "cuda")]
    x, y = samples_for(models[0], 5)
    (wanted_loss, wanted), (loss, gradients) = (model.gradients(x, y) for model in models)
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    largest = max(np.abs(gradient).max() for gradient in wanted.values())
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, wanted[name], atol=1e-4 * largest, err_msg=name)


def test_megakernels_that_run_out_of_room(gpu, replanned, monkeypatch, tmp_path):
    """Some tensors then stay in global memory, and a megakernel may end anywhere."""
    monkeypatch.setattr(megakernel, "_MOST_SHARED_BYTES", 4096)
    monkeypatch.setattr(launches, "_MOST_STAGES", 5)
    text = "input 2x12x12; conv 6 3; relu; maxpool 2; conv 4 2; batchnorm; tanh; flatten; dense 5; relu; dense 3"
    assert_matches_pytorch(tmp_path, text)


@pytest.mark.parametrize("plan", ["direct", "megakernel"])
@pytest.mark.parametrize(
    "preference",
    [lambda tiling: (tiling.run, -tiling.split), lambda tiling: (tiling.split, tiling.run), lambda t: -t.run * t.taps],
    ids=["long runs", "widest split", "single taps"],
)
@pytest.mark.sweep(every=3)
def test_direct_tilings(plan, preference, gpu, monkeypatch):
    offered = force(monkeypatch, plan)
    monkeypatch.setattr(direct, "order_tilings", lambda tilings, key: sorted(tilings, key=preference, reverse=True))
    cases = [*(GEOMETRIES if FULL_SWEEP else GEOMETRIES[1:6:2]), Case(8, 12, (3, 9), (2, 3), (1, 2)), *DEPTHWISE]
    check_contractions(cases, "cuda")
    assert sum(offered) == PASSES[plan] * len(cases)


@pytest.mark.parametrize("plan", ["direct", "megakernel"])
def test_direct_loops_in_float64_with_64_bit_offsets(plan, gpu, monkeypatch):
    offered = force(monkeypatch, plan)
    monkeypatch.setattr(render, "_MOST_NARROW_ELEMENTS", 0)
    cases = [*GEOMETRIES[::2], GEOMETRIES[-1], DEPTHWISE[1]]
    check_contractions(cases, "cuda", BuildOptions(batch=3, precision="float64"))
    assert sum(offered) == PASSES[plan] * len(cases)


def test_a_bfloat16_cast_is_stored_by_the_kernel_that_makes_the_tensor(no_megakernels, monkeypatch):
    """Only the weights' casts are kernels of their own, and a tensor that only products read is stored only once."""
    text = "input 8x6x6; repeat 2 { conv 8 3 pad=1; batchnorm; relu }; conv 8 1"
    monkeypatch.setattr(schedule, "choose", lambda plans: min(plans, key=lambda p: ("bfloat16" not in p.name, p.cost)))
    source = module_of(text, "bfloat16", 3).source
    assert "store(relu_out_bfloat16 + at" in source and "relu_out + at" not in source
    assert all("weight" in name for name in re.findall(r"void .*\b(compute_\w+_bfloat16)", source))


@needs_nvrtc
def test_tensors_cross_memory_16_bytes_at_a_time(no_megakernels, tmp_path):
    text = """
        input 32x32x32; batchnorm; relu; depthwise 3 pad=1 bias=false; batchnorm; relu; maxpool1: maxpool 2
        depthwise 3 stride=2 pad=1; upsample 2; concat maxpool1; layernorm; global_avgpool
        train { loss mse; optimizer adam }"""
    module = module_of(text, batch=16)
    kernels = disassembled(cuda_compiler.compile_cubin(module.header + module.source, 90)[0], tmp_path)

    def widths(name, instruction):
        (code,) = [code for each, code in kernels.items() if each in (name, f"{name}_and_others")]
        return [int(bits or 32) for bits in re.findall(rf"\b{instruction}\.E(?:\.(\d+))?", code)]

    for name in ("depthwise1_forward", "maxpool1_forward", "upsample1_forward", "concat1_forward", "maxpool1_backward"):
        assert 128 in widths(name, "STG"), name
    for name in ("depthwise1_forward", "maxpool1_forward", "concat1_forward", "depthwise1_data_grad"):
        assert set(widths(name, "LDG")) == {128}, name
    assert len(widths("depthwise1_forward", "LDG")) <= 12  # six cells, three taps and the norm, for twelve products
    assert widths("compute_optimizer_new_weights", "LDG").count(128) >= 4  # weights, gradient and both averages
    assert widths("compute_optimizer_new_weights", "STG").count(128) >= 3


def test_jobs_that_share_a_launch_never_touch_each_others_results(monkeypatch, replanned):
    shared = []
    fuse = launches._fuse_horizontally
    monkeypatch.setattr(launches, "_fuse_horizontally", lambda group: shared.append(group) or fuse(group))
    module_of((MODELS / "mobilenet.net").read_text(), "bfloat16")
    assert len(shared) > 30
    for group in shared:
        for job in group:
            written = {parameter.buffer for parameter in job.call.parameters if parameter.is_written}
            others = {parameter.buffer for other in group if other is not job for parameter in other.call.parameters}
            assert not written & others


@pytest.mark.parametrize(
    "text, products",
    [
        ((MODELS / "lenet.net").read_text(), "tf32"),
        ((MODELS / "resnet20.net").read_text(), "bfloat16"),
        (BRANCHED, "exact"),
    ],
    ids=["lenet", "resnet20", "branched"],
)
def test_what_a_launch_writes_overlaps_nothing_that_promises_otherwise(text, products):
    """The emulator takes no notice of `__restrict__`. On a GPU, such a read may come from a stale cache."""
    definition = parse_model(text, "model.net")
    options = BuildOptions(definition.settings.batch, products=products)
    planned = schedule_module(BuildRequest(TrainingModule(definition.network(definition.loss_for(None))), options), 90)
    for placed in chain(*planned.launches.values()):
        parameters = zip(
            placed.job.call.parameters, placed.arguments, declarations(placed.job.call, placed), strict=True
        )
        for (one, place, first), (other, other_place, second) in permutations(parameters, 2):
            gap, size = other_place.offset - place.offset, max(1, buffer_bytes(one.buffer, options.batch, "float32"))
            if (one.is_written or other.is_written) and place.name == other_place.name and 0 <= gap < size:
                assert gap == 0 and "__restrict__" not in first + second, (placed.job.name, first, second)
                assert place.name == "state", "only the optimiser works in place"
