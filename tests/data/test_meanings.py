"""No value changes its meaning by a guess, and nothing is dropped unnamed."""

import cProfile

import numpy as np
import pytest

import convgen
from convgen.data import cache
from tests.command_line import as_json, noise, refusal, save_image, succeed
from tests.data_files import read
from tests.toys import LINEAR, assert_same_bits, compiled, points


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_small_signals_on_a_large_offset_are_learnt(project, target):
    random, y = np.random.default_rng(0), np.arange(200) % 2
    x = 1e7 + 0.3 + 0.01 * (y[:, None, None] + random.normal(0, 0.2, (200, 1, 8)))
    np.savez("d.npz", x=x, y=y)
    text = "input 1x8; flatten; dense 2; train { optimizer adam lr=0.05 }"
    model = compiled(project, text, target=target)
    assert model.fit("d.npz", epochs=3, out="run", progress=False)[-1]["val_accuracy"] == 1
    assert (convgen.load("run", target=target).predict(x).argmax(axis=1) == y).all()
    model.fit("d.npz", epochs=1, out="more", progress=False)
    whole, resumed = compiled(project, text, target=target), compiled(project, text, target=target)
    whole.fit("d.npz", epochs=4, progress=False)
    resumed.fit(epochs=4, out="run", resume=True, progress=False)
    assert_same_bits(resumed.tensors(), whole.tensors())


def test_a_stated_mean_is_subtracted_before_rounding(project):
    model = compiled(project, "input 1; identity; train { normalize mean=10000000.25 std=0.01 }")
    np.testing.assert_allclose(model.predict([[10000000.26], [10000000.22]]), [[1], [-3]], rtol=1e-5)


def test_targets_that_float32_cannot_tell_apart_are_refused(project):
    with pytest.raises(convgen.Error, match="precision float64"):
        compiled(project, "input 1; dense 1").fit((np.zeros((9, 1)), 1e7 + np.arange(9)[:, None] / 100))


@pytest.mark.parametrize("extreme", [1.001, 1.04, -0.001, 1.5, 200])
def test_units_do_not_depend_on_one_extreme(extreme):
    x = np.random.default_rng(0).random((20, 1, 4, 4))
    x[3, 0, 0, 0] = extreme
    targets = read(x, (1, 4, 4), "conv 1 1; sigmoid", "loss mse").train.targets
    np.testing.assert_array_equal(np.delete(targets, 3, axis=0), np.delete(x, 3, axis=0))


def test_a_slight_overshoot_does_not_stop_a_cross_entropy():
    x = np.random.default_rng(0).random((20, 1, 4, 4))
    x[3, 0, 0, 0] = 1.001
    assert read(x, (1, 4, 4), "conv 1 1; sigmoid").train.targets[3, 0, 0, 0] == 1


def test_targets_in_unknown_units_need_their_range():
    x = 10 * np.random.default_rng(0).random((20, 1, 4, 4))
    with pytest.raises(convgen.Error, match="target_range"):
        read(x, (1, 4, 4), "conv 1 1; sigmoid")
    splits = read(x, (1, 4, 4), "conv 1 1; sigmoid", "target_range 0 10")
    np.testing.assert_allclose(splits.train.targets, x / 10, rtol=1e-6)


@pytest.mark.parametrize("loss", ["", "loss cross_entropy"])
def test_one_hot_targets_after_softmax_are_classes(project, loss):
    x, y = noise(12, 4) / 255, np.arange(12) % 3
    by_number, by_row = (compiled(project, f"input 4; dense 3; softmax; train {{ {loss} }}") for _ in range(2))
    for model, targets in ((by_number, y), (by_row, np.eye(3)[y])):
        model.step(x, targets)
        assert model.fit((x, targets), epochs=1, progress=False)[0]["accuracy"] is not None
    assert_same_bits(by_row.tensors(), by_number.tensors())
    with pytest.raises(convgen.Error, match="loss mse"):
        by_row.step(x, np.full((12, 3), 1 / 2))


@pytest.mark.parametrize("move", ["flip", "shift 1", "crop", "rotate 5"])
@pytest.mark.parametrize("ending", ["flatten; dense 2", "flatten; dense 2; sigmoid", "conv 2 4"])
def test_moving_a_sample_away_from_its_coordinates_is_refused(project, move, ending):
    text = f"input 1x4x4; {ending}"
    data = noise(8, 1, 4, 4), noise(8, *compiled(project, text).definition.output_shape) / 255
    with pytest.raises(convgen.Error, match="augment keep_targets"):
        compiled(project, text, augment=move).training_data(data)
    for augment in (f"{move}; keep_targets", "brightness"):
        assert len(compiled(project, text, augment=augment).training_data(data).train) == 8


