"""`Split` on a selection's windows, on several ragged columns, and after appends. The oracles are plain lists."""

import random
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import SELECTED, Selection
from shardmill.formats.rows.earlier import contents_so_far, split_as_it_was
from shardmill.formats.rows.splits import Split, selection_fingerprint
from shardmill.formats.table import INT64, Field, write_shards, write_table
from shardmill.storage.folder import WORK
from tests.helpers import HERE, ROOT, stored, write_rows, write_samples, write_texts


def add_selection(dataset, listed, shard_rows=7):
    """Write the selection "many" by hand, from its stored rows."""
    Path(dataset.folder / WORK).mkdir(exist_ok=True)
    train, shards, values = Split(dataset, "train"), [], 0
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
        fingerprint=selection_fingerprint(train.content, table.digests),
        made_from="a test",
        request="0" * 64,
    )


def test_the_first_windows_of_a_selection_read_little_of_its_list_and_the_later_ones_agree(
    tokenize, texts, monkeypatch
):
    monkeypatch.setattr("shardmill.formats.rows.splits._ROWS_FOR_A_WINDOW", 10)
    add_selection(dataset := Dataset.open(path := tokenize(texts[:60]).path), range(0, 60, 2), shard_rows=30)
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
    add_selection(dataset, listed := sorted(rng.sample(range(40), 33)))

    split = Split(dataset, name)
    for column, own in rows.items():
        wanted = own if name == "train" else [own[row] for row in listed]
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
            assert [
                (each.content, len(each)) for each in (split_as_it_was(split, *state) for state in states[name])
            ] == states[name]
            assert {split_as_it_was(split, *state) for state in states[other]} == {None}
        assert sizes[-1] - sizes[2] < 100

    def test_a_dataset_that_begins_otherwise_is_no_continuation(self, tokenize):
        state = self.state(tokenize(["rye", "oats"], "first").path)
        tokenize(["rye", "wheat"], "second")
        assert (
            split_as_it_was(Split(Dataset.open(tokenize(["oats"], "second", append=True).path), "train"), *state)
            is None
        )

    @pytest.mark.parametrize("version", ["v1", "v2"])
    def test_an_append_to_an_old_dataset_records_its_state_before(self, version, tmp_path):
        path = shutil.copytree(ROOT / "tests/stored" / version / "tokens", tmp_path / "tokens")
        content, rows = self.state(path)
        source, tokenizer = write_texts(tmp_path / "a.jsonl", list("abcdef")), shardmill.info(path).tokenizer["folder"]
        shardmill.tokenize(source, tokenizer=tokenizer, out=path, val_ratio=0.3, append=True, **HERE)
        split = Split(Dataset.open(path), "train")
        assert len(split_as_it_was(split, content, rows)) == rows < len(split)

    def test_an_index_is_also_known_by_the_fingerprint_that_its_loaders_hold(self, tmp_path):
        options = {"out": tmp_path / "index", "append": True, **HERE}
        before = shardmill.index(write_samples(tmp_path / "a.tar", range(3)), **options).fingerprint
        after = shardmill.index(write_samples(tmp_path / "b.tar", [7]), **options).fingerprint
        split = Split(Dataset.open(tmp_path / "index"), "train")
        assert {(before, 3), (after, 4)} <= set(contents_so_far(split))
