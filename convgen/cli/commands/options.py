"""Arguments that several commands take, and what they stand for."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.util import console

if TYPE_CHECKING:
    from convgen.prediction.saved_model import SavedModel
    from convgen.report.ranking import Ranking
    from convgen.report.scores import Scores
    from convgen.state.model_state import ModelState

_READING = ("features", "class_names", "class_order", "channel_axis", "resize", "table", "image", "mask")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.net")
    console.add_model_options(parser)


def add_build_folder(parser: ArgumentParser) -> None:
    parser.add_argument("-o", dest="folder", type=console.folder, metavar="DIR", help="default: build/MODEL")


def add_weights(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=console.folder,
        metavar="RUN",
        help="a run folder, a weights file, or a model that needs no training",
    )
    parser.add_argument("--best", action="store_true", help="uses the weights of the best epoch, not of the latest")


def add_run(parser: ArgumentParser) -> None:
    add_weights(parser)
    console.add_machine_options(parser)
    group = parser.add_argument_group("reading the data", "For files that were saved otherwise than the training data.")
    for name in _READING:
        group.add_argument(console.flag(name), help=console.SETTINGS[name])


def add_data(parser: ArgumentParser) -> None:
    parser.add_argument("--data", help="a data set's name or path; default: what the run was validated on")


def add_formats(parser: ArgumentParser) -> None:
    """`options.format` is None unless one is asked for."""
    formats = parser.add_mutually_exclusive_group()
    for name in ("json", "csv"):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"gives {name.upper()}, not a table"
        )


def formatted(result: "Scores | Ranking", options: Namespace) -> str:
    return {"json": result.as_json, "csv": result.as_csv}.get(options.format, result.__str__)()


def opened_of(options: Namespace) -> "SavedModel":
    from convgen.prediction.saved_model import open_model

    target, lets = options.target or "auto", console.lets_of(options)
    settings = {name: getattr(options, name) for name in _READING}
    return open_model(options.run, best=options.best, target=target, threads=options.threads, lets=lets, **settings)


@contextmanager
def lines_as_options() -> Iterator[None]:
    """A refusal prints the line of a model file that settles it. A trained model takes that line as an option."""
    try:
        yield
    except Error as error:
        lines = dict.fromkeys(re.findall(rf"`({'|'.join(_READING)}) ([^`\[][^`]*)`", str(error)))
        if not lines:
            raise
        options = ", ".join(f"{console.flag(name)} {shlex.quote(value)}" for name, value in lines)
        raise Error(f"{error}\nOn the command line: {options}") from None


def state_of(options: Namespace) -> "ModelState":
    from convgen.language import read_model
    from convgen.state.model_state import ModelState

    definition = read_model(options.model, lets=console.lets_of(options), overrides=console.overrides_of(options))
    return ModelState(definition, options.target or "auto", options.threads)
