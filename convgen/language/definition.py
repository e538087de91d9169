"""A model file as the rest of convgen sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import nan
from pathlib import Path
from typing import TypeVar

from convgen.errors import Error
from convgen.graph.named import SOLE, Named, metric_name, with_array_names
from convgen.graph.network import EXTRA_METRICS, Kind, Network, Variable
from convgen.graph.primitives import Input
from convgen.graph.tensor import Origin, Tensor, ancestry
from convgen.language.expansion import Layer
from convgen.language.settings import Settings, main_shape
from convgen.language.source import printable
from convgen.layers import LOSSES
from convgen.layers.augmenter import AugmentedInput, Augmenter, InputScaling, augmented, augmenter_for
from convgen.layers.boxes import Detector
from convgen.layers.context import LayerContext, Value
from convgen.layers.losses import Form, Loss, LossChoice, default_loss, looks_like_classifier, weighted_sum

_FOR_MASKS = ("cross_entropy", "focal", "dice")  # the losses that leave out a mask's unlabelled pixels
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Definition:
    """What speaks of *the* input or output raises an `Error` if there are several. `of` gives a view with one."""

    path: Path
    text: str = field(repr=False)
    layers: tuple[Layer, ...] = field(repr=False)
    inputs: Mapping[str, Layer] = field(repr=False)  # by name; see `graph.named`
    outputs: Mapping[str, Value]  # with no `output` line, the last layer's, unless a `from` follows it
    settings: Settings
    auto_lets: tuple[str, ...] = ()  # those that say `auto(N)`, and are not overridden
    input_label: str = ""  # what the file calls a sole input...
    output_label: str = ""  # ...and a sole output

    @property
    def name(self) -> str:
        """Safe to use in the names of folders and files."""
        return printable(self.path.stem).strip(".") or "model"

    @cached_property
    def layers_by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def input(self) -> Layer:
        return self._sole(self.inputs, "input")

    @cached_property
    def output(self) -> Value:
        return self._sole(self.outputs, "output")

    def _sole(self, side: Mapping[str, _Value], word: str) -> _Value:
        if SOLE not in side:
            raise Error(f"this takes a model with one {word}, but {self.name} has several: {', '.join(side)}")
        return side[SOLE]

    @cached_property
    def detector(self) -> Detector | None:
        """A detector has no other output."""
        return next(iter(self.outputs.values())).detector

    def with_room(self, boxes: int) -> "Definition":
        """A detector whose loss takes so many boxes for each sample."""
        assert self.detector
        return replace(self, outputs={SOLE: replace(self.output, detector=replace(self.detector, room=boxes))})

    @property
    def has_several(self) -> bool:
        """Whether it has several inputs or several outputs."""
        return SOLE not in self.inputs or SOLE not in self.outputs

    def of(self, name: str) -> "Definition":
        """A view with one input and one output, for reading and interpreting the data of that name.

        An output goes with `input_for` it, and an input with the first output. The empty name means the first output.
        """
        if not self.has_several:
            return self
        output = name if name in self.outputs else next(iter(self.outputs))
        source = name if name and name in self.inputs else self.input_for(output)
        settings = self.settings.of(source, output)
        settings = replace(settings, loss=settings.loss and settings.loss.of(output), on=())
        if settings.loss:
            terms = [replace(term, on=SOLE) for term in settings.loss.terms]
            settings = replace(settings, loss=replace(terms[0], others=tuple(terms[1:])))
        return replace(
            self, inputs={SOLE: self.inputs[source]}, outputs={SOLE: self.outputs[output]}, settings=settings
        )

    def input_for(self, output: str) -> str:
        """The input that a map lies on: the first with as many axes. For other outputs, the one with the most."""
        rank = len(self.outputs[output].shape)
        return max(self.inputs, key=lambda name: (len(shape := self.inputs[name].shape) == rank > 1, len(shape)))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.input.shape

    @property
    def rate(self) -> int | None:
        """Of a sole input that is sound."""
        first, *others = self.inputs.values()
        return None if others else first.output.rate

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.output.shape

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: layer.shape for name, layer in self.inputs.items()}

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.outputs.items()}

    @property
    def output_tensors(self) -> dict[str, Tensor]:
        """By the names of their arrays."""
        return with_array_names("output", {name: value.tensor for name, value in self.outputs.items()})

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(variable for layer in self.layers for variable in layer.variables)

    @property
    def input_mean(self) -> Variable:
        return self.input.variables[0]

    @property
    def input_std(self) -> Variable:
        return self.input.variables[1]

    @property
    def scaling(self) -> tuple[Variable, ...]:
        """The mean and the standard deviation of each input."""
        return tuple(variable for layer in self.inputs.values() for variable in layer.variables)

    @property
    def fixed_scaling(self) -> tuple[Variable, ...]:
        """Those of `scaling` that `normalize` gives, and training does not learn."""
        fixed = (layer for name, layer in self.inputs.items() if not self.settings.of(name).normalize.learn)
        return tuple(variable for layer in fixed for variable in layer.variables)

    @property
    def scores_layer(self) -> str:
        """The last layer, or the one in front of a last `softmax` or `sigmoid`."""
        last = self.layers_by_name[self.output.name]
        return last.inputs[0] if last.kind in ("softmax", "sigmoid") else last.name

    @cached_property
    def loss_activation(self) -> str | None:
        """What the file's loss, or else the last layer, makes probabilities with."""
        return (self.settings.loss and self.loss_for(None).activation) or self.output.activation

    @cached_property
    def required_outputs(self) -> tuple[str, ...]:
        """Those that need targets: each with a `loss` line, and each with weights that no other loss would train."""
        if SOLE in self.outputs:
            return (SOLE,)
        trainable = {each.tensor for each in self.variables if each.kind is Kind.TRAINABLE}
        reach = {name: trainable.intersection(ancestry([value.tensor])) for name, value in self.outputs.items()}
        required = {term.on for term in self.settings.loss.terms} if self.settings.loss else set()
        for name in sorted(self.outputs, key=lambda name: len(reach[name]))[::-1]:
            if not required or reach[name].difference(*(reach[other] for other in required)):
                required.add(name)
        return tuple(name for name in self.outputs if name in required)

    def loss_for(
        self, class_labels: Named[bool | None], void: Named[int | None] = None, *, is_soft: Named[bool] = False
    ) -> Loss:
        """The file's loss, or the default for such targets. With None, it guesses their kind from the model.

        Soft class labels have a probability for each class. `void` is what masks mark unlabelled pixels with.
        Each argument serves all outputs, or is a dict. Then `class_labels` names the outputs that have targets.
        """
        if not isinstance(class_labels, dict):
            class_labels = dict.fromkeys(self.required_outputs, class_labels)
        voids = void if isinstance(void, dict) else dict.fromkeys(self.outputs, void)
        softs = is_soft if isinstance(is_soft, dict) else dict.fromkeys(self.outputs, is_soft)
        trained = [name for name in self.outputs if name in class_labels or name in self.required_outputs]
        return Loss.sum_of(
            {
                name: self.loss_of(name, class_labels.get(name), voids.get(name), bool(softs.get(name)))
                for name in trained
            }
        )

    def loss_of(self, name: str, class_labels: bool | None, void: int | None = None, is_soft: bool = False) -> Loss:
        """That of one output. A flat one among several leaves out the targets that are NaN, as missing labels."""
        call, output = self.settings.loss and self.settings.loss.of(name), self.outputs[name]
        if class_labels is None:
            class_labels = call is None and looks_like_classifier(output)
        call = call or LossChoice.with_defaults(LOSSES[default_loss(output, class_labels)])
        form = Form.PROBABILITIES if is_soft else Form.CLASSES if class_labels else Form.VALUES
        missing = nan if name and not output.spatial else None
        losses: list[Loss] = []
        for term in call.terms:
            if term.arguments.get("ignore", 0) is None:
                unlabelled = void if void is not None and term.name in _FOR_MASKS else missing
                term = replace(term, arguments={**term.arguments, "ignore": losses[0].ignore if losses else unlabelled})
            ctx = LayerContext(Origin(metric_name(name, f"loss{len(losses) or ''}"), term.name, kind="loss"))
            loss = term(ctx, output, losses[0].form if losses else form)
            losses.append(replace(loss, name=term.name, arguments=term.arguments))
        return weighted_sum(losses, [term.weight for term in call.terms]).for_output(name)

    @property
    def metrics(self) -> list[str]:
        """The names that `metrics.jsonl` may have. Which it does have depends on the data."""
        names = ["loss", "val_loss"] * (SOLE not in self.outputs)
        for output in self.outputs:
            names += [metric_name(output, metric) for metric in ("loss", "accuracy")]
            names += [f"val_{metric_name(output, metric)}" for metric in ("loss", "accuracy", *EXTRA_METRICS)]
        return names

    def raw_input(self, name: str) -> Tensor:
        """The samples in their own units, in front of the scaling."""
        return next(each for each in ancestry([self.inputs[name].output.tensor]) if isinstance(each.op, Input))

    def augmenter(self) -> Augmenter:
        return augmenter_for(self.settings.augment, main_shape(self.input_shapes.values()))

    def network(self, loss: Loss) -> Network:
        settings, outputs = self.settings, self.output_tensors
        network = Network(self.name, outputs, self.variables, loss.objective, settings.update_rule(), settings.clip)
        if not settings.augment:
            return network
        inputs = [
            AugmentedInput(self.raw_input(name), layer.shape, InputScaling(*(each.tensor for each in layer.variables)))
            for name, layer in self.inputs.items()
        ]
        replacements, mixed = augmented(self.augmenter(), inputs, loss, self.output_shapes)
        return replace(network, augmented=replacements, mixed=mixed)
