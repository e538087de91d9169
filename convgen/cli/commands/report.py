"""write one self-contained HTML page about a trained model"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from convgen.cli.commands.options import add_data, add_run, lines_as_options, opened_of
from convgen.errors import Error
from convgen.util import console
from convgen.util.progress import note

_TITLE = b"convgen report</title>"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--out", type=console.folder, metavar="FILE.html", help="default: RUN/report.html")
    add_data(parser)
    add_run(parser)


@lines_as_options()
def run(options: Namespace) -> None:
    from convgen.evaluation.report import report
    from convgen.report.theme import require_matplotlib
    from convgen.util.files import write_atomically

    require_matplotlib()
    opened = opened_of(options)
    path = options.out or opened.folder or Path(f"{options.run.stem}-report.html")
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise Error(f"the report is a web page, so its name must end in .html, and {path} does not")
    if path.is_file() and _TITLE not in path.read_bytes():
        raise Error(f"{path} is there already, and is no report of convgen's. Choose another name")
    page, remark = report(opened, options.data)
    write_atomically(path, page.encode(errors="replace"))
    if remark:
        note(remark)
    print(f"Wrote {path}")
