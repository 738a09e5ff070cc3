"""`Split` on selections that repeat rows, on several ragged columns, and after appends. The oracles are plain lists."""

import random
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SELECTED, Selection
from shardmill.formats.rows.splits import Split, selection_fingerprint
from shardmill.formats.table import INT64, Field, write_shards, write_table
from shardmill.loaders import Packed, TokenDocuments, TokenWindows
from shardmill.storage.folder import WORK
from shardmill.storage.remote import filesystem
from tests.helpers import HERE, ROOT, stored, write_rows, write_samples, write_texts


def add_selection(dataset, passes, shard_rows=7):
    """Write the selection "many" by hand, from the stored rows of each of its passes."""
    Path(dataset.folder / WORK).mkdir(exist_ok=True)
    train, shards, values = Split(dataset, "train"), [], 0
    for listed in passes:
        for first in range(0, len(listed), shard_rows):
            rows = np.array(listed[first : first + shard_rows])
            starts, stops = train.stored_content.bounds(rows)
            columns = {"row": rows, "start": starts, "ends": np.cumsum(stops - starts)}
            [shard] = write_shards(dataset.folder, SELECTED, columns)
            shard.first_value, values = values, values + int(columns["ends"][-1])
            shards.append(shard)
    table = write_table(dataset.folder, SELECTED, shards)
    dataset.manifest.selections["many"] = Selection(
        split="train",
        rows=table,
        values=values,
        covers=len(train),
        passes=list(map(len, passes)),
        fingerprint=selection_fingerprint(train.content, table.digests),
        made_from="a test",
        request="0" * 64,
    )


def store(dataset):
    Path(dataset.folder / "manifest.json").write_bytes(dataset.manifest.encode())


REPEATS = [0, *random.Random(0).choices([0, 0, 1, 1, 2, 4], k=57), 1, 0]
PASSES = [[row for row, count in enumerate(REPEATS) if count > number] for number in range(4)]
LISTED = list(chain(*PASSES))


class TestRepeats:
    @pytest.fixture
    def path(self, tokenize, texts, tmp_path, small_units):
        rows = [{"text": text, "n": n} for n, text in enumerate(texts[:60])]
        path = tokenize(write_rows(tmp_path / "a.jsonl", rows), keep="n").path
        add_selection(dataset := Dataset.open(path), PASSES)
        store(dataset)
        return path

    @pytest.fixture
    def documents(self, path):
        rows = stored(path)
        return [rows[row] for row in LISTED]

    def test_the_numbers_of_rows(self, path):
        split = Split(Dataset.open(path), "many")
        assert (len(split), split.extent) == (len(LISTED), 59)
        assert split.stored_rows(np.arange(len(split))).tolist() == LISTED
        assert [split.number_of(row) for row in range(60)] == [
            LISTED.index(r) if r in LISTED else None for r in range(60)
        ]
        assert [split.rows_before(row) for row in range(61)] == [sum(REPEATS[:row]) for row in range(61)]
        for start, stop in ((0, 60), (13, 31), (59, 60), (5, 5)):
            assert split.repeats(start, stop).tolist() == REPEATS[start:stop]
            assert split.holds(start, stop).tolist() == [count > 0 for count in REPEATS[start:stop]]
        assert Split(split.dataset, "train").repeats(3, 6).tolist() == [1, 1, 1]

    def test_columns(self, path, documents):
        split = Split(Dataset.open(path), "many")
        origins, ids = split.stored.column("origin").fetch(0, 60), split.ragged("ids")
        assert split.column("origin").fetch(0, len(split)).tolist() == origins[LISTED].tolist()
        assert ids.fetch(0, len(split))[0].tolist() == list(chain(*documents))
        assert ids.lengths().tolist() == list(map(len, documents))

    @pytest.mark.parametrize("place", ["disk", "bucket"])
    def test_loaders(self, path, documents, place, request, tmp_path, monkeypatch):
        if place == "bucket":
            monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
            monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "4000000")
            url = request.getfixturevalue("s3").url
            filesystem(url).put(f"{path}/", path := url, recursive=True)
        rows, stream = TokenDocuments(path, "many"), list(chain(*documents))
        assert [ids.tolist() for ids in rows] == documents
        assert rows.attribute("n").tolist() == LISTED
        windows = TokenWindows(path, 99, "many", stride=61)
        assert windows.batch(0, len(windows)).tolist() == [
            stream[at : at + 100] for at in range(0, len(stream) - 99, 61)
        ]
        packs = Packed(rows, 512)
        assert sorted(chain(*map(packs.members, range(len(packs))))) == list(range(len(documents)))

    def test_exports(self, path, documents, tmp_path):
        shardmill.export(path, format="npy", split="many", out=tmp_path / "flat", **HERE)
        [file] = (tmp_path / "flat").glob("*.npy")
        assert np.load(file).tolist() == list(chain(*documents))

    def test_verify_accepts_it(self, path):
        assert "all is whole" in shardmill.verify(path, quiet=True)

    @pytest.mark.parametrize("passes", [[[1, 2], [3]], [[2, 1]], [[1, 2, 2]]])
    def test_verify_refuses_passes_that_fall_or_are_not_nested(self, path, passes):
        add_selection(dataset := Dataset.open(path), passes)
        store(dataset)
        with pytest.raises(DataError, match="does not list rows of train"):
            shardmill.verify(path, quiet=True)


