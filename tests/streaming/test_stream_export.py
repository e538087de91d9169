"""`export(stream=True)`: C that gives Python's results, on this machine and on Cortex-M."""

from dataclasses import dataclass

import numpy as np
import pytest

from convgen.errors import Error
from tests.portability.builds import HERE, ON_LINUX, needs, run
from tests.portability.devices import ARM_GCC, CORES, WITH_NEWLIB, Job
from tests.streaming_models import HEADS, MAPS, model_of, readings

pytestmark = ON_LINUX


@dataclass(frozen=True)
class Pushes(Job):
    @property
    def main(self):
        return f"-DREADINGS={self.samples}", "-I", self.folder, HERE / "pushes.c"


def exported(text, kind, folder, cpu):
    """The job, and the results that it must write: once, and again after a reset."""
    model = model_of(text, kind)
    log = readings(model, 90)
    model.export(folder, cpu=cpu, name="net", stream=True)
    (folder / "given").write_bytes(np.moveaxis(log, -1, 0).tobytes())
    results = model.stream().push(log)
    return Pushes(folder, 90), np.tile((np.moveaxis(results, -1, 0) if text in MAPS.values() else results).ravel(), 2)


@needs("gcc")
@pytest.mark.parametrize(("name", "kind"), [("strided", "float"), ("rows", "float"), ("rows", "int8")])
def test_on_this_machine(name, kind, tmp_path):
    job, expected = exported(MAPS[name], kind, tmp_path, "generic")
    found = job.on_host("gcc", "-O1", "-fsanitize=address")
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 if kind == "float" else 0)


@needs(ARM_GCC, "qemu-system-arm")
@WITH_NEWLIB
@pytest.mark.parametrize(
    ("text", "kind", "core"),
    [(MAPS["strided"], "int8", "m4"), (HEADS["average"], "int8", "m0plus"), (HEADS["last"], "float", "m4")],
    ids=["strided", "average", "last"],
)
def test_on_cortex_m(text, kind, core, tmp_path):
    job, expected = exported(text, kind, tmp_path, f"cortex-{core.removesuffix('plus')}")
    found = job.on_cortex_m(CORES[core], "gcc", "-O2")
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 if kind == "float" else 0)


@needs("make", "cc")
def test_the_example_prints_a_line_for_each_result(tmp_path):
    model = model_of(HEADS["last"], "int8")
    model.export(tmp_path, name="net", stream=True)
    np.savetxt(tmp_path / "log.csv", (log := readings(model, 20)).T, delimiter=",")
    run("make", "CFLAGS=-Wall -Wextra -Werror", cwd=tmp_path)
    lines = run(tmp_path / "example", tmp_path / "log.csv").decode().splitlines()
    np.testing.assert_allclose(np.loadtxt([line.split(":")[-1] for line in lines]), model.stream().push(log), 1e-5)


@needs("gcc")
def test_a_head_with_constant_channels(tmp_path):
    job, expected = exported("input 2x12; global_maxpool; lrn 3", "float", tmp_path, "generic")
    np.testing.assert_allclose(job.on_host("gcc"), expected, rtol=1e-5)


@pytest.mark.parametrize("options", [{"format": "onnx"}, {"train": True}, {"batch": 4}])
def test_other_options_are_refused(options, tmp_path):
    with pytest.raises(Error, match="no ONNX, training or batch"):
        model_of(HEADS["last"]).export(tmp_path / "out", stream=True, **options)


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_several_outputs_are_refused(kind, tmp_path):
    model = model_of("input 2x8; conv 2 3; output first; conv 1 1; output second", kind)
    for attempt in (model.stream, lambda: model.export(tmp_path, stream=True)):
        with pytest.raises(Error, match="output"):
            attempt()
