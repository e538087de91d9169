"""Whether a folder's name says that it holds inputs or targets."""

from convgen.data.names import stems

INPUT_WORDS = {"image", "img", "input", "x", "photo", "frame", "source", "noisy", "lr", "low", "blurred", "blurry"}
MASK_WORDS = {"mask", "label", "annotation", "segmentation", "seg", "trimap"}
PICTURE_WORDS = {"target", "output", "y", "clean", "hr", "high", "sharp", "gt", "truth", "groundtruth"}


def role_of(name: str) -> str | None:
    return "targets" if stems(name) & (MASK_WORDS | PICTURE_WORDS) else "inputs" if stems(name) & INPUT_WORDS else None
