"""Writes steps as a model file that a person might have written: with blocks, repeats and few labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from convgen.importers.onnx.layer_nodes import MERGES, RESIZES, Step
from convgen.layers import LAYERS
from convgen.layers.arguments import format_shape
from convgen.layers.signature import REQUIRED

_START_A_LINE = (
    *("conv", "depthwise", "deconv", "dense", "filter", "maxpool", "avgpool", "global_avgpool", "global_maxpool"),
    *("flatten", "reshape", "upsample", "pixel_shuffle", "crop", *MERGES),
)
_END_A_BLOCK = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish")
_PER_AXIS = ("kernel", "size", "stride", "dilation", "pad", "output_pad", "factor")
_ORDERED = ("concat", *RESIZES)  # their first input must be the current output
_WIDTHS = ("filters", "units")
_LONG_LINE = 100

_Column = tuple[str, ...]  # an argument, in each use of a block


def _text(value: Any, name: str = "") -> str:
    if isinstance(value, tuple):
        if all(isinstance(each, int) for each in value) and name:
            return format_shape(value[:1] if name in _PER_AXIS and len(set(value)) == 1 else value)
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")
    return str(value).lower()


def _values(step: Step) -> dict[str, str]:
    """The text of each argument, with the defaults."""
    parameters = (each for each in LAYERS[step.kind].parameters if not each.many)
    return {each.name: _text(step.arguments.get(each.name, each.default), each.name) for each in parameters}


def _left_out(step: Step) -> tuple[str, ...]:
    """Options with no value, which no parameter could stand for."""
    return tuple(name for name, text in _values(step).items() if text == "none" and name != "stride")


def _call(kind: str, values: dict[str, str]) -> str:
    words = [kind]
    for parameter in LAYERS[kind].parameters:
        text = values.get(parameter.name)
        if text and (parameter.default is REQUIRED or text != _text(parameter.default)):
            bare = parameter.default is REQUIRED or (kind, parameter.name) in (("upsample", "factor"), ("crop", "size"))
            words.append(text if bare else f"{parameter.name}={text}")
    return " ".join(words)


@dataclass
class _Statement:
    """A layer, or the use of a block."""

    text: str
    inputs: tuple[Step, ...]
    output: Step
    kind: str = "block"


def _lines(statements: Sequence[_Statement], entry: Step | None = None) -> list[str]:
    """`entry` is the input, if this is a block's body."""
    jumps: list[Step | None] = []  # where each statement goes back to with `from`
    operands: list[list[Step]] = []  # what else it names
    roles: dict[Step, str] = {}
    current = entry
    for statement in statements:
        inputs = list(statement.inputs)
        start = current if statement.kind not in _ORDERED and current in inputs else next(iter(inputs), None)
        if start:
            inputs.remove(start)
            if start is not current:
                roles.setdefault(start, "fork")
        roles |= {source: _role(statement, source, statements) for source in inputs}
        jumps.append(None if start is current else start)
        operands.append(inputs)
        current = statement.output
    labelled = [statement.output for statement in statements if statement.output in roles]
    labels = dict(zip(labelled, _numbered([roles[step] for step in labelled]), strict=True))

    lines: list[tuple[str, bool]] = []  # and whether each stands by itself, so that `repeat` may take it
    is_open = False
    for statement, jump, others in zip(statements, jumps, operands, strict=True):
        key = "like=" * (statement.kind in RESIZES)
        text = " ".join([statement.text, *(key + labels.get(source, "in") for source in others)])
        text = f"{labels[statement.output]}: {text}" if statement.output in labels else text
        plain = not others and statement.output not in labels
        if jump:
            lines.append((f"from {labels.get(jump, 'in')}", False))
        if is_open and not jump and statement.kind not in (*_START_A_LINE, "block") and len(lines[-1][0]) < _LONG_LINE:
            lines[-1] = (f"{lines[-1][0]}; {text}", lines[-1][1] and plain)
        else:
            lines.append((text, plain))
        is_open = statement.kind not in ("input", "block")
    return list(_with_repeats(lines))


