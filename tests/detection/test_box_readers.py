"""Boxes as annotation tools write them."""

import json

import numpy as np
import pytest

import convgen
from tests.box_files import NAMES, coco_content, save_turned, scene, voc_text, write, write_part, yolo_text
from tests.command_line import run, save_image

MODEL = "let classes = auto(5)\ninput 3x48x48\nconv 4 8 stride=8\ndetect classes\n"
TRAIN, VALID = range(6), range(6, 9)


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "toy.net", MODEL)
    return tmp_path / "set"


def read(root, data=None, **settings):
    return convgen.compile(root.parent / "toy.net", target="cpu", **settings).training_data(data or root)


def refusal(root, **settings):
    with pytest.raises(convgen.Error) as error:
        read(root, **settings)
    return str(error.value)


def rows_of(split, number=0):
    targets = split.take(slice(None))[1][number]
    return targets[targets[:, 0] >= 0]


def assert_scenes(split, numbers, names=NAMES):
    """A 96x48 photo is halved, and lies below 12 black rows."""
    assert (len(split), split.schema.class_names) == (len(numbers), names)
    assert not split.take(slice(None))[0][:, :, :12].any()
    for at, number in enumerate(numbers):
        wanted = np.reshape(scene(number)[1], (-1, 5)) * [1, 0.5, 0.5, 0.5, 0.5] + [0, 0, 12, 0, 12]
        np.testing.assert_allclose(rows_of(split, at)[:, :5], wanted, atol=1e-4)


def one_photo(root, name, text):
    save_image(root / "a.png", scene(0)[0])
    return write(root / name, text)


