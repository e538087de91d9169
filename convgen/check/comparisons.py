"""Compares the derived gradients with finite differences, and the fast builds with the CPU's float64."""

from dataclasses import dataclass

import numpy as np

from convgen import pipeline
from convgen.check.probe import Probe
from convgen.data.boxes import random_boxes
from convgen.graph.named import array_name
from convgen.graph.network import PARTNER, Array, Kind, Network, Variable
from convgen.language import Definition, Loss
from convgen.runtime.engine import ROUNDED_PRODUCTS, BuildOptions, Products
from convgen.util.progress import bar

_DIFFERENCE_SAMPLES = 4
_STEPS = (2.0**-10, 2.0**-13, 2.0**-16)  # a smaller one is tried where the loss curves too sharply for the last
_STENCIL = {-2: 1 / 12, -1: -8 / 12, 1: 8 / 12, 2: -1 / 12}
_ROUNDOFF: dict[Products, float] = {"tf32": 1.28 * 2**-11, "bfloat16": 2**-8}  # the most relative error in a factor
_ROUNDING_TRIALS = 4
_ROUNDING_MARGIN = 4  # activations and gradients are rounded too, but the trials disturb only weights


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
    """Deviations are keyed by parameter. `fast` has those of each build, by its name, with the loss's."""

    description: str
    differences: dict[str, Deviation]
    fast: dict[str, dict[str, Deviation]]

    @property
    def failures(self) -> list[str]:
        deviations = (each for column in (self.differences, *self.fast.values()) for each in column.items())
        return list(dict.fromkeys(name for name, deviation in deviations if not deviation.passed))

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        columns = {"float64 against differences": self.differences}
        columns |= {f"{build} against CPU float64": deviations for build, deviations in self.fast.items()}
        rows = [("Relative error of", *columns)]
        rows += [(name, *(str(each.get(name, "")) for each in columns.values())) for name in self.fast["float32"]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        verdict = f"FAILED: {', '.join(self.failures)}" if self.failures else "Passed."
        return "\n".join([f"Checked on {self.description}.", *table, verdict])


def check(definition: Definition, *, target: str = "auto", threads: int = 1) -> Report:
    """Checks on random samples and randomised weights, so it needs no data."""
    chosen, batch = pipeline.choose_target(target), definition.settings.batch
    loss = definition.loss_for(None)
    network = definition.network(loss)
    fast = {"float32": Probe(network, BuildOptions(batch, threads), chosen)}
    products = ROUNDED_PRODUCTS.get(definition.settings.precision)
    if products and (chosen == "cuda" or products == "bfloat16"):
        # This probe replays, as rounding could flip a ReLU between the recording and the gradients.
        fast[products] = Probe(network, BuildOptions(batch, threads, products=products), chosen, replays=True)
    exact = Probe(network, BuildOptions(batch, threads, "float64"), "cpu", replays=True)
    small = Probe(network, BuildOptions(_DIFFERENCE_SAMPLES, threads, "float64"), chosen)

    random = np.random.default_rng(0)
    samples = random_samples(definition, loss, max(batch, _DIFFERENCE_SAMPLES), random)
    values = _random_values(network, random)
    for probe in (*fast.values(), exact, small):
        probe.load(samples, values)
    differences = _against_differences(small, random)
    against_float64 = {build: _against_float64(probe, exact, random) for build, probe in fast.items()}
    return Report([*fast.values()][-1].engine.description, differences, against_float64)


def _random_values(network: Network, random: np.random.Generator) -> dict[Variable, Array]:
    """Initial values with noise: ones and zeros, as in a fresh batch norm, would hide a missing factor."""
    values = {}
    for variable in (*network.variables, *network.objective.variables):
        value = variable.to_stored(variable.initial(random))
        if variable.kind is Kind.TRAINABLE:
            value = value + 0.2 * (np.sqrt(np.mean(value**2)) or 0.5) * random.standard_normal(value.size)
        values[variable] = value.astype(np.float32).astype(np.float64)
    return values


def _against_differences(probe: Probe, random: np.random.Generator) -> dict[str, Deviation]:
    gradients, deviations = probe.results(), {}
    probe.record()
    with bar("differences", len(probe.trainable), " tensors", disable=None) as progress:
        for variable in probe.trainable:
            gradient = gradients[variable.name]
            # The gradient's own direction would hide a missing component, and a random one a wrong magnitude.
            direction = _unit(_unit(gradient) + 0.75 * _unit(random.standard_normal(gradient.size)))
            for step in _STEPS:
                slope = 0.0
                for offset, weight in _STENCIL.items():
                    probe.move({variable: offset * step * direction})
                    slope += weight * probe.loss_from("replayed_loss") / step
                deviations[variable.name] = Deviation(
                    abs(slope - float(gradient @ direction)), _norm(gradient), 1e-7, 1e-9
                )
                if deviations[variable.name].passed:
                    break
            probe.move({variable: 0})
            progress.update()
    return deviations


def _against_float64(fast: Probe, exact: Probe, random: np.random.Generator) -> dict[str, Deviation]:
    exact.replay(fast.record())
    found, true = fast.results(), exact.results()
    roundoff = _ROUNDOFF.get(fast.options.products, 0)
    sensitivity = _rounding_sensitivity(exact, roundoff, random) if roundoff else dict.fromkeys(true, 0.0)
    # Where terms cancel, their rounding errors remain, and scale with the largest gradient.
    floor = max(1e-5, roundoff) * max((_norm(true[variable.name]) for variable in exact.trainable), default=0)
    deviations = {}
    for name, value in true.items():
        relative, absolute = (1e-5, 1e-7) if name == "loss" else (1e-4, floor)
        relative += 2 * roundoff + _ROUNDING_MARGIN * sensitivity[name] / (_norm(value) or 1)
        deviations[name] = Deviation(_norm(found[name] - value), _norm(value), relative, absolute)
    return deviations


def _rounding_sensitivity(exact: Probe, roundoff: float, random: np.random.Generator) -> dict[str, float]:
    """How far errors of this size in the weights move each result. Depth can magnify them a thousandfold."""
    true, weights, trials = exact.results(), {each: exact.values[each] for each in exact.trainable}, []
    for _ in range(_ROUNDING_TRIALS):
        exact.move({each: value * random.uniform(-roundoff, roundoff, value.size) for each, value in weights.items()})
        trials.append({name: _norm(value - true[name]) for name, value in exact.results().items()})
    exact.move(dict.fromkeys(weights, 0))
    return {name: max(trial[name] for trial in trials) for name in true}


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))


def _unit(values: Array) -> Array:
    return values / (_norm(values) or 1)


def random_samples(definition: Definition, loss: Loss, count: int, random: np.random.Generator) -> dict[str, Array]:
    """Stand-in data, for commands that run a network but need no data set."""
    inputs = {
        name: random.standard_normal((count, *shape), np.float32) for name, shape in definition.input_shapes.items()
    }
    targets: dict[str, Array] = {}
    for name, part in loss.by_output.items():
        classes, shape = definition.output_shapes[name][0], (count, *part.target_shape)
        drawn = random.integers(classes, size=shape) if part.takes_classes else random.random(shape, np.float32)
        drawn = random_boxes(definition.detector, count, random) if definition.detector else drawn
        targets[array_name("targets", name)] = drawn
    arrays = {array_name("inputs", name): each for name, each in inputs.items()} | targets
    return arrays | {PARTNER + name: each for name, each in arrays.items() if definition.augmenter().mixers}
