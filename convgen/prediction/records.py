"""Predictions as rows of a table or of CSV, or as JSON objects, written as they come."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TextIO, TypeAlias

import numpy as np

from convgen.prediction.inference import Postprocessor
from convgen.report.tables import Columns, csv_text
from convgen.runtime.engine import Array

Format: TypeAlias = Literal["table", "csv", "json"]
Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Chunk:
    """Some samples' results, in the shapes that the formats need. Each row begins with the input's name."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | float]]
    records: Iterable[Record]
    widest: Sequence[str] = ()  # the longest text that later rows may have in their second column


def chunk_of(names: Sequence[str], scores: Array, post: Postprocessor, top: int | None) -> Chunk:
    if post.kind == "classes":
        return _classes(names, scores, post, top)
    rows: list[list[Any]] = _plain(scores)
    pairs = zip(names, rows, strict=True)
    if post.kind == "values":
        records = ({"input": n, "values": dict(zip(post.names, row, strict=True))} for n, row in pairs)
        return Chunk(["input", *post.names], [[name, *row] for name, row in zip(names, rows, strict=True)], records)
    found = [[post.names[number] for number in np.flatnonzero(row > 0.5)] for row in scores]
    results = list(zip(names, found, rows, strict=True))
    return Chunk(
        ["input", "labels", *post.names],
        [[name, "; ".join(labels), *row] for name, labels, row in results],
        (
            {"input": name, "labels": labels, "probabilities": dict(zip(post.names, row, strict=True))}
            for name, labels, row in results
        ),
    )


def _classes(names: Sequence[str], scores: Array, post: Postprocessor, top: int | None) -> Chunk:
    order = scores.argmax(axis=1)[:, None] if top == 1 else np.argsort(-scores, axis=1, kind="stable")[:, :top]
    measure = "probability" if post.gives_probabilities else "score"
    results = list(zip(names, order.tolist(), _plain(np.take_along_axis(scores, order, axis=1)), strict=True))

    def record(name: str, numbers: list[int], values: list[float]) -> Record:
        best = [{"class": post.names[n], "number": n, measure: v} for n, v in zip(numbers, values, strict=True)]
        return {"input": name, **best[0], **({"top": best} if top != 1 else {})}

    suffixes = ["", *(f"_{place}" for place in range(2, order.shape[1] + 1))]
    return Chunk(
        ["input", *(word + suffix for suffix in suffixes for word in ("class", measure))],
        [
            [name, *(cell for n, v in zip(numbers, values, strict=True) for cell in (post.names[n], v))]
            for name, numbers, values in results
        ],
        (record(*result) for result in results),
        post.names,
    )


def _plain(values: Array) -> list[list[float]]:
    """With the fewest digits that give the same bits again."""
    rows: list[list[float]] = values.astype(str).astype(float).tolist()
    return rows


def write_chunks(chunks: Iterable[Chunk], form: Format, file: TextIO) -> None:
    {"table": _write_table, "csv": _write_csv, "json": _write_json}[form](chunks, file)


def _write_table(chunks: Iterable[Chunk], file: TextIO) -> None:
    columns = None
    for chunk in chunks:
        rows = [[cell if isinstance(cell, str) else _number(cell) for cell in row] for row in chunk.rows]
        if not columns:
            first = rows[0]
            room = [[first[0], max(chunk.widest, key=len, default=""), *first[2:]], [f"{first[0]}0000", *first[1:]]]
            is_numbered = first[0].endswith(":0")  # later rows of a file have longer numbers
            columns = Columns(chunk.headings, [*rows, *room[: 1 + is_numbered]], 1 + isinstance(chunk.rows[0][1], str))
            print(*columns.head, sep="\n", file=file)
        print("\n".join(map(columns.line, rows)), file=file)


def _number(value: float) -> str:
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.2e}"


def _write_csv(chunks: Iterable[Chunk], file: TextIO) -> None:
    for number, chunk in enumerate(chunks):
        print(csv_text(chunk.rows if number else [chunk.headings, *chunk.rows]), file=file)


def _write_json(chunks: Iterable[Chunk], file: TextIO) -> None:
    """One array, with a line for each sample. It is closed also where a bad input ends the command."""
    has_begun = False
    try:
        for chunk in chunks:
            file.write((",\n" if has_begun else "[\n") + ",\n".join(map(json.dumps, chunk.records)))
            has_begun = True
    finally:
        file.write("\n]\n" if has_begun else "")
