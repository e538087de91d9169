"""The `convgen` command. Each subcommand imports what it needs, so that --help answers at once."""

import atexit
import gc
import runpy
import shlex
import sys
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.training import console

if TYPE_CHECKING:
    from convgen.training.learner import Learner


def main(arguments: Sequence[str] | None = None) -> None:
    console.start_quickly()
    options = _parser().parse_args(arguments)
    with console.plain_failures():
        options.command(options)


def _compile(options: Namespace) -> None:
    """write the trainer and the C and CUDA source, and build them"""
    from convgen.data.sources import settled
    from convgen.training.build_folder import TRAINER, write_build_folder

    options.data, options.validation = (
        None if place is None else settled(place) for place in (options.data, options.validation)
    )
    learner = _learner(options)
    folder = _build_folder(options, learner)
    names = write_build_folder(folder, learner, console.model_arguments(options))
    print(f"Wrote {folder}: {', '.join(names)}", flush=True)
    print(f"Built for {learner.engine().description}, in {learner.precision}")
    print(f"To train: python {shlex.quote(str(folder / TRAINER))}")


def _train(options: Namespace) -> None:
    """compile, then run the trainer"""
    from convgen.training.build_folder import TRAINER, write_build_folder

    learner = _learner(options)
    folder = _build_folder(options, learner)
    write_build_folder(folder, learner, [])
    # In this process, as another would import everything again; but set up as Python sets up a script.
    sys.argv = [str(folder / TRAINER), *console.model_arguments(options), *console.run_arguments(options)]
    sys.path.append(str(folder.absolute()))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _summary(options: Namespace) -> None:
    """show each layer's shape, parameters and cost, and likely mistakes"""
    from convgen import pipeline
    from convgen.report.summary import summarize

    learner = _learner(options)
    print(summarize(learner.definition, memory=pipeline.memory(learner.recipe(learner.task()), learner.target)))
    atexit.register(gc.freeze)  # collecting at exit would take a tenth of the command's time


def _check(options: Namespace) -> None:
    """check the generated gradients and kernels against finite differences and float64"""
    from convgen.check import check

    learner = _learner(options)
    report = check(learner.definition, target=learner.target, threads=learner.options.threads)
    print(report)
    if not report.passed:
        sys.exit(1)


def _profile(options: Namespace) -> None:
    """time each kernel of a training step on the CPU, against the machine's peaks"""
    from convgen.profiling import profile

    if options.target == "cuda":
        raise Error("profile times the CPU target; for a GPU, use a CUDA profiler on the trainer")
    options.target = "cpu"
    learner = _learner(options)
    print(profile(learner.definition, learner.options))


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version("convgen"))
        parser.exit()


def _parser() -> ArgumentParser:
    parser = ArgumentParser("convgen", description="Compiles convolutional networks to C and CUDA trainers.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    handlers: list[Callable[[Namespace], None]] = [_compile, _train, _summary, _check, _profile]
    for handler in handlers:
        name, purpose = handler.__name__.lstrip("_"), handler.__doc__
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(command=handler)
        command.add_argument("model", type=Path, metavar="MODEL.net")
        if handler in (_compile, _train):
            command.add_argument("-o", dest="folder", type=console.folder, metavar="DIR", help="default: build/MODEL")
        if handler is _train:
            console.add_run_options(command)
        console.add_model_options(command)
    return parser


def _learner(options: Namespace) -> "Learner":
    from convgen.language import read_model
    from convgen.training.learner import Learner

    definition = read_model(options.model, lets=console.lets_of(options), overrides=console.overrides_of(options))
    return Learner(definition, options.target or "auto", options.threads)


def _build_folder(options: Namespace, learner: "Learner") -> Path:
    return Path(options.folder or Path("build", learner.definition.name))
