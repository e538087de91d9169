"""Builds the body of a kernel's C function, statement by statement, and prints it once.

The methods that open a C block are generators that yield once, so a Python `for` over one reads as the loop that it
prints. A loop of one iteration prints only its body, and a constant or an index that nothing uses is not declared.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from math import ceil
from typing import TypeAlias

from convgen.backends.common.line_breaking import listed
from convgen.backends.cpu.kernels.index import (
    Index,
    Integer,
    Range,
    Symbol,
    as_index,
    between,
    block_at,
    call,
    maximum,
    minimum,
    product,
)
from convgen.backends.cpu.kernels.syntax import Block, Declaration, printed
from convgen.backends.cpu.machine import Setup
from convgen.graph.tensor import DType

UNROLL, NO_UNROLL = "UNROLL ", "NO_UNROLL "
_LINE_CYCLES = 5  # for a core to get a cache line from memory, with many on their way
C_TYPES = {
    DType.REAL: "real",
    DType.FLOAT64: "double",
    DType.BFLOAT16: "bfloat16",
    DType.INT32: "int32_t",
    DType.UINT16: "uint16_t",
    DType.UINT8: "uint8_t",
}


Extent: TypeAlias = Range | Integer  # a number is the range from 0 up to it
Moves: TypeAlias = Sequence[tuple[Index, Integer]]  # pointers that advance with each iteration of a loop, and how far


def load(pointer: Index) -> str:
    """A vector of reals, whatever the elements' type."""
    return f"load({pointer})" if pointer.dtype is DType.REAL else f"load_{pointer.dtype.value}({pointer})"


