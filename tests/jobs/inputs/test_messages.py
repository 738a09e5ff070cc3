"""A message gives only advice that would help, and what users bring is taken where it can be."""

import datetime
import decimal
import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import Records
from tests.helpers import HERE, expected_ids, picture, stored, write_rows, write_texts


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"val_ratio": 0.1}, "val_ratio = 0.0, and this command has 0.1"),
        ({"text_field": "de"}, "text_field = 'text', and this command has 'de'"),
        ({"max_tokens": 9}, "max_tokens = 0"),
        ({"encoding": "latin-1"}, "encoding = 'utf-8'"),
        ({"eos": False}, "eos_id = 0"),
    ],
)
def test_another_option_on_an_existing_output_is_named(tokenize, tmp_path, option, named):
    tokenize(source := write_rows(tmp_path / "a.jsonl", [{"text": "mill", "de": "Mühle"}]))
    with pytest.raises(DataError, match=named):
        tokenize(source, **option)


def test_another_input_on_an_existing_output_is_named(tokenize, tmp_path):
    tokenize(write_texts(tmp_path / "in/a.jsonl", ["a"]).parent)
    with pytest.raises(DataError, match="does not hold .*b.jsonl"):
        tokenize(write_texts(tmp_path / "in/b.jsonl", ["b"]).parent)
    with pytest.raises(DataError, match="a.jsonl has changed"):
        tokenize(write_texts(tmp_path / "in/a.jsonl", ["aa"]))


@pytest.mark.parametrize(
    ("name", "contents", "advice"),
    [
        ("a.jsonl", ['{"body": "a"}\n' * 3] * 2, {"--text-field"}),
        ("a.csv", ["id:text\n1:a\n"] * 2, {"--delimiter", "--text-field"}),
        ("a.json", ['{"data": [{"text": "a"}]}'], {"--rows-field"}),
        ("a.jsonl", ['{"body": "a"}\n{"text": "b"}\n'], {"--text-field", "--skip-errors"}),
        ("a.jsonl", ['{"text": "b"}\n', '{"body": "a"}\n'], {"--text-field", "--skip-errors"}),
        ("a.jsonl", ["<html>", '{"text": "b"}\n'], {"--skip-errors"}),
        ("a.jsonl.gz", ["no archive", "no archive"], {"--skip-errors"}),
        ("a.jsonl.gz", ["no archive"], set()),
    ],
)
def test_only_a_flag_that_could_help_is_advised(tokenize, tmp_path, name, contents, advice):
    (tmp_path / "in").mkdir()
    for number, content in enumerate(contents):
        (tmp_path / f"in/{number}{name}").write_text(content)
    with pytest.raises(DataError) as error:
        tokenize(tmp_path / "in")
    flags = "--text-field", "--delimiter", "--rows-field", "--skip-errors"
    assert {flag for flag in flags if flag in str(error.value)} == advice


def test_rows_under_a_field_are_reached_in_any_layout(tmp_path, monkeypatch):
    rng = random.Random(0)
    for round_ in range(40):
        monkeypatch.setattr("shardmill.jobs.inputs.streams.BATCH_BYTES", rng.randint(4, 60))
        rows = [{"n": rng.random(), "data": ["]}"]} for _ in range(rng.randint(1, 9))]
        cut, parts = rng.randint(0, len(rows)), []
        for some in (rows[:cut], rows[cut:]):
            members = [("version", 12345.678e9), ("a", {"data": 1}), ("Result", {"count": 1234567, "data": some})]
            parts.append(json.dumps(dict(rng.sample(members, 3)), indent=rng.choice([None, 2])))
        (source := tmp_path / "a.json.gz").write_bytes(gzip.compress("\n".join(parts).encode()))
        summary = shardmill.records(source, rows_field="result.data", out=tmp_path / f"{round_}", **HERE)
        assert list(Records(summary.path)) == rows
    with pytest.raises(DataError, match="no field 'rows', only .*'version'"):
        shardmill.records(source, rows_field="rows", out=tmp_path / "wrong", **HERE)


def test_records_hold_every_type_of_a_parquet_file(tmp_path):
    moment = datetime.datetime(2026, 3, 29, 1, 30, 0, 250)
    row = {
        "naive": moment,
        "zoned": moment.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2))),
        "day": moment.date(),
        "time": moment.time(),
        "taken": datetime.timedelta(days=-1, microseconds=7),
        "price": decimal.Decimal("1.50"),
        "nested": {"times": [moment]},
    }
    nanoseconds = {"whole": np.datetime64(moment, "ns"), "fine": np.datetime64(moment, "ns") + 1}
    columns = {name: [value] for name, value in row.items()} | {n: np.array([v]) for n, v in nanoseconds.items()}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    [record] = Records(shardmill.records(tmp_path / "a.parquet", out=tmp_path / "out", **HERE).path)
    assert repr(record) == repr(row | {"whole": moment, "fine": nanoseconds["fine"]})


def test_a_binary_column_is_read_as_utf8(tokenize, tiny, tmp_path):
    pq.write_table(pa.table({"text": ["déjà".encode(), b"caf\xe9"]}), tmp_path / "a.parquet")
    summary = tokenize(tmp_path / "a.parquet", skip_errors=True)
    assert stored(summary) == expected_ids(tiny, ["déjà"])
    assert "row 2: the byte 0xE9" in summary.losses[0]


def test_spaces_around_a_headers_names_are_no_part_of_them(tmp_path):
    (tmp_path / "a.csv").write_text("id ,text \n1, rye\n")
    assert list(Records(shardmill.records(tmp_path / "a.csv", out=tmp_path / "out", **HERE).path)) == [
        {"id": "1", "text": " rye"}
    ]


def test_show_gives_an_images_size_and_not_its_bytes(tmp_path):
    image = {"bytes": picture(size=(64, 48)), "path": "a.jpg"}
    pq.write_table(pa.table({"image": [image], "sound": [bytes(9000)], "tag": [b"\xff"]}), tmp_path / "a.parquet")
    shown = shardmill.show(shardmill.records(tmp_path / "a.parquet", out=tmp_path / "out", **HERE).path)
    for part in (f"<JPEG image of 64 x 48, {len(image['bytes'])} bytes>", "<9,000 bytes>", r"b'\xff'"):
        assert part in shown
    assert len(shown) < 400


def test_inputs_that_give_nothing_are_not_advised_to_resume(tokenize, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": " "}\n')
    with pytest.raises(DataError, match=r"nothing to store \(dropped: 1 blank\)\.$"):
        tokenize(tmp_path / "a.jsonl")
