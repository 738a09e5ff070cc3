"""`dedup`, `decontaminate`, and windows over a selection."""

import json
import random
import re
import statistics
import zlib
from collections.abc import Iterable
from functools import cache, partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

import shardmill
from benchmarks.loading import tokenized
from benchmarks.measure import CORES, GPT2, Bench, alternating, cli, in_child, quietly, report, seconds
from benchmarks.text import texts_of
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at
from shardmill.formats.rows.evidence import kept_row
from tests.jobs.text import oracle

_ITEMS, _PLANTED_ITEMS = 100_000, 1000
_STEPS = 2000
UPSAMPLING = "1 + 6 * pow(({} - 0.4) / 0.6, 4)"  # of a number from 0.4 to 1


def _rows_of(files: Iterable[Path]) -> Iterable[dict[str, str]]:
    for path in files:
        with open(path, "rb") as file:
            yield from map(json.loads, file)


def dedup(bench: Bench) -> None:
    """Each row needs an `id` of its own, by which datatrove names what it removes."""
    files, dataset, peer = bench.files("jsonl"), bench.scratch / "set", bench.scratch / "peer"
    shardmill.tokenize(files, tokenizer=GPT2, out=dataset, val_ratio=0, keep="id", quiet=True)
    ours, theirs = cli("dedup", dataset, "--overwrite"), bench.peer("minhash", files[0].parent, peer, CORES)
    before = [seconds(partial(quietly, ours)) for _ in range(2)]
    their_seconds = seconds(partial(quietly, theirs))
    own = statistics.median([*before, *(seconds(partial(quietly, ours)) for _ in range(2))])
    report("dedup against datatrove's MinHash", their_seconds / own, "times", f"{own:.1f} s, {their_seconds:.0f} s", 50)
    _report_agreement(Dataset.open(dataset), files, {row["id"] for row in _rows_of((peer / "removed").iterdir())})


def _report_agreement(dataset: Dataset, files: list[Path], their_ids: set[str]) -> None:
    """Either tool may keep another member of a group, so a row also counts as agreed if its kept row was removed."""
    rows = np.arange(len(dataset.split("train")))
    ids, is_marked = (attribute_at(dataset, name, "train", rows) for name in ("id", "duplicate"))
    kept = {row: match[1] for row in rows[is_marked].tolist() if (match := kept_row(dataset, "train", row))}
    theirs = {row for row in rows.tolist() if ids[row] in their_ids}
    agreed = sum(row in theirs or other in theirs for row, other in kept.items())
    report("  of our marks, those that datatrove shares", 100 * agreed / len(kept), "%", f"of {len(kept):,}")
    shared = len(theirs & {*kept, *kept.values()})
    report("  of its removals, those that we share", 100 * shared / len(theirs), "%", f"of {len(theirs):,}")

    row_of = {id_: row for row, id_ in enumerate(ids.tolist())}
    sample = set(random.Random(0).sample(sorted(theirs - {*kept, *kept.values()}), 200))
    texts = {row_of[row["id"]]: row["text"] for row in _rows_of(files) if row["id"] in row_of}
    best = _best_similarities(sample, texts)
    report("  of 200 that it alone removes, those with a row at 0.9", 100 * np.mean(best >= 0.9), "%")
    report("  those with no row at 0.8", 100 * np.mean(best < 0.8), "%")
    lowest = min(oracle.jaccard(_shingles(texts[row]), _shingles(texts[other])) for row, other in kept.items())
    report("  the lowest similarity of one of our marks", lowest, "", "in plain Python", least=0.6)


def _shingles(text: str) -> set[int]:
    return set(map(hash, oracle.shingles(text)))


def _word_pairs(text: str) -> set[int]:
    return set(map(hash, pairwise(re.findall(r"\w+", text.lower()))))


def _best_similarities(rows: set[int], texts: dict[int, str]) -> np.ndarray:
    """For each of some rows, the highest with any other. Pairs of words are quick, and rule most others out."""
    best, pairs = dict.fromkeys(rows, 0.0), {row: _word_pairs(texts[row]) for row in rows}
    shingles, any_pairs = cache(lambda row: _shingles(texts[row])), set().union(*pairs.values())
    for other, text in texts.items():
        own = _word_pairs(text)
        if 2 * len(shared := own & any_pairs) > len(own):
            for row in rows - {other}:
                if 2 * len(shared & pairs[row]) > max(len(own), len(pairs[row])):
                    best[row] = max(best[row], oracle.jaccard(shingles(row), shingles(other)))
    return np.array(list(best.values()))


def decontaminate(bench: Bench) -> None:
    """Items are 4 to 60 words of the corpus. Most have them reversed, so that they are in no row."""
    dataset, rng, items = tokenized(bench, "set", 16), random.Random(0), bench.scratch / "items.jsonl"
    with open(items, "w") as file:
        long_enough = (words for text in texts_of(bench.files("jsonl")) if len(words := text.split()) > 60)
        for number, words in enumerate(islice(long_enough, _ITEMS)):
            item = words[(start := rng.randrange(len(words) - 60)) : start + rng.randint(4, 60)]
            print(json.dumps({"question": " ".join(item if number < _PLANTED_ITEMS else item[::-1])}), file=file)
    ours, other = alternating(
        partial(quietly, cli("decontaminate", dataset, "--against", items, "--overwrite")),
        partial(quietly, cli("dedup", dataset, "--overwrite")),
    )
    detail = f"{ours:.1f} s, {other:.1f} s"
    report(f"decontaminate with {number + 1:,} items: time against dedup", ours / other, "times", detail, most=1)


def epoch_seconds(dataset: Path, selection: str) -> list[float]:
    from shardmill.loaders import ResumableLoader, TokenWindows

    loaders = [ResumableLoader(TokenWindows(dataset, 2048, split), 32) for split in (selection, "train")]
    steps = min(_STEPS, *map(len, loaders))
    return alternating(*(lambda loader=loader: sum(1 for _ in islice(loader, steps)) for loader in loaders), rounds=7)


def selected_windows(bench: Bench) -> None:
    dataset = tokenized(bench, "set", 16)
    shardmill.select(dataset, name="half", fraction=0.5, quiet=True)
    selected, whole = in_child(epoch_seconds, dataset, "half")
    report("shuffled windows over half the rows, against the split", 100 * whole / selected, "%", least=60)


def repeated_windows(bench: Bench) -> None:
    """The selection drops 40% of the rows, and gives the others from one copy to seven."""
    dataset = tokenized(bench, "set", 16)
    shardmill.annotate(dataset, map=_chance, quiet=True)
    shardmill.select(dataset, name="many", where="chance >= 0.4", repeats=UPSAMPLING.format("chance"), quiet=True)
    selected, whole = in_child(epoch_seconds, dataset, "many")
    report("shuffled windows over rows with repeats, against the split", 100 * whole / selected, "%", least=50)


def _chance(batch: dict[str, list[str]]) -> dict[str, list[float]]:
    return {"chance": [zlib.crc32(text.encode()) / 2**32 for text in batch["text"]]}
