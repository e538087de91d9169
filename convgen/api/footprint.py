"""What a model would take on a device, which needs no training to tell."""

from pathlib import Path
from tempfile import TemporaryDirectory

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.c import Exported, export_c
from convgen.exporters.c.int8 import export_int8
from convgen.exporters.c.processors import processor
from convgen.graph.network import Array
from convgen.graph.quantized import Quantization
from convgen.quantization.calibration import with_one_deviation
from convgen.quantization.lowering import lower, rounding_points
from convgen.quantization.rounding import Rounding
from convgen.report.tables import table
from convgen.state.model_state import ModelState
from convgen.state.step_inputs import RandomStream


def footprint_lines(state: ModelState, cpu: str) -> list[str]:
    """The weights are random and not the model's own, as an export stores equal arrays only once."""
    random, kernel_bytes = state.random(RandomStream.WEIGHTS), processor(cpu).kernel_bytes
    tensors = {each.name: random.uniform(0.5, 1, each.shape).astype(state.precision) for each in state.saved_variables}
    with TemporaryDirectory() as folder:
        exports, refusals = {"float": export_c(state.definition, tensors, Schema(), Path(folder, "float"), cpu=cpu)}, []
        try:
            exports["int8"] = _as_int8(state, tensors, Path(folder, "int8"), cpu)
        except Error as error:
            refusals.append(f"No int8: {error}")
    columns = {
        "Flash for weights": [each.weight_bytes for each in exports.values()],
        "Flash for code, about": [round(each.kernels * kernel_bytes, -3) for each in exports.values()],
        "RAM for the arena": [each.arena_bytes for each in exports.values()],
    }
    known = {heading: [f"{size:,}" for size in sizes] for heading, sizes in columns.items() if any(sizes)}
    return [*table((f"Bytes on {cpu}", *known), [*zip(exports, *known.values(), strict=True)], 1), *refusals]


def _as_int8(state: ModelState, tensors: dict[str, Array], folder: Path, cpu: str) -> Exported:
    """With a scale of its own for each activation, as calibration would give."""
    definition = state.definition
    inputs = [each.name for each in definition.inputs.values()]
    tensors = with_one_deviation(definition, tensors, inputs)
    points = rounding_points(definition, tensors, inputs)
    rounding = Rounding({name: Quantization(1 + at / len(points), 0) for at, name in enumerate(points)}, {})
    graph = lower(definition, tensors, rounding, definition.output_tensors)
    return export_int8(definition, tensors, graph, Schema(), state.task().loss, folder, cpu=cpu)
