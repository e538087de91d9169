"""What needs no GPU: the source, NVRTC's verdict on it, and the reasons for not using one.

A few models are built. With CONVGEN_FULL_SWEEP=1 all are, for each kind of product and for sm_80 and sm_90.
"""

import re
import subprocess
import sys
from collections import Counter
from importlib.metadata import files
from itertools import chain, product
from pathlib import Path

import pytest

import convgen
from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cuda import target
from convgen.backends.cuda.kernels.plan import CudaOptions
from convgen.graph.training import TrainingModule
from convgen.language import parse_model
from convgen.runtime.cuda import nvrtc as cuda_compiler
from convgen.runtime.engine import BuildOptions
from convgen.runtime.parallel_build import compile_all
from tests.backends.cuda.test_cuda_plans import FULL_SWEEP, force

MODELS = sorted((Path(__file__).parents[3] / "models").glob("*.net"))
USAGE = re.compile(
    r"Function properties for (?P<name>\w+)\n\D*(?P<stack>\d+) bytes stack frame, (?P<spilled>\d+) bytes spill.*\n"
    r".*Used \d+ registers(.* (?P<static>\d+) bytes smem)?"
)
needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")


def module_of(text, precision="float32", products="exact", architecture=90, batch=None):
    definition = parse_model(text, "model.net")
    options = BuildOptions(batch or definition.settings.batch, precision=precision, products=products)
    return target.compiled_module(
        BuildRequest(TrainingModule(definition.network(definition.loss_for(None))), options), architecture
    )


def source_of(*arguments):
    module = module_of(*arguments)
    return module.header + module.source


def assert_builds_without_spills(module, architecture):
    """As the engine builds it. Each launch's shared memory, static and dynamic, must also fit the card."""
    sources = [module.header + unit.text for unit in module.units]
    built = compile_all(lambda source: cuda_compiler.compile_cubin(source, architecture), sources)
    usage = {match["name"]: match for _, report in built for match in USAGE.finditer(report)}
    room = CudaOptions(1, architecture=architecture).shared_bytes
    for launch in chain(*module.programs.values()):
        used = usage[launch.function]
        assert used["stack"] == used["spilled"] == "0", used[0]
        assert int(used["static"] or 0) + launch.shared_bytes <= room, used[0]
    return [cubin for cubin, _ in built]


NAMES = [path.stem for path in MODELS]
BUILDS = list(product(NAMES, ("tf32", "bfloat16", "exact"), (80, 90)))
USUAL_BUILDS = [("lenet", "exact", 80), ("signal1d", "bfloat16", 80), ("vgg8", "tf32", 90)]


@needs_nvrtc
@pytest.mark.parametrize("model, products, architecture", BUILDS if FULL_SWEEP else USUAL_BUILDS)
@pytest.mark.sweep(every=3)
def test_models_build_without_spills(model, products, architecture):
    text = MODELS[0].with_stem(model).read_text()
    assert_builds_without_spills(module_of(text, "float32", products, architecture), architecture)


@pytest.mark.parametrize("model", NAMES if FULL_SWEEP else ["lenet", "resnet18"])
def test_models_fit_a_card_with_little_shared_memory(model):
    for products, architecture, room in ("bfloat16", 86, 99), ("exact", 75, 64):
        module = module_of(MODELS[0].with_stem(model).read_text(), "float32", products, architecture)
        assert max(each.shared_bytes + 48 * each.threads for each in chain(*module.programs.values())) <= room * 1024


