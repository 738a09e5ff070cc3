"""Repeated windows by brute force, texts that have many, and the product's results in the same form."""

import contextlib
import tempfile

import shardmill
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.spans import stored_spans
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import InlineRunner
from shardmill.jobs.options import JobOptions
from shardmill.jobs.spans.cutting import check_cut, plan_cuts
from shardmill.jobs.stored.tokens import TokenReader
from shardmill.storage.folder import Folder
from tests.helpers import HERE

K = 12  # --min-tokens
_WORDS = ["the", "mill", "turns", "all", "wheat", "flour", "42", "déjà", "vu", "Жук", "🙂", "stone"]


def sentence(number, words=14):
    """A sentence of more than `K` tokens, which shares no window with that of another number."""
    return " ".join(f"w{number}x{n}" for n in range(words)) + "."


def patchwork(rng, rows):
    """Texts from a few sentences and parts of earlier texts, with periodic stretches and very short rows."""
    pool = [" ".join(rng.choices(_WORDS, k=rng.randint(2, 16))) + " mill." for _ in range(rows)]
    texts = []
    for _ in range(rows):
        pieces = []
        for _ in range(rng.choice([1, 1, 3, 6])):
            kind = rng.random()
            if kind < 0.3 and texts:
                other = rng.choice(texts)
                pieces.append(other[rng.choice([0, rng.randrange(len(other))]) :][: rng.randint(20, 300)].strip())
            elif kind < 0.4:
                pieces.append(" ".join(rng.choices(_WORDS, k=rng.randint(1, 3)) * rng.randint(1, 20)))
            else:
                pieces.append(rng.choice(pool))
        texts.append("".join(piece + rng.choice([" ", "\n"]) for piece in pieces).strip() or "vu")
    return texts


def windows_of(ids, length=K):
    return [tuple(ids[start : start + length]) for start in range(len(ids) - length + 1)]


def repeated_starts(ids, seen, length=K):
    """The starts of a row's windows that are in `seen` or earlier in the row."""
    first = {}
    windows = enumerate(windows_of(ids, length))
    return {start for start, window in windows if first.setdefault(window, start) < start or window in seen}


def share_of(starts, ids, length=K):
    return len({start + n for start in starts for n in range(length)}) / len(ids)


def expected_starts(rows, length=K):
    seen, found = set(), []
    for ids in rows:
        found.append(repeated_starts(ids, seen, length))
        seen.update(windows_of(ids, length))
    return found


def ids_of(path, split="train"):
    ids = Dataset.open(path).split(split).ragged("ids")
    return [ids[row].tolist() for row in range(len(ids))]


def spans_in(path, split="train", name="repeated"):
    spans = stored_spans(Dataset.open(path), name, split)
    return [spans[row].tolist() for row in range(len(spans))]


def starts_in(spans, length=K):
    return [{start for low, high, *_ in own for start in range(low, high - length + 1)} for own in spans]


def find_spans(path, **options):
    return shardmill.dedup(path, spans=True, **{"min_tokens": K} | HERE | options)


@contextlib.contextmanager
def scratch_build():
    with tempfile.TemporaryDirectory() as folder:
        build = Build(Folder(folder), InlineRunner(), JobOptions(quiet=True))
        with build.running(on_a_dataset=False):
            build.name(Request(title="test", kind="tokens"))
            yield build


def cut(path, *splits):
    """For each split or selection, the texts that remain; the spans of the first one's split; and the remarks."""
    dataset = Dataset.open(path)
    check_cut(dataset, "repeated", splits)
    with scratch_build() as build:
        cuts, readers = plan_cuts(build, dataset, "repeated", splits), [TokenReader(dataset, s) for s in splits]
        texts = [[t for unit in r.units() for rows in r.batches(unit) for t in cuts.apply(rows)] for r in readers]
        spans = cuts.tables[readers[0].split.stored_name].ragged("span")
        return texts, [spans[row].tolist() for row in range(len(spans))], build.outcome.remarks