class Code:
    """`parameters` are the function's, or constants in their place. `share` may be left out."""

    def __init__(
        self, parameters: Mapping[str, Index], setup: Setup, nontemporal: Sequence[str], prefetch_rate: float = 0
    ) -> None:
        self.parameters, self.nontemporal, self.prefetch_rate = parameters, nontemporal, prefetch_rate
        self.samples, self.lanes = parameters["samples"], Index("LANES", setup.lanes, setup.lanes, (Symbol(),))
        self.unrolled_loops = 0
        self.most_samples = self.samples.high
        self._constants: dict[str, Index] = {}
        self._open = [Block("", set(parameters))]

    def __getitem__(self, parameter: str) -> Index:
        return self.parameters[parameter]

    def limit_samples(self, most: int) -> None:
        """Bounds `samples` by `most`, so that more loops simplify away. The function then takes no larger batch."""
        self.samples, self.most_samples = self.samples.within(0, most), most

    @property
    def has_band(self) -> bool:
        """Whether a call gets a `band` of pixels, in place of whole `samples`."""
        return "band" in self.parameters

    def pixels(self, per_sample: Integer, fold: int = 1) -> Index:
        """How many pixels a call of a pointwise kernel gets, where `fold` count as one."""
        return self["band"] // fold if self.has_band else self.samples * per_sample

    def constant(self, name: str, value: int) -> Index:
        constant = self._constants.setdefault(name, Index(name, value, value, (Symbol(),)))
        assert constant.value == value, name
        return constant

    def constants(self, **values: int) -> list[Index]:
        return [self.constant(name, value) for name, value in values.items()]

    @property
    def used_constants(self) -> dict[str, int]:
        return {name: each.low for name, each in self._constants.items() if each.symbols[0].is_used}

    def enum(self) -> str:
        """Declares the constants that are used."""
        constants = [f"{name} = {value}" for name, value in self.used_constants.items()]
        return listed("enum { ", constants, "  ", " " * 9) + " };\n" if constants else ""

    @property
    def names(self) -> set[str]:
        """Those in scope."""
        return self._open[-1].names

    def line(self, text: str) -> None:
        self._open[-1].statements.append(text)

    def call(self, function: str, *arguments: object) -> None:
        self.line(f"{function}({', '.join(map(str, arguments))});")

    def declare(self, c_type: str, name: str, value: Index | str = "", size: str = "") -> str:
        """A variable that is no index. `size` is such as `[4]`. Gives its name."""
        name = self._fresh(name)
        declarator = f"{name}{size} = {value}" if value else name + size
        self._open[-1].statements.append(Declaration(c_type, declarator, Symbol(is_used=True)))
        return name

    def vector(self, name: str, value: str) -> str:
        return self.declare("const vec", name, value)

    def let(self, name: str, value: Index) -> Index:
        """Names an index, unless it is a number or a name already."""
        if value.value is not None or value.text.isidentifier():
            return value
        return self._variable("const long", "", name, value)

    def pointer(self, name: str, value: Index, qualifier: str = "const ") -> Index:
        return self._variable(qualifier + C_TYPES[value.dtype], "*", name, value)

    def range(self, name: str, value: Index, last_begin: int, last_end: int) -> Range:
        """Names a `Range` that a C function gives."""
        both = self._variable("const Range", "", name, value)
        begin = Index(f"{both.text}.begin", 0, last_begin, both.symbols)
        return between(begin, Index(f"{both.text}.end", 0, last_end, both.symbols))

    def static_array(self, c_type: str, name: str, size: Integer, values: Sequence[object] = ()) -> Index:
        """Zeros, unless there are `values`. It is declared at the top of the function."""
        name, length = self._unused(name), as_index(size)
        declarator, symbol = f"{name}[{length.text}]", Symbol(length.symbols)
        if values:
            declarator = listed(f"{declarator} = {{", map(str, values), " " * 20, " " * 6).lstrip() + "}"
        self._open[0].statements.insert(0, Declaration(f"static {c_type}", declarator, symbol))
        for block in self._open:
            block.names.add(name)
        return Index(name, symbols=(symbol,))

    def zeros(self, tensor: str, size: Index) -> Index:
        """A row that stands in for a tensor's padding."""
        return self.static_array(C_TYPES[self[tensor].dtype], f"{tensor}_zeros", size + self.lanes)

    def lookup(self, name: str, values: Sequence[int], index: Index) -> Index:
        """`values[index]`. Evenly spaced values need no table."""
        step = values[1] - values[0] if len(values) > 1 else 0
        if all(value == values[0] + step * i for i, value in enumerate(values)):
            found = index * step + values[0] if step >= 0 else as_index(values[0]) - index * -step
        else:
            table = self.static_array("const int", f"{name}_table", len(values), values)
            found = Index(f"(long){table.text}[{index.text}]", symbols=table.symbols + index.symbols)
        return self.let(name, found.within(min(values), max(values)))

    def block(self, header: str) -> Iterator[None]:
        self._open.append(Block(header, set(self.names)))
        self._open[-2].statements.append(self._open[-1])
        yield
        self._open.pop()

    def scope(self, parameters: Mapping[str, Index], setup: Setup) -> Iterator[Code]:
        """A block for another job's body, with its own constants and its own names for the parameters."""
        inner = Code({**{name: Index(name) for name in self.names}, **parameters}, setup, ())
        yield inner
        self.unrolled_loops += inner.unrolled_loops
        for line in ("{", "  " + " ".join(inner.enum().split()), *inner.lines(), "}"):
            self.line(line)

    def when(self, condition: Index) -> Iterator[None]:
        if condition.value is None:
            yield from self.block(f"if ({condition})")
        elif condition.value:
            yield

    def branches(self, condition: Index) -> Iterator[bool]:
        """Yields True inside an `if`, and then False inside its `else`."""
        yield from (True for _ in self.when(condition))
        if condition.value != 1:
            yield from (False for _ in (self.block("else") if condition.value is None else [None]))

    def loop(self, name: str, over: Extent, step: Integer = 1, pragma: str = "", moves: Moves = ()) -> Iterator[Index]:
        over, step = over if isinstance(over, Range) else between(0, over), as_index(step)
        begin, end = over.begin, over.end
        if over.length.low >= 1 and over.length.high <= step.low:
            yield begin
            return
        last = max(begin.low, end.high - 1)
        if begin.value is not None and step.value:
            last -= (last - begin.low) % step.low
        variable = Index(self._unused(name), begin.low, last)
        steps = (f"{x}++" if as_index(by).value == 1 else f"{x} += {by}" for x, by in [(variable, step), *moves])
        self.unrolled_loops += pragma == UNROLL
        for _ in self.block(f"{pragma}for (long {variable} = {begin}; {variable} < {end}; {', '.join(steps)})"):
            self._fresh(variable.text)
            yield variable

    def nest(self, names: Sequence[str], ranges: Sequence[Extent], pragma: str = "") -> Iterator[list[Index]]:
        """A loop for each range, the first outermost."""
        if not ranges:
            yield []
        for outer in self.loop(names[0], ranges[0], pragma=pragma) if ranges else ():
            yield from ([outer, *inner] for inner in self.nest(names[1:], ranges[1:], pragma))

    def blocks(self, name: str, over: Extent, size: Integer) -> Iterator[Range]:
        """Cuts a range into blocks. An empty range may give an empty block."""
        over, size = over if isinstance(over, Range) else between(0, over), as_index(size)
        if over.length.high <= size.low:
            yield over
            return
        for begin in self.loop(name, over, size):
            block = Range(begin, begin + size, size) if size.value == 1 else block_at(begin, size, over.end)
            yield replace(block, length=block.length.within(1, size.high))

    def vectors(self, size: Index, over: Range | None = None, pragma: str = "") -> Iterator[tuple[Index, Index]]:
        """The first channel of each vector, and how many of its lanes lie within `size`."""
        for c in self.loop("c", over or size, self.lanes, pragma):
            yield c, self.let("lanes", self.lanes_at(c, size))

    def lanes_at(self, start: Index, size: Index) -> Index:
        if size.low % self.lanes.low == 0:
            return self.lanes
        return size if size.low < self.lanes.low else call("lanes_at", start, size, low=1, high=self.lanes.low)

    def split(self, items: Index, name: str = "mine") -> Range:
        """This share's part of the numbers below `items`."""
        return self.part(name, items, self["share"]) if "share" in self.parameters else between(0, items)

    def part(self, name: str, items: Index, share: Index) -> Range:
        return self.range(name, call("share_range", items, share), items.high, items.high)

    def run_begin(self, items: Index) -> Index:
        """The first of the `items` that this thread has run without a gap, in this share and those just before it."""
        if "share" not in self.parameters:
            return as_index(0)
        return self.let("run_begin", call("run_start", items, self["share"], low=0, high=items.high))

    def parallel(self, **sizes: Integer) -> Iterator[list[Index]]:
        """One loop over this share's part of a loop nest, whose variables and sizes are given from the outermost."""
        looped = [name for name, size in sizes.items() if as_index(size).value != 1]
        for item in self.loop(looped[0] if len(looped) == 1 else "item", self.split(product(sizes.values()))):
            yield self.unravel(item, **sizes)

    def unravel(self, item: Index, /, **sizes: Integer) -> list[Index]:
        """The coordinates of a row-major index."""
        coordinates, all_sizes = [], [as_index(size) for size in sizes.values()]
        for at, (name, size) in enumerate(zip(sizes, all_sizes, strict=True)):
            quotient = item // product(all_sizes[at + 1 :])
            is_outermost = all(outer.value == 1 for outer in all_sizes[:at]) and size.value != 1
            coordinates.append(self.let(name, quotient.within(0, size.high - 1) if is_outermost else quotient % size))
        return coordinates

    def load_within(self, start: Index, first: Index, size: Index) -> str:
        """A vector from element `first` on, with zeros from `size` on."""
        return f"first_lanes({load(start + first)}, {maximum(0, minimum(self.lanes, size - first))}, 0)"

    def store(self, pointer: Index, vector: str, lanes: Index) -> None:
        """Writes the first `lanes` lanes, converted to the elements' type."""
        if pointer.dtype is not DType.REAL:
            self.line(f"store_{pointer.dtype.value}({pointer}, {vector}, {lanes});")
        elif lanes.value == self.lanes.value:
            self.line(f"store({pointer}, {vector});")
        else:
            self.line(f"store_first({pointer}, {vector}, {lanes});")

    def prefetching(self, steps: Integer, cycles: float) -> str:
        """In front of an innermost loop of `steps`, each of `cycles`. Gives the statement that each step must run."""
        if not self.prefetch_rate:
            return ""
        lines = min(ceil(self.prefetch_rate * cycles), ceil(cycles / _LINE_CYCLES))
        cursor = self.declare("Cursor", "cursor", f"claim_lines({self['prefetcher']}, {as_index(steps) * lines})")
        return f"prefetch_lines(&{cursor}, {lines});"

    def lines(self) -> list[str]:
        return "\n".join(printed(self._open[0], "  ")).splitlines()  # a table has several

    def _unused(self, name: str) -> str:
        names = self.names
        return name if name not in names else next(new for n in count(2) if (new := f"{name}_{n}") not in names)

    def _fresh(self, name: str) -> str:
        self.names.add(name := self._unused(name))
        return name

    def _variable(self, c_type: str, star: str, name: str, value: Index) -> Index:
        name, symbol = self._fresh(name), Symbol(value.symbols)
        self._open[-1].statements.append(Declaration(c_type, f"{star}{name} = {value.text}", symbol))
        return Index(name, value.low, value.high, (symbol,), dtype=value.dtype)


class RowPointers:
    """A local array of pointers into a tensor."""

    def __init__(self, code: Code, tensor: str, count: Index) -> None:
        self.dtype, self.count = code[tensor].dtype, count
        self.name = f"{tensor}_rows"
        code.line(f"const {C_TYPES[self.dtype]} *{self.name}[{count}];")

    def __getitem__(self, row: Integer) -> Index:
        index = as_index(row)
        return Index(f"{self.name}[{index.text}]", symbols=index.symbols, dtype=self.dtype)
