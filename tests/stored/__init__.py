"""Runs that commit 372f13b stored, and the data that they were trained on.

Each folder is `convgen train NAME.net --out runs/NAME --stop-after 2 --threads 1` on the data of `write_data`.
`expected.npz` has that commit's `predict -o FILE.npy` for each run's inputs, and its outputs after `--resume`.
"""

import numpy as np
from PIL import Image

# By run: what to predict from.
INPUTS = {"photos": "photos", "deep": "deep", "masks": "scenes/images", "table": "table.csv", "arrays": "arrays.npz"}


def pattern(seed, *shape):
    """Bytes that look random, and that no change of NumPy's generators alters."""
    counts = np.arange(np.prod(shape), dtype=np.int64) + 1000 * seed
    return (counts * counts % 9973 * 37 % 256).astype(np.uint8).reshape(shape)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_data(folder):
    for number in range(40):
        label, size = "ab"[number % 2], [(6, 6), (4, 16), (9, 7)][number % 3]
        save(folder / f"photos/{label}/{number}.png", pattern(number, *size, 3 + (number % 5 == 0)))
        save(folder / f"deep/{label}/{number}.png", pattern(number, *size).astype(np.uint16) * 40 + 20000)
        save(folder / f"scenes/images/{number}.png", pattern(number, 6, 12, 3))
        save(folder / f"scenes/masks/{number}.png", (pattern(number, 6, 12, 3)[..., 0] > 127).astype(np.uint8) * 255)
    rows = [",".join([*map(str, row / 8), "uvw"[at % 3]]) for at, row in enumerate(pattern(1, 60, 6))]
    (folder / "table.csv").write_text("\n".join(["ax_0,ay_0,ax_1,ay_1,ax_2,ay_2,label", *rows]))
    np.savez(folder / "arrays.npz", x=pattern(2, 40, 5) / 100, y=np.arange(40) % 2)
