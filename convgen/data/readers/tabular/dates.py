"""Dates and times of day, as loggers and spreadsheets write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime

DAY = 24 * 3600

_DATE = r"(?:(?P<year>\d{4})[-/.]|(?=\d\d?[/.]|\d\d?-\d\d?-\d{4}))(?P<first>\d\d?)[-/.](?P<second>\d\d?)"
_DATE += r"(?(year)|[-/.](?P<last>\d{4}|\d\d))"
_CLOCK = r"(?P<hour>\d\d?)(?P<mark>(?(first)[:.-]|:))(?P<minute>\d\d)"  # behind a date also 16.10.08
_CLOCK += r"(?:(?P=mark)(?P<seconds>\d\d)(?:(?:[.,]|:(?=\d{3}))(?P<fraction>\d+))?)?"
_ZONE = r"\s*(?P<half>[ap]m)?\s*(?:z|utc|gmt)?(?P<offset>[+-]\d\d:?\d\d)?"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_MONTH = re.compile(rf"(\d\d?)[ -]({'|'.join(_MONTHS)})[a-z]*[ -](\d{{4}}|\d\d)", re.IGNORECASE | re.ASCII)
_MOMENT = re.compile(rf"(?:{_DATE}(?:,? +|[t_]|$))?(?:{_CLOCK}{_ZONE})?", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d{1,9}) days?,? )?(?:(\d{1,9}):)?(\d{1,9}):([0-5]\d(?:[.,]\d+)?)")


def seconds_of(cell: str, *, day_first: bool = False) -> float | None:
    """Since 1970, since midnight, or of a duration. With no zone it is UTC, so no change of clocks makes a gap."""
    with suppress(ValueError):
        return _timestamp(cell)
    with suppress(ValueError):
        return _timestamp(_as_iso(cell, day_first))
    if found := _DURATION.fullmatch(cell.strip("'")):
        days, hours, minutes, seconds = (float(each.replace(",", ".")) for each in found.groups("0"))
        return days * DAY + hours * 3600 + minutes * 60 + seconds
    return None


def is_moment(cell: str) -> bool:
    return seconds_of(cell) is not None or seconds_of(cell, day_first=True) is not None


def is_date(cell: str) -> bool:
    """With no time of day."""
    return bool((found := _parsed(cell)) and found["first"] and not found["hour"])


def is_time_of_day(cell: str) -> bool:
    """With no date."""
    return bool((found := _parsed(cell)) and found["hour"] and not found["first"])


def ends_in_year(cell: str) -> bool:
    """Then the day or the month may come first."""
    return bool((found := _parsed(cell)) and found["last"])


def _parsed(cell: str) -> re.Match[str] | None:
    if named := _NAMED_MONTH.match(cell := cell.strip("'")):
        year = f"20{named[3]}"[-4:]
        cell = f"{year}-{_MONTHS.index(named[2].lower()) + 1}-{named[1]}{cell[named.end() :]}"
    return _MOMENT.fullmatch(cell)


def _timestamp(iso: str) -> float:
    moment = datetime.fromisoformat(iso)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _as_iso(cell: str, day_first: bool) -> str:
    if not (cell and (found := _parsed(cell))):
        return ""
    year, month, day = found["year"] or "1970", found["first"] or "1", found["second"] or "1"
    if found["last"]:
        year, (month, day) = f"20{found['last']}"[-4:], (day, month) if day_first else (month, day)
    hour = int(found["hour"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    clock = f"{hour:02}:{found['minute'] or '00'}:{found['seconds'] or '00'}.{found['fraction'] or 0}"
    return f"{year}-{month:0>2}-{day:0>2}T{clock}{found['offset'] or ''}"
