"""Which files of a folder are samples, and what their parts, classes and targets are."""

import io
import os
import random
import re
import shutil
import unicodedata
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convgen
from convgen.data.globs import Globs
from convgen.data.readers.tabular.image_paths import images_named_in
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import ModelSpec, Schema
from convgen.data.sources import open_dataset
from convgen.language import parse_model
from convgen.runs.model_copy import model_text_for

SHAPE = (1, 4, 4)
SEGMENTER = ModelSpec(SHAPE, (17, 4, 4), "classes", resize="stretch")
AUTOENCODER = ModelSpec(SHAPE, SHAPE, resize="stretch")
DECOY = 16  # the number in files that must not be read
VERSION_1 = {"resize": "crop", "version": 1}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    """Each new entry has the cache look through all its others, and these tests make hundreds."""
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path_factory.mktemp("cache")))


def classifier(classes=2, **stated):
    return ModelSpec(SHAPE, (classes,), "classes", **stated)


@cache
def encoded(number, suffix):
    pixels = np.full((4, 4), number, np.uint8)
    pixels[-1, -1] *= number != DECOY  # masks of one class are refused
    Image.fromarray(pixels).save(file := io.BytesIO(), Image.registered_extensions()[suffix])
    return file.getvalue()


def write(top, files):
    """Each file is text, or a number that fills an image."""
    for name, content in files.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else encoded(content, path.suffix.lower()))
    return top


def laid_out(top, image, mask=None, decoys=(), parts=("train", "val")):
    """Samples 1 to 3 in the first part, 4 to 6 in the second, and so on. A mask has its image's number."""
    files = {}
    for at, part in enumerate(parts):
        for n in range(3 * at + 1, 3 * at + 4):
            fields = {"part": part, "Part": part.title(), "n": n, "city": "ulm" if n % 2 else "bonn"}
            files |= {name.format(**fields): DECOY for name in decoys}
            files |= {name.format(**fields): n for name in (image, mask) if name}
    return write(top, files)


def numbers(split):
    return split.take(slice(None))[0][:, 0, 0, 0].tolist()


def samples(source, spec):
    """For each part, each image's number with its class or its mask's number."""
    dataset, found = open_dataset(source), {}
    for part in dataset.parts(spec):
        if split := dataset.read(spec, part):
            targets = split.take(slice(None))[1].reshape(len(split), -1)[:, 0].tolist()
            names = split.schema.class_names if split.schema.kind == "classes" else ()
            found[part] = sorted(zip(numbers(split), [names[at] for at in targets] if names else targets, strict=True))
            spec = ModelSpec(**vars(spec) | {"known": spec.known or split.schema})
    return found


def pairs(**parts):
    return {part: [(n, n) for n in each] for part, each in parts.items()}


def offered(source, spec, message):
    """The data that each line of a refusal names."""
    with pytest.raises(convgen.Error, match=message) as error:
        samples(source, spec)
    lines = re.findall(r"^  (data|validation) (.*)", str(error.value), re.MULTILINE)
    return [getattr(parse_model(f"input 1; train {{ {name} {rest} }}", "m.net").settings, name) for name, rest in lines]


