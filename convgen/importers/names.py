"""Names for the several inputs and outputs of an imported model."""

import re
from collections.abc import Sequence

from convgen.importers.layer_specs import OUTPUTS, LayerSpec, topological_order
from convgen.language import limits
from convgen.language.syntax import RESERVED


def with_outputs(outputs: Sequence[tuple[str, LayerSpec]]) -> LayerSpec:
    """The model's last layer: a sole output itself, or for several a pseudo-layer that reads them all.

    Inputs have their own names in `arguments`. All names become such as the language takes.
    """
    given, ends = zip(*outputs, strict=True)
    root = LayerSpec(OUTPUTS, ends, (1,)) if len(ends) > 1 else ends[0]
    inputs, taken = [layer for layer in topological_order(root) if layer.kind == "input"], set[str]()
    for layer in inputs:
        name = layer.arguments.pop("name", "")
        layer.arguments |= {"name": _free_name(name, "input", taken)} if len(inputs) > 1 else {}
    if len(ends) > 1:
        root.arguments["names"] = tuple(_free_name(name, "output", taken) for name in given)
    return root


def _free_name(text: str, side: str, taken: set[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[-limits.NAME_LENGTH // 2 :]
    if not re.match(r"(?!val(_|$))[a-z_]", stem, re.IGNORECASE):
        stem = f"{side}_{stem}".removesuffix("_")
    name = stem
    while name.lower() in taken or name.lower() in (RESERVED if side == "input" else ("input",)):
        name += "_"
    taken.add(name.lower())
    return name
