"""Whether a name says that a folder or file holds inputs, targets, or no samples at all."""

import re
from typing import Literal, TypeAlias

from convgen.data.names import stems

Role: TypeAlias = Literal["inputs", "targets"]

INPUT_WORDS = {"image", "img", "input", "x", "photo", "frame", "source", "noisy", "lr", "low", "blurred", "blurry"}
NEWER_MASK_WORDS = {"annot", "anno", "ann", "manual", "labeled", "labelled"}  # version 1 did not know these
MASK_WORDS = {"mask", "label", "annotation", "segmentation", "seg", "trimap", *NEWER_MASK_WORDS}
TARGET_IMAGE_WORDS = {"target", "output", "y", "clean", "hr", "high", "sharp", "gt", "truth", "groundtruth"}
TARGET_WORDS = MASK_WORDS | TARGET_IMAGE_WORDS
ANNOTATION_WORDS = MASK_WORDS | {"gt", "truth", "groundtruth"}
PREVIEW_WORDS = {"thumb", "thumbnail", "preview", "overlay", "pred", "prediction", "superpixel"}
AUXILIARY_WORDS = ANNOTATION_WORDS | PREVIEW_WORDS  # of files that go with a sample, and are none themselves

_GLUED = re.compile(r"\b(train|valid|val|test)(?=(annot|label|mask|image|img)s?\b)")


def spaced(name: str) -> str:
    """`trainannot` is two words."""
    return _GLUED.sub(r"\1_", name)


def role_of(name: str) -> Role | None:
    found = stems(spaced(name))
    if found & INPUT_WORDS:
        found -= {"labeled", "labelled"}  # `labeled_images` are inputs
    return "targets" if found & TARGET_WORDS else "inputs" if found & INPUT_WORDS else None
