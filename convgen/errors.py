"""The one exception that users see."""


class Error(Exception):
    """A mistake that the user can mend. The message names the cause."""
