"""What users install: a wheel, built from the source distribution, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_an_installed_wheel_compiles_and_trains(tmp_path):
    site = tmp_path / "installé ici"
    environment = {**os.environ, "PYTHONPATH": str(site)}

    def python(*arguments):
        result = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    templates = python("-c", "from convgen.util.resources import TEMPLATES; print(TEMPLATES)")
    assert Path(templates.strip()) == site / "convgen" / "templates"
    assert "ShareAlike" in (site / "convgen/data/readers/mnist_sample/README.md").read_text()

    python(*site.glob("bin/convgen*"), "new", "lenet")
    python(*site.glob("bin/convgen*"), "compile", "lenet.net")
    python("build/lenet/train.py", "--out", "run")
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_accuracy"] >= 0.96
