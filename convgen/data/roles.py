"""Whether a name says that a folder or file holds inputs, targets, or no samples at all."""

import re
from typing import Literal, TypeAlias

from convgen.data.listing import Folder
from convgen.data.names import name_key, part_of, stems, words

Role: TypeAlias = Literal["inputs", "targets"]

INPUT_WORDS = {"image", "img", "input", "x", "photo", "frame", "source", "noisy", "lr", "low", "blurred", "blurry"}
NEWER_MASK_WORDS = {"annot", "anno", "ann", "manual", "labeled", "labelled"}  # version 1 did not know these
MASK_WORDS = {"mask", "label", "annotation", "segmentation", "seg", "trimap", *NEWER_MASK_WORDS}
TARGET_IMAGE_WORDS = {"target", "output", "y", "clean", "hr", "high", "sharp", "gt", "truth", "groundtruth"}
TARGET_WORDS = MASK_WORDS | TARGET_IMAGE_WORDS
ANNOTATION_WORDS = MASK_WORDS | {"gt", "truth", "groundtruth"}
PREVIEW_WORDS = {"thumb", "thumbnail", "preview", "overlay", "pred", "prediction", "superpixel"}
AUXILIARY_WORDS = ANNOTATION_WORDS | PREVIEW_WORDS  # of files that go with a sample, and are none themselves

_OUTPUT_FOLDERS = {"runs", "build", "checkpoints", "wandb", "mlruns", "lightning logs", "node modules", "venv"}
_OUTPUT_FOLDERS |= {"thumbnails", "previews", "overlays", "preds", "predictions", "visualizations", "visualisations"}
_OWN_FILES = ("/metrics.jsonl", "/build.json")  # of run and build folders
_FILLERS = {"set", "data", "dataset", "split"}
_GLUED = re.compile(r"\b(train|valid|val|test)(?=(annot|label|mask|image|img)s?\b)")


def spaced(name: str) -> str:
    """`trainannot` is two words."""
    return _GLUED.sub(r"\1_", name)


def role_of(name: str) -> Role | None:
    found = stems(spaced(name))
    if found & INPUT_WORDS:
        found -= {"labeled", "labelled"}  # `labeled_images` are inputs
    return "targets" if found & TARGET_WORDS else "inputs" if found & INPUT_WORDS else None


def part_name(folder: Folder) -> str:
    """The first name on its path that is a part's. `test_tube` is one only beside another part."""
    for each in reversed([*folder.ancestors()]):
        if each.parent and (part := part_of(name := spaced(each.name))):
            unusual = [word for word in words(name) if not (part_of(word) or role_of(word) or word.isdecimal())]
            if _FILLERS.issuperset(unusual) or each.parent.inner_parts - {part, None}:
                return name
    return ""


def is_output_folder(folder: Folder) -> bool:
    """Whether a program wrote the folder beside the samples, as it does results and thumbnails."""
    return name_key(folder.name) in _OUTPUT_FOLDERS or any(path.endswith(_OWN_FILES) for path in folder.others)


def may_be_class(folder: Folder) -> bool:
    """Whether only its name marks it as output, and a class may have that name, as `runs` beside `walks`."""
    has_results = any(path.endswith(_OWN_FILES) for each in folder.walk() for path in each.others)
    return name_key(folder.name) in ("runs", "build", "checkpoints") and bool(folder.images) and not has_results


def image_folders(top: Folder) -> list[Folder]:
    """Those under `top` that directly hold images which may be samples."""
    inner = (each for each in top.folders if not is_output_folder(each) and each.name.lower() != "thumbs")
    return [top] * bool(top.images) + [folder for each in inner for folder in image_folders(each)]
