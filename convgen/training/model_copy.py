"""Copies a model file to another folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from convgen.errors import Error
from convgen.language import Definition
from convgen.language.parser import parse
from convgen.language.source import Source
from convgen.language.syntax import Constant, Let, Name, Train, Use
from convgen.training.console import PLACES


def model_text_for(folder: Path, definition: Definition) -> str:
    """The model's text for a copy in `folder`, from where its relative paths lead to the same places."""
    home, folder, text = definition.path.parent.resolve(), folder.resolve(), definition.text
    if home == folder or '"' not in text:
        return text
    for string in sorted(set(_relative_paths(text)), key=lambda string: -string.span.start):
        path = os.path.relpath((home / str(string.value)).resolve(), folder)
        if '"' in path or "\n" in path:
            raise Error(f"a model file in {folder} cannot name {path!r}. Write to a folder nearer to {home}")
        start = text.index('"', string.span.start) + 1
        text = text[:start] + path + text[text.index('"', start) :]
    return text


def _relative_paths(text: str) -> Iterator[Constant]:
    """The strings that settings take as paths, directly or through `let`s. Others, such as a column's name, are not."""
    statements = parse(Source(text))
    lines = [line for section in statements if isinstance(section, Train) for line in section.body]
    for line in lines:
        if isinstance(line, Use) and line.name.text.lower() in PLACES:
            lets = {each.name.text: each.value for each in statements if isinstance(each, Let)}
            value = line.arguments[0].value
            while isinstance(value, Name) and value.text in lets:
                value = lets.pop(value.text)
            if isinstance(value, Constant) and isinstance(value.value, str) and not Path(value.value).is_absolute():
                yield value
