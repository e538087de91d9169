"""Graphs, streams and pinned memory: what the host does in a call, and samples that do not fit on the device."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import convgen
from convgen import pipeline
from convgen.graph.training import TRAINING_STEP
from convgen.runtime.cuda import engine as cuda_engine
from convgen.runtime.cuda import memory as cuda_memory
from convgen.runtime.cuda import samples as cuda_samples
from tests import emulator
from tests.backends.cuda.test_cuda_conformance import on_device, probe_kernel, probe_source
from tests.backends.cuda.test_cuda_engine import request_for, started
from tests.emulator import stand_in

TEXT = "input 2x5; flatten; dense 6; relu; dropout 0.2; dense 3"
SAMPLES = 203  # many graphs of many steps, some single steps, and a short batch


@pytest.fixture
def emulated(monkeypatch):
    emulator.install(monkeypatch)
    stand_in.calls.clear()


def step_inputs(request):
    steps = -(-SAMPLES // request.options.batch)
    values = {"rate": np.linspace(0.1, 0.01, steps), "noise_key": np.arange(steps), "first_position": 0}
    return request.interface.step_inputs.pack(values | {"mean_correction": 1, "root_correction": 1}, steps)


def work(request, engine, arrays):
    """Trains in a shuffled order, and gives all that an engine can tell."""
    samples, order = engine.hold(arrays), np.random.default_rng(0).permutation(SAMPLES)
    losses = engine.run(TRAINING_STEP, samples, step_inputs(request), order)["loss"]
    outputs = [engine.run((program,), samples) for program in ("evaluate", "predict")]
    return losses, outputs, engine.read(request.module.weights.tensor)


def data():
    random = np.random.default_rng(0)
    return {"inputs": random.integers(0, 4, (SAMPLES, 2, 5), np.uint8), "targets": random.integers(0, 3, SAMPLES)}


def streamed(monkeypatch, folder):
    """The same data as a memory map, on a device with no room for it."""
    monkeypatch.setattr(cuda_engine, "has_room", lambda size: False)
    monkeypatch.setattr(cuda_samples, "_SLOT_BYTES", 200)
    np.save(folder / "x.npy", data()["inputs"])
    return data() | {"inputs": np.load(folder / "x.npy", mmap_mode="r")}


def test_graphs_give_the_bits_of_plain_launches(gpu, monkeypatch):
    request = request_for(TEXT, batch=2)
    captured = work(request, started(request), data())
    monkeypatch.setattr(cuda_engine, "_RESULT_BYTES", 100)
    monkeypatch.setattr(
        cuda_engine.CudaEngine,
        "_graph",
        lambda self, step, repeats: SimpleNamespace(launch=lambda: self._launch(step * repeats, 2)),
    )
    np.testing.assert_equal(work(request, started(request), data()), captured)


def test_a_run_launches_few_graphs_and_waits_only_at_its_end(emulated):
    request = request_for(TEXT, batch=1)
    engine, rows = started(request), step_inputs(request)
    engine.run(TRAINING_STEP, engine.hold(data()), rows)
    other_samples = engine.hold(data())
    stand_in.calls.clear()
    engine.run(TRAINING_STEP, other_samples, rows)
    assert stand_in.calls["kernel"] == 0  # the graphs serve any data
    assert stand_in.calls["graph"] < SAMPLES / 4
    assert stand_in.calls["wait"] <= 2


@pytest.mark.parametrize("early", [False, True], ids=["late copies", "early copies"])
def test_streamed_samples_give_the_bits_of_resident_ones(early, gpu, monkeypatch, tmp_path):
    request = request_for(TEXT, batch=2)
    resident = work(request, started(request), data())
    monkeypatch.setattr(stand_in, "COPIES_RUN_EARLY", early)
    np.testing.assert_equal(work(request, started(request), streamed(monkeypatch, tmp_path)), resident)


@pytest.mark.parametrize(
    "owner, wait, early",
    [
        (stand_in.Event, "synchronize", False),
        (stand_in.Stream, "wait_event", False),
        (stand_in.Stream, "wait_event", True),
    ],
    ids=["the host's for its buffer", "the steps' for their copy", "the copy's for its slot"],
)
def test_the_stand_in_notices_each_missing_wait(owner, wait, early, emulated, monkeypatch, tmp_path):
    request = request_for(TEXT, batch=2)
    resident = work(request, started(request), data())
    monkeypatch.setattr(stand_in, "COPIES_RUN_EARLY", early)
    monkeypatch.setattr(owner, wait, lambda *_: None)
    assert not np.array_equal(work(request, started(request), streamed(monkeypatch, tmp_path))[0], resident[0])


def test_samples_are_streamed_only_if_they_do_not_fit(emulated, monkeypatch):
    engine = started(request_for(TEXT))
    x = np.zeros((2_000_000, 2, 5), np.uint8)
    assert isinstance(engine.hold({"inputs": x}), cuda_samples.Resident)
    gc.collect()
    monkeypatch.setattr(stand_in, "DEVICE_BYTES", stand_in.DEVICE_BYTES - stand_in.Device().mem_info[0] + x.nbytes)
    assert isinstance(engine.hold({"inputs": x}), cuda_samples.Streamed)


def test_the_rules_of_capture(emulated):
    kernel = probe_kernel(probe_source("out[n] += data[0];", 32))
    out, one = on_device(np.zeros(32, np.float32)), on_device(np.ones(1, np.float32))
    with pytest.raises(stand_in.CaptureFault):
        stand_in.Stream(null=True).begin_capture()
    with stand_in.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel((1,), (32,), (out, one))
        refused = [stream.synchronize, out.get, lambda: one.set(np.ones(1, np.float32)), stream.begin_capture]
        for call in [*refused, lambda: stand_in.empty((1,), np.int64), lambda: stream.wait_event(stand_in.Event())]:
            with pytest.raises(stand_in.CaptureFault):
                call()
        graph = stream.end_capture()
        assert not out.get().any()  # capturing runs nothing
        graph.launch(), graph.launch()
        assert (out.get() == 2).all()
        one = refused = None
        graph.launch()
        with pytest.raises(stand_in.KernelFault, match="freed"):
            stream.synchronize()


def test_the_stand_in_has_only_what_cupy_has():
    """As far as that shows with no driver."""
    cupy = pytest.importorskip("cupy")
    real = {
        stand_in.Stream: (cupy.cuda.Stream, "begin_capture end_capture synchronize wait_event __enter__"),
        stand_in.Event: (cupy.cuda.Event, "record synchronize"),
        stand_in.Graph: (cupy.cuda.Graph, "launch"),
        stand_in.Device: (cupy.cuda.Device, "use mem_info __enter__"),
        stand_in.DeviceArray: (cupy.ndarray, "get set"),
    }
    for fake, (original, names) in real.items():
        assert all(hasattr(fake, name) and hasattr(original, name) for name in names.split())
    assert all(hasattr(cupy.cuda, name) for name in vars(stand_in.cuda))
    assert all(hasattr(cupy.cuda.runtime, name) for name in vars(stand_in.cuda.runtime))
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(cupy.cuda.driver.CUDADriverError, RuntimeError)


def test_a_driver_without_memory_is_a_clear_error(emulated, monkeypatch):
    def refuse(*_, **__):
        error = RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory")
        error.status = 2
        raise error

    monkeypatch.setattr(stand_in, "RawModule", refuse)
    with pytest.raises(convgen.Error, match=r"too little memory for the GPU's driver.*nvidia-smi"):
        pipeline.load(request_for(TEXT), "cuda").build_ahead()


def test_pinned_memory_has_the_shape_asked_for(gpu):
    assert cuda_memory.pinned((3, 5), np.float32).shape == (3, 5)
