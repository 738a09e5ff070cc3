"""A corpus in the working folder that grows by parts, and functions for `--map`."""

from pathlib import Path

import shardmill
from shardmill.formats.dataset import Dataset
from tests.helpers import write_rows
from tests.jobs.scored import text_of

TOKENIZE = "tokenize corpus --tokenizer tiny --keep n --keep score --val-ratio 0 --out ${out}"
MEASURE = "tests.recipes.corpus:measure"


def add_part(number, folder="corpus"):
    """Twelve new texts, and a copy with a high score of one in the first part."""
    rows = [{"text": text_of(n), "n": n, "score": n * 7 % 10} for n in range(number * 100, number * 100 + 12)]
    copy = {"text": text_of(100 + number), "n": number * 100 + 50, "score": 20}
    return write_rows(Path(folder, f"part-{number}.jsonl"), [*rows, copy])


def measure(batch):
    return {"size": [len(text) % 7 for text in batch["text"]]}


def statuses(result):
    return [str(step.status) for step in result.steps]


def contents(path):
    """The fingerprint of a dataset, and a hash of what each attachment says."""
    manifest = Dataset.open(path).manifest
    derived = {name: each.content for name, each in (manifest.attributes | manifest.selections).items()}
    return manifest.fingerprint, derived, {name: bank.vectors.digests for name, bank in manifest.banks.items()}


def selection(name, path="web"):
    return shardmill.info(path).selections[name]["fingerprint"]
