"""What a model's outputs mean, by its loss and by the data that it was trained on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from convgen.api import Model
from convgen.data.inputs import Samples
from convgen.errors import Error
from convgen.layers.losses import LOSS_ACTIVATIONS
from convgen.prediction.pixel_scale import PixelScale, in_targets_units
from convgen.report.scores import Kind
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState, Task
from convgen.state.pace import Pace
from convgen.training.data_checks import input_range_warning
from convgen.training.data_spec import spec_of
from convgen.util.progress import note


class Postprocessor:
    def __init__(self, model: Model, task: Task | None = None) -> None:
        output, schema = model.definition.output, model.schema
        self.loss = loss = (task or model.state.task()).loss
        squash = LOSS_ACTIVATIONS.get(loss.name)
        self._squash = squash if squash and not output.logits(squash) else None  # what the loss added
        self.gives_probabilities = bool(squash or output.activation)
        if schema.kind == "labels" and output.shape == (1,):  # a table's column of 0 and 1; or shares, in arrays
            are_classes = squash == "sigmoid" and (schema.version == 1 or bool(schema.class_names))
            schema = replace(schema, kind="classes" if are_classes else "values", class_names=())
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
        count, stated = 2 if self.is_binary else output.channels, model.definition.settings.class_names
        if len(stated) > count and schema.kind != "values":
            raise Error(f"{len(stated)} class names are given, but the model has room for {count}")
        schema = replace(schema, class_names=stated or schema.class_names)
        self.names = schema.output_names(count)
        pixel_range = (0, 1) if self.gives_probabilities else spec_of(model.state).pixel_range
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

    def maps(self, outputs: Array, scale: PixelScale | None) -> Array:
        """As they are saved: class numbers, a picture's pixels, or else values in the targets' units."""
        scores = outputs if self.loss.takes_classes else self.scores(outputs)
        if self.kind == "mask":
            return scores.argmax(axis=1).astype(np.min_scalar_type(len(self.names)))  # type: ignore[no-any-return]
        return scale.pixels(scores) if scale else in_targets_units(scores, self.schema)


class Predictor:
    """Runs a model on chunks of samples, and checks their units."""

    def __init__(self, state: ModelState) -> None:
        self.state, self._pace, self._has_remarked = state, Pace(state.options.batch), False

    def predicted(self, chunks: Iterable[Samples]) -> Iterator[tuple[Sequence[str], Array, Array]]:
        """Names, inputs and outputs, in parts that are each a moment's work."""
        for names, inputs in chunks:
            for part in self._pace.slices(len(names)):
                if not part.start:
                    self.check_units(inputs, names[0])
                yield names[part], inputs[part], outputs_of(self.state, inputs[part], names[part].__getitem__)

    def check_units(self, inputs: Array, name: str) -> None:
        if (remark := input_range_warning(self.state, inputs, name)) and not self._has_remarked:
            note(remark)
            self._has_remarked = True


def outputs_of(state: ModelState, inputs: Array, name: Callable[[int], str]) -> Array:
    """A single sample goes in twice: the build for single samples would cost far more time than it saves."""
    is_alone = len(inputs) == 1 and state.options.batch > 1
    outputs = state.predict(np.ascontiguousarray(inputs[[0, 0]] if is_alone else inputs))[: len(inputs)]
    finite = np.isfinite(outputs).reshape(len(outputs), -1).all(axis=1)
    if not finite.all():
        culprit = name(int(finite.argmin()))
        raise Error(f"the output for {culprit} is not finite. Look for NaN or huge values in it, or in the weights")
    return outputs
