"""Time and memory at ten times the classes, epochs, files and pixels: python -m benchmarks.growth

Each job is `convgen train`, `evaluate` and `predict` in turn, as whole processes, with an empty cache.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.cold_start import watch

SMALL = {"classes": 800, "epochs": 300, "files": 4000, "pixels": 1_000_000}


def write_job(folder, classes=2, epochs=1, files=40, pixels=64):
    random, side = np.random.default_rng(0), round(pixels**0.5)
    for number in range(max(files, 6 * classes)):
        path = Path(folder, "photos", f"class {number % classes}", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
        image.resize((side, side), Image.Resampling.NEAREST).save(path, compress_level=1)
    layers = f"input 3x8x8; conv 4 3; relu; global_avgpool; dense {classes}; softmax"
    Path(folder, "job.net").write_text(f'{layers}\ntrain {{ data "photos"; epochs {epochs} }}')


def measure(**sizes):
    commands = ["train", "job.net"], ["evaluate", "runs/job"], ["predict", "runs/job", "photos", "-o", "classes.csv"]
    with TemporaryDirectory() as folder:
        write_job(folder, **sizes)
        runs = [watch(["-m", "convgen", *command], folder) for command in commands]
    return sum(run.total for run in runs), max(run.megabytes for run in runs)


def main():
    print("| Ten times the | From | Seconds | Peak, MB |\n|---|--:|--:|--:|")
    for name, size in SMALL.items():
        (time, memory), (more_time, more_memory) = (measure(**{name: size * factor}) for factor in (1, 10))
        print(f"| {name} | {size:,} | {time:.1f} to {more_time:.1f} | {memory:.0f} to {more_memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
