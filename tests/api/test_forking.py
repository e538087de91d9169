"""A child that is forked while another thread uses a model can use that model too."""

import importlib
import os
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from convgen.backends.cpu.toolchain import Toolchain
from tests.toys import LINEAR, compiled, in_a_child, pictures, points

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def assert_passes_in_a_child(work):
    def with_a_deadline():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        work()

    assert not in_a_child(with_a_deadline), "the child hangs"


@contextmanager
def repeating(work):
    started, done = threading.Event(), threading.Event()

    def repeat():
        while not done.is_set():
            work()
            started.set()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        assert started.wait(60)
        yield
    finally:
        done.set()
        thread.join()


class Pause:
    """Holds another thread at the point where it calls this, in this process alone."""

    def __init__(self):
        self._reached, self._released, self._process = threading.Event(), threading.Event(), os.getpid()

    def __call__(self):
        if os.getpid() == self._process:
            self._reached.set()
            self._released.wait()

    @contextmanager
    def within(self, work):
        thread = threading.Thread(target=work)
        thread.start()
        try:
            assert self._reached.wait(60)
            yield
        finally:
            self._released.set()
            thread.join()


def test_during_predict(tmp_path):
    model, x = compiled(tmp_path, threads=2), pictures(2000)[0]
    expected = model.predict(x)
    with repeating(lambda: model.predict(x)):
        for _ in range(3):
            assert_passes_in_a_child(lambda: np.testing.assert_array_equal(model.predict(x), expected))


def test_during_training_the_child_has_the_weights_of_a_whole_slice(tmp_path):
    """Every step adds the same to each bias."""
    model = compiled(tmp_path, LINEAR, threads=1, init="zeros", loss="mae", optimizer="sgd lr=0.75", normalize="none")
    x, y = np.zeros((4000, 2)), np.full((4000, 3), 1e9)

    def a_slice():
        with model.trainer((x, y)) as trainer:
            trainer.run(np.arange(4000))

    with repeating(a_slice):
        for _ in range(5):
            assert_passes_in_a_child(lambda: np.testing.assert_array_equal(model.predict(x[:2]) % 250, 0))


def test_during_compiling(tmp_path, monkeypatch):
    x, pause, build = points(4)[0], Pause(), Toolchain.build
    expected, model = compiled(tmp_path, LINEAR, threads=1).predict(x), compiled(tmp_path, LINEAR, threads=1)
    monkeypatch.setattr(Toolchain, "build", lambda *arguments: pause() or build(*arguments))
    with pause.within(lambda: model.predict(x)):
        assert_passes_in_a_child(lambda: np.testing.assert_array_equal(model.predict(x), expected))


def test_during_an_import(tmp_path, monkeypatch):
    pause = Pause()
    (tmp_path / "slow_stage.py").write_text("import sys\nsys.pause()\nVALUE = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "pause", pause, raising=False)
    with pause.within(lambda: importlib.import_module("slow_stage")):
        assert_passes_in_a_child(lambda: np.testing.assert_equal(importlib.import_module("slow_stage").VALUE, 3))
    del sys.modules["slow_stage"]
