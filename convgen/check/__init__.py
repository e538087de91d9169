"""`convgen check`: are the generated gradients right?"""

from convgen.check.comparisons import Report, check

__all__ = ["Report", "check"]
