"""Reads, resizes and writes single volumes: NIfTI files, TIFF stacks and NumPy arrays."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convgen.data.readers.errors import cause_of, check_room, import_extra
from convgen.data.readers.numpy_files import ArrayFile
from convgen.data.schema import ModelSpec, Resize, sizes
from convgen.errors import Error
from convgen.runtime.engine import Array

_NIFTI, _TIFF = (".nii.gz", ".nii"), (".tif", ".tiff")
SUFFIXES = (*_NIFTI, *_TIFF, ".npy")


def suffix_of(path: str) -> str:
    """Empty for a file of another format."""
    return next((suffix for suffix in SUFFIXES if path.lower().endswith(suffix)), "")


def is_volume(path: str | Path, spec: ModelSpec) -> bool:
    """For `predict`. A .npy file with more than three axes is a batch, as for any other model."""
    suffix = suffix_of(str(path)) if spec.takes_volumes else ""
    return ArrayFile(Path(path)).read().ndim == 3 if suffix == ".npy" else bool(suffix)


def _nibabel() -> Any:
    return import_extra("nibabel", "images", "a NIfTI file")


def _stored(path: str) -> tuple[Array, int | None]:
    """The voxels, and the axis of their channels if the format tells it."""
    if suffix_of(path) in _NIFTI:
        nibabel = _nibabel()
        image = nibabel.load(path, mmap=False)
        check_room(
            Path(path), prod(image.shape) * image.get_data_dtype().itemsize, compressed=path.lower().endswith(".gz")
        )
        values = np.asanyarray(nibabel.as_closest_canonical(image).dataobj)
        return (values.reshape(*values.shape[:3], -1), -1) if values.ndim > 3 else (values, None)
    if suffix_of(path) == ".npy":
        return ArrayFile(Path(path)).read(), None
    import tifffile

    from convgen.data.readers.images.tiff import refuse_loops

    with tifffile.TiffFile(path) as file:
        refuse_loops(file)
        series = file.series[0]
        are_pages = len(file.series) > 1 and all(each.shape == series.shape and each.ndim == 2 for each in file.series)
        values = np.stack([each.asarray() for each in file.series]) if are_pages else series.asarray()
        return values, next((at for at, axis in enumerate(series.axes) if axis in "CS" and values.ndim == 4), None)


def read_volume(path: str, channels: int | None = None) -> Array:
    """With its channels first. NIfTI's axes are turned to point right, forward and up, so that all scans lie alike."""
    try:
        values, axis = _stored(path)
    except Error:
        raise
    except Exception as error:  # decoders raise all kinds
        raise Error(f"cannot read {path}: {cause_of(error)}") from error
    if values.ndim not in (3, 4) or not values.size or values.dtype.kind not in "buif":
        raise Error(f"{path} holds {sizes(values.shape)} values of type {values.dtype}, and no volume of numbers")
    if values.ndim == 4 and axis is None:
        axis = -1 if values.shape[0] != values.shape[-1] == channels else 0
    values = values[None] if axis is None else np.moveaxis(values, axis, 0)
    if channels and len(values) != channels:
        raise Error(f"{path} has {len(values)} channels, but the model needs {channels}")
    return values


class _Grid(NamedTuple):
    """Where a file's voxels lie. Formats other than NIfTI have the identity for their affine."""

    turn: Array  # nibabel's orientation: how `read_volume` reorders and flips the stored axes
    affine: Array  # after that turn
    is_placed: bool  # tools that are given no affine write one whose origin is zero, or mark it as unknown

    @staticmethod
    def of(path: str) -> "_Grid":
        nibabel = _nibabel()
        if suffix_of(path) not in _NIFTI:
            return _Grid(nibabel.io_orientation(np.eye(4)), np.eye(4), False)
        image = nibabel.load(path)
        turn, is_known = nibabel.io_orientation(image.affine), image.header["sform_code"] or image.header["qform_code"]
        affine = image.affine @ nibabel.orientations.inv_ornt_aff(turn, image.shape[:3])
        return _Grid(turn, affine, bool(is_known and image.affine[:3, 3].any()))


