"""`convgen predict`: from files to predictions, a chunk at a time, so that memory stays flat."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar
from zipfile import ZipFile

from numpy.lib.format import header_data_from_array_1_0, write_array, write_array_header_1_0

from convgen.api import Model
from convgen.data.arrays import concatenated
from convgen.data.inputs import existing, find_inputs
from convgen.data.listing import is_image
from convgen.data.readers.tabular.formats import is_table
from convgen.data.schema import ModelSpec
from convgen.errors import Error
from convgen.graph.named import SOLE, by_name
from convgen.language import Definition
from convgen.layers.arguments import alternatives
from convgen.prediction import rows
from convgen.prediction.inference import Postprocessor, Predictor, view_of
from convgen.prediction.output_paths import OutputPaths, check_replaceable
from convgen.prediction.records import WRITERS, Chunk, Format
from convgen.prediction.saved_model import SavedModel
from convgen.prediction.times import with_stride
from convgen.runtime.engine import Array
from convgen.util.files import atomic_output
from convgen.util.progress import bar

_FORMATS: dict[str, Format] = {".csv": "csv", ".json": "json", ".txt": "table"}
_FOLDER = Path("predictions")
# The outputs as they are, or a row for each sample, for each of a log's readings or windows, for each map's file, or
# for each box.
_Layout: TypeAlias = Literal["arrays", "rows", "readings", "maps", "boxes"]
_Results = TypeVar("_Results", Chunk, Array)


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Path]
    format: Format | None
    top: int | None  # None for all classes
    out: Path | None
    overwrite: bool
    full_size: bool | None
    conf: float | None = None
    iou: float | None = None
    stride: float | None = None  # seconds

    @property
    def suffix(self) -> str:
        return self.out.suffix.lower() if self.out and not self.out.is_dir() else ""


def predict(saved: SavedModel, request: Request) -> None:
    spec = with_stride(saved.spec.changed(precision="float64", group=None), request.stride)
    files = _input_files(saved.model.definition, spec, request)
    layout = _layout(saved.model.definition, spec, files, request)
    _check_options(saved.model, layout, request)
    if file := _output_file(saved.model.definition, layout, request):
        check_replaceable(file, files, request.overwrite)
    if file and layout == "arrays":
        outputs = (each for *_, each in rows.results(saved, spec, files))
        if request.suffix == ".npy":
            _write_array((each[SOLE] for each in outputs), files, file)
        else:
            _write_archive(by_name(concatenated([*outputs])), file)
    else:
        chunks = _chunks(saved, spec, layout, files, None if file else request.out, request)
        _write(chunks, files, request.format or _FORMATS.get(request.suffix, "table"), file)
    if written := file or (layout == "boxes" and request.out):
        print(f"Wrote {written}", file=sys.stderr)


def _gives_maps(definition: Definition) -> bool:
    return any(output.spatial for output in definition.outputs.values())


def _array_suffix(definition: Definition) -> str:
    return ".npy" if SOLE in definition.outputs else ".npz"


def _input_files(definition: Definition, spec: ModelSpec, request: Request) -> Sequence[Path]:
    """Several inputs lie together in each file or folder that is given."""
    if spec.inputs:
        return [*map(existing, request.inputs)]
    if not _gives_maps(definition):
        return find_inputs(request.inputs, spec)
    from convgen.prediction.maps import earlier_outputs

    return find_inputs(request.inputs, spec, earlier_outputs(request.inputs, [request.out or _FOLDER, _FOLDER]))


def _layout(definition: Definition, spec: ModelSpec, files: Sequence[Path], request: Request) -> _Layout:
    if request.suffix == _array_suffix(definition):
        return "arrays"
    if spec.window and all(map(is_table, files)):
        return "readings"
    if definition.detector:
        return "boxes"
    return "maps" if _gives_maps(definition) and not definition.has_several else "rows"


def _check_options(model: Model, layout: _Layout, request: Request) -> None:
    posts = (Postprocessor(view_of(model, name)) for name in model.definition.outputs)
    kinds = [(post.for_one_pixel() if layout == "readings" else post).kind for post in posts]
    if request.top != 1 and "classes" not in kinds:
        raise Error("--top is for a model that gives one class for each sample")
    if request.full_size and layout != "maps":
        raise Error("--full-size is for a model whose one output is a map on its one input, with a file for each image")
    if (request.conf, request.iou) != (None, None):
        from convgen.api.detection import detector_of

        detector_of(model.definition, request.conf, request.iou)  # which refuses any other model


def _output_file(definition: Definition, layout: _Layout, request: Request) -> Path | None:
    """The `out` that holds all results. Any other is for maps or drawings: a folder, or the name of one image."""
    out, is_table_name = request.out, request.suffix in _FORMATS
    if layout == "maps" and is_table_name:
        raise Error(f"the model outputs maps, which {out} cannot hold. Give a folder, an image's name or a .npy file")
    if not out or is_table_name or layout == "arrays":
        return out
    takes_folder = layout == "rows" and _gives_maps(definition)
    if layout in ("maps", "boxes") or (takes_folder and not request.suffix):
        return None
    if out.is_dir() or not request.format:
        suffixes = alternatives((*_FORMATS, _array_suffix(definition)))
        raise Error(f"{out} must be a file whose name ends in {suffixes}" + ", or a folder for maps" * takes_folder)
    return out


def _chunks(
    saved: SavedModel, spec: ModelSpec, layout: _Layout, files: Sequence[Path], folder: Path | None, request: Request
) -> Iterator[Chunk]:
    if layout == "readings":
        from convgen.prediction.logs import log_chunks

        return log_chunks(saved.model, files, saved.spec, request.top)
    if layout == "boxes":
        from convgen.api.detection import detector_of
        from convgen.prediction.boxes import Painter, box_chunks

        detector = detector_of(saved.model.definition, request.conf, request.iou)
        painter = Painter(saved.spec, OutputPaths(folder, files, request.overwrite)) if folder else None
        return box_chunks(Predictor(saved.model), detector, saved.spec, files, painter)
    if layout == "maps":
        from convgen.prediction.maps import MapWriter

        paths = OutputPaths(folder or _FOLDER, files, request.overwrite)
        return MapWriter(saved, spec, paths, request.full_size).chunks()
    return rows.chunks(saved, spec, files, request.top, folder or _FOLDER, request.overwrite)


def _write(chunks: Iterable[Chunk], files: Sequence[Path], form: Format, path: Path | None) -> None:
    if path:
        with atomic_output(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            WRITERS[form](_with_bar(chunks, files), file)
    else:  # on a terminal, the rows themselves show progress
        WRITERS[form](chunks if sys.stdout.isatty() else _with_bar(chunks, files), sys.stdout)


def _with_bar(chunks: Iterable[_Results], files: Sequence[Path]) -> Iterator[_Results]:
    with bar("predicting", len(files) if all(map(is_image, files)) else None) as progress:
        for chunk in chunks:
            yield chunk
            progress.update(chunk.samples or len(chunk.rows) if isinstance(chunk, Chunk) else len(chunk))


def _write_array(chunks: Iterable[Array], files: Sequence[Path], path: Path) -> None:
    """Streams the outputs to a .npy file. NumPy pads the header, so the sample count can be rewritten at the end."""
    count = 0
    with atomic_output(path) as draft, draft.open("wb") as file:
        for outputs in _with_bar(chunks, files):
            header = header_data_from_array_1_0(outputs)
            if not count:
                write_array_header_1_0(file, header)
            file.write(outputs.data)
            count += len(outputs)
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (count, *outputs.shape[1:])})


def _write_archive(arrays: Mapping[str, Array], path: Path) -> None:
    """Not by `np.savez`, whose keywords may be outputs' names."""
    with atomic_output(path) as draft, ZipFile(draft, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, values)
