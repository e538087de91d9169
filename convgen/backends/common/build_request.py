"""An order for a target."""

from collections.abc import Callable
from dataclasses import dataclass

from convgen.graph.programs import Programs
from convgen.graph.state import StateLayout
from convgen.runtime.engine import BuildOptions


@dataclass(frozen=True)
class Recipe:
    """Equal keys mean equal programs and options, so a target that has cached a key need not derive them."""

    key: str
    options: BuildOptions
    layout: StateLayout
    output_size: int  # elements per sample
    programs: Callable[[], Programs]
