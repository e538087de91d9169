"""Makes the sizes of resizes and crops follow the input's shape. A graph has them as numbers."""

from collections import defaultdict
from collections.abc import Sequence

from convgen.importers.onnx.layer_nodes import MERGES, RESIZES, Step, in_order
from convgen.importers.onnx.layout_ops import upsampling


def with_relative_sizes(steps: Sequence[Step]) -> list[Step]:
    """Each takes the size of another step where one has it, as `like=` does, or else a whole factor."""
    partners: dict[Step, list[Step]] = defaultdict(list)
    for merge in (step for step in steps if step.kind in MERGES):
        for step in merge.inputs:
            partners[step] += [other for other in merge.inputs if other.kind not in RESIZES or step.kind == "crop"]
    for step in (step for step in steps if step.kind in RESIZES):
        (source,) = step.inputs
        if "size" not in step.arguments and source.pixels > 1:
            continue
        options = {name: value for name, value in step.arguments.items() if name not in ("size", "factor")}
        peers = (each for each in (*partners[step], *in_order(source)[::-1]) if each.shape[1:] == step.shape[1:])
        if peer := next((each for each in peers if step not in in_order(each)), None):
            step.inputs, step.arguments = (source, peer), options
        elif step.kind == "upsample":
            step.arguments = upsampling(source.shape[1:], step.shape[1:], **options).arguments
    return in_order(steps[-1])


def has_fixed_size(step: Step) -> bool:
    """At another input shape it would still run, but not as the network meant it to."""
    size = step.arguments.get("size")
    if step.kind in RESIZES:  # a crop to the first or last cell is the same at any length
        return size is not None and (step.pixels > 1 or step.arguments.get("at", "center") == "center")
    if step.kind in ("avgpool", "maxpool") and isinstance(size, tuple):  # a reduction over one axis
        return 1 in size and any(own == whole > 1 for own, whole in zip(size, step.inputs[0].shape[1:], strict=True))
    return False
