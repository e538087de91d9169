"""Prints layers as a readable model file, with blocks, repeats and few labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from convgen.graph.network import Array, Kind
from convgen.importers.folding import NORMS
from convgen.importers.layer_specs import MERGES, OUTPUTS, RESIZES, LayerSpec
from convgen.importers.relative_sizes import has_fixed_size
from convgen.language import Definition
from convgen.layers import LAYERS
from convgen.layers.arguments import format_shape
from convgen.layers.formulas import formula_text
from convgen.layers.signature import REQUIRED

_START_A_LINE = (
    *("conv", "depthwise", "deconv", "dense", "filter", "maxpool", "avgpool", "global_avgpool", "global_maxpool"),
    *("flatten", "reshape", "upsample", "pixel_shuffle", "crop", "add", "mul", "concat"),
    *("pixel_unshuffle", "permute", "slice", "pad", "reduce"),
)
_END_A_BLOCK = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish")
_PER_AXIS = ("kernel", "size", "stride", "dilation", "pad", "output_pad", "factor", "margins")
_ORDERED = ("concat", *RESIZES)  # their first input must be the current output
_BARE = (("upsample", "factor"), ("crop", "size"), ("slice", "stop"))  # optional, but written without a key
_WIDTHS = ("filters", "units")
_PARAMETERS = {**dict.fromkeys(_WIDTHS, "width"), "bias": "biased"}  # `bias` would hide the word in `frozen=bias`
_LONG_LINE = 100

_Column = tuple[str, ...]  # one argument's text in each call of a block


def _text(value: Any, name: str = "") -> str:
    if name == "formula":  # a template for the names of its inputs
        return f"({formula_text(value, '{{{}}}'.format)})"
    if isinstance(value, tuple):
        if name == "frozen" and len(value) == 1:
            return _text(value[0])
        if name in _PER_AXIS and len(set(value)) == 1 and not isinstance(value[0], tuple):
            return _text(value[0])
        if all(isinstance(each, int) for each in value) and name not in ("", "order"):
            return format_shape(value)
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")
    return str(value).lower()


def _values(layer: LayerSpec) -> dict[str, str]:
    """The text of each argument, defaults included."""
    parameters = (each for each in LAYERS[layer.kind].parameters if not each.variadic)
    return {each.name: _text(layer.arguments.get(each.name, each.default), each.name) for each in parameters}


def _fixed_arguments(layer: LayerSpec) -> tuple[tuple[str, str], ...]:
    """Formulas, and options with no value. A block's parameter cannot stand for those."""
    values = _values(layer).items()
    return tuple((name, text) for name, text in values if name == "formula" or (text == "none" and name != "stride"))


@dataclass
class _Statement:
    """A layer, or a call of a block."""

    text: str
    inputs: tuple[LayerSpec, ...]
    output: LayerSpec
    kind: str = "block"


def _statement(layer: LayerSpec, values: dict[str, str]) -> _Statement:
    words = [kind := layer.kind]
    for parameter in LAYERS[kind].parameters:
        text = values.get(parameter.name)
        if text and (parameter.default is REQUIRED or text != _text(parameter.default)):
            bare = parameter.default is REQUIRED or (kind, parameter.name) in _BARE
            words.append(text if bare else f"{parameter.name}={text}")
    return _Statement(" ".join(words), layer.inputs, layer, kind)


def _lines(statements: Sequence[_Statement], entry: LayerSpec | None = None) -> list[str]:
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
    numbered = _numbered([names[layer] for layer in labelled])
    labels = own | {layer: _unlike(label, own.values()) for layer, label in zip(labelled, numbered, strict=True)}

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


def _unlike(name: str, taken: Collection[str]) -> str:
    return _unlike(f"{name}_", taken) if name.lower() in map(str.lower, taken) else name


def _label_for(consumer: _Statement, source: LayerSpec, statements: Sequence[_Statement]) -> str:
    if source.kind == "input" and consumer.kind in RESIZES:
        return "source"
    if sum(source in statement.inputs for statement in statements) > 1:
        return "skip"
    if consumer.kind == "mul" and source.size < consumer.output.size:
        return "gate"
    return "branch" if consumer.kind == "concat" else "main"


def _numbered(names: Sequence[str]) -> Iterator[str]:
    totals, seen = Counter(names), Counter[str]()
    for name in names:
        seen[name] += 1
        yield f"{name}{seen[name]}" if totals[name] > 1 else name


