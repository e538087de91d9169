"""A build folder's manifest, build.json."""

import json
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path

from convgen.errors import Error, as_error
from convgen.runs.ownership import owner_of
from convgen.util.stored import DAMAGE, decoded

FILE_NAME = "build.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    version: int = FORMAT_VERSION
    model: str = ""  # the file that the trainer was written for
    options: list[str] = field(default_factory=list)  # the trainer's defaults
    sources: str = ""  # a checksum of all that the C and CUDA were generated from
    written: dict[str, str] = field(default_factory=dict)  # each file's checksum, which tells whether it was edited
    model_paths: list[str] = field(default_factory=list)  # to the file that `model` is a copy of; see `ownership`

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        damaged = f"{path} is damaged, or not convgen's. Move it away and compile again"
        with as_error(lambda _: damaged, *DAMAGE):
            stored = json.loads(path.read_bytes()) if path.exists() else {}
            manifest = decoded(cls, stored)
            if stored.keys() - vars(manifest) or not all(option.startswith("--") for option in manifest.options):
                raise ValueError
            return manifest

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


@dataclass(frozen=True)
class Launch:
    """What `convgen train` passes to train.py in memory, since another command may rewrite the folder meanwhile."""

    folder: Path
    source: Path | None
    model_file: Path  # as the user named it
    text: str  # of its copy


LAUNCH: ContextVar[Launch | None] = ContextVar("launch", default=None)


def launch_of(model_file: Path) -> Launch | None:
    launch = LAUNCH.get()
    return launch if launch and launch.folder.resolve() == model_file.parent.resolve() else None


def source_of(model_file: Path) -> Path | None:
    """The original of a build folder's copy, or None if that is unknown. Any other file is its own source."""
    if launch := launch_of(model_file):
        return launch.source
    with suppress(Error, OSError):  # another tool's build.json
        if model_file.name in (manifest := Manifest.read(model_file.parent)).written:
            return owner_of(model_file.parent, manifest.model_paths)
    return model_file
