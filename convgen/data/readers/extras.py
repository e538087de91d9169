"""Libraries that only some formats need. They are imported when a file needs them."""

from importlib import import_module
from typing import Any

from convgen.errors import Error


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise Error(f"{needed_by} needs the extra `{extra}`: pip install 'convgen[{extra}]'") from None
