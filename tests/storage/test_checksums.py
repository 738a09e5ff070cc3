"""Block checksums: which reads they stop, who is blamed, and that the remedy in the message works."""

import random
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader
from werkzeug import Response
from xxhash import xxh3_64_intdigest

import shardmill
from shardmill import DataError
from shardmill.base.errors import DamagedData
from shardmill.formats.dataset import Dataset
from shardmill.formats.table import HEADER_BYTES, INT64, Field, TableReader, write_shards, write_table
from shardmill.jobs.index import lookup
from shardmill.loaders import TokenDocuments, TokenWindows
from shardmill.storage import mapping
from shardmill.storage.cached import CachedFolder, Opening
from shardmill.storage.checksums import BLOCK
from shardmill.storage.folder import WORK, Folder
from shardmill.storage.page_ring import PAGE
from shardmill.storage.remote import filesystem
from tests.formats.flips import damaged, file_of, flipped, replace
from tests.helpers import HERE, array_file, arrays_in, file_hashes, stored, write_rows, write_samples


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "2000000")
    return tmp_path / "cache"


def table_of(path, schema, columns):
    (path / WORK).mkdir(parents=True)
    folder = Folder(str(path))
    return TableReader(folder, write_table(folder, schema, write_shards(folder, schema, columns)))


def test_the_checksum_file_is_as_the_manual_says(tmp_path):
    table = table_of(tmp_path, {"b": INT64, "a": Field("<u2")}, {"b": np.arange(3000), "a": np.arange(3000)})
    [extras], [shard] = np.load(array_file(tmp_path, table.table.extras.sha256)), table.shards
    files = [array_file(tmp_path, shard[name].decode()).read_bytes() for name in "ab"]
    wanted = [xxh3_64_intdigest(data[at : at + 4096]) % 2**32 for data in files for at in range(0, len(data), 4096)]
    assert np.load(array_file(tmp_path, extras["checksums"].decode())).tolist() == wanted


