"""Puts what a reader found into the model's shapes, and decides the kind and the units of its targets."""

from dataclasses import replace
from math import prod

import numpy as np

from convgen.data.arrays import as_numbers, blocks, check_probabilities
from convgen.data.cache import as_sample_array, map_blocks
from convgen.data.names import tidy
from convgen.data.schema import ChannelAxis, ImageOptions, Kind, ModelSpec, Unlabelled, sizes
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note

_SAMPLES_COMPARED = 256
_LEAST_EVIDENCE = 500  # values: fewer may be smoother one way by chance
_SMOOTHER = 0.7
_BYTES = (0, 255)
OVERSHOOT = 0.05  # of the range: resampling and rounding leave values so far outside it
OUTLIERS = 0.01  # the share of the values that may lie further out


def reshaped(samples: Array, shape: tuple[int, ...], what: str, axis: ChannelAxis | None = None) -> Array | None:
    """The samples in `shape`, if their own tells how: by an axis of one, by moving the channels, or by flattening."""
    found, channels_last = samples.shape[1:], (*shape[1:], *shape[:1])
    if axis == "last" and _fits_both_axes(found, shape):
        return map_blocks(
            samples, lambda block: as_numbers(np.moveaxis(block.reshape(-1, *channels_last), -1, 1), what)
        )
    squeezed = [[size for size in each if size != 1] for each in (found, shape)]
    if squeezed[0] == squeezed[1] or (prod(found) == prod(shape) and 1 in (len(found), len(shape))):
        return as_sample_array(samples, what).reshape(-1, *shape)
    return as_sample_array(np.moveaxis(samples, -1, 1), what) if found == channels_last else None


