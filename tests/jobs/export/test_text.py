"""`export --text`, `--column` and the format `jsonl`. What was exported is read by `datasets`, or by `json` alone."""

import datetime
import decimal
import json
import math
import random
import uuid

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import normalizers

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset.attachments import Attribute
from shardmill.jobs.attach.attaching import PendingAttachment, dataset_to_attach_to, job_attaching
from shardmill.jobs.attach.columns import attach_attributes
from shardmill.jobs.attach.processor import BatchProcessor, Result
from shardmill.jobs.export.jsonl import JsonLinesFiles
from shardmill.jobs.export.parquet import ParquetFiles
from shardmill.jobs.options import JobOptions
from shardmill.loaders import RecordWriter, SftExamples
from shardmill.running import run_job
from tests.helpers import (
    HERE,
    file_hashes,
    hard_text,
    reference,
    save_tokenizer,
    stored,
    write_rows,
    write_samples,
)
from tests.jobs.text.test_exact_text import byte_level, without

each_format = pytest.mark.parametrize("format", ["parquet", "jsonl"])
RNG = random.Random(0)
ROWS = [
    {"text": f'{hard_text(RNG)}"\\{n}', "n": n, "late": f"é{n}" if n > 100 else None, "score": n / 7}
    for n in range(120)
]


