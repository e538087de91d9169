"""What needs no GPU: the source, NVRTC's verdict on it, and the reasons for not using one."""

import re
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

import convgen
from convgen import pipeline
from convgen.language import parse_model
from convgen.runtime import cuda_device
from convgen.runtime.engine import BuildOptions

MODELS = sorted((Path(__file__).parents[1] / "models").glob("*.net"))
needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")


def source_of(text, precision="float32"):
    definition = parse_model(text, "model.net")
    options = BuildOptions(definition.settings.batch, precision=precision)
    return pipeline.source(pipeline.recipe(definition.network(definition.loss_for(None)), options), "cuda")


def assert_builds_without_spills(source, architecture):
    _, report = cuda_device.compile_cubin(source, architecture)
    usage = re.findall(r"Function properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(usage) >= source.count("__global__")
    assert [name for name, stack, spills in usage if int(stack) or int(spills)] == []


@needs_nvrtc
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_models_build_for_sm_90_without_spills(path):
    assert_builds_without_spills(source_of(path.read_text()), "sm_90")


@needs_nvrtc
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_models_build_for_sm_80(path, monkeypatch):
    """With less optimisation, in a third of the time. That says nothing of spills."""
    core = import_module("cuda.core")
    monkeypatch.setattr(core, "ProgramOptions", partial(core.ProgramOptions, ofast_compile="mid"))
    source = source_of(path.read_text())
    cubin, _ = cuda_device.compile_cubin(source, "sm_80")
    kernels = re.findall(r"__global__ void __launch_bounds__\(.*?\) (\w+)", source)
    assert len(kernels) == source.count("__global__")
    assert [name for name in kernels if f".text.{name}\0".encode() not in cubin] == []


@needs_nvrtc
def test_tensors_past_two_to_the_31_get_wide_offsets():
    text = "input 8x1024x1024; conv 64 3; batchnorm; maxpool 2; depthwise 3; upsample 2; conv 2 3; train { batch %d }"
    assert "using Index = int;" in source_of(text % 1)
    source = source_of(text % 64, "float64")
    assert "using Index = long long;" in source
    assert_builds_without_spills(source, "sm_80")


@needs_nvrtc
def test_a_cubin_is_built_once_for_a_source(monkeypatch):
    text = "input 3; dense 2; train { optimizer sgd lr=%g; seed %d }"
    path = cuda_device.cubin(source_of(text % (0.1, 1)), "sm_80", 13000)
    assert path.read_bytes().startswith(b"\x7fELF")
    monkeypatch.setattr(cuda_device, "compile_cubin", None)
    assert cuda_device.cubin(source_of(text % (0.2, 2)), "sm_80", 13000) == path


def test_like_layers_share_kernels():
    text = "input 8x8x8; repeat %d { conv 8 3 pad=same; batchnorm; relu }"
    assert source_of(text % 4).count("__global__") == source_of(text % 40).count("__global__")


@pytest.fixture
def machine(monkeypatch):
    """Gives `why_unusable` for a made-up machine."""

    def obstacle(driver_status=0, has_cupy=True, driver_version=13000, capability="90"):
        def load_driver(name):
            if driver_status is None:
                raise OSError(name)
            return SimpleNamespace(cuInit=lambda flags: driver_status)

        runtime = SimpleNamespace(driverGetVersion=lambda: driver_version, runtimeGetVersion=lambda: 13020)
        cuda = SimpleNamespace(runtime=runtime, Device=lambda: SimpleNamespace(compute_capability=capability))
        monkeypatch.setattr(cuda_device, "ctypes", SimpleNamespace(CDLL=load_driver))
        monkeypatch.setattr(cuda_device, "find_spec", lambda name: has_cupy)
        monkeypatch.setitem(sys.modules, "cupy", None if has_cupy == "broken" else SimpleNamespace(cuda=cuda))
        cuda_device.why_unusable.cache_clear()
        return cuda_device.why_unusable()

    yield obstacle
    cuda_device.why_unusable.cache_clear()


@pytest.mark.parametrize(
    "facts, cause",
    [
        ({"driver_status": None}, "no NVIDIA driver"),
        ({"driver_status": None, "has_cupy": False}, r"no NVIDIA driver.*convgen\[cuda\]"),
        ({"has_cupy": False}, r"CuPy is not installed.*convgen\[cuda\]"),
        ({"has_cupy": "broken"}, "CuPy does not work: .+cupy.+remove every cupy package"),
        ({"driver_status": 100}, "sees no GPU"),
        ({"driver_status": 803}, "error 803"),
        ({"driver_version": 12080}, "built for CUDA 13.*up to CUDA 12.*update the driver"),
        ({"capability": "61"}, "compute capability 6.1"),
    ],
)
def test_an_unusable_gpu_is_a_clear_error(facts, cause, machine):
    machine(**facts)
    assert pipeline.choose_target("auto") == "cpu"
    with pytest.raises(convgen.Error, match=f"cannot use the cuda target: .*{cause}"):
        convgen.compile(MODELS[0], target="cuda")


def test_auto_takes_a_usable_gpu(machine):
    assert machine() is None
    assert pipeline.choose_target("auto") == "cuda"


def test_a_hidden_gpu_is_refused_without_heavy_imports(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "import sys, convgen.cuda.target as t; assert t.why_unusable(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "convgen.runtime.cuda_engine" in modules
    assert not {"cupy", "cuda", "jinja2", "convgen.cuda.schedule"} & set(modules)
