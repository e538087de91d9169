"""What every test shares: a build cache of its own, and the targets."""

import os

import pytest

from convgen.runtime import cuda_device
from tests import emulator

GPU = "cuda-emulated" if cuda_device.why_unusable() else "cuda-gpu"


@pytest.fixture(scope="session", autouse=True)
def _build_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("CONVGEN_CACHE"):
            patch.setenv("CONVGEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def _provide(name, monkeypatch):
    if name == "cuda-emulated":
        emulator.install(monkeypatch)
    return name.partition("-")[0]


@pytest.fixture(params=["cpu", GPU])
def target(request, monkeypatch):
    """The `target` for `convgen.compile`. "cuda" is a real GPU if one is usable, and otherwise the emulator."""
    return _provide(request.param, monkeypatch)


@pytest.fixture(params=[GPU])
def gpu(request, monkeypatch):
    """Like `target`, for tests of CUDA alone."""
    return _provide(request.param, monkeypatch)
