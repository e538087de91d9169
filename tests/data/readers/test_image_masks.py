"""A mask's objects reach the model as they were drawn, or the run is refused with a line that settles it."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import convgen
from convgen.data.readers.images.decoded import default_palette
from convgen.data.schema import Schema
from tests.data_files import read, save
from tests.image_files import exif, own_cache, png16, tiff, write

pytestmark = pytest.mark.usefixtures(own_cache.__name__)

SIDE = 64
VOC = default_palette()
BINARY = "conv 1 1; sigmoid"


def squares(values):
    """A square of 6x6 for each value, on 0."""
    mask = np.zeros((SIDE, SIDE), np.asarray(values).dtype)
    for at, value in enumerate(values):
        top, left = 2 + 10 * (at // 6), 2 + 10 * (at % 6)
        mask[top : top + 6, left : left + 6] = value
    return mask


def disc(white=255, blur=0):
    large = Image.new("L", (4 * SIDE, 4 * SIDE))
    ImageDraw.Draw(large).ellipse((50, 70, 190, 200), fill=white)
    return np.asarray(large.resize((SIDE, SIDE), Image.Resampling.LANCZOS).filter(ImageFilter.GaussianBlur(blur)))


def indexed(indices, colours=VOC):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def compressed(values, quality=75):
    file = BytesIO()
    Image.fromarray(values).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


@pytest.fixture
def material_of(tmp_path_factory):
    def material_of(masks, classes=2, train="", suffixes="png", side=SIDE, schema=None, folder="masks", layers=None):
        root = tmp_path_factory.mktemp("masks")
        for at, (mask, suffix) in enumerate(zip(masks, np.resize(suffixes, len(masks)), strict=True)):
            save(root / f"images/{at}.png", np.full((SIDE, SIDE), at))
            path = root / f"{folder}/{at}.{suffix}"
            is_deep = isinstance(mask, np.ndarray) and (suffix == "tif" or mask.dtype == np.uint16)
            write(path, tiff if suffix == "tif" else png16, mask) if is_deep else save(path, mask)
        return read(root, (1, side, side), layers or f"conv {classes} 1; softmax", train, schema=schema)

    return material_of


@pytest.fixture
def classes_of(material_of):
    return lambda *arguments, **options: material_of(*arguments, **options).train.targets.squeeze()


def refusal(read, *arguments, **options):
    """The message, and the lines that it prints as one train section."""
    with pytest.raises(convgen.Error) as error:
        read(*arguments, **options)
    lines = re.findall(r"`((?:mask|loss) [^`]*)`", str(error.value))
    return str(error.value), "; ".join(lines)


DISC = disc() > 127
EDGY = {
    "smoothed": (disc(), "png"),
    "blurred": (disc(blur=2), "png"),
    "in 16 bits": (disc().astype(np.uint16) * 257, "png"),
    "a few greys": (disc() // 85 * 85, "png"),
    "in a palette": (Image.fromarray(disc()), "gif"),
    "jpeg": (DISC * 255, "jpg"),
    "jpeg in colour": (np.dstack([DISC * 255] * 3), "jpg"),
    "jpeg of 128": (DISC * 128, "jpg"),
    "once a jpeg": (compressed(DISC * np.uint8(255), 90), "png"),
    "faint": (DISC * 60, "png"),
    "in alpha": (np.dstack([DISC * 0 + 200, DISC * 0, DISC * 0, disc(100)]), "png"),
}


@pytest.mark.parametrize("kind", EDGY)
def test_a_two_class_mask_may_have_soft_edges(classes_of, kind):
    mask, suffix = EDGY[kind]
    found, blank = classes_of([mask, np.zeros((SIDE, SIDE))], suffixes=suffix)
    inside, outside = disc(blur=1) > 240, disc(blur=1) < 15
    assert found[inside].all() and not found[outside].any() and not blank.any()


@pytest.mark.parametrize("order", [1, -1])
def test_the_first_files_format_decides_nothing(classes_of, order):
    found = classes_of([DISC * 128] * 2, suffixes=["jpg", "png"][::order])
    np.testing.assert_array_equal(found, [DISC] * 2)


OBJECTS = {
    "instances": [squares(range(1, 31))],
    "instances up to white": [squares(range(10, 256, 7))],
    "a few instances": [squares([1, 2, 3])],
    "a palette's": [indexed(squares(range(1, 21)))],
    "colours": [VOC[squares(range(1, 21))]],
    "1 or 255": [squares([1]), squares([255])],
    "a faint file": [squares([255]), squares([100])],
    "a faint object": [squares([255, 255, 255, 3])],
    "a faint line": [squares([255]) + np.diag(np.arange(SIDE) > 30) * 90],
}


@pytest.mark.parametrize("kind", OBJECTS)
@pytest.mark.parametrize("side", [SIDE, 2])
def test_no_threshold_cuts_an_object_away(classes_of, kind, side):
    masks = OBJECTS[kind]
    message, _ = refusal(classes_of, masks, side=side)
    assert "`mask threshold=0`" in message
    if side == SIDE:
        expected = [np.atleast_3d(mask).any(axis=2) for mask in masks]
        np.testing.assert_array_equal(classes_of(masks, train="mask threshold=0"), np.squeeze(expected))


def test_a_jpeg_cannot_hold_class_numbers_or_faint_objects(classes_of):
    assert "Save the masks anew" in refusal(classes_of, [squares([1, 1])], suffixes="jpg")[0]
    assert "Save the masks anew" in refusal(classes_of, [squares([1, 2])], 4, suffixes="jpg")[0]
    assert "`mask threshold=`" in refusal(classes_of, [DISC * 255 + squares([90])], suffixes="jpg")[0]


@pytest.mark.parametrize("mask", [DISC * 255, disc()], ids=["hard", "soft"])
def test_black_and_white_are_two_classes(classes_of, mask):
    message, lines = refusal(classes_of, [mask], 3)
    assert "two classes" in message and not lines
    for classes in (2, 3):
        assert "remove `ignore=255`" in refusal(classes_of, [DISC * 255], classes, "loss cross_entropy ignore=255")[0]


def test_vocs_borders_are_left_out(classes_of):
    numbers = squares([1, 15, 20, 255])
    np.testing.assert_array_equal(classes_of([indexed(numbers), numbers], 21), [numbers] * 2)
    _, lines = refusal(classes_of, [indexed(numbers)], 2)
    np.testing.assert_array_equal(classes_of([indexed(numbers)], 2, lines), squares([1, 1, 1, 255]))


def test_colours_and_values_can_be_stated(classes_of):
    numbers, colours = squares([1, 2, 3]), np.uint8([(128, 128, 128), (128, 0, 0), (64, 64, 0), (0, 0, 192)])
    assert "`mask void=" in refusal(classes_of, [colours[numbers]], 3)[0]
    stated = 'mask colors=[[128, 128, 128], "#800000", [64, 64, 0]] void=[0, 0, 192]; loss cross_entropy ignore=255'
    np.testing.assert_array_equal(classes_of([colours[numbers]], 3, stated), squares([1, 2, 255]))
    _, lines = refusal(classes_of, [numbers + 1], 4)
    np.testing.assert_array_equal(classes_of([numbers + 1], 4, lines), numbers)
    np.testing.assert_array_equal(classes_of([numbers * 7], 4, "mask values=[21, 14, 7, 0]"), 3 - numbers)


def test_a_grey_may_be_void_between_black_and_white(classes_of):
    found = classes_of([squares([255, 128])], 2, "loss cross_entropy ignore=128")
    np.testing.assert_array_equal(found, squares([1, 128]))


def test_a_stray_colour_is_blamed_on_its_own_file(classes_of):
    message, _ = refusal(classes_of, [VOC[squares([1, 2])], VOC[squares([1, 2, 4])], VOC[squares([2, 1])]], 3)
    assert re.findall(r"masks/\d", message) == ["masks/1"]


def test_a_class_that_resizing_loses_is_named(material_of):
    thin = np.where(np.arange(SIDE) < SIDE // 2, 0, 200) * np.ones((SIDE, 1), int)
    thin[0, 0] = 100
    assert re.search(r"class 1 of .*0\.png is gone", refusal(material_of, [thin], 3, side=8)[0])
    train = material_of([thin, np.where(thin, 100, 0)], 3, side=8).train
    assert np.unique(train.targets[0]).tolist() == [0, 2]
    assert re.fullmatch(r"a class of 1 mask at 8x8 pixels, such as class 1 of .*0\.png", *train.left_out)


def test_blank_masks_teach_nothing(classes_of):
    assert "nothing to learn" in refusal(classes_of, [DISC * 0] * 2)[0]


@pytest.mark.parametrize(("trained", "later"), [(255, 1), (1, 255)])
def test_later_objects_may_be_1_or_255(material_of, classes_of, trained, later):
    np.testing.assert_array_equal(classes_of([DISC * later], schema=material_of([DISC * trained]).schema), DISC)


def test_an_ignored_grey_may_be_a_class(classes_of):
    assert "remove `ignore=255`" in refusal(classes_of, [squares([128, 255])], 3, "loss cross_entropy ignore=255")[0]


@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint16), ("tif", np.int32), ("tif", np.float32)])
def test_more_classes_than_a_byte_holds(classes_of, suffix, dtype):
    masks = [squares([1, 255]).astype(dtype), squares([256, 299]).astype(dtype)]
    np.testing.assert_array_equal(classes_of(masks, 300, suffixes=suffix), masks)


@pytest.mark.parametrize("seed", range(4))
def test_one_set_of_masks_in_many_encodings_and_orders(material_of, seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(2, 7))
    numbers = [squares(random.integers(0, count, 2)) for _ in range(3)] + [squares(range(count))]
    numbers = [numbers[at] for at in random.permutation(4)]
    greys = np.linspace(0, 255, count).astype(np.uint8)
    colours = np.uint8([(0, 0, 0), *sorted(random.integers(1, 256, (count - 1, 3)).tolist())])

    def shuffled(mask):
        order = random.permutation(count)
        return indexed(np.argsort(order)[mask], colours[order])

    encodings = [
        (lambda mask: mask, ["png", "gif", "bmp", "pgm"]),
        (lambda mask: mask.astype(np.uint16), ["png", "tif"]),
        (lambda mask: greys[mask], ["png", "gif", "tif"]),
        (lambda mask: greys[mask] * np.uint16(257), ["png"]),
        (lambda mask: indexed(mask), ["png", "bmp", "tif"]),
        (lambda mask: colours[mask], ["png", "tif", "bmp"]),
        (lambda mask: shuffled(mask) if mask[2, 2] % 2 else colours[mask], ["png"]),
    ]
    for encode, suffixes in encodings:
        splits = material_of([*map(encode, numbers)], count, suffixes=random.permutation(suffixes))
        np.testing.assert_array_equal(splits.train.targets, numbers)
        stored = Schema.from_json(splits.schema.to_json())
        later = material_of([encode(squares([count - 1]))], count, suffixes=suffixes[-1], schema=stored)
        np.testing.assert_array_equal(later.train.targets, [squares([count - 1])])


def test_the_stored_encoding_holds_for_later_data(material_of, classes_of):
    schema = material_of([DISC * 255]).schema
    np.testing.assert_array_equal(classes_of([disc()], schema=schema), DISC)
    assert "`mask threshold=0`" in refusal(classes_of, [DISC * 2], schema=schema)[0]


def test_targets_are_masks_only_if_all_of_them_are(material_of):
    def kind(masks, layers, train="", **options):
        return material_of(masks, train=train, folder="targets", layers=layers, **options).schema.kind

    assert kind([squares([1, 2])], "conv 3 1") == kind([squares([1, 4])], "conv 5 1") == "mask"
    assert kind([DISC * 255], BINARY) == kind([indexed(DISC)], BINARY) == kind([DISC * 1], BINARY, side=4) == "mask"
    assert kind([squares([1, 2]), squares([1, 90])], "conv 3 1", side=2) == kind([disc()], BINARY) == "image"
    assert kind([DISC * np.float32(0.7)], "conv 1 1", suffixes="tif") == "image"
    assert kind([squares([1, 2])], "conv 3 1", "image targets=images") == "image"


@pytest.mark.parametrize(("orientation", "width"), [(2, 6), (3, 6), (6, 4), (8, 6)])
def test_a_turned_photo_needs_a_word_on_its_mask(tmp_path, orientation, width):
    stored = np.random.default_rng(orientation).integers(0, 2, (4, width)) * 255
    save(tmp_path / "images/a.png", stored, exif=exif(orientation))
    save(tmp_path / "masks/a.png", stored)
    shape = (1, width, 4) if orientation > 4 else (1, 4, width)
    with pytest.raises(convgen.Error, match=r"images/a.png .*masks/a.png .*`mask orientation=stored`"):
        read(tmp_path, shape, BINARY)
    splits = read(tmp_path, shape, BINARY, "mask orientation=stored")
    np.testing.assert_array_equal(splits.train.targets * 255, splits.train.inputs)
    np.testing.assert_array_equal(
        read(tmp_path, shape, BINARY, schema=splits.schema).train.targets, splits.train.targets
    )
    save(tmp_path / "masks/a.png", splits.train.inputs[0, 0])
    shown = read(tmp_path, shape, BINARY, "mask orientation=shown" * (orientation != 8)).train
    np.testing.assert_array_equal(shown.targets * 255, shown.inputs)
