"""Small source datasets for the tests of `tokenize DATASET`, and what their rows hold."""

import random

import shardmill
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.splits import Split
from shardmill.loaders import TokenDocuments
from shardmill.loaders.datasets.traces import RowTrace
from tests.helpers import HERE, make_texts, save_tokenizer, train_bpe, write_rows

TEXTS = make_texts(120, random.Random(5))


def other_tokenizer(folder):
    """Has other merges, another EOS and a BOS of its own."""
    return save_tokenizer(train_bpe(seed=1, size=500), folder, eos_token="</s>")


def write_part(folder, start, stop):
    """Row n is line n - start + 1 of its file."""
    rows = [
        {"text": TEXTS[n], "n": n, "score": None if n % 7 == 0 else n % 10 / 2, "lang": ("en", "日本", None)[n % 3]}
        for n in range(start, stop)
    ]
    return write_rows(folder / f"in/{start}.jsonl", rows)


def make_source(folder, tokenizer, *parts, out="web", **options):
    files = [write_part(folder, *part) for part in parts]
    options = {"keep": ["n", "score", "lang"], "val_ratio": 0.25} | HERE | options
    return shardmill.tokenize(files, tokenizer=tokenizer, out=folder / out, **options).path


def column(path, name, split="train"):
    return TokenDocuments(getattr(path, "path", path), split).attribute(name).tolist()


def numbers(path):
    """The rows of each split, by their `n`."""
    path = getattr(path, "path", path)
    return {name: column(path, "n", name) for name, table in Dataset.open(path).manifest.splits.items() if table.rows}


def places(path, split="train"):
    """The file's name and the line of each row."""
    rows = Split(Dataset.open(getattr(path, "path", path)), split)
    traces = (RowTrace.of(rows, rows.stored_row(number)) for number in range(len(rows)))
    return [(trace.file.rpartition("/")[2], trace.line) for trace in traces]


def said(summary):
    return "\n".join(summary.remarks)


def shout(row):
    return None if row["n"] % 5 == 0 else {"text": row["text"].upper()}


def measure(batch):
    return {
        "size": [len(text) for text in batch["text"]],
        "vector": [None if n % 4 == 0 else [n / 3] * (n % 3 + 1) for n in batch["n"]],
    }
