"""As much of `python -m benchmarks.gpu` as runs without a GPU."""

import json
import time

from benchmarks import gpu


def test_a_rehearsed_race_agrees_with_pytorch_and_makes_a_row(tmp_path):
    path = tmp_path / "toy.net"
    path.write_text("input 6; dense 5; relu; dense 3; softmax")
    outcome = gpu.run(["benchmarks.gpu_race", path, "--emulate", "--batch=4", "--rounds=0"], time.monotonic() + 300)
    assert outcome.status == 0, outcome.output
    timed = json.loads(outcome.last_line) | {"times": {"convgen": 0.002, "eager": 0.009, "eager graph": 0.005}}
    row = gpu.race_row("toy", gpu.Outcome(0, json.dumps(timed)))
    assert " ".join(row.split()) == "toy 4 2 5 2.50x eager graph (torch.compile did not run)"


def test_a_job_that_fails_or_runs_late_costs_one_row():
    late = gpu.run(["timeit", "import time; time.sleep(600)"], time.monotonic() + 0.1)
    assert gpu.race_row("slow", late).split() == ["slow", "out", "of", "time"]
    assert "No module named" in gpu.race_row("lost", gpu.run(["benchmarks.absent"], time.monotonic() + 300))
