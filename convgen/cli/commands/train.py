"""compile, then run the trainer"""

import runpy
import sys
from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_build_folder, add_model, state_of
from convgen.util import console


def add_arguments(parser: ArgumentParser) -> None:
    add_build_folder(parser)
    console.add_run_options(parser)
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen.runs.build_folder import TRAINER, write_build_folder
    from convgen.runs.manifest import LAUNCH, Launch, source_of
    from convgen.runs.model_copy import model_text_for

    state = state_of(options)
    folder, _ = write_build_folder(options.folder, state, [])
    launch = Launch(folder, source_of(options.model), options.model, model_text_for(folder, state.definition))
    # In this process, as another would import everything again; but set up as Python sets up a script.
    sys.argv = [str(folder / TRAINER), *console.model_arguments(options), *console.run_arguments(options)]
    sys.path.append(str(folder.absolute()))
    token = LAUNCH.set(launch)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        LAUNCH.reset(token)
