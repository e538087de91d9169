"""Before the first step: checks the settings against the data, and sets the scaling, output bias and class weights."""

from collections.abc import Callable
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convgen.data.arrays import blocks, check_sound, described, is_ignored
from convgen.data.boxes import box_counts
from convgen.data.keypoints import check_keypoints
from convgen.data.names import group_by, listed
from convgen.data.schema import Schema, sizes
from convgen.data.split import Split
from convgen.data.statistics import balanced_weights, channel_scaling, class_counts, soft_counts, target_scaling
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.language import Definition, Layer, Loss
from convgen.layers.arguments import literal
from convgen.layers.linear import whitening
from convgen.layers.loss_functions import is_in_target_units
from convgen.layers.losses import Form
from convgen.runtime.engine import Array
from convgen.state.model_spec import spec_of
from convgen.state.model_state import ModelState
from convgen.training.splits import TrainingData
from convgen.training.starting_weights import StartingWeights, settle_missing_scaling, splits_for

SAMPLES_SEEN = 16
_WHITENED_VALUES = 1 << 23  # in the patches that `whiten` learns from
_NOT_UNIT = 10  # no pixel from 0 to 1 overshoots this far
_FAR = 50  # standard deviations
_PIXEL_SPREAD = 10  # a standard deviation that values from 0 to 1 cannot have, and that bytes exceed
_FLOAT32_RATIO = 2**19  # a spread so many times below the mean has only 16 values in float32
_WITHIN_REACH = 3  # targets up to this size need no help, as fresh outputs are about 1