def _with_repeats(lines: Sequence[tuple[str, bool]]) -> Iterator[str]:
    for (text, plain), alike in groupby(lines):
        count = len(list(alike))
        yield from [f"repeat {count} {{ {text} }}"] if plain and count > 1 else [text] * count


def _is_merge(layer: LayerSpec) -> bool:
    return layer.kind in MERGES and len(layer.inputs) > 1


class _Regions:
    """Finds the candidates for blocks: single-entry, single-exit sequences of layers that end in a merge."""

    def __init__(self, layers: Sequence[LayerSpec], outside: Collection[LayerSpec], ends: Sequence[LayerSpec]) -> None:
        """Layers in `outside` are kept out of blocks. `ends` are the model's outputs."""
        self._layers, self._outside = layers, outside
        self._indices = {layer: index for index, layer in enumerate(layers)}
        self._last_use = {self._indices[source]: at for at, layer in enumerate(layers) for source in layer.inputs}
        self._last_use |= {self._indices[end]: len(layers) for end in ends}

    def _region_ending_at(self, merge: int) -> range | None:
        layers, indices = self._layers, self._indices
        index, entry = merge, merge - 1
        while index > entry:
            if (
                layers[index] in self._outside
                or not layers[index].inputs
                or (index < merge and self._last_use[index] > merge)
            ):
                return None
            entry = min(entry, *(indices[source] for source in layers[index].inputs))
            index -= 1
        follows = merge + 1 < len(layers) and self._last_use[merge] == merge + 1
        end = merge + 1 if follows and layers[merge + 1].kind in _END_A_BLOCK else merge
        return range(entry + 1, end + 1)

    def _structure(self, region: range) -> Hashable:
        """Equal for regions that can be calls of the same block."""
        layers = self._layers[region.start : region.stop]
        wiring = ([max(self._indices[source] - region.start, -1) for source in layer.inputs] for layer in layers)
        return tuple(
            (layer.kind, tuple(sorted(reads) if layer.kind in ("add", "mul") else reads), _fixed_arguments(layer))
            for layer, reads in zip(layers, wiring, strict=True)
        )

    def shared(self) -> list[list[range]]:
        """The regions that call each shared block. Each starts at a tied layer, and is as long as the calls agree."""
        starts: dict[LayerSpec | None, list[int]] = defaultdict(list)
        for index, layer in enumerate(self._layers):
            starts[layer.owner] += [index] * bool(layer.owner)
        taken: set[int] = set()
        blocks = []
        for own in (each for each in starts.values() if each and each[0] not in taken):
            regions = [range(start, start + 1) for start in own]
            for length in range(2, min(b - a for a, b in pairwise([*own, len(self._layers)])) + 1):
                longer = [range(start, start + length) for start in own]
                ends = [region[-1] for region in longer]
                last = self._layers[ends[0]]
                is_alike = starts[last.owner] == ends if last.weights else not taken.intersection(ends)
                if (
                    not is_alike
                    or len(set(map(self._structure, longer))) > 1
                    or not all(map(self._has_one_entry, longer))
                ):
                    break
                if all(self._last_use.get(at, at) < region.stop for region in longer for at in region[:-1]):
                    regions = longer
            blocks.append(regions)
            taken.update(index for region in regions for index in region)
        return blocks

    def _has_one_entry(self, region: range) -> bool:
        entry, last = self._layers[region.start].inputs[0], self._layers[region[-1]]
        return bool(last.inputs) and all(each is entry or self._indices[each] in region for each in last.inputs)

    def blocks(self) -> list[list[range]]:
        """The regions that call each block. Where regions nest, the outermost wins."""
        by_structure = defaultdict(list)
        for index, layer in enumerate(self._layers):
            if _is_merge(layer) and (region := self._region_ending_at(index)) and len(region) > 2:
                by_structure[self._structure(region)].append(region)
        taken: set[int] = set()
        blocks = []
        for regions in sorted(by_structure.values(), key=lambda regions: -len(regions[0])):
            free: list[range] = []
            for region in regions:
                if taken.isdisjoint(region) and not (free and region.start < free[-1].stop):
                    free.append(region)
            # A region that occurs once becomes a block only if it contains no other.
            inner = (other for others in by_structure.values() for other in others if len(other) < len(regions[0]))
            if len(free) > 1 or (free and len(by_structure) > 1 and not any(other.start in free[0] for other in inner)):
                blocks.append(free)
                taken.update(index for region in free for index in region)
        return sorted(blocks, key=lambda uses: uses[0].start)


