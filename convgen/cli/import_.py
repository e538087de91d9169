"""`convgen import`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from math import inf
from pathlib import Path

from convgen.errors import Error
from convgen.util import console
from convgen.util.system import shell_quote


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an .onnx or .tflite file")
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
    parser.add_argument(
        "--output", metavar="NAME", help="the tensors to end at, with commas; default: the graph's outputs"
    )
    parser.add_argument(
        "--normalize", metavar="HOW", help='the scaling that its inputs had: imagenet or "mean=[...] std=[...]"'
    )
    parser.add_argument(
        "--white", type=_positive, metavar="VALUE", help="of a white pixel in the model's inputs; usually 255"
    )
    parser.add_argument("--colors", choices=("rgb", "bgr"), help="their order in the file's input; default: rgb")
    parser.add_argument("--classes", type=Path, metavar="FILE", help="the class names, one to a line")


def import_(options: Namespace) -> None:
    """turn an ONNX or TensorFlow Lite model into a model file and its weights"""
    from convgen.exporters.onnx import require_onnx

    require_onnx()
    from convgen.importers.onnx.graph import read_onnx
    from convgen.importers.onnx.importer import imported
    from convgen.importers.tflite.to_onnx import read_tflite
    from convgen.runs.run_folder import CHECKPOINT, METRICS, MODEL, STARTING, WEIGHTS

    folder = options.folder or Path(options.model.stem)
    if any((folder / name).exists() for name in (METRICS, CHECKPOINT, STARTING)):
        raise Error(f"{folder} is a training run. Choose another folder with -o")
    if not options.overwrite and (taken := [name for name in (MODEL, WEIGHTS) if (folder / name).exists()]):
        raise Error(f"{folder} already has {' and '.join(taken)}. Choose another folder with -o, or add --overwrite")
    is_tflite = options.model.suffix.lower() in (".tflite", ".lite")
    result = imported(
        read_tflite(options.model, options.output) if is_tflite else read_onnx(options.model),
        options.model,
        shape=options.shape,
        output=options.output,
        channels_last=options.channels and options.channels == "last",
        is_bgr=options.colors and options.colors == "bgr",
        normalize=options.normalize,
        white=options.white,
    )
    result = result.with_classes_from(options.classes) if options.classes else result
    result.write(folder)
    print(*result.description(folder), sep="\n")
    print(f"To fine-tune: convgen train {shell_quote(str(folder / MODEL))} --data DATA")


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
