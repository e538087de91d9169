"""A damaged data file gives finite samples with valid targets, or an error that names it."""

import gzip
import random
import struct
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
import soundfile
import tifffile
from PIL import Image

from convgen import Error
from convgen.data.cache import data_folder
from convgen.data.inputs import read_inputs
from convgen.language import parse_model
from convgen.state.model_spec import spec_of
from convgen.state.model_state import ModelState
from convgen.training.splits import load_splits
from tests.box_files import write, write_part
from tests.command_line import noise, save_image
from tests.data_files import model_state
from tests.fuzz.mutants import ASKED, assert_survives, cut, in_bytes, in_json, in_words
from tests.image_files import exif, own_cache, pillow, png16, pnm, tiff  # noqa: F401
from tests.log_files import log_rows, write_log

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")]
BINARY, TEXT = [in_bytes], [in_words, in_words, in_bytes]
CLASSES, MASKS = "flatten; dense 2; softmax", "conv 2 1; softmax"
PIXELS = noise(8, 9, 3)
DEEP = PIXELS.astype(np.uint16) * 200


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path("specimens", name).mkdir(parents=True)


def trained_on(source, state):
    splits = load_splits(state, source, None, None)
    inputs, targets = splits.train.take(slice(None))
    assert inputs.shape[1:] == state.definition.input_shape and np.isfinite(inputs).all()
    assert np.isfinite(targets).all()
    if splits.task.class_labels:  # the generated code takes them as indices
        labels = targets[targets != splits.task.loss.ignore]
        assert ((labels >= 0) & (labels < state.definition.output_shape[0])).all()
    return splits.schema


def predicted_from(path, state, schema):
    inputs = np.concatenate([chunk for _, chunk in read_inputs([Path(path)], spec_of(state, schema))])
    assert inputs.shape[1:] == state.definition.input_shape and np.isfinite(inputs).all()
    return inputs


def fuzz(path, mutations, state, source="specimens", *, is_input=True):
    """As training data and, if it has inputs, as what a model predicts from."""
    assert_survives(path, mutations, lambda: trained_on(source, state), 6, named="specimens")
    if is_input:
        assert_survives(path, mutations, partial(predicted_from, path, state, trained_on(source, state)), 6)