def test_moving_a_sample_away_from_a_map_with_other_axes_is_refused(project):
    text, data = "input 1x4x4; conv 2 4x1; reshape 2x4; softmax", (noise(8, 1, 4, 4), noise(8, 4) % 2)
    with pytest.raises(convgen.Error, match="cannot move the targets of a 2x4 output"):
        compiled(project, text, augment="flip").training_data(data)
    assert len(compiled(project, text, augment="flip; keep_targets").training_data(data).train) == 8


def test_arrays_may_have_the_labels_of_a_file_that_counts_from_1(project):
    (x, y), model = points(40), compiled(project, LINEAR)
    np.savez("d.npz", x=x, y=y + 1)
    history = model.fit("d.npz", validation=(x, y + 1), progress=False)
    assert model.evaluate((x, y + 1)) == model.evaluate((x, y))
    assert model.evaluate((x, y))["accuracy"] == history[-1]["val_accuracy"] > 0.7
    assert model.training_data((x, y + 1)).train.targets.tolist() == y.tolist()
    with pytest.raises(convgen.Error, match="may be the names of the classes, which are 1, 2, 3, or the outputs'"):
        model.evaluate((x[y < 2], y[y < 2] + 1))


@pytest.mark.parametrize(
    ("ending", "y", "words"),
    [
        ("dense 1; batchnorm; map (x > 0); dropout 0.1", 1, "no weight has a gradient"),
        ("dense 2; train { loss cross_entropy weights=[0, 0] }", 1, "with every weight 0"),
        ("dense 1; train { loss mse ignore=nan }", np.nan, "every label in the training arrays is nan"),
    ],
)
def test_a_run_that_could_learn_nothing_is_refused(project, ending, y, words):
    with pytest.raises(convgen.Error, match=words):
        compiled(project, f"input 2; {ending}").fit((points(4)[0], np.full(4, y)))


def test_a_comparison_may_gate_a_value(project):
    history = compiled(project, "input 2; dense 2; dropout 0.1; map (x * (x > -9))", optimizer="sgd 0.1").fit(
        (points(8)[0],) * 2
    )
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_scaling_for_other_units_is_refused(project):
    x, y, text = noise(8, 3, 4, 4), np.arange(8) % 2, "input 3x4x4; flatten; dense 2"
    with pytest.raises(convgen.Error, match=r"write `normalize mean=\[127.5\] std=\[63.75\]`"):
        compiled(project, text, normalize="mean=0.5 std=0.25").fit((x, y))
    with pytest.raises(convgen.Error, match="Multiply them by 255"):
        compiled(project, text, normalize="imagenet").fit((x / 255, y))


@pytest.mark.parametrize(
    ("labels", "ending"),
    [((1, 2, 3), "dense 3"), ((-1, 1), "dense 2"), ((-1, 1), "dense 1; sigmoid"), ((3, 5, 9), "dense 3")],
)
def test_labels_that_do_not_count_from_0_are_names(labels, ending):
    y = np.arange(30) % len(labels)
    np.savez("d.npz", x=noise(30, 4), y=np.array(labels, float)[y])
    splits = read("d.npz", (4,), ending)
    assert splits.schema.class_names == tuple(map(str, labels))
    assert splits.train.targets.ravel().tolist() == y.tolist()


def test_no_class_moves_onto_an_ignored_number():
    np.savez("d.npz", x=noise(32, 4), y=np.arange(32) % 4)
    with pytest.raises(convgen.Error, match="row 3 has 3"):
        read("d.npz", (4,), "dense 3", "loss cross_entropy ignore=0")


def test_the_loss_ignores_the_void_of_masks(project):
    for number, pixels in enumerate(noise(20, 3, 6, 8)):
        mask = pixels.argmax(axis=0).astype(np.uint8)
        mask[0] = 255
        save_image(project / f"scenes/images/{number}.png", pixels)
        save_image(project / f"scenes/masks/{number}.png", mask)
    (project / "m.net").write_text('input 3x6x8; conv 3 1; softmax; train { data "scenes"; epochs 1 }')
    succeed("train", "m.net")
    succeed("train", "m.net", "--resume", "--epochs=2")
    assert sum(each["pixels"] for each in as_json("evaluate", "runs/m")["classes"]) == 2 * 5 * 8


def test_matching_classes_takes_no_more_calls_for_each_as_they_grow():
    calls = []
    for count in (10, 200, 2000):  # the first only imports
        np.savez(f"{count}.npz", x=noise(count, 8), y=[f"class {number}" for number in range(count)])
        with cProfile.Profile() as profile:
            assert len(read(f"{count}.npz", (8,), f"dense {count}").schema.class_names) == count
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[2] < 10 * calls[1]


