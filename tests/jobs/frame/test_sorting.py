import numpy as np
import pytest

from shardmill.jobs.frame.sorting import argsort_keys


@pytest.mark.parametrize("width", [8, 9, 14, 25, 41])
@pytest.mark.parametrize("alphabet", [[0, 255], [0, 0, 0, 0, 0, 0, 0, 1], range(256)])
def test_keys_are_sorted_as_python_sorts_bytes(width, alphabet):
    rng = np.random.default_rng(width)
    for count in (0, 1, 2, 700):
        data = rng.choice(list(alphabet), (count, width)).astype(np.uint8)
        data[:, : rng.integers(width)] = 7
        order = argsort_keys(data.view(f"S{width}").ravel())
        assert sorted(order.tolist()) == list(range(count))
        assert [row.tobytes() for row in data[order]] == sorted(row.tobytes() for row in data)