def test_the_first_windows_of_a_selection_read_little_of_its_list_and_the_later_ones_agree(
    tokenize, texts, monkeypatch
):
    monkeypatch.setattr("shardmill.formats.rows.splits._ROWS_FOR_A_WINDOW", 10)
    add_selection(dataset := Dataset.open(path := tokenize(texts[:60]).path), [list(range(0, 60, 2))], shard_rows=30)
    ids, stream = Split(dataset, "many").column("ids"), list(chain(*stored(path)[::2]))
    for number, start in enumerate(range(0, 300, 50), 1):
        assert ids.window(start, 70).tolist() == stream[start : start + 70]
        assert (ids.segments[0].starts_and_ends is None) == (number <= 3)


@pytest.mark.parametrize("name", ["train", "many"])
def test_each_ragged_column_is_cut_by_its_own_ends(tokenize, name):
    dataset, rng = Dataset.open(tokenize(["a"]).path), random.Random(0)
    Path(dataset.folder / WORK).mkdir()
    schema = {
        "ids": Field("<u2", ends="ends"),
        "ends": INT64,
        "other": Field("<i4", ends="other_ends"),
        "other_ends": INT64,
    }
    rows = {
        column: [rng.choices(range(99), k=rng.randint(least, 6)) for _ in range(40)]
        for column, least in (("ids", 1), ("other", 0))
    }
    shards = []
    for start in range(0, 40, 10):
        columns = {column: list(chain(*own[start : start + 10])) for column, own in rows.items()}
        columns |= {schema[column].ends: list(map(len, own[start : start + 10])) for column, own in rows.items()}
        shards += write_shards(dataset.folder, schema, columns)
    dataset.manifest.splits["train"] = write_table(dataset.folder, schema, shards)
    passes = [sorted(rng.sample(range(40), 25))]
    add_selection(dataset, passes := [*passes, passes[0][::3]])

    split = Split(dataset, name)
    for column, own in rows.items():
        wanted = own if name == "train" else [own[row] for row in chain(*passes)]
        ragged, flat = split.ragged(column), list(chain(*wanted))
        assert [ragged[row].tolist() for row in range(len(ragged))] == wanted
        assert ragged.lengths().tolist() == list(map(len, wanted))
        assert ragged.fetch(3, 29)[0].tolist() == list(chain(*wanted[3:29]))
        assert [ragged.row_at(at) for at in range(len(flat))] == [
            row for row, values in enumerate(wanted) for _ in values
        ]
        assert ragged.values.windows(list(range(len(flat) - 8)), 9).tolist() == [
            flat[at : at + 9] for at in range(len(flat) - 8)
        ]


class TestPrefixes:
    @staticmethod
    def state(path, name="train"):
        split = Split(Dataset.open(path), name)
        return split.content, len(split)

    def test_a_split_and_a_selection_know_each_earlier_content_and_no_other(self, tokenize, tmp_path):
        states, sizes = {"train": [], "even": []}, []
        for step in range(8):
            rows = [{"text": f"rye {step} {n}", "n": n} for n in range(3)]
            path = tokenize(write_rows(tmp_path / f"{step}.jsonl", rows), keep="n", append=True).path
            if step % 3 == 1:
                shardmill.select(path, name="even", where="n % 2 = 0", **HERE)
                states["even"].append(self.state(path, "even"))
            states["train"].append(self.state(path))
            sizes.append(Path(path, "manifest.json").stat().st_size)
        for name, other in (("train", "even"), ("even", "train")):
            split = Split(Dataset.open(path), name)
            assert [(content, split.prefix_rows(content)) for content, _ in states[name]] == states[name]
            assert {split.prefix_rows(content) for content, _ in states[other]} == {None}
        assert sizes[-1] - sizes[2] < 100

    def test_a_dataset_that_begins_otherwise_is_no_continuation(self, tokenize):
        content, _ = self.state(tokenize(["rye", "oats"], "first").path)
        tokenize(["rye", "wheat"], "second")
        assert Split(Dataset.open(tokenize(["oats"], "second", append=True).path), "train").prefix_rows(content) is None

    @pytest.mark.parametrize("version", ["v1", "v2"])
    def test_an_append_to_an_old_dataset_records_its_state_before(self, version, tmp_path):
        path = shutil.copytree(ROOT / "tests/stored" / version / "tokens", tmp_path / "tokens")
        content, rows = self.state(path)
        source, tokenizer = write_texts(tmp_path / "a.jsonl", list("abcdef")), shardmill.info(path).tokenizer["folder"]
        shardmill.tokenize(source, tokenizer=tokenizer, out=path, val_ratio=0.3, append=True, **HERE)
        split = Split(Dataset.open(path), "train")
        assert split.prefix_rows(content) == rows < len(split)

    def test_an_index_is_also_known_by_the_fingerprint_that_its_loaders_hold(self, tmp_path):
        options = {"out": tmp_path / "index", "append": True, **HERE}
        before = shardmill.index(write_samples(tmp_path / "a.tar", range(3)), **options).fingerprint
        after = shardmill.index(write_samples(tmp_path / "b.tar", [7]), **options).fingerprint
        split = Split(Dataset.open(tmp_path / "index"), "train")
        assert (split.prefix_rows(before), split.prefix_rows(after)) == (3, 4)
