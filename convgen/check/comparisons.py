"""Compares the derived gradients with finite differences, and the fast build with a float64 one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from convgen import pipeline
from convgen.check.probe import Probe
from convgen.check.samples import random_samples
from convgen.graph.network import Array, Kind, Network, Variable
from convgen.progress import bar
from convgen.runtime.engine import BuildOptions

if TYPE_CHECKING:
    from convgen.language import Definition

_DIFFERENCE_SAMPLES = 4
_STEPS = (2.0**-10, 2.0**-13, 2.0**-16)  # a smaller one is tried where the loss curves too sharply for the last
_STENCIL = {-2: 1 / 12, -1: -8 / 12, 1: 8 / 12, 2: -1 / 12}


@dataclass(frozen=True)
class Deviation:
    """An error is allowed `relative` times the size of the true value, plus `absolute`."""

    error: float
    size: float
    relative: float
    absolute: float

    @property
    def passed(self) -> bool:
        return self.error <= self.relative * self.size + self.absolute  # false for NaN

    def __str__(self) -> str:
        # A true value of zero, as for a bias in front of batch norm, has no relative error.
        is_zero = self.size <= self.absolute
        text = f"{self.error:.1e} (of zero)" if is_zero else f"{self.error / self.size:.1e}"
        return text if self.passed else f"{text} FAILED"


@dataclass(frozen=True)
class Report:
    """Both are keyed by parameter; `fast` also has the loss."""

    description: str
    differences: dict[str, Deviation]
    fast: dict[str, Deviation]

    @property
    def failures(self) -> list[str]:
        deviations = (*self.differences.items(), *self.fast.items())
        return list(dict.fromkeys(name for name, deviation in deviations if not deviation.passed))

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        rows = [("Relative error of", "float64 against differences", "float32 against float64")]
        rows += [(name, str(self.differences.get(name, "")), str(fast)) for name, fast in self.fast.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        verdict = f"FAILED: {', '.join(self.failures)}" if self.failures else "Passed."
        return "\n".join([f"Checked on {self.description}.", *table, verdict])


def check(definition: Definition, *, target: str = "auto", threads: int = 1) -> Report:
    """Checks on random samples and randomised weights, so it needs no data."""
    chosen, batch = pipeline.choose_target(target), definition.settings.batch
    loss = definition.loss_for(None)
    network = definition.network(loss)
    fast = Probe(network, BuildOptions(batch, threads, "float32"), chosen)
    exact = Probe(network, BuildOptions(batch, threads, "float64"), chosen, replays=True)
    small = Probe(network, BuildOptions(_DIFFERENCE_SAMPLES, threads, "float64"), chosen)

    random = np.random.default_rng(0)
    count = max(batch, _DIFFERENCE_SAMPLES)
    inputs, targets = random_samples(definition, loss, count, random)
    values = _random_values(network, random)
    for probe, samples in ((fast, batch), (exact, batch), (small, _DIFFERENCE_SAMPLES)):
        probe.hold(inputs[:samples], targets[:samples])
        for variable, stored in values.items():
            probe.set(variable, stored)
    return Report(fast.engine.description, _against_differences(small, values, random), _against_float64(fast, exact))


def _random_values(network: Network, random: np.random.Generator) -> dict[Variable, Array]:
    """Initial values with noise: ones and zeros, as in a fresh batch norm, would hide a missing factor."""
    values = {}
    for variable in (*network.variables, *network.objective.variables):
        value = variable.to_stored(variable.initial(random))
        if variable.kind is Kind.TRAINABLE:
            value = value + 0.2 * (np.sqrt(np.mean(value**2)) or 0.5) * random.standard_normal(value.size)
        values[variable] = value.astype(np.float32).astype(np.float64)
    return values


def _against_differences(
    probe: Probe, values: dict[Variable, Array], random: np.random.Generator
) -> dict[str, Deviation]:
    _, gradients = probe.gradients()
    probe.record()

    def compare(variable: Variable, gradient: Array) -> Deviation:
        # Along the gradient alone a missing part would not show, and along noise alone a wrong size barely would.
        direction = _unit(_unit(gradient) + 0.75 * _unit(random.standard_normal(gradient.size)))
        for step in _STEPS:
            slope = 0.0
            for offset, weight in _STENCIL.items():
                probe.set(variable, values[variable] + offset * step * direction)
                slope += weight * probe.pinned_loss() / step
            deviation = Deviation(abs(slope - float(gradient @ direction)), _norm(gradient), 1e-7, 1e-9)
            if deviation.passed:
                break
        probe.set(variable, values[variable])
        progress.update()
        return deviation

    with bar("differences", len(gradients), " tensors", disable=None) as progress:
        return {variable.name: compare(variable, gradient) for variable, gradient in gradients.items()}


def _against_float64(fast: Probe, exact: Probe) -> dict[str, Deviation]:
    exact.replay(fast.record())
    (loss, gradients), (true_loss, true_gradients) = fast.gradients(), exact.gradients()
    # Where terms cancel, their rounding errors remain, and those go with the larger gradients around.
    floor = 1e-5 * max(map(_norm, true_gradients.values()), default=0)
    deviations = {"loss": Deviation(abs(loss - true_loss), abs(true_loss), 1e-5, 1e-7)}
    for variable, true in true_gradients.items():
        deviations[variable.name] = Deviation(_norm(gradients[variable] - true), _norm(true), 1e-4, floor)
    return deviations


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))


def _unit(values: Array) -> Array:
    return values / (_norm(values) or 1)
