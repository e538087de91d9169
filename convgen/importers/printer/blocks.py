"""Names and prints blocks. What differs between their calls becomes a parameter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from convgen.importers.layer_specs import LayerSpec
from convgen.importers.printer.lines import lines_of, numbered, unlike
from convgen.importers.printer.regions import is_merge
from convgen.importers.printer.statements import WIDTHS, argument_texts, statement_of

_PARAMETERS = {**dict.fromkeys(WIDTHS, "width"), "bias": "biased"}  # `bias` would hide the word in `frozen=bias`
_Column = tuple[str, ...]  # one argument's text in each call of a block


def block_names(bodies: Sequence[Sequence[LayerSpec]], taken: Collection[str]) -> Iterator[str]:
    """Letters make them unique. A block's calls are numbered, so its name must not end in a digit."""
    names = [unlike(_block_name(body), taken) for body in bodies]
    for name, distinct in zip(names, numbered(names), strict=True):
        digits = distinct.removeprefix(name)
        number = int(digits or 1) - 1
        yield f"{name}_{chr(ord('a') + number % 26) * (1 + number // 26)}" if digits else name


def _block_name(body: Sequence[LayerSpec]) -> str:
    if body[0].owner:
        return "tied"
    entry, merge = body[0].inputs[0], next(layer for layer in reversed(body) if is_merge(layer))
    if merge.kind in ("add", "map"):
        return "residual" if entry in merge.inputs else "projection"
    return "gated" if merge.kind == "mul" else "grow" if entry in merge.inputs else "branches"


def block_text(name: str, uses: Sequence[Sequence[LayerSpec]]) -> tuple[list[str], list[str]]:
    """The block's definition, and the text of each call. Widths are positional, and other arguments are named."""
    body, columns = _varying(uses)
    incoming = tuple(str(use[0].inputs[0].channels) for use in uses)
    given = sorted((each for each in columns if each != incoming), key=lambda each: columns[each][0][1] not in WIDTHS)
    keys = [columns[column][0][1] for column in given]
    parameters = dict(zip(given, numbered([_PARAMETERS.get(key, key) for key in keys]), strict=True))
    for column, indices in columns.items():
        for index, key in indices:
            body[index][key] = parameters.get(column, "incoming")
    declared, calls = [], [[name] for _ in uses]
    for (column, parameter), key in zip(parameters.items(), keys, strict=True):
        default = None if key in WIDTHS else Counter(column).most_common(1)[0][0]
        declared.append(f"{parameter}={default}" if default else parameter)
        for call, text in zip(calls, column, strict=True):
            call += [] if text == default else [f"{parameter}={text}" if default else text]
    statements = [statement_of(layer, values) for layer, values in zip(uses[0], body, strict=True)]
    lines = ["let incoming = channels"] * (incoming in columns) + lines_of(statements, uses[0][0].inputs[0])
    opening = f"block {name}({', '.join(declared)}) {{" if declared else f"block {name} {{"
    definition = ["shared " * bool(uses[0][0].owner) + opening, *(f"  {line}" for line in lines), "}"]
    return definition, [" ".join(call) for call in calls]


def _varying(uses: Sequence[Sequence[LayerSpec]]) -> tuple[list[dict[str, str]], dict[_Column, list[tuple[int, str]]]]:
    """The first call's arguments; and for each column of values that differs between calls, where it is used."""
    tables = [[argument_texts(layer) for layer in use] for use in uses]
    columns = defaultdict(list)
    for index, values in enumerate(tables[0]):
        rows = [table[index] for table in tables]
        for key in values:
            column = tuple(row[key] for row in rows)
            if key in WIDTHS and column == tuple(str(use[index].inputs[0].channels) for use in uses):
                values[key] = "channels"
            elif len(set(column)) > 1:  # a pool with no stride takes its size
                columns[tuple(row["size" if row[key] == "none" else key] for row in rows)].append((index, key))
    return tables[0], columns
