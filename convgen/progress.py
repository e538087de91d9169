"""How long work and guesses are shown. Cheap to import."""

import sys
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def _on_a_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


# For tqdm. Its own format would push the accuracy off a terminal of 80 columns.
BAR_STYLE: dict[str, Any] = {
    "bar_format": "{l_bar}{bar}| {remaining}, {rate_noinv_fmt}{postfix}",
    "unit": " samples",
    "unit_scale": True,
    "leave": False,
    "mininterval": 0.1 if _on_a_terminal() else 2,  # a log keeps every frame
}
_ERASE_LINE = "\r\x1b[K"


def bar(description: str, total: int | None, unit: str = " samples", **options: Any) -> "tqdm[NoReturn]":
    """It appears only once the work has taken a second, unless `options`, which are tqdm's, say otherwise."""
    from tqdm import tqdm

    # All share a line. A bar below another would leave the cursor at that line's end, where the results then start.
    style: dict[str, Any] = {**BAR_STYLE, "unit": unit, "delay": 1, "position": 0, **options}
    return tqdm(desc=description, total=total, **style)


def stage_bar(description: str, total: int, delay: float = 0.5) -> "tqdm[NoReturn]":
    """For a few steps of unlike length, which tell no rate. Only a terminal shows it."""
    return bar(description, total, bar_format="{l_bar}{bar}| {elapsed}", delay=delay, miniters=0, disable=None)


def note(text: str) -> None:
    """It takes the line of any bar, which then goes on below it."""
    print(f"{_ERASE_LINE if _on_a_terminal() else ''}note: {text}", file=sys.stderr)
