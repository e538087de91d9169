"""write a trained model as an ONNX file, or as standalone C"""

from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_weights
from convgen.util import console


def add_arguments(parser: ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument("--format", choices=("onnx", "c"), help="default: onnx if PATH ends in .onnx, or else c")
    parser.add_argument(
        "-o", dest="path", type=console.folder, metavar="PATH", required=True, help="the ONNX file, or a folder for C"
    )
    c = parser.add_argument_group("for C")
    c.add_argument("--train", action="store_true", help="add the training step, with the model's optimiser")
    c.add_argument(
        "--cpu",
        help="what to plan for: native (default), avx2, avx512, neon, or generic, which needs the least memory",
    )
    c.add_argument("--name", help="what symbols and files start with; default: the model's name")
    c.add_argument(
        "--batch",
        type=int,
        metavar="N",
        help="samples to predict at once (default 1), or with --train, the most in a step (default: the model's)",
    )


def run(options: Namespace) -> None:
    from convgen.prediction.saved_model import open_model

    model = open_model(options.run, best=options.best, target="cpu", threads=1, lets={}).model
    print(
        model.export(options.path, options.format, options.train, options.cpu, name=options.name, batch=options.batch)
    )
