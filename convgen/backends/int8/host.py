"""How a library for this machine runs a graph. Exported code has none of these freedoms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    """Its weights may take several times their size, where that is faster."""

    threads: int = 1  # that share each kernel of one sample
    samples: int = 1  # the most that a kernel may take at once

    @property
    def grids(self) -> list[tuple[int, int]]:
        """The ways to share a kernel: how many threads divide its pixels, and how many its filters."""
        return [(self.threads // count, count) for count in range(1, self.threads + 1) if self.threads % count == 0]
