"""Arguments that several commands take, and what they stand for."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.training import console

if TYPE_CHECKING:
    from convgen.training.learner import Learner


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.net")
    console.add_model_options(parser)


def add_build_folder(parser: ArgumentParser) -> None:
    parser.add_argument("-o", dest="folder", type=console.folder, metavar="DIR", help="default: build/MODEL")


def learner_of(options: Namespace) -> "Learner":
    from convgen.language import read_model
    from convgen.training.learner import Learner

    definition = read_model(options.model, lets=console.lets_of(options), overrides=console.overrides_of(options))
    return Learner(definition, options.target or "auto", options.threads)


def build_folder_of(options: Namespace, learner: "Learner") -> Path:
    return Path(options.folder or Path("build", learner.definition.name))