TWO_PARTS = pairs(train=(1, 2, 3), validation=(4, 5, 6))
ONE_PART = pairs(train=range(1, 7))
PAIRED = {
    "SegNet's CamVid": ("{part}/0001TP_00{n}.png", "{part}annot/0001TP_00{n}.png"),
    "Kaggle's CamVid": ("CamVid/{part}/Seq05VD_f0{n}.png", "CamVid/{part}_labels/Seq05VD_f0{n}_L.png"),
    "CamVid": ("701_StillsRaw_full/0016E5_0{n}.png", "LabeledApproved_full/0016E5_0{n}_L.png"),
    "one folder": ("{city}{n}.tif", "{city}{n}_mask.tif"),
    "names that are words": ("{city}_{n}_a.tif", "{city}_{n}_a_mask.tif"),
    "DeepGlobe": ("{part}/10{n}_sat.jpg", "{part}/10{n}_mask.png"),
    "tags in front": ("{part}/image_{n}.png", "{part}/mask_{n}.png"),
    "a folder for each patient": (
        "scans/TCGA_{city}/TCGA_{city}_{n}.tif",
        "scans/TCGA_{city}/TCGA_{city}_{n}_mask.tif",
    ),
    "a folder for each sample": ("{part}/case{n}/image.png", "{part}/case{n}/mask.png"),
    "folders for each sample": ("case{n}/images/{n}.png", "case{n}/masks/{n}.png"),
    "an unknown tag": ("{part}/f{n}.png", "{part}/f{n}_L.png"),
    "two formats": ("{n}.jpg", "{n}.png"),
    "DRIVE": ("{part}/images/2{n}_{part}.tif", "{part}/1st_manual/2{n}_manual1.png"),
    "DRIVE in one folder": ("2{n}_training.tif", "2{n}_manual1.png"),
    "Cityscapes": (
        "leftImg8bit_trainvaltest/leftImg8bit/{part}/{city}/{city}_00000{n}_000019_leftImg8bit.png",
        "gtFine_trainvaltest/gtFine/{part}/{city}/{city}_00000{n}_000019_gtFine_labelIds.png",
        "gtFine_trainvaltest/gtFine/{part}/{city}/{city}_00000{n}_000019_gtFine_instanceIds.png",
        "gtFine_trainvaltest/gtFine/{part}/{city}/{city}_00000{n}_000019_gtFine_color.png",
    ),
    "Oxford pets": ("images/{city}_terrier_{n}.jpg", "annotations/trimaps/{city}_terrier_{n}.png"),
    "ADE20K": ("ADE/images/{part}/ADE_{part}_0{n}.jpg", "ADE/annotations/{part}/ADE_{part}_0{n}.png"),
    "Kvasir": ("Kvasir-SEG/images/cju{n}x0y.jpg", "Kvasir-SEG/masks/cju{n}x0y.png", "preview.png"),
    "ISIC": (
        "ISIC-2017_{Part}_Data/ISIC_000{n}.jpg",
        "ISIC-2017_{Part}_Part1_GroundTruth/ISIC_000{n}_segmentation.png",
        "ISIC-2017_{Part}_Data/ISIC_000{n}_superpixels.png",
    ),
    "CVC-ClinicDB": ("Original/{n}.tif", "Ground Truth/{n}.tif"),
    "an unknown word": ("images/ct_0{n}.png", "liver/liver_{n}.png"),
    "one folder of masks": ("images/{part}/{n}.png", "masks/{n}.png"),
    "folders named like parts": ("images/test_{city}/{n}.png", "masks/test_{city}/{n}.png"),
    "flat masks": ("images/{city}/{n}.png", "masks/{n}.png"),
    "results beside": ("images/{n}.png", "masks/{n}.png", "predictions/{n}.png", "runs/a/masks/{n}.png"),
}


@pytest.mark.parametrize("layout", PAIRED)
def test_public_layouts_need_nothing_said(tmp_path, layout):
    image, mask, *decoys = PAIRED[layout]
    expected = TWO_PARTS if "{part}" in image.lower() else ONE_PART
    assert samples(laid_out(tmp_path, image, mask, decoys), SEGMENTER) == expected


def voc(top, lists):
    laid_out(top, "JPEGImages/2007_{n}.jpg", "SegmentationClass/2007_{n}.png", ["SegmentationObject/2007_{n}.png"])
    texts = {f"ImageSets/{name}.txt": "".join(f"2007_{n}\r\n" for n in each) for name, each in lists.items()}
    return write(top, {"JPEGImages/2007_7.jpg": DECOY, "Annotations/2007_1.xml": "<a/>"} | texts)


