"""show each layer's shape, parameters and cost, and likely mistakes"""

import atexit
import gc
from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_model, state_of


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen import pipeline
    from convgen.report.summary import summary_lines

    state = state_of(options)
    request = state.build_request()
    for line in summary_lines(state.definition, lambda: pipeline.memory(request, state.likely_target)):
        print(line)
    atexit.register(gc.freeze)  # collecting at exit would take a tenth of the command's time
