"""Prints a whole model file: comments, `let`s, blocks, layers and settings."""

from collections import Counter
from collections.abc import Mapping, Sequence

from convgen.importers.folding import NORMS
from convgen.importers.layer_specs import OUTPUTS, LayerSpec
from convgen.importers.printer.blocks import block_names, block_text
from convgen.importers.printer.lines import lines_of
from convgen.importers.printer.regions import Regions
from convgen.importers.printer.statements import WIDTHS, Statement, argument_texts, statement_of
from convgen.importers.relative_sizes import has_fixed_size
from convgen.layers.arguments import format_shape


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


def _model_lines(layers: Sequence[LayerSpec], any_shape: bool) -> list[str]:
    """Prints `layers` in order. With `any_shape`, a `let` names the input's shape."""
    outputs = (
        dict(zip(root.arguments["names"], root.inputs, strict=True)) if (root := layers[-1]).kind == OUTPUTS else {}
    )
    layers, ends = (layers[:-1], root.inputs) if outputs else (layers, (root,))
    inputs = [layer.arguments.get("name", "") for layer in layers if layer.kind == "input"]
    statements = {index: statement_of(layer, argument_texts(layer)) for index, layer in enumerate(layers)}
    heads = [] if outputs or "classes" in inputs else _output_layers(layers)
    lines = [f"let shape = {format_shape(layers[0].shape)}"] * any_shape
    lines += [f"let classes = auto({layers[-1].arguments.get('classes', layers[-1].channels)})"] * bool(heads)
    lines += [""] * bool(lines)
    if any_shape:
        statements[0] = statement_of(layers[0], argument_texts(layers[0]) | {"shape": "shape"})
    for head in heads:
        widths = dict.fromkeys((*WIDTHS, "classes"), "classes")
        statements[layers.index(head)] = statement_of(head, argument_texts(head) | widths)
    blocks = Regions(layers, heads, ends).shared()
    blocks += Regions(layers, {*heads, *(layers[at] for uses in blocks for use in uses for at in use)}, ends).blocks()
    bodies = [[layers[region.start : region.stop] for region in uses] for uses in blocks]
    for name, regions, uses in zip(block_names([uses[0] for uses in bodies], inputs), blocks, bodies, strict=True):
        definition, calls = block_text(name, uses)
        lines += [*definition, ""]
        for region, call, use in zip(regions, calls, uses, strict=True):
            for index in region:
                del statements[index]
            statements[region.start] = Statement(call, use[0].inputs[:1], use[-1])
    first, *rest = lines_of(_with_outputs([statements[index] for index in sorted(statements)], outputs))
    return [*lines, first, *([""] if rest else []), *rest]


def _output_layers(layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """The layers whose width is the number of classes, if nothing else fixes it. A segmenter may sum several."""
    consumers = Counter(source for layer in layers for source in layer.operands)
    heads, waiting = [], [layers[-1]]
    while waiting:
        layer = waiting.pop()
        if consumers[layer] > 1 or layer.arguments.get("frozen") or layer.owner:
            return []
        if layer.kind in ("dense", "conv", "deconv", "detect") and layer.arguments.get("groups", 1) == 1:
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


def _with_outputs(statements: Sequence[Statement], outputs: Mapping[str, LayerSpec]) -> list[Statement]:
    """Each `output` comes as early as it can, in their order."""
    result, waiting, done = [], [*outputs.items()], set()
    for statement in statements:
        result.append(statement)
        done.add(statement.output)
        while waiting and waiting[0][1] in done:
            name, layer = waiting.pop(0)
            result.append(Statement(f"output {name}", (layer,), layer, "output"))
    return result
