import numpy as np

from shardmill.jobs.frame import shuffle
from shardmill.jobs.frame.stage import Receipt
from tests.jobs.spans.oracle import scratch_build


def test_a_key_that_every_unit_has_is_combined_and_read_in_bounded_pieces(monkeypatch):
    for name, value in {"UNIT_RECORDS": 50, "MOST_RUNS": 2, "RUNS_COMBINED": 4}.items():
        monkeypatch.setattr(shuffle, name, value)
    by_hash = shuffle.ByHash.fitting(np.dtype([("key", "<u8"), ("number", "<i8")]), 200)
    emitted = [by_hash.records(key=np.zeros(50), number=np.arange(50) + 50 * unit) for unit in range(40)]
    with scratch_build() as build:
        receipts = [Receipt({"runs": by_hash.write_run(build.folder, records)}) for records in emitted]
        shuffled = shuffle.shuffle(build, "records", by_hash, receipts)
        blocks = [block["number"].tolist() for block in shuffled.blocks(shuffled.units()[0])]
    assert [number for block in blocks for number in block] == list(range(2000))
    assert max(map(len, blocks)) <= 200
    assert len(shuffled.runs) < len(emitted)
