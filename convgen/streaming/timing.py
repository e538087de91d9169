"""How a stream's readings become steps, and its steps results."""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class Timing:
    """Shapes are as users see them, with their channels first."""

    hop: int  # readings to a step
    lead: int  # steps count from so many readings before the first, whose values do not matter
    warm_up: int  # steps that give no result
    rows: int  # the product of the input's spatial axes in front of time
    output_rows: int | None  # the same for the output, or None if a result is that of a whole window

    @property
    def first_result(self) -> int:
        """The number of readings that it needs."""
        return (self.warm_up + 1) * self.hop - self.lead

    def reading_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[: _time_axis(input_shape, self.rows)]

    def output_axis(self, output_shape: tuple[int, ...]) -> int | None:
        """That of time."""
        return None if self.output_rows is None else _time_axis(output_shape, self.output_rows)

    def result_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(output_shape) if axis != self.output_axis(output_shape))


def _time_axis(shape: tuple[int, ...], rows: int) -> int:
    return next(axis for axis in range(1, len(shape)) if prod(shape[1:axis]) == rows and shape[axis] > 1)
