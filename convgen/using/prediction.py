"""`convgen predict`: from files to predictions, a chunk at a time, so that memory stays flat."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

from convgen.data.inputs import find_inputs
from convgen.data.listing import is_image
from convgen.errors import Error
from convgen.model import Model
from convgen.progress import bar
from convgen.training.files import drafted
from convgen.using.destinations import check_replaceable
from convgen.using.readout import Readout, predicted
from convgen.using.records import Chunk, Format, chunk_of, write_chunks

_FORMATS: dict[str, Format] = {".csv": "csv", ".json": "json", ".txt": "table"}
_FOLDER = Path("predictions")


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Path]
    format: Format | None
    top: int | None  # None for all classes
    out: Path | None
    overwrite: bool
    full_size: bool | None


def predict(model: Model, request: Request) -> None:
    out, readout, is_map = request.out, Readout(model), len(model.definition.output_shape) > 1
    suffix = out.suffix.lower() if out and not out.is_dir() else ""
    if request.top != 1 and readout.kind != "classes":
        raise Error("--top is for a model that gives one class for each sample")
    if request.full_size and (not is_map or suffix == ".npy"):
        raise Error("--full-size is for a model that outputs a map, with a file for each image")
    if out and is_map and suffix in _FORMATS:
        raise Error(f"the model outputs maps, which {out} cannot hold. Give a folder, an image's name or a .npy file")
    files = find_inputs(request.inputs)
    if out and (suffix == ".npy" or not is_map):
        if out.is_dir() or not (request.format or suffix in (*_FORMATS, ".npy")):
            raise Error(f"{out} must be a file whose name ends in {', '.join(_FORMATS)} or .npy")
        check_replaceable(out, files, request.overwrite)
    form = request.format or _FORMATS.get(suffix, "table")
    if out and suffix == ".npy":
        _write_array(model, files, out)
    elif is_map:
        from convgen.using.maps import MapWriter

        files = _without_earlier_outputs(files, request.inputs, out or _FOLDER)
        writer = MapWriter(model, files, out or _FOLDER, request.overwrite, request.full_size)
        _write(writer.chunks(), files, form, None)
    else:
        results = predicted(model, files)
        chunks = (chunk_of(names, readout.scores(outputs), readout, request.top) for names, _, outputs in results)
        _write(chunks, files, form, out)


def _without_earlier_outputs(files: list[Path], given: Sequence[Path], folder: Path) -> list[Path]:
    """`convgen predict RUN .` leaves out what it wrote the last time, unless that is asked for by name."""
    place = folder.resolve()
    if not folder.is_dir() or any(path.resolve().is_relative_to(place) for path in given):
        return files
    return [file for file in files if not file.parent.resolve().is_relative_to(place)] or files


def _write(chunks: Iterable[Chunk], files: Sequence[Path], form: Format, path: Path | None) -> None:
    if path:
        with drafted(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            write_chunks(_with_bar(chunks, files), form, file)
        print(f"Wrote {path}", file=sys.stderr)
    else:  # rows that scroll by are their own sign of progress
        write_chunks(chunks if sys.stdout.isatty() else _with_bar(chunks, files), form, sys.stdout)


def _with_bar(chunks: Iterable[Chunk], files: Sequence[Path]) -> Iterator[Chunk]:
    with bar("predicting", _count(files)) as progress:
        for chunk in chunks:
            yield chunk
            progress.update(len(chunk.rows))


def _count(files: Sequence[Path]) -> int | None:
    return len(files) if all(map(is_image, files)) else None


def _write_array(model: Model, files: Sequence[Path], path: Path) -> None:
    """The last layer's outputs. NumPy leaves room in the header for the first axis to grow."""
    count = 0
    with drafted(path) as draft, draft.open("wb") as file, bar("predicting", _count(files)) as progress:
        for _, _, outputs in predicted(model, files):
            header = header_data_from_array_1_0(outputs)
            if not count:
                write_array_header_1_0(file, header)
            file.write(outputs.data)
            count += len(outputs)
            progress.update(len(outputs))
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (count, *model.definition.output_shape)})
    print(f"Wrote {path}", file=sys.stderr)
