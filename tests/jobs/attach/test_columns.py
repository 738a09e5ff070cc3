"""A batch processor's columns: of every type, in every split, extended after an append, and resumed after a kill."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.jobs.attach.attaching import PendingAttachment, dataset_to_attach_to, job_attaching
from shardmill.jobs.attach.columns import attach_attributes
from shardmill.jobs.attach.processor import BatchProcessor, Inferred, Result
from shardmill.jobs.options import JobOptions
from shardmill.jobs.stored.rows import RowReader
from shardmill.loaders import Records, TokenDocuments
from shardmill.running import run_job
from tests.helpers import HERE, file_hashes, write_rows

OF_A_TEXT = {
    "short": ("boolean", lambda text: len(text) < 150),
    "size": ("integer", lambda text: None if len(text) % 5 == 0 else len(text)),
    "share": ("float", lambda text: text.count("e") / len(text)),
    "start": ("string", lambda text: None if len(text) % 3 == 0 else text[: len(text) % 4]),
    "guessed": (Inferred("guess"), lambda text: len(text) if len(text) % 2 else len(text) / 4),
    "vector": ("float32 vector", lambda text: None if len(text) % 7 == 0 else [len(text), 0.5, -1]),
    "half": ("float16 vector", lambda text: [0.25] * (len(text) % 3)),
    "places": ("spans", lambda text: [[n, n + 2] for n in range(len(text) % 4)]),
}


@dataclass(kw_only=True)
class Measure(BatchProcessor):
    seen: list = field(default_factory=list)
    most: int | None = None

    def __call__(self, rows):
        texts = rows.text if hasattr(rows, "ids") else [record["text"] for record in rows.records]
        if self.most is not None and len(self.seen) >= self.most:
            raise KeyboardInterrupt
        self.seen += texts
        return Result({name: list(map(OF_A_TEXT[name][1], texts)) for name in self.attributes})


def attach(path, processor, options=None, **settings):
    def job(build):
        shared = {"build": build, "dataset": dataset_to_attach_to(build), "kind": Attribute, "command": "measure"}
        pending = [PendingAttachment(name=name, options=options or {}, **shared) for name in processor.attributes]
        attach_attributes("measure", pending, processor)

    return run_job(job, path, JobOptions(**HERE, **settings), job_name=job_attaching("measure"))


def measure(names=OF_A_TEXT, **fields):
    return Measure(attributes={name: OF_A_TEXT[name][0] for name in names}, **fields)


def plain(values):
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values.tolist()]


def test_every_type_is_stored_for_every_split_and_only_new_rows_are_computed(tokenize, texts, tmp_path, small_stages):
    def store(some, **options):
        source = write_rows(tmp_path / f"{len(some)}.jsonl", [{"text": text, "copy": text} for text in some])
        return tokenize(source, keep="copy", val_ratio=0.3, **options).path

    path = store(texts[:40])
    attach(path, measure(["size", "vector", "guessed"]))
    assert attach(path, measure(["size", "vector"])).status == "unchanged"
    store(texts[40:60], append=True)
    attach(path, processor := measure(["size", "vector", "guessed"]))
    assert sorted(processor.seen) == sorted(texts[40:60])

    store(texts[60:70], append=True)
    attach(path, measure())
    for split in ("train", "val"):
        documents = TokenDocuments(path, split=split)
        for name, (_, function) in OF_A_TEXT.items():
            assert plain(documents.attribute(name)) == list(map(function, documents.attribute("copy"))), name
    shardmill.verify(path)


def test_vectors_and_spans_can_be_shown_selected_by_and_exported(tokenize, texts, tmp_path):
    path = tokenize(texts[:30]).path
    attach(path, measure(["vector", "half", "places"]))
    assert "places" in str(shardmill.info(path, html=tmp_path / "page.html"))
    assert "vector" in shardmill.show(path, 0)
    summary = shardmill.select(path, name="some", where="len(places) > 1 and vector[1] > 100", **HERE)
    assert summary.findings["rows"] == sum(len(t) % 4 > 1 and len(t) % 7 > 0 and len(t) > 100 for t in texts[:30])
    shardmill.export(path, format="parquet", out=tmp_path / "out", **HERE)
    [file] = (tmp_path / "out").rglob("train*.parquet")
    for name in ("vector", "half", "places"):
        assert pq.read_table(file)[name].to_pylist() == list(map(OF_A_TEXT[name][1], texts[:30]))


def test_records_get_columns_too(texts, tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts[:20]])
    path = shardmill.records(source, out=tmp_path / "out", **HERE).path
    attach(path, measure(["vector"]))
    assert plain(Records(path).attribute("vector")) == list(map(OF_A_TEXT["vector"][1], texts[:20]))


def test_an_interrupted_run_resumes_and_gives_the_same_files(tokenize, texts, small_stages, monkeypatch):
    monkeypatch.setattr(RowReader, "batch_rows", 3)
    calm, path = (tokenize(texts[:40], name).path for name in ("calm", "out"))
    attach(calm, measure())
    with pytest.raises(KeyboardInterrupt):
        attach(path, measure(most=19))
    attach(path, processor := measure())
    assert processor.seen == texts[16:40]
    tables = [Dataset.open(each).manifest.attributes for each in (calm, path)]
    assert tables[0] == tables[1]


def test_other_options_need_overwrite_and_a_dry_run_changes_nothing(tokenize):
    path = tokenize(["wheat", "rye"]).path
    attach(path, measure(["size"]), {"unit": "characters"})
    before = file_hashes(path)
    with pytest.raises(DataError, match="unit = 'characters'.*--overwrite"):
        attach(path, measure(["size"]), {"unit": "bytes"})
    assert attach(path, measure(["share"]), dry_run=True).status == "planned"
    assert file_hashes(path) == before
    assert attach(path, measure(["size"]), {"unit": "bytes"}, overwrite=True).status == "written"


def test_a_further_option_or_another_type_never_takes_over_the_old_values(tokenize):
    class Constant(BatchProcessor):
        def __call__(self, rows):
            return Result({"x": [value] * len(rows)})

    path, value = tokenize(["wheat", "rye"]).path, 1
    attach(path, Constant(attributes={"x": "integer"}))
    tokenize(["oats"], append=True)
    with pytest.raises(DataError, match="has the type integer, and not float"):
        attach(path, Constant(attributes={"x": "float"}))
    with pytest.raises(UsageError, match="'float32 vector'"):
        attach(path, Constant(attributes={"x": "vector"}))
    value = 2
    with pytest.raises(DataError, match="does not give the same values"):
        attach(path, Constant(attributes={"x": "integer"}), {"n": 2})
    value = 1
    attach(path, Constant(attributes={"x": "integer"}), {"n": 1})
    assert TokenDocuments(path).attribute("x").tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("type_", "values", "message"),
    [
        ("integer", [1], "1 values for 2 rows"),
        ("integer", [1, 2.5], "cannot hold float64"),
        ("integer", np.array([1, 2**63], np.uint64), "cannot hold uint64"),
        ("boolean", [0, 2], "cannot hold int64"),
        ("float", ["1", None], "cannot hold <U1"),
        ("float", np.ones((2, 3)), "several numbers"),
        ("string", ["a", 0], "cannot hold"),
        ("spans", [[[0.5, 1]], []], "cannot hold float64"),
        ("spans", [[0, 1, 2, 3], []], "pairs"),
        ("float16 vector", [[1e6], []], "too large"),
    ],
)
def test_values_that_do_not_fit_their_type_are_refused(tokenize, type_, values, message):
    class Wrong(BatchProcessor):
        def __call__(self, rows):
            return Result({"x": values})

    with pytest.raises(DataError, match=message):
        attach(tokenize(["wheat", "rye"]).path, Wrong(attributes={"x": type_}))
