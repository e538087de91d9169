"""`convgen predict`: from files to predictions, a chunk at a time, so that memory stays flat."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from zipfile import ZipFile

from numpy.lib.format import header_data_from_array_1_0, write_array, write_array_header_1_0

from convgen.data.arrays import concatenated
from convgen.data.inputs import find_inputs, read_inputs
from convgen.data.listing import is_image
from convgen.data.readers.tabular.formats import is_table
from convgen.data.schema import ModelSpec
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.layers.arguments import alternatives
from convgen.layers.boxes import Detector
from convgen.prediction.inference import Postprocessor, Predictor
from convgen.prediction.output_paths import OutputPaths, check_replaceable
from convgen.prediction.records import WRITERS, Chunk, Format, chunk_of
from convgen.prediction.saved_model import SavedModel
from convgen.prediction.times import with_stride, with_times
from convgen.runtime.engine import Array
from convgen.util.files import atomic_output
from convgen.util.progress import bar

_FORMATS: dict[str, Format] = {".csv": "csv", ".json": "json", ".txt": "table"}
_FOLDER = Path("predictions")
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


def predict(saved: SavedModel, request: Request) -> None:
    model, spec = saved.model, with_stride(saved.spec.changed(precision="float64", group=None), request.stride)
    if model.definition.has_several:
        _predict_several(saved, spec, request)
        return
    out, post, is_map = request.out, Postprocessor(model), len(model.definition.output_shape) > 1
    suffix = out.suffix.lower() if out and not out.is_dir() else ""
    if spec.window and suffix != ".npy" and all(map(is_table, files := find_inputs(request.inputs, spec))):
        _predict_logs(saved, files, request)
        return
    if request.top != 1 and post.kind != "classes":
        raise Error("--top is for a model that gives one class for each sample")
    if post.kind == "boxes" or (request.conf, request.iou) != (None, None):
        from convgen.api.detection import detector_of

        detector = detector_of(model.definition, request.conf, request.iou)
        if request.full_size:
            raise Error("a detector runs at the size that it was trained at, so it has no --full-size")
        if suffix != ".npy":
            _predict_boxes(saved, detector, request, suffix)
            return
    if request.full_size and (not is_map or suffix == ".npy"):
        raise Error("--full-size is for a model that outputs a map, with a file for each image")
    if out and is_map and suffix in _FORMATS:
        raise Error(f"the model outputs maps, which {out} cannot hold. Give a folder, an image's name or a .npy file")
    if is_map and suffix != ".npy":
        from convgen.prediction.maps import MapWriter, earlier_outputs

        files = find_inputs(request.inputs, spec, earlier_outputs(request.inputs, [out or _FOLDER, _FOLDER]))
        writer = MapWriter(saved, spec, OutputPaths(out or _FOLDER, files, request.overwrite), request.full_size)
        _write(writer.chunks(), files, request.format or "table", None)
        return
    files = find_inputs(request.inputs, spec)
    _check_output(request, files)
    results = Predictor(model).predicted(read_inputs(files, spec))
    if out and suffix == ".npy":
        _write_array((outputs for _, _, outputs in results), files, out)
    else:
        chunks = (
            with_times(chunk_of(names, post.scores(outputs), post, request.top), names, spec)
            for names, _, outputs in results
        )
        _write(chunks, files, request.format or _FORMATS.get(suffix, "table"), out)


def _predict_several(saved: SavedModel, spec: ModelSpec, request: Request) -> None:
    """An `out` that is no file's name is the folder for maps."""
    from convgen.prediction import several
    from convgen.prediction.maps import earlier_outputs

    out, outputs = request.out, saved.model.definition.outputs
    suffix = out.suffix.lower() if out and not out.is_dir() else ""
    if request.full_size or (request.conf, request.iou) != (None, None):
        raise Error("--full-size, --conf and --iou are for a model with one input and one output")
    suffixes = (*_FORMATS, ".npy" if SOLE in outputs else ".npz")
    file, folder = (out, _FOLDER) if suffix in suffixes else (None, out or _FOLDER)
    if out and not file and (suffix or not any(each.spatial for each in outputs.values())):
        raise Error(f"{out} must be a file whose name ends in {alternatives(suffixes)}, or a folder for maps")
    files = (
        request.inputs if spec.inputs else find_inputs(request.inputs, spec, earlier_outputs(request.inputs, [folder]))
    )
    if missing := [path for path in files if not path.exists()]:
        raise Error(f"there is no file or folder {missing[0]}")
    if file:
        check_replaceable(file, files, request.overwrite)
    if file and suffix == ".npy":
        _write_array((each[SOLE] for *_, each in several.results(saved, spec, files)), files, file)
    elif file and suffix == ".npz":
        arrays: Any = concatenated([each for *_, each in several.results(saved, spec, files)])
        with atomic_output(file) as draft, ZipFile(draft, "w") as archive:
            for name, values in arrays.items():  # not by `np.savez`, whose keywords may be outputs' names
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    write_array(member, values)
        print(f"Wrote {file}", file=sys.stderr)
    else:
        chunks = several.chunks(saved, spec, files, request.top, folder, request.overwrite)
        _write(chunks, files, request.format or _FORMATS.get(suffix, "table"), file)


def _predict_boxes(saved: SavedModel, detector: Detector, request: Request, suffix: str) -> None:
    """An `out` that is no table's name gets drawings."""
    from convgen.prediction.boxes import Painter, box_chunks
    from convgen.prediction.maps import earlier_outputs

    table, drawings = (request.out, None) if suffix in _FORMATS else (None, request.out)
    files = find_inputs(request.inputs, saved.spec, earlier_outputs(request.inputs, [*filter(None, [drawings])]))
    if table:
        check_replaceable(table, files, request.overwrite)
    painter = Painter(saved.spec, OutputPaths(drawings, files, request.overwrite)) if drawings else None
    chunks = box_chunks(Predictor(saved.model), detector, saved.spec, files, painter)
    _write(chunks, files, request.format or _FORMATS.get(suffix, "table"), table)
    if drawings:
        print(f"Wrote {drawings}", file=sys.stderr)


def _predict_logs(saved: SavedModel, files: Sequence[Path], request: Request) -> None:
    """Even a map is a table here, with a row for each reading."""
    from convgen.prediction.logs import log_chunks

    if request.full_size or (request.top != 1 and Postprocessor(saved.model).for_one_pixel().kind != "classes"):
        raise Error("--full-size is for images" if request.full_size else "--top is for a model that gives classes")
    _check_output(request, files)
    form = request.format or _FORMATS.get(request.out.suffix.lower() if request.out else "", "table")
    _write(log_chunks(saved.model, files, saved.spec, request.top), files, form, request.out)


def _check_output(request: Request, files: Sequence[Path]) -> None:
    if out := request.out:
        if out.is_dir() or not (request.format or out.suffix.lower() in (*_FORMATS, ".npy")):
            raise Error(f"{out} must be a file whose name ends in {', '.join(_FORMATS)} or .npy")
        check_replaceable(out, files, request.overwrite)


def _write(chunks: Iterable[Chunk], files: Sequence[Path], form: Format, path: Path | None) -> None:
    if path:
        with atomic_output(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            WRITERS[form](_with_bar(chunks, files), file)
        print(f"Wrote {path}", file=sys.stderr)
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
    print(f"Wrote {path}", file=sys.stderr)
