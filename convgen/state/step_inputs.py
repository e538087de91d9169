"""What the seed and a step's number decide: random numbers, and the inputs that a graph reads for each step."""

from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from convgen.graph.named import array_name
from convgen.graph.training import SHARE
from convgen.language import Definition
from convgen.layers.augmenter import Augmenter
from convgen.runtime.engine import Array
from convgen.runtime.interface import Interface

_NOISE_KEYS = 2**24  # float32 holds every whole number below this
_PLANNED_STEPS = 512  # `plain_row` computes so many steps' inputs at once, as NumPy's calls would outlast a small step


class RandomStream(IntEnum):
    """Each use of the seed has random numbers of its own."""

    WEIGHTS = 0
    NOISE = 1
    SHUFFLE = 2
    HOLD_OUT = 3
    MIXING = 4

    def generator(self, seed: int, number: int = 0) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self, number)))


class StepInputs:
    """Steps are counted from 0."""

    def __init__(self, definition: Definition, augmenter: Augmenter) -> None:
        self.epoch = 0  # of the next steps, counted from 0
        self._settings, self._augmenter = definition.settings, augmenter
        self._by_step = definition.settings.update_rule().step_inputs
        self._shares = {array_name(SHARE, name): 1 for name in definition.outputs}
        self._planned: dict[int, Array] = {}
        self._planned_for: Interface | None = None

    def rows(
        self,
        interface: Interface,
        first_step: int,
        rates: Array,
        *,
        augmenting: bool = False,
        mixing: bool = False,
        first_position: ArrayLike = 0,
    ) -> Array:
        """One for each rate."""
        steps, seed = first_step + np.arange(len(rates)), self._settings.seed
        values: dict[str, ArrayLike] = {"rate": rates, "augmenting": augmenting, "first_position": first_position}
        values |= {"epoch": self.epoch, "noise_key": (self._first_noise_key + steps) % _NOISE_KEYS, **self._shares}
        values |= {name: function(steps + 1) for name, function in self._by_step.items()}
        if self._augmenter.mixers:
            generators = (RandomStream.MIXING.generator(seed, step) if mixing else None for step in steps.tolist())
            draws = [*map(self._augmenter.mixing_inputs, generators)]
            values |= {name: [each[name] for each in draws] for name in draws[0]}
        return interface.step_inputs.pack(values, len(rates))

    def plain_row(self, interface: Interface, step: int, rate: float | None) -> Array:
        """`rows` for one step with no augmentation, at `rate` or else the optimiser's own."""
        if step not in self._planned or interface is not self._planned_for:
            rows = self.rows(interface, step, np.full(_PLANNED_STEPS, self._settings.optimizer.rate))
            self._planned, self._planned_for = dict(enumerate(rows[:, None], step)), interface
        row = self._planned[step]
        if rate is not None and "rate" in (columns := interface.step_inputs.columns):
            row = row.copy()
            row[0, columns["rate"]] = rate
        return row

    @cached_property
    def _first_noise_key(self) -> int:
        return int(RandomStream.NOISE.generator(self._settings.seed).integers(_NOISE_KEYS))
