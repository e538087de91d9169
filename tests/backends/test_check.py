"""`convgen check` passes right code, and catches planted faults."""

import re
from itertools import pairwise, starmap
from pathlib import Path

import pytest

from convgen import cli
from convgen.backends.common import formulas
from convgen.backends.cuda.schedule import programs as schedule
from convgen.check import check
from convgen.graph.network import Kind
from convgen.graph.passes import autodiff
from convgen.language import parse_model
from tests import emulator
from tests.emulator import build
from tests.emulator.driver import Card
from tests.toys import write_model

LENET = (Path(__file__).parents[2] / "models" / "lenet.net").read_text()
BRANCHING = """\
input 3x7x6
stem: conv 4 3 pad=same; cancelled: conv 4 1; batchnorm; wide: relu
maxpool 2 ceil=true; conv 4 1 bias=false; batchnorm; upsample like=wide; add wide; relu
concat stem; joined: identity; reduce max; map (joined * max(x, abs(joined))); global_avgpool; dense 3; softmax
"""
SMALL = "input 5; before: dense 4; tanh; after: dense 3; scale 1.25; train { batch 4 }"


@pytest.mark.parametrize("text", [LENET, BRANCHING], ids=["lenet", "branching"])
@pytest.mark.sweep(every=6)
def test_right_gradients_pass(text, target):
    definition = parse_model(text, "model.net", overrides={"batch": 4})
    report = check(definition, target=target, threads=2)
    assert report.passed, str(report)
    assert list(report.differences) == [each.name for each in definition.variables if each.kind is Kind.TRAINABLE]
    for name, deviation in report.differences.items():
        # Batch norm cancels a bias in front of it, and a gradient of zero has no relative error.
        assert deviation.error < (1e-9 if name == "cancelled.bias" else 1e-7 * deviation.size), name


@pytest.fixture
def verdict(target, tmp_path, monkeypatch, capsys):
    """Gives the command's status and its failed cells. The cache cannot see a planted fault, so it is a fresh one."""
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))

    def run():
        status = 0
        try:
            cli.main(["check", str(write_model(tmp_path, SMALL)), "--target", target])
        except SystemExit as ending:
            status = ending.code
        _, heading, *rows, _ = capsys.readouterr().out.splitlines()
        starts = {found[1]: found.start() for found in re.finditer(r"(\w+) against", heading)}
        columns = dict(zip(starts, starmap(slice, pairwise([*starts.values(), None])), strict=True))
        failed = {build: [row.split()[0] for row in rows if "FAILED" in row[at]] for build, at in columns.items()}
        assert list(failed) == ["float64", "float32", *["tf32"] * (target == "cuda")]
        return status, failed["float64"], failed["float32"]

    return run


def test_the_command_passes_with_no_fault(verdict):
    assert verdict() == (0, [], [])


def test_a_slightly_wrong_derivative_fails_against_differences(verdict, monkeypatch):
    monkeypatch.setitem(autodiff._RULES, "tanh", lambda g, y, x: (g * (1 - y * y) * 1.00001,))
    assert verdict() == (1, ["before.weight", "before.bias"], [])


def test_a_fault_in_float32_alone_fails_against_float64(verdict, monkeypatch):
    right = formulas.literal

    def wrong(value, precision):
        return right(1.26 if (value, precision) == (1.25, "float32") else value, precision)

    monkeypatch.setattr(formulas, "literal", wrong)
    assert verdict() == (1, [], ["loss", "before.weight", "before.bias", "after.weight", "after.bias"])


@pytest.fixture
def on_tiles(monkeypatch, no_megakernels):
    """Checks on an emulated card, with tensor cores wherever they can be used."""
    emulator.install(monkeypatch, Card(90))
    order = "tile bfloat16", "tile"
    monkeypatch.setattr(
        schedule, "choose", lambda plans: min(plans, key=lambda p: (*(not p.name.startswith(n) for n in order), p.cost))
    )
    return lambda text, **settings: check(parse_model(text, "x.net", overrides={"batch": 4, **settings}), target="cuda")


def spoil_kernels(monkeypatch, right, wrong):
    compile_text = build._compile
    monkeypatch.setattr(build, "_compile", lambda source, flags: compile_text(source.replace(right, wrong), flags))


@pytest.mark.parametrize("precision, products", [("auto", "tf32"), ("bfloat16", "bfloat16")])
def test_a_fault_in_tensor_cores_alone_fails(precision, products, on_tiles, monkeypatch):
    text = "input 8; dense 8 bias=false; train { loss mse }"
    spoil_kernels(monkeypatch, "for (int k = 0; k < 8 * EACH; k++)", "for (int k = 1; k < 8 * EACH; k++)")
    report = on_tiles(text, precision=precision)
    assert not report.passed
    assert [name for name, column in report.fast.items() if not column["dense1.weight"].passed] == [products]


def test_rounding_that_the_network_magnifies_is_no_fault(on_tiles):
    report = on_tiles("input 16; dense 16 bias=false; scale 40; tanh", batch=32)
    assert report.passed, str(report)
    first = report.fast["tf32"]["dense1.weight"]
    assert first.error > 4 * 1.28 * 2**-11 * first.size


def test_a_fault_that_all_builds_on_a_gpu_share_fails_against_the_cpu(on_tiles, monkeypatch):
    spoil_kernels(monkeypatch, "1.25", "1.5")
    report = on_tiles("input 3; scale 1.25; dense 2", precision="float32")
    assert all(deviation.passed for deviation in report.differences.values())
    assert list(report.fast) == ["float32"] and "dense1.weight" in report.failures
