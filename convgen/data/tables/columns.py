"""Which of a table's columns are inputs, labels and neither."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import prod
from string import digits

from convgen.data.images.framing import fits_images
from convgen.data.listing import is_image
from convgen.data.names import in_order, listed, loosely, part_of, words
from convgen.data.needs import Needs, sizes
from convgen.data.tables.dialect import LABEL_NAMES, as_number, is_named, is_numeral
from convgen.data.tables.table import Table, unpacked
from convgen.errors import Error
from convgen.progress import note

_ID_NAMES = ("id", "", "index", "idx", "unnamed: 0", "row id", "row", "#")
_PART_NAMES = ("split", "usage", "set", "subset", "dataset", "data set", "partition")
_FILE_WORDS = {"file", "filename", "filepath", "filepaths", "path", "image", "img", "photo", "name", "id"}


@dataclass(frozen=True)
class Layout:
    features: list[int]
    labels: list[int]
    packed: int = 0  # the one feature column holds so many numbers
    files: bool = False  # it names images


def part_column(table: Table) -> int | None:
    """The one that says which rows are for training and which for testing."""
    named = (at for at, name in enumerate(table.names) if loosely(name) in _PART_NAMES)
    return next((at for at in named if (cells := table.sample(at)) and all(map(part_of, cells))), None)


def id_column(table: Table) -> int | None:
    return next((at for at, name in enumerate(table.names) if _is_id_like(name)), None)


def layout_of(table: Table, needs: Needs, *, labelled: bool = True) -> Layout:
    """Without `labelled`, labels are found only to be left out."""
    if layout := _as_known(table, needs):
        return layout
    labels = _named(table, needs.label, "label")
    taken = {*labels, *_named(table, needs.drop, "drop"), part_column(table)}
    free = [at for at in range(len(table.names)) if at not in taken and not _is_filler(table, at)]
    layout = _one_column(table, free, needs)
    rest = [at for at in free if loosely(table.names[at]) not in _ID_NAMES and not (layout and at in layout.features)]
    if layout:
        rest = [at for at in rest if not _is_id_like(table.names[at])]
        return replace(layout, labels=labels or (_among(table, rest, needs) if labelled else []))
    size = prod(needs.input_shape)
    if not labels:
        labels = _by_name(table, rest)
    rest = [at for at in rest if at not in labels]
    ids = [at for at in rest if _is_id_like(table.names[at])]
    if len(rest) - len(ids) >= size:
        rest = [at for at in rest if at not in ids]
    if not labels and len(rest) > size:
        labels = _by_place(table, rest, needs, labelled)
        rest = [at for at in rest if at not in labels]
    if len(rest) != size:
        raise _misfit(table, rest, labels, needs)
    if len(needs.input_shape) > 1 and _are_shuffled(names := [table.names[at] for at in rest]):
        note(f"the inputs go in the order of {table.path}, and not in that of their numbers: {listed(names)}")
    return Layout(rest, labels)


def _are_shuffled(names: list[str]) -> bool:
    """As pixel1, pixel10, pixel2 are, once they have been sorted as text."""
    return len({name.rstrip(digits) for name in names}) == 1 and names != in_order(names)


def _as_known(table: Table, needs: Needs) -> Layout | None:
    """The training table's columns, by name where both have names, and otherwise by place."""
    schema, width = needs.schema, len(table.names)
    had_header = is_named(schema.columns)
    names: tuple[str, ...] | None = table.names
    if not (had_header and table.dialect.has_header):
        unlabelled = tuple(name for name in schema.columns if name not in schema.label_columns)
        choices = schema.columns, unlabelled, schema.feature_columns
        names = next((each for each in choices if len(each) == width), None)
        if names and had_header:
            note(f"{table.path} has no header, so its columns are taken to be {listed(names)}")
    if not names or not schema.feature_columns:
        return None
    places = _Places(names)
    features, labels = ([places.of(name) for name in each] for each in (schema.feature_columns, schema.label_columns))
    if None in features:
        if set(features) == {None}:
            if len(features) > 1:
                note(f"{table.path} has none of the columns {listed(schema.feature_columns)}, so its own go by place")
            return None
        raise Error(f"{table.path} has no column {schema.feature_columns[features.index(None)]}, which the model needs")
    found = [at for at in features if at is not None]
    layout = (_one_column(table, found, needs) if len(found) == 1 else None) or Layout(found, [])
    if not (layout.files or layout.packed or len(found) == prod(needs.input_shape)):
        return None
    return replace(layout, labels=[] if None in labels else [at for at in labels if at is not None])