def test_lists_divide_pascal_voc(tmp_path):
    lists = {"Segmentation/train": (1, 3, 5), "Segmentation/val": (2, 4), "Segmentation/trainval": range(1, 6)}
    lists |= {"Segmentation/test": (7,), "Main/train": (1, 2), "Main/val": (3, 4), "Main/train_val": (1,)}
    top = voc(tmp_path / "VOCdevkit/VOC2012", lists)
    assert samples(tmp_path, SEGMENTER) == pairs(train=(1, 3, 5), validation=(2, 4))
    validation = open_dataset(top).read(SEGMENTER, "validation")
    assert top / "ImageSets/Segmentation/val.txt" in map(Path, validation.other_files)
    assert samples(voc(tmp_path / "no lists", {}), SEGMENTER) == ONE_PART
    with pytest.raises(convgen.Error, match=r"train.txt lists '2007_7'"):
        samples(voc(tmp_path / "a mask is lost", {"Segmentation/train": (1, 7)}), SEGMENTER)


@pytest.mark.parametrize(
    ("lists", "held"),
    [
        ({"valid.txt": "4.png\n5.png\n6.png\n"}, "validation"),
        ({"meta/trainval.txt": "# id class\n1 1\n2 1\n3 2\n", "meta/test.txt": "4 1\n5 1\n6 2"}, "test"),
        (
            {"train.txt": "1\n2\n3\n4\n", "val.txt": "".join(f"/x/{n}.png /y/{n}.png\n" for n in (4, 5, 6))},
            "validation",
        ),
    ],
)
def test_what_is_listed_as_held_out_is_never_trained_on(tmp_path, lists, held):
    write(laid_out(tmp_path, "images/{n}.png", "masks/{n}.png"), lists)
    assert samples(tmp_path, SEGMENTER) == pairs(train=(1, 2, 3), **{held: (4, 5, 6)})


@pytest.mark.parametrize("train", ["", "4\n5\n"])
def test_a_training_list_with_nothing_of_its_own_is_refused(tmp_path, train):
    write(laid_out(tmp_path, "images/{n}.png", "masks/{n}.png"), {"train.txt": train, "test.txt": "4\n5\n6\n"})
    with pytest.raises(convgen.Error, match=r"train.txt lists no labelled images that no other list has"):
        open_dataset(tmp_path).read(SEGMENTER, "train")


def test_only_a_data_set_that_is_mostly_unannotated_may_lack_masks(tmp_path):
    write(laid_out(tmp_path, "images/{n}.png", "masks/{n}.png"), {"images/7.png": DECOY})
    for source in (tmp_path, f"images={tmp_path}/images targets={tmp_path}/masks"):
        with pytest.raises(convgen.Error, match=r"7.png has no file of the same name"):
            samples(source, SEGMENTER)
    assert samples(write(tmp_path, {f"images/{n}.png": DECOY for n in range(8, 20)}), SEGMENTER) == ONE_PART


@pytest.mark.parametrize("test", ["test/{n}.png", "test/images/{n}.png", "images/test/{n}.png"])
def test_test_images_never_take_the_training_masks_of_the_same_names(tmp_path, test):
    laid_out(tmp_path, "images/{n}.png", "masks/{n}.png", [test])
    assert samples(tmp_path, SEGMENTER) == ONE_PART


def test_a_part_whose_masks_do_not_pair_is_refused(tmp_path):
    laid_out(tmp_path, "{part}/images/{n}.png", "{part}/masks/{n}.png", parts=["train"])
    with pytest.raises(convgen.Error, match=r"val/images/a.png has no file"):
        samples(write(tmp_path, {"val/images/a.png": 1, "val/masks/b.png": 1}), SEGMENTER)


@pytest.mark.parametrize("masks", ["1st_manual/2{n}_manual1.png", "vessels/2{n}.png"])
def test_two_folders_of_targets_are_refused_with_a_line_for_each(tmp_path, masks):
    laid_out(tmp_path, "{part}/images/2{n}_{part}.tif", "{part}/" + masks, ["{part}/mask/2{n}_{part}_mask.png"])
    readings = [samples(each, SEGMENTER) for each in offered(tmp_path, SEGMENTER, "may hold the targets")]
    fields_of_view = {part: [(n, DECOY) for n, _ in each] for part, each in TWO_PARTS.items()}
    assert sorted(readings, key=lambda each: each["train"]) == [TWO_PARTS, fields_of_view]
    old = ModelSpec(**vars(SEGMENTER) | {"known": Schema("mask", **VERSION_1)})
    assert samples(tmp_path, old) == fields_of_view


