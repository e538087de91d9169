"""time each kernel of a training step on the CPU, against the machine's peaks"""

from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_model, state_of
from convgen.errors import Error


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen.profiling import profile

    if options.target == "cuda":
        raise Error("profile times the CPU target; for a GPU, use a CUDA profiler on the trainer")
    options.target = "cpu"
    state = state_of(options)
    print(profile(state.definition, state.options))
