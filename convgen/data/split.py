"""Checked samples, and selections of them that share their memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from convgen.data.arrays import Namer, checksum, rows_of
from convgen.data.schema import Schema
from convgen.graph.named import SOLE, Named
from convgen.runtime.engine import Array

if TYPE_CHECKING:
    from convgen.data.log import Log

_COPIED_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Split:
    """Samples in their own units and type.

    `inputs` and `targets` may be mapped from files larger than memory, and may hold other splits' samples too.
    For a model with several inputs or outputs, each has a split of its own; see `joined`.
    """

    inputs: Array
    targets: Array
    where: str  # for messages: where they came from
    schema: Schema = field(default_factory=Schema)
    namer: Namer = None
    subset: Array | None = None  # None for every row
    checksum: int | None = None  # of `inputs`, where it is known without reading them
    paths: Sequence[str] = ()  # for each row of `inputs`, its image file, if it has one
    file_hashes: Array | None = None  # for each row, a uint64 hash of its file or table row, at any input size
    groups: Array | None = None  # for each row, its cell in the `group` column, as text
    frames: Array | None = None  # for each row with boxes, where its image lies on the input: left, top, right, bottom
    other_files: Sequence[str] = ()  # all that was read beside `paths`: masks, tables, arrays, lists
    left_out: tuple[str, ...] = ()  # rows, columns, sheets or bands of those files, counted and named
    log: "Log | None" = None  # where the rows of `inputs` are windows, which may overlap
    is_as_given: bool = False  # from a pair of arrays, which no reader has interpreted
    by_input: Mapping[str, "Split"] = field(default_factory=dict)
    by_output: Mapping[str, "Split"] = field(default_factory=dict)

    @staticmethod
    def joined(inputs: Mapping[str, "Split"], outputs: Mapping[str, "Split"]) -> "Split":
        """The `inputs` of some splits and the `targets` of others, row by row. The rest is the first output's."""
        whole = next(iter(outputs.values()))
        inputs, outputs = ({} if SOLE in side else side for side in (inputs, outputs))
        named = tuple((name, each.schema) for name, each in {**inputs, **outputs}.items() if not each.schema.is_blank)
        return replace(whole, schema=replace(whole.schema, named=named), by_input=inputs, by_output=outputs)

    def of(self, name: str) -> "Split":
        """These samples of one input or output."""
        if name:
            return replace(
                {**self.by_input, **self.by_output}[name], subset=self.subset, where=self.where, groups=self.groups
            )
        return replace(self, schema=self.schema.of(SOLE), by_input={}, by_output={}) if self.has_several else self

    @property
    def has_several(self) -> bool:
        return bool(self.by_input or self.by_output)

    @property
    def each_input(self) -> dict[str, "Split"]:
        return {name: self.of(name) for name in self.by_input or [SOLE]}

    @property
    def each_output(self) -> dict[str, "Split"]:
        return {name: self.of(name) for name in self.by_output or [SOLE]}

    def with_outputs(self, outputs: Mapping[str, "Split"]) -> "Split":
        return Split.joined(self.each_input, outputs) if self.has_several else outputs[SOLE]

    @property
    def arrays(self) -> tuple[Named[Array], Named[Array]]:
        """All inputs and all targets, with any other splits' rows."""
        inputs = {name: each.inputs for name, each in self.by_input.items()} or self.inputs
        return inputs, {name: each.targets for name, each in self.by_output.items()} or self.targets

    def __len__(self) -> int:
        return len(self.inputs if self.subset is None else self.subset)

    @cached_property
    def rows(self) -> Array:
        """The int64 numbers of this split's samples in `inputs` and `targets`."""
        return np.arange(len(self.inputs), dtype=np.int64) if self.subset is None else self.subset

    @property
    def windows(self) -> "Log | None":
        """This split's own part of `log`."""
        return self.log and self.log.select(self.rows)

    def take(self, which: slice | Array) -> tuple[Array, Array]:
        """The inputs and targets of some samples, counted within this split."""
        rows = self._rows_at(which)
        return self.inputs[rows], self.targets[rows]

    def batch(self, which: slice | Array) -> tuple[Named[Array], Named[Array]]:
        """As `take`, for all inputs and outputs: what an engine takes."""
        (inputs, targets), rows = self.arrays, self._rows_at(which)
        return rows_of(inputs, rows), rows_of(targets, rows)

    @property
    def most_at_once(self) -> int | None:
        """How many samples to take at a time, where taking them copies them."""
        return None if self.subset is None else _COPIED_VALUES // max(1, prod(self.inputs.shape[1:]))

    def _rows_at(self, which: slice | Array) -> slice | Array:
        in_place = self.subset is None and isinstance(which, slice) and which.step in (None, 1)
        return which if in_place else self.rows[which]

    def select(self, which: slice | Array) -> "Split":
        """Some of the samples, with no copy of them."""
        return replace(self, subset=np.ascontiguousarray(self.rows[which]))

    def name(self, number: int) -> str:
        """Which file or row a sample is."""
        row = int(self.rows[number])
        return self.namer(row) if self.namer else f"row {row}"

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the samples do, and not when their files are only moved or touched."""
        inputs = (checksum(s.inputs) if s.checksum is None else s.checksum for s in self.each_input.values())
        sums = (*inputs, *(checksum(each.targets) for each in self.each_output.values()), checksum(self.rows))
        return "-".join([str(len(self)), *(f"{each:08x}" for each in sums)])