def test_two_training_folders_of_pairs_are_refused(tmp_path):
    laid_out(tmp_path, "{part}/images/{n}.png", "{part}/masks/{n}.png", parts=["train", "train2"])
    lines = offered(tmp_path, SEGMENTER, "several folders for the train part")
    assert [samples(each, SEGMENTER) for each in lines] == [pairs(train=(1, 2, 3)), pairs(train=(4, 5, 6))]


def test_a_table_of_pairs_comes_before_their_names(tmp_path):
    files = {"photos/1.png": 1, "photos/2.png": 2, "outlines/1.png": 2, "outlines/2.png": 1}
    write(tmp_path, files | {"d.csv": "image,mask\nphotos/1.png,outlines/2.png\nphotos/2.png,outlines/1.png\n"})
    assert samples(tmp_path, SEGMENTER) == pairs(train=(1, 2))


def test_a_table_of_pairs_counts_only_if_it_tells_more(tmp_path):
    laid_out(tmp_path, "images/{n}.png", "masks/{n}.png")
    write(tmp_path, {"d.csv": "a,b,c,d\n" + "".join(f"images/{n}.png,masks/{n}.png,x,y\n" for n in range(1, 7))})
    assert samples(tmp_path, SEGMENTER) == ONE_PART
    rows = "".join(f"images/{n}.png,masks/{n}.png,{'val' if n > 3 else 'train'}\n" for n in range(1, 7))
    assert samples(write(tmp_path, {"d.csv": "image,mask,split\n" + rows}), SEGMENTER) == TWO_PARTS


@pytest.mark.parametrize(
    ("image", "mask"), [("Original/{n}.png", "GT/{n}.png"), ("train/{n}.png", "trainannot/{n}.png")]
)
def test_a_lost_mask_does_not_make_an_autoencoder(tmp_path, image, mask):
    (laid_out(tmp_path, image, mask) / mask.format(n=6)).unlink()
    with pytest.raises(convgen.Error, match=r"6.png has no file of the same name"):
        samples(tmp_path, ModelSpec(SHAPE, SHAPE, "probabilities"))


def test_version_1_reads_the_files_that_it_did(tmp_path):
    write(tmp_path, {"a/1.png": 1, "a/1_mask.png": 2, "a/2.HEIC": "photo", "phone/1.heic": "photo", "runs/1.png": 3})
    known = Schema("classes", ("a", "runs"), **VERSION_1)
    assert samples(tmp_path, classifier(known=known)) == {"train": [(1, "a"), (2, "a"), (3, "runs")]}
    assert samples(tmp_path / "a", ModelSpec(SHAPE, SHAPE, known=Schema("input", **VERSION_1))) == pairs(train=(1, 2))


def test_an_autoencoders_classes_are_no_pairs(tmp_path):
    write(tmp_path, {"clean/1.png": 1, "clean/2.png": 2, "dirty/2.png": 3, "dirty/3.png": 4})
    assert samples(tmp_path, AUTOENCODER) == pairs(train=(1, 2, 3, 4))


PATTERNS = [
    ("a/{n}.jpg", "b/{n}.png", "images=a/*.jpg targets=b/*.png"),
    ("a/{city}/{n}.jpg", "b/{city}/{n}.png", "images=a targets=b"),
    ("a/{city}/x/{n}.jpg", "b/{n}.png", 'images="a/**/*.jpg" targets="b/**"'),
    ("{n}_0.png", "{n}_1.png", "targets=*_1.png images=*_0.png"),
    ("d/{n}.png", "d/{n}-outline.png", "images=d/*.png targets=d/*-outline.png"),
    ("d/{n}_in.png", "d/{n}.png", "images=d/[0-9]_in.png targets=d/?.png"),
    ("s{n}/t0.png", "s{n}/t1.png", "images=*/t0.png targets=*/t1.png"),
    ("Bob's [1] cafe\u0301/{n}.png", "b [2]/[x] {n}.png", "images=Bob's [1] caf\xe9/*.png targets='b [2]/[x] *.png'"),
    ("{part}/a/{n}.png", "{part}/b/{n}.png", "images=*/a targets=*/b"),
    ("a/{part}/{n}.png", "b/{n}.png", "images=a/*/*.png targets=b/*.png"),
]


