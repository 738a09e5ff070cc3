"""One unit of a row job, with a recipe of the test's own."""

import numpy as np
import pytest

from shardmill.base.arrays import pack_bytes
from shardmill.formats.table import INT64, Field, read_shard
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import RowUnit, cut
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.recipe import Encoded, parse_each
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork
from shardmill.storage.files import Source
from shardmill.storage.folder import WORK, Folder
from tests.helpers import write_rows

ENDS = {"left": "ends", "right": "right_ends"}
SCHEMA = {side: Field("|u1", ends=ends) for side, ends in ENDS.items()}
SCHEMA |= dict.fromkeys([*ENDS.values(), "origin"], INT64)


class TwoSides:
    schema = SCHEMA

    def parse(self, rows):
        return parse_each(rows, lambda row: (row, row["left"].encode()))

    def encode(self, parsed):
        columns = {}
        for side, ends in ENDS.items():
            columns[side], columns[ends] = pack_bytes([row[side].encode() for row in parsed.items])
        return Encoded(columns)


@pytest.mark.parametrize(("val_ratio", "max_rows"), [(0, 7), (0.5, 0), (0.5, 13)])
def test_each_ragged_column_is_cut_by_its_own_ends(tmp_path, val_ratio, max_rows):
    rows = [{"left": f"{n}<" * (n % 3 + 1), "right": f"{n}>" * (20 - n)} for n in range(20)]
    [unit] = cut([Source.at(str(write_rows(tmp_path / "a.jsonl", rows)))], Reading())
    (tmp_path / "out" / WORK).mkdir(parents=True)
    folder = Folder(str(tmp_path / "out"))
    work = RowWork(TwoSides(), Reading(), folder, Splitting(val_ratio), False, RowChoices())
    stored = {}
    for [shard] in work(RowUnit(unit.pieces, max_rows=max_rows)).shards.values():
        columns = read_shard(folder, SCHEMA, shard)
        for side, ends in ENDS.items():
            for origin, value in zip(columns["origin"], np.split(columns[side], columns[ends][:-1]), strict=True):
                stored.setdefault(int(origin), {})[side] = value.tobytes().decode()
    assert stored == dict(enumerate(rows[: max_rows or None]))
