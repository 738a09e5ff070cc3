"""Whether `dedup` marks the right rows, and what many near copies cost it."""

import itertools
import random
import re
import shutil
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import shardmill
from benchmarks.measure import GPT2, Bench, in_child, report, seconds
from benchmarks.text import texts_of, write_jsonl
from shardmill.formats.dataset.output import Output
from shardmill.jobs.dedup.signatures import FEWEST_WORDS
from tests.jobs.text import oracle

_SHORT_ROWS, _FORMULAS = 10_000_000, 1_000_000
_ORIGINALS, _EXCERPT = 10_000, 2000  # of each kind of text, and the most characters in one
_OPERATORS = (*"+-*/%<>&|^", "**", "//", "<=", ">=", "==", "!=", "&&", "||", "<<", ">>")
_HAN, _KANA, _CODE_LINE = re.compile("[\u4e00-\u9fff]"), re.compile("[\u3040-\u30ff]"), re.compile("[;{}]$", re.M)
_WORD = re.compile(r"[\u4e00-\u9fff]{2}|\b[a-zA-Z_]\w+", re.ASCII)  # one that counts in full


def _stored(folder: Path, texts: Iterable[str]) -> Path:
    folder.mkdir()
    files = write_jsonl(folder / "in", texts, parts=1)
    shardmill.tokenize(files, tokenizer=GPT2, out=folder / "set", val_ratio=0, quiet=True)
    return folder / "set"


def _count_marked(dataset: Path) -> int:
    return shardmill.dedup(dataset, overwrite=True, quiet=True).findings["marked"][str(dataset)]["train"]


def _first_distinct(texts: Iterator[str], count: int) -> set[str]:
    found: set[str] = set()
    while len(found) < count:
        found.add(next(texts))
    return found


def _short_rows(bench: Bench, rng: random.Random) -> Iterator[str]:
    """Excerpts of the corpus that overlap, so that many differ in one word."""
    for text in texts_of(bench.files("jsonl")):
        words = re.findall("[a-z]+", text.lower())
        yield from (" ".join(words[start : start + rng.randint(1, 12)]) for start in range(len(words)))


def _arithmetic(rng: random.Random) -> Iterator[str]:
    def number() -> str:
        return rng.choice(["{}", "-{}", "{}.5", "1.{}", "{}!"]).format(rng.randrange(13))

    while True:
        terms = [f"{number()} {rng.choice('+-*/^%<>=')}" for _ in range(rng.randint(1, 3))]
        yield f"{rng.choice(['', 'What is the value of the following expression? '])}{' '.join(terms)} {number()}"


def _code(rng: random.Random) -> Iterator[str]:
    def expression(depth: int) -> str:
        if not depth:
            return rng.choice(["age", "x", "row.size", "18", "-1", "!done", "~mask", "items[i]", "items[i:]", "*p"])
        operator = rng.choice(_OPERATORS)
        form = rng.choice(["{} {} {}", "({} {} {})", "f({} {} {})", "[{} {} {}]"])
        return form.format(expression(rng.randrange(depth)), operator, expression(rng.randrange(depth)))

    while True:
        yield rng.choice(["return {};", "total = {}", "total += {}", "if ({}) break;"]).format(expression(2))


def distinct_rows(bench: Bench) -> None:
    rng = random.Random(0)
    for name, texts, count in (
        ("rows of 1 to 12 words", _short_rows(bench, rng), _SHORT_ROWS),
        ("rows of arithmetic", _arithmetic(rng), _FORMULAS),
        ("lines of code", _code(rng), _FORMULAS),
    ):
        dataset = _stored(bench.scratch / name, sorted(_first_distinct(texts, count)))
        report(f"marks among {count:,} distinct {name}", _count_marked(dataset), "", most=0)
        shutil.rmtree(dataset.parent)


def _kind_of(text: str) -> str | None:
    if len(_HAN.findall(text)) > len(text) / 5 and not _KANA.search(text):
        return "Chinese"
    if len(_CODE_LINE.findall(text)) > text.count("\n") / 4:
        return "code"
    return "prose" if len(re.findall(r"\b[a-z]+ ", text)) > len(text) / 12 else None


def _edited(text: str, rng: random.Random) -> str:
    """With some of its words or characters replaced, dropped or doubled, for a similarity of about 0.4 to 1."""
    parts = re.findall(r"[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+|\s+", text)
    places = [place for place, part in enumerate(parts) if not part.isspace()]
    for place in rng.sample(places, max(round(len(places) * 0.1 * rng.random() ** 2), 1)):
        parts[place] = rng.choice([parts[rng.choice(places)], "", f"{parts[place]} {parts[place]}"])
    return "".join(parts)


