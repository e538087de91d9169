"""Streams predictions as a table, CSV or JSON."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TextIO, TypeAlias

import numpy as np

from convgen.data.arrays import shortest_floats
from convgen.prediction.inference import Postprocessor
from convgen.report.tables import Columns, csv_text
from convgen.runtime.engine import Array

Format: TypeAlias = Literal["table", "csv", "json"]
Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Chunk:
    """Some samples' results, as rows and as JSON records. Each row starts with the input's name."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | float]]
    records: Iterable[Record]
    widest: Sequence[str] = ()  # the texts that later rows may have in their second column
    samples: int | None = None  # where they do not have a row each

    def with_columns(
        self, headings: Sequence[str], cells: Sequence[Sequence[Any]], in_json: Callable[[Any], object]
    ) -> "Chunk":
        """`cells` has those that follow each row."""
        rows = [[*row, *own] for row, own in zip(self.rows, cells, strict=True)]
        fields = (dict(zip(headings, map(in_json, own), strict=True)) for own in cells)
        records = (record | own for record, own in zip(self.records, fields, strict=True))
        return replace(self, headings=[*self.headings, *headings], rows=rows, records=records)


def chunk_of(names: Sequence[str], scores: Array, post: Postprocessor, top: int | None) -> Chunk:
    if post.kind == "classes":
        return _classes(names, scores, post, top)
    values = shortest_floats(scores)
    by_name = (dict(zip(post.names, row, strict=True)) for row in values)
    if post.kind == "values":
        records = ({"input": name, "values": each} for name, each in zip(names, by_name, strict=True))
        return Chunk(["input", *post.names], [[name, *row] for name, row in zip(names, values, strict=True)], records)
    labels = [[post.names[number] for number in np.flatnonzero(row > 0.5)] for row in scores]
    rows = [[name, "; ".join(found), *row] for name, found, row in zip(names, labels, values, strict=True)]
    results = zip(names, labels, by_name, strict=True)
    records = ({"input": name, "labels": found, "probabilities": each} for name, found, each in results)
    return Chunk(["input", "labels", *post.names], rows, records)


def _classes(names: Sequence[str], scores: Array, post: Postprocessor, top: int | None) -> Chunk:
    order = scores.argmax(axis=1)[:, None] if top == 1 else np.argsort(-scores, axis=1, kind="stable")[:, :top]
    measure = "probability" if post.gives_probabilities else "score"
    results = list(zip(names, order.tolist(), shortest_floats(np.take_along_axis(scores, order, axis=1)), strict=True))

    def record(name: str, numbers: list[int], values: list[float]) -> Record:
        best = [{"class": post.names[n], "number": n, measure: v} for n, v in zip(numbers, values, strict=True)]
        return {"input": name, **best[0], **({"top": best} if top != 1 else {})}

    suffixes = ["", *(f"_{place}" for place in range(2, order.shape[1] + 1))]
    headings = ["input", *(word + suffix for suffix in suffixes for word in ("class", measure))]
    rows = [
        [name, *(cell for n, v in zip(numbers, values, strict=True) for cell in (post.names[n], v))]
        for name, numbers, values in results
    ]
    return Chunk(headings, rows, (record(*result) for result in results), post.names)


def _write_table(chunks: Iterable[Chunk], file: TextIO) -> None:
    columns = None
    for chunk in chunks:
        rows = [[cell if isinstance(cell, str) else _number(cell) for cell in row] for row in chunk.rows]
        if not columns:
            first = rows[0]
            room = [[first[0], max(chunk.widest, key=len, default=""), *first[2:]], [f"{first[0]}0000", *first[1:]]]
            room[0][2:] = [cell if chunk.samples is None else "0000.0000" for cell in first[2:]]
            is_numbered = first[0].endswith(":0")  # later rows of a file have longer numbers
            columns = Columns(chunk.headings, [*rows, *room[: 1 + is_numbered]], 1 + isinstance(chunk.rows[0][1], str))
            print(*columns.header, sep="\n", file=file)
        print("\n".join(map(columns.line, rows)), file=file)


def _number(value: float) -> str:
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.2e}"


def _write_csv(chunks: Iterable[Chunk], file: TextIO) -> None:
    for number, chunk in enumerate(chunks):
        print(csv_text(chunk.rows if number else [chunk.headings, *chunk.rows]), file=file)


def _write_json(chunks: Iterable[Chunk], file: TextIO) -> None:
    """One array, with a line for each sample. The array is closed even if a bad input ends the command."""
    has_begun = False
    try:
        for chunk in chunks:
            file.write((",\n" if has_begun else "[\n") + ",\n".join(map(json.dumps, chunk.records)))
            has_begun = True
    finally:
        file.write("\n]\n" if has_begun else "")


WRITERS = {"table": _write_table, "csv": _write_csv, "json": _write_json}
