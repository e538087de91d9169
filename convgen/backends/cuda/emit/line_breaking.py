"""Lays a generated function out in lines."""

import re
from textwrap import indent

from convgen.backends.common.line_breaking import LINE, broken, listed

_TABLE_ROW = re.compile(r"\{[^{}]{1,30}\}")


def function_text(head: str, declarations: list[str], body: str) -> str:
    signature = f"{head}({', '.join(declarations)}) {{"
    if len(signature) > LINE:
        signature = f"{head}(\n{listed('', declarations, '    ')}) {{"
    body = re.sub(r"(?m)^ *(#pragma.*)\n( *)", r"\2\1\n\2", indent(body, "  "))  # pragmas line up with their loops
    return "\n".join([signature, *map(_statement, body.splitlines()), "}"])


def _statement(line: str) -> str:
    """A template's arguments stay together if they can, and so do the rows of a table."""
    if len(line) <= LINE:
        return line
    call, bracket, arguments = line.rpartition(">(")
    if bracket and len(call + bracket) <= LINE:
        return f"{call}{bracket}\n{broken(' ' * (len(line) - len(line.lstrip()) + 4) + arguments)}"
    return broken(_TABLE_ROW.sub(lambda row: row[0].replace(" ", "\0"), line)).replace("\0", " ")