@pytest.fixture(scope="module")
def corpus(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    options = {"tokenizer": tiny, "keep": ["n", "late", "score"], "val_ratio": 0.2, "special_as_text": True}
    path = shardmill.tokenize(write_rows(root / "in.jsonl", ROWS), out=root / "out", **options, **HERE).path
    shardmill.select(path, name="some", where="n % 5 = 0", **HERE)
    return path


@pytest.fixture
def export(tmp_path):
    def run(path, format="jsonl", out="export", **options):
        return shardmill.export(getattr(path, "path", path), format=format, out=tmp_path / out, **options, **HERE)

    return run


@pytest.fixture
def load(tmp_path):
    return lambda summary: datasets.load_dataset(summary.path, cache_dir=tmp_path / f"cache-{uuid.uuid4()}")


def refuse(constant):
    raise AssertionError(f"{constant} is no JSON")


def rows_in(summary, split="train"):
    rows = []
    for file in (file for file in summary.files if f"/{split}-" in file):
        if file.endswith(".parquet"):
            rows += pq.read_table(file).to_pylist()
        else:
            with open(file, "rb") as lines:
                rows += [json.loads(line, parse_constant=refuse) for line in lines]
    return rows


def records(path, items):
    with RecordWriter(path) as writer:
        writer.add_items(items)
    return path


@each_format
def test_datasets_opens_the_text_and_the_attributes_by_split(corpus, export, load, format):
    summary = export(corpus, format, text=True, shard_tokens=1000)
    loaded = load(summary)
    assert {row["late"] for row in rows_in(summary)[:60]} == {None}  # and so in all of the first file
    assert len(summary.files) > 4
    assert loaded["train"].column_names[0] == "text"
    assert {name: len(rows) for name, rows in loaded.items()} == {
        "train": len(stored(corpus)),
        "validation": len(stored(corpus, "val")),
    }
    assert sorted([*loaded["train"], *loaded["validation"]], key=lambda row: row["n"]) == ROWS


@each_format
def test_tokenizing_the_export_gives_the_same_ids(corpus, export, tokenize, format):
    files = [file for file in export(corpus, format, text=True, shard_tokens=1000).files if "/train-" in file]
    assert stored(tokenize(tuple(files), out="again", special_as_text=True)) == stored(corpus)


@each_format
def test_columns_are_the_named_ones_in_their_order_also_for_a_selection(corpus, export, monkeypatch, format):
    monkeypatch.setattr("shardmill.jobs.export.tables._BATCH_ROWS", 8)
    columns = ["n", "input_ids", "length", "source", "some"]
    rows = rows_in(export(corpus, format, text=True, column=columns, split="some"))
    ids_of = {row["n"]: ids for row, ids in zip(rows_in(export(corpus, out="all")), stored(corpus), strict=True)}
    source = corpus.replace("/out", "/in.jsonl")
    assert [list(row.items()) for row in rows] == [
        list(zip(["text", *columns], [ROWS[n]["text"], n, ids, len(ids), source, True], strict=True))
        for n, ids in ids_of.items()
        if n % 5 == 0
    ]


def test_jsonl_without_text_has_the_ids_and_says_how_to_get_text(corpus, export):
    summary = export(corpus)
    assert rows_in(summary) == rows_in(export(corpus, "parquet", out="parquet"))
    assert [row["input_ids"] for row in rows_in(summary)] == stored(corpus)
    assert "For the text in place of the ids, pass --text." in summary.remarks


def test_mistaken_options_are_refused_and_nothing_is_written(corpus, export, tmp_path):
    with pytest.raises(DataError, match="has no column 'scor'. It has 'text', 'input_ids', .*'score'"):
        export(corpus, text=True, column="scor")
    with pytest.raises(UsageError, match="--text goes with 'parquet', 'jsonl'"):
        export(corpus, "npy", text=True)
    assert not list(tmp_path.iterdir())


@each_format
def test_a_change_to_the_text_is_told_and_a_loss_refused(tokenize, export, tmp_path, format):
    lacking = save_tokenizer(without(byte_level(), "\u0104", "\xf1"), tmp_path / "lacking")
    summary = export(tokenize(["a\x04b", "é\U00040000", "c"], tokenizer=lacking), format, text=True)
    assert rows_in(summary) == [{"text": "ab"}, {"text": "é"}, {"text": "c"}]
    assert any("lacks are lost (U+0004" in remark for remark in summary.remarks)
    lowering = save_tokenizer(byte_level(normalizers.Lowercase()), tmp_path / "lowering")
    with pytest.raises(DataError, match="cannot be had from its ids: .* Lowercase"):
        export(tokenize(["A"], tokenizer=lowering, out="lower"), format, out="refused", text=True)


ODD = {  # each attribute's type, and its values
    "x": ("float", [math.nan, -math.inf, None, 0.1]),
    "vector": ("float16 vector", [[1, math.nan], [], None, [0.25, 0.5]]),  # pyarrow 21 misreads a first null
    "marked": ("spans", [[[0, 1], [1, 2]], [], None, [[0, 1]]]),
}


class OddValues(BatchProcessor):
    def __call__(self, rows):
        return Result({name: values for name, (_, values) in ODD.items()})


def attach_odd_values(build):
    dataset = dataset_to_attach_to(build, "tokens")
    pending = [PendingAttachment(build, dataset, name, Attribute, "odd", {}) for name in ODD]
    attach_attributes("odd", pending, OddValues(attributes={name: type_ for name, (type_, _) in ODD.items()}))


@pytest.fixture
def odd(tokenize, tmp_path):
    rows = [{"body": "a" * n, "text": f"title {n}", "day": "2024-02-29T12:00:00Z"} for n in range(1, 5)]
    path = tokenize(write_rows(tmp_path / "in.jsonl", rows), text_field="body", keep=["text", "day"]).path
    return run_job(attach_odd_values, path, JobOptions(**HERE), job_name=job_attaching("odd")).path


def test_parquet_keeps_every_value_and_an_attribute_yields_its_name_to_the_text(odd, export):
    rows = rows_in(export(odd, "parquet", text=True))
    assert rows[3] == {"text": "aaaa", "attribute_text": "title 4", "day": "2024-02-29T12:00:00Z"} | {
        "x": 0.1,
        "vector": [0.25, 0.5],
    }
    assert repr([row["x"] for row in rows]) == repr(ODD["x"][1])
    named = rows_in(export(odd, "parquet", out="named", column=["attribute_text", "marked"]))
    assert named == [{"attribute_text": f"title {n + 1}", "marked": spans} for n, spans in enumerate(ODD["marked"][1])]


def test_what_json_lacks_becomes_null_and_is_counted(odd, export, load):
    summary = export(odd, column=[*ODD, "day"])
    expected = {"x": [None, None, None, 0.1], "vector": [[1, None], [], None, [0.25, 0.5]], "marked": ODD["marked"][1]}
    assert {name: [row[name] for row in rows_in(summary)] for name in ODD} == expected
    assert load(summary)["train"].remove_columns("day").to_dict() == expected
    assert any("so 3 such numbers in 'x', 'vector' are null" in remark for remark in summary.remarks)
    assert any("respells dates such as those in 'day'" in remark for remark in summary.remarks)


def test_a_long_row_has_the_same_bytes_when_it_is_written_in_pieces(corpus, export, monkeypatch):
    options = {"column": ["n", "text", "input_ids", "late"], "split": "some"}
    whole = export(corpus, **options)
    monkeypatch.setattr(JsonLinesFiles, "batch_values", 5)
    assert file_hashes(export(corpus, out="pieces", **options).path) == file_hashes(whole.path)


def test_parquet_takes_a_long_row_up_to_its_limit(tokenize, export, monkeypatch):
    monkeypatch.setattr(ParquetFiles, "batch_values", 5)
    monkeypatch.setattr("shardmill.jobs.export.parquet.LONGEST_ROW_BYTES", 90)
    assert rows_in(export(tokenize(["水車が" * 10]), "parquet", text=True)) == [{"text": "水車が" * 10}]
    with pytest.raises(DataError, match="line 2 has .* tokens.* --format jsonl"):
        export(tokenize(["a", "水車が" * 10 + "."], out="longer"), "parquet", out="refused", text=True)


@each_format
def test_an_interrupted_export_resumes_to_the_same_bytes(corpus, export, monkeypatch, format):
    files = JsonLinesFiles if format == "jsonl" else ParquetFiles
    whole, written, write = export(corpus, format, out="whole", text=True, shard_tokens=1000), [], files.write

    def write_two(*arguments):
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(arguments)
        return write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write", write_two)
        export(corpus, format, text=True, shard_tokens=1000)
    resumed = export(corpus, format, text=True, shard_tokens=1000)
    assert resumed.resumed_units == 2
    assert file_hashes(resumed.path) == file_hashes(whole.path)


def test_an_export_follows_its_dataset_and_only_its_own_columns(tokenize, export, tmp_path):
    path = tokenize(write_rows(tmp_path / "a.jsonl", [{"text": "wheat", "n": 1}]), keep="n").path
    in_place = export(path, out="out", text=True, column="n")
    export(path, text=True, column="n")
    shardmill.annotate(path, map=lambda batch: {"size": list(map(len, batch["text"]))}, **HERE)
    assert export(path, text=True, column="n").status == "unchanged"
    with pytest.raises(DataError, match="already holds another export"):
        export(path, text=True)
    tokenize(write_rows(tmp_path / "b.jsonl", [{"text": "rye", "n": 2}]), keep="n", append=True)
    assert rows_in(in_place) == [{"text": "wheat", "n": 1}, {"text": "rye", "n": 2}]
    with pytest.raises(DataError, match="(?s)'size' covers only the first 1 .* --column"):
        export(path, out="stale", text=True)


def test_an_export_from_before_these_options_is_recognised(corpus, export, tmp_path):
    export(corpus, "parquet")
    record = json.loads((file := tmp_path / "export/.shardmill-export.json").read_text())
    del record["options"]["text"], record["options"]["column"]
    file.write_text(json.dumps(record))
    assert export(corpus, "parquet").status == "unchanged"


@each_format
def test_an_examples_text_is_all_that_the_model_sees(tiny, export, tmp_path, format):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n} déjà", "completion": " vu"} for n in range(3)])
    options = {"tokenizer": tiny, "max_length": 99, "val_ratio": 0, "bos": True}
    path = shardmill.sft(source, out=tmp_path / "sft", **options, **HERE).path
    assert rows_in(export(path, format, text=True, column="labels")) == [
        {"text": reference(str(tiny)).decode(own["input_ids"]), "labels": own["labels"].tolist()}
        for own in SftExamples(path)
    ]


