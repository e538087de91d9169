"""The `table` line: how a table was saved, where its content does not tell."""

import codecs
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from convgen.layers.arguments import ArgType, Symbol
from convgen.layers.signature import Options

Decimal: TypeAlias = Literal["point", "comma"]
Files: TypeAlias = Literal["classes", "shards"] | None  # what several tables of one part are

DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " "}


def _text(value: object) -> str | None:
    return value.text if isinstance(value, Symbol) else value if isinstance(value, str) else None


def _encoding(value: object) -> str | None:
    try:
        "".encode(name := _text(value) or "?")
    except (LookupError, ValueError):
        return None
    return codecs.lookup(name).name


def _delimiter(value: object) -> str | None:
    text = _text(value) or ""
    mark = DELIMITER_NAMES.get(text.lower(), text.replace("\\t", "\t"))
    return mark if len(mark) == 1 and not mark.isalnum() and mark not in '".+-\r\n' else None


@dataclass(frozen=True)
class TableOptions(Options):
    """None leaves a field to be inferred."""

    header: bool | None = None
    decimal: Decimal | None = None
    delimiter: Annotated[str, ArgType('comma, semicolon, tab, space or a mark such as "|"', _delimiter)] | None = None
    encoding: Annotated[str, ArgType('an encoding such as cp1251 or "utf-8"', _encoding)] | None = None
    sheet: Annotated[str, ArgType("a sheet's name", _text)] | None = None
    files: Files = None
