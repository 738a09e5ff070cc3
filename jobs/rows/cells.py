"""Whether a CSV column whose cells all parse as numbers should be stored as numbers.

Parsing can lose something: the paper 2301.10000 is not the number 2301.1, and version 3.10 is not version 3.1. So a
column stays text if two of its spellings are the same number, or if it holds identifiers that a number would not give
back as they were written. Spellings are compared in a shuffle, and only where some cell is not in its shortest form.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from shardmill.base.permutation import mix
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, ValueType
from shardmill.formats.rows.attributes import Values
from shardmill.formats.table import Shard, read_shard
from shardmill.formats.table.digest import hash_each
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByHash, Partition, Shuffled, shuffle
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.rows.values import parse_cell
from shardmill.storage.folder import Folder

_NAMES_AN_IDENTIFIER = re.compile(r"((^|[\W_])(?i:id|key|code|version|doi)|[a-z](Id|ID|Key|Code|Version))$").search
_ARXIV_ID = re.compile(r"[0-9]{2}(0[1-9]|1[0-2])\.[0-9]{4,5}").fullmatch
_SPELLING = np.dtype([("number", "<u8"), ("hash", "<u8"), ("beginning", "S24")])


class Spellings(msgspec.Struct, frozen=True):
    """What holds for the way that all the numbers among some cells are written. `&` combines two."""

    are_shortest: bool = True  # as in 3 and 0.5, and not 3.0 or 0.50. No two such spellings are one number
    are_arxiv_ids: bool = True

    @classmethod
    def of(cls, cells: Sequence[Any], values: Sequence[Any]) -> "Spellings":
        """Judge some cells, given the `values` that they parse as."""
        numbers = {
            cell.strip(): value for cell, value in zip(cells, values, strict=True) if type(value) in (int, float)
        }
        are_shortest = all(cell == repr(value).removesuffix(".0") for cell, value in numbers.items())
        return cls(are_shortest, all(map(_ARXIV_ID, numbers)))

    def __and__(self, other: "Spellings") -> "Spellings":
        return Spellings(self.are_shortest and other.are_shortest, self.are_arxiv_ids and other.are_arxiv_ids)

    def are_identifiers(self, field: str, type_: ValueType) -> bool:
        """Whether the cells are identifiers that would change as numbers. Integers in their usual form would not."""
        is_changed_as_a_number = type_ == "float" or not self.are_shortest
        return self.are_arxiv_ids or (is_changed_as_a_number and bool(_NAMES_AN_IDENTIFIER(field)))


def two_spellings_of_a_number(build: Build, name: str, shards: list[Shard], type_: ValueType) -> list[str]:
    """Find two cells in these shards of text that differ and parse as the same number. Gives both, or none."""
    by_number = ByHash.fitting(_SPELLING, sum(shard.rows for shard in shards))
    units = [NumberedUnit(number, shard.size, f"chunk {number:,} of {name}") for number, shard in enumerate(shards)]
    work = partial(_list_spellings, build.folder, shards, type_, by_number)
    listed = build.receipts(f"list the spellings of {name}", work, units, [shards, type_])
    spellings = shuffle(build, f"the spellings of {name}", by_number, listed)
    compare = partial(_compare_spellings, spellings)
    compared = list(build.receipts(f"compare the spellings of {name}", compare, spellings.units(), spellings.identity))
    return next(filter(None, (receipt.facts["clash"] for receipt in compared)), [])


def _list_spellings(
    folder: Folder, shards: list[Shard], type_: ValueType, by_number: ByHash, unit: NumberedUnit
) -> Receipt:
    cells = Values.in_shard("string", read_shard(folder, VALUE_COLUMNS["string"], shards[unit.number]))
    distinct = sorted({cell.strip() for cell in cells.to_list() if cell is not None})
    numbers = {cell.encode(): value for cell in distinct if (value := parse_cell(cell)) is not None}
    bits = np.array(list(numbers.values()), VALUE_COLUMNS[type_]["value"].type).view(np.uint64)
    records = by_number.records(
        number=mix(bits, np.uint64(0)), hash=hash_each(numbers), beginning=np.array(list(numbers), "S24")
    )
    return Receipt({"runs": by_number.write_run(folder, records)})


def _compare_spellings(spellings: Shuffled, unit: Partition) -> Receipt:
    records = spellings.read(unit)
    records = records[np.argsort(records["number"], kind="stable")]
    clashes = np.flatnonzero((np.diff(records["number"]) == 0) & (np.diff(records["hash"]) != 0))
    clash = records["beginning"][clashes[0] : clashes[0] + 2].tolist() if len(clashes) else []
    return Receipt(facts={"clash": [spelling.decode() for spelling in clash]})