def _fits_both_axes(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether the samples fit channels first and channels last alike, as flat ones and cubes do."""
    if not shape or not 1 < shape[0] < prod(shape):
        return False
    return found == (prod(shape),) or found == shape == (*shape[1:], shape[0])


def reshaped_inputs(samples: Array, shape: tuple[int, ...], where: str, axis: ChannelAxis | None) -> Array:
    inputs = reshaped(samples, shape, f"the inputs in {where}", axis)
    if inputs is None:
        found = samples.shape[1:]
        ends_in_channels = len(found) > 1 and found[-1] < found[0]
        fitting = (found[-1], *found[:-1]) if ends_in_channels else found
        hint = f". They would fit `input {sizes(fitting)}`" * (len(found) == len(shape))
        raise Error(f"the samples of {where} are {sizes(found)}, but the model's input is {sizes(shape)}{hint}")
    return inputs


def check_channels_come_first(samples: Array, shape: tuple[int, ...], where: str) -> None:
    """Refuses samples that fit both orders, and whose neighbouring values agree far better with the channels last."""
    if not _fits_both_axes(samples.shape[1:], shape) or samples.dtype.kind not in "uif":
        return
    some = next(blocks(samples, rows=np.arange(0, len(samples), len(samples) // _SAMPLES_COMPARED + 1))).astype(float)
    first, last = some.reshape(-1, *shape), np.moveaxis(some.reshape(-1, *shape[1:], shape[0]), -1, 1)
    with np.errstate(all="ignore"):  # values that are not finite are refused later
        jumps = [sum(np.abs(np.diff(each, axis=axis)).sum() for axis in range(2, each.ndim)) for each in (first, last)]
    if some.size >= _LEAST_EVIDENCE and jumps[1] < _SMOOTHER * jumps[0]:
        raise Error(
            f"the samples of {where} seem to have their channels last, but their shape does not say so. Write "
            "`channel_axis last` in the train section if the channels alternate, or `channel_axis first` if each "
            "channel is whole before the next"
        )


def fit_to_model(split: Split, spec: ModelSpec) -> Split:
    """Reshapes samples from files for the model, and sets the kind and units of their targets."""
    if split.schema.kind == "input" and not spec.may_be_autoencoder:
        raise Unlabelled(f"{split.where} has no labels, and the model's output is not of its input's size")
    return fit_targets(fit_inputs(split, spec), spec)


def _is_ordered(split: Split) -> bool:
    """Whether the reader of images or of tables has put the channels first."""
    return bool(split.paths or split.schema.feature_columns)


def fit_inputs(split: Split, spec: ModelSpec) -> Split:
    axis, is_ordered = spec.channel_axis, _is_ordered(split)
    if not (is_ordered or axis or spec.schema.version == 1):
        check_channels_come_first(split.inputs, spec.input_shape, split.where)
    inputs = reshaped_inputs(split.inputs, spec.input_shape, split.where, None if is_ordered else axis)
    schema = replace(split.schema, resize=spec.resize, channel_axis=axis, group=spec.group, version=spec.schema.version)
    if inputs.dtype == np.uint8 and inputs.ndim == 4 and not split.paths and spec.schema.version > 1:
        schema = replace(schema, image=ImageOptions(white=255))  # for deeper image files that come later
    return replace(split, inputs=inputs, schema=schema)


def fit_targets(split: Split, spec: ModelSpec) -> Split:
    if split.schema.kind == "boxes":
        return split
    if split.schema.kind == "input" or _ignores_labels(split, spec):
        return with_inputs_as_targets(split, spec)
    split = _with_targets(split, spec, None if _is_ordered(split) else spec.channel_axis)
    return _in_output_range(split, spec) if split.schema.kind == "image" else split


def with_inputs_as_targets(split: Split, spec: ModelSpec) -> Split:
    if not spec.known:
        note(f"each input is its own target, as there are none of the output's shape in {split.where}")
    schema = replace(split.schema, kind="input", class_names=())
    return _in_output_range(replace(split, targets=split.inputs.reshape(-1, *spec.output_shape), schema=schema), spec)


def _ignores_labels(split: Split, spec: ModelSpec) -> bool:
    """Whether an autoencoder should ignore the data's class labels. A flat output must far exceed the classes."""
    targets = split.targets
    if not spec.may_be_autoencoder or spec.schema.kind == "input":
        return spec.may_be_autoencoder
    if targets.size != len(targets) or split.schema.kind in ("mask", "image"):
        return False
    if len(spec.output_shape) > 1:
        return True
    return spec.classes > 2 * (len(split.schema.class_names) or len(np.unique(targets)))


def _with_targets(split: Split, spec: ModelSpec, axis: ChannelAxis | None) -> Split:
    targets, schema, what = split.targets, split.schema, f"the labels in {split.where}"
    channels, *pixels = shape = spec.output_shape
    if targets.dtype.kind in "US":
        names, targets = np.unique(targets, return_inverse=True)
        names = np.strings.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names
        schema = replace(schema, class_names=tuple(map(tidy, names.tolist())))
    kind: Kind
    if schema.kind == "labels" and spec.target_type != "classes":
        kind, targets = "labels", as_sample_array(targets, what)
    elif channels > 1 and (labels := reshaped(targets, tuple(pixels), what)) is not None:
        kind, targets = "mask" if spec.gives_map else "classes", labels
    elif (values := reshaped(targets, shape, what, axis)) is None:
        return replace(split, targets=as_sample_array(targets, what))  # the loss reports the mismatch
    elif spec.target_type == "classes":
        targets = from_one_hot(values, what)
        kind = "labels" if targets is values else "mask" if spec.gives_map else "classes"
    else:
        kind, targets = _kind_of(values, split, spec, named=bool(schema.class_names)), values
    return replace(split, targets=targets, schema=replace(schema, kind=kind))


def _kind_of(values: Array, split: Split, spec: ModelSpec, *, named: bool) -> Kind:
    if split.schema.kind in ("classes", "mask", "image", "values"):
        return split.schema.kind
    binary = spec.gives_map and values.dtype == np.uint8 and values.shape[1] == 1
    binary = binary and all(((block <= 1) | (block == spec.ignore)).all() for block in blocks(values))
    if binary and values.ndim == 5:
        return "mask"
    if spec.gives_image:
        return spec.schema.kind or ("mask" if binary else "image" if values.dtype == np.uint8 else "values")
    is_binary = spec.target_type == "probabilities" and values[0].size == 1 and spec.schema.kind in (None, "classes")
    if named or (is_binary and len(found := np.unique(values)) <= 2 and (found == found.round()).all()):
        return "classes"
    return "labels" if spec.target_type == "probabilities" else "values"


def from_one_hot(values: Array, what: str) -> Array:
    """Class numbers in place of one-hot rows. Soft targets stay as they are."""
    check_probabilities(values, what)
    if any((np.count_nonzero(block, axis=1) > 1).any() for block in blocks(values)):
        return values
    return map_blocks(values, lambda block: block.argmax(axis=1))


def as_one_hot(labels: Array, classes: int) -> Array:
    return map_blocks(labels, lambda block: np.stack([block == each for each in range(classes)], 1).astype(np.uint8))


def _in_output_range(split: Split, spec: ModelSpec) -> Split:
    """Pixels keep their own units, unless the last layer cannot reach those."""
    black, white = spec.pixel_range
    if (black, white) == _BYTES:
        return split
    low, high = spec.target_range or spec.schema.target_range or _inferred_range(split, spec)
    schema = replace(split.schema, pixel_range=(black, white), target_range=(low, high))
    targets, dtype, slack = split.targets, np.dtype(spec.precision).type, OVERSHOOT * (white - black)
    if (low, high) != (black, white):
        targets = map_blocks(targets, lambda block: (block - dtype(low)) * dtype(white - black) / (high - low) + black)
    if any(
        block.min() < black or block.max() > white for block in blocks(targets)
    ):  # binary cross-entropy takes no overshoot

        def clipped(block: Array) -> Array:
            inside = block.clip(black, white)
            return np.where(np.abs(block - inside) <= slack, inside, block)

        targets = map_blocks(targets, clipped)
    return replace(split, targets=targets, schema=schema)


def _inferred_range(split: Split, spec: ModelSpec) -> tuple[float, float]:
    """The targets' black and white, judged by 99% of the values, so that outliers change nothing."""
    (black, white), targets = spec.pixel_range, split.targets
    if spec.schema.version == 1:
        return (black, white) if black <= targets.min() and targets.max() <= white else _BYTES
    if split.paths and split.schema.image.target_white:
        return 0, split.schema.image.target_white
    if _share_outside(targets, black, white) <= OUTLIERS:
        return black, white
    if _share_outside(targets, 0, 255) <= OUTLIERS:
        are_pixels = targets.dtype == np.uint8 or len(spec.input_shape) == 3
        if are_pixels and _share_outside(targets, 0, 16 if targets.dtype == np.uint8 else 127) > OUTLIERS:
            return _BYTES
    least, most = np.min(targets), np.max(targets)
    raise Error(
        f"the model's outputs lie from {black:g} to {white:g}, but the targets in {split.where} run from {least:g} to "
        f"{most:g}. Give the values for black and white, as in `target_range {least:g} {most:g}`, "
        "or end the model in a convolution or a dense layer, with `loss mse`"
    )


def _share_outside(values: Array, low: float, high: float) -> float:
    """The fraction of nonzero values outside a range. Zeros would dominate a sparse image in any units."""
    slack = OVERSHOOT * (high - low)
    outside = sum(np.count_nonzero((block < low - slack) | (block > high + slack)) for block in blocks(values))
    return int(outside) / max(int(sum(map(np.count_nonzero, blocks(values)))), 1)
