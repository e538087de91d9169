"""A generated train.py imports the look of its progress bar from here."""

from convgen.util.progress import BAR_STYLE

__all__ = ["BAR_STYLE"]
