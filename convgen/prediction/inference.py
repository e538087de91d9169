"""Runs a model on samples, and interprets its outputs by its loss and its training data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from convgen.api import Model
from convgen.data.arrays import is_ignored, rows_of
from convgen.data.inputs import Samples
from convgen.errors import Error
from convgen.graph.named import SOLE, Named, by_name, first, for_each
from convgen.layers.losses import Form
from convgen.report.scores import OutputKind
from convgen.runtime.engine import Array
from convgen.state.model_spec import spec_of
from convgen.state.model_state import ModelState, Task
from convgen.state.time_slicer import TimeSlicer
from convgen.training.initialization import input_range_warning
from convgen.util.progress import note


def view_of(model: Model, output: str) -> Model:
    """The model with only this output and its input, to interpret results by. It has no weights, and is never run."""
    state = model.state
    if not state.definition.has_several:
        return model
    view = ModelState(state.definition.of(output), "cpu", 1)
    is_trained = output in state.task().by_output
    view.set_class_labels(by_name(state.class_labels).get(output) if is_trained else False)
    view.ignore_void(model.schema.of(output).mask.ignore)
    return Model(view, replace(model.provenance, schema=model.schema.of(output)))


class Postprocessor:
    def __init__(self, model: Model, task: Task | None = None) -> None:
        output, schema = model.definition.output, model.schema
        self.loss = loss = (task or model.state.task()).loss
        activation = loss.activation
        self._activation = activation if activation and not output.logits(activation) else None  # the loss's own
        self.gives_probabilities = bool(activation or output.activation)
        if loss.threshold:  # a distance is no score of the two labels
            schema = replace(schema, kind="values", class_names=(), label_columns=("distance",))
        if schema.kind == "labels" and output.shape == (1,):  # a table's 0/1 column, or fractions in arrays
            are_classes = activation == "sigmoid" and (schema.version == 1 or bool(schema.class_names))
            schema = replace(schema, kind="classes" if are_classes else "values", class_names=())
        if schema.kind in ("classes", "mask"):
            is_binary = activation == "sigmoid" or schema.kind == "mask" or len(schema.class_names) == 2
        else:
            is_binary = activation == "sigmoid" and schema.kind is None and not output.spatial
        self.is_binary = is_binary and output.channels == 1
        self.kind: OutputKind
        if output.detector:
            self.kind = "boxes"
        elif loss.takes_classes or self.is_binary:
            self.kind = "mask" if output.spatial else "classes"
        elif schema.kind == "labels" or (activation and schema.kind in (None, "mask")):
            self.kind = "labels"
        else:
            self.kind = "map" if output.spatial else "values"
        count, stated = 2 if self.is_binary else output.classes, model.definition.settings.class_names
        if len(stated) > count and schema.kind != "values":
            raise Error(f"{len(stated)} class names are given, but the model has room for {count}")
        schema = replace(schema, class_names=stated or schema.class_names)
        self.names = schema.output_names(count)
        pixel_range = (0, 1) if self.gives_probabilities else spec_of(model.state).pixel_range
        self.schema = replace(schema, pixel_range=pixel_range)  # for drawing scores

    def for_one_pixel(self) -> "Postprocessor":
        """For the columns of a map, each as a sample of its own."""
        own = copy(self)
        own.kind = "classes" if self.kind == "mask" else "values" if self.kind == "map" else self.kind
        return own

    def scores(self, outputs: Array) -> Array:
        """Turns the last layer's outputs into values in the targets' units, or a probability for each of `names`."""
        if self._activation == "softmax":
            exps = np.exp(outputs - outputs.max(axis=1, keepdims=True))
            outputs = exps / exps.sum(axis=1, keepdims=True)
        elif self._activation == "sigmoid":
            outputs = np.exp(-np.logaddexp(0, -outputs))
        return np.concatenate([1 - outputs, outputs], axis=1) if self.is_binary else outputs

    def targets(self, targets: Array) -> Array:
        """As the scorers take them: the likeliest class for soft ones, and ignored values as they are."""
        if self.loss.form is Form.PROBABILITIES:
            return targets.argmax(axis=1)  # type: ignore[no-any-return]
        if self.is_binary and self.loss.ignore is not None:
            return np.where(is_ignored(targets, self.loss.ignore), targets, targets > 0.5)
        return targets > 0.5 if self.is_binary else targets


class Predictor:
    """Runs a model on chunks of samples, and checks their units."""

    def __init__(self, model: Model) -> None:
        self.model, self._slicer, self._has_warned = model, TimeSlicer(model.state.options.batch), False

    def predicted(self, chunks: Iterable[Samples]) -> Iterator[tuple[Sequence[str], Array, Array]]:
        """Yields names, inputs and outputs, in slices that are small enough for a smooth progress bar."""
        return ((names, first(inputs), outputs[SOLE]) for names, inputs, outputs in self.all_outputs(chunks))

    def all_outputs(
        self, chunks: Iterable[tuple[Sequence[str], Named[Array]]]
    ) -> Iterator[tuple[Sequence[str], Named[Array], dict[str, Array]]]:
        """As `predicted`, for any number of inputs and outputs."""
        for names, inputs in chunks:
            for rows in self._slicer.slices(len(names)):
                if not rows.start:
                    self.check_units(inputs, names[0])
                some = rows_of(inputs, rows)
                yield names[rows], some, outputs_of(self.model.state, some, names[rows].__getitem__)

    def check_units(self, inputs: Named[Array], name: str) -> None:
        if (warning := units_warning(self.model, inputs, name)) and not self._has_warned:
            note(warning)
            self._has_warned = True


def units_warning(model: Model, inputs: Named[Array], name: str) -> str:
    """`input_range_warning` for the first input that has one."""
    warnings = [
        input_range_warning(model.state, model.schema, each, name, source) for source, each in by_name(inputs).items()
    ]
    return next(filter(None, warnings), "")


def outputs_of(state: ModelState, inputs: Named[Array], name: Callable[[int], str]) -> dict[str, Array]:
    """A single sample is duplicated, as building the single-sample library would take far longer than it saves."""
    count = len(first(inputs))
    given = rows_of(inputs, [0, 0]) if count == 1 and state.options.batch > 1 else inputs
    outputs = {output: each[:count] for output, each in state.outputs(for_each(np.ascontiguousarray, given)).items()}
    for values in outputs.values():
        if not (finite := np.isfinite(values).reshape(count, -1).all(axis=1)).all():
            culprit = name(int(finite.argmin()))
            raise Error(f"the output for {culprit} is not finite. Look for NaN or huge values in it, or in the weights")
    return outputs
