"""Photos of coloured rectangles, with their boxes in each layout. A box is its class and four edges."""

import json

import numpy as np
from PIL import Image

from tests.command_line import save_image

NAMES = ("blue", "red")
_COLOURS = ((30, 60, 230), (230, 40, 30))


def scene(number, width=96, height=48):
    """Pixels, and up to two boxes: one in each half."""
    random = np.random.default_rng(number)
    pixels, boxes = random.integers(90, 130, (3, height, width), np.uint8), []
    for half in range(min(number % 5, 2)):
        label, across, down = int(random.integers(2)), *random.integers(14, 30, 2).tolist()
        left, top = half * width // 2 + int(random.integers(width // 2 - across)), int(random.integers(height - down))
        pixels[:, top : top + down, left : left + across] = np.reshape(_COLOURS[label], (3, 1, 1))
        boxes.append((label, left, top, left + across, top + down))
    return pixels, boxes


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def yolo_text(boxes, width=96, height=48):
    rows = (
        (n, (a + c) / 2 / width, (b + d) / 2 / height, (c - a) / width, (d - b) / height) for n, a, b, c, d in boxes
    )
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def voc_text(boxes, width=96, height=48, names=NAMES, difficult=()):
    """The first box's <bndbox> is on line 4, and each further one two lines down."""
    objects = "".join(
        f"<object><name>{names[label]}</name><difficult>{int(at in difficult)}</difficult>\n"
        f"<bndbox><xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>\n"
        for at, (label, a, b, c, d) in enumerate(boxes)
    )
    return f"<annotation>\n<size><width>{width}</width><height>{height}</height></size>\n{objects}</annotation>\n"


def coco_content(by_name, width=96, height=48):
    """Ids have gaps, and the lists come in an unusual order."""
    boxes = [(7 * image, *box) for image, own in enumerate(by_name.values()) for box in own]
    return {
        "annotations": [
            {"id": at + 1, "image_id": image, "category_id": 3 + 5 * label, "bbox": [a, b, c - a, d - b], "iscrowd": 0}
            | {"area": (c - a) * (d - b), "segmentation": [[a, b, c, b, c, d]]}
            for at, (image, label, a, b, c, d) in enumerate(boxes)
        ],
        "images": [
            {"id": 7 * at, "file_name": name, "width": width, "height": height} for at, name in enumerate(by_name)
        ],
        "categories": [{"id": 3 + 5 * at, "name": name} for at, name in enumerate(NAMES)],
    }


def write_part(root, numbers, images, labels, layout):
    """`labels` is a folder or, for COCO, a file."""
    by_name = {}
    for number in numbers:
        pixels, by_name[f"{number:03}.png"] = scene(number)
        save_image(root / images / f"{number:03}.png", pixels)
    if layout == "coco":
        write(root / labels, json.dumps(coco_content(by_name), indent=1))
        return
    for name, boxes in by_name.items():
        suffix, text = (".txt", yolo_text) if layout == "yolo" else (".xml", voc_text)
        write((root / labels / name).with_suffix(suffix), text(boxes))


def save_turned(path, shown, orientation):
    """A file that a viewer shows as these pixels. Gives the pixels as they are stored."""
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # to Pillow's numbers for transposing
    image, exif = Image.fromarray(np.moveaxis(shown, 0, -1)).transpose(undo[orientation]), Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)
    return np.moveaxis(np.asarray(image), -1, 0)