def test_the_summary_tells_of_examples_whose_plain_text_looks_like_a_special_token(tiny, export, tmp_path):
    rows = [{"prompt": prompt, "completion": " vu"} for prompt in ("a", "b", "<|im_end|>")]
    options = {"tokenizer": tiny, "max_length": 99, "val_ratio": 0}
    path = shardmill.sft(write_rows(tmp_path / "in.jsonl", rows), out=tmp_path / "sft", **options, **HERE).path
    assert any("1 of the dataset's examples mention" in remark for remark in export(path, text=True).remarks)


@each_format
def test_records_give_their_text_or_the_named_fields(export, tmp_path, format):
    path = records(tmp_path / "records", [{"mixed": 1, "n": 1}, {"text": "rye", "mixed": "a", "n": 2}])
    assert [row.get("text") for row in rows_in(export(path, format, text=True))] == [None, "rye"]
    assert rows_in(export(path, format, out="fields", column=["n", "length"]))[1].keys() == {"n", "length"}
    with pytest.raises(DataError, match="have no 'text', only 'body'"):
        export(records(tmp_path / "other", [{"body": "a"}]), format, out="refused", text=True)
    with pytest.raises(DataError, match="'text' of the record from .* 2 is 7"):
        export(records(tmp_path / "wrong", [{"text": "a"}, {"text": 7}]), format, out="refused", text=True)


def test_records_become_json_as_they_are_and_datasets_knows_the_types_of_all_files(export, load, tmp_path):
    late = {"mel": np.eye(2, dtype="f2"), "more": {7: (1, 2.5)}, "raw": b"\xff", "price": decimal.Decimal("1.10")}
    items = [{"x": 1, "more": None}, {"x": 2.5, "nan": np.float32("nan"), "at": datetime.time(7), **late}]
    summary = export(records(tmp_path / "records", items), shard_tokens=1)
    second = {"mel": [[1, 0], [0, 1]], "more": {"7": [1, 2.5]}, "raw": "/w==", "price": "1.10"}
    second |= {"x": 2.5, "nan": None, "at": "07:00:00"}
    assert rows_in(summary) == [items[0], second]
    assert list(load(summary)["train"]) == [dict.fromkeys(second) | {"x": 1}, second]
    assert any("1 values in 'raw' are base64" in remark for remark in summary.remarks)


def test_an_index_has_keys_and_no_text(export, tmp_path):
    tar = write_samples(tmp_path / "a.tar", [1])
    index = shardmill.index(tar, out=tmp_path / "index", **HERE)
    assert rows_in(export(index)) == [{"key": "001", "tar": str(tar)}]
    with pytest.raises(DataError, match="have no 'text'"):
        export(index, out="refused", text=True)
