"""Makes the sizes of resizes and crops follow the input's shape. In a traced graph they are constants."""

from collections import defaultdict
from collections.abc import Sequence

from convgen.importers.layer_specs import MERGES, RESIZES, LayerSpec, topological_order
from convgen.importers.layout_ops import upsampling


def with_relative_sizes(layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Each resize or crop gets `like=` if another layer has its size, or else an integer factor if one fits."""
    partners: dict[LayerSpec, list[LayerSpec]] = defaultdict(list)
    for merge in (layer for layer in layers if layer.kind in MERGES):
        for layer in merge.inputs:
            partners[layer] += [other for other in merge.inputs if other.kind not in RESIZES or layer.kind == "crop"]
    for layer in (layer for layer in layers if layer.kind in RESIZES):
        (source,) = layer.inputs
        if "size" not in layer.arguments and source.pixels > 1:
            continue
        options = {name: value for name, value in layer.arguments.items() if name not in ("size", "factor")}
        candidates = (*partners[layer], *topological_order(source)[::-1])
        peers = (each for each in candidates if each.shape[1:] == layer.shape[1:])
        if peer := next((each for each in peers if layer not in topological_order(each)), None):
            layer.inputs, layer.arguments = (source, peer), options
        elif layer.kind == "upsample":
            layer.arguments = upsampling(source.shape[1:], layer.shape[1:], **options).arguments
    return topological_order(layers[-1])


def has_fixed_size(layer: LayerSpec) -> bool:
    """Whether the layer would still run at another input shape, but compute something else than intended."""
    size = layer.arguments.get("size")
    if layer.is_summed:
        return True
    if layer.kind in RESIZES:  # a crop to the first or last pixel is the same at any length
        return size is not None and (layer.pixels > 1 or layer.arguments.get("at", "center") == "center")
    if layer.kind in ("avgpool", "maxpool") and isinstance(size, tuple):  # a reduction over one axis
        return 1 in size and any(own == whole > 1 for own, whole in zip(size, layer.inputs[0].shape[1:], strict=True))
    return False