def disassembled(cubin, folder):
    """Each kernel's instructions, by its name."""
    (tool,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm")
    (folder / "model.cubin").write_bytes(cubin)
    listing = subprocess.run([tool, "-c", folder / "model.cubin"], capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def main_loops(cubin, folder):
    """For each pipeline, how often each instruction occurs in its main loop and in its whole kernel."""

    def counts(text):
        return Counter(re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)", text))

    for kernel in disassembled(cubin, folder).values():
        loops = [counts(body) for _, body in re.findall(r"(?=(\.L_x_\d+):(.*)BRA [^\n]*\(\1\))", kernel, re.DOTALL)]
        yield from ((loop, counts(kernel)) for loop in loops if starting(loop, "LDGSTS") and starting(loop, "BAR"))


def starting(counts, *prefixes):
    return sum(count for name, count in counts.items() if name.startswith(prefixes))


@needs_nvrtc
@pytest.mark.parametrize(
    "products, architecture, multiply, most_each",
    [("tf32", 80, "HMMA.1688.F32.TF32", 4.5), ("bfloat16", 80, "HMMA.16816.F32.BF16", 4), ("exact", 80, "FFMA", 1.3)],
)
@pytest.mark.sweep(every=3)
def test_the_disassembly_has_what_was_meant(products, architecture, multiply, most_each, tmp_path):
    """`most_each` bounds a main loop's instructions for each product. An H100 has time for about six for each mma."""
    text = "input 128x28x28; conv 128 3 pad=1; relu; conv 128 3 pad=1"
    cubins = assert_builds_without_spills(module_of(text, "float32", products, architecture, 256), architecture)
    kernels = [kernel for cubin in cubins for kernel in main_loops(cubin, tmp_path)]
    assert sum(bool(starting(whole, "STG.E.128")) for _, whole in kernels) >= 3  # one for each pass
    for loop, whole in kernels:
        assert loop.total() <= most_each * loop[multiply]
        assert all(name.endswith(".128") for name in loop if name.startswith("LDGSTS"))
        assert not starting(loop, "MUFU", "I2F", "LDG.", "STS")  # no division, and nothing through registers
        assert starting(loop, "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDS.128") >= 8
        assert bool(starting(whole, "HMMA")) == (products != "exact")


@needs_nvrtc
@pytest.mark.slow
def test_on_hopper_products_overlap_and_no_kernel_touches_memory_before_it_has_waited(tmp_path):
    module = module_of("input 128x28x28; conv 128 3 pad=1; batchnorm; conv 128 3 pad=1", "float32", "bfloat16", 90, 256)
    cubins = assert_builds_without_spills(module, 90)
    loops = [loop for cubin in cubins for loop, _ in main_loops(cubin, tmp_path)]
    assert len(loops) >= 3 and all(starting(loop, "HGMMA") >= 2 * starting(loop, "WARPGROUP.DEPBAR") for loop in loops)
    for kernel in (kernel for cubin in cubins for kernel in disassembled(cubin, tmp_path).values()):
        before, _ = kernel.split("ACQBULK")
        assert not re.search(r"\b(LD|ST)(G|GSTS)?\.", before)


@needs_nvrtc
def test_older_cards_multiply_exactly(replanned, monkeypatch):
    """They have no cp.async either. The tile is forced, since with so little shared memory a direct loop may win."""
    force(monkeypatch, "tile float32 128x64x16")
    module = module_of("input 64x28x28; conv 64 3 pad=1", "float32", "tf32", 75, 256)
    assert "Tile<Fma" in module.source and "Tile<Tf32" not in module.source
    assert_builds_without_spills(module, 75)


@needs_nvrtc
def test_tensors_past_two_to_the_31_get_wide_offsets():
    text = "input 8x1024x1024; conv 64 3; batchnorm; maxpool 2; depthwise 3; upsample 2; conv 2 3; train { batch %d }"
    assert "using Index = int;" in source_of(text % 1)
    module = module_of(text % 64, "float64", architecture=80)
    assert "using Index = long long;" in module.header
    assert_builds_without_spills(module, 80)


@needs_nvrtc
def test_a_cubin_is_built_once_for_a_source(monkeypatch):
    text = "input 3; dense 2; train { optimizer sgd lr=%g; seed %d }"
    path = cuda_compiler.cubin(source_of(text % (0.1, 1)), 80)
    assert path.read_bytes().startswith(b"\x7fELF")
    monkeypatch.setattr(cuda_compiler, "compile_cubin", None)
    assert cuda_compiler.cubin(source_of(text % (0.2, 2)), 80) == path


@needs_nvrtc
def test_a_card_that_is_newer_than_nvrtc_is_a_clear_error():
    with pytest.raises(convgen.Error, match=r"cannot build for sm_990 \(upgrade"):
        cuda_compiler.compile_cubin("", 990)


@needs_nvrtc
def test_threads_may_be_the_first_to_compile():
    script = """if True:
        import time
        from concurrent.futures import ThreadPoolExecutor
        from convgen.runtime.cuda.nvrtc import compile_cubin
        built = ThreadPoolExecutor(40).map(lambda n: time.sleep(n / 100) or compile_cubin("", 90), range(40))
        assert len(list(built)) == 40"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_like_layers_share_kernels():
    text = "input 32x32x32; repeat %d { conv 32 3 pad=same; batchnorm; relu }"
    assert source_of(text % 40).count("__global__") == source_of(text % 80).count("__global__")