@pytest.mark.parametrize(("image", "mask", "text"), PATTERNS)
def test_patterns_name_any_layout(tmp_path, monkeypatch, image, mask, text):
    top = laid_out(tmp_path / ("test [a]*" if os.name == "posix" else "test [a]"), image, mask)
    monkeypatch.chdir(top)
    assert samples(text, SEGMENTER) == (TWO_PARTS if "{part}" in image else ONE_PART)
    assert Globs.parse(text).exists()
    assert {root.is_relative_to(top) for root in open_dataset(text).roots} == {True}


CITIES = {"train": [(1, "ulm"), (2, "bonn"), (3, "ulm")], "validation": [(4, "bonn"), (5, "ulm"), (6, "bonn")]}
ALL_CITIES = {"train": CITIES["train"] + CITIES["validation"]}


@pytest.mark.parametrize(
    ("image", "pattern"),
    [
        ("{city}/{n}.png", "*/*.png"),
        ("x/{city}/{n}.png", "**/*.png"),
        ("{city}/pics/{n}.png", "*/pics/*.png"),
        ("{part}/{city}/{n}.png", "*/*/*.png"),
        ("{city}/{part}/{n}.png", "*/*/*.png"),
        ("{part}/{city}/{n}.png", ""),
    ],
)
def test_images_alone_take_their_folders_for_classes(tmp_path, image, pattern):
    source = Globs(f"{laid_out(tmp_path, image)}/{pattern}")
    assert samples(source, classifier()) == (CITIES if "{part}" in image else ALL_CITIES)
    assert samples(source, AUTOENCODER) == (TWO_PARTS if "{part}" in image else ONE_PART)


def test_targets_may_be_a_table_that_lies_elsewhere(tmp_path):
    laid_out(tmp_path, "a/{n}.png", decoys=["b/{n}.png"])
    write(tmp_path, {"b/d.csv": "file,label\n" + "".join(f"{n}.png,{city}\n" for n, city in ALL_CITIES["train"])})
    assert samples(Globs(f"{tmp_path}/a/*", f"{tmp_path}/b/d.csv"), classifier()) == ALL_CITIES


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("images=c/*.png", SEGMENTER, "no image fits"),
        ("images=a", SEGMENTER, "Name the masks with `targets=`"),
        ("images=a/*.png", classifier(), "have no labels"),
        ("images=a targets=b", classifier(), "no map"),
        ("images=a targets=d.csv", classifier(), "there is no table"),
        ("targets=b", SEGMENTER, "write the data as"),
        ("images='a targets=b", SEGMENTER, "write the data as"),
        ("a/*.png", SEGMENTER, "For a pattern, write images="),
    ],
)
def test_patterns_that_do_not_fit(tmp_path, monkeypatch, text, spec, message):
    monkeypatch.chdir(laid_out(tmp_path, "a/{n}.png", "b/{n}.png"))
    with pytest.raises(convgen.Error, match=message):
        samples(text, spec)


def test_a_copied_model_keeps_its_patterns(tmp_path):
    text = """let masks = "{0}b [1]/**/*.png"
input 2; dense 2
train {{ data images="{0}a/*" targets=masks; validation images="~/v" }}"""
    definition = parse_model(text.format(""), tmp_path / "m.net")
    assert model_text_for(tmp_path / "runs" / "m", definition) == text.format("../../")


@pytest.mark.parametrize(
    "decoy",
    [
        "runs/m/{n}.png",
        "predictions/{n}.png",
        "{city}/thumbs/{n}.png",
        "{city}/{n}_thumb.png",
        "{city}/{n}_mask.png",
        "{city}/masks/{n}.png",
        "masks/{city}/{n}.png",
        "masks/{n}.png",
        "test/{n}.png",
        "unlabeled/{n}.png",
    ],
)
def test_what_is_plainly_no_sample_is_not_one(tmp_path, decoy):
    assert samples(laid_out(tmp_path, "{city}/{n}.png", decoys=[decoy]), classifier()) == ALL_CITIES


