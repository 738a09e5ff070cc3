"""Cut and damaged archives: every sound row is kept on request, and no altered one."""

import bz2
import gzip
import io
import json
import lzma
import random
import zlib

import pytest

import shardmill
from shardmill import DataError
from shardmill.jobs.inputs import archives
from shardmill.jobs.inputs.archives import zstd
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.inputs.units import Piece, RowUnit
from shardmill.jobs.rows import repacking
from shardmill.loaders import Records
from shardmill.storage.files import Source
from tests.helpers import HERE

COMPRESS = {
    "gzip": gzip.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
ROWS = [{"text": f"row {number} {random.Random(number).random()}"} for number in range(3000)]
LINES = [json.dumps(row).encode() + b"\n" for row in ROWS]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(archives, "BATCH_BYTES", 3000)
    monkeypatch.setattr(archives, "_READ_BYTES", 701)


def read(data, compression):
    """The bytes that come before any error, and that error's message."""

    def attempt(unit):
        blocks = []
        try:
            blocks.extend(archives.decompressed(io.BytesIO(data), unit.pieces[0]))
        except Unreadable as error:
            return b"".join(blocks), str(error)
        return b"".join(blocks), ""

    piece = Piece(Source("a", len(data)), "json", compression, 0, len(data))
    return archives.rereading_damaged(attempt, RowUnit((piece,)))


@pytest.mark.parametrize("compression", COMPRESS)
def test_members_of_any_size_are_joined_and_a_flipped_bit_costs_all_from_its_member_on(compression):
    rng, text = random.Random(0), b"".join(LINES)
    for _ in range(60):
        plain = [text[: rng.choice([0, 1, 2999, 3000, rng.randrange(30_000)])] for _ in range(rng.randint(1, 4))]
        members = list(map(COMPRESS[compression], plain))
        padded = b"".join(member + bytes(rng.choice([0, 0, 4, 2000])) for member in members)
        assert read(padded, compression) == (b"".join(plain), "")

        struck = rng.randrange(len(members))
        members[struck] = damaged = bytearray(members[struck])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        found, error = read(b"".join(members), compression)
        if "is cut" not in error:  # a bit that hides the member's end looks like a cut
            assert found == b"".join(plain[:struck] if error else plain)


def test_a_cut_gzip_file_gives_what_zlib_reads_of_it():
    data = gzip.compress(b"".join(LINES))
    for size in [*range(1, 12), *range(len(data) - 10, len(data)), *random.Random(0).sample(range(len(data)), 40)]:
        found, error = read(data[:size], "gzip")
        assert "is cut" in error
        expected = zlib.decompressobj(31).decompress(data[:size])
        assert expected.startswith(found)
        assert len(expected) - len(found) <= (0 if size >= len(data) - 8 else 40), "isal decodes a few symbols at once"


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("extra", [b"\n", b"<html>The connection was closed.</html>"])
def test_other_data_after_the_last_member_is_an_error_and_costs_no_row(compression, extra):
    found, error = read(COMPRESS[compression](b"".join(LINES)) + extra, compression)
    assert found == b"".join(LINES)
    assert "damaged" in error


@pytest.mark.parametrize("is_cut_into_parts", [False, True])
def test_no_altered_row_is_stored(tmp_path, monkeypatch, is_cut_into_parts):
    monkeypatch.setattr(repacking, "_LEAST_FILE_BYTES", 100 if is_cut_into_parts else 1 << 40)
    monkeypatch.setattr(repacking, "_MOST_PART_BYTES", 20_000)
    altered = gzip.compress(b"".join(LINES[1000:]), compresslevel=0).replace(b"row 1500", b"row 7777")
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jsonl.gz").write_bytes(altered)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b"".join(LINES[:1000])) + altered)
    (folder / "c.jsonl.gz").write_bytes(gzip.compress(LINES[-1]))
    with pytest.raises(DataError, match=r"a\.jsonl\.gz: the gzip data is damaged"):
        shardmill.records(folder, out=tmp_path / "refused", **HERE)
    summary = shardmill.records(folder, out=tmp_path / "out", skip_errors=True, **HERE)
    assert list(Records(summary.path)) == [*ROWS[:1000], ROWS[-1]]
    assert "b.jsonl.gz, line 1,001: the gzip data is damaged" in summary.losses[1]
    shardmill.verify(summary.path, quiet=True)
    (folder / "b.jsonl.gz").touch()
    again = shardmill.records(folder / "b.jsonl.gz", out=summary.path, skip_errors=True, append=True, **HERE)
    assert again.status == "unchanged"


@pytest.mark.parametrize("name", ["a.jsonl.gz", "again.jsonl.gz"])
@pytest.mark.parametrize("first_job", [{"skip_errors": True}, {"max_samples": 10}])
def test_the_whole_copy_of_a_partly_taken_file_is_not_appended(tmp_path, name, first_job):
    whole, out = gzip.compress(b"".join(LINES)), tmp_path / "out"
    (tmp_path / "a.jsonl.gz").write_bytes(whole[:-5000])
    shardmill.records(tmp_path / "a.jsonl.gz", out=out, **first_job, **HERE)
    (tmp_path / name).write_bytes(whole)
    with pytest.raises(DataError, match="only partly taken"):
        shardmill.records(tmp_path / name, out=out, append=True, **HERE)
    (tmp_path / "other.jsonl").write_bytes(LINES[0] + LINES[-1])
    assert shardmill.records(tmp_path / "other.jsonl", out=out, append=True, **HERE).status == "appended"


@pytest.mark.parametrize("name", ["later.jsonl", "later.jsonl.gz"])
def test_a_grown_copy_under_another_name_is_not_appended(tmp_path, name):
    def append(file, lines):
        (tmp_path / file).write_bytes(gzip.compress(b"".join(lines)) if file.endswith(".gz") else b"".join(lines))
        return shardmill.records(tmp_path / file, out=tmp_path / "out", append=True, **HERE)

    append("banner.jsonl", LINES[:1])
    append("a.jsonl", LINES[:1000])
    assert append("begins_alike.jsonl", LINES[:1] + LINES[1500:]).status == "appended"
    with pytest.raises(DataError, match=r"begins with all the 1,000 rows of .*/a\.jsonl"):
        append(name, LINES[:1001])


def test_a_dry_run_passes_over_an_unreadable_file_only_on_request(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"".join(LINES)))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b"".join(LINES))[:20])
    with pytest.raises(DataError, match=r"b\.jsonl\.gz: the gzip data is cut"):
        shardmill.records(folder, out=tmp_path / "out", dry_run=True, **HERE)
    assert shardmill.records(folder, out=tmp_path / "out", dry_run=True, skip_errors=True, **HERE).status == "planned"
