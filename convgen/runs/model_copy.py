"""Copies a model file to another folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from convgen.data.sources import is_hub_name
from convgen.errors import Error
from convgen.language import Definition
from convgen.language.source import Source
from convgen.language.syntax import CallStatement, Constant, Expression, Let, Name, Train
from convgen.language.trees import tree_of
from convgen.util.console import PLACES
from convgen.util.system import relative_path


def model_text_for(folder: Path, definition: Definition) -> str:
    """The model's text for a copy in `folder`, from where its relative paths lead to the same places."""
    home, folder, text = definition.path.parent.resolve(), folder.resolve(), definition.text
    if home == folder or '"' not in text:
        return text
    for string in sorted(set(_relative_paths(text)), key=lambda string: -string.span.start):
        path = relative_path((home / str(string.value)).resolve(), folder)
        if '"' in path or "\n" in path:
            raise Error(f"a model file in {folder} cannot name {path!r}. Write to a folder nearer to {home}")
        start = text.index('"', string.span.start) + 1
        text = text[:start] + path + text[text.index('"', start) :]
    return text


def _relative_paths(text: str) -> Iterator[Constant]:
    """The strings that settings take as paths or patterns, directly or through `let`s."""
    statements = tree_of(Source(text))
    lines = [line for section in statements if isinstance(section, Train) for line in section.body]
    for line in lines:
        if isinstance(line, CallStatement) and line.name.text.lower() in PLACES:
            lets = {each.name.text: each.value for each in statements if isinstance(each, Let)}
            for argument in line.arguments:
                value = _resolved(argument.value, lets)
                if isinstance(value, Constant) and isinstance(path := value.value, str) and not is_hub_name(path):
                    is_pattern = argument.key and argument.key.text.lower() in ("images", "targets")
                    if not os.path.isabs(os.path.expanduser(path) if is_pattern else path):  # noqa: PTH111, PTH117
                        yield value


def _resolved(value: Expression, lets: dict[str, Expression]) -> Expression:
    if isinstance(value, Name) and value.text in lets:
        return _resolved(lets[value.text], {name: each for name, each in lets.items() if name != value.text})
    return value
