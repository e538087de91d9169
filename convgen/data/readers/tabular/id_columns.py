"""Columns that name or number the rows, or divide them into parts. They are never inputs."""

import re

from convgen.data.names import name_key, part_of, words
from convgen.data.readers.tabular.header import MANY_ROWS
from convgen.data.readers.tabular.label_columns import is_label_name
from convgen.data.readers.tabular.table import Table

_ID_NAMES = {"", "#", "index", "idx", "row", "row number", "row no", "rownum", "rownames", "no", "nr", "s no", "sr no"}
_ID_NAMES |= {"serial no", "uuid", "level 0", "index level 0", "unnamed 0", "unnamed 0 1"}
_PART_NAMES = ("split", "usage", "set", "subset", "dataset", "data set", "partition")


def is_id_name(name: str) -> bool:
    if name in ("NO", "NR"):  # nitric oxide, or a normalised ratio
        return False
    own = words(name)
    plain = " ".join(own) if own and name.isascii() else name
    return plain in _ID_NAMES or (own[-1:] == ["id"] and not is_label_name(name))


def holds_ids(table: Table, column: int) -> bool:
    """Words that recur under a blank name are classes, as pandas writes an index of them."""
    name = table.names[column]
    if name or table.is_numeric(column):
        return is_id_name(name)
    texts, codes = table.factorize(column)
    return 2 * len(texts) > len(codes)


def numbers_rows(table: Table, column: int) -> bool:
    """Whether a first column counts 1, 2, 3. One that is named like a variable, as `x` or `p0` is, may do that too."""
    name = table.names[column]
    is_variable = table.has_header and (re.fullmatch(r"[^nNiI]|.*\d", name) or is_label_name(name))
    return column == 0 and not is_variable and table.counts_rows(column, MANY_ROWS)


def part_column(table: Table) -> int | None:
    """The column that says which rows are for training and which for testing."""
    named = (at for at, name in enumerate(table.names) if name_key(name) in _PART_NAMES)
    return next((at for at in named if (cells := table.head(at)) and all(map(part_of, cells))), None)
