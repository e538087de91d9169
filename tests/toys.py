"""Small models and data for the tests of the API, the trainer and the commands. Shared, so each is built once."""

import gzip

import numpy as np

import convgen

CLASSIFIER = """\
let units = 3
input 2x4x5
conv 3 3 bias=false; batchnorm; relu
flatten; dropout 0.1
dense units
train { batch 16; epochs 2; optimizer adam lr=0.01 }
"""
LINEAR = "input 2\ndense 3\ntrain { batch 4; optimizer sgd lr=0.1 }\n"


def write_model(folder, text=CLASSIFIER, name="toy.net"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def compiled(folder, text=CLASSIFIER, target="cpu", **options):
    return convgen.compile(write_model(folder, text), target=target, **options)


def pictures(count, seed=0):
    """For CLASSIFIER: noise, with a bright row that tells the class."""
    random = np.random.default_rng(seed)
    y = np.arange(count) % 3
    x = random.integers(0, 100, (count, 2, 4, 5), np.uint8)
    x[np.arange(count), 0, y] += 150
    return x, y


def points(count, seed=0):
    """For LINEAR."""
    x = np.random.default_rng(seed).standard_normal((count, 2), np.float32)
    return x, np.digitize(x[:, 0], [-0.5, 0.5])


def idx_bytes(array):
    code = {"u1": 0x08, "i4": 0x0C, "f4": 0x0D}[array.dtype.str[1:]]
    sizes, values = np.array(array.shape, ">u4"), array.astype(array.dtype.newbyteorder(">"))
    return bytes([0, 0, code, array.ndim]) + sizes.tobytes() + values.tobytes()


def write_idx(folder, x, y, pattern="train-{}-idx{}-ubyte.gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for field, array in (("images", x), ("labels", y.astype(np.uint8))):
        content = idx_bytes(array)
        path = folder / pattern.format(field, array.ndim)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return folder


def assert_same_bits(first, second):
    assert list(first) == list(second)
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name
