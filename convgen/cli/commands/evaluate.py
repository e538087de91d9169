"""give a trained model's figures for each class or output"""

from argparse import ArgumentParser, Namespace

from convgen.cli.commands.options import add_data, add_formats, add_run, formatted, lines_as_options, opened_of
from convgen.util.progress import note


def add_arguments(parser: ArgumentParser) -> None:
    add_data(parser)
    parser.add_argument("--include-trained", action="store_true", help="also scores the trained samples of --data")
    add_formats(parser)
    add_run(parser)


@lines_as_options()
def run(options: Namespace) -> None:
    from convgen.evaluation.evaluate import evaluate, evaluation_data

    opened = opened_of(options)
    exam = evaluation_data(opened, options.data, include_trained=options.include_trained)
    for line in exam.left_out:
        note(f"left out {line}")
    if exam.caveat:
        note(exam.caveat)
    scores, _ = evaluate(opened.model, exam)
    print(formatted(scores, options))