def _pairs_at(shingles: list[set[int]], least: float) -> Iterator[tuple[int, int, float]]:
    """Every pair that is so alike. Two such rows share one of the rarest few shingles of each."""
    frequency, rows_with = Counter(itertools.chain.from_iterable(shingles)), defaultdict(list)
    for row, own in enumerate(shingles):
        rarest = sorted(own, key=lambda shingle: (frequency[shingle], shingle))[: int(len(own) * (1 - least)) + 2]
        for other in {other for shingle in rarest for other in rows_with[shingle]}:
            if (alike := oracle.jaccard(own, shingles[other])) >= least:
                yield other, row, alike
        for shingle in rarest:
            rows_with[shingle].append(row)


class _Pair(NamedTuple):
    similarity: float
    is_long: bool  # a short row is marked only as a copy
    is_found: bool  # unless both of its rows are kept


def _compare(folder: Path, originals: list[str], rng: random.Random) -> tuple[list[_Pair], list[float]]:
    """Cut them to all lengths, and give each an edited copy. Gives the pairs at 0.9, and each mark's similarity."""
    texts = [text[: int(_EXCERPT * 0.025 ** rng.random() ** 2)] for text in originals]
    texts = [text for text in texts + [_edited(text, rng) for text in texts] if oracle.words(text)]
    rng.shuffle(texts)
    _count_marked(dataset := _stored(folder, texts))
    marks, shingles = oracle.marks(str(dataset)), [set(map(hash, oracle.shingles(text))) for text in texts]
    is_long = [len(_WORD.findall(text)) >= FEWEST_WORDS for text in texts]
    pairs = [
        _Pair(alike, is_long[first] and is_long[second], first in marks or second in marks)
        for first, second, alike in _pairs_at(shingles, 0.9)
    ]
    return pairs, [oracle.jaccard(shingles[row], shingles[kept]) for row, kept in marks.items()]


def exact_jaccard(bench: Bench) -> None:
    """A kind of text of which the corpus has little is used several times, with other cuts and edits."""
    rng, by_kind = random.Random(0), defaultdict(list)
    for text in texts_of(bench.files("jsonl")):
        for excerpt in (text[start : start + _EXCERPT] for start in range(0, len(text), _EXCERPT)):
            by_kind[_kind_of(excerpt)].append(excerpt)
    for kind in ("prose", "code", "Chinese"):
        sample, pairs, marked = rng.sample(by_kind[kind], min(len(by_kind[kind]), _ORIGINALS)), [], []
        for round_ in range(_ORIGINALS // len(sample)):
            own_pairs, own_marked = _compare(bench.scratch / f"{kind} {round_}", sample, rng)
            pairs, marked = pairs + own_pairs, marked + own_marked
        long = [pair for pair in pairs if pair.is_long]
        for name, own, least in (
            (f"{kind}: pairs at 0.9 or more that are found", long, 99),
            ("  of those from 0.9 to 0.92", [pair for pair in long if pair.similarity <= 0.92], 99),
            (f"  with the rows of under {FEWEST_WORDS} words", pairs, None),
        ):
            report(name, 100 * statistics.mean(pair.is_found for pair in own), "%", f"of {len(own):,}", least=least)
        report("  the lowest similarity of a mark", min(marked), "", f"of {len(marked):,}", least=0.6)


def _near_copies(count: int, new_word: Callable[[], str], rng: random.Random) -> Iterator[str]:
    for number in range(count):
        words = [f"word{n}" for n in range(60)]
        words[rng.randrange(60)] = new_word()
        yield " ".join([*words, str(number)])


def time_and_disk(job: Callable[[Path], object], dataset: Path) -> tuple[float, int]:
    """The disk is all that the job has written when it is about to commit, its result included."""

    def size() -> int:
        return sum(file.stat().st_size for file in dataset.rglob("*") if file.is_file())

    before, peaks, commit = size(), [], Output.commit
    with mock.patch.object(Output, "commit", lambda *given: peaks.append(size()) or commit(*given)):
        return seconds(lambda: job(dataset)), peaks[0] - before


def near_copies(bench: Bench) -> None:
    """One template of 60 words, with one word changed and a number added."""
    rng = random.Random(0)
    for name, new_word in (("the same word", lambda: "other"), ("a new word", lambda: f"other{rng.randrange(10**9)}")):
        (small_time, small_disk), (time, disk) = (
            in_child(
                time_and_disk,
                _count_marked,
                _stored(bench.scratch / f"{name} {count}", _near_copies(count, new_word, rng)),
            )
            for count in (30_000, 300_000)
        )
        what = f"300,000 near copies with {name}, against 30,000"
        report(what, time / small_time, "times", f"{time:.1f} s, {small_time:.1f} s", most=12)
        report("  the working disk", disk / small_disk, "times", most=12)
        report("  for each row", max(disk / 300_000, small_disk / 30_000), "bytes", most=2000)