def read_target(path: str, source: str) -> Array:
    """As `read_volume`, for a target of the volume `source`. Unless both are placed, their stored voxels correspond."""
    values = read_volume(path)
    if suffix_of(path) not in _NIFTI and suffix_of(source) not in _NIFTI:
        return values
    own, other = _Grid.of(path), _Grid.of(source)
    if (own.is_placed and other.is_placed) or np.allclose(own.affine, other.affine, atol=1e-3):
        return values
    orientations = _nibabel().orientations
    stored = orientations.apply_orientation(np.moveaxis(values, 0, -1), _undoing(own.turn))
    return np.moveaxis(np.asarray(orientations.apply_orientation(stored, other.turn)), -1, 0)


def _undoing(turn: Array) -> Any:
    orientations = _nibabel().orientations
    return orientations.ornt_transform(orientations.axcodes2ornt("RAS"), turn)


def zooms(old: Sequence[int], new: Sequence[int], resize: Resize) -> Array:
    """The factor along each axis. `crop` and `pad` keep the proportions."""
    ratios = np.divide(new, old)
    return (
        np.full(len(old), ratios.max() if resize == "crop" else ratios.min()) if resize in ("crop", "pad") else ratios
    )


def resized(values: Array, shape: Sequence[int], factors: Array, *, is_mask: bool = False) -> Array:
    """Zooms the last three axes about their centres, with zeros outside. Masks take the nearest voxel."""
    for axis, (new, zoom) in enumerate(zip(shape, factors, strict=True), -3):
        if (old := values.shape[axis]) == new and zoom == 1:
            continue
        centres = (np.arange(new) + 0.5 - new / 2) / zoom + old / 2
        is_inside = (centres >= 0) & (centres < old)
        if is_mask:
            values = values.take(centres.astype(int), axis, mode="clip") * is_inside.reshape(-1, *[1] * (-1 - axis))
            continue
        weights = (1 - abs(np.arange(old) + 0.5 - centres[:, None]) * min(zoom, 1)).clip(0)  # wider against aliasing
        weights *= is_inside[:, None] / weights.sum(axis=1, keepdims=True).clip(1e-9)
        values = np.moveaxis(
            np.tensordot(weights.astype(np.result_type(values, np.float32)), values, (1, axis)), 0, axis
        )
    return values


def input_volume(values: Array, spec: ModelSpec) -> Array:
    shape = spec.input_shape[1:]
    return resized(values, shape, zooms(values.shape[1:], shape, spec.resize)).astype(spec.precision)


def output_zooms(old: Sequence[int], spec: ModelSpec) -> Array:
    """From a volume of size `old` to the model's output, which covers the same space as its input."""
    factors: Array = zooms(old, spec.input_shape[1:], spec.resize) * spec.output_shape[1:] / spec.input_shape[1:]
    return factors


def write_volume(result: Array, source: str, path: Path, spec: ModelSpec) -> None:
    """Writes a mask, or channels-first values, on the grid of the volume `source` and in its format."""
    shape, is_mask = read_volume(source, spec.input_shape[0]).shape[1:], result.ndim == 3
    result = resized(result, shape, 1 / output_zooms(shape, spec), is_mask=is_mask)
    result = result[0] if not is_mask and len(result) == 1 else result
    if suffix_of(source) in _NIFTI:
        nibabel = _nibabel()
        affine, voxels = nibabel.load(source).affine, np.moveaxis(result, 0, -1) if result.ndim == 4 else result
        stored = nibabel.orientations.apply_orientation(voxels, _undoing(nibabel.io_orientation(affine)))
        nibabel.Nifti1Image(stored, affine).to_filename(path)
    elif suffix_of(source) in _TIFF:
        import tifffile

        axes = "CZYX"[-result.ndim :]
        tifffile.imwrite(path, result, photometric="minisblack", metadata={"axes": axes})
    else:
        np.save(path, result)
