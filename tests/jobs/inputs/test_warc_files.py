"""Web archives as files: in jobs and folders, shared among workers, cut and damaged."""

import bz2
import errno
import gzip
import hashlib
import importlib.util
import itertools
import lzma
import os
import random
import zlib

import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.jobs.inputs.archives import zstd
from shardmill.loaders import Records
from tests.helpers import HERE, expected_ids, make_texts, picture, stored
from tests.jobs.inputs.web_archives import DATE, members, outcomes, page, record, response, rows_by_piece, wet, write

ERROR = "[error]"
TEXTS = [" ".join(text.split()) for text in make_texts(12, random.Random(0))]
RECORDS = [wet(text) for text in TEXTS]
# About 400 KB when compressed, so that there are boundaries, which need 64 KiB of members.
LONG_TEXTS = [f"{number} {random.Random(number).randbytes(number % 7 * 700).hex()}" for number in range(150)]
LONG_RECORDS = [wet(text) for text in LONG_TEXTS]


def crawl(texts):
    yield record("warcinfo", b"software: by hand\r\n", None)
    for number, text in enumerate(texts):
        yield record("request", b"GET / HTTP/1.1\r\n\r\n")
        yield response(page(text), f"https://example.org/{number}")
    yield response(page("Gone"), status=404)
    yield response(picture(), Content_Type="image/jpeg")


@pytest.fixture
def units_of(monkeypatch):
    return lambda size: monkeypatch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: size)


def test_a_crawl_is_tokenized_and_every_record_is_in_the_ledger(tokenize, tiny, tmp_path):
    summary = tokenize(write(tmp_path / "a.warc.gz", crawl(TEXTS)), keep=["url", "date"])
    assert stored(summary) == expected_ids(tiny, TEXTS)
    assert summary.ledger["dropped"] == {"warcinfo record": 1, "request record": 12, "error status": 1, "image": 1}
    shown = shardmill.show(summary.path, 4)
    for part in ("a.warc.gz, record 11", "https://example.org/4", DATE):
        assert part in shown


def test_records_reads_a_url_and_chooses_by_the_fields(tmp_path):
    import fsspec

    data = write(tmp_path / "a.warc.gz", crawl(TEXTS)).read_bytes()
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.warc.gz", data)
    where = "url like '%/1_' and not truncated"
    summary = shardmill.records(f"memory://{tmp_path.name}/*.warc.gz", where=where, out=tmp_path / "out", **HERE)
    assert [row["text"] for row in Records(summary.path)] == TEXTS[10:]


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        *(("a.wet", bytes), ("A.WARC", bytes), ("a.warc.wet.gz", gzip.compress), ("a.warc.zst", zstd.compress)),
        *(("a.warc.bz2", bz2.compress), ("a.warc.xz", lzma.compress)),
    ],
)
def test_a_file_may_be_compressed_as_a_whole(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(b"\r\n".join(RECORDS).replace(b"WARC/1.0", b"WARC/1.1")))
    assert outcomes(tmp_path / name) == TEXTS


def test_a_page_about_the_format_is_no_damage(tmp_path):
    about = wet(text := RECORDS[0].decode() * 2, "https://example.org/WARC/1.0")
    assert outcomes(write(tmp_path / "a.warc", [about, RECORDS[1]])) == [text, TEXTS[1]]


def test_a_block_digest_is_checked_in_the_spellings_that_writers_use(tmp_path):
    digests = [f"sha-256:{hashlib.sha256(b'a').hexdigest()}", "md5:BTAXLOOA6G3KQMODTHRGS5ZGME======", "crc:unknown"]
    revisit = record("revisit", b"a", WARC_Block_Digest="sha1:3I42H3S6NNFQ2MSVX7XZKYAYSCX5QBYJ")  # as wget writes it
    records = [revisit, *(wet("a", WARC_Block_Digest=each) for each in digests), wet("b", WARC_Block_Digest=digests[0])]
    assert outcomes(write(tmp_path / "a.warc", records)) == ["[revisit record]", "a", "a", "a", ERROR]


def test_records_are_the_same_wherever_blocks_end(tmp_path, monkeypatch):
    path = write(tmp_path / "a.wet", RECORDS)
    for size in (1, 2, 3, 5, 11, 64):
        monkeypatch.setattr("shardmill.jobs.inputs.streams.BATCH_BYTES", size)
        assert outcomes(path) == TEXTS


@pytest.mark.parametrize("input_format", [None, "warc"])
def test_metadata_and_indexes_in_the_folder_are_passed_over(tmp_path, input_format):
    write(tmp_path / "in/a.warc.gz", RECORDS)
    others = ["a.cdx", "a.cdxj.gz", "a.warc.wat.gz", "cdx-00000.gz", "cluster.idx", "index.cdx.json", "wet.paths.gz"]
    for name in others:
        write(tmp_path / "in" / name, [b'{"text": "no page"}\n'])
    summary = shardmill.records(tmp_path / "in", input_format=input_format, out=tmp_path / "out", **HERE)
    assert [row["text"] for row in Records(summary.path)] == TEXTS


