"""Puts statements on lines, with as few labels and jumps as their wiring needs."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from convgen.importers.layer_specs import RESIZES, LayerSpec
from convgen.importers.printer.statements import Statement

_START_A_LINE = (
    *("conv", "depthwise", "deconv", "dense", "filter", "maxpool", "avgpool", "global_avgpool", "global_maxpool"),
    *("flatten", "reshape", "upsample", "pixel_shuffle", "crop", "add", "mul", "concat"),
    *("pixel_unshuffle", "permute", "slice", "pad", "reduce"),
)
_ORDERED = ("concat", *RESIZES)  # their first input must be the current output
_LONG_LINE = 100


def lines_of(statements: Sequence[Statement], entry: LayerSpec | None = None) -> list[str]:
    """`entry` is the input, if this is a block's body."""
    jumps: list[LayerSpec | None] = []  # each statement's `from`, if it needs one
    operands: list[list[LayerSpec]] = []  # its labelled operands
    names: dict[LayerSpec, str] = {}
    current = entry
    for statement in statements:
        inputs = list(statement.inputs)
        start = current if statement.kind not in _ORDERED and current in inputs else next(iter(inputs), None)
        if start:
            inputs.remove(start)
            if start is not current:
                names.setdefault(start, "fork")
        names |= {source: _label_for(statement, source, statements) for source in inputs}
        jumps.append(None if start is current else start)
        operands.append(inputs)
        current = statement.output
    own = {
        each.output: each.output.arguments["name"]
        for each in statements
        if each.kind == "input" and "name" in each.output.arguments
    }
    # In a formula, `x` is the current output, so an input of that name gets a second label.
    labelled = [
        *dict.fromkeys(each.output for each in statements if each.output in names and own.get(each.output, "x") == "x")
    ]
    distinct = numbered([names[layer] for layer in labelled])
    labels = own | {layer: unlike(label, own.values()) for layer, label in zip(labelled, distinct, strict=True)}

    lines: list[tuple[str, bool]] = []  # with whether each is free of labels, so that it can go in a `repeat`
    is_open = False
    for statement, jump, others in zip(statements, jumps, operands, strict=True):
        key = "like=" * (statement.kind in RESIZES)
        if statement.kind == "map":
            text = statement.text.format(
                *(labels.get(each, "in") if each in others else "x" for each in statement.inputs)
            )
        else:
            text = " ".join([statement.text, *(key + labels.get(source, "in") for source in others)])
        if (label := labels.get(statement.output)) and statement.kind != "output":
            name = own.get(statement.output, label) if statement.kind == "input" else label
            text = f"{name}: {text}" + f"; {label}: from {name}" * (name != label)
        plain = not others and statement.output not in labels and statement.kind != "output"
        if jump:
            lines.append((f"from {labels.get(jump, 'in')}", False))
        if (
            is_open
            and not jump
            and statement.kind not in (*_START_A_LINE, "block", "input")
            and len(lines[-1][0]) < _LONG_LINE
        ):
            lines[-1] = (f"{lines[-1][0]}; {text}", lines[-1][1] and plain)
        else:
            lines.append((text, plain))
        is_open = statement.kind not in ("input", "block", "output")
    return list(_with_repeats(lines))


def unlike(name: str, taken: Collection[str]) -> str:
    return unlike(f"{name}_", taken) if name.lower() in map(str.lower, taken) else name


def _label_for(consumer: Statement, source: LayerSpec, statements: Sequence[Statement]) -> str:
    if source.kind == "input" and consumer.kind in RESIZES:
        return "source"
    if sum(source in statement.inputs for statement in statements) > 1:
        return "skip"
    if consumer.kind == "mul" and source.size < consumer.output.size:
        return "gate"
    return "branch" if consumer.kind == "concat" else "main"


def numbered(names: Sequence[str]) -> Iterator[str]:
    totals, seen = Counter(names), Counter[str]()
    for name in names:
        seen[name] += 1
        yield f"{name}{seen[name]}" if totals[name] > 1 else name


def _with_repeats(lines: Sequence[tuple[str, bool]]) -> Iterator[str]:
    for (text, plain), alike in groupby(lines):
        count = len(list(alike))
        yield from [f"repeat {count} {{ {text} }}"] if plain and count > 1 else [text] * count