def _role(reader: _Statement, source: Step, statements: Sequence[_Statement]) -> str:
    if source.kind == "input" and reader.kind in RESIZES:
        return "source"
    if sum(source in statement.inputs for statement in statements) > 1:
        return "skip"
    if reader.kind == "mul" and source.size < reader.output.size:
        return "gate"
    return "branch" if reader.kind == "concat" else "main"


def _numbered(names: Sequence[str]) -> Iterator[str]:
    totals, seen = Counter(names), Counter[str]()
    for name in names:
        seen[name] += 1
        yield f"{name}{seen[name]}" if totals[name] > 1 else name


def _with_repeats(lines: Sequence[tuple[str, bool]]) -> Iterator[str]:
    for (text, plain), run in groupby(lines):
        count = len(list(run))
        yield from [f"repeat {count} {{ {text} }}"] if plain and count > 1 else [text] * count


class _Regions:
    """Finds runs of steps with one way in and one way out that end in a merge: the candidates for blocks."""

    def __init__(self, steps: Sequence[Step], outside: Collection[Step]) -> None:
        """No block takes the steps in `outside`."""
        self._steps, self._outside = steps, outside
        self._places = {step: place for place, step in enumerate(steps)}
        self._last_reader = {self._places[source]: at for at, step in enumerate(steps) for source in step.inputs}

    def _around(self, merge: int) -> range | None:
        steps, places = self._steps, self._places
        place, entry = merge, merge - 1
        while place > entry:
            if steps[place] in self._outside or (place < merge and self._last_reader[place] > merge):
                return None
            entry = min(entry, *(places[source] for source in steps[place].inputs))
            place -= 1
        follows = merge + 1 < len(steps) and self._last_reader[merge] == merge + 1
        end = merge + 1 if follows and steps[merge + 1].kind in _END_A_BLOCK else merge
        return range(entry + 1, end + 1)

    def _form(self, region: range) -> Hashable:
        """What the uses of one block have in common."""
        steps = self._steps[region.start : region.stop]
        wiring = ([self._places[source] - region.start for source in step.inputs] for step in steps)
        return tuple(
            (step.kind, tuple(reads if step.kind in _ORDERED else sorted(reads)), _left_out(step))
            for step, reads in zip(steps, wiring, strict=True)
        )

    def blocks(self) -> list[list[range]]:
        """The uses of each block, outermost first where they nest."""
        by_form = defaultdict(list)
        for place, step in enumerate(self._steps):
            if step.kind in MERGES and (region := self._around(place)) and len(region) > 2:
                by_form[self._form(region)].append(region)
        taken: set[int] = set()
        blocks = []
        for regions in sorted(by_form.values(), key=lambda regions: -len(regions[0])):
            free: list[range] = []
            for region in regions:
                if taken.isdisjoint(region) and not (free and region.start < free[-1].stop):
                    free.append(region)
            # One that is used once is worth a name only if it holds no other.
            inner = (other for others in by_form.values() for other in others if len(other) < len(regions[0]))
            if len(free) > 1 or (free and len(by_form) > 1 and not any(other.start in free[0] for other in inner)):
                blocks.append(free)
                taken.update(place for region in free for place in region)
        return sorted(blocks, key=lambda uses: uses[0].start)


def _block_name(body: Sequence[Step], entry: Step) -> str:
    merge = next(step for step in reversed(body) if step.kind in MERGES)
    if merge.kind == "add":
        return "residual" if entry in merge.inputs else "projection"
    return "gated" if merge.kind == "mul" else "grow" if entry in merge.inputs else "branches"


def _varying(uses: Sequence[Sequence[Step]]) -> tuple[list[dict[str, str]], dict[_Column, list[tuple[int, str]]]]:
    """The first use's arguments; and the values of those that differ between uses, with the places that have them."""
    tables = [[_values(step) for step in use] for use in uses]
    columns = defaultdict(list)
    for place, values in enumerate(tables[0]):
        rows = [table[place] for table in tables]
        for key in values:
            column = tuple(row[key] for row in rows)
            if key in _WIDTHS and column == tuple(str(use[place].inputs[0].channels) for use in uses):
                values[key] = "channels"
            elif len(set(column)) > 1:  # a pool with no stride takes its size
                columns[tuple(row["size" if row[key] == "none" else key] for row in rows)].append((place, key))
    return tables[0], columns


