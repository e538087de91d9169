"""Trains models/detector.net on a data set of boxes: python -m benchmarks.detection DATA [whole] [epoch] [heap]

whole: the time and mAP of `convgen train` in a fresh process, with empty caches.
epoch: how much of the bare step's speed an epoch keeps, with shuffling and augmentation.
heap:  the peak that tracemalloc sees in reading and one epoch, on made-up data in each layout, and on ten times that.
"""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import convgen
from benchmarks import MODELS
from benchmarks.options import new_parser
from benchmarks.processes import in_fresh_process
from benchmarks.timing import Contender, trial
from convgen.util.console import plain_failures
from tests.box_files import write_part

MODEL = MODELS / "detector.net"


def whole(options):
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "convgen", "train", MODEL, "--data", options.data.absolute(), "--target=cpu"]
        command += [f"--threads={options.threads}", f"--seed={options.seed}"]
        began = perf_counter()
        subprocess.run(
            command, cwd=scratch, env=os.environ | {"CONVGEN_CACHE": scratch}, check=True, capture_output=True
        )
        seconds = perf_counter() - began
        last = json.loads(Path(scratch, "runs/detector/metrics.jsonl").read_text().splitlines()[-1])
    print(f"{seconds:.1f} s; validation mAP50 {last['val_map50']:.3f}, mAP50-95 {last['val_map']:.3f}", flush=True)


def epoch(options):
    """Bare steps and epochs take turns, as a machine's speed drifts."""
    model = convgen.compile(MODEL, target="cpu", threads=options.threads)
    plain = convgen.compile(MODEL, target="cpu", threads=options.threads, augment="none")
    batch, shares = model.definition.settings.batch, []
    x, y = plain.training_data(options.data).train.take(slice(batch))
    bare = Contender("convgen", lambda: plain.step(x, y, lr=1e-4), plain.predict)
    with model.trainer(options.data, epochs=7) as trainer:
        after = trial(bare, seconds=0.3)
        for _ in trainer.epochs():
            for samples in trainer.slices(trainer.shuffled()):
                trainer.run(samples)
            result = trainer.finish_epoch()
            before, after = after, trial(bare, seconds=0.3)
            shares.append(result.samples_per_second / batch * (before + after) / 2)
            print(f"{result}; {shares[-1]:.0%}", flush=True)
    print(f"An epoch runs at {median(shares):.0%} of the bare step's speed")


def _peak_heap(folder):
    def fit(name):
        model = convgen.compile(MODEL, target="cpu", threads=1, set={"shape": "3x48x96", "width": 4})
        model.fit(folder / name, epochs=1, progress=False)

    fit("few")  # builds and imports
    tracemalloc.start()
    fit("data")
    return tracemalloc.get_traced_memory()[1] / 1e6


def heap(options):
    for layout, labels in (("yolo", "labels"), ("voc", "Annotations"), ("coco", "boxes.json")):
        for count in (options.n, 10 * options.n):
            with TemporaryDirectory() as scratch:
                write_part(Path(scratch, "few"), range(20), "images", labels, layout)
                write_part(Path(scratch, "data"), range(20, 20 + count), "images", labels, layout)
                print(f"{layout}, {count:,} images: {in_fresh_process(_peak_heap, Path(scratch)):.0f} MB", flush=True)


def main():
    parts = {each.__name__: each for each in (whole, epoch, heap)}
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(parts)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-n", type=int, default=600, help="images for `heap`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    with plain_failures():
        main()
