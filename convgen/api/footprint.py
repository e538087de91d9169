"""What a model would take on a device, which needs no training to tell."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.c import export_c
from convgen.exporters.c.int8 import export_int8
from convgen.graph.quantized import Quantization
from convgen.quantization.calibration import with_one_deviation
from convgen.quantization.lowering import lower, rounding_points
from convgen.quantization.rounding import Rounding
from convgen.report.tables import table
from convgen.state.model_state import ModelState
from convgen.state.step_inputs import RandomStream


def footprint_lines(state: ModelState, cpu: str) -> Iterator[str]:
    """The weights are random and not the model's own, as an export stores equal arrays only once."""
    definition, random = state.definition, state.random(RandomStream.WEIGHTS)
    tensors = {each.name: random.uniform(0.5, 1, each.shape).astype(state.precision) for each in state.saved_variables}
    with TemporaryDirectory() as folder:
        floats = export_c(definition, tensors, Schema(), folder, cpu=cpu)
    rows, refusal = [("float", f"{floats.weight_bytes:,}", f"{floats.arena_bytes:,}")], ""
    try:
        tensors = with_one_deviation(definition, tensors, inputs := [each.name for each in definition.inputs.values()])
        points = rounding_points(definition, tensors, inputs)
        rounding = Rounding({name: Quantization(1 + at / len(points), 0) for at, name in enumerate(points)}, {})
        graph = lower(definition, tensors, rounding, definition.output_tensors)
        with TemporaryDirectory() as folder:
            integers = export_int8(definition, tensors, graph, Schema(), state.task().loss, Path(folder), cpu=cpu)
        rows.append(("int8", f"{integers.weight_bytes:,}", f"{integers.arena_bytes:,}"))
    except Error as error:
        refusal = f"No int8: {error}"
    yield from table((f"Bytes on {cpu}", "Flash for weights", "RAM for the arena"), rows, 1)
    yield from filter(None, [refusal])
