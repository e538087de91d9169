"""A table's labels: which columns hold them, as opposed to inputs and ids, and the targets that they make.

Columns are inferred only where a single reading fits.
"""

import re
from collections.abc import Sequence
from math import prod

import numpy as np

from convgen.data.cache import concatenate_blocks, map_blocks
from convgen.data.names import name_key, natural_sorted, words
from convgen.data.readers.tabular.cells import LABEL_NAMES, as_number, is_missing, is_numeral, loose_number
from convgen.data.readers.tabular.dialect import MANY_ROWS
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import ModelSpec, Schema
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note

_TARGET_WORDS = {"label", "labels", "target", "targets", "output", "out", "outcome", "y"}
_RESULT_WORDS = {"price", "cost", "rent", "sales", "value", "score", "rating", "result", "response", "yield"}
_ID_NAMES = {"", "#", "index", "idx", "row", "row number", "row no", "rownum", "rownames", "no", "nr", "s no", "sr no"}
_ID_NAMES |= {"serial no", "uuid", "level 0", "index level 0", "unnamed 0", "unnamed 0 1"}
_AXES = {"x", "z"}  # beside these, `y` is a coordinate
ARCHIVE_FILE = re.compile(r".+_(TRAIN|TEST)(\.(txt|tsv))?")  # the UCR archive's, whose labels come first
_BLOCK = 1 << 20  # elements


def is_label_name(name: str) -> bool:
    return name_key(name).removesuffix(" id") in LABEL_NAMES


def is_id_name(name: str) -> bool:
    if name in ("NO", "NR"):  # nitric oxide, or a normalised ratio
        return False
    own = words(name)
    plain = " ".join(own) if own and name.isascii() else name
    return plain in _ID_NAMES or (own[-1:] == ["id"] and not is_label_name(name))


def labels_by_name(table: Table, columns: Sequence[int], spec: ModelSpec, *, among_inputs: bool = False) -> list[int]:
    names = {at: name_key(table.names[at]) for at in columns}
    ids = tuple(f"{name} id" for name in LABEL_NAMES)
    for wanted in (LABEL_NAMES, ids, ("y",) * _AXES.isdisjoint(names.values())):
        if found := [at for at in columns if names[at] in wanted]:
            last = columns[-1]
            if names[found[0]] in ("class", "category") and last not in found:  # as a ticket's, it may be an input
                is_amount = spec.target_type == "values" and prod(spec.output_shape) == 1
                is_named_apart = among_inputs and not any(map(str.isdigit, names[last]))
                found += [last] if is_amount else _class_columns(table, [last] * is_named_apart, spec.classes)
            return _only(table, [[at] for at in found])
    return []


def labels_beside(table: Table, rest: list[int], spec: ModelSpec) -> list[int]:
    """The labels of a table whose input is one column."""
    if labels := labels_by_name(table, rest, spec):
        return labels
    rest = [at for at in rest if not _is_channel(table, at, spec)]
    if len(rest) <= 1 or (len(rest) == prod(spec.output_shape) and all(map(table.is_numeric, rest))):
        return rest
    is_autoencoder = spec.may_be_autoencoder and spec.features and prod(spec.output_shape) > len(rest)
    return [] if is_autoencoder else _only(table, [[at] for at in rest])


def labels_by_content(table: Table, rest: list[int], spec: ModelSpec) -> list[int]:
    """The labels among more columns than the model has inputs, or none if the surplus fits no labels."""
    spare, outputs = len(rest) - prod(spec.input_shape), prod(spec.output_shape)
    texts = [at for at in rest if not table.is_numeric(at)]
    if texts or table.is_empty(rest[-1]):
        return texts if len(texts) == 1 == spare else []
    if spare not in (1, outputs) or all(_is_channel(table, at, spec) for at in rest):
        return []
    ends = [rest[:spare], rest[-spare:]]
    if spare == 1 and not table.has_header and ARCHIVE_FILE.fullmatch(table.path.name):
        return ends[0]
    if table.has_header and (apart := _named_apart(table, rest, spare)):
        return apart
    if spec.target_type == "values" and [at for at in rest if _RESULT_WORDS & {*words(table.names[at])}] == ends[1]:
        return ends[1]
    if spare > 1:
        marks = table.distinct_texts([*{*ends[0], *ends[1]}], 8) if spec.target_type != "values" else {}
        binary = [end for end in ends if all({*map(loose_number, marks.get(at, ["2"]))} <= {0, 1} for at in end)]
        return _only(table, binary or ends)
    if outputs == 1 and spec.target_type == "values":
        return _only(table, ends)
    columns = _class_columns(table, rest if table.has_header else [rest[0], rest[-1]], spec.classes)
    return _only(table, [[at] for at in columns] or ends)


def _is_channel(table: Table, column: int, spec: ModelSpec) -> bool:
    """Whether a log's column has fractions or only rises, unlike classes. Recordings' names may then tell those."""
    if not spec.window or spec.target_type != "classes" or prod(spec.output_shape) == 1:
        return False
    values = map(loose_number, table.head(column))
    return table.rises(column) or any(value is not None and value % 1 > 0 for value in values)