def test_a_wet_file_and_its_warc_file_are_refused_together(tokenize, tmp_path):
    write(tmp_path / "in/warc/a.warc.gz", crawl(TEXTS))
    write(tmp_path / "in/wet/b.warc.wet.gz", RECORDS)
    tokenize(tmp_path / "in", dry_run=True)
    write(tmp_path / "in/wet/a.warc.wet.gz", RECORDS)
    with pytest.raises(DataError, match="both .*a.warc.gz and .*a.warc.wet.gz"):
        tokenize(tmp_path / "in")


@pytest.mark.parametrize("module", ["fastwarc", "resiliparse"])
def test_a_missing_library_is_named_before_any_work(tokenize, tmp_path, monkeypatch, worked, module):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == module else find(name, *more))
    with pytest.raises(UsageError, match=rf"a.wet needs the library {module}.*shardmill\[warc\]"):
        tokenize(write(tmp_path / "a.wet", RECORDS))
    assert not worked


def test_an_append_knows_the_same_pages_under_another_name(tokenize, tiny, tmp_path):
    tokenize(write(tmp_path / "a.warc.gz", crawl(TEXTS[:6])))
    more = [write(tmp_path / "copy.warc", crawl(TEXTS[:6])), write(tmp_path / "b.warc.gz", crawl(TEXTS[6:]))]
    assert stored(tokenize(more, append=True)) == expected_ids(tiny, TEXTS)


def test_units_share_a_file_and_give_the_same_dataset(tokenize, tmp_path, units_of, worked):
    path = write(tmp_path / "a.warc.gz", LONG_RECORDS)
    whole = tokenize(path, out="whole")
    units_of(50_000)
    shared = tokenize(path, out="shared")
    assert len(worked) > 6
    assert stored(shared) == stored(whole)
    assert "a.warc.gz, record 141" in shardmill.show(shared.path, 140)


@pytest.mark.parametrize("size", [7000, 33_333, 100_000])
def test_each_piece_gives_its_own_share_of_the_records(tmp_path, units_of, size):
    units_of(size)
    pieces = rows_by_piece(write(tmp_path / "a.warc.gz", LONG_RECORDS))
    assert [row["text"] for piece in pieces for row in piece] == LONG_TEXTS
    assert all(pieces[:-1])


def _in_blocks(data):
    return b"".join(members(data[start : start + 30_000] for start in range(0, len(data), 30_000)))


@pytest.mark.parametrize("pack", [gzip.compress, _in_blocks])
def test_a_file_whose_members_are_not_its_records_is_read_once(tmp_path, units_of, pack):
    units_of(50_000)
    (path := tmp_path / "a.warc.gz").write_bytes(pack(b"".join(LONG_RECORDS)))
    assert outcomes(path) == LONG_TEXTS


def test_an_archive_that_was_itself_crawled_is_not_taken_for_records(tmp_path, units_of):
    inner = b"".join(members(LONG_RECORDS))
    download = response(inner, Content_Type="application/gzip")
    (path := tmp_path / "a.warc.gz").write_bytes(b"".join(members([RECORDS[0], download, RECORDS[1]], level=0)))
    assert inner[:5000] in path.read_bytes()
    units_of(40_000)
    assert outcomes(path) == [TEXTS[0], "[other content type]", TEXTS[1]]