def _block_name(body: Sequence[LayerSpec], entry: LayerSpec) -> str:
    if body[0].owner:
        return "tied"
    merge = next(layer for layer in reversed(body) if _is_merge(layer))
    if merge.kind in ("add", "map"):
        return "residual" if entry in merge.inputs else "projection"
    return "gated" if merge.kind == "mul" else "grow" if entry in merge.inputs else "branches"


def _varying(uses: Sequence[Sequence[LayerSpec]]) -> tuple[list[dict[str, str]], dict[_Column, list[tuple[int, str]]]]:
    """The first call's arguments; and for each column of values that differs between calls, where it is used."""
    tables = [[_values(layer) for layer in use] for use in uses]
    columns = defaultdict(list)
    for index, values in enumerate(tables[0]):
        rows = [table[index] for table in tables]
        for key in values:
            column = tuple(row[key] for row in rows)
            if key in _WIDTHS and column == tuple(str(use[index].inputs[0].channels) for use in uses):
                values[key] = "channels"
            elif len(set(column)) > 1:  # a pool with no stride takes its size
                columns[tuple(row["size" if row[key] == "none" else key] for row in rows)].append((index, key))
    return tables[0], columns


def _block(name: str, uses: Sequence[Sequence[LayerSpec]], entries: Sequence[LayerSpec]) -> tuple[list[str], list[str]]:
    """The block's definition, and the text of each call. Widths are positional, and other arguments are named."""
    body, columns = _varying(uses)
    incoming = tuple(str(entry.channels) for entry in entries)
    given = sorted((each for each in columns if each != incoming), key=lambda each: columns[each][0][1] not in _WIDTHS)
    keys = [columns[column][0][1] for column in given]
    parameters = dict(zip(given, _numbered([_PARAMETERS.get(key, key) for key in keys]), strict=True))
    for column, indices in columns.items():
        for index, key in indices:
            body[index][key] = parameters.get(column, "incoming")
    declared, calls = [], [[name] for _ in uses]
    for (column, parameter), key in zip(parameters.items(), keys, strict=True):
        default = None if key in _WIDTHS else Counter(column).most_common(1)[0][0]
        declared.append(f"{parameter}={default}" if default else parameter)
        for call, text in zip(calls, column, strict=True):
            call += [] if text == default else [f"{parameter}={text}" if default else text]
    statements = [_statement(layer, values) for layer, values in zip(uses[0], body, strict=True)]
    lines = ["let incoming = channels"] * (incoming in columns) + _lines(statements, entries[0])
    opening = f"block {name}({', '.join(declared)}) {{" if declared else f"block {name} {{"
    definition = ["shared " * bool(uses[0][0].owner) + opening, *(f"  {line}" for line in lines), "}"]
    return definition, [" ".join(call) for call in calls]