LAYOUTS = {  # the format, where a part's images and labels lie, and other files
    "ultralytics": (
        "yolo",
        "images/{}",
        "labels/{}",
        {"data.yaml": "path: /gone/set\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: blue\n  1: red\n"},
    ),
    "roboflow_yolo": (
        "yolo",
        "{}/images",
        "{}/labels",
        {
            "data.yaml": "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [blue, red]",
            "README.txt": "Hello",
        },
    ),
    "colab_paths": (
        "yolo",
        "{}/images",
        "{}/labels",
        {"my.yml": "train: /content/x/train/images\nval: C:\\x\\val\\images\nnames: [blue, red]\n"},
    ),
    "labelimg_yolo": ("yolo", "{}", "{}", {"train/classes.txt": "blue\r\nred\r\n"}),
    "label_studio": (
        "yolo",
        "images/{}",
        "labels/{}",
        {"classes.txt": "\ufeffblue\nred\n", "notes.json": '{"categories": [{"id": 0, "name": "blue"}]}'},
    ),
    "darknet": (
        "yolo",
        "obj",
        "obj",
        {
            "obj.names": "blue\nred",
            "train.txt": "".join(f"data/obj/{n:03}.png\n" for n in TRAIN),
            "valid.txt": "006.png\n007.png\n008.png",
        },
    ),
    "yaml_lists": (
        "yolo",
        "images",
        "labels",
        {
            "data.yaml": "train: a.txt\nval: [b.txt]\nnames: [blue, red]",
            "a.txt": "".join(f"./images/{n:03}.png\n" for n in TRAIN),
            "b.txt": "".join(f"/old/images/{n:03}.png\n" for n in VALID),
        },
    ),
    "voc": (
        "voc",
        "VOC2007/JPEGImages",
        "VOC2007/Annotations",
        {"VOC2007/ImageSets/Main/val.txt": "006\n007\n008\n", "VOC2007/ImageSets/Main/red_val.txt": "006 1\n"},
    ),
    "roboflow_voc": ("voc", "{}", "{}", {}),
    "coco": (
        "coco",
        "{}2017",
        "annotations/instances_{}2017.json",
        {"annotations/captions_train2017.json": '{"images": [], "annotations": []}'},
    ),
    "roboflow_coco": ("coco", "{}", "{}/_annotations.coco.json", {}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, root):
    layout, images, labels, others = LAYOUTS[name]
    for part, numbers in (("train", TRAIN), ("val", VALID)):
        write_part(root, numbers, images.format(part), labels.format(part), layout)
    for file, text in others.items():
        write(root / file, text)
    data = read(root)
    assert_scenes(data.train, TRAIN)
    assert_scenes(data.validation, VALID)
    assert not [line for line in data.left_out() if ".png" in line or ".xml" in line or "labels/" in line]


def test_parts_may_have_the_same_file_names(root):
    for part, number in (("train", 2), ("val", 3)):
        for name in ("a", "b"):
            save_image(root / part / "images" / f"{name}.png", scene(number if name == "a" else 5 * number)[0])
        write(root / part / "labels/a.txt", yolo_text(scene(number)[1]))
    write(root / "val/labels/b.txt", "")
    data = read(root, class_names="blue,red")
    assert_scenes(data.train, [2, 10])
    assert_scenes(data.validation, [3, 15])


@pytest.mark.parametrize("data", ["{0}/val", "{0}/val/images", "images={0}/val/images targets={0}/val/labels/*.txt"])
def test_a_part_given_alone_finds_its_names(data, root):
    write_part(root, VALID, "val/images", "val/labels", "yolo")
    write(root / "data.yaml", "names: [blue, red]")
    assert_scenes(read(root, data.format(root)).train, VALID)


def test_a_part_that_the_yaml_names_in_vain_is_held_out(root, capsys):
    write_part(root, range(20), "train/images", "train/labels", "yolo")
    write(root / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [blue, red]")
    assert read(root).is_held_out and "../valid/images" in capsys.readouterr().err


def test_one_coco_file_is_divided_by_its_images_folders(root):
    by_name = {f"{'train' if n in TRAIN else 'val'}\\{n}.png": scene(n)[1] for n in (*TRAIN, *VALID)}
    for number, name in enumerate(by_name):
        save_image(root / name.replace("\\", "/"), scene(number)[0])
    content = coco_content(by_name)
    content["categories"] = [{"id": 0, "name": "shapes", "supercategory": "none"}] + [
        each | {"supercategory": "shapes"} for each in content["categories"]
    ]
    (root / "result.json").write_text(json.dumps(content), encoding="utf-16")
    data = read(root)
    assert_scenes(data.train, TRAIN)
    assert_scenes(data.validation, VALID)


def test_class_numbers_with_gaps_are_names(root):
    one_photo(root, "a.txt", "7 .5 .5 .2 .2\n2.0 .2 .2 .1 .1\n")
    train = read(root).train
    assert train.schema.class_names == ("2", "7") and rows_of(train)[:, 0].tolist() == [1, 0]


def test_yaml_names_stay_text_and_keep_their_order(root):
    one_photo(root, "a.txt", "4 .5 .5 .2 .2")
    write(root / "data.yaml", "names: {0: yes, 1: no, 4: 010}")
    train = read(root).train
    assert train.schema.class_names == ("yes", "no", "010") and rows_of(train)[0, 0] == 2


def test_polygons_and_poses_give_their_boxes(root):
    one_photo(root, "a.txt", "0 .25 .5 .5 .25 .75 1")
    np.testing.assert_allclose(rows_of(read(root).train), [[0, 12, 18, 36, 36, 0]])
    write(root / "a.txt", "0 .5 .625 .5 .75 .1 .1 2 .9 .9 1")
    np.testing.assert_allclose(rows_of(read(root).train), [[0, 12, 18, 36, 36, 0]])
    write(root / "a.txt", "0 .5 .625 .5 .75 .1 .1 .9 .9")
    write(root / "data.yaml", "names: [cat]\nkpt_shape: [2, 2]")
    data = read(root)
    np.testing.assert_allclose(rows_of(data.train), [[0, 12, 18, 36, 36, 0]])
    assert "keypoints" in data.left_out()[0]


def test_boxes_are_cut_to_the_image_and_empty_ones_are_named(root):
    boxes = [(0, -9, 8, 20.5, 60), (0, 5, 5, 5, 9), (0, 100, 0, 120, 9), (0, 0, 0, 8, 8)]
    file = one_photo(root, "a.xml", voc_text(boxes, difficult=[3]))
    data = read(root)
    np.testing.assert_allclose(rows_of(data.train), [[0, 0, 16, 10.25, 36, 0], [0, 0, 12, 4, 16, 1]])
    assert data.left_out() == [
        f"2 of the boxes, for having no area inside their image: line 6 of {file}, line 8 of {file}"
    ]
    shown = run("data", root.parent / "toy.net", "--data", root).out
    assert "1 difficult object" in shown and "resize pad" in shown and "line 6" in shown


@pytest.mark.parametrize(("size", "scale"), [((0, 0), 1), ((192, 96), 2)])
def test_the_stated_size_is_what_boxes_were_drawn_on(size, scale, root):
    one_photo(root, "a.xml", voc_text([(0, *np.multiply([8, 8, 24, 16], scale))], *size))
    np.testing.assert_allclose(rows_of(read(root).train), [[0, 4, 16, 12, 20, 0]])


def box_around_colour(pixels):
    rows, columns = np.nonzero(pixels.max(axis=0) > 200)
    return [(0, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn_on", ["shown", "stored"])
def test_exif_turns(orientation, drawn_on, root):
    shown, ((_, *edges),) = scene(1)
    stored = save_turned(root / "a.png", shown, orientation)
    pixels = shown if drawn_on == "shown" else stored
    write(root / "a.xml", voc_text(box_around_colour(pixels), *pixels.shape[:0:-1]))
    settings = {} if orientation > 4 else {"box_orientation": drawn_on}  # a quarter turn shows in the size
    if settings:
        assert "`box_orientation shown`" in refusal(root) and "a.xml" in refusal(root)
    wanted = np.multiply(edges, 0.5) + [0, 12, 0, 12]  # noqa: RUF005
    np.testing.assert_allclose(rows_of(read(root, **settings).train)[0, 1:5], wanted, atol=1e-4)
    (root / "a.xml").unlink()
    write(root / "a.txt", yolo_text(box_around_colour(pixels), *pixels.shape[:0:-1]))
    settings = {} if drawn_on == "shown" else {"box_orientation": drawn_on}
    np.testing.assert_allclose(rows_of(read(root, **settings).train)[0, 1:5], wanted, atol=1e-4)


def coco_with(old, new):
    text = json.dumps(coco_content({"a.png": [(0, 1, 2, 30, 40)]})).replace("[{", "[\n{")
    assert old in text
    return text.replace(old, new, 1)


GOOD = "0 .5 .5 .2 .2\n\n"
BAD = [
    ("a.txt", GOOD + "0 .5 .5 .2", 3, "has 4 numbers"),
    ("a.txt", GOOD + "0 48 24 10 10", 3, "fractions"),
    ("a.txt", GOOD + "cat .5 .5 .2 .2", 3, "'cat' for a class"),
    ("a.txt", GOOD + "0 0,5 .5 .2 .2", 3, "'0,5'"),
    ("a.txt", GOOD + "0 nan .5 .2 .2", 3, "'nan'"),
    ("a.txt", GOOD + "-1 .5 .5 .2 .2", 3, "class -1"),
    ("a.txt", GOOD + "0 .5 .5 -.2 .2", 3, "negative"),
    ("a.xml", voc_text([(0, 1, 2, "x", 4)]), 4, "'x' for <xmax>"),
    ("a.xml", voc_text([(0, 1, 2, 3, 4)]).replace("<ymax>4</ymax>", ""), 4, "no <ymax>"),
    ("a.xml", voc_text([(0, 1, 2, 3, 4)]).replace("blue", ""), 3, "no <name>"),
    ("a.xml", voc_text([(0, 1, 2, 3, 4)]).replace("</object>", ""), 5, "not valid XML"),
    ("a.xml", voc_text([(0, 1, 2, 3, 4)], 48, 96), 2, "48 by 96 pixels"),
    ("a.json", coco_with('"image_id": 0', '"image_id": 5'), 2, 'id 5, which is not among the "images"'),
    ("a.json", coco_with('"category_id": 3', '"category_id": 4'), 2, '"categories"'),
    ("a.json", coco_with("[1, 2, 29, 38]", "[1, 2, 29]"), 2, "four numbers"),
    ("a.json", coco_with("[1, 2, 29, 38]", "[1, null, 29, 38]"), 2, "must be a number"),
    ("a.json", coco_with("a.png", "b.png"), 3, "b.png, which is not among"),
    ("a.json", coco_with('"width"', "width"), 3, "not valid JSON"),
    ("a.json", coco_with('"id": 8', '"id": 3'), 4, "repeats the id 3"),
    ("data.yaml", "names: [a]\n\ttrain: x", 2, "not valid YAML"),
]


@pytest.mark.parametrize(("name", "text", "line", "problem"), BAD, ids=[each[3] for each in BAD])
def test_a_bad_annotation_is_named_with_its_line(name, text, line, problem, root):
    file = one_photo(root, name, text)
    message = refusal(root)
    assert f"line {line} of {file}" in message and problem in message


def test_a_class_that_the_names_lack_is_refused(root):
    one_photo(root, "a.txt", GOOD + "2 .5 .5 .2 .2")
    write(root / "classes.txt", "cat\ndog\n")
    assert "line 3 of" in refusal(root) and "classes.txt does not name" in refusal(root)


def test_corners_in_place_of_cocos_sizes_are_refused(root):
    write_part(root, range(20), "images", "boxes.json", "coco")
    content = json.loads((root / "boxes.json").read_text())
    for box in (each["bbox"] for each in content["annotations"]):
        box[2:] = box[0] + box[2], box[1] + box[3]
    write(root / "boxes.json", json.dumps(content))
    assert "boxes lie mostly outside their images" in refusal(root)


def test_create_mls_json_is_not_taken_for_coco(root):
    one_photo(root, "a.json", '[{"image": "a.png", "annotations": [{"label": "cat"}]}]')
    assert "A detector reads these layouts" in refusal(root)


def test_cvats_rotated_boxes_give_their_upright_ones(root):
    box, turn = (0, 20, 16, 44, 28), "<attributes><attribute><name>rotation</name><value>90.0</value></attribute>"
    one_photo(root / "voc", "a.xml", voc_text([box]).replace("</object>", f"{turn}</attributes></object>"))
    content = coco_content({"a.png": [box]})
    content["annotations"][0]["attributes"] = {"rotation": 270}
    one_photo(root / "coco", "boxes.json", json.dumps(content))
    plain = one_photo(root / "plain", "a.xml", voc_text([(0, 26, 10, 38, 34)])).parent
    for layout in ("voc", "coco"):
        np.testing.assert_allclose(rows_of(read(root, root / layout).train), rows_of(read(root, plain).train), 1e-5)


def test_fractions_in_a_voc_file_are_refused(root):
    one_photo(root, "a.xml", voc_text([(0, 0.1, 0.2, 0.6, 0.9)]))
    assert "line 4 of" in refusal(root) and "boxes from 0 to 1" in refusal(root)


def test_a_file_of_boxes_that_fits_two_images_is_refused(root):
    one_photo(root, "a.txt", GOOD)
    save_image(root / "a.jpg", scene(1)[0])
    assert "a.txt may hold the boxes of" in refusal(root)


def test_a_yaml_may_list_images_and_an_xml_file_its_encoding(root):
    one_photo(root, "a.txt", GOOD)
    write(root / "data.yaml", "train: [a.png]\nnames: [cat]")
    assert len(rows_of(read(root).train)) == 1
    text = '<?xml version="1.0" encoding="GBK"?>' + voc_text([(0, 1, 2, 30, 40)], names=["猫"])
    one_photo(root / "voc", "a.xml", "").write_bytes(text.encode("gbk"))
    assert read(root, root / "voc").schema.class_names == ("猫",)


def test_two_formats_are_refused_with_lines_that_settle_it(root):
    write_part(root, VALID, "images", "labels", "yolo")
    write_part(root, VALID, "images", "annotations", "voc")
    for line in refusal(root).splitlines()[1:]:
        assert_scenes(read(root, line.strip().removeprefix("data "), class_names="blue,red").train, VALID)


def test_images_with_no_annotations_are_refused_or_named(root):
    save_image(root / "b.png", scene(5)[0])
    assert "YOLO" in refusal(root)
    one_photo(root, "a.xml", voc_text([]))
    assert "no boxes to learn from" in refusal(root)
    one_photo(root, "a.xml", voc_text([(0, 1, 2, 3, 4)]))
    data = read(root)
    assert len(data.train) == 1 and "b.png" in data.left_out()[0]
