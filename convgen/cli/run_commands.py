"""The commands that take a trained model."""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.util import console
from convgen.util.progress import note
from convgen.util.system import expand_wildcards, shell_quote

if TYPE_CHECKING:
    from convgen.prediction.saved_model import SavedModel
    from convgen.report.ranking import Ranking
    from convgen.report.scores import JointScores, Scores

_READING = (
    "features",
    "window",
    "class_names",
    "class_order",
    "channel_axis",
    "resize",
    "table",
    "image",
    "mask",
    "box_orientation",
)
_TITLE = b"convgen report</title>"


def _add_weights(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=console.folder,
        metavar="RUN",
        help="a run folder, a weights file, or a model that needs no training",
    )
    parser.add_argument("--best", action="store_true", help="uses the weights of the best epoch, not of the latest")


def _add_run(parser: ArgumentParser) -> None:
    _add_weights(parser)
    console.add_machine_options(parser)
    group = parser.add_argument_group("reading the data", "For files that were saved otherwise than the training data.")
    for name in _READING:
        group.add_argument(console.flag(name), help=console.SETTINGS[name])


def _add_data(parser: ArgumentParser) -> None:
    parser.add_argument("--data", help="a data set's name or path; default: what the run was validated on")


def _add_thresholds(parser: ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("for a detector")
    group.add_argument("--conf", type=float, metavar="SCORE", help=f"keeps boxes that score above this; {default}")
    group.add_argument(
        "--iou", type=float, help="drops a box that a better one of its class overlaps by more; default: the model's"
    )


def add_formats(parser: ArgumentParser) -> None:
    """`options.format` is None unless one is asked for."""
    formats = parser.add_mutually_exclusive_group()
    for name in ("json", "csv"):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"gives {name.upper()}, not a table"
        )


def formatted(result: "Scores | JointScores | Ranking", options: Namespace) -> str:
    return {"json": result.as_json, "csv": result.as_csv}.get(options.format, result.__str__)()


def _saved_model(options: Namespace) -> "SavedModel":
    from convgen.prediction.saved_model import open_model

    target, lets = options.target or "auto", console.lets_of(options)
    settings = {name: getattr(options, name) for name in _READING}
    return open_model(options.run, best=options.best, target=target, threads=options.threads, lets=lets, **settings)


@contextmanager
def _lines_as_options() -> Iterator[None]:
    """A refusal prints the line of a model file that settles it. A trained model takes that line as an option."""
    try:
        yield
    except Error as error:
        lines = dict.fromkeys(re.findall(rf"`({'|'.join(_READING)}) ([^`\[][^`]*)`", str(error)))
        if not lines:
            raise
        options = ", ".join(f"{console.flag(name)} {shell_quote(value)}" for name, value in lines)
        raise Error(f"{error}\nOn the command line: {options}") from None


def add_prediction(parser: ArgumentParser) -> None:
    _add_run(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        type=console.folder,
        metavar="INPUT",
        help="an image, a recording, a folder, an array or a table",
    )
    add_formats(parser)
    parser.add_argument("--top", type=_count, default=1, metavar="K", help="gives the K likeliest classes, or `all`")
    parser.add_argument("--stride", type=float, metavar="SECONDS", help="between the windows of a long recording")
    parser.add_argument(
        "-o",
        "--out",
        type=console.folder,
        metavar="PATH",
        help="a .csv, .json, .txt or .npy file; for maps (default: predictions) or drawn boxes, a folder or an image",
    )
    parser.add_argument("--overwrite", action="store_true", help="replaces earlier outputs, but never an input")
    parser.add_argument(
        "--full-size",
        action=BooleanOptionalAction,
        help="runs a fully convolutional model at each image's own size; the default for one with no weights",
    )
    _add_thresholds(parser, "default: the model's")


def _count(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text!r} is neither a whole number from 1 up nor `all`")
    return None if text == "all" else int(text)


@_lines_as_options()
def predict(options: Namespace) -> None:
    """apply a trained model to images, folders, arrays or CSV files"""
    from convgen.prediction.predict import Request, predict

    inputs = expand_wildcards(options.inputs)
    names = ("format", "top", "out", "overwrite", "full_size", "conf", "iou", "stride")
    predict(_saved_model(options), Request(inputs, **{name: getattr(options, name) for name in names}))


def add_evaluation(parser: ArgumentParser) -> None:
    _add_data(parser)
    parser.add_argument("--include-trained", action="store_true", help="also scores the trained samples of --data")
    add_formats(parser)
    _add_run(parser)
    _add_thresholds(parser, "default: 0.001 for mAP, and the model's for precision and recall")


@_lines_as_options()
def evaluate(options: Namespace) -> None:
    """give a trained model's figures for each class or output"""
    from convgen.evaluation.evaluate import evaluate, evaluation_data
    from convgen.report.scores import joint_scores

    saved = _saved_model(options)
    scored = evaluation_data(saved, options.data, include_trained=options.include_trained)
    for line in scored.left_out:
        note(f"left out {line}")
    if scored.caveat:
        note(scored.caveat)
    results = evaluate(saved.model, scored, options.conf, options.iou)
    print(formatted(joint_scores({name: scores for name, (scores, _) in results.items()}), options))


def add_report(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--out", type=console.folder, metavar="FILE.html", help="default: RUN/report.html")
    _add_data(parser)
    _add_run(parser)


@_lines_as_options()
def report(options: Namespace) -> None:
    """write one self-contained HTML page about a trained model"""
    from convgen.evaluation.report import report
    from convgen.report.theme import require_matplotlib
    from convgen.util.files import write_atomically

    require_matplotlib()
    saved = _saved_model(options)
    path = options.out or saved.folder or Path(f"{options.run.stem}-report.html")
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise Error(f"the report is a web page, so its name must end in .html, and {path} does not")
    if path.is_file() and _TITLE not in path.read_bytes():
        raise Error(f"{path} is there already, and is no report of convgen's. Choose another name")
    page, remark = report(saved, options.data)
    write_atomically(path, page.encode(errors="replace"))
    if remark:
        note(remark)
    print(f"Wrote {path}")


def add_export(parser: ArgumentParser) -> None:
    _add_weights(parser)
    parser.add_argument("--format", choices=("onnx", "c"), help="default: onnx if PATH ends in .onnx, or else c")
    parser.add_argument(
        "-o", dest="path", type=console.folder, metavar="PATH", required=True, help="the ONNX file, or a folder for C"
    )
    c = parser.add_argument_group("for C")
    c.add_argument("--train", action="store_true", help="add the training step, with the model's optimiser")
    c.add_argument("--stream", action="store_true", help="for a causal model: take one new reading at a time")
    c.add_argument(
        "--cpu",
        help="what to plan for: native (default), avx2, avx512, vnni, neon, cortex-m0, cortex-m4, cortex-m55, or "
        "generic, for any other small device",
    )
    c.add_argument("--name", help="what symbols and files start with; default: the model's name")
    c.add_argument(
        "--batch",
        type=int,
        metavar="N",
        help="samples to predict at once (default 1), or with --train, the most in a step (default: the model's)",
    )


def export(options: Namespace) -> None:
    """write a trained model as an ONNX file, or as standalone C"""
    from convgen.prediction.saved_model import open_model

    model = open_model(options.run, best=options.best, target="cpu", threads=1, lets={}).model
    for_c = {name: getattr(options, name) for name in ("train", "cpu", "name", "batch", "stream")}
    print(model.export(options.path, options.format, **for_c))