class _Places:
    """Finds a name as it is written or, failing that, in another letter case."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._exact = {name: at for at, name in enumerate(names)}
        self._loose = {loosely(name): at for name, at in reversed(self._exact.items())}

    def of(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._loose.get(loosely(name))


def _named(table: Table, given: tuple[str | int, ...], setting: str) -> list[int]:
    places, width, found = _Places(table.names), len(table.names), []
    for name in given:
        at = places.of(name) if isinstance(name, str) else name % width if -width <= name < width else None
        if at is None:
            close = get_close_matches(str(name), table.names, 1) if isinstance(name, str) else []
            hint = f"Its columns are {listed(table.names, 12)}" + "".join(f". Did you mean {each}?" for each in close)
            if isinstance(name, int) or not table.dialect.has_header:
                hint = f"Its columns count from 0 to {width - 1}, and -1 is the last"
            raise Error(f"`{setting}` names the column {name}, which {table.path} does not have. {hint}")
        found.append(at)
    return found


def _one_column(table: Table, free: list[int], needs: Needs) -> Layout | None:
    """Where one column holds the whole input: as numbers with spaces between them, or as an image's name."""
    size = prod(needs.input_shape)
    firsts = {at: cell for at in free for cell in table.sample(at)[:1] if not is_numeral(cell)}
    for at, cell in firsts.items() if len(free) <= size else ():
        pieces = unpacked(cell).split()
        if len(pieces) > 1 and all(map(is_numeral, pieces[:20])) and (len(pieces) == size or len(pieces) > 20):
            if len(pieces) != size:
                raise Error(
                    f"column {table.names[at]} of {table.path} holds {len(pieces):,} numbers in a cell, "
                    f"but the model's input is {sizes(needs.input_shape)}"
                )
            return Layout([at], [], packed=size)
    if images := [at for at, cell in firsts.items() if is_image(cell)]:
        return Layout(images[:1], [], files=True) if len(free) - len(images) < size else None
    if fits_images(needs.input_shape) and 0 < 2 * len(free) < size:
        named = [at for at in free if _FILE_WORDS & {*words(table.names[at])} and not _is_label_name(table.names[at])]
        named.sort(key=lambda at: (table.is_numeric(at), words(table.names[at])[0] not in _FILE_WORDS))
        if named or len(free) <= 2 or not table.is_numeric(free[0]):
            return Layout([(named or free)[0]], [], files=True)
    return None


def _is_filler(table: Table, column: int) -> bool:
    name = table.names[column]
    nameless = not table.dialect.has_header or not name or name.startswith((".", "Unnamed"))
    return nameless and not table.sample(column)


def _is_label_name(name: str) -> bool:
    return loosely(name).removesuffix(" id") in LABEL_NAMES


def _is_id_like(name: str) -> bool:
    return words(name)[-1:] == ["id"] and not _is_label_name(name)


def _by_name(table: Table, columns: list[int]) -> list[int]:
    """`y` is a label only where it is no axis."""
    names = {at: loosely(table.names[at]) for at in columns}
    wanted = (*LABEL_NAMES, *(f"{name} id" for name in LABEL_NAMES), *(() if "x" in names.values() else ("y",)))
    return next(([at] for name in wanted for at in columns if names[at] == name), [])


def _among(table: Table, rest: list[int], needs: Needs) -> list[int]:
    """The labels, where one other column holds the input."""
    if labels := _by_name(table, rest):
        return labels
    if len(rest) <= 1 or (len(rest) == prod(needs.output_shape) and all(map(table.is_numeric, rest))):
        return rest
    raise Error(
        f"cannot tell which columns of {table.path} are the labels: {listed([table.names[at] for at in rest], 12)}. "
        f"Name them in the train section, as in `label {table.written(rest[0])}`"
    )


def _by_place(table: Table, rest: list[int], needs: Needs, labelled: bool) -> list[int]:
    """The only column of text, or else the first or the last columns."""
    spare = len(rest) - prod(needs.input_shape)
    texts = [at for at in rest if not table.is_numeric(at)]
    if texts or not table.sample(rest[-1]):
        return texts if len(texts) == 1 == spare else []
    ends, outputs = [rest[0], rest[-1]], prod(needs.output_shape)
    if spare == 1 and (outputs > 1 or needs.wants == "shares"):
        counts = {at: count for at in ends if (count := _class_count(table, at, needs.classes)) > 1}
        if len(counts) > 1:
            counts = {at: count for at, count in counts.items() if count == needs.classes}
        if len(counts) == 1:
            return [*counts]
        if not needs.may_copy_input and not (needs.wants == "shares" and outputs == 1 and not counts):
            raise Error(
                f"cannot tell whether the first or the last column of {table.path} holds class numbers from 0 to "
                f"{needs.classes - 1}. Write `label {table.written(ends[0])}` or `label {table.written(ends[1])}` "
                "in the train section"
            )
    return rest[-spare:] if labelled and spare in (1, outputs) else []


def _class_count(table: Table, column: int, classes: int) -> int:
    """How many class numbers a column holds, or 0 if it holds other numbers. Gaps and 1-based ones fail later."""

    def count(cells: list[str]) -> int:
        values = {as_number(cell, table.dialect.decimal) for cell in cells if is_numeral(cell)}
        return len(values) if values <= {*range(classes)} or values <= {*range(1, classes + 1)} else 0

    return count(table.sample(column)) and count(table.texts(column)[0])


def _misfit(table: Table, features: list[int], labels: list[int], needs: Needs) -> Error:
    names = listed([table.names[at] for at in features])
    beside = f" beside {listed([table.names[at] for at in labels])}" if labels else ""
    texts = [at for at in features if not table.is_numeric(at) or not table.sample(at)]
    hint = "Name the labels with `label`, leave columns out with `drop`, or change the `input` line"
    if labels:
        dropping = f" and `drop {table.written(*texts[:12])}`" if texts else ", or leave columns out with `drop`"
        hint = f"Write `input {len(features) - len(texts)}`{dropping}"
    elif len(texts) > 1:
        label, drop = table.written(texts[0]), table.written(*texts[1:12])
        hint = f"Name the labels and the rest, as in `label {label}; drop {drop}`"
    cells = [f"{table.names[at]} holds {''.join(table.sample(at)[:1])[:40]!r}" for at in texts]
    return Error(
        f"{table.path} has {len(features):,} columns of inputs ({names}){beside}, "
        f"but the model's input is {sizes(needs.input_shape)}. "
        + f"Inputs must be numbers, and {listed(cells, 4)}. " * bool(texts)
        + hint
    )
