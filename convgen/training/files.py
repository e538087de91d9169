"""Writes files wholly or not at all, and copies model files."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from convgen.errors import Error
from convgen.language import Definition

_STRING_OR_COMMENT = re.compile(r'"([^"\n]*)"|#.*')


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or with a full disk, `path` still has its old content."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        target = path.resolve()
        with TemporaryDirectory(dir=target.parent, prefix=".writing-") as scratch:
            draft = Path(scratch, "draft")
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error


def model_text_for(folder: Path, definition: Definition) -> str:
    """The model's text for a copy in `folder`, from where its relative paths lead to the same places."""
    home, folder = definition.path.parent.resolve(), folder.resolve()

    def redirected(match: re.Match[str]) -> str:
        if not match[1] or Path(match[1]).is_absolute():  # every string in the language is a path
            return match[0]
        path = os.path.relpath((home / match[1]).resolve(), folder)
        if '"' in path or "\n" in path:
            raise Error(f"a model file in {folder} cannot name {path!r}. Write to a folder nearer to {home}")
        return f'"{path}"'

    return definition.text if home == folder else _STRING_OR_COMMENT.sub(redirected, definition.text)
