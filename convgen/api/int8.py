"""Int8 models, and `Model.quantize`, which makes them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from convgen.api.arguments import AnyPath, as_count, as_path
from convgen.api.model import Arrays, Model
from convgen.data.arrays import check_finite, described, rows_of
from convgen.data.globs import Globs
from convgen.data.schema import Schema
from convgen.data.sources import Source
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import Named, by_name, first, for_each
from convgen.language import Definition
from convgen.quantization.calibration import calibrate, spread_evenly
from convgen.quantization.rounding import Rounding
from convgen.quantization.simulation import simulated
from convgen.quantization.state import CANNOT_TRAIN, Int8State
from convgen.runs.weights import Provenance, write_weights
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState, Task
from convgen.training.starting_weights import LoadedWeights


class Int8Model(Model):
    """It takes and gives real numbers, and computes in integers. `tensors` has the numbers that they stand for."""

    state: Int8State

    @staticmethod
    def of(
        definition: Definition,
        provenance: Provenance,
        given: LoadedWeights,
        threads: int | None,
        *,
        normalize_was_given: bool = False,
    ) -> "Int8Model":
        assert given.rounding
        model = Int8Model(Int8State(definition, given.rounding, threads), provenance)
        model.take_weights(given, normalize_was_given=normalize_was_given)
        return model

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, int8>"

    def take_weights(self, given: LoadedWeights, *, normalize_was_given: bool = False) -> None:
        if not given.rounding:
            raise Error(f"{given.source} are floats, and this is an int8 model. Load them into a float model")
        if normalize_was_given:
            raise Error("an int8 model keeps the `normalize` that it was calibrated with")
        super().take_weights(given)
        self.state.rounding = given.rounding

    def save(self, path: AnyPath) -> None:
        write_weights(as_path(path), self.state.rounding.packed(self.tensors()), self.provenance)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Error(CANNOT_TRAIN)

    step = vjp = apply = fit = trainer = _refuse

    def _export_onnx(self, path: Path, schema: Schema) -> object:
        from convgen.exporters.onnx import require_onnx

        require_onnx()
        from convgen.quantization.onnx_export import export_onnx

        return export_onnx(self.definition, self.tensors(), self.state.rounding, schema, path)

    def _export_c(self, path: Path, *, train: bool, batch: int | None, **options: Any) -> object:
        if train:
            raise Error(CANNOT_TRAIN)
        if batch not in (None, 1):
            raise Error("an int8 model's C takes one sample after another, so it has no batch")
        from convgen.exporters.c.int8 import export_int8

        graph, loss = self.state.graph(), self.state.task().loss
        return export_int8(self.definition, self.tensors(), graph, self.schema, loss, path, **options)


@dataclass(frozen=True)
class Quantized:
    model: Int8Model
    floats: dict[str, Array]  # its weights before they were rounded
    inputs: Named[Array]  # that it was calibrated on
    scored: tuple[Task, Split] | None  # samples that it has not learnt from


def quantize(model: Model, data: Source | Arrays | None, epochs: int | None, *, progress: bool = True) -> Quantized:
    if isinstance(model, Int8Model):
        raise Error(f"{model.definition.name} is an int8 model already")
    if model.definition.settings.tta:
        hint = 'Train with `--tta none`, or quantise `convgen.load(RUN, tta="none")`'
        raise Error(f"an int8 model takes one view of each sample, so it cannot have `tta`. {hint}")
    state, scored, epochs = model.state, None, as_count("epochs", epochs or None)
    source: Any = data
    if data is None or isinstance(data, str | Path | Globs) or (isinstance(data, tuple) and len(data) == 2):
        splits = model.training_data(source)
        inputs = splits.train.batch(spread_evenly(len(splits.train)))[0]
        scored = (splits.task, splits.validation) if splits.validation else None
    elif epochs:
        raise Error("fine-tuning needs labels: give a pair of arrays, or a data set")
    else:
        inputs = state.as_inputs(data)
        if not (count := len(first(inputs))):
            raise Error("there are no samples to calibrate on")
        inputs = rows_of(inputs, spread_evenly(count))
        for name, values in by_name(inputs).items():
            check_finite(values, described("the inputs", name))
    inputs = for_each(np.ascontiguousarray, inputs)
    tensors, rounding = calibrate(state, inputs)
    provenance = model.provenance
    if epochs:
        tuned = _fine_tuned(model, tensors, rounding, source, epochs, progress)
        tensors, provenance = tuned.tensors(), tuned.provenance
    provenance = replace(provenance, samples=provenance.samples or model.sample_record(source if scored else None))
    given = LoadedWeights(rounding.rounded(tensors), provenance, rounding=rounding)
    result = Int8Model.of(model.definition, provenance, given, state.options.threads)
    result.state.graph()  # refuses now what could not run later
    return Quantized(result, tensors, inputs, scored)


def _fine_tuned(
    model: Model, tensors: dict[str, Array], rounding: Rounding, data: Source | None, epochs: int, progress: bool
) -> Model:
    provenance = replace(model.provenance, samples=model.sample_record(data))
    cosine = replace(provenance, settings={**provenance.settings, "schedule": "cosine"})
    schedule = cosine.definition(model.definition.path).settings.schedule
    state = ModelState(simulated(model.definition, rounding, schedule), model.target, model.state.options.threads)
    tuned = Model(state, provenance)
    tuned.take_weights(LoadedWeights(tensors, provenance))
    tuned.fit(data, epochs=epochs, progress=progress)
    return tuned
