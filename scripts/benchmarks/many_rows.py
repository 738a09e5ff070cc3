"""Choosing among 100 million rows on Ray. The rows have a few tokens each, and their signatures are made up."""

import multiprocessing
import time
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from unittest import mock

import numpy as np

import shardmill
from benchmarks.choosing import UPSAMPLING
from benchmarks.measure import Bench, cli, in_child, report, usage_of, watched
from benchmarks.true_marks import time_and_disk
from shardmill.base.permutation import derive_keys, mix
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.dataset.kinds import SPLIT_HASH
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.manifest import Manifest, Vocabulary
from shardmill.formats.dataset.output import Output
from shardmill.formats.dataset.provenance import LOSSES, SOURCES, SourceEntry, Tally, write_sources
from shardmill.formats.rows.attributes import read_values
from shardmill.formats.rows.tokens import token_schema
from shardmill.formats.table import Field, write_shards, write_table
from shardmill.jobs.attach.processor import Result
from shardmill.jobs.dedup.method import SIGNATURES
from shardmill.jobs.dedup.minhash import BINS
from shardmill.jobs.dedup.signatures import WITH_UNKNOWN_TOKENS, ComputeSignatures, signature_type
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.stored.tokens import TokenRows
from shardmill.storage.folder import Folder

_ROWS, _SHARD_ROWS = 100_000_000, 1_000_000
_COPIES_OF_ONE = 1_000_000
_CYCLE = 20  # in each, one row is a copy and one a near duplicate of rows that lie anywhere before


def _prepare(path: Path, longest: int = 1) -> None:
    """Each row has up to `longest` tokens, a `score` from 0 to 1, and one of 20 values of `topic`."""
    vocabulary, rng = Vocabulary(50257, 50257), np.random.default_rng(0)
    schema, ones = token_schema(vocabulary) | {SPLIT_HASH: Field("<u8")}, np.ones(_SHARD_ROWS, np.int64)
    with Output(folder := Folder(str(path))) as output:
        output.open_existing(overwrite=False)
        shards, scores, topics = [], [], []
        for first in range(0, _ROWS, _SHARD_ROWS):
            lengths, hashes = (
                rng.integers(1, longest + 1, _SHARD_ROWS),
                rng.integers(2**64, size=_SHARD_ROWS, dtype="u8"),
            )
            columns = {"ids": rng.integers(50257, size=lengths.sum()), "ends": lengths, "origin": ones.cumsum() - 1}
            shards += write_shards(folder, schema, columns | {SPLIT_HASH: hashes})
            shards[-1].first_origin = first
            scores += write_shards(folder, VALUE_COLUMNS["float"], {"value": rng.random(_SHARD_ROWS), "known": ones})
            letters = ord("a") + rng.zipf(1.5, _SHARD_ROWS) % 20
            topics += write_shards(folder, VALUE_COLUMNS["string"], {"value": letters, "ends": ones, "known": ones})
        source = SourceEntry("synthetic", 0, "", Tally(span=_ROWS, rows=_ROWS))
        attributes = {
            name: Attribute(
                type=type_,
                splits={"train": write_table(folder, VALUE_COLUMNS[type_], own)},
                made_from="chance",
                request="0" * 64,
            )
            for name, type_, own in (("score", "float", scores), ("topic", "string", topics))
        }
        manifest = Manifest(
            kind="tokens",
            tokenizer=vocabulary,
            ledger=Ledger(_ROWS, _ROWS),
            splits={"train": write_table(folder, schema, shards)},
            sources=write_table(folder, SOURCES, write_sources(folder, [source])),
            losses=write_table(folder, LOSSES, []),
            attributes=attributes,
        )
        output.commit(manifest, keep_existing=False)


