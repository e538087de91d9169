"""apply a trained model to images, folders, arrays or CSV files"""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace

from convgen.cli.commands.options import add_formats, add_run, lines_as_options, opened_of
from convgen.util import console


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "inputs", nargs="+", type=console.folder, metavar="INPUT", help="an image, a folder, an array or a table"
    )
    add_formats(parser)
    parser.add_argument("--top", type=_count, default=1, metavar="K", help="gives the K likeliest classes, or `all`")
    parser.add_argument(
        "-o",
        "--out",
        type=console.folder,
        metavar="PATH",
        help="a .csv, .json, .txt or .npy file; for maps a folder (default: predictions), or one image's name",
    )
    parser.add_argument("--overwrite", action="store_true", help="replaces earlier outputs, but never an input")
    parser.add_argument(
        "--full-size",
        action=BooleanOptionalAction,
        help="runs a fully convolutional model at each image's own size; the default for one with no weights",
    )


@lines_as_options()
def run(options: Namespace) -> None:
    from convgen.prediction.predict import Request, predict

    request = Request(options.inputs, options.format, options.top, options.out, options.overwrite, options.full_size)
    predict(opened_of(options), request)


def _count(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text!r} is neither a whole number from 1 up nor `all`")
    return None if text == "all" else int(text)