@pytest.mark.parametrize("access", ["mmap", "pread"])
@pytest.mark.parametrize(("width", "count"), [(0, 600_000), (5, 2000), (1100, 20)])  # the first maps its checksums too
def test_exactly_the_reads_that_touch_a_damaged_block_raise(tmp_path, monkeypatch, access, width, count):
    values = np.arange(count * max(width, 1)).reshape((count, width) if width else count)
    table = table_of(tmp_path, {"a": INT64, "v": Field("<i8", width)}, {"a": np.zeros(count), "v": values})
    if access == "pread":
        monkeypatch.setattr(mapping, "MAX_MAPPINGS", 0)
    file, size, rng = Path(table.segment("v", 0).source.url), values[0].nbytes, random.Random(0)
    for at in (HEADER_BYTES, BLOCK - 1, BLOCK, 3 * BLOCK + 5, file.stat().st_size - 1):
        block_start = at // BLOCK * BLOCK - HEADER_BYTES
        first_bad, last_bad = max(block_start // size, 0), min((block_start + BLOCK - 1) // size, count - 1)
        near = [index for edge in (first_bad, last_bad) for index in range(edge - 2, edge + 3) if 0 <= index < count]
        with damaged(file, at):
            column = table.column("v")
            for _ in range(20):
                start, last = sorted(rng.choices(near, k=2))
                reads = [
                    lambda: column.read(start, last + 1),  # noqa: B023
                    lambda: column.fetch(start, last + 1),  # noqa: B023
                    lambda: column.take(np.arange(last, start - 1, -1))[::-1],  # noqa: B023
                ]
                if not width:
                    reads.append(lambda: column.windows([start], last + 1 - start)[0])  # noqa: B023
                for read in reads:
                    if start <= last_bad and first_bad <= last:
                        with pytest.raises(DamagedData, match=f"{file.name} is damaged: the block at byte"):
                            read()
                    else:
                        assert np.array_equal(read(), values[start : last + 1])


def test_a_search_that_passes_over_damage_is_right_or_raises(tmp_path):
    table = table_of(
        tmp_path, {"ids": Field("|u1", ends="ends"), "ends": INT64}, {"ids": [0] * 8192, "ends": [2] * 4096}
    )
    middle, refused = HEADER_BYTES + 8 * 2048, 0
    with damaged(Path(table.segment("ends", 0).source.url), middle + 3):  # every search begins at this value
        rows = table.ragged("ids")
        for position in range(0, 8192, 37):
            try:
                assert rows.row_at(position) == position // 2
            except DamagedData:
                refused += 1
    assert 100 < refused < 150  # those beyond it, and those in its block


@pytest.fixture
def tokens(tokenize, texts):
    return Path(tokenize(texts[:40]).path)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loaders_workers_check_too(tokens, context):
    with damaged(file := file_of(tokens)), pytest.raises(DamagedData, match=file.name):
        list(DataLoader(TokenWindows(tokens, 8), num_workers=1, multiprocessing_context=context, timeout=120))


@pytest.fixture
def remote(tokens, s3):
    filesystem(s3.url).put(f"{tokens}/", s3.url, recursive=True)
    return s3.url


def garble_each_file_once(s3, local):
    """Gives the names of the files whose first transfer has been damaged."""
    garbled = []

    def answer(request):
        name = request.path.partition(s3.url.removeprefix("s3:/") + "/")[2]
        if request.method != "GET" or not name or name in garbled:
            return None
        garbled.append(name)
        data = flipped((local / name).read_bytes())
        headers = {"ETag": etags[name], "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        return Response(data, headers=headers).make_conditional(request, True, len(data))

    found = filesystem(s3.url).find(s3.url, detail=True)
    etags = {path.partition(s3.url.removeprefix("s3://") + "/")[2]: details["ETag"] for path, details in found.items()}
    s3.fault = answer
    return garbled


@pytest.mark.parametrize("use", ["loader", "job", "pull", "verify"])
def test_bytes_that_are_damaged_in_transit_are_fetched_again(tokens, remote, s3, tmp_path, use):
    garbled = garble_each_file_once(s3, tokens)
    if use == "loader":
        assert [ids.tolist() for ids in TokenDocuments(remote)] == stored(tokens)
    elif use == "job":
        shardmill.export(remote, format="npy", out=tmp_path / "flat", **HERE)
        assert np.load(tmp_path / "flat/train.npy").tolist() == np.concatenate(stored(tokens)).tolist()
    elif use == "pull":
        assert file_hashes(shardmill.pull(remote, tmp_path / "copy", quiet=True).path) == file_hashes(tokens)
    else:
        assert "all is whole" in shardmill.verify(remote, workers=1, quiet=True)
    assert {"manifest.json", str(file_of(tokens).relative_to(tokens))} < set(garbled)


def test_a_damaged_cache_is_not_blamed_on_the_dataset(tokens, remote, cache):
    first = TokenDocuments(remote)[0].tolist()
    [file] = cache.glob("*.pages")
    data, ids = file.read_bytes(), file_of(tokens).read_bytes()
    with open(file, "r+b") as ring:
        ring.write(flipped(data, data.index(ids) + HEADER_BYTES))
    assert TokenDocuments(remote)[0].tolist() == first == stored(tokens)[0]


def test_no_damaged_page_stays_in_the_cache_after_the_file_is_mended(tokens, remote):
    file, store = file_of(tokens), filesystem(remote)
    url = f"{remote}/{file.relative_to(tokens)}"
    store.pipe_file(url, flipped(file.read_bytes()))
    with pytest.raises(DamagedData, match=url):
        TokenDocuments(remote)[0]
    store.pipe_file(url, file.read_bytes())
    assert TokenDocuments(remote)[0].tolist() == stored(tokens)[0]


def test_one_request_fetches_the_checksums_for_many_reads_and_a_cache_hit_needs_none(tmp_path, s3):
    table = table_of(tmp_path / "table", {"v": INT64}, {"v": np.arange(10 * PAGE // 8)})
    filesystem(s3.url).put(f"{tmp_path}/table/arrays/", f"{s3.url}/arrays", recursive=True)
    for requests in (2 + 2 + 1 + 10, 0):  # to connect, and for the lists, the checksums, and the pages
        s3.sent.clear()
        column = TableReader(CachedFolder(s3.url, Opening()), table.table).column("v")
        assert [column[page * PAGE // 8] for page in range(10)] == [page * PAGE // 8 for page in range(10)]
        assert len(s3.sent) == requests


class TestTheRemedy:
    @pytest.fixture
    def source(self, tmp_path, texts):
        return write_rows(tmp_path / "a.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts[:40])])

    @pytest.fixture
    def path(self, tokenize, source):
        path = Path(tokenize(source, keep="n").path)
        shardmill.select(path, name="odd", where="n % 2 = 1", **HERE)
        return path

    FILES = {  # noqa: RUF012
        "ids": file_of,
        "checksums": lambda path: file_of(path, "checksums"),
        "list of shards": lambda path: path / Dataset.open(path).manifest.splits["train"].list_name,
        "extras": lambda path: array_file(path, Dataset.open(path).manifest.splits["train"].extras.sha256),
        "attribute": lambda path: file_of(path, "value", lambda manifest: manifest.attributes["n"].splits["train"]),
        "selection's list": lambda path: path / Dataset.open(path).manifest.selections["odd"].rows.list_name,
        "selection": lambda path: file_of(path, "row", lambda manifest: manifest.selections["odd"].rows),
    }

    def damage(self, path, which):
        replace(file := self.FILES[which](path), flipped(file.read_bytes()))
        with pytest.raises(DamagedData, match=f"{file.name} is damaged.*`shardmill pull`.*delete it and run"):
            TokenDocuments(path, "odd")[0], TokenDocuments(path).attribute("n")
        return file

    @pytest.mark.parametrize("which", FILES)
    def test_deleting_the_file_and_repeating_its_command(self, tokenize, source, path, which):
        before = file_hashes(path)
        file = self.damage(path, which)
        owner = "the selection 'odd'" if "selection" in which else "the command that made the rows"
        with pytest.raises(DataError, match=f"{file.name} is damaged.* It belongs to {owner}"):
            shardmill.verify(path, quiet=True)
        file.unlink()
        if "selection" in which:
            shardmill.select(path, name="odd", where="n % 2 = 1", **HERE)
        else:
            tokenize(source, keep="n")
        assert file_hashes(path) == before

    @pytest.mark.parametrize("which", ["ids", "checksums", "list of shards", "extras"])
    def test_pulling_again(self, path, tmp_path, which):
        copy = Path(shardmill.pull(path, tmp_path / "copy", quiet=True).path)
        self.damage(copy, which)
        shardmill.pull(path, copy, quiet=True)
        assert file_hashes(copy) == file_hashes(path)

    def test_overwriting_replaces_a_damaged_file_of_the_same_name(self, tokenize, source, path):
        before = file_hashes(path)
        self.damage(path, "ids")
        tokenize(source, keep="n", overwrite=True)
        assert file_hashes(path) == before

    def test_overwriting_with_all_inputs_after_an_append(self, tokenize, source, path, tmp_path):
        tokenize(more := write_rows(tmp_path / "b.jsonl", [{"text": "rye", "n": 41}]), keep="n", append=True)
        fingerprint, rows = shardmill.info(path).fingerprint, [ids.tolist() for ids in TokenDocuments(path, "odd")]
        self.damage(path, "ids").unlink()
        assert tokenize([source, more], keep="n", overwrite=True).fingerprint == fingerprint
        assert [ids.tolist() for ids in TokenDocuments(path, "odd")][: len(rows)] == rows
        shardmill.verify(path, quiet=True)

    def test_verify_says_which_attachment_a_file_belongs_to(self, path):
        self.damage(path, "selection")
        with pytest.raises(shardmill.DataError, match="belongs to the selection 'odd', from .*n % 2"):
            shardmill.verify(path, quiet=True)


def test_a_damaged_shard_between_two_stages_stops_the_job_and_is_made_again_once_deleted(tmp_path, monkeypatch):
    job = {"tars": write_samples(tmp_path / "a.tar", range(5)), "skip_errors": True, **HERE}
    shuffle, files = lookup.shuffle, []

    def shuffle_and_damage(*arguments):
        shuffled = shuffle(*arguments)
        files.append(array_file(tmp_path / "index", shuffled.runs[0].files["records"][0]))
        replace(files[0], flipped(files[0].read_bytes()))
        return shuffled

    with monkeypatch.context() as patch, pytest.raises(DamagedData) as error:
        patch.setattr(lookup, "shuffle", shuffle_and_damage)
        shardmill.index(**job, out=tmp_path / "index")
    assert str(files[0]) in str(error.value)
    files[0].unlink()
    assert shardmill.index(**job, out=tmp_path / "index").resumed_units == 1
    assert file_hashes(tmp_path / "index") == file_hashes(shardmill.index(**job, out=tmp_path / "calm").path)


@pytest.mark.parametrize("harm", [flipped, lambda data: data[:-2]], ids=["flipped", "cut"])
def test_a_function_that_reads_a_damaged_dataset_is_not_skipped(tokens, tmp_path, harm):
    rows, path = write_rows(tmp_path / "rows.jsonl", [{"n": 0}, {"n": 1}]), str(tokens)
    replace(file := file_of(tokens), harm(file.read_bytes()))
    with pytest.raises(shardmill.ShardmillError, match=file.name):
        shardmill.records(
            rows,
            map=lambda row: {"size": row["n"] and len(TokenDocuments(path)[0])},
            out=tmp_path / "sizes",
            skip_errors=True,
            **HERE,
        )


def test_a_unit_that_has_lost_only_its_checksums_is_run_again(tokenize, texts, tmp_path, small_units, worked):
    source, worked.most = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts[:80]]), 2
    with pytest.raises(KeyboardInterrupt):
        tokenize(source)
    next(file for file in arrays_in(tmp_path / "out") if np.load(file).dtype == "<u4").unlink()
    worked.most = None
    assert tokenize(source).resumed_units == 1
    shardmill.verify(tmp_path / "out", quiet=True)
