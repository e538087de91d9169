"""write the trainer and the C and CUDA source, and build them"""

import shlex
from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_build_folder, add_model, state_of
from convgen.util import console


def add_arguments(parser: ArgumentParser) -> None:
    add_build_folder(parser)
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen.data.sources import absolute_source
    from convgen.runs.build_folder import TRAINER, write_build_folder

    for name in console.PLACES:
        if (place := getattr(options, name)) is not None:
            setattr(options, name, absolute_source(place))
    state = state_of(options)
    folder, names = write_build_folder(options.folder, state, console.model_arguments(options))
    print(f"Wrote {folder}: {', '.join(names)}", flush=True)
    state.engine().build_ahead()
    print(f"Built for {state.engine().description}, in {state.precision}")
    print(f"To train: python {shlex.quote(str(folder / TRAINER))}")
