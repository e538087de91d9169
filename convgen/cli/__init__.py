"""The `convgen` command. Its subcommands are the modules of `convgen.cli.commands`."""

from argparse import Action, ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from convgen.util import console

COMMANDS = (
    "compile",
    "train",
    "summary",
    "data",
    "check",
    "profile",
    "predict",
    "evaluate",
    "report",
    "sweep",
    "import_",
    "export",
)


def main(arguments: Sequence[str] | None = None) -> None:
    console.start_quickly()
    options = _parser().parse_args(arguments)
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
    for name in COMMANDS:
        module = import_module(f"convgen.cli.commands.{name}")
        purpose = module.__doc__
        command = commands.add_parser(name.rstrip("_"), help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(command=module.run)
        module.add_arguments(command)
    return parser
