"""The reader of stored rows gives back what was stored, for every kind of dataset, also through a selection."""

import random

import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.images.choice import ImageChoice
from shardmill.jobs.stored.reader import open_reader
from shardmill.jobs.stored.rows import RowReader
from tests.helpers import EOS, HERE, downloaded, expected_ids, make_texts, write_rows, write_tar

HARD = [
    "a",
    " a ",
    "\n\n",
    "def f(x):\n\treturn x ** 2",
    "∑ᵢ xᵢ² ≤ 1",
    "水車が回る。" * 40,
    "🙂" * 99,
    f"a{EOS}",
    "a\x00b",
]


def batches(path, split="train", first_row=0):
    reader = open_reader(Dataset.open(path), split)
    return [rows for unit in reader.units(first_row) for rows in reader.batches(unit)]


def read(path, get, split="train", first_row=0):
    return [value for rows in batches(path, split, first_row) for value in get(rows)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, small_units):
    monkeypatch.setattr(RowReader, "batch_values", 50)


@pytest.mark.parametrize("bos", [False, True])
def test_documents_come_back_as_their_text_their_ids_and_their_attributes(tokenize, tiny, tmp_path, bos):
    texts = [text for text in HARD if text.strip()] + make_texts(60, random.Random(0))
    rows = [{"text": text, "n": n} for n, text in enumerate(texts)]
    path = tokenize(write_rows(tmp_path / "a.jsonl", rows), keep="n", bos=bos).path
    assert len(batches(path)) > 10
    assert read(path, lambda rows: rows.text) == texts
    assert read(path, lambda rows: rows.text, first_row=17) == texts[17:]
    assert [ids[bos:].tolist() for ids in read(path, lambda rows: rows.ids)][-60:] == expected_ids(tiny, texts[-60:])

    shardmill.select(path, name="some", where="n % 3 = 1", **HERE)
    assert read(path, lambda rows: rows.text, "some") == texts[1::3]
    assert read(path, lambda rows: rows.numbers, "some") == list(range(1, len(texts), 3))
    assert read(path, lambda rows: rows.attribute("n"), "some") == list(range(1, len(texts), 3))


def test_text_is_refused_where_the_tokenizer_has_lost_some(tokenize):
    [rows] = batches(tokenize(["Déjà VU"], tokenizer=downloaded("google-bert/bert-base-uncased"), eos=False).path)
    assert len(rows.ids) == 1
    with pytest.raises(DataError, match="cannot be had from its ids"):
        _ = rows.text


def test_records_come_back(tmp_path):
    records = [{"n": n, "text": text} for n, text in enumerate(HARD * 3)]
    path = shardmill.records(write_rows(tmp_path / "a.jsonl", records), out=tmp_path / "out", keep="n", **HERE).path
    assert read(path, lambda rows: rows.records) == records
    shardmill.select(path, name="odd", where="n % 2 = 1", **HERE)
    assert read(path, lambda rows: rows.records, "odd") == records[1::2]


def test_samples_give_only_the_members_that_are_asked_for(tmp_path):
    def members(n):
        image = [(f"{n}.jpg", b"image %d" % n)] if n != 4 else []
        return [(f"{n}.txt", b"caption %d" % n), *image, (f"{n}.cls", b"%d" % (n % 2))]

    tars = [write_tar(tmp_path / f"{t}.tar", [m for n in range(3 * t, 3 * t + 3) for m in members(n)]) for t in (0, 1)]
    path = shardmill.index(tars, out=tmp_path / "index", **HERE).path
    shardmill.annotate(path, keep="cls", **HERE)
    shardmill.select(path, name="even", where="cls = 0", **HERE)

    def contents(rows):
        images = ImageChoice.of(rows.reader.index, None).members(rows.numbers)
        return [(rows.keys[place], field, data) for place, field, data in rows.read(["txt"], images)]

    assert len(batches(path)) == 2
    assert read(path, contents, "even") == [
        (b"0", "txt", b"caption 0"),
        (b"0", None, b"image 0"),
        (b"2", "txt", b"caption 2"),
        (b"2", None, b"image 2"),
        (b"4", "txt", b"caption 4"),
    ]
