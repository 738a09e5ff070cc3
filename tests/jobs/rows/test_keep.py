"""`--keep`, `--where` and `--map` on the row jobs."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import Records, SftExamples, TokenDocuments
from tests.helpers import HERE, expected_ids, run, stored, write_rows

pytestmark = pytest.mark.usefixtures("small_units")


def values(path, name, split="train"):
    return TokenDocuments(path, split).attribute(name).tolist()


def padded(field_values):
    """Each row fills a unit of its own."""
    return [{"text": f"{n} " + "mill " * 700, "x": value} for n, value in enumerate(field_values)]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_each_row_of_each_split_has_its_own_values(tokenize, rows, tiny, tmp_path, format):
    rows[5]["text"] = " "
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet", row_group_size=20)
    write_rows(tmp_path / "in.jsonl", rows)
    summary = tokenize(tmp_path / f"in.{format}", keep=["id", "score", "tongue=meta.lang"], val_ratio=0.3)
    assert summary.fingerprint == tokenize(tmp_path / "in.jsonl", "plain", val_ratio=0.3).fingerprint
    for split in ("train", "val"):
        own = [rows[n] for n in values(summary.path, "id", split)]
        assert stored(summary, split) == expected_ids(tiny, [row["text"] for row in own])
        assert values(summary.path, "score", split) == [row["score"] for row in own]
        assert values(summary.path, "tongue", split) == [row["meta"]["lang"] for row in own]
        assert set(values(summary.path, "source", split)) == {str(tmp_path / f"in.{format}")}
    shardmill.verify(summary.path, quiet=True)


@pytest.mark.parametrize(
    ("given", "type_"),
    [
        ([None, 1, 2.5], "float"),
        ([2**63 - 1, None, -5], "integer"),
        ([None, True, False], "boolean"),
        (["", None, "é\0"], "string"),
    ],
)
def test_the_type_is_that_of_all_the_units(tokenize, tmp_path, given, type_):
    summary = tokenize(write_rows(tmp_path / "in.jsonl", padded(given)), keep="x")
    assert (summary.attributes["x"]["type"], values(summary.path, "x")) == (type_, given)
    assert summary.units > 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, None, "2"], r"line 3: the field 'x' is text, and it is an integer in .*line 1\."),
        ([True, 1], "line 2: the field 'x' is an integer, and it is a boolean"),
        ([0.5, 2**60], "line 2: the field 'x' is an integer too long for a float"),
        ([None, [1]], "line 2: the field 'x' is a list"),
    ],
)
def test_a_field_whose_type_varies_names_the_row(tokenize, tmp_path, given, message):
    with pytest.raises(DataError, match=message):
        tokenize(write_rows(tmp_path / "in.jsonl", padded(given)), keep="x")


def test_three_sorts_that_clash_only_together_are_all_named(tokenize, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text(f"text,x\na,0.5\nb,{2**60}\n")
    write_rows(tmp_path / "in/b.jsonl", [{"text": "c", "x": 1}])
    message = "line 1: the field 'x' is an integer, and it is a float in .*line 2 and an integer too long .*line 3"
    with pytest.raises(DataError, match=message):
        tokenize(tmp_path / "in", keep="x")


def test_cells_are_numbers_only_if_all_spell_one(tokenize, tmp_path):
    (tmp_path / "in.csv").write_text("text,score,zip,ok,mixed\na,1,01234,TRUE,1\nb,2.5,99999,false,x\nc,NA,,,\n")
    summary = tokenize(tmp_path / "in.csv", keep=["score", "zip", "ok", "mixed"])
    path, source = summary.path, tmp_path / "in.csv"
    assert f"'mixed' is stored as text. It is an integer in {source}, line 2, but not in {source}, line 3" in str(
        summary
    )
    assert [values(path, name) for name in ("score", "zip", "ok", "mixed")] == [
        [1, 2.5, None],
        ["01234", "99999", None],
        [True, False, None],
        ["1", "x", None],
    ]
    assert values(tokenize(tmp_path / "in.csv", "codes", keep="score:text").path, "score") == ["1", "2.5", "NA"]
    assert tokenize(tmp_path / "in.csv", "high", where="score > 2 and zip = '99999'").ledger["written"] == 1


@pytest.mark.parametrize("pad", [padded, lambda given: [{"text": "a", "x": value} for value in given]])
def test_text_keeps_any_number_as_it_was_written(tokenize, tmp_path, pad):
    source = write_rows(tmp_path / "in.jsonl", pad([2**64 - 1, 7, None, 0.5, 2**60, True, "007"]))
    spelled = ["18446744073709551615", "7", None, "0.5", "1152921504606846976", "true", "007"]
    assert values(tokenize(source, keep="x:text").path, "x") == spelled
    with pytest.raises(DataError, match="line 1: the field 'x' is an integer too long for int64.* --keep x:text"):
        tokenize(source, "numbers", keep="x")


def test_text_is_text_though_every_value_is_a_small_integer(tokenize, tmp_path):
    path = tokenize(write_rows(tmp_path / "a.jsonl", padded([1, 2])), keep="x:text").path
    tokenize(write_rows(tmp_path / "b.jsonl", padded([2**64])), keep="x:text", append=True)
    assert values(path, "x") == ["1", "2", str(2**64)]


def test_an_append_with_text_leaves_stored_numbers_numbers(tokenize, tmp_path):
    path = tokenize(write_rows(tmp_path / "a.jsonl", padded([1, 2])), keep="x").path
    tokenize(write_rows(tmp_path / "b.jsonl", padded([3])), keep="x:text", append=True)
    assert values(path, "x") == [1, 2, 3]


def test_a_kept_cell_in_another_encoding_is_not_stored_garbled(tokenize, tmp_path):
    (source := tmp_path / "in.csv").write_bytes("text,town\na,Ulm\nb,Köln\n".encode("latin-1"))
    with pytest.raises(DataError, match="in.csv, line 3: the field 'town' has a byte .* --encoding"):
        tokenize(source, keep="town")
    assert values(tokenize(source, "latin", keep="town", encoding="latin-1").path, "town") == ["Ulm", "Köln"]
    assert values(tokenize(source, "escaped", keep="town:text").path, "town") == ["Ulm", r"K\udcf6ln"]


def test_dates_become_text_and_nan_is_null(tokenize, tmp_path):
    table = {"text": ["a", "b"], "day": [datetime.date(2024, 2, 29), None], "x": [float("nan"), 1.0]}
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    path = tokenize(tmp_path / "in.parquet", keep=["day", "x"]).path
    assert (values(path, "day"), values(path, "x")) == (["2024-02-29", None], [None, 1.0])


def test_where_and_then_map_act_before_tokenizing_and_the_ledger_counts(tokenize, rows, tiny, tmp_path):
    def shout(row):
        return None if row["id"] % 5 == 0 else {"text": row["text"].upper(), "twice": 2 * row["id"]}

    source, options = write_rows(tmp_path / "in.jsonl", rows), {"map": shout, "keep": ["id", "twice"]}
    summary = tokenize(source, where="score >= 2 and meta.lang <> 'fr'", **options)
    passed = [row for row in rows if (row["score"] or 0) >= 2 and row["meta"]["lang"] != "fr"]
    nulls, kept = (
        sum(r["score"] is None and r["meta"]["lang"] != "fr" for r in rows),
        [r for r in passed if r["id"] % 5],
    )
    assert stored(summary) == expected_ids(tiny, [row["text"].upper() for row in kept])
    assert values(summary.path, "twice") == [2 * n for n in values(summary.path, "id")] == [2 * r["id"] for r in kept]
    assert summary.ledger["dropped"] == {
        "false under --where": 90 - len(passed) - nulls,
        "null under --where": nulls,
        "filtered": len(passed) - len(kept),
    }
    assert tokenize(source, where="score >= 2 and meta.lang <> 'fr'", **options).status == "unchanged"
    with pytest.raises(DataError, match="was made with where = "):
        tokenize(source, where="score >= 3", **options)


def test_a_row_on_which_the_condition_fails_is_a_bad_row(tokenize, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"text": "a", "x": x} for x in (5, 1, "high", 4.5)])
    with pytest.raises(DataError, match="line 3: --where fails where x is 'high'"):
        tokenize(source, where="x > 2")
    assert tokenize(source, where="x > 2", skip_errors=True).ledger["dropped"] == {"error": 1, "false under --where": 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"keep": "scor"},
            DataError,
            "No row has the field 'scor' of --keep. The first rows have 'text', 'id', 'score'",
        ),
        ({"where": "scor > 1 or id > 1"}, DataError, "No row has the field 'scor' of --where"),
        ({"keep": "meta"}, DataError, "--keep meta.NAME"),
        ({"keep": "source"}, UsageError, "--keep my_source=source"),
        ({"keep": ["a.id", "id"]}, UsageError, "there already is an attribute 'id'"),
    ],
)
def test_a_wrong_field_is_refused(tokenize, rows, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        tokenize(write_rows(tmp_path / "in.jsonl", rows), **options)


def test_an_append_repeats_keep_and_may_widen_the_type(tokenize, tmp_path):
    first, second = (write_rows(tmp_path / f"{x}.jsonl", [{"text": f"a {x}", "x": x, "y": 0}]) for x in (1, 2.5))
    path = tokenize(first, keep="x", where="y = 0").path
    with pytest.raises(DataError, match="An append must repeat --keep"):
        tokenize(second, append=True)
    with pytest.raises(DataError, match="cannot begin to keep it"):
        tokenize(second, append=True, keep=["x", "y"])
    summary = tokenize(second, append=True, keep="x", where="true")
    assert summary.attributes["x"]["type"] == "float"
    assert values(path, "x") == [1, 2.5]
    assert "The rows before were chosen by --where 'y = 0'." in summary.remarks


def test_every_example_of_a_chat_has_its_values_and_records_keep_them_too(tmp_path, smol):
    def chat(answers):
        return [{"role": role, "content": f"{n}"} for n in range(answers) for role in ("user", "assistant")]

    source = write_rows(tmp_path / "in.jsonl", [{"messages": chat(n), "n": n} for n in (2, 1, 3)])
    options = {"tokenizer": smol, "max_length": 99, "val_ratio": 0, "train_on": "each", **HERE}
    summary = shardmill.sft(source, out=tmp_path / "sft", keep="n", where="n <> 1", **options)
    assert SftExamples(summary.path).attribute("n").tolist() == [2, 2, 3, 3, 3]
    assert not any("'n'" in note for note in summary.ledger["notes"])

    (tmp_path / "mine.py").write_text("def count(row):\n    return {'turns': len(row['messages'])}\n")
    flags = "--map", "mine:count", "--keep", "n", "--keep", "turns", "--where", "n > 1", "--workers", 0
    run("records", source, *flags, "--out", "records", cwd=tmp_path)
    records = Records(tmp_path / "records")
    assert [records.attribute(name).tolist() for name in ("n", "turns")] == [[2, 3], [4, 6]]