def _named_apart(table: Table, rest: list[int], spare: int) -> list[int]:
    """The columns whose names stand out from those of the inputs, as `price` does from x1, x2, x3 or from a, b, c."""
    names = {at: table.names[at] for at in rest}
    target_words = _TARGET_WORDS if _AXES.isdisjoint(map(name_key, names.values())) else _TARGET_WORDS - {"y"}
    spelt = {" ".join(words(name)) for name in names.values()}

    def is_third_axis(name: str) -> bool:
        """As `acc y` is beside `acc x` and `acc z`."""
        return "y" in words(name) and {re.sub(r"\by\b", axis, " ".join(words(name))) for axis in _AXES} <= spelt

    worded = [at for at in rest if target_words & {*words(names[at])} and not is_third_axis(names[at])]
    families: dict[object, list[int]] = {}
    for place, (at, name) in enumerate(names.items()):
        if len(name) == 1 and name.isalpha():
            families.setdefault(ord(name) - place, []).append(at)  # consecutive letters
        elif (stem := re.sub(r"\d+", "#", name)) != name:
            families.setdefault(stem, []).append(at)
    inputs = [family for family in families.values() if len(family) == len(rest) - spare]
    if len(inputs) != 1:
        inputs = [[at for family in families.values() if len(family) > 1 for at in family]]
    apart = sorted({*rest} - {*inputs[0]})
    is_axis = 2 * spare == len(rest) and all("y" in words(names[at]) for at in worded)  # x1,y1,x2,y2
    return worded if len(worded) == spare and not is_axis else apart if len(apart) == spare else []


def _class_columns(table: Table, columns: list[int], classes: int) -> list[int]:
    """The columns most like class numbers: those from 0 or 1 first, and then those with every class."""

    def fit(cells: list[str]) -> tuple[bool, bool] | None:
        values = {loose_number(cell) for cell in {*cells} if not is_missing(cell)}
        if len(values) > classes or not all(value is not None and value.is_integer() for value in values):
            return None
        numbers = {int(value or 0) for value in values}
        least, most = min(numbers, default=0), max(numbers, default=0)
        is_usual = (least >= 0 and most < classes) or (least >= 1 and most <= classes) or numbers == {-1, 1}
        return len(numbers) > 1 and is_usual, len(numbers) == classes

    texts = table.distinct_texts([at for at in columns if fit(table.head(at))], 4 * classes)  # 1, 1.0 and +1 are one
    fits = {at: found for at, cells in texts.items() if (found := fit(cells)) and any(found)}
    best = max(fits.values(), default=None)
    return [at for at in fits if fits[at] == best]


def _only(table: Table, readings: list[list[int]]) -> list[int]:
    if len(readings) > 1:
        lines = " or ".join(f"`label {table.quoted(*columns)}`" for columns in readings[:4])
        lines += ", or name another," * (len(readings) > 4)
        if table.spec.window and table.sources[1:]:
            lines = f"`table files=classes` if the recordings are named for their classes, or else {lines}"
        raise Error(f"cannot tell which columns of {table.where} hold the labels. Write {lines} in the train section")
    return readings[0]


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


def targets_in(table: Table, columns: list[int], numbers: Numbers, spec: ModelSpec) -> tuple[Array, Schema]:
    names, outputs, known = tuple(table.names[at] for at in columns), prod(spec.output_shape), spec.schema
    if len(known.label_columns) == len(columns) and not table.has_header:
        names = known.label_columns
    if len(columns) > 1:
        if len(columns) != outputs:
            raise Error(f"{table.where} has {len(columns)} columns of labels, but the model has {outputs} outputs")
        _check_encoding(table, names, spec)
        return numbers.read(columns)[0], Schema("values") if spec.target_type == "values" else Schema("labels", names)
    if outputs == 1 and known.kind != "classes" and _holds_amounts(table, columns[0]):
        values = numbers.read(columns)[0]
        if spec.target_type != "probabilities" or ((values % 1 > 0).any() and known.kind != "labels"):
            return values, Schema("values")
        # A column `sick` names the label that its 1 stands for. A column `label`, or a nameless one, has classes.
        names_a_label = table.has_header and not is_label_name(names[0]) and name_key(names[0]) != "y"
        if known.kind == "labels" or (names_a_label and not ((values < 0) | (values > 1)).any()):
            return values, Schema("labels", names)
    texts, codes = table.factorize(columns[0])
    _check_encoding(table, texts, spec)
    if spec.target_type == "probabilities" and outputs > 1 and (tagged := _tags(texts, spec)):
        return _marks(tagged, codes)
    is_absent = (lambda text: not text) if _are_words(texts) else is_missing
    if not (missing := {*filter(is_absent, texts)}):
        return _classes(texts, codes, numbers, spec)
    if not numbers.allows_missing:
        line = table.first_line_with(columns[0], missing)
        raise Error(f"{line}: the label in column {names[0]} is missing. Fill it in, or remove the row")
    by_text, schema = np.full(len(texts), np.nan), Schema("classes")
    if given := [at for at, text in enumerate(texts) if text not in missing]:
        by_text[given], schema = _classes([texts[at] for at in given], np.arange(len(given)), numbers, spec)
    return map_blocks(codes, by_text.__getitem__), schema


def _classes(texts: list[str], codes: Array, numbers: Numbers, spec: ModelSpec) -> tuple[Array, Schema]:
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
        note(f"{table.where} is read as {encoding}, with the label {name!r}. `table encoding=` names another encoding")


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

    length = max(1, _BLOCK // max(len(tags), 64))
    blocks = (marks(codes[start : start + length].tolist()) for start in range(0, len(codes), length))
    return concatenate_blocks(blocks, len(codes)), Schema("labels", tuple(tags))
