"""Progress bars have one look."""

import re
from pathlib import Path

import convgen
from convgen.progress import bar, stage_bar


def test_one_module_makes_every_bar():
    package = Path(convgen.__file__).parent
    makers = [path for path in package.rglob("*.py") if re.search(r"(from|import) tqdm", path.read_text("utf-8"))]
    assert makers == [package / "progress.py"]


def test_short_work_shows_no_bar_and_a_log_gets_no_stages(capsys):
    with bar("short", 3) as progress, stage_bar("stage", 3, delay=0) as stages:
        progress.update()
        stages.update()
    assert not capsys.readouterr().err
    with bar("at once", 3, " rows", delay=0):
        assert re.fullmatch(r"\rat once:   0%\| +\| \?, \? rows/s", capsys.readouterr().err)
