"""The values of a model's variables: in its engine's state once it has one, and until then on the host."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from convgen.data.cache import map_blocks
from convgen.graph.network import PARTNERS, Variable
from convgen.language import Definition
from convgen.runtime.engine import Array, Engine, Precision, Samples

_FLOAT32_ROOM = 2**15  # where the mean is so many times the spread, float32 keeps only 8 bits of the spread


def needs_centring(mean: Array, deviation: Array) -> bool:
    """A mean that is itself float32 belongs to weights that were trained on rounded inputs."""
    return mean.dtype == np.float64 and bool((np.abs(mean) > _FLOAT32_ROOM * deviation).any())


class VariableStore:
    """Where float32 would round the inputs' spread away, their mean stays here, and `hold` subtracts it in float64."""

    def __init__(self, definition: Definition, precision: Precision, random: Callable[[int], np.random.Generator]):
        """`random` gives the generator that initialises the variable with that index."""
        self._mean, self._std = definition.input_mean, definition.input_std
        self._precision, self._random = precision, random
        self._indices = {variable: index for index, variable in enumerate(definition.variables)}
        self._on_host: dict[Variable, Array] = {}
        self._engine: Engine | None = None
        self._centre: Array | None = None

    @property
    def centre(self) -> Array | None:
        """What must be subtracted from the inputs before they are rounded, if anything."""
        return self._centre

    def read(self, variables: Iterable[Variable]) -> dict[str, Array]:
        """Copies, in the user's layout."""
        values = {variable.name: variable.from_stored(self._stored(variable)) for variable in variables}
        if self._centre is not None and self._mean.name in values:
            values[self._mean.name] = self._centre.copy()
        return values

    def write(self, values: Mapping[Variable, Array]) -> None:
        mean, std = self._mean, self._std
        if mean in values and self._precision == "float32":
            is_far = needs_centring(values[mean], values[std] if std in values else self._stored(std))
            self._centre = values[mean].copy() if is_far else None
            values = {**values, mean: np.zeros(mean.shape)} if is_far else values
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
        self, engine: Engine, inputs: Array, targets: Array | None = None, partners: Array | None = None
    ) -> Samples:
        """Any engine that has these variables must get its samples through this.

        `partners` has the number of the sample that training mixes with each. By default that is the sample itself.
        """
        if self._centre is not None:
            mean = self._centre.reshape(-1, *[1] * (inputs.ndim - 2))
            inputs = map_blocks(inputs, lambda block: (block - mean).astype(np.float32))
        if targets is None:
            return engine.hold({"inputs": inputs})
        arrays = {"inputs": inputs, "targets": targets}
        if PARTNERS["inputs"] in engine.interface.inputs:
            arrays |= {PARTNERS[name]: each if partners is None else each[partners] for name, each in arrays.items()}
        return engine.hold(arrays)

    def _stored(self, variable: Variable) -> Array:
        if self._engine and variable.tensor in self._engine.interface.state:
            return self._engine.read(variable.tensor)
        if variable in self._on_host:
            return self._on_host[variable]
        initial = variable.initial(self._random(self._indices.get(variable, 0)))
        return variable.to_stored(initial).astype(self._precision)
