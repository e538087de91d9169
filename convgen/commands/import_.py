"""turn an ONNX model into a model file and its weights"""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.training import console

if TYPE_CHECKING:
    from convgen.interchange.importing import Imported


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
    parser.add_argument("--classes", type=Path, metavar="FILE", help="the class names, one to a line")


def run(options: Namespace) -> None:
    from convgen.interchange import need_onnx

    need_onnx()
    from convgen.interchange.importing import imported
    from convgen.interchange.reading import read_onnx
    from convgen.training.run_folder import CHECKPOINT, METRICS, MODEL, STARTING, WEIGHTS

    folder = options.folder or Path(options.model.stem)
    if any((folder / name).exists() for name in (METRICS, CHECKPOINT, STARTING)):
        raise Error(f"{folder} is a training run. Choose another folder with -o")
    if not options.overwrite and (taken := [name for name in (MODEL, WEIGHTS) if (folder / name).exists()]):
        raise Error(f"{folder} already has {' and '.join(taken)}. Choose another folder with -o, or add --overwrite")
    model, channels_last = read_onnx(options.model), options.channels and options.channels == "last"
    result = imported(model, options.model, shape=options.shape, output=options.output, channels_last=channels_last)
    del model  # it holds a copy of the weights
    result = _with_scaling(result, options.normalize) if options.normalize is not None else result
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


def _with_scaling(result: "Imported", how: str) -> "Imported":
    from convgen.language import parse_model

    definition = result.definition
    scaling = parse_model(definition.text, definition.path, overrides={"normalize": how}).settings.normalize
    if scaling.learn:
        raise Error('--normalize must say how the inputs were scaled: none, imagenet or "mean=[...] std=[...]"')
    return result.rescaled(scaling)


def _with_classes(result: "Imported", path: Path) -> "Imported":
    from convgen.data.tables.dialect import opened

    with opened(path) as lines:
        names = tuple(filter(None, map(str.strip, lines)))
    outputs = result.definition.output_shape[0]
    if len(names) != outputs and (outputs, len(names)) != (1, 2):
        raise Error(f"{path} has {len(names)} class names, but the model has {outputs} outputs")
    return replace(result, schema=replace(result.schema, class_names=names))


def _describe(result: "Imported", folder: Path) -> None:
    from convgen.layers.arguments import dimensions
    from convgen.report.summary import is_weight

    definition, tensors = result.definition, result.tensors
    shapes = f"{dimensions(definition.input_shape)} to {dimensions(definition.output_shape)}"
    weights = sum(values.size for name, values in tensors.items() if is_weight(name))
    print(f"Wrote {folder}: {len(definition.layers)} layers with {weights:,} weights, from {shapes}")
    for end, is_last in (("input", result.input_is_channels_last), ("output", result.output_is_channels_last)):
        if is_last:
            print(f"The file's {end} has its channels last. In arrays for convgen they come first")
    takes_images = len(definition.input_shape) == 3 and definition.input_shape[0] in (1, 3)
    if takes_images and not result.scales_its_input and not result.is_scaling_given:
        print(
            "It does not scale its input, and pixels from image files run from 0 to 255. If it was trained on other\n"
            'units, import it with --normalize imagenet, or for 0 to 1 with --normalize "std=255"'
        )
