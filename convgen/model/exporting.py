"""`Model.export`: settles the format, and calls its writer."""

from pathlib import Path

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.language import Definition
from convgen.runtime.engine import Array


def format_for(path: Path, wanted: str | None) -> str:
    is_onnx = path.suffix.lower() == ".onnx"
    if wanted is None and path.suffix and not is_onnx and not path.is_dir():
        raise Error(f'{path} is neither a .onnx file nor a folder. Give format="onnx" or format="c"')
    if wanted and wanted not in ("onnx", "c"):
        raise Error(f"unknown format {wanted!r}: use onnx or c")
    return wanted or ("onnx" if is_onnx else "c")


def write_onnx(definition: Definition, tensors: dict[str, Array], schema: Schema, path: Path) -> str:
    from convgen.interchange import export_onnx
    from convgen.training.build_folder import keeping_the_old

    with keeping_the_old(path) as backup:  # it may be the very file that the model was imported from
        export_onnx(definition, tensors, schema, path)
    kept = f". The one that was there is now {backup.name}" if backup and backup.exists() else ""
    return f"Wrote {path}{kept}"
