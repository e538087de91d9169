"""Writes a file for each sample of a model that outputs a map: a mask, a picture, or else an array."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from convgen.data.images.faults import BadImages, past_bad_images
from convgen.data.images.files import as_image, image_size, read_image
from convgen.data.images.framing import Framing, fits_images
from convgen.data.listing import is_image
from convgen.errors import Error
from convgen.layers.arguments import dimensions
from convgen.model import Model
from convgen.progress import note
from convgen.report.summary import is_weight
from convgen.runtime.engine import Array
from convgen.training.files import drafted
from convgen.using.any_size import AnySize
from convgen.using.destinations import Destinations, check_replaceable
from convgen.using.readout import Readout, outputs_of, predicted
from convgen.using.records import Chunk

_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # they keep a palette's indices
_PNG_EFFORT = 1  # the default takes four times as long, for files a fifth smaller


class MapWriter:
    """`out` is a folder or, for a single image, its result's name."""

    def __init__(self, model: Model, files: Sequence[Path], out: Path, overwrite: bool, full_size: bool | None) -> None:
        self._model, self._files, self._readout = model, files, Readout(model)
        self._destinations = Destinations(out, files, overwrite)
        self._single = out if is_image(out) and not out.is_dir() else None
        if self._single:
            self._check_single(out, overwrite)
        self._any_size = None
        has_weights = any(is_weight(each.name) for each in model.learner.saved_variables)
        if full_size or (full_size is None and not has_weights):
            try:
                self._any_size = AnySize(model)
            except Error as error:
                if full_size:
                    raise Error(f"the model cannot run at --full-size, as {error}") from None
        elif full_size is None:
            with suppress(BadImages):  # they are all named later
                self._point_out_resizing()

    def chunks(self) -> Iterator[Chunk]:
        return past_bad_images(self._streams())

    def _streams(self) -> Iterator[Iterator[Chunk]]:
        for are_images, group in groupby(self._files, is_image):
            files = list(group)
            if are_images and self._any_size and fits_images(self._model.definition.input_shape):
                yield from (self._at_full_size(self._any_size, file) for file in files)
            elif are_images:
                yield self._at_declared_size(files, None)
            else:
                yield from (self._at_declared_size([file], file) for file in files)

    def _at_declared_size(self, files: Sequence[Path], holder: Path | None) -> Iterator[Chunk]:
        """`holder` is a file of many samples."""
        for names, inputs, outputs in predicted(self._model, files):
            is_drawn = self._readout.is_drawn(from_pixels=inputs.dtype == np.uint8)
            results = self._readout.maps(outputs, is_drawn)
            places = [(holder, _row_of(name, holder)) if holder else (Path(name), "") for name in names]
            paths = [self._save(each, is_drawn, *place) for each, place in zip(results, places, strict=True)]
            yield _listing(list(zip(names, paths, strict=True)))

    def _at_full_size(self, any_size: AnySize, file: Path) -> Iterator[Chunk]:
        size, readout, name = image_size(file), self._readout, str(file)
        _, photo = read_image(name, Framing((self._model.definition.input_shape[0], *size), "stretch", size))
        is_drawn = readout.is_drawn(from_pixels=True)
        try:
            result = any_size.run(photo, lambda at, tile: readout.maps(outputs_of(at, tile, lambda _: name), is_drawn))
        except Error as error:
            raise Error(
                f"{error}\nThat is for {file} at its own size. --no-full-size scales it to the model's"
            ) from None
        yield _listing([(name, self._save(result, is_drawn, file))])

    def _save(self, result: Array, is_drawn: bool, file: Path, row: str = "") -> str:
        if self._single:
            with drafted(self._single) as draft:
                self._draw(result, draft, self._single)
            return str(self._single)
        path = self._destinations.free_path(file, row, ".png" if is_drawn else ".npy")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # a link's target is not ours to replace
            self._draw(result, path, path) if is_drawn else np.save(path, result)
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror or error}") from error
        return str(path)

    def _draw(self, result: Array, path: Path, name: Path) -> None:
        try:
            kind = Image.registered_extensions()[name.suffix.lower()] if self._single else "PNG"
            as_image(result, self._readout.schema).save(path, kind, compress_level=_PNG_EFFORT, quality=95)
        except (OSError, ValueError, KeyError) as error:
            raise Error(f"cannot write {name}: {getattr(error, 'strerror', None) or error}") from error

    def _check_single(self, out: Path, overwrite: bool) -> None:
        if len(self._files) > 1 or not is_image(self._files[0]):
            raise Error(f"{out} can hold the result of one image. For more, give a folder")
        if not self._readout.is_drawn(from_pixels=True):
            raise Error(f"the model's output makes no image, so {out} cannot hold it. Give a folder or a .npy file")
        if self._readout.kind == "mask" and out.suffix.lower() not in _MASK_SUFFIXES:
            raise Error(f"{out} would not keep a mask's class numbers. End its name in .png")
        check_replaceable(out, self._files, overwrite)

    def _point_out_resizing(self) -> None:
        first, size = self._files[0], self._model.definition.input_shape[1:]
        if len(size) == 2 and is_image(first) and image_size(first) != size:
            how = "scaled and cropped" if self._model.schema.resize == "crop" else "stretched"
            try:
                AnySize(self._model)
                other_way = ". --full-size keeps their own size"
            except Error:
                other_way = ""
            note(f"images are {how} to {dimensions(size)}, as in training{other_way}")


def _row_of(name: str, holder: Path) -> str:
    """A table may list images, whose paths are then their names."""
    return name.removeprefix(str(holder))[1:] if f"{name}:".startswith(f"{holder}:") else Path(name).stem


def _listing(rows: list[tuple[str, str]]) -> Chunk:
    return Chunk(["input", "output"], rows, ({"input": name, "output": path} for name, path in rows))
