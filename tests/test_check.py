"""`convgen check` passes right code, and catches planted faults."""

from pathlib import Path

import pytest

from convgen import cli
from convgen.check import check
from convgen.codegen import formulas
from convgen.graph import derivatives
from convgen.graph.network import Kind
from convgen.language import parse_model
from tests.toys import write_model

LENET = (Path(__file__).parents[1] / "models" / "lenet.net").read_text()
BRANCHING = """\
input 3x7x6
stem: conv 4 3 pad=same; cancelled: conv 4 1; batchnorm; wide: relu
maxpool 2 ceil=true; conv 4 1 bias=false; batchnorm; upsample like=wide; add wide; relu
concat stem; global_avgpool; dense 3; softmax
"""
SMALL = "input 5; before: dense 4; tanh; after: dense 3; scale 1.25; train { batch 4 }"


@pytest.mark.parametrize("text", [LENET, BRANCHING], ids=["lenet", "branching"])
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
        second = heading.index("float32")
        columns = slice(None, second), slice(second, None)
        return status, *([row.split()[0] for row in rows if "FAILED" in row[column]] for column in columns)

    return run


def test_the_command_passes_with_no_fault(verdict):
    assert verdict() == (0, [], [])


def test_a_slightly_wrong_derivative_fails_against_differences(verdict, monkeypatch):
    monkeypatch.setitem(derivatives._RULES, "tanh", lambda g, y, x: (g * (1 - y * y) * 1.00001,))
    assert verdict() == (1, ["before.weight", "before.bias"], [])


def test_a_fault_in_float32_alone_fails_against_float64(verdict, monkeypatch):
    right = formulas.literal

    def wrong(value, precision):
        return right(1.26 if (value, precision) == (1.25, "float32") else value, precision)

    monkeypatch.setattr(formulas, "literal", wrong)
    assert verdict() == (1, [], ["loss", "before.weight", "before.bias", "after.weight", "after.bias"])
