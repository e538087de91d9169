"""Writes a file for each sample of a model that outputs a map: a mask, a picture, or else an array."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from convgen.api import Model
from convgen.data.inputs import Samples, input_streams, read_images
from convgen.data.listing import is_image
from convgen.data.readers.errors import past_bad_images
from convgen.data.readers.images.decoded import PageName
from convgen.data.readers.images.files import image_size, page_headers
from convgen.data.readers.images.formats import opened_image, pages_in
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.readers.recordings import WindowName
from convgen.data.readers.volume_files import suffix_of, write_volume
from convgen.data.schema import ModelSpec
from convgen.errors import Error, reported_as
from convgen.layers.arguments import format_shape
from convgen.prediction.image_files import PixelScale, is_predicted, pixel_scale, suffixes_for, write_image
from convgen.prediction.image_runner import FullSizeRunner, ImageOutputs, ImageRunner
from convgen.prediction.inference import Postprocessor, Predictor
from convgen.prediction.output_paths import OutputPaths, check_replaceable
from convgen.prediction.records import Chunk
from convgen.prediction.saved_model import SavedModel
from convgen.prediction.tiling import stitch
from convgen.report.summary import is_weight
from convgen.runtime.engine import Array
from convgen.util.files import atomic_output
from convgen.util.progress import note


def earlier_outputs(given: Sequence[Path], folders: Sequence[Path]) -> Callable[[str], bool]:
    """A test for files that `predict` wrote: its images anywhere, and all in the output `folders` unless `given`."""
    places = [each.resolve() for each in folders if each.is_dir()]
    starts = tuple(f"{each}{os.sep}" for each in places if not any(p.resolve().is_relative_to(each) for p in given))
    return lambda path: (bool(starts) and os.path.realpath(path).startswith(starts)) or is_predicted(path)


class MapWriter:
    """`paths.folder` may instead name the result of a single image."""

    def __init__(self, source: SavedModel, spec: ModelSpec, paths: OutputPaths, full_size: bool | None) -> None:
        model, out = source.model, paths.folder
        self._spec, self._paths, self._post, self._predictor = spec, paths, Postprocessor(model), Predictor(model)
        self._has_weights = any(is_weight(each.name) for each in model.state.saved_variables)
        self._file_white = lru_cache(1)(_file_white)
        self._single = out if is_image(out) and not out.is_dir() else None
        if self._single:
            self._check_single(out)
        runner = None
        if full_size or (full_size is None and not self._has_weights):
            try:
                runner = FullSizeRunner(model)
            except Error as error:
                if full_size:
                    raise Error(f"the model cannot run at --full-size, as {error}") from None
        elif full_size is None:
            _suggest_full_size(model, paths.inputs[0])
        # Embeddings are not resized to the image, and nor are the maps from weights of version 1.
        is_planar = len(spec.input_shape) == len(spec.output_shape) == 3 and spec.gives_map
        on_image = is_planar and not source.full_schema and model.schema.version > 1
        images = ImageRunner(self._predictor, spec, runner, on_image=on_image, is_mask=self._post.kind == "mask")
        self._images = images if on_image else None
        self._read: Callable[[list[str]], Iterator[Samples | ImageOutputs]]
        self._read = images.outputs if runner or on_image else partial(read_images, spec=spec)

    def chunks(self) -> Iterator[Chunk]:
        streams = input_streams(self._paths.inputs, self._spec, self._read)
        return past_bad_images(self._written(chunks, container) for container, chunks in streams)

    def _written(self, chunks: Iterator[Samples | ImageOutputs], container: Path | None) -> Iterator[Chunk]:
        """`container` is the array or table file that the samples come from."""
        for chunk in chunks:
            if isinstance(chunk, ImageOutputs):
                yield _listing([self._save_on_image(chunk, container)])
            else:
                yield from (self._save_all(*each, container) for each in self._predictor.predicted([chunk]))

    def listing(self, names: Sequence[str], inputs: Array, outputs: Array, container: Path | None) -> Chunk:
        """Saves outputs that the caller has computed. Those for image files lie on them, unless those were cropped."""
        are_images = isinstance(names[0], PageName) or (is_image(names[0]) and Path(names[0]).is_file())
        container = None if are_images and container and container.is_dir() else container
        if (
            are_images
            and self._images
            and (transform := ImageTransform.of_inputs(self._spec, names[0])).resize != "crop"
        ):
            placed = map(partial(self._images.placed, transform=transform), names, outputs)
            return _listing([self._save_on_image(each, container) for each in placed])
        return self._save_all(names, inputs, outputs, container)

    def _save_on_image(self, outputs: ImageOutputs, container: Path | None) -> tuple[str, str]:
        scale = self._image_scale(outputs.name)
        result = stitch(outputs.tiles, outputs.axes, partial(self._finished, scale=scale))
        return outputs.name, self._save(result, scale, outputs.name, container)

    def _save_all(self, names: Sequence[str], inputs: Array, outputs: Array, container: Path | None) -> Chunk:
        scale = self._scale(None, 255 if inputs.dtype == np.uint8 else 0)
        results = zip(names, self._finished(outputs, scale), strict=True)
        return _listing([(name, self._save(each, scale, name, container)) for name, each in results])

    def _scale(self, input_white: float | None, file_white: float) -> PixelScale | None:
        if self._post.kind == "mask":
            return None
        return pixel_scale(self._post.schema, self._spec.output_shape, input_white, file_white, self._has_weights)

    def _image_scale(self, name: str) -> PixelScale | None:
        schema = self._post.schema
        if self._post.kind == "mask" or schema.image.target_white or schema.version == 1:
            return self._scale(None, 255)
        file_white = self._file_white(name.path if isinstance(name, PageName) else name)
        return self._scale(ImageTransform.of_inputs(self._spec, name).image.white, file_white)

    def _finished(self, outputs: Array, scale: PixelScale | None) -> Array:
        """The maps as they are saved: class numbers, a picture's pixels, or values in the targets' units."""
        post, schema = self._post, self._post.schema
        scores = outputs if post.loss.takes_classes else post.scores(outputs)
        if post.kind == "mask":
            return scores.argmax(axis=1).astype(np.min_scalar_type(len(post.names)))  # type: ignore[no-any-return]
        if scale and not scale.is_assumed:  # `_save` applies an assumed one, if the whole map fits it
            return scale.pixels(scores)
        if not schema.target_range or schema.target_range == schema.pixel_range:
            return scores
        (black, white), (low, high) = schema.pixel_range, schema.target_range  # of a last sigmoid or tanh, and of data
        return (scores - black) * ((high - low) / (white - black)) + low

    def _save(self, result: Array, scale: PixelScale | None, name: str, container: Path | None) -> str:
        if not container and len(self._spec.input_shape) == len(self._spec.output_shape) == 4:
            return self._save_volume(result, name)
        if scale and scale.is_assumed and (self._single or scale.fits(result)):
            result = scale.pixels(result)
        is_drawn = result.dtype.kind == "u" and len(self._spec.output_shape) == 3
        if self._single:
            with atomic_output(self._single) as draft:
                write_image(result, self._post.schema, draft, self._single)
            return str(self._single)
        path = self._paths.free_path(*_output_name(name, container), suffixes_for(result)[0] if is_drawn else ".npy")
        with reported_as(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # replaces a symlink, and not its target
            write_image(result, self._post.schema, path, path) if is_drawn else np.save(path, result)
        return str(path)

    def _save_volume(self, result: Array, source: str) -> str:
        suffix = suffix_of(source)
        path = self._paths.free_path(Path(f"{source[: -len(suffix)]}.npy"), "", suffix)  # .nii.gz counts as one suffix
        with reported_as(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            write_volume(result, source, path, self._spec)
        return str(path)

    def _check_single(self, out: Path) -> None:
        if self._spec.takes_volumes:
            raise Error(f"the results for volumes go into a folder, and not into {out}")
        first, *others = map(str, self._paths.inputs)
        if others or not is_image(first) or len(page_headers(first, ImageTransform.of_inputs(self._spec, first))) > 1:
            raise Error(f"{out} can hold the result of one image. For more, give a folder")
        is_mask = self._post.kind == "mask" and len(self._spec.output_shape) == 3
        if not is_mask and not self._image_scale(first):
            raise Error(f"the model's output makes no image, so {out} cannot hold it. Give a folder or a .npy file")
        check_replaceable(out, self._paths.inputs, self._paths.overwrite)


def _file_white(path: str) -> int:
    """The value of white in the file's deepest page, or 0 if a page holds floats."""
    with opened_image(path) as file:
        whites = [page.white for page in pages_in(file, None)]
    return min(whites) and max(whites)


def _suggest_full_size(model: Model, first: Path) -> None:
    size = model.definition.input_shape[1:]
    with suppress(Error):  # the model has a fixed size, or the image is bad and is reported later
        if is_image(first) and image_size(first) != size and FullSizeRunner(model):
            note(f"the model sees images at {format_shape(size)}, as in training. --full-size keeps their own scale")


def _output_name(name: str, container: Path | None) -> tuple[Path, str]:
    """The file that an output is named after, and its row or page there. Images in a table keep their own names."""
    file, page = (name.path, name[len(name.path) + 1 :]) if isinstance(name, PageName) else (name, "")
    page = f"{name.times[0]:g}s" if isinstance(name, WindowName) and name.times[0] else page
    if not container:
        return Path(file), page
    if f"{name}:".startswith(f"{container}:"):
        return container, name.removeprefix(str(container))[1:]
    return container, "-".join(filter(None, (Path(file).stem, page)))


def _listing(rows: list[tuple[str, str]]) -> Chunk:
    return Chunk(["input", "output"], rows, ({"input": name, "output": path} for name, path in rows))
