import bz2
import csv
import gzip
import io
import json
import lzma
import random
import resource
from itertools import pairwise

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import shardmill
from shardmill import DataError
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import Piece
from shardmill.loaders import Records
from shardmill.storage.files import Source
from tests.helpers import HERE, expected_ids, make_texts, run, stored, write_texts

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
TEXTS = ["NA", "007", 'two\nlines, "quoted"', "déjà\u2028vu", "null"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
BOM = b"\xef\xbb\xbf"


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(delimiter=",", header=("id", "text")):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return text.getvalue().encode()


def arrow(write, rows=ROWS):
    write(pa.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


def ipc(new):
    def write(table, sink):
        with new(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)

    return write


SAME = {
    "plain.jsonl": (lines(), {}),
    "named.json": (lines(), {}),
    "bom.jsonl": (BOM + lines(), {}),
    "crlf.jsonl": (lines().replace(b"\n", b"\r\n"), {}),
    "blank lines.jsonl": (b"\n" + lines().replace(b"\n", b"\n \n"), {}),
    "no final newline.ndjson": (lines().strip(), {}),
    "ÉTÉ [1] {a,b}.JSONL": (lines([{"TEXT": text} for text in TEXTS]), {}),
    "changing.jsonl": (
        lines([{"x": x, "text": t} for x, t in zip([1, "a", None, [1], float("nan")], TEXTS, strict=True)]),
        {},
    ),
    "nested.jsonl": (lines([{"a": {"b": [{"c": text}]}} for text in TEXTS]), {"text_field": "a.b.0.c"}),
    "deep.jsonl": (lines().replace(b'"id"', b'"d": ' + b"[" * 500 + b"]" * 500 + b', "id"'), {}),
    "wide.jsonl": (lines().decode().encode("utf-16"), {"encoding": "utf-16"}),
    "array.json": (json.dumps(ROWS).encode(), {}),
    "indented.json": (BOM + json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode(), {}),
    "objects.jsonl": ("\n".join(json.dumps(row, indent=1) for row in ROWS).encode(), {}),
    "array.json.gz": (gzip.compress(json.dumps(ROWS).encode()), {}),
    **{
        f"two frames.json.{ending}": (pack(lines(ROWS[:2])) + pack(lines(ROWS[2:])), {})
        for ending, pack in COMPRESS.items()
    },
    "plain.csv": (table(), {}),
    "excel.CSV": (BOM + table(header=("ID", "Text ")).replace(b"\n", b"\r\n") + b",\r\n\r\n", {}),
    "tabs.tsv": (table("\t"), {}),
    "semicolons.csv.xz": (lzma.compress(table(";")), {"delimiter": ";"}),
    "semicolons.csv": (b";\n" + table(";"), {}),
    "tabs.csv": (table("\t"), {}),
    "bars.tsv": (table("|", ("id, or key", "text")), {}),
    "headerless.csv": (table().partition(b"\n")[2], {"header": False, "text_field": "column1"}),
    "titled.csv": (b"My export\n\n" + table(), {"skip_lines": 1}),
    "separated.txt": (BOM + "\n--\n".join(TEXTS).replace("\n", "\r\n").encode(), {"separator": "\n--\n"}),
    "crlf separated.txt": ("\r\n\r\n".join(TEXTS).encode(), {"separator": "\r\n\r\n"}),
    "plain.parquet": (arrow(pq.write_table), {}),
    "nested.parquet": (arrow(pq.write_table, [{"Doc": row} for row in ROWS]), {"text_field": "doc.text"}),
    "stream.arrow": (arrow(ipc(pa.ipc.new_stream)), {}),
    "file.feather": (arrow(ipc(pa.ipc.new_file)), {}),
    "unnamed": (lines(), {"input_format": "json"}),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_give_the_clean_result(tokenize, tiny, tmp_path, name):
    data, options = SAME[name]
    (tmp_path / name).write_bytes(data)
    summary = tokenize(tmp_path / name, **options)
    assert stored(summary) == expected_ids(tiny, TEXTS)
    assert summary.ledger["read"] == len(TEXTS)


REFUSED = {
    "colons.csv": (table(":"), "--delimiter"),
    "two delimiters.csv": (b"id;text;n|text|m\n", "not clear where .* is cut. Pass --delimiter"),
    "titled.csv": (b"My export,\n" + table(), "--skip-lines"),
    "ragged.csv": (b"id,text\n1,a,b\n", "line 2: the row has 3 cells"),
    "quotes.tsv": (b'id\ttext\n1\t"Hi" she said\n', "line 2: .*--no-quoting"),
    "joined.tsv": (b'id\ttext\n1\t"a\n2\tb"\n', "line 2: .*--quoting or --no-quoting"),
    "unclosed.csv": (b'id,text\n1,"a\n2,b\n', "line 2: its quotes"),
    "latin.csv": (b"id,text\n1,caf\xe9\n", "line 2: .*--encoding"),
    "latin.txt": (b"one\ncaf\xe9\n", "on line 2.*--encoding"),
    "wide.txt": ("hello there, mill".encode("utf-16-le"), "--encoding utf-16"),
    "wide.jsonl": (lines().decode().encode("utf-16"), "--encoding utf-16"),
    "null.jsonl": (b'{"text": "a"}\n{"text": null}', "line 2: the field 'text' is null"),
    "number.parquet": (arrow(pq.write_table, [{"text": 7}]), r"row 1: .*7 \(int\), not text"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "lone surrogate"),
    "ambiguous.jsonl": (b'{"Text": "a", "TEXT": "b"}', "could be any of"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "page.jsonl.gz": (b"<!DOCTYPE html><title>403</title>", "HTML page"),
    "zipped.txt": (gzip.compress(b"a"), r"Add \.gz"),
    "empty.jsonl.gz": (b"", "the file is empty"),
    "cut.json": (json.dumps(ROWS).encode()[:-1], "item 6: the JSON array is cut"),
    "old mac.jsonl": (lines().replace(b"\n", b"\r"), "CR alone"),
    "cut.jsonl": (lines()[:-5], "line 5: this is not valid JSON"),
    "cut.parquet": (arrow(pq.write_table)[:-9], "no whole Parquet file"),
    "garbled.parquet": (arrow(pq.write_table).replace(b"text", b"te\xfft"), "garbled.parquet: .*no whole Parquet"),
    "garbled.arrow": (arrow(ipc(pa.ipc.new_file)).replace(b"text", b"te\xfft"), "garbled.arrow: .*cut or damaged"),
    "cut.arrow": (arrow(ipc(pa.ipc.new_stream))[:-8], "no end marker"),
    "columns.parquet": (arrow(pq.write_table, [{"id": "1", "body": "a"}]), "only 'id', 'body'"),
    "deep.jsonl": (b'{"text": "a", "d": ' + b"[" * 10**6 + b"]" * 10**6 + b"}", "nested too deeply"),
    "empty.jsonl": (b"", "nothing to store"),
    "unnamed": (lines(), "--input-format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_or_damaged_is_named(tokenize, tmp_path, name):
    data, message = REFUSED[name]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=message):
        tokenize(tmp_path / name)


def test_a_glob_that_matches_nothing_says_so(tokenize, tmp_path):
    with pytest.raises(DataError, match="matches nothing"):
        tokenize(tmp_path / "*.jsonl")


@pytest.mark.parametrize("pattern", ["", "**/*.*"])
def test_a_folder_passes_over_what_is_no_data(tokenize, tiny, tmp_path, pattern):
    write_texts(tmp_path / "in/sub/a.jsonl", ["data"])
    for name in ("README.md", "LICENSE.txt", "dataset_info.json", ".hidden.jsonl", ".git/b.jsonl", "photo.png"):
        write_texts(tmp_path / "in" / name, ["no data"])
    tokenize(tmp_path / "in" / pattern, "in/out")
    summary = tokenize(tmp_path / "in" / pattern, "in/out", overwrite=True)
    assert stored(summary) == expected_ids(tiny, ["data"])
    assert all(name in str(summary) for name in ("README.md", "dataset_info.json", "photo.png", "in/out/"))


def read_in_pieces(path, format, cuts):
    source, rows, before = Source.at(str(path)), [], 0
    for start, stop in pairwise([0, *sorted(cuts), source.size]):
        end = 0
        for batch in PieceReader(Piece(source, format, None, start, stop), Reading()):
            rows += [(before + position, row) for position, row in zip(batch.positions, batch.rows, strict=True)]
            end = batch.end
        before += end
    return rows


def test_any_cuts_give_each_line_once_with_its_number(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "a.jsonl"
    monkeypatch.setattr("shardmill.jobs.inputs.json_rows.BATCH_BYTES", 7)
    for _ in range(400):
        rows = [rng.choice([None, {"t": "é" * rng.randint(0, 9)}]) for _ in range(8)] + [{"t": ""}]
        data = rng.choice([b"\n", b"\r\n"]).join(lines([row]).strip() if row else b"" for row in rows) + rng.choice(
            [b"", b"\n"]
        )
        path.write_bytes(data)
        cuts = rng.sample(range(1, len(data)), rng.randint(0, 12))
        assert read_in_pieces(path, "json", cuts) == [(n, row) for n, row in enumerate(rows) if row]


def test_any_block_size_reads_arrays_and_separated_text_alike(tmp_path, monkeypatch):
    rng = random.Random(1)
    for size in range(1, 40):
        monkeypatch.setattr("shardmill.jobs.inputs.streams.BATCH_BYTES", size + 3)
        rows = [{"text": text, "n": [-1.5e10, True, None]} for text in make_texts(6, rng, 5)]
        (tmp_path / "a.json").write_text(json.dumps(rows, indent=size % 3 or None, ensure_ascii=size % 2), "utf-8")
        assert read_in_pieces(tmp_path / "a.json", "json", [5]) == list(enumerate(rows))
        (tmp_path / "a.txt").write_text(text := "".join(rng.choices("ab\né", k=99)) + "x", "utf-8")
        piece = Piece(Source.at(str(tmp_path / "a.txt")), "text", None, 0, 1)
        assert [row["text"] for b in PieceReader(piece, Reading(separator="a\n")) for row in b.rows] == text.split(
            "a\n"
        )


@pytest.mark.parametrize("group_rows", [1000, 10**6])
def test_one_parquet_file_is_shared_between_units(tmp_path, group_rows):
    rng = random.Random(2)
    rows = [{"text": rng.randbytes(600).hex()} for _ in range(12000)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=group_rows)
    size = path.stat().st_size
    assert read_in_pieces(path, "parquet", rng.sample(range(size), 9)) == list(enumerate(rows))
    first_half = sum(
        len(b.rows) for b in PieceReader(Piece(Source.at(str(path)), "parquet", None, 0, size // 2), Reading())
    )
    assert 3000 <= first_half <= 9000


def test_a_damaged_row_group_loses_its_own_rows_only(tokenize, tiny, texts, tmp_path):
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "a.parquet", row_group_size=100, use_dictionary=False)
    data, at = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(0).data_page_offset
    data[at : at + 20] = b"\xff" * 20
    path.write_bytes(data)
    summary = tokenize(path, skip_errors=True)
    assert stored(summary) == expected_ids(tiny, texts[:100] + texts[200:])
    assert summary.ledger["dropped"] == {"error": 100}


def test_datasets_objects_and_saved_folders(tokenize, tiny, texts, tmp_path):
    whole = datasets.Dataset.from_dict({"text": texts})
    picked = whole.shuffle(seed=1).select(range(20))
    assert stored(tokenize(picked, "object")) == expected_ids(tiny, list(picked["text"]))
    assert tokenize(picked, "object").status == "unchanged"
    assert not (tmp_path / "object/.shardmill").exists()
    datasets.DatasetDict(train=whole, test=picked).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    assert stored(tokenize(tmp_path / "saved", "train")) == expected_ids(tiny, texts)
    assert len(stored(tokenize((), "test", dataset=tmp_path / "saved", split="test"))) == 20
    with pytest.raises(DataError, match="'train', 'test'"):
        tokenize(tmp_path / "saved", "none", split="dev")


def test_a_plain_folder_as_a_dataset_keeps_every_file_of_its_split(tokenize, tmp_path):
    for name in (
        "all/a.jsonl",
        "all/unit-test.jsonl",
        "split/train-0.jsonl",
        "split/train/1.jsonl",
        "split/test.jsonl",
    ):
        write_texts(tmp_path / name, [name])
    assert len(stored(tokenize((), "1", dataset=tmp_path / "all"))) == 2
    summary = tokenize((), "2", dataset=tmp_path / "split")
    assert (len(stored(summary)), summary.passed_over) == (2, [str(tmp_path / "split/test.jsonl")])


def test_a_split_is_found_anywhere_in_a_name(tokenize, tmp_path):
    for name in ("c4-train.0.json", "c4-train.1.json", "c4-validation.0.json"):
        write_texts(tmp_path / "c4" / name, [name])
    rows = {
        split: len(stored(tokenize(tmp_path / "c4", split, split=split))) for split in ("train", "validation", "all")
    }
    assert rows == {"train": 2, "validation": 1, "all": 3}


def test_records_and_sft_share_the_readers(tmp_path, tiny):
    (source := tmp_path / "a.csv").write_bytes(BOM + b"Prompt,Completion\r\nNA,007\r\n")
    shardmill.records(source, out=tmp_path / "records", **HERE)
    assert Records(tmp_path / "records")[0] == {"Prompt": "NA", "Completion": "007"}
    summary = shardmill.sft(source, tokenizer=tiny, out=tmp_path / "sft", max_length=99, val_ratio=0, **HERE)
    assert stored(summary) == [expected_ids(tiny, ["NA"], eos=False)[0] + expected_ids(tiny, ["007"])[0]]


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl.gz", b'{"text": "'), ("a.json.gz", b'[{"text": "'), ("a.csv.gz", b"id,text\n1,"), ("a.txt.gz", b"")],
)
def test_an_endless_row_is_refused_under_a_memory_cap(tmp_path, name, start):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"a" * 2**24) * 400)
    done = run(
        "records",
        tmp_path / name,
        "--out",
        tmp_path / "out",
        "--workers",
        0,
        status=1,
        limits={resource.RLIMIT_DATA: 1 << 30},
    )
    assert "larger than 128 MiB" in done.stderr


@pytest.mark.parametrize(
    ("engine", "message"), [("auto", "no space or punctuation"), ("reference", "limit with this tokenizer")]
)
def test_each_engine_has_a_document_limit(tokenize, tmp_path, engine, message):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 2**24) * 400)
    with pytest.raises(DataError, match=message):
        tokenize(tmp_path / "a.txt.gz", engine=engine)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_dry_run_estimates_and_writes_nothing(tokenize, tmp_path, name):
    texts = make_texts(60000, random.Random(4))
    rows = [{"text": text} for text in texts]
    data = arrow(pq.write_table, rows) if "parquet" in name else lines(rows)
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if "gz" in name else data)
    plan = tokenize(tmp_path / name, dry_run=True).plan
    assert not (tmp_path / "out").exists()
    assert (plan["engine"], plan["sources"]) == ("fastokens", [str(tmp_path / name)])
    assert plan["estimated_tokens"] == pytest.approx(tokenize(tmp_path / name).splits["train"]["tokens"], rel=0.25)


def test_a_dataset_among_its_inputs_is_not_read(tokenize, gpt2, tmp_path):
    for name in ("train.jsonl", "citation.jsonl"):
        write_texts(tmp_path / "in" / name, [name])
    tokenize(tmp_path / "in", "in", tokenizer=gpt2)
    assert tokenize(tmp_path / "in").ledger["read"] == 2


@pytest.mark.parametrize("name", ["rows.parquet.gz", "rows.arrow.gz", "rows.parquet"])
def test_a_file_that_is_compressed_as_a_whole_is_told_from_a_cut_one(tokenize, tmp_path, name):
    table, path = pa.table({"text": ["a mill"]}), tmp_path / name
    (feather.write_feather if "arrow" in name else pq.write_table)(table, path)
    assert tokenize(path, "sound").ledger["written"] == 1  # pandas' users name it by the codec of its pages
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(DataError, match="compressed as a whole"):
        tokenize(path)
