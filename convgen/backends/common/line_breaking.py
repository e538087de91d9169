"""Breaks the long lines of generated source."""

import re
from collections.abc import Iterable
from textwrap import TextWrapper

LINE = 120
_SHORTEST_PIECE = 20
_GAP = re.compile(r"(,|[=+?:]|\)(?= \w)|&&|\|\|) ")


def broken(line: str) -> str:
    """Breaks a long line at the last of the outermost gaps, preferring a comma or a bracket to an operator."""
    if len(line) <= LINE or "//" in line:
        return line
    indent = len(line) - len(line.lstrip())
    ends = [gap.end() for gap in _GAP.finditer(line[:LINE]) if gap.end() > indent + _SHORTEST_PIECE]

    def awkwardness(end: int) -> tuple[int, bool]:
        depth = sum(map(line[:end].count, "([")) - sum(map(line[:end].count, ")]"))
        return depth, line[end - 2] not in ",)"

    end = min(reversed(ends), key=awkwardness, default=0)
    return f"{line[:end].rstrip()}\n{broken(' ' * (indent + 4) + line[end:])}" if end else line


def listed(opening: str, items: Iterable[str], indent: str = "", hanging: str = "    ") -> str:
    """Items with commas, in lines that break only between them. The last line has room for `) {`."""
    unbroken = opening + ", ".join(item.replace(" ", "\0") for item in items)
    width = LINE - len(") {")
    if len(indent + unbroken) > width:
        wrapper = TextWrapper(width, indent, hanging, break_long_words=False, break_on_hyphens=False)
        return wrapper.fill(unbroken).replace("\0", " ")
    return indent + unbroken.replace("\0", " ")
