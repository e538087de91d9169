"""Decodes all of a sound file, or refuses it. Alone, libsndfile may stop early without a word."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import soundfile  # type: ignore[import-untyped]

from convgen.errors import Error, as_error
from convgen.runtime.engine import Array

_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size) +: (\d+) \(should be (\d+)\)", re.MULTILINE)  # libsndfile's log
_UNKNOWN_SIZE = 0x7FFF0000  # from here up, a header's size was left open by a program that wrote to a pipe
_LARGEST_OGG_PAGE = 27 + 255 * 256
_VAGUE_ERRORS = (7, 29)  # libsndfile's for a bad MP3: "does not exist", and "internal error"
_LEAST_SURPLUS = 2048  # bytes behind a file's stated end: fewer are padding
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
        while len(block := self._next_block(size)) == size:
            count += size
            yield block
        if (count := count + len(block)) < self.least_frames:
            raise Error(f"{path} is cut short: it has {count:,} of its {self.frames:,} samples")
        yield block

    def _next_block(self, size: int) -> Array:
        block: Array = self.read(size, "float32", always_2d=True)
        return block


class _OpenEndedMp3(SoundFile):
    """One that states no length. It may end inside a frame, as a recording of a stream does."""

    def _next_block(self, size: int) -> Array:
        block = np.full((size, self.channels), np.nan, np.float32)
        try:
            return block[: len(self.read(out=block))]
        except soundfile.SoundFileError:
            if self.name.read(1):
                raise
            return block[~np.isnan(block[:, 0])]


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
        is_vague = getattr(error, "code", None) in _VAGUE_ERRORS
        return f"{path} is damaged, or is no sound file" + f": {reason}" * (not is_vague)

    name = path if sys.platform == "win32" else os.fsencode(path)  # soundfile would take only UTF-8
    with as_error(explained, soundfile.SoundFileError, OSError), ExitStack() as stack:
        file = stack.enter_context(SoundFile(name))
        if (sizes := _SHORT_CHUNK.search(file.extra_info)) and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
            raise Error(f"{path} is cut short: it has {int(sizes[2]):,} of its {int(sizes[1]):,} bytes of sound")
        if file.format in ("WAV", "WAVEX"):
            _check_wav_end(path)
        if file.format == "OGG":
            _check_ogg_end(path)
        if file.format == "MP3" and _mp3_states_length(path):
            file.least_frames = file.frames - _MP3_SLACK
        elif file.format == "MP3":
            file = stack.enter_context(_OpenEndedMp3(stack.enter_context(_OverstatedFile(path))))
        yield file


def _goes_on(path: str) -> Error:
    return Error(
        f"{path} goes on past the end that it states, as files do that are joined or never closed. Save it anew"
    )


def _check_wav_end(path: str) -> None:
    with Path(path).open("rb") as file:
        if (start := file.read(8)).startswith(b"RIFF"):
            file.seek(int.from_bytes(start[4:], "little"), os.SEEK_CUR)
            rest = file.read(_LEAST_SURPLUS)
            if len(rest) == _LEAST_SURPLUS and any(rest) and not re.match(rb"\0?(ID3|id3 |LIST|APETAGEX)", rest):
                raise _goes_on(path)


def _check_ogg_end(path: str) -> None:
    """The flag for the end of the stream is no guide, as recorders of live sound often leave it out."""
    with Path(path).open("rb") as file:
        first = file.read(18)
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LARGEST_OGG_PAGE))
        tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]  # 26 bytes of header, the number of segments, their sizes, and the segments
    if not page.startswith(b"OggS"):
        return
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise Error(f"{path} is cut short: it ends in the middle of its sound")
    if page[14:18] != first[14:]:  # the streams' serial numbers
        raise _goes_on(path)


def _mp3_states_length(path: str) -> bool:
    """Whether the first frame is a Xing header with the number of frames. More frames behind those are refused."""
    with Path(path).open("rb") as file:
        start = _behind_tags(file)
        header = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", file.read(64), re.DOTALL)
        if not (header and header[1][0] & 1 and any(header[2])):
            return False
        if header[1][0] & 2 and (size := int.from_bytes(header[3])):
            file.seek(start + size)
            _behind_tags(file)
            if len(rest := file.read(_LEAST_SURPLUS)) == _LEAST_SURPLUS and re.match(rb"\xff[\xe0-\xfe]", rest):
                raise _goes_on(path)
    return True


def _behind_tags(file: IO[bytes]) -> int:
    """Moves past any ID3 tags, and gives that place."""
    while (start := file.read(10)).startswith((b"ID3", b"TAG")):
        size = sum(byte << 7 * place for place, byte in enumerate(start[:5:-1])) if start[0] == ord("I") else 118
        file.seek(size, os.SEEK_CUR)
    return file.seek(-len(start), os.SEEK_CUR)
