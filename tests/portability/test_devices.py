"""Exported C gives this machine's numbers on microcontrollers, in WebAssembly, and with old compilers and -flto."""

from functools import cache
from itertools import product

import numpy as np
import pytest

import convgen
from convgen.exporters.c import weights
from tests.exporters.test_standalone import assert_close, trained
from tests.portability.builds import ALGORITHMS, EVERY_KERNEL, needs, record_algorithms
from tests.portability.devices import ARM_GCC, CORES, WARNINGS, WITH_NEWLIB, WITH_WASI, WITH_WASM_TOOLS, Job
from tests.toys import compiled

# Each core, compiler and level, and the builds that meet compilers' faults. The other combinations are slow.
COVERING = [("m0plus", "clang", "-O0"), ("m4", "gcc", "-O0"), ("m55", "gcc", "-O2"), ("m55", "clang", "-Os")]
BUILDS = list(product(CORES, ("gcc", "clang"), ("-O0", "-O2", "-Os")))
# Small devices' plans leave Winograd out, and four lanes gain nothing by planes.
NOT_ON_SMALL_DEVICES = {"Winograd", "winograd weights", "Winograd weight gradient", "planar"}
PLANS = {"m0plus": "cortex-m0", "m4": "cortex-m4", "m55": "generic"}  # as floats, cortex-m55 has those of generic
FOR_CORTEX_M = [needs(ARM_GCC, "qemu-system-arm", "cc"), WITH_NEWLIB]


def build_case(build):
    marks = [*FOR_CORTEX_M, *[needs("clang")] * ("clang" in build), *[pytest.mark.slow] * (build not in COVERING)]
    return pytest.param(*build, marks=marks)


def narrow_model():
    model = convgen.compile(EVERY_KERNEL, target="cpu", threads=1, set={"wide": 8})
    return model, trained(model, 2), [6, 2]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """For each `cpu`, a job with every kernel, and its results on this machine. Python's `step` would not augment."""
    model, x, y = narrow_model()

    @cache
    def planned(cpu):
        job = Job.of(model, tmp_path_factory.mktemp("training"), x, y, cpu)
        if cpu != "generic":
            return job, planned("generic")[1]
        results, expected = job.on_host("cc", "-O1"), model.predict(x)
        assert_close(results[: expected.size], expected)
        assert np.isfinite(results).all()
        return job, results

    return planned


@pytest.fixture(scope="module")
def predicting(tmp_path_factory):
    """An export with no training step has plans of its own, and reads its weights where they lie."""
    model, x, _ = narrow_model()
    return cache(lambda cpu: (Job.of(model, tmp_path_factory.mktemp("predicting"), x, cpu=cpu), model.predict(x)))


def test_the_model_has_every_kernel_that_small_devices_get(tmp_path, monkeypatch):
    used = record_algorithms(monkeypatch)
    model, x, y = narrow_model()
    Job.of(model, tmp_path, x, y)
    assert ALGORITHMS - used == NOT_ON_SMALL_DEVICES


@pytest.mark.parametrize("kind", ["predicting", "training"])
@pytest.mark.parametrize(("core", "compiler", "level"), [build_case(build) for build in BUILDS])
@pytest.mark.slow
def test_cortex_m(core, compiler, level, kind, request):
    job, expected = request.getfixturevalue(kind)(PLANS[core])
    assert_close(job.on_cortex_m(CORES[core], compiler, level), expected)


@WITH_WASI
@WITH_WASM_TOOLS
def test_webassembly(training):
    job, expected = training("generic")
    assert_close(job.on_wasm("-O1", "-msimd128"), expected)


@needs("gcc-7")
def test_gcc_7(training):
    job, expected = training("generic")
    assert_close(job.on_host("gcc-7", "-Os"), expected)


@pytest.fixture(params=["string", "file"])
def large(request, tmp_path, monkeypatch):
    if request.param == "file":
        monkeypatch.setattr(weights, "MOST_AS_TEXT", weights.MOST_AS_NUMBERS)
    model = compiled(tmp_path, "input 600; dense 500; relu; dense 3", threads=1)
    x = trained(model, 2)
    job = Job.of(model, tmp_path / "c", x)
    assert (job.folder / "net_weights.bin").exists() == (request.param == "file")
    return job, model.predict(x)


@WITH_WASI
@WITH_WASM_TOOLS
def test_many_weights_in_webassembly(large):
    job, expected = large
    assert_close(job.on_wasm("-O2"), expected)


@pytest.mark.parametrize(
    ("compiler", "archiver", "linking"),
    [
        pytest.param("gcc", "gcc-ar", (), marks=needs("gcc", "gcc-ar"), id="gcc"),
        pytest.param("clang", "llvm-ar", ("-fuse-ld=lld",), marks=needs("clang", "llvm-ar", "ld.lld"), id="clang"),
    ],
)
def test_many_weights_with_flto_in_a_static_library(compiler, archiver, linking, large):
    job, expected = large
    job.call(compiler, "-O2", "-flto", *WARNINGS, "-c", *job.sources)
    job.call(archiver, "rcs", "libnet.a", "net.o", "net_weights.o")
    job.call(compiler, "-O2", "-flto", *WARNINGS, *linking, *job.main, "libnet.a", "-lm", "-o", "program")
    assert_close(job.results_of("./program"), expected)
