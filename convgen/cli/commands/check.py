"""check the generated gradients and kernels against finite differences and the CPU's float64"""

import sys
from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_model, state_of


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen.check import check

    state = state_of(options)
    report = check(state.definition, target=state.target, threads=state.options.threads)
    print(report)
    if not report.passed:
        sys.exit(1)
