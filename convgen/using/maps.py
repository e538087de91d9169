"""Writes a file for each sample of a model that outputs a map: a mask, a picture, or else an array."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from convgen.data.images.faults import past_bad_images
from convgen.data.images.files import as_image, image_size
from convgen.data.inputs import Samples, input_streams, read_images
from convgen.data.listing import is_image
from convgen.data.needs import Needs
from convgen.errors import Error
from convgen.layers.arguments import dimensions
from convgen.model import Model
from convgen.progress import note
from convgen.report.summary import is_weight
from convgen.runtime.engine import Array
from convgen.training.files import drafted
from convgen.using.any_size import AnySize
from convgen.using.canvas import assembled
from convgen.using.destinations import Destinations, check_replaceable
from convgen.using.opening import Opened
from convgen.using.photos import PhotoOutputs, PhotoRunner
from convgen.using.readout import Predictor, Readout
from convgen.using.records import Chunk

_SOFTWARE = "convgen predict"  # in a PNG's header, by which a later call knows it for an output
_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # they keep a palette's indices
_PNG_EFFORT = 1  # the default takes four times as long, for files a fifth smaller


def earlier_outputs(given: Sequence[Path], folders: Sequence[Path]) -> Callable[[str], bool]:
    """Tells what `predict` wrote: its PNGs anywhere, and all in the output `folders` unless those are `given`."""
    places = [each.resolve() for each in folders if each.is_dir()]
    starts = tuple(f"{each}{os.sep}" for each in places if not any(p.resolve().is_relative_to(each) for p in given))

    def is_output(path: str) -> bool:
        if starts and os.path.realpath(path).startswith(starts):
            return True
        if path.endswith(".png") and Path(path).is_file():
            with suppress(OSError), Path(path).open("rb") as file:  # a file that cannot be read is named later
                return f"Software\0{_SOFTWARE}".encode() in file.read(128)
        return False

    return is_output


class MapWriter:
    """`out` is a folder or, for a single image, its result's name."""

    def __init__(
        self, opened: Opened, needs: Needs, files: Sequence[Path], out: Path, overwrite: bool, full_size: bool | None
    ) -> None:
        model = opened.model
        self._needs, self._files, self._readout = needs, files, Readout(model)
        self._destinations, self._predictor = Destinations(out, files, overwrite), Predictor(model.learner)
        self._single = out if is_image(out) and not out.is_dir() else None
        if self._single:
            self._check_single(out, overwrite)
        any_size = None
        has_weights = any(is_weight(each.name) for each in model.learner.saved_variables)
        if full_size or (full_size is None and not has_weights):
            try:
                any_size = AnySize(model)
            except Error as error:
                if full_size:
                    raise Error(f"the model cannot run at --full-size, as {error}") from None
        elif full_size is None:
            _point_out_full_size(model, files[0])
        # Embeddings stay as they are, and so do the maps of weights of version 1.
        is_planar = len(needs.input_shape) == len(needs.output_shape) == 3 and needs.gives_map
        on_photo = is_planar and not opened.uncut and model.schema.version > 1
        is_mask = self._readout.kind == "mask"
        self._photos = PhotoRunner(self._predictor, needs, any_size, on_photo=on_photo, is_mask=is_mask)
        self._reads_photos = bool(any_size) or on_photo

    def chunks(self) -> Iterator[Chunk]:
        read: Callable[[list[str]], Iterator[Samples | PhotoOutputs]]
        read = self._photos.outputs if self._reads_photos else partial(read_images, needs=self._needs)
        streams: Iterator[tuple[Path | None, Iterator[Samples | PhotoOutputs]]]
        streams = input_streams(self._files, self._needs, read)
        return past_bad_images(self._written(chunks, holder) for holder, chunks in streams)

    def _written(self, chunks: Iterator[Samples | PhotoOutputs], holder: Path | None) -> Iterator[Chunk]:
        """`holder` is the array or table that the samples come from."""
        readout = self._readout
        for chunk in chunks:
            if isinstance(chunk, PhotoOutputs):
                is_drawn = readout.is_drawn(from_pixels=True)
                result = assembled(chunk.tiles, chunk.axes, partial(readout.maps, is_drawn=is_drawn))
                yield _listing([(chunk.name, self._save(result, is_drawn, *_place(chunk.name, holder)))])
                continue
            for names, inputs, outputs in self._predictor.predicted([chunk]):
                is_drawn = readout.is_drawn(from_pixels=inputs.dtype == np.uint8)
                results = zip(names, readout.maps(outputs, is_drawn), strict=True)
                yield _listing([(name, self._save(each, is_drawn, *_place(name, holder))) for name, each in results])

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
            header = PngInfo()
            if self._readout.schema.version > 1:
                header.add_text("Software", _SOFTWARE)
            as_image(result, self._readout.schema).save(
                path, kind, compress_level=_PNG_EFFORT, quality=95, pnginfo=header
            )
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


def _point_out_full_size(model: Model, first: Path) -> None:
    size = model.definition.input_shape[1:]
    with suppress(Error):  # the model has a fixed size, or the image is bad and is named later
        if is_image(first) and image_size(first) != size and AnySize(model):
            note(f"the model sees images at {dimensions(size)}, as in training. --full-size keeps their own scale")


def _place(name: str, holder: Path | None) -> tuple[Path, str]:
    """The file that an output is named after, and the row in it. Images in a table have their own names."""
    if not holder:
        return Path(name), ""
    return holder, name.removeprefix(str(holder))[1:] if f"{name}:".startswith(f"{holder}:") else Path(name).stem


def _listing(rows: list[tuple[str, str]]) -> Chunk:
    return Chunk(["input", "output"], rows, ({"input": name, "output": path} for name, path in rows))