@pytest.mark.parametrize(
    "names",
    [
        "mask no_mask",
        "masks gloves",
        "mask hat cap",
        "control test",
        "bus car train",
        "cat dog test",
        "bus car test train",
    ],
)
@pytest.mark.parametrize("inner", ["", "more/"])
def test_a_class_may_have_a_telling_name(tmp_path, names, inner):
    names = names.split()
    write(tmp_path, {f"{name}/{inner}1.png": n for n, name in enumerate(names)})
    assert samples(tmp_path, classifier(len(names))) == {"train": [*enumerate(names)]}


def test_stated_classes_settle_doubtful_folders(tmp_path):
    write(tmp_path, {"previews/1.png": 1, "cat/1.png": 2, "dog/1.png": 3, "test/1.png": 4})
    with pytest.raises(convgen.Error, match=r'class_names "cat" "dog" "test"\n  class_names "cat" "dog"$'):
        samples(tmp_path, classifier(10))
    found = samples(tmp_path, classifier(10, class_names=("previews", "cat", "dog")))
    assert found == {"train": [(1, "previews"), (2, "cat"), (3, "dog")]}


@pytest.mark.parametrize(("outputs", "count"), [(2, 2), (3, 3), (4, 3)])
def test_runs_is_a_class_if_the_model_has_room(tmp_path, outputs, count):
    write(tmp_path, {"sits/1.png": 1, "walks/1.png": 2, "runs/1.png": 3})
    assert samples(tmp_path, classifier(outputs))["train"] == [(1, "sits"), (2, "walks"), (3, "runs")][:count]


def test_a_run_folder_of_any_name_is_no_class(tmp_path):
    write(laid_out(tmp_path, "{city}/{n}.png"), {"first/metrics.jsonl": "", "first/worst.png": DECOY})
    assert samples(tmp_path, classifier()) == ALL_CITIES


def test_nested_classes_are_refused_with_a_line_for_each_level(tmp_path):
    laid_out(tmp_path, "{part}/{city}/{n}.png", decoys=["{part}/{city}/{n}_mask.png", "runs/{n}.png"], parts="ab")
    outer = {"train": [(n, "ab"[n > 3]) for n in range(1, 7)]}
    lines = offered(tmp_path, classifier(), "may be a, b, or their folders")
    assert [samples(each, classifier()) for each in lines] == [outer, ALL_CITIES]


def test_the_models_outputs_tell_classes_from_their_folders(tmp_path):
    assert samples(laid_out(tmp_path, "{city}/visit{n}/1.png"), classifier()) == ALL_CITIES


@pytest.mark.parametrize("names", [("train", "train2", "val"), ("val", "dev", "train")])
def test_two_folders_for_one_part_are_refused(tmp_path, names):
    laid_out(tmp_path, "{part}/{city}/{n}.png", parts=names)
    assert {*offered(tmp_path, classifier(), "may each be the")} == {tmp_path / name for name in names[:2]}
    old = classifier(known=Schema("classes", ("bonn", "ulm"), **VERSION_1))
    assert samples(tmp_path, old)["train" if names[0] == "train" else "validation"] == CITIES["train"]


def test_eval_beside_test_is_the_validation_part(tmp_path):
    laid_out(tmp_path, "{part}/{city}/{n}.png", parts=("train", "eval", "test"))
    assert samples(tmp_path, classifier()) == CITIES | {"test": [(7, "ulm"), (8, "bonn"), (9, "ulm")]}


@pytest.mark.parametrize("file", ["train/scan/1.dcm", "test/ulm/1.CR2"])
def test_an_unreadable_class_or_part_is_refused(tmp_path, file):
    with pytest.raises(convgen.Error, match=f"cannot read images like .*{file}"):
        samples(write(laid_out(tmp_path, "{part}/{city}/{n}.png"), {file: "raw"}), classifier())


