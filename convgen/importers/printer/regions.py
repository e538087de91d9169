"""Finds the runs of layers that become calls of a block."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import pairwise

from convgen.importers.layer_specs import MERGES, LayerSpec
from convgen.importers.printer.statements import fixed_arguments

_END_A_BLOCK = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish")


def is_merge(layer: LayerSpec) -> bool:
    return layer.kind in MERGES and len(layer.inputs) > 1


class Regions:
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
            (layer.kind, tuple(sorted(reads) if layer.kind in ("add", "mul") else reads), fixed_arguments(layer))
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
            if is_merge(layer) and (region := self._region_ending_at(index)) and len(region) > 2:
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
