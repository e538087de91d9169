"""An export's folder: the model's files, an example, and what builds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convgen.backends.common.names import comment
from convgen.backends.common.templates import render
from convgen.errors import Error
from convgen.exporters.c.text import checked_prefix, prefix_from
from convgen.language import Definition
from convgen.util.checksums import BLANK_CHECKSUM, write_with_checksum

_BUILD_FILES = ("example.c", "Makefile", "CMakeLists.txt", "library.properties")


class Sizes(NamedTuple):
    weight_bytes: int
    arena_bytes: int
    kernels: int


@dataclass(frozen=True)
class Exported:
    folder: Path
    prefix: str
    files: list[str]
    machine: str
    weight_bytes: int
    arena_bytes: int
    kernels: int
    set_aside: list[Path]  # the new names of edited files that were in the way

    def __str__(self) -> str:
        lines = [
            f"Wrote {self.folder}: {', '.join(self.files)}",
            f"Planned for {self.machine}: {self.weight_bytes:,} bytes of read-only weights, "
            f"and an arena of {self.arena_bytes:,} bytes",
        ]
        if self.set_aside:
            lines.append(f"What was there before is now {', '.join(path.name for path in self.set_aside)}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Folder:
    """Where an export goes, and what it is called."""

    path: Path
    title: str
    prefix: str

    @staticmethod
    def of(definition: Definition, path: Path, name: str | None) -> "Folder":
        prefix = prefix_from(definition.name) if name is None else checked_prefix(name)
        if path.exists() and not path.is_dir():
            raise Error(f"{path} is a file, and exported C needs a folder")
        return Folder(path, comment(definition.name), prefix)

    @property
    def names(self) -> dict[str, str]:
        return {"title": self.title, "prefix": self.prefix, "PREFIX": self.prefix.upper()}

    def write(
        self, templates: Mapping[str, str], ready: Mapping[str, bytes], values: Mapping[str, object], sizes: Sizes
    ) -> Exported:
        """The model's files, from their templates or `ready`, with the example and what builds them."""
        templates = {**templates, **({f"{self.prefix}_boxes.c": "boxes.c"} if values.get("detector") else {})}
        values = {**values, **self.names, "model_files": [*templates, *ready]}
        templates = {**templates, **{name: name for name in _BUILD_FILES}}
        files = {file: render(f"exporters/c/{each}.jinja", **values).encode() for file, each in templates.items()}
        files |= ready
        backups = [write_with_checksum(self.path / file, text, _footer(file)) for file, text in files.items()]
        return Exported(self.path, self.prefix, [*files], str(values["planned_for"]), *sizes, [*filter(None, backups)])


def _footer(name: str) -> bytes:
    """A file's last line, with room for its checksum."""
    text = f"{BLANK_CHECKSUM} (tells the next export whether this file was edited)\n"
    is_c = Path(name).suffix in (".c", ".h")
    return (BLANK_CHECKSUM if name.endswith(".bin") else f"\n{'//' if is_c else '#'} {text}").encode()
