"""Buffers that live at the same time share memory only as their leads allow."""

from itertools import combinations

import numpy as np
import pytest

from convgen.backends.common.arena import Lead, place


@pytest.mark.parametrize("seed", range(20))
def test_random_lives(seed):
    random = np.random.default_rng(seed)
    sizes = dict(enumerate(random.integers(1, 200, 30).tolist()))
    times = [[result, *{result - 1, int(random.integers(result - 4, result))}] for result in sizes]
    leads = {(t[0], source): Lead(int(random.integers(-9, 90)), (4 * (seed % 4),)) for t in times for source in t[1:]}
    offsets, size = place(times, sizes, leads, alignment=4)
    last = {buffer: time for time, used in enumerate(times) for buffer in used}
    assert all(0 <= offsets[each] <= size - sizes[each] and offsets[each] % 4 == 0 for each in sizes)
    for source, result in combinations(sizes, 2):
        distance = offsets[source] - offsets[result]
        if last[source] >= result and -sizes[source] < distance < sizes[result]:
            assert last[source] == result
            assert distance >= leads[result, source].least or distance in leads[result, source].exact


@pytest.mark.parametrize(("lead", "size"), [(None, 2000), (Lead(100), 1200), (Lead(100, (20,)), 1040), (Lead(0), 1000)])
def test_each_overlap_costs_its_lead(lead, size):
    leads = {("b", "a"): lead, ("c", "b"): lead} if lead else {}
    assert place(["a", "ab", "bc"], dict.fromkeys("abc", 1000), leads, alignment=4)[1] == size
