"""The `convgen` command.

A subcommand's docstring is its help. It imports what it needs when it runs, so that --help answers at once.
"""

import atexit
import gc
from argparse import Action, ArgumentParser
from collections.abc import Callable, Sequence
from typing import Any

from convgen.cli import import_, model_commands, new, quantize, run_commands, sweep
from convgen.cli.model_commands import add_build_folder, add_model
from convgen.util import console

# Each subcommand's function, and then those that add its arguments.
COMMANDS: dict[str, tuple[Callable[[Any], None], ...]] = {
    "new": (new.new, new.add_arguments),
    "compile": (model_commands.compile_, add_build_folder, add_model),
    "train": (model_commands.train, add_build_folder, console.add_run_options, add_model),
    "summary": (model_commands.summary, model_commands.add_summary, add_model),
    "data": (model_commands.data, add_model),
    "check": (model_commands.check, add_model),
    "profile": (model_commands.profile, add_model),
    "predict": (run_commands.predict, run_commands.add_prediction),
    "evaluate": (run_commands.evaluate, run_commands.add_evaluation),
    "report": (run_commands.report, run_commands.add_report),
    "sweep": (sweep.sweep, sweep.add_arguments),
    "import": (import_.import_, import_.add_arguments),
    "quantize": (quantize.quantize, quantize.add_arguments),
    "export": (run_commands.export, run_commands.add_export),
}


def main(arguments: Sequence[str] | None = None) -> None:
    console.start_quickly()
    options = _parser().parse_args(arguments)
    if options.command is not model_commands.train:  # an edited train.py may leave files for the collector to close
        atexit.register(gc.freeze)  # collecting at exit would take a tenth of a command's time
    with console.plain_failures():
        options.command(options)


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version("convgen"))
        parser.exit()


def _parser() -> ArgumentParser:
    parser = ArgumentParser("convgen", description="Compiles convolutional networks to C and CUDA trainers.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (function, *adders) in COMMANDS.items():
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__, allow_abbrev=False)
        command.set_defaults(command=function)
        for add_arguments in adders:
            add_arguments(command)
    return parser
