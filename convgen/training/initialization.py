"""What is set from the training data before the first step: input scaling, output bias and class weights."""

import numpy as np

from convgen.data.split import Split
from convgen.data.statistics import balanced_weights, channel_scaling, class_counts
from convgen.errors import Error
from convgen.state.model_state import ModelState
from convgen.training.splits import TrainingData

_WITHIN_REACH = 3  # targets up to this size need no help, as fresh outputs are about 1


def learn_scaling(state: ModelState, train: Split) -> None:
    definition = state.definition
    if state.settings.normalize.learn and not state.steps and not state.scaling_is_settled:
        mean, deviation = channel_scaling(train.inputs, train.subset)
        state.write({definition.input_mean: mean, definition.input_std: deviation})
        if train.schema.kind in ("values", "image", "input") and not state.has_given_weights:
            _start_near_targets(state, train)
    state.settle_scaling()


def initialize_from(state: ModelState, splits: TrainingData) -> float | None:
    """Sets the scaling and the class weights. Gives the loss of a classifier that only guesses."""
    definition, train, loss = state.definition, splits.train, splits.task.loss
    learn_scaling(state, train)
    if loss.name != "cross_entropy":
        return None
    counts = class_counts(train.targets, definition.output_shape[0], loss.ignore, train.subset)
    if not counts.any():
        raise Error(f"every label in {train.origin} is {loss.ignore}, which the loss ignores")
    if loss.class_weights:
        weights = balanced_weights(counts)
        state.write({loss.class_weights: weights})
        counts = counts * weights
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))


def _start_near_targets(state: ModelState, train: Split) -> None:
    """Starts the last layer at the targets' mean and spread. Reaching large targets would take millions of steps."""
    layers = {layer.name: layer for layer in state.definition.layers}
    last, factor = layers[state.definition.output.name], 1.0
    if last.kind == "scale" and last.arguments["factor"]:
        last, factor = layers[last.inputs[0]], last.arguments["factor"]
    own = [each for each in last.variables if each in state.trainable]
    if last.kind not in ("dense", "conv") or len(own) != 2:
        return
    (weight, bias), (mean, deviation) = own, channel_scaling(train.targets, train.subset)
    if max(np.abs(mean).max(), deviation.max()) <= _WITHIN_REACH * abs(factor):
        return
    state.write({bias: mean / factor})
    if deviation.max() <= _WITHIN_REACH * abs(factor) or state.settings.optimizer.name == "sgd":
        return  # SGD's steps grow with the error
    if state.trainable[0] is weight:
        state.world.note(f"the targets vary widely. End the model in `scale {deviation.max():.0f}` to learn them")
    else:  # scaled by the targets' spread, so that the earlier layers can stay near 1
        by_output = np.abs(deviation / factor).reshape(-1, *[1] * (len(weight.shape) - 1))
        state.write({weight: state.read([weight])[weight.name] * by_output})
