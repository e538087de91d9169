"""Weights of version 1 go on reading images as they were trained on them. The expected values are that release's."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from convgen.data.schema import Schema
from convgen.training.splits import load_splits
from tests.data_files import model_state, save
from tests.image_files import exif, png16, tiff, write

_COUNTS = np.arange(23 * 31 * 4).reshape(23, 31, 4)
DEEP = (_COUNTS**2 * 7919 % 65536).astype(np.uint16)
BYTES = (DEEP % 251).astype(np.uint8)
BLACK, GREEN = (0, 0, 0), (0, 128, 0)


def write_odd_images(folder):
    save(folder / "a/1.png", BYTES)
    save(folder / "a/2.png", BYTES[..., :3], exif=exif(6))
    save(folder / "a/3.tif", BYTES[..., :3], exif=exif(8))
    save(folder / "a/4.tif", BYTES)
    write(folder / "b/5.png", png16, DEEP[..., 0])
    write(folder / "b/6.png", png16, DEEP[..., :3])
    write(folder / "b/7.tif", tiff, DEEP[..., 0] / np.float32(65535))
    write(folder / "b/8.tif", tifffile.imwrite, np.moveaxis(BYTES[..., :2], -1, 0))


def write_masks(folder, kind):
    is_set = BYTES[..., 0] > 99
    mask = {"greys": np.where(is_set, 255, BYTES[..., 1] // 8), "colours": np.uint8([BLACK, GREEN])[is_set * 1]}.get(
        kind
    )
    if mask is None:
        mask = Image.fromarray(np.uint8(is_set))
        mask.putpalette([*GREEN, *BLACK])
    save(folder / "images/1.png", BYTES[..., :3], exif=exif(3))
    save(folder / "masks/1.png", mask)


def fingerprint(folder, shape, layers, **fields):
    return load_splits(model_state(shape, layers), folder, None, Schema(version=1, **fields), None).train.fingerprint


@pytest.mark.parametrize(
    ("channels", "resize", "expected"),
    [
        (1, "crop", "8-8b35768b-67b092b4-f93a987e"),
        (3, "stretch", "8-a1c90523-67b092b4-f93a987e"),
        (4, "crop", "8-fb5d6840-67b092b4-f93a987e"),
    ],
)
def test_odd_images_give_the_same_bytes(tmp_path, channels, resize, expected):
    write_odd_images(tmp_path)
    fields = {"kind": "classes", "class_names": ("a", "b"), "resize": resize}
    assert fingerprint(tmp_path, (channels, 12, 12), "flatten; dense 2", **fields) == expected


@pytest.mark.parametrize(
    ("kind", "palette", "expected"),
    [
        ("greys", ((0, 0, 0), (255, 255, 255)), "1-6c68bd80-f680e482-6522df69"),
        ("colours", ((0, 0, 0), (0, 128, 0)), "1-6c68bd80-f680e482-6522df69"),
        ("palette", ((0, 128, 0), (0, 0, 0)), "1-6c68bd80-f680e482-6522df69"),
    ],
)
def test_masks_give_the_same_classes(tmp_path, kind, palette, expected):
    write_masks(tmp_path, kind)
    assert (
        fingerprint(tmp_path, (3, 12, 12), "conv 2 1; softmax", kind="mask", palette=palette, resize="crop") == expected
    )
