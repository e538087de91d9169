"""Trains models/keywords.net on folders of recordings: python -m benchmarks.keywords DATA [PART ...]

whole:  the time and accuracy of `convgen train` in a fresh process, with empty caches.
device: the accuracy of the int8 export on Cortex-M4 under qemu, fed 16-bit samples, and its instructions and memory.
epoch:  how much of the bare step's speed an epoch keeps. That step runs again and again on one batch.
heap:   the peak that tracemalloc sees in reading and one epoch, for made-up recordings and for ten times as many.
"""

import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

import convgen
from benchmarks import MODELS, cortex_m
from benchmarks.cold_start import show, watch
from benchmarks.logs import speeds
from benchmarks.options import new_parser
from convgen.util.progress import without_notes

MODEL, CPU = MODELS / "keywords.net", "cortex-m4"


def compiled(options, **settings):
    return convgen.compile(MODEL, target="cpu", threads=options.threads, **settings)


def whole(options):
    runs = []
    for seed in options.seeds:
        settings = f"--data={options.data.absolute()}", f"--seed={seed}", f"--threads={options.threads}"
        with TemporaryDirectory() as folder:
            runs.append(watch(["-m", "convgen", "train", MODEL, "--target=cpu", *settings], folder))
    show("To the first step", [run.first_step for run in runs], "s")
    show("The whole command", [run.total for run in runs], "s")
    show("Validation accuracy at the end", [run.accuracies[-1][1] for run in runs], "%")


def device(options):
    model = compiled(options, seed=options.seeds[0])
    model.fit(options.data, progress=False)
    x, y = model.training_data(options.data).validation.take(slice(None))
    with TemporaryDirectory() as scratch:
        instructions, ram, flash = cortex_m.measured(model.quantize(options.data), CPU, folder := Path(scratch))
        (x * 32768).round().clip(-32768, 32767).astype("<i2").tofile(folder / "given")
        cortex_m.emulated(cortex_m.HERE / "keywords_on_device.c", CPU, folder)
        scores = np.fromfile(folder / "results", np.int8).reshape(len(x), -1)
    floats, integers = (np.mean(each.argmax(axis=1) == y) for each in (model.predict(x), scores))
    print(f"Validation accuracy: {floats:.2%} in floats, and {integers:.2%} in int8 on {CPU}")
    print(f"{instructions:,} instructions, {ram:,} bytes of RAM and {flash:,} of flash", flush=True)


def epoch(options):
    bare, kept = speeds(compiled(options), options.data, rounds=9)
    print(f"An epoch takes {kept:,.0f} samples a second, {kept / bare:.0%} of the bare step's", flush=True)


def heap(options):
    random = np.random.default_rng(0)
    for count in (100, options.n, 10 * options.n):  # the first builds and imports
        with TemporaryDirectory() as scratch:
            for number in range(count):
                (folder := Path(scratch, str(number % 10))).mkdir(exist_ok=True)
                soundfile.write(folder / f"{number}.wav", random.normal(0, 0.1, 4000), 8000)
            tracemalloc.start()
            compiled(options).fit(scratch, epochs=1, progress=False)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        if count >= options.n:
            print(f"A heap of {peak / 1e6:.0f} MB for {count:,} recordings of {count * 0.032:,.0f} MB", flush=True)


def main():
    parts = {each.__name__: each for each in (whole, device, epoch, heap)}
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(parts)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("-n", type=int, default=1000, help="recordings for `heap`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)}")
    with without_notes():
        for name in options.parts or parts:
            parts[name](options)


if __name__ == "__main__":
    main()
