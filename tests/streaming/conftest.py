import pytest


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    """With so few readings, building is what takes the time. The exports for Cortex-M are still optimised."""
    monkeypatch.setenv("CFLAGS", "-O0")
