"""Seconds and memory of the commands that use a model: python -m benchmarks.commands [--images N]

Each runs as a process of its own, once to fill the caches and then for the median of several times.
"""

import os
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import convgen
from benchmarks import MODELS
from benchmarks.processes import in_fresh_process, peak_megabytes
from convgen.report.tables import Columns


def write_inputs(folder, count, megapixels):
    convgen.compile(MODELS / "resnet18.net").save(folder / "large.safetensors")
    random = np.random.default_rng(0)
    for name, number in (("few", count // 10), ("many", count)):
        (folder / name).mkdir()
        for each in range(number):
            Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / name / f"{each}.jpg")
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    small = Image.fromarray(random.integers(0, 256, (height // 8, height // 6, 3), np.uint8))
    small.resize((height * 4 // 3, height)).save(folder / "photo.jpg")


def measure(arguments, folder):
    start = time.perf_counter()
    command = [sys.executable, "-m", "convgen", *map(str, arguments)]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, peak_megabytes(usage)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--megapixels", type=float, default=12)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    lenet, photo = MODELS / "lenet.net", f"{options.megapixels:g} megapixels"
    cases = {
        "--help": ["--help"],
        "summary, resnet18": ["summary", MODELS / "resnet18.net"],
        "compile, lenet": ["compile", lenet, "--batch=24"],
        "check, lenet": ["check", lenet],
        "predict, lenet, one image": ["predict", "run", "few/0.jpg"],
        f"predict, lenet, {options.images // 10:,} images": ["predict", "run", "few", "--csv"],
        f"predict, lenet, {options.images:,} images": ["predict", "run", "many", "--csv"],
        f"predict, edge, {photo}": ["predict", MODELS / "edge.net", "photo.jpg", "--overwrite"],
        "evaluate, lenet": ["evaluate", "run"],
        "report, lenet": ["report", "run"],
        "sweep, lenet, 4 trials of an epoch": ["sweep", lenet, "--epochs=1", "--lr=0.01,0.03", "--seed=0,1"],
        "export as ONNX, lenet": ["export", "run", "-o", "lenet.onnx"],
        "export as ONNX, resnet18": ["export", "large.safetensors", "-o", "large.onnx"],
        "export as C, lenet": ["export", "run", "-o", "lenet_c"],
        "export as C, resnet18": ["export", "large.safetensors", "-o", "large_c"],
        "import, lenet": ["import", "lenet.onnx", "-o", "imported", "--overwrite"],
        "import, resnet18": ["import", "large.onnx", "-o", "imported", "--overwrite"],
        "predict, resnet18, one image": ["predict", "large.safetensors", "few/0.jpg"],
    }
    columns = Columns(["command", "first, s", "then, s", "peak, MB"], [[name, "", "", ""] for name in cases], 1)
    with TemporaryDirectory() as scratch:
        os.environ["CONVGEN_CACHE"] = str(Path(scratch, "cache"))
        # A child's peak memory counts from its parent's.
        in_fresh_process(write_inputs, Path(scratch), options.images, options.megapixels)
        measure(["train", lenet, "--epochs=2", "--out=run"], scratch)
        print(*columns.head, sep="\n")
        for name, arguments in cases.items():
            first, _ = measure(arguments, scratch)
            seconds, peaks = zip(*(measure(arguments, scratch) for _ in range(options.repeats)), strict=True)
            figures = f"{first:.2f}", f"{statistics.median(seconds):.2f}", f"{max(peaks):.0f}"
            print(columns.line([name, *figures]), flush=True)


if __name__ == "__main__":
    main()