def test_a_table_beside_class_folders_must_agree_with_them(tmp_path):
    def table(labels):
        rows = "".join(f"{n}.png,{label}\n" for n, label in enumerate(labels, 1))
        return write(tmp_path, {"d.csv": "file,label\n" + rows})

    laid_out(tmp_path, "{city}/{n}.png")
    assert samples(table("101010"), classifier()) == ALL_CITIES
    lines = offered(table("aaabbb"), classifier(), "or those in d.csv")
    by_table = {"train": [*enumerate("aaabbb", 1)]}
    assert [samples(each, classifier()) for each in lines] == [ALL_CITIES, by_table]
    assert samples(tmp_path, classifier(known=Schema("classes", ("bonn", "ulm"), **VERSION_1))) == ALL_CITIES


@pytest.mark.parametrize(("target_type", "columns"), [("values", "age"), ("probabilities", "wet,cold")])
def test_a_table_with_a_column_for_each_output_is_a_rival(tmp_path, target_type, columns):
    rows = [f"{n}.png,{7 * n}" if target_type == "values" else f"{n}.png,{n % 2},{n // 4}" for n in range(1, 7)]
    write(laid_out(tmp_path, "{city}/{n}.png"), {"d.csv": "\n".join([f"file,{columns}", *rows])})
    with pytest.raises(convgen.Error, match=r"or those in d.csv"):
        samples(tmp_path, ModelSpec(SHAPE, (len(columns.split(",")),), target_type))


def test_a_folder_that_pairs_with_the_images_is_not_more_for_an_autoencoder(tmp_path):
    lines = offered(laid_out(tmp_path, "images/{n}.png", "vessels/{n}_v.png"), AUTOENCODER, "either may hold")
    assert [len(samples(each, AUTOENCODER)["train"]) for each in lines] == [6, 6, 12]


def test_two_masks_in_the_images_folder_are_refused_with_a_line_for_each(tmp_path):
    laid_out(tmp_path, "{n}.png", "{n}_mask.png", ["{n}_mask_1.png"])
    found = [samples(each, SEGMENTER)["train"] for each in offered(tmp_path, SEGMENTER, "may hold the targets")]
    assert sorted(found) == [ONE_PART["train"], [(n, DECOY) for n in range(1, 7)]]


def test_arrays_beside_class_folders_are_refused(tmp_path):
    np.savez(laid_out(tmp_path, "{city}/{n}.png") / "d.npz", x=np.zeros((2, 4, 4)), y=[0, 1])
    with pytest.raises(convgen.Error, match=r"both folders of images and arrays: d.npz"):
        samples(tmp_path, classifier())


def test_tiny_imagenet(tmp_path):
    laid_out(tmp_path, "train/{city}/images/{city}_{n}.JPEG", parts=["train"])
    rows = "".join(f"val_{n}.JPEG\t{city}\t0\t{n}\t44\t62\n" for n, city in CITIES["validation"])
    write(tmp_path, {f"val/images/val_{n}.JPEG": n for n in (4, 5, 6)} | {"val/val_annotations.txt": rows})
    write(tmp_path, {"test/images/test_0.JPEG": DECOY, "wnids.txt": "ulm\nbonn\n", "train/ulm/ulm_boxes.txt": "a 1"})
    assert samples(tmp_path, classifier()) == CITIES


def test_lists_divide_class_folders(tmp_path):
    lists = {"train": "train", "validation": "val"}
    texts = {f"meta/{lists[part]}.txt": "".join(f"{city}/{n}\n" for n, city in each) for part, each in CITIES.items()}
    assert samples(write(laid_out(tmp_path, "images/{city}/{n}.png"), texts), classifier()) == CITIES


def test_a_part_with_one_new_class_is_not_skipped(tmp_path):
    write(laid_out(tmp_path, "{part}/{city}/{n}.png", parts=["train"]), {"val/rome/4.png": 4})
    assert samples(tmp_path, classifier())["validation"] == [(4, "rome")]


