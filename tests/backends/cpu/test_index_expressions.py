"""Folding never changes an index's value, and a body has only the loops and names that it needs."""

import operator
import random

from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.index import Index, as_index, maximum, minimum
from convgen.backends.cpu.machine import AVX2, Setup
from convgen.runtime.engine import BuildOptions

OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (minimum, min),
    (maximum, max),
]


def test_random_expressions_keep_their_value_and_stay_within_their_bounds():
    draw = random.Random(0)
    for _ in range(300):
        bounds = {name: sorted(draw.choices(range(6), k=2)) for name in "abc"}
        values = {name: draw.randint(*pair) for name, pair in bounds.items()}
        pool = [(Index(name, *bounds[name]), values[name]) for name in bounds]
        pool += [(as_index(number), number) for number in (-2, 0, 1, 3)]
        for _ in range(12):
            (symbolic, plain), (a, x), (b, y) = draw.choice(OPERATIONS), *draw.choices(pool, k=2)
            if plain in (operator.floordiv, operator.mod) and (a.low < 0 or y < 1):
                continue
            index, value = symbolic(a, b), plain(x, y)
            assert eval(str(index).replace("/", "//"), {"imin": min, "imax": max, **values}) == value, index
            assert index.low <= value <= index.high, index
            pool.append((index, value))


def test_what_a_body_does_not_use_is_not_printed():
    code = Code({"samples": as_index(1)}, Setup(AVX2, BuildOptions(batch=1)), ())
    groups, width, unused = code.constants(GROUPS=1, WIDTH=5, UNUSED=7)
    for sample, group, x in code.parallel(sample=code.samples, group=groups, x=width):
        code.let("idle", x * unused)
        code.call("visit", (sample * groups + group) * width + x)
    assert code.lines() == ["  for (long x = 0; x < WIDTH; x++) visit(x);"]
    assert code.used_constants == {"WIDTH": 5}
