"""A build folder's C files: the training step, inference, and their common header."""

import re
from collections.abc import Callable
from functools import partial

from convgen.backends.common.names import comment
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.units import Source


def c_files(name: str, training: Callable[[], Source], inference: Callable[[], Source]) -> dict[str, Callable[[], str]]:
    """A function that prints each file, by its name. A folder that is up to date calls none of them."""
    header = re.sub(r"[^\w.-]", "_", name) + ".h"  # `#include` has no escapes

    def printed(template: str, **sources: Callable[[], Source]) -> str:
        values = {key: source() for key, source in sources.items()}
        return render(f"backends/cpu/{template}.jinja", title=comment(name), header_name=header, **values)

    return {
        f"{name}.c": partial(printed, "model.c", training=training),
        f"{name}_inference.c": partial(printed, "model.c", inference=inference),
        header: partial(printed, "model.h", training=training, inference=inference),
    }
