"""What an engine knows of a module without its graphs: the names, sizes and addresses of all that goes in and out."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BFLOAT16 = "bfloat16"  # NumPy has no such type; it is the upper half of a float32


class StateView(NamedTuple):
    """Where a tensor lies in the state. `start` and `stop` count bytes."""

    start: int
    stop: int
    dtype: str

    def encode(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        if self.dtype != _BFLOAT16:
            return np.ascontiguousarray(values, self.dtype).view(np.uint8)
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16).view(np.uint8)

    def decode(self, raw: NDArray[np.uint8]) -> NDArray[Any]:
        if self.dtype != _BFLOAT16:
            return raw.view(self.dtype)
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


class Row:
    """Named tensors of reals that an engine copies to or from the state in one piece, once for each step."""

    def __init__(self, views: Mapping[str, StateView], precision: str) -> None:
        self.views, self.dtype = views, np.dtype(precision)
        self.start = min((view.start for view in views.values()), default=0)
        self.width = (max((view.stop for view in views.values()), default=0) - self.start) // self.dtype.itemsize
        self.columns: dict[str, int | slice] = {}
        for name, view in views.items():
            first, stop = ((offset - self.start) // self.dtype.itemsize for offset in (view.start, view.stop))
            self.columns[name] = first if stop == first + 1 else slice(first, stop)
        self._indices = [(name, np.s_[:, column]) for name, column in self.columns.items()]

    def pack(self, values: Mapping[str, ArrayLike], steps: int) -> NDArray[Any]:
        """A row for each step. A value with no step axis serves all steps, and other names are ignored."""
        rows = np.zeros((steps, self.width), self.dtype)
        for name, column in self.columns.items():
            rows[:, column] = values[name]
        return rows

    def unpack(self, rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
        views = {}
        for name, index in self._indices:  # on every call's path, where a comprehension is slower
            views[name] = rows[index]
        return views


@dataclass(frozen=True, eq=False)
class ProgramInterface:
    inputs: tuple[str, ...]  # per sample
    sample_outputs: Mapping[str, int]  # the elements that each has for a sample
    step_outputs: Row
    writes_state: bool
    training: bool


@dataclass(frozen=True)
class Interface:
    batch: int
    precision: str
    state: Mapping[Hashable, StateView]  # by tensor
    state_bytes: int  # with the space through which step inputs and step outputs pass
    inputs: tuple[str, ...]  # per sample, in the order in which generated code numbers them
    outputs: tuple[str, ...]  # likewise
    step_inputs: Row
    programs: Mapping[str, ProgramInterface]

    def in_mode(self, *, training: bool) -> tuple[str, ...]:
        return tuple(name for name, program in self.programs.items() if program.training == training)

    def of(self, programs: Iterable[str]) -> ProgramInterface:
        """That of a step which runs these programs."""
        parts = [self.programs[name] for name in programs]
        return ProgramInterface(
            tuple(name for name in self.inputs if any(name in part.inputs for part in parts)),
            {name: size for part in parts for name, size in part.sample_outputs.items()},
            Row({name: view for part in parts for name, view in part.step_outputs.views.items()}, self.precision),
            any(part.writes_state for part in parts),
            any(part.training for part in parts),
        )
