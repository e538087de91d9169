"""What a streamed layer keeps of its input, and which of those columns it reads."""

from dataclasses import dataclass

_CURSOR_BYTES = 8  # in front of the ring: see templates/backends/common/history.h


@dataclass(frozen=True)
class Ring:
    """A ring buffer of the last `length` columns. A column has `depth` neighbouring elements in each of its `rows`.

    Each step adds `added` columns, and gives `windows` times `taps` of them: tap `k` of window `i` is column
    `first + i * stride + k * dilation`, counted from the oldest. Padding stands for the first `skipped` columns that
    are added, and for all before those.
    """

    rows: int
    depth: int
    length: int
    added: int
    skipped: int
    first: int
    windows: int
    stride: int
    taps: int
    dilation: int

    def bytes(self, itemsize: int) -> int:
        return _CURSOR_BYTES + self.rows * self.length * self.depth * itemsize

    @property
    def columns(self) -> int:
        return self.windows * self.taps

    @property
    def constants(self) -> dict[str, int]:
        """For the C macro RING."""
        return {name.upper(): value for name, value in vars(self).items()}