def _output_layers(layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """The layers whose width is the number of classes, if nothing else fixes it. A segmenter may sum several."""
    consumers = Counter(source for layer in layers for source in layer.operands)
    heads, waiting = [], [layers[-1]]
    while waiting:
        layer = waiting.pop()
        if consumers[layer] > 1 or layer.arguments.get("frozen") or layer.owner:
            return []
        if layer.kind in ("dense", "conv", "deconv") and layer.arguments.get("groups", 1) == 1:
            heads.append(layer)
        elif (
            layer.weights
            or layer.kind in ("reshape", "permute", "slice", "shuffle")
            or {each.channels for each in layer.operands} - {layer.channels}
        ):
            return []
        else:
            waiting += layer.operands
    return heads


def model_text(layers: Sequence[LayerSpec], comments: Sequence[str], settings: Sequence[str]) -> str:
    """The whole file. Settings for fine-tuning follow the given ones."""
    made_up = {layer.kind for layer in layers if layer.arguments.get("frozen") is True and not layer.origins}
    comments = [*comments, *["A frozen batchnorm stands for a fixed scale and shift."] * ("batchnorm" in made_up)]
    comments += ["A frozen conv or dense picks, reorders or averages channels."] * bool(made_up & {"conv", "dense"})
    if fixed := next(filter(has_fixed_size, layers), None):
        comments.append(f"Its `{fixed.kind}` has a fixed size, so another input shape needs another export.")
    # A higher rate, or no warm-up, ruins pretrained weights, especially where the norms are folded away.
    has_norms = any(layer.kind in NORMS and not layer.arguments.get("frozen") for layer in layers)
    settings = [*settings, f"optimizer adam lr={0.0005 if has_norms else 0.0001}", "schedule onecycle"]
    lines = [
        *(f"# {comment}" for comment in comments),
        *_model_lines(layers, any_shape=not fixed and sum(not each.inputs for each in layers) == 1),
    ]
    return "\n".join([*lines, "", "train {", *(f"  {line}" for line in settings), "}", ""])


def named_weights(definition: Definition, layers: Sequence[LayerSpec], precision: DTypeLike) -> dict[str, Array]:
    """The layers' weights, by the names that they have in the `definition` read from their `model_text`."""
    tensors = {}
    for layer, spec in zip(definition.layers, (each for each in layers if each.kind != OUTPUTS), strict=True):
        assert (layer.kind, layer.shape) == (spec.kind, spec.shape)
        for variable in (each for each in layer.variables if each.kind is not Kind.CONSTANT):
            values = spec.weights[variable.name.removeprefix(f"{layer.name}.")]
            tensors[variable.name] = np.ascontiguousarray(values, precision)
    return tensors


def _model_lines(layers: Sequence[LayerSpec], any_shape: bool) -> list[str]:
    """Prints `layers` in order. With `any_shape`, a `let` names the input's shape."""
    outputs = (
        dict(zip(root.arguments["names"], root.inputs, strict=True)) if (root := layers[-1]).kind == OUTPUTS else {}
    )
    layers, ends = (layers[:-1], root.inputs) if outputs else (layers, (root,))
    inputs = [layer.arguments.get("name", "") for layer in layers if layer.kind == "input"]
    statements = {index: _statement(layer, _values(layer)) for index, layer in enumerate(layers)}
    heads = [] if outputs or "classes" in inputs else _output_layers(layers)
    lines = [f"let shape = {format_shape(layers[0].shape)}"] * any_shape
    lines += [f"let classes = auto({layers[-1].channels})"] * bool(heads)
    lines += [""] * bool(lines)
    if any_shape:
        statements[0].text = "input shape"
    for head in heads:
        statements[layers.index(head)] = _statement(head, _values(head) | dict.fromkeys(_WIDTHS, "classes"))
    blocks = _Regions(layers, heads, ends).shared()
    blocks += _Regions(layers, {*heads, *(layers[at] for uses in blocks for use in uses for at in use)}, ends).blocks()
    bodies = [[layers[region.start : region.stop] for region in uses] for uses in blocks]
    entries = [[layers[region.start].inputs[0] for region in uses] for uses in blocks]
    names = [_unlike(_block_name(uses[0], entry[0]), inputs) for uses, entry in zip(bodies, entries, strict=True)]
    for name, regions, uses, entry in zip(_with_letters(names), blocks, bodies, entries, strict=True):
        definition, calls = _block(name, uses, entry)
        lines += [*definition, ""]
        for region, call, source in zip(regions, calls, entry, strict=True):
            for index in region:
                del statements[index]
            statements[region.start] = _Statement(call, (source,), layers[region[-1]])
    first, *rest = _lines(_with_outputs([statements[index] for index in sorted(statements)], outputs))
    return [*lines, first, *([""] if rest else []), *rest]


def _with_outputs(statements: Sequence[_Statement], outputs: Mapping[str, LayerSpec]) -> list[_Statement]:
    """Each `output` comes as early as it can, in their order."""
    result, waiting, done = [], [*outputs.items()], set()
    for statement in statements:
        result.append(statement)
        done.add(statement.output)
        while waiting and waiting[0][1] in done:
            name, layer = waiting.pop(0)
            result.append(_Statement(f"output {name}", (layer,), layer, "output"))
    return result


def _with_letters(names: Sequence[str]) -> Iterator[str]:
    """Makes names unique with letters. A block's calls are numbered, so its name must not end in a digit."""
    for name, numbered in zip(names, _numbered(names), strict=True):
        digits = numbered.removeprefix(name)
        number = int(digits or 1) - 1
        yield f"{name}_{chr(ord('a') + number % 26) * (1 + number // 26)}" if digits else name
