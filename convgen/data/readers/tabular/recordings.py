"""A log's readings in the order of time, and where a window must stop: at a new file, group or part, and at a gap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from math import prod

import numpy as np

from convgen.data.cache import concatenate_blocks
from convgen.data.log import ranges
from convgen.data.names import counted
from convgen.data.readers.tabular.column_roles import column_roles
from convgen.data.readers.tabular.formats import TableSource
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.readers.tabular.timestamps import read_times, time_columns, time_texts
from convgen.data.schema import ModelSpec, sizes
from convgen.errors import Error
from convgen.runtime.engine import Array

_BLOCK = 1 << 16  # readings
_GAP = 1.75  # usual steps: more than jitter, and less than one missing reading
_STEPS_SEEN = 10_000


def changes(values: Array) -> Array:
    """The numbers of the rows that differ from the one before."""
    found = [np.zeros(0, np.int64)]
    for at in range(0, len(values) - 1, _BLOCK):
        block = values[at : at + _BLOCK + 1]
        found.append(at + 1 + np.flatnonzero((block[1:] != block[:-1]).reshape(len(block) - 1, -1).any(axis=1)))
    return np.concatenate(found)


class Recordings:
    """Numbers of readings count in the order of time within each group, which need not be that of the table's rows."""

    def __init__(self, sources: Sequence[TableSource], spec: ModelSpec, *, labelled: bool) -> None:
        assert spec.window
        if len(spec.input_shape) < 2:
            raise Error(f"`window` needs an input with time as its last axis, such as {spec.input_shape[0]}x128")
        *self.reading_shape, self.length = spec.input_shape
        self.stride, self._largest_step = spec.window.stride or max(1, self.length // 2), spec.window.gap
        outputs = spec.output_shape[:1] if spec.gives_map else spec.output_shape
        for_rows = replace(spec, input_shape=(prod(self.reading_shape),), output_shape=outputs, channel_axis=None)
        self.table = table = Table(sources, for_rows)
        clocks = time_columns(table, for_rows)
        self.time = next(iter(clocks), None)
        self.group = group = spec.schema.group if spec.group is None else spec.group
        if isinstance(group, str) and "(" in group and ColumnIndex(table.names).of(group) is None:
            group = None  # a pattern for the files' paths
        times = [table.names[at] or at for at in clocks if at not in ColumnIndex(table.names).among(spec.features)]
        self.spec = replace(for_rows, group=group, drop=(*spec.drop, *times))
        self.roles = roles = column_roles(table, self.spec, labelled=labelled)
        if roles.files or roles.packed:
            raise Error(f"`window` cuts a table with a reading in each row, but the rows of {table.where} are samples")
        if labelled and not roles.labels and (texts := [at for at in roles.features if not table.is_numeric(at)]):
            count = len(roles.features) - len(texts)
            raise Error(
                f"{table.where} has {counted(count, 'column')} of numbers beside {table.listed(texts)}, but the "
                f"model's input is {sizes(spec.input_shape)}. Write `input {count}x{self.length}`"
            )
        self.numbers = Numbers(table, roles.features + roles.labels * labelled)
        self._order = self._grouped_order()
        self.readings = self.ordered(self.numbers.read(roles.features)[0])

    def ordered(self, values: Array) -> Array:
        """Something for each of the table's rows, for each reading."""
        if (order := self._order) is None:
            return values
        return concatenate_blocks(values[order[at : at + _BLOCK]] for at in range(0, len(order), _BLOCK))

    def rows(self, readings: Array) -> Array:
        return readings if self._order is None else np.asarray(self._order[readings])

    def place(self, reading: int) -> str:
        return self.table.line_name(int(self.rows(np.array(reading))))

    def files(self, readings: Array) -> Array:
        """The number of each one's source."""
        return np.asarray(self.table.locations[self.rows(readings), 0])

    def _grouped_order(self) -> Array | None:
        """The rows by file and group, if the groups take turns, as several devices do in one log."""
        if self.roles.group is None:
            return None
        names, codes = self.table.factorize(self.roles.group)
        turns = sum(np.count_nonzero(np.diff(codes[at : at + _BLOCK + 1])) for at in range(0, len(codes), _BLOCK))
        if turns <= max(2 * len(names) * len(self.table.sources), len(codes) / self.length):
            return None
        return np.lexsort((codes, self.table.locations[:, 0]))

    @cached_property
    def bounds(self) -> Array:
        """The first reading of each recording, and then the number of readings."""
        table, ids = self.table, self.roles.ids
        names_recordings = ids is not None and ids != self.time and len({*table.head(ids)[:2]}) == 1
        columns = [
            at for at in (self.roles.group, table.part_column, ids if names_recordings else None) if at is not None
        ]
        marks = [table.locations[:, :1], *(table.factorize(at)[1] for at in columns)]
        return np.unique(np.concatenate([[0, len(self.readings)], *(changes(self.ordered(each)) for each in marks)]))

    @cached_property
    def _times(self) -> Array | None:
        return None if self.time is None else self.ordered(read_times(self.table, self.time))

    @cached_property
    def usual_steps(self) -> Array:
        """For each recording, the median time from one reading to the next. NaN where there is none."""
        steps = np.full(len(self.bounds) - 1, np.nan)
        for number, (first, stop) in enumerate(pairwise(self.bounds.tolist())) if self._times is not None else ():
            assert self._times is not None
            some = np.arange(first, stop - 1, (stop - first) // _STEPS_SEEN + 1)
            if len(forward := (found := self._times[some + 1] - self._times[some])[found > 0]):
                steps[number] = np.median(forward)
        return steps

    @cached_property
    def gaps(self) -> Array:
        """The first reading behind each. Time may start again where the label changes."""
        found, times = [np.zeros(0, np.int64)], self._times
        for (first, stop), usual in zip(pairwise(self.bounds.tolist()), self.usual_steps.tolist(), strict=True):
            for at in range(first, stop - 1, _BLOCK) if times is not None else ():
                assert times is not None
                steps = np.diff(times[at : min(at + _BLOCK + 1, stop)])
                for late in np.flatnonzero(steps <= 0).tolist():
                    if not (steps[late] < -usual * self.length / 2 and self._has_new_label(at + late + 1)):
                        raise self._out_of_order(at + late + 1, is_repeated=not steps[late])
                found.append(at + 1 + np.flatnonzero((steps < 0) | (steps > (self._largest_step or _GAP * usual))))
        return np.concatenate(found)

    def _has_new_label(self, reading: int) -> bool:
        if len(self.roles.labels) != 1:
            return False
        texts, codes = self.table.factorize(self.roles.labels[0])
        before, after = codes[self.rows(np.array([reading - 1, reading]))]
        return bool(before != after and len(texts) * self.length <= len(codes))  # amounts change all the time

    def _out_of_order(self, reading: int, *, is_repeated: bool) -> Error:
        assert self.time is not None
        before, now = time_texts(self.table, self.time)(self.rows(np.array([reading - 1, reading])))
        place, earlier = self.place(reading), self.place(reading - 1)
        groups = "If the table holds several recordings, name the column that tells them apart with `group`"
        if not is_repeated:
            return Error(f"{place}: the time {now} is before {before}, that of {earlier}. Sort the rows. {groups}")
        return Error(
            f"{place}: the time {now} repeats that of {earlier}. Remove repeated rows. {groups}. If its clock is "
            f"coarser than its readings, and it has no gaps, write `drop {self.table.quoted(self.time)}` and no `time=`"
        )

    @cached_property
    def stretches(self) -> Array:
        """As `bounds`, for what no window may cross."""
        return np.union1d(self.bounds, self.gaps)

    def starts(self, stride: int | None = None, *, to_the_end: bool = False) -> Array:
        """Of the windows. With `to_the_end`, a last one ends where its stretch does."""
        firsts, room, stride = self.stretches[:-1], np.diff(self.stretches) - self.length, stride or self.stride
        counts = np.where(room < 0, 0, (-(-room // stride) if to_the_end else room // stride) + 1)
        if not counts.any():
            raise Error(
                f"{self.table.where} has no {self.length:,} readings in a row, which a window takes. The most is "
                f"{room.max() + self.length:,}{self._hint_for_gaps()}"
            )
        return ranges(firsts, counts, stride).clip(max=np.repeat(firsts + room, counts))

    def _hint_for_gaps(self) -> str:
        if (times := self._times) is None or not len(gaps := self.gaps):
            return ""
        step = f"{np.median(times[gaps] - times[gaps - 1]):.4g}"
        found = f"{counted(len(gaps), 'gap')}, typically of {step} where a step is {np.nanmedian(self.usual_steps):.4g}"
        return f". It has {found}: `window gap=` sets the longest step that is none"

    def left_out(self) -> list[str]:
        lines, lengths, where = [], np.diff(self.stretches), self.table.where
        if len(gaps := self.gaps):
            lines.append(
                f"the windows across {counted(len(gaps), 'gap')} in {where}, such as before {self.place(gaps[0])}"
            )
        if (is_short := lengths < self.length).any():
            count, first = (
                counted(int(lengths[is_short].sum()), "reading"),
                self.place(self.stretches[is_short.argmax()]),
            )
            lines.append(f"{count} of {where} in stretches that are shorter than a window, such as from {first}")
        return lines
