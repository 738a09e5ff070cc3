import pickle
import random

import pytest

from shardmill.cluster.payload import CompressedList, SerializedStage
from shardmill.jobs.frame.shuffle import RowRange


@pytest.mark.parametrize("count", [0, 1, 256, 257, 1000])
def test_a_compressed_list_gives_its_items_in_any_order(count):
    items = [f"unit {number}" for number in range(count)]
    compressed = pickle.loads(pickle.dumps(CompressedList(iter(items))))
    assert (len(compressed), list(compressed)) == (count, items)
    order = random.Random(0).sample(range(count), count)
    assert [compressed[number] for number in order] == [items[number] for number in order]


def test_a_stage_takes_a_few_bytes_for_each_unit():
    units = [RowRange(start, start + 1000, 8000) for start in range(0, 10**7, 1000)]
    stage = SerializedStage.of("job", len, units, gpu=False, import_path=[])
    assert len(pickle.dumps(stage)) < 30 * len(units)
    assert (pickle.loads(stage.units[9999]), stage.names[9999]) == (units[9999], str(units[9999]))
