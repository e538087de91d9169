"""What a model's outputs mean, by its loss and by the data that it was trained on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convgen.data.images.framing import MODES
from convgen.data.inputs import read_inputs
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.layers.losses import SQUASHES
from convgen.model import Model
from convgen.progress import note
from convgen.report.scores import Kind
from convgen.runtime.engine import Array
from convgen.training.learner import Learner, Task
from convgen.training.pace import Pace
from convgen.training.preparation import needs_of

SAMPLES_SEEN = 16
_FAR = 50  # standard deviations
_PIXEL_SPREAD = 10  # a standard deviation that values from 0 to 1 are far too small for


class Readout:
    def __init__(self, model: Model, task: Task | None = None) -> None:
        output, schema = model.definition.output, model.schema
        self.loss = loss = (task or model.learner.task()).loss
        squash = SQUASHES.get(loss.name)
        self._squash = squash if squash and not output.logits(squash) else None  # what the loss added
        self.gives_probabilities = bool(squash or output.squashed)
        if schema.kind in ("classes", "mask"):
            is_yes_or_no = squash == "sigmoid" or schema.kind == "mask" or len(schema.class_names) == 2
        else:
            is_yes_or_no = squash == "sigmoid" and schema.kind is None and not output.spatial
        self.is_binary = is_yes_or_no and output.channels == 1
        self.kind: Kind
        if loss.takes_classes or self.is_binary:
            self.kind = "mask" if output.spatial else "classes"
        elif schema.kind == "labels" or (squash and schema.kind in (None, "mask")):
            self.kind = "labels"
        else:
            self.kind = "map" if output.spatial else "values"
        self.names = schema.output_names(2 if self.is_binary else output.channels)
        self._shape = output.shape
        pixel_range = (0, 1) if self.gives_probabilities else needs_of(model.learner).pixel_range
        self.schema = replace(schema, pixel_range=pixel_range)  # for drawing scores

    def scores(self, outputs: Array) -> Array:
        """In the targets' units, or as a probability for each of `names`, from the last layer's outputs."""
        if self._squash == "softmax":
            powers = np.exp(outputs - outputs.max(axis=1, keepdims=True))
            outputs = powers / powers.sum(axis=1, keepdims=True)
        elif self._squash == "sigmoid":
            outputs = np.exp(-np.logaddexp(0, -outputs))
        return np.concatenate([1 - outputs, outputs], axis=1) if self.is_binary else outputs

    def targets(self, targets: Array) -> Array:
        return targets > 0.5 if self.is_binary else targets

    def is_drawn(self, from_pixels: bool) -> bool:
        """Whether an output is an image. Values in unknown units are not, as an image would clip them."""
        (channels, *size), kind = self._shape, self.schema.kind
        if len(size) != 2 or self.kind == "mask":
            return len(size) == 2
        if kind == "values" or channels not in (MODES if kind in ("image", "input") else (1, 3)):
            return False
        return from_pixels or kind == "image" or self.schema.pixel_range != Schema.pixel_range

    def maps(self, outputs: Array, is_drawn: bool) -> Array:
        """As they are saved: class numbers, a picture's bytes, or else the scores."""
        scores = outputs if self.loss.takes_classes else self.scores(outputs)
        if self.kind == "mask":
            return scores.argmax(axis=1).astype(np.min_scalar_type(len(self.names)))  # type: ignore[no-any-return]
        if not is_drawn:
            return scores
        from convgen.data.images.files import as_bytes

        return as_bytes(scores, self.schema.pixel_range)


def predicted(model: Model, files: Sequence[Path]) -> Iterator[tuple[Sequence[str], Array, Array]]:
    """Chunks of names, inputs and outputs, each a moment's work."""
    learner, pace, is_empty = model.learner, Pace(model.learner.options.batch), True
    schema = model.schema if model.schema.kind else replace(model.schema, resize=needs_of(learner).resize)
    for names, inputs in read_inputs(files, learner.input_shape, schema):
        for part in pace.slices(len(names)):
            if is_empty and (remark := unlike_training(learner, inputs, names[0])):
                note(remark)
            is_empty = False
            yield names[part], inputs[part], outputs_of(learner, inputs[part], names[part].__getitem__)
    if is_empty:
        raise Error(f"{files[0]} holds no samples")


def unlike_training(learner: Learner, inputs: Array, name: str) -> str:
    """A remark on inputs that seem to be in other units than those that the model's scaling was made for."""
    definition = learner.definition
    mean, deviation = (each.ravel() for each in learner.read([definition.input_mean, definition.input_std]).values())
    if not mean.any() and (deviation == 1).all():
        return ""
    values = inputs[:SAMPLES_SEEN].reshape(-1, len(mean), inputs[0].size // len(mean)).astype(float)
    distance = np.median(np.abs(values - mean[:, None]).max(axis=2) / deviation)
    are_shares = inputs.dtype.kind == "f" and 0 < np.abs(values).max() <= 1
    if distance < _FAR and not (are_shares and deviation.min() > _PIXEL_SPREAD):
        return ""
    return (
        f"inputs such as {name} run from {values.min():.4g} to {values.max():.4g}, but the training data's lay around "
        f"{mean.mean():.4g}, give or take {deviation.mean():.4g}. Inputs must be in the training data's own units"
    )


def outputs_of(learner: Learner, inputs: Array, name: Callable[[int], str]) -> Array:
    """A single sample goes in twice: the build for single samples would cost far more time than it saves."""
    is_alone = len(inputs) == 1 and learner.options.batch > 1
    outputs = learner.predict(np.repeat(inputs, 2, axis=0))[:1] if is_alone else learner.predict(inputs)
    finite = np.isfinite(outputs).reshape(len(outputs), -1).all(axis=1)
    if not finite.all():
        culprit = name(int(finite.argmin()))
        raise Error(f"the output for {culprit} is not finite. Look for NaN or huge values in it, or in the weights")
    return outputs
