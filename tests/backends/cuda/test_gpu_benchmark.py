"""As much of `python -m benchmarks.gpu` as runs without a GPU."""

import json
import sys
import time

import pytest

from benchmarks.gpu.__main__ import race_row
from benchmarks.gpu.jobs import Job, Outcome, module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU benchmark needs Linux")


@pytest.mark.slow
def test_a_rehearsal_goes_on_after_a_part_that_fails(tmp_path):
    path, results = tmp_path / "toy.net", tmp_path / "results"
    path.write_text("input 6; dense 5; relu; dense 3; softmax")
    flags = "--emulate", "--batch=4", "--no-compile", f"--results={results}", "--seconds=900"
    command = module("benchmarks.gpu", path, tmp_path / "absent.net", *flags, "--parts", "races")
    assert Job(command).finish(time.monotonic() + 900).status == 1
    races = [json.loads(line) for line in (results / "races.jsonl").read_text().splitlines()]
    assert [(race["precision"], *race["times"]) for race in races] == [
        ("auto", "convgen", "eager"),
        ("bfloat16", "convgen", "eager"),
    ]
    assert "absent.net" in (results / "failures.txt").read_text()
    assert (results / "report.txt").read_text().count("torch.compile did not run") == 2


def test_every_plan_of_a_layer_gets_a_time(tmp_path):
    path = tmp_path / "toy.net"
    path.write_text("input 4; dense 4")
    command = module("benchmarks.gpu.plans", path, "--emulate", "--batch=2", "--products=exact", "--slack=1.05")
    outcome = Job(command).finish(time.monotonic() + 900)
    assert outcome.status == 0, outcome.errors
    assert {result["layer"].split()[0] for result in outcome.results} == {"direct", "weight_gradient_direct"}
    assert all(result["microseconds"] > 0 for result in outcome.results)


def test_a_row_has_the_lead_over_the_fastest_peer():
    result = {"batch": 4, "times": {"convgen": 0.002, "eager": 0.009, "compile graph": 0.005}}
    row = race_row("lenet", "auto", Outcome(0, json.dumps(result)))
    assert " ".join(row.split()) == "lenet auto 4 2 5 2.50x 3x compile graph, TF32"


def test_a_job_that_fails_or_runs_late_costs_one_row():
    late = Job(module("timeit", "import time; time.sleep(600)"))
    late.wait_until_ready(time.monotonic() + 0.1)
    assert race_row("slow", "auto", late.finish(time.monotonic() + 300)).endswith("out of time")
    lost = Job(module("benchmarks.absent")).finish(time.monotonic() + 300)
    assert "No module named" in race_row("lost", "auto", lost)