def test_flat_samples_with_alternating_channels_need_that_said():
    x = np.cumsum(np.random.default_rng(0).normal(size=(40, 3, 16)), axis=2) + np.array([[0], [20], [-20]])
    np.savez("last.npz", x=x.transpose(0, 2, 1).reshape(40, -1), y=np.arange(40) % 3)
    np.savez("first.npz", x=x.reshape(40, -1), y=np.arange(40) % 3)
    with pytest.raises(convgen.Error, match="channel_axis last"):
        read("last.npz", (3, 16))
    for splits in (read("first.npz", (3, 16)), read("last.npz", (3, 16), train="channel_axis last")):
        np.testing.assert_array_equal(splits.train.inputs, x)


def test_weights_that_know_only_numbers_get_no_names_by_a_guess(project):
    """Like a model from PyTorch's ImageFolder, whose third output is the class `10`."""
    names = sorted(map(str, range(12)))
    for output, name in enumerate(names):
        save_image(project / "photos" / name / "a.png", 255 * np.eye(12, dtype=np.uint8)[output][None])
    model = compiled(project, "input 1x1x12; flatten; dense 12 bias=false; train { normalize none }")
    model.load({"dense1.weight": np.eye(12)})
    model.save("w.safetensors")
    assert "--class-order text" in refusal("evaluate", "w.safetensors", "--data=photos")
    for settings in ({"class_order": "text"}, {"class_names": names}):
        assert convgen.load("w.safetensors", **settings).evaluate("photos")["accuracy"] == 1


@pytest.mark.parametrize("classes", [2, 3])
def test_resizing_goes_with_the_weights(project, classes):
    for number, pixels in enumerate(noise(12, 4, 16)):
        save_image(project / "two" / "ab"[number % 2] / f"{number}.png", pixels)
        save_image(project / "new" / "xyz"[number % classes] / f"{number}.png", pixels)
    text = "let n = 2; input 1x4x4; conv 2 1; flatten; dense n"
    compiled(project, text, resize="stretch").fit("two", epochs=0, out="run", progress=False)
    assert compiled(project, text, weights="run", set={"n": classes}).training_data("new").schema.resize == "stretch"


def test_saving_over_an_array_does_not_reach_a_run(project, monkeypatch):
    monkeypatch.setattr(cache, "SMALL", 100)
    x = noise(3000, 4)
    np.save("x.npy", x)
    np.save("y.npy", np.arange(3000) % 3)
    splits = read(project, (4,), "dense 3")
    np.save("x.npy", np.zeros(1))
    np.testing.assert_array_equal(splits.train.inputs, x)


def test_a_zeroed_block_in_the_cache_is_decoded_again(project, monkeypatch):
    monkeypatch.setenv("CONVGEN_CACHE", str(project / "cache"))
    for number, pixels in enumerate(x := noise(6, 64, 64)):
        save_image(project / "photos" / "ab"[number // 3] / f"{number}.png", pixels)
    read("photos", (1, 64, 64))
    with max((project / "cache/data").glob("*.arrays"), key=lambda path: path.stat().st_size).open("r+b") as entry:
        entry.seek(8192)
        entry.write(bytes(4096))
    np.testing.assert_array_equal(read("photos", (1, 64, 64)).train.inputs[:, 0], x)


def test_whatever_is_not_used_is_counted_and_named(project):
    for number, pixels in enumerate(noise(60, 4, 4)):
        save_image(
            project / "photos" / ("train", "val", "test")[number % 3] / "ab"[number % 2] / f"{number}.png", pixels
        )
    for name in ("train/a/scan1.dcm", "train/b/scan2.dcm", "notes.txt", "train/a/.DS_Store"):
        (project / "photos" / name).write_text("x")
    (project / "m.net").write_text('input 1x4x4; flatten; dense 2; train { data "photos"; epochs 1 }')
    shown = succeed("data", "m.net").out
    assert all(f"{part}: 20 samples" in shown for part in ("train", "validation", "test"))
    assert not (project / "runs").exists() and not (project / "build").exists()
    for text in (shown, succeed("train", "m.net").err):
        assert "2 files" in text and "train/a/scan1.dcm, train/b/scan2.dcm" in text
        assert "notes.txt" in text and "DS_Store" not in text
    assert as_json("evaluate", "runs/m")["samples"] == 20


def test_arrays_that_are_not_used_are_named(project):
    np.savez("d.npz", x=noise(30, 4), y=np.arange(30) % 3, depth=noise(30, 4))
    assert read("d.npz", (4,), "dense 3").left_out() == [f"1 array of {project / 'd.npz'}: depth"]
