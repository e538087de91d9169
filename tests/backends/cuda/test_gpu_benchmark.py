"""As much of `python -m benchmarks.gpu` as runs without a GPU."""

import json
import time

from benchmarks import gpu


def test_a_rehearsed_race_agrees_with_pytorch_and_makes_a_row(tmp_path):
    path = tmp_path / "toy.net"
    path.write_text("input 6; dense 5; relu; dense 3; softmax")
    race = gpu.module("benchmarks.gpu_race", path, "--emulate", "--batch=4", "--rounds=0")
    outcome = gpu.run(race, time.monotonic() + 300)
    assert outcome.status == 0, outcome.errors
    times = {"times": {"convgen": 0.002, "eager": 0.009, "eager graph": 0.005}}
    rows = gpu.race_rows("toy", gpu.Outcome(0, "\n".join(json.dumps(result | times) for result in outcome.results)))
    assert [" ".join(row.split()) for row in rows] == [
        "toy auto 4 2 5 2.50x eager graph, TF32 (torch.compile did not run)",
        "toy bfloat16 4 2 5 2.50x eager graph, autocast (torch.compile did not run)",
    ]


def test_a_job_that_fails_or_runs_late_costs_one_row():
    late = gpu.run(gpu.module("timeit", "import time; time.sleep(600)"), time.monotonic() + 0.1)
    assert gpu.race_rows("slow", late)[0].split() == ["slow", "out", "of", "time"]
    lost = gpu.run(gpu.module("benchmarks.absent"), time.monotonic() + 300)
    assert "No module named" in gpu.race_rows("lost", lost)[0]
