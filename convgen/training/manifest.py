"""What `convgen compile` notes about a build folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from convgen.errors import Error

FILE_NAME = "build.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    version: int = FORMAT_VERSION
    model: str = ""  # the file that the trainer was written for
    options: list[str] = field(default_factory=list)  # the trainer's defaults
    sources: str = ""  # a digest of all that the C and CUDA were generated from
    written: dict[str, str] = field(default_factory=dict)  # each file's digest, which tells whether it was edited

    def __post_init__(self) -> None:
        texts = [self.model, *self.options]
        if not (isinstance(self.written, dict) and all(isinstance(text, str) for text in texts)):
            raise TypeError

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            return cls(**json.loads(path.read_bytes())) if path.exists() else cls()
        except (ValueError, TypeError) as error:
            raise Error(f"{path} is damaged, or not convgen's. Move it away and compile again") from error

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"
