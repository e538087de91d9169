"""show how a model's data would be read, and train nothing"""

from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_model
from convgen.util import console


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen.api import read
    from convgen.distributed.process_group import SINGLE_PROCESS
    from convgen.evaluation.data_summary import data_summary

    model = read(options.model, "cpu", 1, SINGLE_PROCESS, console.lets_of(options), console.overrides_of(options))
    model.take_starting_weights()
    print(data_summary(model))
