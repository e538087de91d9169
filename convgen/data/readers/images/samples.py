"""Makes samples of image files, wherever they were found. Each page of a file is a sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convgen.data.names import counted, stems
from convgen.data.readers.errors import BadImages, collect_bad_images
from convgen.data.readers.images.decoded import Images
from convgen.data.readers.images.loader import cached_images
from convgen.data.readers.images.mask_encoding import Masks
from convgen.data.readers.images.transform import ImageTransform, as_inputs, inferred_options, rescaled
from convgen.data.roles import MASK_WORDS
from convgen.data.schema import ImageOptions, ModelSpec, Schema, combined, sizes
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.arithmetic import ceil_div

_FILES_FOR_GROUPS = 6  # with fewer, a whole file is too much for the held-out tenth
OTHER_PROPORTIONS = 0.05  # the least difference that is more than rounding


def image_split(source: Path, paths: Sequence[str], targets: Array | None, schema: Schema, spec: ModelSpec) -> Split:
    """`targets` has a row for each file. With no targets, the images are their own. For sound, they are recordings."""
    if spec.rate:
        from convgen.data.readers.recordings import sound_split

        return sound_split(source, paths, targets, schema, spec)
    transform = ImageTransform.of_inputs(spec, source)
    images = cached_images(source, paths, transform)
    split = split_of(source, paths, images, transform, targets if schema.kind == "classes" else None)
    image = split.schema.image
    if targets is None or spec.may_be_autoencoder:
        image = replace(image, target_white=image.white)
    if targets is not None:
        split = replace(split, targets=targets if len(split) == len(paths) else targets[images.files])
    return replace(split, schema=replace(schema, image=image))


def input_split(source: Path, paths: Sequence[str], spec: ModelSpec) -> Split:
    """The images of one of several inputs, whose rows must match the others'."""
    split = image_split(source, paths, np.zeros(len(paths)), Schema(), replace(spec, target_type="classes"))
    if len(split) != len(paths):
        raise Error(f"some images of {source} have several pages. With several inputs or outputs, a file is one sample")
    return split


