import random
from itertools import pairwise

import pytest

from shardmill.storage.ranges import coalesce


def bounds(*arguments, **options):
    return [(start, stop, members.tolist()) for start, stop, members in coalesce(*arguments, **options)]


def test_ranges_share_a_read_up_to_a_gap_and_a_size():
    starts, stops = [20, 0, 5, 12], [21, 4, 10, 13]
    assert bounds(starts, stops) == [(0, 4, [1]), (5, 10, [2]), (12, 13, [3]), (20, 21, [0])]
    assert bounds(starts, stops, max_gap=2) == [(0, 13, [1, 2, 3]), (20, 21, [0])]
    assert bounds(starts, stops, max_gap=7, max_size=10) == [(0, 10, [1, 2]), (12, 21, [3, 0])]
    assert bounds([0], [99], max_size=10) == [(0, 99, [0])]
    assert bounds([], []) == []


@pytest.mark.parametrize("max_size", [15, 1000])
def test_each_range_lies_in_exactly_one_read(max_size):
    rng = random.Random(0)
    for _ in range(200):
        starts, max_gap = rng.choices(range(200), k=rng.randint(1, 30)), rng.randrange(9)
        stops = [start + rng.randrange(12) for start in starts]
        reads = bounds(starts, stops, max_gap, max_size)
        assert sorted(member for *_, members in reads for member in members) == list(range(len(starts)))
        assert all(start <= starts[n] <= stops[n] <= stop for start, stop, members in reads for n in members)
        assert all(stop - start <= max_size for start, stop, _ in reads)
        if max_size == 1000:
            assert all(later[0] - earlier[1] > max_gap for earlier, later in pairwise(reads))