@pytest.mark.parametrize(
    ("name", "text", "folders"),
    [
        ("submission.csv", "id,label\n1,0\n2,0\n", "test test"),
        ("sampleSubmission.csv", "id,label\n1,0\n2,0\n", "test test"),
        ("trainLabels.csv", "id,label\n1,0\n2,1\n", "train train"),
        ("d.csv", "id,label\n1,0\n3,1\n", "train train"),
        ("d.csv", "id,label\n1,0\n4,1\n", "test test"),
        ("d.csv", "id,label,split\n1,0,train\n1,1,test\n", "train test"),
        ("d.csv", "id,label\n1,0\n2,1\n", None),
        ("d.csv", "id,label\n1,0\n3,1\n4,1\n", None),
    ],
)
def test_a_name_that_fits_two_files_is_settled_by_evidence(tmp_path, name, text, folders):
    images = [f"train/{n}.png" for n in (1, 2, 3)] + [f"test/{n}.png" for n in (1, 2, 4)]
    table = Table(write(tmp_path, dict.fromkeys(images, 1) | {name: text}) / name)
    if folders:
        assert [Path(path).parent.name for path in images_named_in(table, 0)] == folders.split()
    else:
        with pytest.raises(convgen.Error, match=r"'1' may be .*test/1.png or .*train/1.png"):
            images_named_in(table, 0)
        old = Table(table.path, classifier(known=Schema(**VERSION_1)))
        assert images_named_in(old, 0)[0] == (tmp_path / "train/1.png").as_posix()


def test_a_submission_never_names_training_images(tmp_path):
    write(tmp_path, {"train/1.png": 1, "submission.csv": "id,label\n1,0\n"})
    with pytest.raises(convgen.Error, match="there is no image '1'"):
        images_named_in(Table(tmp_path / "submission.csv"), 0)


def test_samples_are_in_the_order_of_their_paths(tmp_path):
    write(tmp_path / "c", {"9/9.png": 2, "9/10.png": 1, "9/B/1.png": 3, "9/a.png": 4, "10/1.png": 5})
    assert numbers(open_dataset(tmp_path / "c").read(classifier(), "train")) == [1, 2, 3, 4, 5]
    names = ["10", "9", "B/1", "a"]
    write(tmp_path / "p", {f"{role}/{name}.png": n for role in ("images", "masks") for n, name in enumerate(names)})
    assert numbers(open_dataset(tmp_path / "p").read(SEGMENTER, "train")) == [0, 1, 2, 3]


def test_one_data_set_in_any_layout_gives_the_same_samples_or_a_refusal(tmp_path):
    choose = random.Random(0)
    for _ in range(40):
        shutil.rmtree(tmp_path)
        folders = choose.choice([("images", "masks"), ("img", "gt"), ("raw", "labels"), ("a", "b"), ("", "")])
        tags = choose.choice([("", "_mask"), ("_sat", "_seg"), *[("", ""), ("", "_L"), ("_in", "_out")] * any(folders)])
        place = choose.choice(["{{part}}/{}", "{}/{{part}}", "{{part}}_{}", "set/{{Part}}/{}/{{city}}"])
        stem = choose.choice(["{n}", "00{n}", "{city} ({n})", unicodedata.normalize("NFD", "é-{n}"), "v1.{n}"])
        image, mask = (
            f"{place.format(folder)}/{stem}{tag}.png".lstrip("/") for folder, tag in zip(folders, tags, strict=True)
        )
        decoys = choose.sample([f"predictions/{stem}.png", ".cache/{n}.png", "logo.png", f"test/{stem}.png"], 2)
        parts = choose.choice([("train", "val"), ("training", "validation")])
        source = laid_out(tmp_path / "in order", image, mask, decoys, parts)
        files = sorted(source.rglob("*.png"))
        for path in choose.sample(files, len(files)):  # some file systems list files as they were made
            (moved := tmp_path / "data" / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
        try:
            assert samples(tmp_path / "data", SEGMENTER) == TWO_PARTS, (image, mask, decoys)
        except convgen.Error:
            assert folders == ("a", "b"), (image, mask, decoys)
