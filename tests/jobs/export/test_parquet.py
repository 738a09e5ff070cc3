import datetime
import uuid

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import RecordWriter, SftExamples
from tests.helpers import HERE, stored, write_rows, write_samples


@pytest.fixture
def exported(tmp_path):
    def export(path, **options):
        summary = shardmill.export(path, format="parquet", out=tmp_path / "parquet", overwrite=True, **options, **HERE)
        return datasets.load_dataset(summary.path, cache_dir=tmp_path / f"cache-{uuid.uuid4()}")

    return export


def records(path, items):
    with RecordWriter(path) as writer:
        writer.add_items(items)
    return path


def test_documents_come_with_their_attributes_in_each_split_or_selection(tokenize, texts, tmp_path, exported):
    rows = [
        {"text": text, "n": n, "score": n / 2 if n % 3 else None, "tag": f"é{n}" if n % 2 else None}
        for n, text in enumerate(texts)
    ]
    path = tokenize(write_rows(tmp_path / "in.jsonl", rows), keep=["n", "score", "tag"], val_ratio=0.2).path
    loaded = exported(path, shard_tokens=3000)
    assert len(list((tmp_path / "parquet").glob("train-*"))) > 2
    for theirs, ours in (("train", "train"), ("validation", "val")):
        assert list(loaded[theirs]["input_ids"]) == stored(path, ours)
        assert all(
            row | {"text": rows[row["n"]]["text"]} == rows[row["n"]] | {"input_ids": row["input_ids"]}
            for row in loaded[theirs]
        )
    shardmill.select(path, name="odd", where="n % 2 = 1", **HERE)
    assert list(exported(path, split="odd")["train"]) == [row for row in loaded["train"] if row["n"] % 2]
    shardmill.dedup(path, **HERE)
    with pytest.raises(DataError, match="already holds another export"):
        shardmill.export(path, format="parquet", split="odd", out=tmp_path / "parquet", **HERE)


def test_examples_come_with_their_labels(tiny, texts, tmp_path, exported):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": text, "completion": "rye"} for text in texts[:20]])
    path = shardmill.sft(source, tokenizer=tiny, max_length=200, val_ratio=0, out=tmp_path / "sft", **HERE).path
    assert list(exported(path)["train"]) == [
        {name: ids.tolist() for name, ids in own.items()} for own in SftExamples(path)
    ]


def test_records_get_the_fields_of_all_files(tmp_path, exported):
    day = datetime.date(2024, 2, 29)
    items = [{"x": 1, "mel": np.eye(2), "pair": (1, 2)}, {"x": 2.5, "more": {"day": day}, "raw": b"\xff"}]
    assert list(exported(records(tmp_path / "records", items), shard_tokens=1)["train"]) == [
        {"x": 1, "mel": [[1, 0], [0, 1]], "pair": [1, 2], "more": None, "raw": None},
        {"x": 2.5, "mel": None, "pair": None, "more": {"day": day}, "raw": b"\xff"},
    ]


@pytest.mark.parametrize(
    ("shard_tokens", "message"), [(999, "The record from .* 3 does not fit"), (1, "records differ.* x")]
)
def test_records_whose_types_differ_are_refused(tmp_path, exported, shard_tokens, message):
    with pytest.raises(DataError, match=message):
        exported(records(tmp_path / "records", [{"x": 1}, {"x": 2}, {"x": "3"}, {"x": 4}]), shard_tokens=shard_tokens)


@pytest.mark.parametrize("shard_tokens", [1, 9999])
def test_maps_and_unsigned_integers_come_back_through_records(tmp_path, shard_tokens):
    counts = pa.array([[("cat", 2), ("dog", None)], [], None, [("owl", None)]], pa.map_(pa.string(), pa.int32()))
    table = pa.table(
        {
            "counts": counts,
            "meta": pa.StructArray.from_arrays([counts], ["inner"]),
            "names": pa.array([[], [(7, "seven")], [(8, "eight")], []], pa.map_(pa.int8(), pa.string())),
            "hash": pa.array([1, 2**64 - 1, None, 2**63], pa.uint64()),
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    path = shardmill.records(tmp_path / "in.parquet", out=tmp_path / "records", **HERE).path
    shardmill.export(path, format="parquet", out=tmp_path / "export", shard_tokens=shard_tokens, **HERE)
    assert pq.read_table(tmp_path / "export").to_pylist() == table.to_pylist()


def test_an_index_gives_its_keys_and_an_attribute_yields_its_name(tmp_path, exported):
    tar = write_samples(tmp_path / "a.tar", [1, 2])
    index = shardmill.index(tar, out=tmp_path / "index", **HERE).path
    shardmill.annotate(
        index, from_=write_rows(tmp_path / "s.jsonl", [{"id": "002", "tar": True}]), on="id", keep="tar", **HERE
    )
    assert list(exported(index)["train"]) == [
        {"key": "001", "tar": str(tar), "attribute_tar": None},
        {"key": "002", "tar": str(tar), "attribute_tar": True},
    ]
