"""Time and heap to load each data format, at n and 10n samples: python -m benchmarks.loading [FORMAT ...]

A load is all that happens before the first step: reading, checking, holding out, and learning the input scaling.
Each runs in a fresh process, first with an empty cache and then with a full one. The files are in the page cache.
The heap is the peak that tracemalloc sees in a third, cold load, without the decoding processes.
"""

import argparse
import gzip
import os
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from benchmarks.processes import in_fresh_process
from convgen.language import parse_model
from convgen.state.model_state import ModelState
from convgen.training.initialization import initialize_from
from convgen.training.splits import load_splits
from convgen.util.console import plain_failures
from tests.toys import idx_bytes

DIGITS = "input 1x28x28; flatten; dense 10"
COLOUR = "input 3x32x32; flatten; dense 10"
DIFFERENT = 200  # samples, which then repeat


def samples(count, *shape):
    pixels = np.random.default_rng(0).integers(0, 256, (DIFFERENT, *shape), np.uint8)
    return pixels[np.arange(count) % DIFFERENT], (np.arange(count) % 10).astype(np.uint8)


def idx(folder, count):
    for name, array in zip(("images-idx3", "labels-idx1"), samples(count, 28, 28), strict=True):
        (folder / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(array), 1))
    return DIGITS


def cifar(folder, count):
    x, y = samples(count, 3072)
    np.column_stack([y, x]).tofile(folder / "data_batch_1.bin")
    return COLOUR


def npy(folder, count):
    for name, array in zip("xy", samples(count, 3, 32, 32), strict=True):
        np.save(folder / name, array)
    return COLOUR


def npz_channels_last(folder, count):
    x, y = samples(count, 32, 32, 3)
    np.savez_compressed(folder / "data.npz", x=x, y=y)
    return COLOUR


def write_table(folder, count, header, rows):
    with (folder / "train.csv").open("w") as file:
        file.write(f"label,{header}\n")
        file.writelines(f"{number % 10},{rows[number % len(rows)]}\n" for number in range(count))


def csv_pixels(folder, count):
    rows = [",".join(map(str, row)) for row in samples(DIFFERENT, 784)[0]]
    write_table(folder, count, ",".join(f"pixel{number}" for number in range(784)), rows)
    return DIGITS


def csv_values(folder, count):
    rows = [",".join(f"{value:.6f}" for value in row) for row in np.random.default_rng(0).normal(size=(DIFFERENT, 90))]
    write_table(folder, count, ",".join(f"v{number}" for number in range(90)), rows)
    return "input 90; dense 10"


def write_images(paths, size, mode="RGB", top=256):
    """Smooth ones, as noise is slow to decode."""
    from PIL import Image

    content = None
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        if content is None:
            coarse = Image.fromarray(
                np.random.default_rng(0).integers(0, top, (8, 8, 3), np.uint8)[..., : len(mode)].squeeze()
            )
            coarse.resize(size, Image.Resampling.BICUBIC if top == 256 else Image.Resampling.NEAREST).save(path)
            content = path.read_bytes()
        path.write_bytes(content)


def class_folders(folder, count):
    write_images((folder / str(number % 10) / f"{number}.jpg" for number in range(count)), (32, 32))
    return COLOUR


def csv_files(folder, count):
    write_images((folder / "train" / f"{number}.jpg" for number in range(count)), (32, 32))
    write_table(folder, count, "id", range(count))
    return COLOUR


def photos(folder, count):
    write_images((folder / str(number % 10) / f"{number}.jpg" for number in range(count)), (2000, 1500))
    return "input 3x224x224; global_avgpool; dense 10"


def masks(folder, count):
    write_images((folder / "images" / f"{number}.jpg" for number in range(count)), (256, 256))
    write_images((folder / "masks" / f"{number}.png" for number in range(count)), (256, 256), "L", 3)
    return "input 3x96x96; conv 3 1; softmax"


# With how many times fewer samples.
FORMATS = dict.fromkeys((idx, cifar, npy, npz_channels_last, csv_pixels, csv_values, class_folders, csv_files), 1)
FORMATS |= {photos: 60, masks: 20}


def load(model, folder, cache, traced=False):
    os.environ["CONVGEN_CACHE"] = str(cache)
    state = ModelState(parse_model(model, "loading.net"), "cpu")
    if traced:
        tracemalloc.start()
    began = perf_counter()
    initialize_from(state, load_splits(state, folder, None))
    return tracemalloc.get_traced_memory()[1] / 1e6 if traced else perf_counter() - began


def main():
    by_name = {write.__name__: write for write in FORMATS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"default: all of {', '.join(by_name)}")
    parser.add_argument("-n", type=int, default=6000, help="photos and masks take fewer")
    options = parser.parse_args()
    if unknown := set(options.formats) - set(by_name):
        parser.error(f"unknown format {min(unknown)}")
    print("| Format | Samples | Files, MB | Cold, s | Warm, s | Heap, MB |\n|---|--:|--:|--:|--:|--:|")
    for name in options.formats or by_name:
        few = max(20, options.n // FORMATS[by_name[name]])
        for count in (few, 10 * few):
            with TemporaryDirectory() as scratch:
                (folder := Path(scratch, "data")).mkdir()
                model = by_name[name](folder, count)
                size = sum(path.stat().st_size for path in folder.rglob("*.*")) / 1e6
                cold, warm = (in_fresh_process(load, model, folder, Path(scratch, "cache")) for _ in range(2))
                heap = in_fresh_process(load, model, folder, Path(scratch, "traced"), True)
            print(f"| {name} | {count:,} | {size:.0f} | {cold:.2f} | {warm:.2f} | {heap:.0f} |", flush=True)


if __name__ == "__main__":
    with plain_failures():
        main()