@pytest.mark.parametrize("size", [1 << 20, 100_000])
def test_a_dry_run_estimates_the_tokens_of_the_text_and_not_of_the_markup(tokenize, tmp_path, units_of, size):
    units_of(size)
    pages = [response(f"<script>{text}</script><p>{TEXTS[number % 12]}") for number, text in enumerate(LONG_TEXTS)]
    estimate = tokenize(write(tmp_path / "a.warc.gz", pages), dry_run=True).plan["estimated_tokens"]
    assert estimate == pytest.approx(tokenize(tmp_path / "a.warc.gz").splits["train"]["tokens"], rel=0.1)


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_a_file_that_is_cut_anywhere_in_a_record_gives_the_earlier_ones_and_an_error(tmp_path, name):
    parts = members(RECORDS) if name.endswith(".gz") else RECORDS
    data, ends = b"".join(parts), list(itertools.accumulate(map(len, parts)))
    places = {*range(ends[1]), *random.Random(0).sample(range(len(data)), 300)} - set(ends)
    (tmp_path / name).write_bytes(data)
    for place in sorted(places, reverse=True):
        os.truncate(tmp_path / name, place)
        assert outcomes(tmp_path / name) == [*TEXTS[: sum(end < place for end in ends)], ERROR], place


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress])
def test_a_cut_stream_is_an_error_even_between_records(tmp_path, pack):
    path, data = tmp_path / f"a.warc.{'gz' if pack is gzip.compress else 'zst'}", pack(b"".join(RECORDS))
    path.write_bytes(data)
    for place in sorted({*range(0, len(data), 37), *range(len(data) - 12, len(data))}, reverse=True):
        os.truncate(path, place)
        *sound, last = outcomes(path)
        assert (sound, last) == (TEXTS[: len(sound)], ERROR), place


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_a_flipped_bit_never_changes_or_drops_a_text_in_silence(tmp_path, name):
    rng, data = random.Random(1), write(tmp_path / name, RECORDS).read_bytes()
    for place in rng.sample(range(len(data)), 400):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.randrange(8)
        (tmp_path / name).unlink()
        (tmp_path / name).write_bytes(damaged)
        found = outcomes(tmp_path / name)
        assert all(each in TEXTS or each.startswith("[") for each in found), place
        assert ERROR in found or len(found) == len(TEXTS), place


DAMAGE = {
    **{
        f"a length off by {change}": wet("one two three", Content_Length=13 + change, WARC_Block_Digest=None)
        for change in (-13, -1, 1, 2, 4, 5, 100, 10**12)
    },
    **{f"the length {length!r}": wet("", Content_Length=length) for length in (None, "", "-1", "x", "1" * 5000)},
    "no type": wet("a", WARC_Type=None),
    "no end": wet("a")[:-4],
    "a cut header before a record": wet("a")[:15],
    "a cut URL before a record": wet("a").partition(b"/mill")[0],
    "LF for CRLF": wet("a").replace(b"\r\n", b"\n"),
    "garbage": b"garbage\r\n",
    "zeros": bytes(5000),
    "an endless header": b"WARC/1.0\r\n" + b"A: b\r\n" * 200_000,
}


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_frame_is_an_error_at_its_record(tmp_path, name, damage):
    found = outcomes(write(tmp_path / name, [*RECORDS[:2], DAMAGE[damage], *RECORDS[2:]]))
    assert found == [*TEXTS[:2], ERROR, *(TEXTS[2:] if name.endswith(".gz") else [])]


@pytest.mark.parametrize("junk", [b"\0" * 512, b"\n", b"<html>"])
def test_bytes_after_the_last_member_are_an_error(tmp_path, junk):
    (path := tmp_path / "a.warc.gz").write_bytes(b"".join(members(RECORDS)) + junk)
    assert outcomes(path) == [*TEXTS, ERROR]


def test_what_survives_damage_does_not_depend_on_the_units(tmp_path, units_of):
    rng, data, path = random.Random(2), b"".join(members(LONG_RECORDS)), tmp_path / "a.warc.gz"
    for _ in range(12):
        damaged = bytearray(data)
        for place in rng.sample(range(len(data) - 300), rng.randint(1, 3)):
            damaged[place : place + rng.randint(30, 300)] = rng.randbytes(rng.randint(0, 300))
        path.write_bytes(damaged)
        units_of(1 << 30)
        whole = outcomes(path)
        units_of(rng.randint(20_000, 150_000))
        assert outcomes(path) == whole
        assert ERROR in whole
        assert [text for text in LONG_TEXTS if text in whole] == [each for each in whole if each != ERROR]


def test_damage_fails_the_job_at_its_record_unless_it_is_skipped(tokenize, tiny, tmp_path, units_of):
    parts = members(LONG_RECORDS)
    parts[99] = parts[99][:-8] + bytes(8)
    (path := tmp_path / "a.warc.gz").write_bytes(b"".join(parts))
    units_of(50_000)
    message = rf"a.warc.gz, record 100: the gzip member at byte {sum(map(len, parts[:99])):,} is damaged(.|\n)*--skip"
    with pytest.raises(DataError, match=message):
        tokenize(path)
    summary = tokenize(path, skip_errors=True)
    assert (summary.ledger["written"], summary.ledger["dropped"]) == (149, {"error": 1})
    assert f"in the next {len(parts[99]):,} bytes" in str(summary)


@pytest.mark.parametrize("fault", [zlib.error("Error -4 while decompressing data"), OSError(errno.EIO, "I/O error")])
def test_a_fault_of_the_machine_is_not_taken_for_damage(tmp_path, monkeypatch, fault):
    class Failing:
        eof = False

        def decompress(self, *arguments):
            raise fault

    path = write(tmp_path / "a.warc.gz", RECORDS)
    monkeypatch.setattr(zlib, "decompressobj", lambda wbits: Failing())
    with pytest.raises(type(fault)):
        outcomes(path)
