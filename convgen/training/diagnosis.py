"""Finds the first layer that went wrong when a run diverges.

By then the weights are ruined, so the steps since the last checkpoint are taken again, to the same bits.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from convgen.data.dataset import Split
from convgen.runs.weights import first_broken
from convgen.runtime.engine import Array
from convgen.state.inspection import layer_outputs
from convgen.state.model_state import Learner, Task
from convgen.training.preparation import Material
from convgen.training.stepping import Stepper
from convgen.util.progress import bar

Steps = tuple[Array, Array]  # sample numbers, and a rate for each batch of them
_STEPS_EXAMINED = 2  # a gradient or an update that overflows shows only in the next step's loss


def training_fault(
    learner: Learner, material: Material, stepper: Stepper, taken: Sequence[Steps], progress: bool
) -> str:
    """The learner must be as it was before the steps `taken`, the last of which showed the fault."""
    batch, team = learner.settings.batch, learner.team
    steps = [(samples[n * batch :][:batch], rates[n : n + 1]) for samples, rates in taken for n in range(len(rates))]
    total = sum(len(samples) for samples, _ in steps)
    with bar("tracing the divergence", total, disable=not progress) as shown:
        for number, (samples, rate) in enumerate(steps):
            if number >= len(steps) - _STEPS_EXAMINED and (
                fault := team.from_leader(partial(_fault_in_step, learner, material, samples))
            ):
                return fault
            stepper.run(samples, rate)
            shown.update(len(samples))
    return _broken_weights(learner)


def validation_fault(learner: Learner, task: Task, split: Split) -> str:
    for start in range(0, len(split), learner.options.batch):
        part = split.part(slice(start, start + learner.options.batch))
        if np.isnan(learner.evaluate(task, part).loss):
            outputs = layer_outputs(learner, part.take(slice(None))[0])
            return _broken_output(learner, outputs) or _overflow_in_loss(learner, outputs)
    return ""


def _fault_in_step(learner: Learner, material: Material, samples: Array) -> str:
    inputs, targets = material.train.take(samples)
    if fault := _broken_weights(learner):
        return fault
    loss, gradients = learner.gradients(material.task, inputs, targets)
    last_first = first_broken(reversed(gradients.items()))
    if np.isfinite(loss) and not last_first:
        return ""
    outputs = layer_outputs(learner, inputs, training=True)
    if fault := _broken_output(learner, outputs):
        return fault
    if not np.isfinite(loss):
        return _overflow_in_loss(learner, outputs)
    return f"The first to go wrong was the gradient of {_located(learner, last_first)}"


def _broken_weights(learner: Learner) -> str:
    name = first_broken(learner.read(learner.saved_variables).items())
    return name and f"The first to go wrong was the update of {_located(learner, name)}"


def _broken_output(learner: Learner, outputs: Mapping[str, Array]) -> str:
    name = first_broken(outputs.items())
    return name and f"The first to go wrong was the output of {_located(learner, name)}"


def _overflow_in_loss(learner: Learner, outputs: Mapping[str, Array]) -> str:
    name = max(outputs, key=lambda name: float(np.abs(outputs[name]).max()))
    return (
        f"The loss itself overflowed: the output of {_located(learner, name)} reached {np.abs(outputs[name]).max():.2g}"
    )


def _located(learner: Learner, name: str) -> str:
    """A layer or one of its variables."""
    layers = learner.definition.layers
    layer = next(each for each in layers if name in (each.name, *(variable.name for variable in each.variables)))
    return f"{name} (line {layer.span.line})"
