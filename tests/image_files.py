"""Writes image files of many kinds, for the tests of their reading."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from convgen.data.readers.images.loader import streamed_images
from convgen.data.readers.images.transform import ImageTransform
from convgen.state.model_spec import spec_of
from tests.data_files import CLASSIFIER, model_state


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Each new entry makes the cache look at all the others, and these tests make hundreds."""
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path_factory.mktemp("cache")))


def png16(path, values):
    """Pillow writes no 16-bit colours."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    values = np.atleast_3d(values)
    header = struct.pack(">2I5B", *values.shape[1::-1], 16, (0, 4, 2, 6)[values.shape[2] - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def pnm(path, values, white=None, plain=False):
    header = f"P{(2 if plain else 5) + (values.ndim == 3)} {values.shape[1]} {values.shape[0]} "
    body = " ".join(map(str, values.ravel())).encode() if plain else values.astype(values.dtype.newbyteorder(">"))
    path.write_bytes(f"{header}{white or np.iinfo(values.dtype).max}\n".encode() + bytes(body))


def tiff(path, values, planar=False, **options):
    """Rows, columns and bands, as one page."""
    if values.ndim == 3:
        options = {"photometric": "rgb" if values.shape[2] == 3 else "minisblack", **options}
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(path, np.moveaxis(values, -1, 0) if planar and values.ndim == 3 else values, **options)


def pillow(path, values, **options):
    Image.fromarray(values).save(path, **options)


def encoded(path, values, codec, **options):
    path.write_bytes(getattr(imagecodecs, f"{codec}_encode")(values, **options))


def write(path, writer, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer(path, *arguments, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def framing_of(shape, train="", schema=None, layers=CLASSIFIER):
    return ImageTransform.of_inputs(spec_of(model_state(shape, layers, train), schema), "the test")


def streamed(paths, shape, train="", schema=None):
    """The names and inputs that `predict` gets."""
    names, chunks = zip(*streamed_images([*map(str, paths)], framing_of(shape, train, schema)), strict=True)
    return [name for each in names for name in each], np.concatenate(chunks)


def seen(path, shape, train="", schema=None):
    """One image, with its channels last."""
    (inputs,) = streamed([path], shape, train, schema)[1]
    return np.moveaxis(inputs, 0, -1)
