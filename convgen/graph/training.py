"""The module that trains and runs a network. Its graphs are `gradients`, `update`, `predict` and `evaluate`."""

from functools import partial

from convgen.graph.builder import Builder, gradient
from convgen.graph.flat_buffer import FlatBuffer
from convgen.graph.module import Graph, Module
from convgen.graph.named import array_name
from convgen.graph.network import LEAD, SUM, Kind, Network, Objective, step_input
from convgen.graph.primitives import Map
from convgen.graph.tensor import Origin, Tensor
from convgen.graph.update import update

TRAINING_STEP = ("gradients", "update")
SHARE = "share"


class TrainingModule(Module):
    """`gradients` fills the buffers `gradients` and `next_statistics`, and `update` applies them.

    So ranks can average the buffers in between. `gradients` and `evaluate` give the objective's metrics.
    An optimiser with a costly `kernel_rule` has a graph `accumulate` too: `update` for the steps that change no weight.
    With `takes_shares`, the gradient of each of several outputs' losses is multiplied by a step input, its `SHARE`.
    """

    def __init__(self, network: Network, *, takes_shares: bool = False) -> None:
        variables = (*network.variables, *network.objective.variables)
        self.weights = FlatBuffer.of("weights", (each for each in variables if each.kind is Kind.TRAINABLE))
        self.statistics = FlatBuffer.of("statistics", (each for each in variables if each.kind is Kind.STATISTIC))
        self.gradients, self.next_statistics = self.weights.like("gradient"), self.statistics.like("next_statistics")
        optimizer = network.optimizer
        self.slots = {name: self.weights.like(name, partial(optimizer.has_slot, name)) for name in optimizer.slots}
        new_weights, constants = update(network, self.weights, self.gradients, self.slots)

        trained = network.mixed or network.objective
        writes = {part: each.next_value for each, part in self.next_statistics.parts.items() if each.next_value}
        writes |= self.gradients_of(_with_shares(trained) if takes_shares and trained.parts else trained.loss)
        leads = self.slots[LEAD].parts if LEAD in self.slots else {}
        ahead = {v.tensor: Builder(v.tensor.origin).map(v.tensor + lead, v.tensor.role) for v, lead in leads.items()}
        graphs = {
            "gradients": Graph(trained.metrics, writes, training=True, replacements={**network.augmented, **ahead}),
            "update": Graph(writes=self._with_statistics(new_weights), training=True),
            "predict": Graph(network.outputs),
            "evaluate": Graph(network.objective.metrics),
        }
        self._period = optimizer.period if optimizer.kernel_rule else 1
        if self._period > 1:
            sums = {part: new_weights[part] for part in self.slots[SUM].parts.values()}
            graphs["accumulate"] = Graph(writes=self._with_statistics(sums), training=True)
        self.variables = variables = (*variables, *constants)
        state = _layout(self.weights, self.statistics)
        state |= {each.tensor: () for each in variables if each.kind in (Kind.FIXED, Kind.CONSTANT)}
        state |= _layout(self.gradients, self.next_statistics, *self.slots.values())
        super().__init__(network.name, graphs, state)

    def programs_at(self, step: int) -> tuple[str, ...]:
        """The quickest that do what `TRAINING_STEP` does in this step, which is counted from 0."""
        return ("gradients", "accumulate") if (step + 1) % self._period else TRAINING_STEP

    def gradients_of(self, loss: Tensor) -> dict[Tensor, Tensor]:
        """The writes that fill the buffer `gradients`."""
        return {part: gradient(loss, variable.tensor) for variable, part in self.gradients.parts.items()}

    def _with_statistics(self, writes: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        if self.statistics.parts:
            new = self.next_statistics.tensor
            writes[self.statistics.tensor] = Builder(Origin("statistics")).tensor(new.shape, Map(new))
        return writes


def _with_shares(objective: Objective) -> Tensor:
    first, *others = (part.loss * step_input(array_name(SHARE, name)) for name, part in objective.parts.items())
    return Builder(Origin("loss")).map(sum(others, first), "shared_sum")


def _layout(*buffers: FlatBuffer) -> dict[Tensor, tuple[Tensor, ...]]:
    return {buffer.tensor: tuple(buffer.parts.values()) for buffer in buffers}
