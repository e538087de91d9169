"""Decodes all of a sound file, or refuses it. Alone, libsndfile may stop early without a word."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import soundfile  # type: ignore[import-untyped]

from convgen.errors import Error, as_error
from convgen.runtime.engine import Array

_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size) +: (\d+) \(should be (\d+)\)", re.MULTILINE)  # libsndfile's log
_UNKNOWN_SIZE = 0x7FFF0000  # from here up, a header's size was left open by a program that wrote to a pipe
_LARGEST_OGG_PAGE = 27 + 255 * 256
_MP3_SLACK = 2 * 1152  # samples: encoders differ in whether they count their first and last frames
_MP3_BITRATE_RANGE = 32  # above the ratio of the largest frame to the smallest


class SoundFile(soundfile.SoundFile):  # type: ignore[misc]
    least_frames = 0

    def seekable(self) -> bool:
        """Or else soundfile seeks after each read, which spoils the next frames of an MP3."""
        return False

    def blocks_of(self, size: int, path: str) -> Iterator[Array]:
        """Blocks of [sample][channel]. Only the last is shorter than `size`, and it may be empty."""
        count = 0
        while len(block := self.read(size, "float32", always_2d=True)) == size:
            count += size
            yield block
        if (count := count + len(block)) < self.least_frames:
            raise Error(f"{path} is cut short: it has {count:,} of its {self.frames:,} samples")
        yield block


class _OverstatedFile(io.FileIO):
    """Seems longer than it is.

    Where an MP3 states no length, libsndfile guesses one from the file and its first frame, and stops there.
    """

    _is_measured = False

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._is_measured = (offset, whence) == (0, os.SEEK_END)
        return super().seek(offset, whence)

    def tell(self) -> int:
        return super().tell() * (_MP3_BITRATE_RANGE if self._is_measured else 1)


@contextmanager
def open_sound(path: str) -> Iterator[SoundFile]:
    def explained(error: BaseException) -> str:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        return f"{path} is damaged, or is no sound file: {reason}"

    name = path if sys.platform == "win32" else os.fsencode(path)  # soundfile would take only UTF-8
    with as_error(explained, soundfile.SoundFileError, OSError), ExitStack() as stack:
        file = stack.enter_context(SoundFile(name))
        if (sizes := _SHORT_CHUNK.search(file.extra_info)) and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
            raise Error(f"{path} is cut short: it has {int(sizes[2]):,} of its {int(sizes[1]):,} bytes of sound")
        if file.format == "OGG" and _ends_inside_ogg_page(path):
            raise Error(f"{path} is cut short: it ends in the middle of its sound")
        if file.format == "MP3" and _mp3_states_length(path):
            file.least_frames = file.frames - _MP3_SLACK
        elif file.format == "MP3":
            file = stack.enter_context(SoundFile(stack.enter_context(_OverstatedFile(path))))
        yield file


def _ends_inside_ogg_page(path: str) -> bool:
    """The flag for the end of the stream is no guide, as recorders of live sound often leave it out."""
    with Path(path).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LARGEST_OGG_PAGE))
        tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]  # 26 bytes of header, the number of segments, their sizes, and the segments
    return page.startswith(b"OggS") and (len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]))


def _mp3_states_length(path: str) -> bool:
    """Whether the first frame, behind any ID3 tags, is a Xing header with the number of frames."""
    with Path(path).open("rb") as file:
        while (start := file.read(10)).startswith(b"ID3"):
            file.seek(sum(byte << 7 * place for place, byte in enumerate(start[:5:-1])), os.SEEK_CUR)
        header = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})", file.read(48), re.DOTALL)
    return bool(header and header[1][0] & 1 and any(header[2]))
