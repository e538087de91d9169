"""turn an ONNX model into a model file and its weights"""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.util import console

if TYPE_CHECKING:
    from convgen.importers.onnx.importer import Imported


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("-o", dest="folder", type=console.folder, metavar="DIR", help="default: MODEL")
    parser.add_argument("--overwrite", action="store_true", help="replaces an earlier model in DIR")
    parser.add_argument(
        "--shape",
        type=_shape,
        metavar="CxHxW",
        help="of one sample, in the file's order, where the file leaves it open",
    )
    parser.add_argument(
        "--channels", choices=("first", "last"), help="where the file's input has them; default: as the graph uses it"
    )
    parser.add_argument("--output", metavar="NAME", help="the tensor to end at; default: the graph's one output")
    parser.add_argument(
        "--normalize", metavar="HOW", help='the scaling that its inputs had: imagenet or "mean=[...] std=[...]"'
    )
    parser.add_argument(
        "--white", type=_positive, metavar="VALUE", help="of a white pixel in the model's inputs; usually 255"
    )
    parser.add_argument("--colors", choices=("rgb", "bgr"), help="their order in the file's input; default: rgb")
    parser.add_argument("--classes", type=Path, metavar="FILE", help="the class names, one to a line")


def run(options: Namespace) -> None:
    from convgen.exporters.onnx import require_onnx

    require_onnx()
    from convgen.importers.onnx.graph import read_onnx
    from convgen.importers.onnx.importer import imported
    from convgen.runs.run_folder import CHECKPOINT, METRICS, MODEL, STARTING, WEIGHTS

    folder = options.folder or Path(options.model.stem)
    if any((folder / name).exists() for name in (METRICS, CHECKPOINT, STARTING)):
        raise Error(f"{folder} is a training run. Choose another folder with -o")
    if not options.overwrite and (taken := [name for name in (MODEL, WEIGHTS) if (folder / name).exists()]):
        raise Error(f"{folder} already has {' and '.join(taken)}. Choose another folder with -o, or add --overwrite")
    result = imported(
        read_onnx(options.model),
        options.model,
        shape=options.shape,
        output=options.output,
        channels_last=options.channels and options.channels == "last",
        is_bgr=options.colors and options.colors == "bgr",
        normalize=options.normalize,
        white=options.white,
    )
    result = _with_classes(result, options.classes) if options.classes else result
    result.write(folder)
    _describe(result, folder)
    new_head = " --set classes=N" * ("\nlet classes = " in result.definition.text)
    print(f"To fine-tune: convgen train {shlex.quote(str(folder / MODEL))} --data DATA{new_head}")


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().replace(",", "x").split("x")
    if not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise ArgumentTypeError(f"{text!r} is not a shape such as 3x224x224")
    return tuple(map(int, sizes))


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def _with_classes(result: "Imported", path: Path) -> "Imported":
    from convgen.data.readers.tabular.formats import opened
    from convgen.importers.onnx.importer import names_fit

    with opened(path) as lines:
        names = tuple(filter(None, map(str.strip, lines)))
    outputs = result.definition.output_shape[0]
    if not names_fit(names, result.definition):
        raise Error(f"{path} has {len(names)} class names, but the model has {outputs} outputs")
    return replace(result, schema=replace(result.schema, class_names=names))


def _describe(result: "Imported", folder: Path) -> None:
    from convgen.importers.onnx.input_scaling import is_image
    from convgen.layers.arguments import format_shape
    from convgen.report.summary import is_weight

    definition, tensors = result.definition, result.tensors
    shapes = f"{format_shape(definition.input_shape)} to {format_shape(definition.output_shape)}"
    weights = sum(values.size for name, values in tensors.items() if is_weight(name))
    print(f"Wrote {folder}: {len(definition.layers)} layers with {weights:,} weights, from {shapes}")
    for end, is_last in (("input", result.input_is_channels_last), ("output", result.output_is_channels_last)):
        if is_last:
            print(f"The file's {end} has its channels last. In arrays for convgen they come first")
    scaling, white = result.scaling, result.schema.image.white
    if not is_image(definition.input_shape):
        return
    if white:
        colours = "RGB" if definition.input_shape[0] == 3 else "grey"
        print(
            f"It takes {colours} pixels from 0 to {white:g}"
            + f", and scales them by {scaling}" * (not scaling.is_identity)
        )
    elif not result.is_scaling_known:
        print(
            "The file does not say how pixels were scaled. To predict from image files, import it with\n"
            '--normalize imagenet, --normalize "std=255" (for 0 to 1) or --normalize none (for 0 to 255)'
        )
