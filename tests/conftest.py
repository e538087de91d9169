"""What every test shares: a build cache of its own, the targets, and which cases are left to `pytest -m slow`."""

import os
from collections import Counter
from uuid import uuid4

import pytest

from convgen.backends.cuda import target as cuda_target
from convgen.backends.cuda.schedule import jobs
from convgen.runtime.cuda import device as cuda_device
from tests import emulator

# A card that fails the self-check still counts, so that the tests fail and do not pass on the emulator.
_HAS_GPU = not cuda_device.why_unusable() and cuda_device.card().architecture >= cuda_device.OLDEST_ARCHITECTURE
GPU = "cuda-gpu" if _HAS_GPU else "cuda-emulated"
# These tests are about the generated code, and build it with the flags that users get.
_OPTIMISED = ("backends", "exporters", "portability", "quantization", "language/test_layers", "language/test_models")


def pytest_addoption(parser):
    parser.addoption("--no-megakernels", action="store_true", help="plans small models on CUDA as if they were large")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and sweep.kwargs.get("of", "") in item.name:
            test = item.parent, item.originalname
            if seen[test] % sweep.kwargs["every"]:
                item.add_marker(pytest.mark.slow)
            seen[test] += 1


@pytest.fixture(scope="session", autouse=True)
def _build_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("CONVGEN_CACHE"):
            shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
            patch.setenv("CONVGEN_CACHE", str(shared / "cache"))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_builds(request):
    """With so little data, building is what takes the time."""
    with pytest.MonkeyPatch.context() as patch:
        if "CFLAGS" not in os.environ and not request.node.nodeid.removeprefix("tests/").startswith(_OPTIMISED):
            patch.setenv("CFLAGS", "-Og")
        yield


@pytest.fixture
def replanned(monkeypatch):
    """Each CUDA engine is planned afresh, so that a test's changes to the planner take effect, and do not last."""
    cached = cuda_target.cached_value
    monkeypatch.setattr(cuda_target, "cached_value", lambda ingredients, *rest: cached((*ingredients, uuid4()), *rest))


@pytest.fixture
def no_megakernels(replanned, monkeypatch):
    """Small models then get the kernels of large ones."""
    monkeypatch.setattr(jobs, "mark_megakernels", lambda units, options: None)


def _provide(request, monkeypatch):
    name = request.param
    if name == "cuda-emulated":
        emulator.install(monkeypatch)
    if name != "cpu" and request.config.getoption("no_megakernels"):
        request.getfixturevalue("no_megakernels")
    return name.partition("-")[0]


@pytest.fixture(params=["cpu", GPU])
def target(request, monkeypatch):
    """The `target` for `convgen.compile`. "cuda" is a real GPU if one is usable, and otherwise the emulator."""
    return _provide(request, monkeypatch)


@pytest.fixture(params=[GPU])
def gpu(request, monkeypatch):
    """Like `target`, for tests of CUDA alone."""
    return _provide(request, monkeypatch)
