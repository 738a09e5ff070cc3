"""`tokenize`."""

import json
import os
import re
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

import shardmill
from benchmarks.measure import (
    CORES,
    GPT2,
    ROOT,
    Bench,
    alternating,
    cli,
    in_child,
    in_children,
    quietly,
    report,
    seconds,
    watched,
    with_code_of,
)
from shardmill.storage.page_ring import cache_folder
from tests.families import UNIGRAM

_FIRST_RELEASE, _SECOND_RELEASE = "c823ade", "0090a47"
_WARM_UP = 0.2  # the share of a run that does not count towards its steady rate
_LEAST_BYTES_OF_IDS = 1 << 20  # a unit's other arrays are far smaller


def texts_of(files: Iterable[Path]) -> Iterator[str]:
    for path in files:
        with open(path, "rb") as file:
            yield from (json.loads(line)["text"] for line in file)


def write_jsonl(folder: Path, texts: Iterable[str], parts: int = CORES) -> list[Path]:
    folder.mkdir()
    lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts]
    for part in range(parts):
        (folder / f"{part}.jsonl").write_text("".join(lines[part::parts]), "utf-8")
    return sorted(folder.iterdir())


def _tokenize(bench: Bench, source: Path, tokenizer: str = GPT2) -> list[str]:
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    return cli("tokenize", source, "--tokenizer", tokenizer, "--out", bench.scratch / "out")


def forget_tokenizers() -> None:
    shutil.rmtree(Path(cache_folder(), "tokenizers"), ignore_errors=True)


def against_datatrove(bench: Bench, tokenizer: str, eos: str, least: float | None) -> None:
    """The median of three jobs with a tokenizer that has been seen before, of which one runs after datatrove."""
    source, peer = bench.files("jsonl")[0].parent, bench.scratch / "peer"

    def ours(*flags: str) -> float:
        return seconds(partial(quietly, [*_tokenize(bench, source, tokenizer), "--eos-token", eos, *flags]))

    ours("--dry-run")  # this downloads the tokenizer, and compiles the loops
    forget_tokenizers()
    first, times = ours(), [ours(), ours()]
    shutil.rmtree(peer, ignore_errors=True)  # or datatrove would resume
    its_name = os.path.join(tokenizer, "tokenizer.json") if os.path.isdir(tokenizer) else tokenizer
    theirs = seconds(partial(quietly, bench.peer("datatrove", source, its_name, eos, peer, CORES)))
    own = statistics.median([*times, ours()])
    detail = f"{own:.1f} s, {theirs:.1f} s; the first job {first:.1f} s"
    report(f"tokenize against datatrove, {os.path.basename(tokenizer)}", theirs / own, "times", detail, least)
    ours("--special-as-tokens", "--no-bos", "--val-ratio", "0")
    _report_other_ids(bench.scratch / "out", peer, tokenizer in UNIGRAM)


def _report_other_ids(out: Path, peer: Path, is_unigram: bool) -> None:
    """datatrove runs the `tokenizers` library. It writes each task's ids end to end, with the documents' ends.

    That library's parser changes the last bits of a Unigram's scores, and so the order of the pieces of a run such as
    `-------`. The order is therefore not compared for a Unigram, which is left to `whole_corpus`.
    """
    from shardmill.loaders import TokenDocuments

    def hash_of(ids: np.ndarray) -> int:
        return hash((np.sort(ids) if is_unigram else ids).astype(np.int64).tobytes())

    theirs: Counter[int] = Counter()
    for path in peer.glob("*.ds"):
        ends = np.fromfile(f"{path}.index", "<u8").astype(np.int64)
        ids = np.memmap(path, f"<u{path.stat().st_size // ends[-1]}", "r")
        theirs.update(map(hash_of, np.split(ids, ends[:-1])))
    own = Counter(map(hash_of, TokenDocuments(out)))
    detail = f"of {own.total():,}, and it has {theirs.total():,}"
    report("  documents with other ids than it gives", (own - theirs).total(), "", detail, most=0)


def datatrove(bench: Bench) -> None:
    against_datatrove(bench, GPT2, "<|endoftext|>", least=45)


