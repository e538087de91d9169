"""The state of an int8 model: a float model's, with an engine that predicts and evaluates in integers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from convgen.backends.int8.library import Library, native_instructions
from convgen.errors import Error
from convgen.graph.module import Graph, Module
from convgen.graph.named import Named
from convgen.graph.primitives import Input
from convgen.graph.quantized import QuantizedGraph
from convgen.graph.tensor import Tensor, ancestry, rewrite
from convgen.graph.training import TrainingModule
from convgen.language import Definition
from convgen.quantization.features import SoundLibrary, divided_for_int8
from convgen.quantization.lowering import lower
from convgen.quantization.rounding import Rounding
from convgen.runtime.engine import Array, Engine, Samples
from convgen.state.model_state import ModelState
from convgen.state.variables import needs_centring

CANNOT_TRAIN = (
    "an int8 model cannot be trained. `convgen quantize --epochs` fine-tunes a float model for int8, and "
    "`convgen train` on the model file starts from these weights as floats"
)


class Int8State(ModelState):
    """Its variables hold the real numbers that the int8 weights stand for. It always runs on the CPU."""

    def __init__(self, definition: Definition, rounding: Rounding, threads: int | None = None) -> None:
        super().__init__(definition, "cpu", threads)
        self.rounding = rounding

    def graph(self, outputs: Mapping[str, Tensor] | None = None) -> QuantizedGraph:
        outputs = outputs or self.definition.output_tensors
        return lower(self.definition, self.read(self.saved_variables), self.rounding, outputs)

    def library(self, outputs: Mapping[str, Tensor]) -> Library:
        if division := divided_for_int8(self.definition):
            return SoundLibrary(self.graph(outputs), division, self.options.threads)
        return Library(self.centred_graph(outputs), self.options.threads)

    def centred_graph(self, outputs: Mapping[str, Tensor]) -> QuantizedGraph:
        """It takes the inputs that `variables.hold` gives, which may already be centred."""
        tensors = self.read(self.saved_variables)
        for mean, std in (layer.variables for layer in self.definition.inputs.values()):
            if needs_centring(tensors[mean.name], tensors[std.name]) and self.precision == "float32":
                tensors[mean.name] = 0 * tensors[mean.name]
        return lower(self.definition, tensors, self.rounding, outputs)

    def rounded_outputs(self, outputs: Mapping[str, Tensor], inputs: Named[Array]) -> Mapping[str, Array]:
        """Any of the tensors that the model rounds, for inputs that have passed `checked`."""
        held = self.variables.hold(self.engine(), inputs)
        assert isinstance(held, _Held)
        return self.library(outputs).run(held.arrays)

    def _load(self, module: Module, batch: int) -> Engine:
        engine = super()._load(module, batch)
        return _Int8Engine(self, module, engine) if isinstance(module, TrainingModule) else engine


@dataclass(frozen=True)
class _Held:
    arrays: Mapping[str, Array]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))


class _Int8Engine:
    """See `Engine`. The float engine keeps the state, and gives the gradients that a report shows."""

    def __init__(self, state: Int8State, module: Module, floats: Engine) -> None:
        self._state, self._module, self._floats = state, module, floats
        self.interface, self.description = floats.interface, f"cpu (int8, {native_instructions().name})"

    def build_ahead(self) -> None:
        self._predicting.build()

    def read(self, tensor: Hashable) -> Array:
        return self._floats.read(tensor)

    def write(self, tensor: Hashable, values: Array) -> None:
        self._floats.write(tensor, values)
        for built in ("_predicting", "_scoring"):
            vars(self).pop(built, None)

    def hold(self, arrays: Mapping[str, Array]) -> Samples:
        return _Held(arrays)

    def run(
        self,
        programs: tuple[str, ...],
        samples: Samples | None = None,
        step_inputs: Array | None = None,
        order: Array | None = None,
    ) -> dict[str, Array]:
        if programs not in (("predict",), ("evaluate",), ("gradients",)):
            raise Error(CANNOT_TRAIN)
        assert isinstance(samples, _Held) and order is None
        if programs == ("predict",):
            return self._predicting.run(samples.arrays)
        if programs == ("gradients",):
            return self._floats.run(programs, self._floats.hold(samples.arrays), step_inputs)
        library, loss = self._scoring
        return loss.run(programs, loss.hold({**samples.arrays, **library.run(samples.arrays)}))

    @cached_property
    def _predicting(self) -> Library:
        return self._state.library(self._module.graphs["predict"].outputs)

    @cached_property
    def _scoring(self) -> tuple[Library, Engine]:
        """The network in integers up to what the loss reads, and the loss in floats from there on."""
        metrics, layers = self._module.graphs["evaluate"].outputs, self._state.definition.layers
        network = {each for each in ancestry(layer.output.tensor for layer in layers) if not isinstance(each.op, Input)}
        read = [s for t in ancestry(metrics.values()) if t not in network for s in t.sources if s in network]
        names = {tensor: f"scores{number}" for number, tensor in enumerate(dict.fromkeys(read))}
        new = rewrite(metrics.values(), lambda old, copy: replace(old, op=Input(names[old])) if old in names else copy)
        loss = self._state.engine_for({"evaluate": Graph({name: new[tensor] for name, tensor in metrics.items()})})
        for tensor in loss.interface.state.keys() & self.interface.state.keys():
            loss.write(tensor, self.read(tensor))
        return self._state.library({name: tensor for tensor, name in names.items()}), loss
