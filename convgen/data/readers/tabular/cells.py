"""What the text of one cell is."""

import re

from convgen.data.names import name_key
from convgen.data.schema import Decimal

MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "?")
LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "category", "tags", "class name")
_NO_DATE = r"(?!\d+\.\d\d?\.\d)"  # such as 01.03.2025
PLAIN_NUMBER = re.compile(rf"{_NO_DATE}-?\d[\d.,]*")

_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_NUMERAL = re.compile(
    rf"{_NO_DATE}[+\-\N{{MINUS SIGN}}]?([.,]?\d[\d.,]*|\d{{1,3}}([{_SPACERS}]\d{{3}})+[.,\d]*)([eE][+-]?\d+)?"
)
_SYMBOL = "[nuµμmcdhkM]?(?:s|sec|m|g|G|Hz|V|A|W|J|N|Nm|Pa|bar|T|l|L|rad|Wh|Ah|mol|Ω|[oO]hms?)|[CFK%]|TS|RN"
_UNIT_WORD = "min|hr?|(?:milli)?seconds|volts?|(?:°|deg(?:rees?)? ?)[cf]?|dps|[rb]pm|dba?|lu?x|pp[mb]|psi|gauss|counts?"
_TERM = rf"(?:{_SYMBOL}|(?i:{_UNIT_WORD}|lsb|percent))(?:\^?-?\d|[²³])?"
_UNIT = re.compile(rf"(?:1/)?{_TERM}(?:[/*·. ]{_TERM}){{0,3}}|\[.*\]|\(.*\)|[-=]{{2,}}")
_GROUPED = {
    decimal: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}{_SPACERS}])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?")
    for decimal, mark, other in (("point", ".", ","), ("comma", ",", "."))
}


def as_number(cell: str, decimal: Decimal) -> float | None:
    """Thousands may be set apart, by a space, an apostrophe or the mark that is not the decimal one."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED[decimal].fullmatch(text):
        text = text.replace(grouped[1], "")
    if "_" in text or (decimal == "comma" and "." in text):
        return None
    try:
        return float(text if decimal == "point" else text.replace(",", "."))
    except ValueError:
        return _TRUTHS.get(text.lower())


def loose_number(cell: str) -> float | None:
    """A cell's number before the decimal mark is settled: for telling columns apart, never for samples."""
    value = as_number(cell, "point")
    return as_number(cell, "comma") if value is None else value


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell.strip()))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_unit(cell: str) -> bool:
    """Such as `m/s^2` or anything in brackets. Campbell's loggers write `TS` for times, and `RN` for row numbers."""
    return bool(_UNIT.fullmatch(cell))


def is_packed(cell: str) -> bool:
    """Whether the cell holds several numbers."""
    pieces = space_separated(cell[:100]).split()
    return len(pieces) > 1 and is_numeral(pieces[0]) and is_numeral(pieces[1]) and not is_numeral(cell)


def space_separated(cell: str) -> str:
    """A cell's numbers, whether written `1 2` or `[1, 2]`."""
    return cell.replace(",", " ").strip("[] ")


def by_value(cell: str) -> str:
    """The same text for 3, 3.0 and 3,0."""
    value = loose_number(cell) if is_numeral(cell) else None
    return cell if value is None or abs(value) >= 2**53 else repr(value).removesuffix(".0")


def column_key(name: str) -> str:
    """The same for columns' names that differ in letter case or spacing, or as 400 and 400.0 do."""
    return name_key(by_value(name))