def against_first_release(bench: Bench) -> None:
    files, released = bench.files("jsonl"), bench.checkout(_FIRST_RELEASE)

    def timed(root: Path) -> tuple[float, float]:
        """The whole and the steady time. Both releases show their progress in the times of their files."""
        whole = seconds(partial(quietly, with_code_of(root, _tokenize(bench, files[0].parent))))
        arrays = [path.stat() for path in (bench.scratch / "out").rglob("*.npy")]
        of_ids = [(array.st_mtime, array.st_size) for array in arrays if array.st_size > _LEAST_BYTES_OF_IDS]
        return whole, _steady_seconds(sorted(of_ids))

    rounds = [(*timed(ROOT), *timed(released)) for _ in range(9)]
    own, own_steady, old, old_steady = map(statistics.median, zip(*rounds, strict=True))
    size = sum(len(text.encode()) for text in texts_of(files)) / 1e6
    rates = f"{size / own_steady:.0f} MB/s, {size / old_steady:.0f} MB/s"
    report(f"steady rate against {_FIRST_RELEASE}", old_steady / own_steady, "times", rates, least=1.3)
    report(f"the whole command against {_FIRST_RELEASE}", old / own, "times", f"{own:.1f} s, {old:.1f} s")


def keeping(bench: Bench) -> None:
    (source := bench.scratch / "scored").mkdir()
    for path in bench.files("jsonl"):
        with open(source / path.name, "w", encoding="utf-8") as file:
            for number, text in enumerate(texts_of([path])):
                row = {"text": text, "score": number % 97 / 97, "url": f"https://example.org/{path.stem}/{number}"}
                print(json.dumps(row, ensure_ascii=False), file=file)
    os.sync()

    def timed(*flags: str) -> float:
        return seconds(partial(quietly, [*_tokenize(bench, source), *flags]))

    rounds = [(timed(), timed("--keep", "score", "--keep", "url")) for _ in range(5)]
    plain, kept = map(statistics.median, zip(*rounds, strict=True))
    report("the cost of keeping two fields", 100 * (kept / plain - 1), "%", f"{kept:.1f} s, {plain:.1f} s", most=10)


def _steady_seconds(marks: list[tuple[float, int]]) -> float:
    """How long all the work would take at the rate after the warm-up, from each piece's time and size."""
    skipped = int(len(marks) * _WARM_UP)
    return (
        (marks[-1][0] - marks[skipped][0])
        * sum(size for _, size in marks)
        / sum(size for _, size in marks[skipped + 1 :])
    )


def _job_seconds(source: Path, out: Path, workers: int) -> float:
    marks: list[tuple[float, int]] = []
    with mock.patch(
        "shardmill.jobs.frame.progress.Progress.advance", lambda _, size: marks.append((time.perf_counter(), size))
    ):
        shardmill.tokenize(source, tokenizer=GPT2, out=out, workers=workers, quiet=True)
    shutil.rmtree(out)
    return _steady_seconds(marks)


def _engine_seconds(files: list[Path], backend: str, passes: int, barrier: Path) -> float:
    from shardmill.cluster.payload import use_one_core

    use_one_core()
    import fastokens

    engine, batches, marks = fastokens.Tokenizer.from_json_str(backend), [[]], []
    sizes = [0]
    for text in (text for _ in range(passes) for text in texts_of(files)):
        if sizes[-1] > 1 << 20:
            batches, sizes = [*batches, []], [*sizes, 0]
        batches[-1].append(text)
        sizes[-1] += len(text.encode())
    (barrier / str(os.getpid())).touch()
    while len(os.listdir(barrier)) < CORES:
        time.sleep(0.01)
    for batch, size in zip(batches, sizes, strict=True):
        engine.encode_batch_flat(batch)
        marks.append((time.perf_counter(), size))
    return _steady_seconds(marks)


def _copies(files: list[Path], folder: Path, count: int) -> Path:
    folder.mkdir()
    for number, path in enumerate(files * count):
        shutil.copyfile(path, folder / f"{number}{''.join(path.suffixes)}")
    os.sync()
    return folder


def _converted(files: list[Path], folder: Path, ending: str) -> list[Path]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    for number, path in enumerate(files):
        if ending == "parquet":
            pq.write_table(
                pa.table({"text": list(texts_of([path]))}), folder / f"{number}.parquet", row_group_size=1000
            )
        else:
            (folder / f"{number}.jsonl.zst").write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    return sorted(folder.iterdir())


