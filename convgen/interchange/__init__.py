"""ONNX, out and in. `onnx` is an extra, so the modules that need it are imported when they are used."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.graph.network import Array
from convgen.language import Definition


def need_onnx() -> None:
    if not find_spec("onnx"):
        raise Error("ONNX files need the onnx package: pip install 'convgen[onnx]'")


def export_onnx(definition: Definition, tensors: Mapping[str, Array], schema: Schema, path: Path) -> None:
    """Writes the model as it predicts, in float32. `tensors` is `Model.tensors()`."""
    need_onnx()
    from convgen.interchange.exporting import write_onnx

    write_onnx(definition, tensors, schema, Path(path))