def first_splits(
    state: ModelState, schema: Schema, start: StartingWeights | None, load: Callable[..., TrainingData]
) -> TrainingData:
    """The checked data of a new run. `load` is `load_splits` for its data, and `start` describes loaded weights."""

    def read(known: Schema | None) -> TrainingData:
        return load(known, inputs_like=start.schema.upgraded() if start and not known else None)

    splits = splits_for(state, start, read) if start and start.may_relabel else read(schema.upgraded())
    if start and start.lacks_scaling and not state.steps:
        settle_missing_scaling(state, splits)
    train = splits.train
    for name, split in train.each_input.items():
        some, _ = split.take(slice(None, None, len(train) // SAMPLES_SEEN + 1))
        _check_fixed_scaling(state.definition.of(name), split, some)
        if state.scaling_is_settled and (
            warning := input_range_warning(state, train.schema, some, split.name(0), name)
        ):
            state.world.note(f"{warning}. `--normalize auto` learns a new scaling")
    for name, loss in splits.task.loss.by_output.items():
        _check_has_targets(state, name, train.of(name), loss)
        if loss.threshold and not state.settings.of(name).class_names:
            _check_pair_labels(train.of(name))
        if state.augmenter.geometric and loss.form is not Form.BOXES:
            _check_augmentation(state, name, train.of(name), loss)
        if loss.form is Form.VALUES:
            _check_target_precision(state, train.of(name), loss.ignore)
    return splits


def _check_has_targets(state: ModelState, output: str, train: Split, loss: Loss) -> None:
    if loss.form is Form.BOXES:
        if not box_counts(train.targets, state.definition.output.classes, train.subset).any():
            raise Error(f"{train.where} has no boxes to learn from")
    elif all(is_ignored(block, loss.ignore).all() for block in blocks(train.targets, rows=train.subset)):
        raise Error(f"{described(f'every label in {train.where}', output)} is {loss.ignore}, which the loss ignores")


def _check_pair_labels(train: Split) -> None:
    if (names := train.schema.class_names) not in ((), ("0", "1")):
        raise Error(
            f"cannot tell which of the classes {listed(names)} in {train.where} means that a pair is alike. "
            "Name that one last in a `class_names` line, or label such pairs 1 and the others 0"
        )


def _check_augmentation(state: ModelState, output: str, train: Split, loss: Loss) -> None:
    """Refuses geometric augmentation for targets that it cannot move, and that may be coordinates or angles."""
    augmenter, shape = state.augmenter, state.output_shapes[output]
    if augmenter.keypoints and augmenter.keypoints.applies_to(loss, shape):
        check_keypoints(augmenter.keypoints.units, spec_of(state, train.schema).of(SOLE), train, loss.ignore)
        return
    source = state.input_shapes[state.definition.input_for(output)]
    if augmenter.keeps_targets or augmenter.moves(shape) or not augmenter.moves(source):
        return
    if prod(shape[1:]) > 1:
        raise Error(
            f"`augment` flips, shifts, crops or turns the {sizes(source)} inputs, but cannot move the targets of a "
            f"{sizes(shape)} output with them. If those stay the same, add `augment keep_targets`"
        )
    are_labels = ((np.isin(block, (0, 1)) | is_ignored(block, loss.ignore)).all() for block in blocks(train.targets))
    if not loss.takes_classes and not all(are_labels):
        raise Error(
            f"`augment` flips, shifts, crops or turns the samples, but cannot move the values that {train.where} has "
            "as targets. If those stay the same, as an age or a count does, add `augment keep_targets`. If they are "
            "each point's x and y, add `augment keypoints`. For sizes or angles, keep only `cutout`, "
            "`brightness` and `contrast`"
        )


def _check_fixed_scaling(definition: Definition, train: Split, inputs: Array) -> None:
    """Refuses a `normalize` line for pixels from 0 to 1 on pixels from 0 to 255, and the reverse."""
    scaling = definition.settings.normalize
    if scaling.learn or len(definition.input_shape) != 3:
        return
    if max(scaling.std) < 1 and max(scaling.mean) <= 1 and inputs.std() > _PIXEL_SPREAD and inputs.min() >= 0:
        white = train.schema.image.white or 255
        mean, std = (literal([round(value * white, 4) for value in each]) for each in (scaling.mean, scaling.std))
        raise Error(
            f"`normalize` has numbers for values from 0 to 1, but the inputs in {train.where} reach {inputs.max():g}. "
            f"For pixels from 0 to {white:g}, write `normalize mean={mean} std={std}`"
        )
    if min(scaling.std) > _PIXEL_SPREAD and inputs.dtype.kind == "f" and 0 < np.abs(inputs).max() <= 1:
        raise Error(
            f"`normalize` has numbers for pixels from 0 to 255, but the inputs in {train.where} lie within 1 of 0. "
            "Multiply them by 255, or write `normalize auto`"
        )


def _check_target_precision(state: ModelState, train: Split, ignore: float | None) -> None:
    if state.precision != "float32" or train.targets.itemsize <= 4:
        return
    mean, deviation = target_scaling(train.targets, ignore, train.subset)
    if (np.abs(mean) > _FLOAT32_RATIO * deviation).any():
        raise Error(
            f"the targets in {train.where} vary too little around {np.abs(mean).max():g} for float32 to tell them "
            "apart. Subtract that from them, or write `precision float64`"
        )


def input_range_warning(state: ModelState, schema: Schema, inputs: Array, name: str, source: str = SOLE) -> str:
    """A warning for inputs far from those that the model's scaling was made for.

    Pixels from 0 to 1 in place of 0 to 255, or the reverse, are refused. `source` is the input's name.
    """
    definition, schema = state.definition.of(source), schema.of(source)
    if definition.rate:  # a recording may be of any loudness
        check_sound(inputs, f"inputs such as {name}")
        return ""
    mean, deviation = (each.ravel() for each in state.read([definition.input_mean, definition.input_std]).values())
    values = inputs[:SAMPLES_SEEN].reshape(-1, len(mean), inputs[0].size // len(mean))
    ends = np.stack([values.min(axis=2), values.max(axis=2)]).astype(float)  # of each sample's channels
    are_bytes = ends.min() >= 0 and _NOT_UNIT < ends.max() <= 255 and (values == values.round()).all()
    takes_unit_pixels = (definition.settings.image.white or schema.image.white) == 1 and max(*mean, *deviation) <= 1
    if are_bytes and takes_unit_pixels and inputs.ndim == 4:
        problem = f"the model takes pixels from 0 to 1, but inputs such as {name} reach {values.max():g}"
        raise Error(f"{problem}. Divide arrays by 255")
    if (deviation == 1).all():  # the scaling says nothing of the data's spread
        return ""
    is_far = np.median(np.abs(ends - mean).max(axis=0) / deviation) >= _FAR
    is_small = inputs.dtype.kind == "f" and 0 < np.abs(ends).max() <= 1 and deviation.min() > _PIXEL_SPREAD
    if not is_far and not is_small:
        return ""
    message = (
        f"inputs such as {name} run from {values.min():.4g} to {values.max():.4g}, but the training data's lay around "
        f"{mean.mean():.4g}, give or take {deviation.mean():.4g}. Inputs must be in the training data's own units"
    )

    def were_pixels(white: float) -> bool:
        """No values from 0 to `white` have a larger variance. The slack is for rounded figures."""
        fits = (mean > white / 50) & (deviation**2 <= 1.1 * mean * (white - mean))
        return len(definition.input_shape) == 3 and bool(fits.all())

    if is_small and were_pixels(255) and (values != values.round()).any():
        raise Error(f"{message}. Scale the pixels so that black is 0 and white is 255")
    if is_far and were_pixels(1) and are_bytes:
        raise Error(f"{message}. If white was 1 there, divide arrays by 255, and for image files write `image white=1`")
    return message


def learn_scaling(state: ModelState, train: Split) -> None:
    definition = state.definition
    learnt = [name for name in definition.inputs if state.settings.of(name).normalize.learn]
    if learnt and not state.steps and not state.scaling_is_settled:
        for names in group_by(learnt, lambda name: _first_weights(definition, name)).values():
            means, deviations = np.swapaxes(
                [channel_scaling(train.of(name).inputs, train.subset) for name in names], 0, 1
            )
            scaling = (
                means.mean(axis=0),
                np.hypot.reduce([*deviations, *means - means.mean(axis=0)]) / len(names) ** 0.5,
            )
            for name in names:
                state.write(dict(zip(definition.inputs[name].variables, scaling, strict=True)))
        for name, split in train.each_output.items():
            if split.schema.kind in ("values", "image", "input") and not state.has_given_weights:
                _start_near_targets(state, name, split)
    if not (state.steps or state.scaling_is_settled or state.has_given_weights):
        sources = {layer.name: name for name, layer in definition.inputs.items()}
        for layer in (layer for layer in definition.layers if layer.kind == "whiten" and layer.variables):
            source = sources.get(layer.inputs[0], SOLE)
            _whiten(state, definition.of(source), layer, train.of(source))
    state.settle_scaling()


def _first_weights(definition: Definition, source: str) -> object:
    """The same for inputs that a shared block takes, which must be scaled alike to be compared."""
    reached = {(start := definition.inputs[source]).name}
    for layer in definition.layers:
        if layer.inputs and reached.issuperset(layer.inputs):
            if layer.variables or layer.owner:
                return layer.owner or layer.name, start.shape[0]
            reached.add(layer.name)
    return source


def _whiten(state: ModelState, definition: Definition, layer: Layer, train: Split) -> None:
    """Sets the layer's filters from patches of the scaled inputs."""
    weight = layer.variables[0]
    kernel, axes = weight.shape[2:], tuple(range(2, len(weight.shape)))
    if any(np.greater(kernel, definition.input_shape[1:])):
        raise Error(f"the kernel of {layer.name} is larger than the input, which so has no patches to whiten")
    mean, std = (
        each.reshape(-1, *[1] * len(axes))
        for each in state.read([definition.input_mean, definition.input_std]).values()
    )
    count = max(1, _WHITENED_VALUES // (prod(definition.input_shape) * prod(kernel)))
    inputs, _ = train.take(np.unique(np.linspace(0, len(train) - 1, count).astype(int)))
    windows = sliding_window_view((inputs - mean.astype(float)) / std, kernel, axes)
    patches = np.moveaxis(windows, 1, len(axes) + 1).reshape(-1, prod(weight.shape[1:]))
    state.write({weight: whitening(patches.T @ patches / len(patches), layer.arguments["eps"]).reshape(weight.shape)})


def initialize_from(state: ModelState, splits: TrainingData) -> float | None:
    """Sets the scaling and the class weights. Gives the loss of a classifier that only guesses."""
    learn_scaling(state, splits.train)
    losses = splits.task.loss.by_output.items()
    return {name: _weigh_classes(state, name, loss, splits.train.of(name)) for name, loss in losses}.get(SOLE)


def _weigh_classes(state: ModelState, output: str, loss: Loss, train: Split) -> float | None:
    """Sets `weights=balanced`. Gives the loss of guessing, for a plain or balanced cross-entropy."""
    if loss.name != "cross_entropy" and not loss.class_weights:
        return None
    if loss.form is Form.PROBABILITIES:
        counts = soft_counts(train.targets, train.subset)
    else:
        counts = class_counts(train.targets, state.output_shapes[output][0], loss.ignore, train.subset)
    if loss.class_weights:
        weights = balanced_weights(counts)
        state.write({loss.class_weights: weights})
        counts = counts * weights
    if loss.name != "cross_entropy" or isinstance(loss.arguments["weights"], tuple):
        return None
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))


def _start_near_targets(state: ModelState, output: str, train: Split) -> None:
    """Starts the last layer at the targets' mean and spread. Reaching large targets would take millions of steps."""
    layers = state.definition.layers_by_name
    last, factor = layers[state.definition.outputs[output].name], 1.0
    if last.kind == "scale" and last.arguments["factor"]:
        last, factor = layers[last.inputs[0]], last.arguments["factor"]
    own = [each for each in last.variables if each in state.trainable]
    if last.kind not in ("dense", "conv") or len(own) != 2:
        return
    loss = state.definition.loss_of(output, False)
    (weight, bias), (mean, deviation) = own, target_scaling(train.targets, loss.ignore, train.subset)
    if max(np.abs(mean).max(), deviation.max()) <= _WITHIN_REACH * abs(factor):
        return
    typical = max((mean + np.copysign(deviation, mean)).tolist(), key=abs)
    if (formula := loss.arguments.get("formula")) and not is_in_target_units(formula, typical):
        return
    state.write({bias: mean / factor})
    if deviation.max() <= _WITHIN_REACH * abs(factor) or state.settings.optimizer.name == "sgd":
        return  # SGD's steps grow with the error
    if state.trainable[0] is weight:
        state.world.note(f"the targets vary widely. End the model in `scale {deviation.max():.0f}` to learn them")
    else:  # scaled by the targets' spread, so that the earlier layers can stay near 1
        by_output = np.abs(deviation / factor).reshape(-1, *[1] * (len(weight.shape) - 1))
        state.write({weight: state.read([weight])[weight.name] * by_output})
