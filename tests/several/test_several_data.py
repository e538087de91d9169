"""Files for models with several inputs and outputs."""

import numpy as np
import pytest

from convgen import Error
from tests.command_line import noise, save_image
from tests.several.toys import KINDS, PAIRS, PETS, SCENES, pets, with_gaps, write_pets, write_scenes
from tests.toys import compiled


def arrays(splits):
    """All rows, whichever part they are in."""
    return splits.train.arrays


def assert_pets(splits, x, y):
    for found, expected in zip(arrays(splits), (x, y), strict=True):
        assert list(found) == list(expected)
        for name, values in expected.items():
            np.testing.assert_allclose(found[name].reshape(values.shape), values, rtol=1e-6, atol=1e-6, err_msg=name)


def test_a_table_with_images_names_and_empty_cells(tmp_path):
    x, y = write_pets(tmp_path, 60)
    splits = compiled(tmp_path, PETS, group="owner").training_data(tmp_path / "pets.csv")
    assert_pets(splits, x, with_gaps(y))
    assert splits.schema.of("kind").class_names == tuple(KINDS)
    assert splits.schema.of("extra").feature_columns == ("weight", "height")
    assert not {*splits.train.groups[splits.train.rows]} & {*splits.validation.groups[splits.validation.rows]}
    assert any("15 samples" in line and "kind" in line for line in splits.left_out())


def test_lines_name_other_columns_and_a_loss_its_own_mark(tmp_path):
    x, y = write_pets(tmp_path, 30)
    table = tmp_path / "pets.csv"
    table.write_text(table.read_text().replace("photo,", "file,").replace(",kind", ",species"))
    with pytest.raises(Error, match=r"no column for the output kind.*`label COLUMN on=kind`"):
        compiled(tmp_path, PETS).training_data(table)
    lines = "label species on=kind; features height weight on=extra; class_names eel dog cat on=kind; drop owner"
    text = PETS.replace("batch 8", f"{lines}; loss cross_entropy ignore=-1 on=kind")
    gaps = with_gaps(y)
    expected = gaps | {"kind": np.nan_to_num(2 - gaps["kind"], nan=-1)}
    assert_pets(compiled(tmp_path, text).training_data(table), x | {"extra": x["extra"][:, ::-1]}, expected)


def test_arrays_go_by_name_and_part(tmp_path):
    (x, y), test = pets(30), pets(6, 1)
    stored = {f"{name}_test": each for side in test for name, each in side.items()}
    stored |= {"photo": x["photo"][:, 0], "x_extra": x["extra"], "kind": y["kind"] + 1, "y_age": with_gaps(y)["age"]}
    stored["kind_test"] = test[1]["kind"] + 1
    np.savez(tmp_path / "pets.npz", **stored)
    splits = compiled(tmp_path, PETS).training_data(tmp_path / "pets.npz")
    assert_pets(splits, x, y | {"age": with_gaps(y)["age"]})
    assert splits.validation.of("kind").targets.tolist() == test[1]["kind"].tolist()
    for changed, message in (
        ({"y_age": y["age"][:5]}, "y_age has 5"),
        ({"age_train": y["age"]}, "both .* may be the output"),
    ):
        np.savez(tmp_path / "bad.npz", **stored | changed)
        with pytest.raises(Error, match=message):
            compiled(tmp_path, PETS).training_data(tmp_path / "bad.npz")


def test_columns_with_a_prefix_and_a_sole_label(tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, 5)).round(2)
    np.savetxt(tmp_path / "t.csv", rows, "%.2f", ",", header="b_0,a_0,price,a_1,b_1", comments="")
    splits = compiled(tmp_path, "a: input 2; b: input 2; concat a; dense 1").training_data(tmp_path / "t.csv")
    x, y = arrays(splits)
    np.testing.assert_allclose(np.hstack([x["a"], x["b"], y]), rows[:, [1, 3, 0, 4, 2]], rtol=1e-6)


def test_folders_go_by_name(tmp_path):
    images, masks = write_scenes(tmp_path, 20)
    (tmp_path / "scenes/scenes.csv").unlink()
    text = "input 3x6x8; t: conv 4 3 pad=same; conv 3 1; softmax; output mask; from t; conv 3 1; output copy"
    x, y = arrays(compiled(tmp_path, text).training_data(tmp_path / "scenes"))
    assert (x == images).all() and (y["mask"] == masks).all() and (y["copy"] == images).all()
    (tmp_path / "scenes/mask/03.png").unlink()
    with pytest.raises(Error, match="mask has no image, or several, for 03"):
        compiled(tmp_path, text).training_data(tmp_path / "scenes")


def test_any_layout_serves_where_one_output_needs_labels(tmp_path):
    for number, pixels in enumerate(noise(12, 3, 6, 8)):
        save_image(tmp_path / "photos" / "abcd"[number % 4] / f"{number}.png", pixels)
    text = "let n = auto(2); input 3x6x8; flatten; dense 5; output embedding; dense n; output kind"
    model = compiled(tmp_path, text)
    assert list(arrays(model.training_data(tmp_path / "photos"))[1]) == ["kind"]
    assert model.definition.output_shapes == {"embedding": (5,), "kind": (4,)}


def test_each_auto_follows_its_own_output(tmp_path):
    write_scenes(tmp_path, 20)
    text = "let kinds = auto(9); let parts = auto(7)\n" + SCENES.replace("conv 3 1", "conv parts 1").replace(
        "dense 2", "dense kinds"
    )
    model = compiled(tmp_path, text)
    model.training_data(tmp_path / "scenes/scenes.csv")
    assert model.definition.output_shapes == {"mask": (3, 6, 8), "light": (2,)}


def test_copies_of_a_sample_stay_on_one_side(tmp_path):
    x, y = pets(60)
    twice = {name: np.concatenate([each, each]) for name, each in (x | y).items()}
    np.savez(tmp_path / "pets.npz", **twice | {"extra": np.arange(240.0).reshape(-1, 2)})
    splits = compiled(tmp_path, PETS).training_data(tmp_path / "pets.npz")
    assert len(splits.validation) and not {*splits.train.rows % 60} & {*splits.validation.rows % 60}
    pairs = {"left": noise(1, 3, 5, 6).repeat(60, 0), "right": noise(60, 3, 5, 6), "same": y["kind"] % 2}
    np.savez(tmp_path / "pairs.npz", **pairs, distance=y["age"])
    assert len(compiled(tmp_path, PAIRS.replace("32x32", "5x6")).training_data(tmp_path / "pairs.npz").validation) == 6
