"""The `table` line: how a table was saved, where its content does not tell."""

from dataclasses import dataclass
from typing import Literal

from convgen.layers.signature import Options


@dataclass(frozen=True)
class TableOptions(Options):
    """None leaves a field to be inferred."""

    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