def _block(name: str, uses: Sequence[Sequence[Step]], entries: Sequence[Step]) -> tuple[list[str], list[str]]:
    """Its definition, and the statement for each use. Widths are given in order, and other arguments by key."""
    body, columns = _varying(uses)
    incoming = tuple(str(entry.channels) for entry in entries)
    given = sorted((each for each in columns if each != incoming), key=lambda each: columns[each][0][1] not in _WIDTHS)
    keys = [columns[column][0][1] for column in given]
    parameters = dict(zip(given, _numbered(["width" if key in _WIDTHS else key for key in keys]), strict=True))
    for column, places in columns.items():
        for place, key in places:
            body[place][key] = parameters.get(column, "incoming")
    heads, calls = [], [[name] for _ in uses]
    for (column, parameter), key in zip(parameters.items(), keys, strict=True):
        usual = None if key in _WIDTHS else Counter(column).most_common(1)[0][0]
        heads.append(f"{parameter}={usual}" if usual else parameter)
        for call, text in zip(calls, column, strict=True):
            call += [] if text == usual else [f"{parameter}={text}" if usual else text]
    statements = [
        _Statement(_call(step.kind, values), step.inputs, step, step.kind)
        for step, values in zip(uses[0], body, strict=True)
    ]
    lines = ["let incoming = channels"] * (incoming in columns) + _lines(statements, entries[0])
    head = f"block {name}({', '.join(heads)}) {{" if heads else f"block {name} {{"
    return [head, *(f"  {line}" for line in lines), "}"], [" ".join(call) for call in calls]


def _heads(steps: Sequence[Step]) -> list[Step]:
    """The layers that decide the number of outputs, if nothing else fixes it. A segmenter may add up several."""
    readers = Counter(source for step in steps for source in step.operands)
    heads, waiting = [], [steps[-1]]
    while waiting:
        step = waiting.pop()
        if readers[step] > 1 or step.arguments.get("frozen"):
            return []
        if step.kind in ("dense", "conv", "deconv") and step.arguments.get("groups", 1) == 1:
            heads.append(step)
        elif step.weights or step.kind == "reshape" or any(each.channels != step.channels for each in step.operands):
            return []
        else:
            waiting += step.operands
    return heads


def model_lines(steps: Sequence[Step], any_shape: bool) -> list[str]:
    """The layers come out in the order of `steps`. With `any_shape`, a `let` names the input's shape."""
    statements = {
        place: _Statement(_call(step.kind, _values(step)), step.inputs, step, step.kind)
        for place, step in enumerate(steps)
    }
    heads = _heads(steps)
    lines = [f"let shape = {format_shape(steps[0].shape)}"] * any_shape
    lines += [f"let classes = {steps[-1].channels}"] * bool(heads)
    lines += [""] * bool(lines)
    if any_shape:
        statements[0].text = "input shape"
    for head in heads:
        statements[steps.index(head)].text = _call(head.kind, _values(head) | dict.fromkeys(_WIDTHS, "classes"))
    blocks = _Regions(steps, heads).blocks()
    bodies = [[steps[region.start : region.stop] for region in uses] for uses in blocks]
    entries = [[steps[region.start - 1] for region in uses] for uses in blocks]
    names = [_block_name(uses[0], entry[0]) for uses, entry in zip(bodies, entries, strict=True)]
    for name, regions, uses, entry in zip(_lettered(names), blocks, bodies, entries, strict=True):
        definition, calls = _block(name, uses, entry)
        lines += [*definition, ""]
        for region, call in zip(regions, calls, strict=True):
            for place in region:
                del statements[place]
            statements[region.start] = _Statement(call, (steps[region.start - 1],), steps[region[-1]])
    first, *rest = _lines([statements[place] for place in sorted(statements)])
    return [*lines, first, *([""] if rest else []), *rest]


def _lettered(names: Sequence[str]) -> Iterator[str]:
    """The uses of a block are numbered, so its own name must not end in a digit."""
    for name, numbered in zip(names, _numbered(names), strict=True):
        digits = numbered.removeprefix(name)
        number = int(digits or 1) - 1
        yield f"{name}_{chr(ord('a') + number % 26) * (1 + number // 26)}" if digits else name
