"""ONNX, out and in. `onnx` is an extra, so the modules that need it are imported when they are used.

`exporting` is the way out. On the way in, `importing` leads through these:

    reading       opens the file, and `metadata` finds what it says of the data
    screening     follows the shapes alone, where the input is large
    translation   runs through its nodes, with a rule for each operator (`operators`, `windows`, `resizing`)
    views, moves  follow the operators that only move data
    formulas      gathers arithmetic, and `recognition` finds its layers
    computing     applies a layer to a view, which makes one of the `steps`
    folding       moves fixed arithmetic into weights
    sizing        makes resizes and crops follow the input's shape
    scaling       joins the scaling in front of the graph with the graph's own
    writing       gives the model file's text
"""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.graph.network import Array
from convgen.language import Definition
from convgen.training.seals import write_sealed


def need_onnx() -> None:
    if not find_spec("onnx"):
        raise Error("ONNX files need the onnx package, which the `onnx` extra brings: pip install onnx")


def export_onnx(definition: Definition, tensors: Mapping[str, Array], schema: Schema, path: Path) -> str:
    """Writes the model as it predicts, in float32, and gives a summary. `tensors` is `Model.tensors()`."""
    need_onnx()
    from convgen.interchange.exporting import onnx_model

    backup = write_sealed(path, onnx_model(definition, tensors, schema).SerializeToString())
    return f"Wrote {path}" + (f". The one that was there is now {backup.name}" if backup else "")
