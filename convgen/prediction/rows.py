"""Predictions with a row for each sample, which has the results of all outputs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from convgen.api import Model
from convgen.data.inputs import input_streams, read_images
from convgen.data.readers.errors import past_bad_images
from convgen.data.schema import ModelSpec
from convgen.graph.named import SOLE, Named, by_name, metric_name
from convgen.prediction.inference import Postprocessor, Predictor, view_of
from convgen.prediction.output_paths import OutputPaths
from convgen.prediction.records import Chunk, Record, chunk_of
from convgen.prediction.saved_model import SavedModel
from convgen.prediction.times import with_times
from convgen.runtime.engine import Array

if TYPE_CHECKING:
    from convgen.prediction.maps import MapWriter

Results: TypeAlias = tuple[Path | None, Sequence[str], Named[Array], dict[str, Array]]  # with the samples' file, if any


def results(saved: SavedModel, spec: ModelSpec, files: Sequence[Path]) -> Iterator[Results]:
    """The samples' names, inputs and outputs, a slice at a time."""
    predictor = Predictor(saved.model)

    def predicted(container: Path | None, chunks: Iterator[tuple[list[str], Named[Array]]]) -> Iterator[Results]:
        return ((container, *each) for each in predictor.all_outputs(chunks))

    if spec.inputs:
        from convgen.data.readers import named

        streams = ((path, named.read_inputs(path, spec)) for path in files)
        return past_bad_images(predicted(path, chunks) for path, chunks in streams)
    plain = input_streams(files, spec, partial(read_images, spec=spec.of(SOLE)))
    return past_bad_images(predicted(container, chunks) for container, chunks in plain)


def chunks(
    saved: SavedModel, spec: ModelSpec, files: Sequence[Path], top: int | None, folder: Path, overwrite: bool
) -> Iterator[Chunk]:
    """Each output that is a map has its files in a folder of its name, under `folder`."""
    definition = saved.model.definition
    views = {name: view_of(saved.model, name) for name in definition.outputs}
    posts = {name: Postprocessor(view) for name, view in views.items()}
    writers = {
        name: _map_writer(views[name], spec.of(name), OutputPaths(folder / name, files, overwrite))
        for name, output in definition.outputs.items()
        if output.spatial
    }
    for container, names, inputs, outputs in results(saved, spec, files):
        parts = {}
        for name, values in outputs.items():
            if name in writers:
                source = by_name(inputs)[definition.input_for(name)]
                parts[name] = writers[name].listing(names, source, values, container)
            else:
                parts[name] = chunk_of(names, posts[name].scores(values), posts[name], top)
        yield with_times(parts.get(SOLE) or _side_by_side(names, parts), names, spec)


def _map_writer(view: Model, spec: ModelSpec, paths: OutputPaths) -> "MapWriter":
    from convgen.prediction.maps import MapWriter

    return MapWriter(SavedModel(view, None, None), spec, paths, full_size=False)


def _side_by_side(names: Sequence[str], parts: Mapping[str, Chunk]) -> Chunk:
    def heading(output: str, own: str, part: Chunk) -> str:
        return output if len(part.headings) == 2 or own == "class" else metric_name(output, own)

    def record(name: str, *records: Record) -> Record:
        own = ({key: value for key, value in each.items() if key != "input"} for each in records)
        return {"input": name, **dict(zip(parts, own, strict=True))}

    headings = ["input", *(heading(output, own, part) for output, part in parts.items() for own in part.headings[1:])]
    rows = [[name, *(cell for part in parts.values() for cell in part.rows[at][1:])] for at, name in enumerate(names)]
    records = map(record, names, *(part.records for part in parts.values()))
    return Chunk(headings, rows, records, next(iter(parts.values())).widest)