def assert_cuts_are_noticed(path, state):
    """A format that states its size never gives part of its samples."""
    schema, content = trained_on("specimens", state), Path(path).read_bytes()
    whole = predicted_from(path, state, schema)
    for seed in range(ASKED // 4 or 3):
        Path(path).write_bytes(shorter := cut(content, random.Random(seed)))
        try:
            inputs = predicted_from(path, state, schema)
        except Error:
            continue
        assert np.array_equal(inputs, whole), f"{len(shorter)} of {len(content)} bytes"


def idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"])
def test_idx(name):
    Path("specimens/train-images-idx3-ubyte").write_bytes(idx(noise(4, 3, 3)))
    Path("specimens/train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(np.uint8([0, 1, 1, 0])), mtime=0))
    fuzz(f"specimens/{name}", BINARY, model_state((1, 3, 3), CLASSES), is_input="images" in name)


@pytest.mark.parametrize("name", ["data_batch_1.bin", "batches.meta.txt"])
def test_cifar(name):
    Path("specimens/data_batch_1.bin").write_bytes(np.c_[np.uint8([0, 1]), noise(2, 3072)].tobytes())
    Path("specimens/batches.meta.txt").write_text("cat\ndog\n")
    fuzz(f"specimens/{name}", TEXT, model_state((3, 32, 32), CLASSES), is_input=False)


@pytest.mark.parametrize("name", ["x.npy", "y.npy", "data.npz"])
def test_numpy(name):
    x, y = np.float32(noise(4, 2, 3)), np.arange(4) % 2
    if name == "data.npz":
        np.savez_compressed("specimens/data.npz", x=x, y=np.array(["cat", "dog"])[y])
    else:
        np.save("specimens/x.npy", x), np.save("specimens/y.npy", y)
    fuzz(f"specimens/{name}", TEXT, state := model_state((2, 3), CLASSES), is_input=name != "y.npy")
    if name != "y.npy":
        assert_cuts_are_noticed(f"specimens/{name}", state)


def pages(path, **options):
    first, second = map(Image.fromarray, (PIXELS, ~PIXELS))
    first.save(path, save_all=True, append_images=[second], **options)


IMAGES = {
    "turned.png": partial(pillow, values=PIXELS, exif=exif(6)),
    "deep.png": partial(png16, values=DEEP),
    "frames.png": pages,
    "turned.jpg": partial(pillow, values=PIXELS, exif=exif(6)),
    "deep.ppm": partial(pnm, values=DEEP, white=60000),
    "plain.ppm": partial(pnm, values=DEEP // 100, white=1000, plain=True),
    "planes.tif": partial(tiff, values=DEEP, planar=True, compression="zlib"),
    "floats.tif": partial(tiff, values=np.float32(PIXELS / 255)),
    "pages.tif": partial(pages, compression="tiff_lzw"),
    "imagej.tif": partial(tifffile.imwrite, data=noise(2, 3, 8, 9), imagej=True, metadata={"axes": "ZCYX"}),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    IMAGES[name](Path("specimens/a", name))
    save_image(Path("specimens/b/other.png"), noise(3, 8, 8, seed=1))
    fuzz(f"specimens/a/{name}", [in_bytes, in_bytes, in_words], state := model_state((3, 8, 8), CLASSES))
    if name != "plain.ppm":  # whose last number may lose a digit
        assert_cuts_are_noticed(f"specimens/a/{name}", state)


@pytest.mark.parametrize("name", ["masks/0.png", "masks/1.tif", "train.txt"])
def test_masks_and_lists(name):
    for number, suffix in enumerate(["png", "tif"]):
        save_image(Path(f"specimens/images/{number}.png"), noise(3, 8, 8, seed=number))
        save_image(Path(f"specimens/masks/{number}.{suffix}"), noise(8, 8, seed=number) % 2)
    write(Path("specimens/train.txt"), "0\n1\n")
    fuzz(f"specimens/{name}", TEXT, model_state((3, 8, 8), MASKS), is_input=False)


def test_the_cache_is_made_again():
    for seed, name in enumerate("ab"):
        save_image(Path(f"specimens/{name}/0.png"), noise(3, 8, 8, seed=seed))
    state = model_state((3, 8, 8), CLASSES)
    expected = load_splits(state, "specimens", None, None).train.take(slice(None))[0].copy()

    def read():
        assert np.array_equal(load_splits(state, "specimens", None, None).train.take(slice(None))[0], expected)

    def in_index(content, draw):
        start = content.rindex(b'{"source"')
        return content[:start] + in_bytes(content[start:], draw)

    assert_survives(min(data_folder().glob("*.arrays")), [in_bytes, in_index], read, 20)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "tif"])
def test_volumes(suffix):
    for seed, name in enumerate("ab"):
        path, voxels = Path(f"specimens/{name}/scan.{suffix}"), np.float32(noise(2, 4, 5, seed=seed))
        if suffix == "tif":
            tifffile.imwrite(path, voxels, photometric="minisblack")
        else:
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(path)
    fuzz(path, BINARY, state := model_state((1, 2, 4, 4), CLASSES))
    assert_cuts_are_noticed(path, state)


def test_a_volume_that_states_a_huge_size_is_refused_unread(monkeypatch):
    content = bytearray(nibabel.Nifti1Image(noise(2, 4, 5), np.eye(4)).to_bytes())
    content[42:48] = struct.pack("=3h", 2000, 2000, 2000)
    Path("scan.nii.gz").write_bytes(gzip.compress(content))
    monkeypatch.delattr(nibabel, "as_closest_canonical")
    with pytest.raises(Error, match=r"scan\.nii\.gz is cut short"):
        predicted_from("scan.nii.gz", model_state((1, 2, 4, 4), CLASSES), None)


@pytest.mark.parametrize("shape, count", [((1, 4, 4), 1), ((1, 4, 4), 120), ((1, 2, 4, 4), 2)])
def test_tiff_pages_that_link_in_a_loop_are_refused(shape, count):
    tifffile.imwrite("loop.tif", noise(count, 4, 5), photometric="minisblack", metadata=None, byteorder="<")
    with tifffile.TiffFile("loop.tif") as file:
        first, last_link = file.pages.first.offset, file.pages.next_page_offset
    content = bytearray(Path("loop.tif").read_bytes())
    struct.pack_into("<I", content, last_link, first)
    Path("loop.tif").write_bytes(content)
    with pytest.raises(Error, match=r"loop\.tif.*in a loop"):
        predicted_from("loop.tif", model_state(shape, CLASSES), None)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "aiff"])
