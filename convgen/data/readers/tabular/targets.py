"""Makes targets of a table's label columns."""

import re
from collections.abc import Sequence
from math import prod

import numpy as np

from convgen.data.cache import concatenate_blocks, map_blocks
from convgen.data.model_spec import ModelSpec
from convgen.data.names import name_key, natural_sorted
from convgen.data.readers.tabular.cells import as_number, is_missing, is_numeral
from convgen.data.readers.tabular.label_columns import is_label_name
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note

_BLOCK = 1 << 20  # elements


def targets_in(table: Table, columns: list[int], numbers: Numbers, spec: ModelSpec) -> tuple[Array, Schema]:
    names, outputs, known = tuple(table.names[at] for at in columns), prod(spec.output_shape), spec.schema
    if len(known.label_columns) == len(columns) and not table.has_header:
        names = known.label_columns
    if len(columns) > 1:
        if len(columns) != outputs:
            raise Error(f"{table.origin} has {len(columns)} columns of labels, but the model has {outputs} outputs")
        _check_encoding(table, names, spec)
        return numbers.read(columns)[0], Schema("values") if spec.target_type == "values" else Schema("labels", names)
    if outputs == 1 and known.kind != "classes" and _holds_amounts(table, columns[0]):
        values = numbers.read(columns)[0]
        if spec.target_type != "probabilities" or ((values % 1).any() and known.kind != "labels"):
            return values, Schema("values")
        # A column `sick` names the label that its 1 stands for. A column `label`, or a nameless one, has classes.
        names_a_label = table.has_header and not is_label_name(names[0]) and name_key(names[0]) != "y"
        if known.kind == "labels" or (names_a_label and 0 <= values.min() <= values.max() <= 1):
            return values, Schema("labels", names)
    texts, codes = table.factorize(columns[0])
    _check_encoding(table, texts, spec)
    if spec.target_type == "probabilities" and outputs > 1 and (tagged := _tags(texts, spec)):
        return _marks(tagged, codes)
    is_absent = (lambda text: not text) if _are_words(texts) else is_missing
    if missing := {*filter(is_absent, texts)}:
        line = table.first_line_with(columns[0], missing)
        raise Error(f"{line}: the label in column {names[0]} is missing. Fill it in, or remove the row")
    found = [as_number(text, numbers.decimal or "point") if is_numeral(text) else None for text in texts]
    if None in found or _are_names(texts, found, spec):
        return named_classes(texts, codes)
    values = np.array(found)
    whole = (values == values.clip(-(2**53), 2**53).round()).all()
    return map_blocks(codes, values.astype(np.int64 if whole else np.float64).__getitem__), Schema("classes")


def named_classes(texts: list[str], codes: Array) -> tuple[Array, Schema]:
    """`codes` has each row's index into the texts."""
    order = {text: at for at, text in enumerate(natural_sorted(set(texts)))}
    return map_blocks(codes, np.array([order[text] for text in texts]).__getitem__), Schema("classes", (*order,))


def _holds_amounts(table: Table, column: int) -> bool:
    """Whether a column holds numbers. Cells such as $5 count, so that parsing them gives the error."""
    if table.is_numeric(column):
        return True
    texts = table.factorize(column)[0]
    return len(texts) > 2 and all(re.search(r"\d", text) for text in texts if text)


def _are_names(texts: list[str], values: list[float | None], spec: ModelSpec) -> bool:
    """Numerals are names where float64 would merge them, or where the classes are 1, 2 and `many`."""
    classes = spec.class_names or spec.schema.class_names
    is_mixed = not all(map(is_numeral, classes)) and {*texts} <= {*classes}
    return spec.schema.version > 1 and (is_mixed or any(abs(value or 0) >= 2**53 for value in values))


def _check_encoding(table: Table, texts: Sequence[str], spec: ModelSpec) -> None:
    if (name := next((text for text in texts if not text.isascii()), None)) is None:
        return
    for source, dialect in zip(table.sources, table.dialects, strict=True):
        dialect.encoding.check(source)
    encoding = table.dialects[0].encoding.name
    if not (encoding.startswith("utf") or spec.table.encoding or spec.known):
        note(f"{table.origin} is read as {encoding}, with the label {name!r}. `table encoding=` names another encoding")


def _are_words(texts: list[str]) -> bool:
    """Among words, `NA` may be a class."""
    return any(not is_numeral(text) and not is_missing(text) for text in texts)


def _tags(texts: list[str], spec: ModelSpec) -> list[set[str]] | None:
    """Each text's labels, if some hold several: `cat|dog`, `cat, dog` or `cat dog`."""

    def cut(separator: str) -> list[set[str]]:
        return [{tag.strip("[]'\" ") for tag in re.split(separator, text)} - {""} for text in texts]

    marked, spaced = cut(r"[|;,]"), cut(r"\s")
    if any(len(each) > 1 for each in marked):
        return marked
    whole, words = ({name_key(tag) for tags in each for tag in tags} for each in (marked, spaced))
    if known := {*map(name_key, spec.class_names or spec.schema.class_names)}:
        spaces_divide = not whole <= known
    else:  # `red fox` is one label if that gives one for each output
        spaces_divide = len(words) == spec.classes or len(words) < spec.classes != len(whole)
    if spaces_divide and any(len(each) > 1 for each in spaced):
        return spaced
    return marked if spec.schema.kind == "labels" or ("" in texts and _are_words(texts)) else None


def _marks(tagged: list[set[str]], codes: Array) -> tuple[Array, Schema]:
    """A 1 for each label of each row."""
    tags = natural_sorted({tag for each in tagged for tag in each})
    numbers = {tag: at for at, tag in enumerate(tags)}
    marked = [[numbers[tag] for tag in each] for each in tagged]

    def marks(block: list[int]) -> Array:
        result = np.zeros((len(block), len(tags)), np.uint8)
        rows = [row for row, place in enumerate(block) for _ in marked[place]]
        result[rows, [number for place in block for number in marked[place]]] = 1
        return result

    step = max(1, _BLOCK // max(len(tags), 64))
    blocks = (marks(codes[start : start + step].tolist()) for start in range(0, len(codes), step))
    return concatenate_blocks(blocks, len(codes)), Schema("labels", tuple(tags))
