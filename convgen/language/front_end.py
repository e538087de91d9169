"""Divides a model of sound at its features, which int8 models and exported C compute apart from the network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from convgen.graph.named import SOLE
from convgen.graph.primitives import Input
from convgen.graph.tensor import Tensor, ancestry, copies_reading
from convgen.language.definition import Definition
from convgen.language.expansion import Layer
from convgen.layers.context import Value
from convgen.layers.spectra import FrontEnd


@dataclass(frozen=True, eq=False)
class Division:
    front_end: FrontEnd
    features: Definition  # from the samples to the features
    network: Definition  # from there on. Its first layer has the features' name, and gives its input as it is
    tensors: Mapping[Tensor, Tensor]  # the network's, by those of the whole model


def divided(definition: Definition) -> Division | None:
    """None unless the model has one input, which reaches its one output only through one kind of features."""
    fronts = [layer for layer in definition.layers if layer.kind in ("melspectrogram", "mfcc")]
    if not fronts or definition.has_several:
        return None
    last, first = fronts[-1], definition.input
    given = Tensor(last.output.tensor.shape, Input("inputs"), last.output.tensor.origin, "features")
    end = definition.layers.index(last) + 1
    layers, rest = definition.layers[:end], definition.layers[end:]
    nexts = [each.next_value for layer in rest for each in layer.variables if each.next_value]
    values = [last.output, definition.output, *(layer.output for layer in rest)]
    new = copies_reading([*nexts, *(t for value in values for t in _tensors_of(value))], {last.output.tensor: given})
    if any(each is not given and each.op == given.op for each in ancestry(new[value.tensor] for value in values)):
        return None

    def moved(value: Value) -> Value:
        inner = {name: each and moved(each) for name, each in _inner_values(value).items()}
        return replace(value, tensor=new[value.tensor], **inner)  # type: ignore[arg-type]

    def behind(layer: Layer) -> Layer:
        variables = (replace(v, next_value=new[v.next_value]) if v.next_value else v for v in layer.variables)
        return replace(layer, output=moved(layer.output), variables=tuple(variables))

    start = replace(last, inputs=(), output=moved(last.output), variables=first.variables)
    settings = replace(definition.settings, augment=())
    network = replace(
        definition,
        layers=(start, *map(behind, rest)),
        inputs={SOLE: start},
        outputs={SOLE: moved(definition.output)},
        settings=settings,
    )
    features = replace(definition, layers=layers, outputs={SOLE: last.output}, settings=replace(settings, loss=None))
    assert last.output.front_end
    return Division(last.output.front_end, features, network, new)


def _inner_values(value: Value) -> dict[str, Value | None]:
    return {"pre_activation": value.pre_activation, "unflattened": value.unflattened}


def _tensors_of(value: Value) -> list[Tensor]:
    return [value.tensor, *(t for inner in _inner_values(value).values() if inner for t in _tensors_of(inner))]