def test_recordings(suffix):
    for seed, name in enumerate("ab"):
        soundfile.write(path := f"specimens/{name}/word.{suffix}", noise(300, seed=seed) / 512, 8000)
    fuzz(path, BINARY, ModelState(parse_model(f"input 1x128 rate=4000; {CLASSES}", "toy.net"), "cpu", 1))


TABLES = {
    "plain.csv": "id,x0,x1,label\n7,1.5,-2e3,cat\n9,0.25,4,dog\n12,3,.5,cat\n",
    "european.csv": 'Weights\n\nx0;x1;label\n"1.234,5";2;"a;b"\n0,25;4;é\n3;1,5;é\n',
    "bare.tsv": "1\t0.5\t2.5\n0\t1.5\t3\n1\t2.5\t7\n",
    "spaced.csv": "label,pixels,usage\n1,0 12,train\n0,3 255,train\n1,4 4,test\n",
    "series.ts": "@problemName M\n@univariate true\n@classLabel true up down\n@data\n1,2:up\n3,4.5:down\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(name):
    fuzz(path := write(Path("specimens", name), TABLES[name]), TEXT, model_state((2,), CLASSES), path)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_binary_tables(suffix):
    path, columns = Path(f"specimens/table.{suffix}"), {"x0": [1.5, 2, 3], "x1": [4, 0, 1], "label": ["a", "b", "a"]}
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path, store_schema=False)
    else:
        book = openpyxl.Workbook()
        for row in [list(columns), *zip(*columns.values(), strict=True)]:
            book.active.append(row)
        book.save(path)
    fuzz(path, BINARY, model_state((2,), CLASSES), path)


def test_a_nul_in_a_table_with_two_kinds_of_mark_is_named():
    path = write(Path("specimens/table.csv"), "x0,x1,label\n" + "1,2,a|b\n3,4,c\n" * 5 + "5,6\0,c\n7,8,c\n")
    with pytest.raises(Error, match=r"table\.csv"):
        trained_on(path, model_state((2,), "dense 3; sigmoid"))


def test_a_table_of_images():
    for number in range(2):
        save_image(Path(f"specimens/a/{number}.png"), noise(3, 8, 8, seed=number))
    path = write(Path("specimens/labels.csv"), "file,tags\na/0.png,wet|cold\n1,cold\n")
    fuzz(path, TEXT, model_state((3, 8, 8), "flatten; dense 2; sigmoid"), path)


@pytest.mark.parametrize("time", ["{}.5", "2025-03-01T12:00:{:02}.5+01:00", "12:00:{:02}"])
def test_logs(time):
    rows = [[time.format(number), *row[1:]] for number, row in enumerate(log_rows(2, 6))]
    path = write_log(Path("specimens/log.csv"), rows)
    fuzz(path, TEXT, model_state((2, 4), CLASSES, "window stride=2"), path, is_input=False)


@pytest.mark.parametrize(
    "layout, name",
    [("yolo", "labels/002.txt"), ("yolo", "data.yaml"), ("voc", "labels/002.xml"), ("coco", "labels.json")],
)
def test_boxes(layout, name):
    write_part(Path("specimens"), [1, 2], "images", name if layout == "coco" else "labels", layout)
    if layout == "yolo":
        write(Path("specimens/data.yaml"), "path: .\ntrain: [images]\nnc: 2\nnames:\n  0: blue\n  1: red\n")
    state = model_state((3, 16, 16), "conv 4 8 stride=8; detect 2")
    fuzz(f"specimens/{name}", [in_json, in_json, in_words] if layout == "coco" else TEXT, state, is_input=False)
