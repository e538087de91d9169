"""check the generated gradients and kernels against finite differences and the CPU's float64"""

import sys
from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_model, learner_of


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(options: Namespace) -> None:
    from convgen.check import check

    learner = learner_of(options)
    report = check(learner.definition, target=learner.target, threads=learner.options.threads)
    print(report)
    if not report.passed:
        sys.exit(1)
