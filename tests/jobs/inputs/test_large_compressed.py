"""One large compressed JSON Lines file, which a first stage cuts into parts. The oracle is the file read whole."""

import bz2
import gzip
import json
import lzma
import random

import pytest

import shardmill
from shardmill import DataError, MachineError
from shardmill.jobs.inputs.archives import zstd
from shardmill.jobs.rows import repacking
from shardmill.loaders import Records
from tests.helpers import HERE, file_hashes, make_texts

COMPRESSORS = {
    "gz": gzip.compress,
    "members.gz": lambda data: b"".join(gzip.compress(data[at : at + 7001]) for at in range(0, len(data), 7001)),
    "zst": zstd.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(repacking, "_LEAST_FILE_BYTES", 100)
    monkeypatch.setattr(repacking, "_MOST_PART_BYTES", 20_000)
    for module in ("archives", "streams"):
        monkeypatch.setattr(f"shardmill.jobs.inputs.{module}.BATCH_BYTES", 3000)
    monkeypatch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: 3000)


def lines_of(count, seed=0):
    texts = make_texts(count, random.Random(seed))
    return [json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts]


def compressed(folder, data, kind="gz", name="a"):
    (path := folder / f"{name}.jsonl.{kind.rpartition('.')[2]}").write_bytes(COMPRESSORS[kind](data))
    return path


def assert_as_if_whole(source, folder, monkeypatch, **options):
    in_parts = shardmill.records(source, out=folder / "in parts", **options, **HERE)
    with monkeypatch.context() as patch:
        patch.setattr(repacking, "_LEAST_FILE_BYTES", 1 << 40)
        whole = shardmill.records(source, out=folder / "whole", **options, **HERE)
    assert list(whole.stages) == ["records"]
    assert (in_parts.fingerprint, in_parts.ledger, in_parts.losses) == (whole.fingerprint, whole.ledger, whole.losses)
    last = whole.ledger["written"] - 1
    assert shardmill.show(in_parts.path, last) == shardmill.show(whole.path, last)
    assert not list((folder / "in parts/.shardmill").glob("*.staged"))
    return in_parts


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_the_parts_give_the_files_rows_and_line_numbers(tmp_path, monkeypatch, kind):
    lines = lines_of(1500)
    lines[0], lines[400], lines[900] = b"\xef\xbb\xbf" + lines[0], b"\n", b"{broken\n"
    lines[1000], lines[-1] = b'{"text": "%s"}\r\n' % (b"long " * 12_000), lines[-1].rstrip()
    summary = assert_as_if_whole(compressed(tmp_path, b"".join(lines), kind), tmp_path, monkeypatch, skip_errors=True)
    assert summary.stages["records"]["units"] > 5
    assert summary.ledger["written"] == 1498
    assert "line 901" in summary.losses[0]


@pytest.mark.parametrize("kind", ["gz", "zst"])
def test_a_cut_file_is_reported_at_its_line_and_keeps_its_sound_rows_on_request(tmp_path, monkeypatch, kind):
    source = compressed(tmp_path, b"".join(lines_of(4000)), kind)
    source.write_bytes(source.read_bytes()[:-500])
    with pytest.raises(DataError, match=r"a\.jsonl\.\w+, line 3,\d\d\d: the \w+ data is cut"):
        shardmill.records(source, out=tmp_path / "refused", **HERE)
    assert assert_as_if_whole(source, tmp_path, monkeypatch, skip_errors=True).stages["records"]["units"] > 5


def test_a_line_over_the_limit_is_rejected_once_and_is_not_held(tmp_path, monkeypatch):
    for module in ("rows.repacking", "inputs.json_rows"):
        monkeypatch.setattr(f"shardmill.jobs.{module}.MAX_ROW_BYTES", 10_000)
    held, store = [], repacking._Repacking._store
    monkeypatch.setattr(repacking._Repacking, "_store", lambda *given: held.append(b"".join(given[1])) or store(*given))
    lines = lines_of(600)
    for at, size in enumerate([9_000, 10_500, 12_900, 500_000], 1):
        lines[100 * at] = b'{"text": "%s"}\n' % (b"x" * size)
    summary = assert_as_if_whole(compressed(tmp_path, b"".join(lines)), tmp_path, monkeypatch, skip_errors=True)
    assert summary.ledger["written"] == 597
    assert max(map(len, held)) < 50_000


def test_other_json_is_read_whole(tmp_path, monkeypatch):
    rows = json.dumps([json.loads(line) for line in lines_of(500)], indent=1).encode()
    summary = assert_as_if_whole(compressed(tmp_path, rows), tmp_path, monkeypatch)
    assert (summary.stages["records"]["units"], summary.ledger["written"]) == (1, 500)


def test_only_a_large_share_of_the_input_is_cut_and_not_under_a_limit(tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    for number in range(20):
        compressed(folder, b"".join(lines_of(1500 if number == 7 else 100, number)), name=f"{number:02d}")
    assert assert_as_if_whole(folder, tmp_path, monkeypatch).stages["decompress"]["units"] == 1
    assert "decompress" not in shardmill.records(folder, out=tmp_path / "few", max_samples=900, **HERE).stages


def test_a_job_resumes_within_the_file_and_an_append_knows_it(tmp_path, worked):
    source, out = compressed(tmp_path, b"".join(lines := lines_of(1500))), tmp_path / "out"
    calm = shardmill.records(source, out=tmp_path / "calm", **HERE)
    worked.most = len(worked) + 3
    with pytest.raises(KeyboardInterrupt):
        shardmill.records(source, out=out, **HERE)
    worked.most = None
    stages = shardmill.records(source, out=out, **HERE).stages
    assert [stage["resumed_units"] for stage in stages.values()] == [1, 3]
    assert file_hashes(out) == file_hashes(calm.path)
    (plain := tmp_path / "copy.jsonl").write_bytes(b"".join(lines))
    assert shardmill.records([source, plain], out=out, append=True, **HERE).status == "unchanged"


def test_a_damaged_part_is_made_again_and_never_skipped(tmp_path, worked):
    source, out, worked.most = compressed(tmp_path, b"".join(lines := lines_of(1500))), tmp_path / "out", 0
    with pytest.raises(KeyboardInterrupt):
        shardmill.records(source, out=out, skip_errors=True, **HERE)
    worked.most, part = None, min((out / ".shardmill").glob("*.staged"))
    part.write_bytes(part.read_bytes()[:-40] + bytes(40))
    with pytest.raises(MachineError, match="working file .* is damaged"):
        shardmill.records(source, out=out, skip_errors=True, **HERE)
    shardmill.records(source, out=out, skip_errors=True, **HERE)
    assert list(Records(out)) == list(map(json.loads, lines))