def pair_split(source: Path, pairs: Sequence[tuple[str, str]], name: str, spec: ModelSpec) -> Split:
    """`name` is that of the targets' folder or column, which tells masks from images where the model does not."""
    paths, target_paths = [image for image, _ in pairs], [target for _, target in pairs]
    transform, shape = ImageTransform.of_inputs(spec, source), spec.output_shape
    for given, made in zip(transform.input_size, shape[1:], strict=True):
        if made < given and not any(made in (given // n, ceil_div(given, n)) for n in range(2, given + 1)):
            raise Error(
                f"the model turns {sizes(transform.input_size)} pixels into {sizes(shape[1:])}, so the targets "
                f"for {source} would not line up with them. Give its convolutions `pad=same`"
            )
    errors, orientations = list[str](), np.array(1)
    orientation = combined(spec.mask, spec.schema.mask).orientation
    with collect_bad_images(errors):
        images = cached_images(source, paths, transform)
        split = split_of(source, paths, images, transform)
        orientations = images.info["orientation"][images.page_starts[:-1]] if orientation == "stored" else orientations
    with collect_bad_images(errors):
        # The options on bands and units are about the inputs.
        options, version = ImageOptions(padding=transform.image.padding), transform.version
        like_inputs = ImageTransform(shape, transform.resize, transform.input_size, "targets", options, version)
        targets, schema, lost = _read_targets(source, target_paths, name, like_inputs, orientations, spec)
    if not errors:
        may_be_turned = not orientation and transform.version > 1
        errors = _mismatched_pairs(paths, images, target_paths, targets, may_be_turned=may_be_turned)
    if errors:
        raise BadImages(*errors)
    image = replace(split.schema.image, target_white=schema.image.target_white)
    schema = replace(schema, image=image, mask=replace(schema.mask, orientation=orientation))
    left_out = (*split.left_out, *lost)
    return replace(split, targets=targets.pixels, schema=schema, other_files=target_paths, left_out=left_out)


def split_of(
    source: Path, paths: Sequence[str], images: Images, transform: ImageTransform, classes: Array | None = None
) -> Split:
    """A split with the images as their own targets. `classes` has each file's class."""
    name, channels = partial(images.name, paths), transform.shape[0]
    options = ImageOptions() if transform.version == 1 else inferred_options(images, transform.image, channels)
    inputs, errors = as_inputs(images, replace(transform, image=options), name)
    if errors:
        raise BadImages(*errors.values())
    has_pages = len(inputs) > len(paths)
    return Split(
        inputs,
        inputs,
        str(source),
        Schema(image=replace(options, targets=None)),
        name,
        checksum=images.checksum if np.may_share_memory(inputs, images.pixels) else None,
        paths=[paths[file] for file in images.files] if has_pages else paths,
        file_hashes=_file_hashes(images, classes) if has_pages else np.ascontiguousarray(images.info["hash"]),
        left_out=_left_out(name, images, options),
    )


def _file_hashes(images: Images, classes: Array | None) -> Array:
    """Pages of one file resemble each other. Where its class has files to spare, one hash keeps them in one split."""
    first_pages = images.info["hash"][images.page_starts[:-1]]
    strata = np.zeros(len(first_pages), int) if classes is None else np.unique(classes, return_inverse=True)[1].ravel()
    files = np.bincount(strata[np.unique(first_pages, return_index=True)[1]], minlength=strata.max() + 1)
    is_grouped = files[strata] >= _FILES_FOR_GROUPS
    return np.where(is_grouped[images.files], first_pages[images.files], images.info["hash"])


def _left_out(name: Callable[[int], str], images: Images, options: ImageOptions) -> tuple[str, ...]:
    kinds = {"the transparency (shown on a plain background)": images.info["is_blended"]}
    if options.bands:
        kinds[f"all bands but {[*options.bands]}"] = images.info["bands"] > len({*options.bands})
    found = ((what, np.flatnonzero(marks)) for what, marks in kinds.items() if marks.any())
    return tuple(f"{what} of {counted(len(rows), 'image')}, such as {name(rows[0])}" for what, rows in found)


def _mismatched_pairs(
    paths: Sequence[str], images: Images, target_paths: Sequence[str], targets: Images, *, may_be_turned: bool
) -> list[str]:
    pages, target_pages = np.diff(images.page_starts), np.diff(targets.page_starts)
    if unlike := np.flatnonzero(pages != target_pages).tolist():
        return [f"{paths[at]} has {pages[at]} pages, but {target_paths[at]} has {target_pages[at]}" for at in unlike]
    own, theirs = images.info, targets.info
    ratios = np.log(own["width"] / own["height"] * theirs["height"] / theirs["width"])
    is_unlike = np.abs(ratios) > OTHER_PROPORTIONS
    # After a quarter turn, only a target that was drawn on what a viewer shows has its proportions.
    is_oblong = np.abs(np.log(own["width"] / own["height"])) > OTHER_PROPORTIONS
    is_settled = (own["orientation"] > 4) & is_oblong & ~is_unlike
    is_unclear = (own["orientation"] != 1) & (theirs["orientation"] == 1) & ~is_settled & may_be_turned
    errors = []
    for row in np.flatnonzero(is_unlike | is_unclear).tolist():
        image, target = images.name(paths, row), targets.name(target_paths, row)
        if not is_unclear[row]:
            errors.append(f"{image} and {target} have other proportions. Is one of them turned or cut?")
            continue
        shown = "`mask orientation=shown` if it was drawn on the photo as a viewer shows it, or " * (not is_unlike[row])
        errors.append(
            f"{image} is turned by its EXIF orientation, and {target} is not. "
            f"Write {shown}`mask orientation=stored` if it lies on the photo's pixels as they are stored"
        )
    return errors


def _read_targets(
    source: Path, paths: Sequence[str], name: str, transform: ImageTransform, orientations: Array, spec: ModelSpec
) -> tuple[Images, Schema, list[str]]:
    """The targets, read as images or as masks, their schema, and what resizing leaves out."""
    kind = _stated_kind(name, spec)
    if not kind and transform.shape[0] not in (1, 3):  # grey and RGB convert into each other, but into nothing else
        from convgen.data.readers.images.files import page_headers

        kind = None if page_headers(paths[0], transform)[0].bands == transform.shape[0] else "masks"
    if kind != "masks":
        images = cached_images(source, paths, transform, orientations)
        if kind or not _are_masks(images.info, spec):
            return *_target_images(images, paths, spec), []
    transform = replace(transform, shape=(1, *transform.shape[1:]))
    transform = replace(transform, role="two-class masks" if spec.classes == 2 else "masks")
    if transform.version == 1:
        from convgen.data.readers.images.version1 import read_masks

        return read_masks(source, paths, transform, spec), Schema("mask", palette=spec.schema.palette), []
    masks = cached_images(source, paths, transform, orientations)
    classes, schema, lost = Masks(masks, partial(masks.name, paths), spec).classes()
    return replace(masks, pixels=classes), schema, lost


def _stated_kind(name: str, spec: ModelSpec) -> str | None:
    """`masks` or `images`, where the model, its weights or the targets' name tell."""
    if spec.target_type == "classes":
        if spec.image.targets == "images":
            raise Error("`image targets=images` needs a model that gives values: remove its softmax and cross_entropy")
        return "masks"
    if spec.image.targets or spec.mask.has_encoding:
        return spec.image.targets or "masks"
    if spec.schema.kind in ("mask", "image", "values"):
        return "masks" if spec.schema.kind == "mask" else "images"
    return "masks" if stems(name) & MASK_WORDS else "images" if spec.schema.version == 1 else None


def _are_masks(info: Array, spec: ModelSpec) -> bool:
    """Whether the targets hold only class numbers or, for one sigmoid, only black and white or a palette."""
    is_one_sigmoid, peaks = spec.target_type == "probabilities" and spec.output_shape[0] == 1, info["peak"]
    if is_one_sigmoid and (info["is_black_and_white"] | info["has_palette"]).all():
        return True
    return bool(peaks.max() > 0 and ((peaks < spec.classes) | (peaks == spec.ignore)).all())


def _target_images(images: Images, paths: Sequence[str], spec: ModelSpec) -> tuple[Images, Schema]:
    if spec.schema.version == 1:
        return images, Schema("image")
    stated = spec.image
    white = stated.target_white or (None if stated.raw else spec.schema.image.target_white)
    options = inferred_options(images, ImageOptions(white=white, raw=None if white else stated.raw), 0)
    pixels, errors = rescaled(images, options, partial(images.name, paths))
    if errors:
        raise Error(
            f"the numbers in {images.name(paths, next(iter(errors)))} cannot be scaled to the targets' units, 0 to "
            f"{options.white:g}. Save all targets in one type, or write `image raw=all` to keep their numbers"
        )
    is_drawn = options.white or spec.pixel_range != Schema.pixel_range  # else predictions are arrays
    schema = Schema("image" if is_drawn else "values", image=ImageOptions(target_white=options.white))
    return replace(images, pixels=pixels), schema
