"""What an export with `NAME_push` has in place of whole samples."""

from dataclasses import dataclass

from convgen.language import Definition
from convgen.streaming.timing import Timing

PROGRESS_BYTES = 64  # at the arena's end, which stays aligned: see templates/exporters/c/stream/push.c.jinja


@dataclass(frozen=True)
class Streaming:
    timing: Timing
    reading_shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    first_result: int  # as the caller counts: a front end makes these samples of sound
    hop: int

    @staticmethod
    def of(definition: Definition, timing: Timing) -> "Streaming":
        shapes = timing.reading_shape(definition.input_shape), timing.result_shape(definition.output_shape)
        return Streaming(timing, *shapes, timing.first_result, timing.hop)
