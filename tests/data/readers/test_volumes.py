"""Volumes, from their files through training to predictions on their own grids."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

import convgen
from tests.command_line import run, succeed
from tests.toys import compiled, write_model

SEGMENTER = "input 1x4x6x8; conv 2 1; softmax; train { batch 4; epochs 12; optimizer adam 0.2; augment flip all }"
TURNED = np.array([[0, -2, 0, 9], [3, 0, 0, -4], [0, 0, -1, 5], [0, 0, 0, 1.0]])


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, values, photometric="minisblack")
    else:
        pytest.importorskip("nibabel").Nifti1Image(values, TURNED).to_filename(path)


def load(path):
    if path.suffix == ".gz":
        image = pytest.importorskip("nibabel").load(path)
        assert (image.affine == TURNED).all()
        return np.asarray(image.dataobj)
    return np.load(path) if path.suffix == ".npy" else tifffile.imread(path)


def blocks(seed, shape):
    """A mask of large blocks, which survive resizing."""
    return np.kron(np.random.default_rng(seed).random(shape) < 0.5, np.ones((4, 4, 4))).astype(np.uint8)


@pytest.mark.parametrize(
    ("image", "mask", "shape"),
    [
        ("imagesTr/case_{}_0000.nii.gz", "labelsTr/case_{}.nii.gz", (3, 2, 4)),
        ("images/{}.tif", "masks/{}_mask.tif", (2, 3, 4)),
        ("p{}/image.npy", "p{}/mask.npy", (2, 3, 4)),
    ],
)
def test_masks_come_back_on_the_volumes_own_grid(image, mask, shape, tmp_path):
    for number in range(20):
        save(tmp_path / "data" / image.format(number), blocks(number, shape).astype(np.int16) * 900 - 400)
        save(tmp_path / "data" / mask.format(number), blocks(number, shape) * 255)
    model = convgen.compile(write_model(tmp_path, SEGMENTER), target="cpu", threads=1, data=tmp_path / "data")
    assert model.fit(out=tmp_path / "run", progress=False)[-1]["val_mean_iou"] == 1
    succeed("predict", tmp_path / "run", tmp_path / "data" / image.format(3), "-o", tmp_path / "out")
    (written,) = (tmp_path / "out").iterdir()
    assert written.name == Path(image.format(3)).name
    assert np.array_equal(load(written), blocks(3, shape))
    if "tif" in image:
        succeed("report", tmp_path / "run", "-o", tmp_path / "report.html")


def test_class_folders_and_patterns(tmp_path):
    for part, name, number in np.ndindex(2, 2, 3):
        path = tmp_path / ("train", "val")[part] / ("dark", "light")[name] / f"{number}.tif"
        save(path, np.full((3 + number, 5, 9), 100 * name + 10 * part + number, np.uint8))
    file = write_model(tmp_path, "input 1x4x4x4; global_avgpool; dense 2")
    for data in (tmp_path, f"images='{tmp_path}/*/*/*.tif'"):
        splits = convgen.compile(file, target="cpu").training_data(data)
        assert splits.schema.class_names == ("dark", "light")
        assert splits.validation.targets.tolist() == [0, 0, 0, 1, 1, 1]
        np.testing.assert_allclose(splits.train.inputs[4], np.full((1, 4, 4, 4), 101), rtol=1e-6)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"images/a.npy": (4, 5, 6), "masks/b.npy": (4, 5, 6)}, "no mask has the name of"),
        ({"images/a.npy": (4, 5, 6), "masks/a.npy": (4, 5, 7)}, "is 4x5x7, but its volume"),
        ({"images/a.tif": (5, 6), "masks/a.tif": (5, 6)}, "no volume"),
        ({"images/a.npy": (2, 4, 5, 6), "masks/a.npy": (4, 5, 6)}, "has 2 channels, but the model needs 1"),
        ({"images/a.tif": None, "masks/a.npy": (4, 5, 6)}, "cannot read"),
    ],
)
def test_what_does_not_fit_is_named(files, words, tmp_path):
    for name, shape in files.items():
        save(tmp_path / "data" / name, np.zeros(shape or (2, 2), np.uint8))
        if not shape:
            (tmp_path / "data" / name).write_bytes(b"no TIFF")
    result = run("data", write_model(tmp_path, SEGMENTER), "--data", tmp_path / "data")
    assert result.status == 2 and words in result.err


def test_the_same_volumes_are_held_out_at_any_input_size(tmp_path):
    for number, values in enumerate(np.random.default_rng(0).random((40, 4, 4, 4))):
        save(tmp_path / "data" / "ab"[number % 2] / f"{number}.npy", values)
    models = (compiled(tmp_path, f"input 1x{size}x4x4; flatten; dense 2") for size in (4, 3))
    first, second = (each.training_data(tmp_path / "data").validation.rows.tolist() for each in models)
    assert first == second


@pytest.mark.parametrize("saved", ["alike", "turned", "identity", "itk", "unknown", "array"])
def test_a_mask_lies_on_its_volume_however_it_was_saved(saved, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    affines = {"identity": np.eye(4), "itk": np.diag([-1.0, -1, 1, 1]), "unknown": None}
    (masks := tmp_path / "data" / "masks").mkdir(parents=True)
    for number, values in enumerate(np.random.default_rng(0).random((3, 4, 4, 4))):
        save(tmp_path / "data" / "images" / f"{number}.nii", values)
        marks = (values > 0.5).astype(np.uint8) * 255
        mask = nibabel.Nifti1Image(marks, affines.get(saved, TURNED))
        if saved == "array":
            np.save(masks / f"{number}.npy", marks)
        else:
            (nibabel.as_closest_canonical(mask) if saved == "turned" else mask).to_filename(masks / f"{number}.nii")
    model = compiled(tmp_path, "let classes = auto(5); input 1x4x4x4; conv classes 1; softmax")
    train = model.training_data(tmp_path / "data").train
    assert model.definition.output_shape[0] == 2
    assert np.array_equal(train.targets, train.inputs[:, 0] > 0.5)
