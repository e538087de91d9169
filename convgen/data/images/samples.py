"""Makes samples of image files, wherever they were found."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convgen.data.dataset import Split
from convgen.data.images.decoding import Decoded, cached_images
from convgen.data.images.faults import BadImages, noted_in
from convgen.data.images.framing import Framing, fits_images
from convgen.data.images.masks import read_masks
from convgen.data.names import stems
from convgen.data.needs import Needs, sizes
from convgen.data.roles import MASK_WORDS
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.progress import note
from convgen.runtime.engine import Array

_IMAGES_SEEN = 64
_NEARLY_BLACK = 16  # the white of a 12-bit camera, in a 16-bit file


def image_split(source: Path, paths: Sequence[str], targets: Array | None, schema: Schema, needs: Needs) -> Split:
    """With no targets, the images are their own."""
    images = _input_images(source, paths, needs)
    targets = images.pixels if targets is None else targets
    split = Split(images.pixels, targets, str(source), schema, paths.__getitem__, checksum=images.checksum)
    return replace(split, paths=paths, file_hashes=images.hashes)


def _input_images(source: Path, paths: Sequence[str], needs: Needs) -> Decoded:
    images = cached_images(source, paths, Framing.of_inputs(needs, source))
    if (brightest := _brightest(images)) <= _NEARLY_BLACK:
        note(
            f"the images of {source} are nearly black: their pixels reach only {brightest} of 255. "
            "If they use a small part of 16 bits, stretch them to all of it, or save them as .npy"
        )
    return images


def _brightest(images: Decoded) -> int:
    return int(images.pixels[:: len(images.pixels) // _IMAGES_SEEN + 1].max())


def pair_split(source: Path, paths: Sequence[str], twins: Sequence[str], name: str, needs: Needs) -> Split:
    """`name` is that of the targets' folder or column, which tells masks from pictures where the model does not."""
    framing, shape = Framing.of_inputs(needs, source), needs.output_shape
    for given, made in zip(framing.window, shape[1:], strict=True):
        if made < given and not any(made in (given // step, -(-given // step)) for step in range(2, given + 1)):
            raise Error(
                f"the model turns {sizes(framing.window)} pixels into {sizes(shape[1:])}, so the targets for {source} "
                "would not line up with them. Give its convolutions `pad=same`"
            )
    faults: list[str] = []
    with noted_in(faults):
        images = _input_images(source, paths, needs)
    with noted_in(faults):
        targets, schema = _target_images(source, twins, name, needs)
    if not faults:
        unlike = np.flatnonzero(np.abs(np.log(images.aspects / targets.aspects)) > 0.05).tolist()
        faults = [f"{paths[at]} and {twins[at]} have other proportions. Is one of them turned or cut?" for at in unlike]
    if faults:
        raise BadImages(*faults)
    split = Split(images.pixels, targets.pixels, str(source), schema, paths.__getitem__, checksum=images.checksum)
    return replace(split, paths=paths, file_hashes=images.hashes, other_files=twins)


def _target_images(source: Path, paths: Sequence[str], name: str, needs: Needs) -> tuple[Decoded, Schema]:
    shape = needs.output_shape
    if needs.wants == "classes" or needs.schema.kind == "mask" or stems(name) & MASK_WORDS or not fits_images(shape):
        return read_masks(source, paths, needs)
    pictures = cached_images(source, paths, replace(Framing.of_inputs(needs, source), shape=shape), "targets")
    if not needs.known and 0 < _brightest(pictures) < needs.classes:  # class numbers, as in a folder `gt`
        return read_masks(source, paths, needs)
    return pictures, Schema("image")
