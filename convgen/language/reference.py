"""Generates the tables of docs/language.md from signatures: `python -m convgen.language.reference PAGE`."""

import re
import sys
from pathlib import Path

from convgen.language.settings import SETTINGS
from convgen.layers import AUGMENTATIONS, LAYERS, LOSSES, OPTIMIZERS, SCHEDULES

_TABLES = {
    "layers": LAYERS,
    "settings": SETTINGS,
    "losses": LOSSES,
    "optimizers": OPTIMIZERS,
    "schedules": SCHEDULES,
    "augmentations": AUGMENTATIONS,
}


def renewed(page: str) -> str:
    """Regenerates the table under each `generated:` comment."""

    def table(match: re.Match[str]) -> str:
        rows = (f"| `{signature}` | {signature.doc} |\n" for signature in _TABLES[match["name"]].values())
        return f"{match['comment']}| Statement | Meaning |\n|---|---|\n{''.join(rows)}"

    return re.sub(r"(?P<comment><!-- generated: (?P<name>\w+) -->\n)(\|.*\n)*", table, page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(renewed(path.read_text(encoding="utf-8")), encoding="utf-8")