class _MadeUpSignatures(ComputeSignatures):
    def __call__(self, batch: TokenRows) -> Result:
        rows = batch.numbers
        earlier = (mix(rows, np.uint64(0)) % (rows // _CYCLE + 1).astype(np.uint64)).astype(np.int64) * _CYCLE
        is_copy, is_near = rows % _CYCLE == 1, rows % _CYCLE == 2
        texts = np.where(is_copy, earlier, rows)
        texts[rows % (_ROWS // _COPIES_OF_ONE) == 3] = 0
        signatures = np.zeros(len(rows), signature_type(self.dataset))
        signatures["words"] = 100
        signatures["bins"] = mix(np.where(is_near, earlier, texts)[:, None], derive_keys(BINS // 8, "bins")).view("u1")
        signatures["bins"][is_near, :16] += 1
        hashes = mix(texts[:, None], derive_keys(2, "content")).view("S16").ravel()
        columns = {"content_hash": hashes, "minhash": signatures.view("u1")}
        return Result(tables={SIGNATURES: columns}, findings={WITH_UNKNOWN_TOKENS: Finding()})


def _dedup(path: Path) -> None:
    with mock.patch("shardmill.jobs.dedup.by_text.ComputeSignatures", _MadeUpSignatures):
        found = shardmill.dedup(path, quiet=True).findings
    assert (found["exact"], found["near"]) == (_ROWS // _CYCLE + _COPIES_OF_ONE, _ROWS // _CYCLE), found


def _measured_dedup(path: Path, disk: Synchronized) -> None:
    _, disk.value = time_and_disk(_dedup, path)


def _opening(path: Path) -> float:
    from shardmill.loaders import ResumableLoader, TokenWindows

    start = time.perf_counter()
    next(iter(ResumableLoader(TokenWindows(path, 128, "clean"), 32)))
    return time.perf_counter() - start


def many_rows(bench: Bench) -> None:
    in_child(_prepare, path := bench.scratch / "set")
    plan, disk = shardmill.dedup(path, dry_run=True, quiet=True).plan, multiprocessing.get_context("spawn").Value("q")
    select = cli("select", path, "--name", "clean", "--where", "score >= 0.5 and length > 0 and not duplicate")
    for name, usage, most in (("dedup", usage_of(_measured_dedup, path, disk), None), ("select", watched(select), 60)):
        report(f"{name} of {_ROWS // 10**6} million rows", usage.seconds, "s", most=most)
        report("  peak memory of the driver", usage.driver, "MB", most=500)
        report("  peak memory of a worker", usage.worker, "MB", most=1000)
    report("opening the selection, to the first batch", in_child(_opening, path), "s", most=1)
    least, most = (
        (plan["estimated_output_bytes"] + plan[f"{each}_working_bytes"]) / 1e9 for each in ("estimated", "most")
    )
    report("the disk that dedup writes", disk.value / 1e9, "GB", f"a dry run says {least:.0f} to {most:.0f}", most=most)


def _exactness(path: Path, budget: int) -> tuple[bool, float]:
    """Against NumPy in one memory: whether the budget has the same rows, and the largest error of a percentile."""
    dataset, rows = Dataset.open(path), (0, _ROWS)
    names = "score", "topic", "length", "budget", "score_percentile"
    score, topic, length, is_kept, percentile = (read_values(dataset, name, "train", *rows).data for name in names)
    has_the_rows, error = True, 0.0
    for letter in np.flatnonzero(np.bincount(topic)):
        own = np.flatnonzero(topic == letter)
        own = own[np.argsort(score[own])]
        lengths, best_first = length[own], own[::-1]
        error = max(error, abs(100 * (lengths.cumsum() - lengths / 2) / lengths.sum() - percentile[own]).max())
        has_the_rows &= np.array_equal(is_kept[best_first], length[best_first].cumsum() <= budget)
    return has_the_rows, error


def many_ranks(bench: Bench) -> None:
    in_child(_prepare, path := bench.scratch / "set", 4)
    budget, select = _ROWS // 20, partial(cli, "select", path, "--name")
    commands = {
        "a budget for each topic, best first": select(
            "budget", "--max-tokens", budget, "--best=score desc", "--per=topic"
        ),
        "percentiles in each topic": cli("annotate", path, "--percentile=score", "--per=topic"),
        "up to 7 repeats": select("many", "--where=score >= 0.4", "--repeats", UPSAMPLING.format("score")),
    }
    for name, command in commands.items():
        usage = watched(command)
        report(f"{name}, of {_ROWS // 10**6} million rows", usage.seconds, "s", most=120)
        report("  peak memory of the driver", usage.driver, "MB", most=500)
        report("  peak memory of a worker", usage.worker, "MB", most=1000)
    has_the_rows, error = in_child(_exactness, path, budget)
    report("the budget has the rows that a sort in NumPy gives", 100 * has_the_rows, "%", least=100)
    report("the largest error of a percentile, likewise", error, "", f"{error:g}", most=1e-9)