def steady(bench: Bench) -> None:
    from shardmill.jobs.tokenizer.loading import LoadedTokenizer

    files, scratch, backend = bench.files("jsonl"), bench.scratch, LoadedTokenizer(GPT2).engine.backend

    def job(source: Path, workers: int = CORES) -> float:
        return float(in_child(_job_seconds, source, scratch / "out", workers))

    def against_engine(name: str, inputs: list[Path], passes: int, least: float | None = None) -> tuple[Path, float]:
        source, pairs = _copies(inputs, scratch / name, passes), []
        for attempt in range(3):
            (barrier := scratch / f"{name} {attempt}").mkdir()
            bare = in_children(
                _engine_seconds, *((inputs[core::CORES], backend, passes, barrier) for core in range(CORES))
            )
            pairs.append((job(source), statistics.mean(bare)))
        own, engine = map(statistics.median, zip(*pairs, strict=True))
        size = passes * sum(len(text.encode()) for text in texts_of(inputs)) / 1e6
        report(
            f"steady rate against the bare engine, {name}",
            100 * engine / own,
            "%",
            f"{size / own:.0f} MB/s, {size / engine:.0f} MB/s",
            least,
        )
        return source, own

    source, plain = against_engine("JSON Lines", files, 2, least=55)
    for ending in ("zst", "parquet"):
        other = _copies(_converted(files, scratch / ending, ending), scratch / f"{ending} twice", 2)
        report(
            f"steady rate against JSON Lines, {ending}",
            100 * plain / statistics.median(job(other) for _ in range(3)),
            "%",
            least=75,
        )
    report(
        "2 workers against 1", statistics.median(job(source, 1) / job(source, 2) for _ in range(3)), "times", least=1.8
    )
    short = (text[at : at + 200] for text in texts_of(files[::2]) for at in range(0, len(text), 200))
    against_engine("200-character documents", write_jsonl(scratch / "short", short), 1)
    if cjk := [
        text for text in texts_of(files) if len(re.findall("[\u3040-\u9fff\uac00-\ud7a3]", text)) > len(text) / 5
    ]:
        against_engine("CJK", write_jsonl(scratch / "cjk", cjk), 1 + 400_000_000 // len("".join(cjk).encode()))


def growth(bench: Bench) -> None:
    files = bench.files("jsonl")
    once = watched(_tokenize(bench, files[0].parent))
    tenfold = watched(_tokenize(bench, _copies(files, bench.scratch / "tenfold", 10)))
    report("10 times the input", tenfold[0] / once[0], "times", f"{once[0]:.1f} s, {tenfold[0]:.1f} s", most=11)
    for number, name in ((1, "driver"), (2, "worker")):
        report(
            f"  peak memory of the {name}", tenfold[number], "MB", f"{once[number]:.0f} MB on the input once", most=1000
        )


def long_file(bench: Bench) -> None:
    files = bench.files("jsonl")
    with open(path := bench.scratch / "long.txt", "w", encoding="utf-8") as file:
        while file.tell() < 2.5e9:
            file.writelines(texts_of(files))
    taken, _, worker, _ = watched(_tokenize(bench, path))
    report(
        "peak memory on one text file", worker, "MB", f"{path.stat().st_size / 1e9:.1f} GB in {taken:.0f} s", most=1000
    )


def start_up(bench: Bench) -> None:
    write_jsonl(bench.scratch / "in", islice(texts_of(bench.files("jsonl")), 1000))
    whole = seconds(partial(quietly, _tokenize(bench, bench.scratch / "in")))
    helping, informing = alternating(
        partial(quietly, cli("--help")), partial(quietly, cli("info", bench.scratch / "out"))
    )
    report("--help", helping, "s", most=0.3)
    report("info", informing, "s", most=0.5)
    report("tokenize on 1,000 documents", whole, "s")


def seen_before(bench: Bench) -> None:
    """One document without Ray, against the release that loaded and probed the tokenizer for each job."""
    write_jsonl(source := bench.scratch / "in", islice(texts_of(bench.files("jsonl")), 1), parts=1)
    released = bench.checkout(_SECOND_RELEASE)

    def job(root: Path, tokenizer: str, is_first: bool = False) -> None:
        if is_first:
            forget_tokenizers()
        quietly(with_code_of(root, [*_tokenize(bench, source, tokenizer), "--workers", "0", "--val-ratio", "0"]))

    for tokenizer in (GPT2, str(bench.gated("gemma3"))):
        job(ROOT, tokenizer)
        jobs = partial(job, ROOT, tokenizer, True), partial(job, ROOT, tokenizer), partial(job, released, tokenizer)
        first, second, old = alternating(*jobs, rounds=3)
        detail = f"{second:.2f} s, {old:.2f} s; the first job {first:.2f} s"
        name = os.path.basename(tokenizer)
        report(f"one document with {name}, against {_SECOND_RELEASE}", 100 * second / old, "%", detail, most=100 / 3)
    forget_tokenizers()
    for what in ("the first job", "the second"):
        usage = watched(_tokenize(bench, bench.files("jsonl")[0].parent, str(bench.gated("gemma3"))))
        report(
            f"the driver's memory with gemma3, {what}", usage.driver, "MB", f"a worker {usage.worker:.0f}", most=1000
        )
