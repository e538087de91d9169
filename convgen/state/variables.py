"""The values of a model's variables: in its engine's state once it has one, and until then on the host."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from convgen.data.cache import map_blocks
from convgen.graph.named import SOLE, Named, array_name, by_name, with_array_names
from convgen.graph.network import PARTNER, Variable
from convgen.language import Definition
from convgen.runtime.engine import Array, Engine, Precision, Samples

_FLOAT32_ROOM = 2**15  # where the mean is so many times the spread, float32 keeps only 8 bits of the spread


def needs_centring(mean: Array, deviation: Array) -> bool:
    """A mean that is itself float32 belongs to weights that were trained on rounded inputs."""
    return mean.dtype == np.float64 and bool((np.abs(mean) > _FLOAT32_ROOM * deviation).any())


def _centred(inputs: Array, centre: Array) -> Array:
    mean = centre.reshape(-1, *[1] * (inputs.ndim - 2))
    return map_blocks(inputs, lambda block: (block - mean).astype(np.float32))


class VariableStore:
    """Where float32 would round the inputs' spread away, their mean stays here, and `hold` subtracts it in float64."""

    def __init__(self, definition: Definition, precision: Precision, random: Callable[[int], np.random.Generator]):
        """`random` gives the generator that initialises the variable with that index."""
        self._scalings = {name: layer.variables for name, layer in definition.inputs.items()}  # means and deviations
        self._precision, self._random = precision, random
        self._indices = {variable: index for index, variable in enumerate(definition.variables)}
        self._on_host: dict[Variable, Array] = {}
        self._engine: Engine | None = None
        self._centres: dict[str, Array] = {}  # by input

    @property
    def centre(self) -> Array | None:
        """What must be subtracted from the inputs before they are rounded, if anything."""
        return self._centres.get(SOLE)

    def read(self, variables: Iterable[Variable]) -> dict[str, Array]:
        """Copies, in the user's layout."""
        values = {variable.name: variable.from_stored(self._stored(variable)) for variable in variables}
        for name, centre in self._centres.items():
            if (mean := self._scalings[name][0].name) in values:
                values[mean] = centre.copy()
        return values

    def write(self, values: Mapping[Variable, Array]) -> None:
        for name, (mean, std) in self._scalings.items():
            if mean in values and self._precision == "float32":
                self._centres.pop(name, None)
                if needs_centring(values[mean], values[std] if std in values else self._stored(std)):
                    self._centres[name], values = values[mean].copy(), {**values, mean: np.zeros(mean.shape)}
        for variable, value in values.items():
            stored = variable.to_stored(value).astype(self._precision)
            if self._engine:
                self._engine.write(variable.tensor, stored)
            else:
                self._on_host[variable] = stored

    def copy_to(self, engine: Engine, others: Iterable[Variable] = ()) -> None:
        """All that the engine has a use for, of the model's variables and `others`, such as a loss's."""
        for variable in dict.fromkeys((*self._indices, *others)):
            if variable.tensor in engine.interface.state:
                engine.write(variable.tensor, self._stored(variable))

    def move_to(self, engine: Engine, others: Iterable[Variable]) -> None:
        self.copy_to(engine, others)
        self._engine, self._on_host = engine, {}

    def hold(
        self, engine: Engine, inputs: Named[Array], targets: Named[Array] | None = None, partners: Array | None = None
    ) -> Samples:
        """Any engine that has these variables must get its samples through this.

        `partners` has the number of the sample that training mixes with each. By default that is the sample itself.
        """
        arrays = with_array_names("inputs", inputs)
        for name, centre in self._centres.items():
            arrays[array_name("inputs", name)] = _centred(by_name(inputs)[name], centre)
        if targets is not None:
            arrays |= with_array_names("targets", targets)
            if PARTNER + next(iter(arrays)) in engine.interface.inputs:
                arrays |= {
                    PARTNER + name: each if partners is None else each[partners] for name, each in arrays.items()
                }
        return engine.hold(arrays)

    def _stored(self, variable: Variable) -> Array:
        if self._engine and variable.tensor in self._engine.interface.state:
            return self._engine.read(variable.tensor)
        if variable in self._on_host:
            return self._on_host[variable]
        initial = variable.initial(self._random(self._indices.get(variable, 0)))
        return variable.to_stored(initial).astype(self._precision)
