"""Which mark is a table's decimal mark. `12.500` alone does not tell, so the whole table is searched for what does."""

import re
from collections.abc import Sequence
from itertools import islice

from convgen.data.model_spec import ModelSpec
from convgen.data.readers.tabular.chunks import INNER, columns_in
from convgen.data.readers.tabular.options import Decimal
from convgen.data.readers.tabular.table import Table
from convgen.errors import Error

_SIGN = r"[+\-\N{MINUS SIGN}]?"
_MARKS: dict[str, Decimal] = {".": "point", ",": "comma"}


def _cell(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"^ *{_SIGN}(?:{pattern}) *$", re.MULTILINE)


_AMBIGUOUS = _cell(r"[1-9]\d{0,2}([.,])\d{3}")
_PADDED = _cell(r"[1-9]\d{0,2}([.,])\d\d0")
_WHOLE = _cell(r"\d+")
_PROOFS = {  # a fraction that is not ambiguous, or the other mark twice
    decimal: _cell(
        rf"(?![1-9]\d{{0,2}}[.,]\d{{3}} *$)"
        rf"(?:(?:\d*|\d{{1,3}}(?:[^\d{mark}\n]\d{{3}})+)[{mark}]\d+(?:[eE][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+)"
    )
    for mark, other, decimal in ((".", ",", _MARKS["."]), (",", ".", _MARKS[","]))
}


def decimal_of(table: Table, source: int, columns: Sequence[int], spec: ModelSpec) -> Decimal | None:
    """That of these columns, in one of the table's sources. None if nothing in them depends on it."""
    is_typed = table.sources[source].delimiter is not None  # the format's numbers are written with points
    if spec.table.decimal and not is_typed:
        return spec.table.decimal
    delimiter, known = table.dialects[source].delimiter, spec.schema
    proven, doubts = table.cached_json(("decimal", columns), lambda: _survey(table, source, columns), source)
    usual = "comma" if delimiter == ";" else "point"
    trained = known.table.decimal if known.table.delimiter == delimiter else None
    decimal: Decimal | None = proven or spec.table.decimal or trained
    for column, cell, mark, seems_grouped in doubts:
        meant = _MARKS[mark]
        is_settled = bool(decimal) and not (proven == meant and seems_grouped and delimiter == ";")
        is_usual = not decimal and meant == usual and not (seems_grouped and delimiter != ",")
        if not (is_settled or is_usual or known.version == 1):
            raise Error(
                f"{cell} in column {table.names[column]} of {table.sources[source]} may be {cell.replace(mark, '')}, "
                f"or a fraction. Write `table decimal={'comma' if mark == '.' else 'point'}` in the train section for "
                f"the first, or `table decimal={meant}` for the second"
            )
    return decimal or (_MARKS[doubts[0][2]] if doubts else None)


def _may_have_marks(table: Table, source: int) -> bool:
    """A quick look. Between commas, a point is the decimal mark unless some cell is quoted."""
    dialect = table.dialects[source]
    marks = '"' if dialect.delimiter == "," else ".,"
    lines = islice(table.sources[source].lines(dialect.encoding), dialect.skip, None)
    return any(mark in text for text in iter(lambda: "".join(islice(lines, 64)), "") for mark in marks)


def _survey(table: Table, source: int, columns: Sequence[int]) -> tuple[Decimal | None, list[list[object]]]:
    """The mark that some cell proves, and an ambiguous cell of each column that proves none.

    A column seems grouped if it has both 987 and 12.500: as a fraction, one would be 987.000 or the other 12.5.
    """
    pending, proven = {*columns}, None
    ambiguous, padded, whole = dict[tuple[int, str], str](), set[int](), set[int]()
    for chunk in table.chunks(source) if _may_have_marks(table, source) else ():
        comma = INNER if chunk.delimiter == "," else ","
        if not any("." in line or comma in line for line in chunk.lines):
            whole |= pending
            continue
        every = columns_in(chunk, pending)
        for at in sorted(pending):
            text = "\n".join(every[at]).replace(INNER, chunk.delimiter)
            has_marks = "." in text or "," in text
            if has_marks and (shown := [decimal for decimal, proof in _PROOFS.items() if proof.search(text)]):
                proven = proven or shown[0]
                pending.remove(at)
                continue
            if _WHOLE.search(text):
                whole.add(at)
            if has_marks and (match := _PADDED.search(text) or _AMBIGUOUS.search(text)):
                ambiguous.setdefault((at, match[1]), match[0].strip())
                padded |= {at} if match.re is _PADDED else set()
        if not pending or (proven and chunk.delimiter != ";"):
            break
    seem_grouped = padded & whole
    return proven, [[at, cell, mark, at in seem_grouped] for (at, mark), cell in ambiguous.items() if at in pending]
