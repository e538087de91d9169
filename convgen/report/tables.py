"""Plain-text tables."""

from collections.abc import Sequence


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The first `text_columns` are set to the left, and the others, numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    formats = [f"{{:{'<' if i < text_columns else '>'}{width}}}" for i, width in enumerate(widths)]
    lines = (headings, ["-" * width for width in widths], *rows)
    return ["  ".join(formats).format(*line).rstrip() for line in lines]
