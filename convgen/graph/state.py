"""Where everything that outlives a step lies in a model's one flat state buffer."""

from dataclasses import dataclass

from convgen.graph.network import Kind, Network, Variable
from convgen.graph.tensor import DType

ALIGNMENT = 16  # elements: a cache line, and the widest vector
METRICS = ("loss", "weight", "correct", "judged")  # the fields of `Objective`, as a step reports them


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-size // 64) * 64


@dataclass(frozen=True)
class StateLayout:
    """Spans in elements. The weights come first; gaps between tensors hold zeros.

    `gradients` and each slot mirror `trainable`, and `successors` mirrors `statistics`.
    """

    variables: dict[Variable, slice]
    trainable: slice
    statistics: slice
    controls: slice
    control_names: tuple[str, ...]
    metrics: slice
    gradients: slice
    successors: slice
    slots: dict[str, slice]
    size: int
    itemsize: int = 4

    def mirrored(self, variable: Variable, mirror: slice) -> slice:
        """A trainable variable's span within `gradients` or a slot, or a statistic's within `successors`."""
        original = self.trainable if variable.kind is Kind.TRAINABLE else self.statistics
        start = self.variables[variable].start - original.start + mirror.start
        return slice(start, start + variable.size)


def lay_out_state(network: Network, precision: str = "float32") -> StateLayout:
    end = 0

    def take(size: int) -> slice:
        nonlocal end
        start, end = end, end + aligned(size)
        return slice(start, start + size)

    variables = (*network.variables, *network.objective.variables)
    spans: dict[Variable, slice] = {}
    sections = {}
    for kind in Kind:
        start = end
        spans |= {variable: take(variable.size) for variable in variables if variable.kind is kind}
        sections[kind] = slice(start, end)
    trainable, statistics = sections[Kind.TRAINABLE], sections[Kind.STATISTIC]
    control_names = (
        "rate",
        "noise_key",
        "first_position",
        *network.optimizer.controls,
        *(["augmenting"] if network.augmented else []),
    )
    return StateLayout(
        variables={variable: spans[variable] for variable in variables},
        trainable=trainable,
        statistics=statistics,
        controls=take(len(control_names)),
        control_names=control_names,
        metrics=take(len(METRICS)),
        gradients=take(trainable.stop - trainable.start),
        successors=take(statistics.stop - statistics.start),
        slots={name: take(trainable.stop - trainable.start) for name in network.optimizer.slots},
        size=end,
        itemsize=DType.REAL.itemsize(precision),
    )
