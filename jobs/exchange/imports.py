"""`import`: another tool's files become a native dataset, with no tokenizing."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any, Literal, get_args

import numpy as np

from shardmill.formats.arrays import Array, ranges
from shardmill.formats.column import Segment
from shardmill.formats.errors import DataError, require
from shardmill.formats.folder import Folder
from shardmill.formats.foreign import freqtok, int32, megatron, npy, steps, swift
from shardmill.formats.manifest import Kind, Ledger, Manifest, Vocabulary
from shardmill.formats.provenance import Tally
from shardmill.formats.records import RECORDS, encode_record, record_columns
from shardmill.formats.storage import Source, is_local, kind_of
from shardmill.formats.table import Schema, ShardWriter
from shardmill.formats.tokens import check_ids, sft_schema, token_schema
from shardmill.jobs.build import Build, Receipt
from shardmill.jobs.inputs.listing import natural_key
from shardmill.jobs.merge import Merge
from shardmill.jobs.request import Request
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.tokenizer.loading import LoadedTokenizer

ImportFormat = Literal["freqtok", "int32", "npy", "megatron", "steps", "swift"]
_UNIT_BYTES = 256 << 20
Blocks = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Stretch:
    """Part of a foreign file. `blocks` gives its columns; `rows` counts what it holds, stored or not."""

    split: str
    source: Source
    rows: int
    size: int
    blocks: Callable[[], Blocks]

    def __str__(self) -> str:
        return self.source.url


@dataclass(frozen=True)
class _Numbered:
    """A stretch by its place in the plan, which is all that a unit's key needs."""

    number: int
    size: int
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass
class Found:
    kind: Kind = "tokens"
    stretches: list[Stretch] = field(default_factory=list)
    vocab_size: int | None = None  # as the files state it
    width: int = 2  # of their ids, in bytes
    boundaries: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    pad_id: int | None = None
    depends_on: list[object] = field(default_factory=list)  # whatever is read beyond the stretches' own sources

    def add_ids(self, split: str, ids: Segment, check: Callable[[], None] | None = None) -> None:
        """With no boundaries known, each unit's ids are stored as one row."""
        self.width = max(self.width, ids.dtype.itemsize)
        self.depends_on.append(ids.offset)
        for low, high in ranges(0, ids.count, _UNIT_BYTES // ids.dtype.itemsize):
            blocks = partial(_id_blocks, ids, np.array([low, high]), check if low == 0 else None)
            self.stretches.append(Stretch(split, ids.source, 1, (high - low) * ids.dtype.itemsize, blocks))


def _id_blocks(ids: Segment, edges: Array, check: Callable[[], None] | None = None) -> Blocks:
    if check:
        check()
    yield from ({"ids": block} for block in ids.blocks(int(edges[0]), int(edges[-1])))
    filled = np.flatnonzero(np.diff(edges))
    yield {"ends": np.diff(edges)[filled], "origin": filled}


def _named_files(url: str, ending: str) -> list[tuple[str, Source]]:
    """A folder's files become splits by their stems; a single file is `train`."""
    if url.endswith(ending) or (is_local(url) and kind_of(url) == "file"):
        return [("train", Source.at(url))]
    names = sorted((name for name in Folder(url).sizes() if name.endswith(ending) and name[0] != "."), key=natural_key)
    if not names:
        raise DataError(f"{url} has no *{ending} file.")
    return [(name.removesuffix(ending), Source.at(f"{url}/{name}")) for name in names]


def _freqtok(url: str) -> Found:
    found = Found()
    for split, source in _named_files(url, ".bin"):
        ids, size = freqtok.open_ids(source)
        if found.vocab_size not in (None, size):
            raise DataError(
                f"{source.url} has a vocabulary of {size:,}, and the file before it one of {found.vocab_size:,}."
            )
        found.vocab_size = size
        found.add_ids(split, ids)
    return found


def _npy(url: str) -> Found:
    found = Found()
    for split, source in _named_files(url, ".npy"):
        found.add_ids(split, npy.open_array(source, 1))
    return found


def _int32(url: str) -> Found:
    description = int32.open_description(url)
    found = Found(vocab_size=description.settings.get("vocab_size"))
    for split, entries in description.splits.items():
        for entry in entries:
            found.add_ids("train" if split == "train" else "val", entry.ids, entry.verify if entry.sha256 else None)
    return found


def _megatron(url: str) -> Found:
    prefix = url.removesuffix(".bin").removesuffix(".idx")
    files = _named_files(f"{prefix}.idx" if prefix != url or not Folder(url).sizes() else url, ".idx")
    found, as_splits = Found(boundaries=True), "train" in dict(files)
    for stem, index in files:
        data = megatron.open_pair(index, Source.at(f"{index.url.removesuffix('.idx')}.bin"))
        found.width = max(found.width, data.ids.dtype.itemsize)
        found.depends_on.append(index)
        split = stem if as_splits else _split_named_in(stem)
        step = min(max(_UNIT_BYTES * data.documents // max(data.ids.source.size, 1), 1), 1 << 20)
        for low, high in ranges(0, data.documents, step):
            size, blocks = data.ids.source.size * (high - low) // data.documents, partial(_documents, data, low, high)
            found.stretches.append(Stretch(split, data.ids.source, high - low, size, blocks))
    return found


def _split_named_in(stem: str) -> str:
    """As in `wiki_valid_text_document`."""
    words = set(re.findall("[a-z]+", stem.lower()))
    return "val" if words & {"val", "valid", "validation", "dev"} else "test" if "test" in words else "train"


def _documents(data: megatron.Indexed, start: int, stop: int) -> Blocks:
    return _id_blocks(data.ids, data.token_edges(start, stop))


def _steps(url: str) -> Found:
    found = Found("sft", boundaries=True)
    for split, source in _named_files(url, "_ids.npy"):
        data = steps.open_split(
            Folder(os.path.dirname(source.url)), os.path.basename(source.url).removesuffix("_ids.npy")
        )
        found.depends_on += [data.mask_starts.source, data.lengths.source]
        row_bytes, width = data.ids.dtype.itemsize, data.ids.dtype.shape[0]
        found.width = max(found.width, row_bytes // width)
        found.options["max_length"] = max(found.options.get("max_length", 0), width)
        ids, _, lengths = data.read(0, min(data.ids.count, 4096))
        if found.pad_id is None and (lengths < width).any():
            found.pad_id = int(ids[lengths.argmin(), -1])
        for low, high in ranges(0, data.ids.count, _UNIT_BYTES // row_bytes + 1):
            found.stretches.append(
                Stretch(split, source, high - low, (high - low) * row_bytes, partial(_examples, data, low, high))
            )
    return found


def _examples(data: steps.Steps, start: int, stop: int) -> Blocks:
    for low, high in ranges(start, stop, (4 << 20) // data.ids.dtype.itemsize + 1):
        ids, starts, lengths = data.read(low, high)
        trained, positions = lengths - np.maximum(starts, 1), np.arange(ids.shape[1])
        kept = np.flatnonzero(trained > 0)
        used = positions < lengths[kept, None]
        mask = (positions >= starts[kept, None])[used]
        yield {
            "ids": ids[kept][used],
            "mask": mask,
            "ends": lengths[kept],
            "trained": trained[kept],
            "origin": low - start + kept,
        }


def _swift(url: str) -> Found:
    found = Found("records", boundaries=True)
    for file in swift.open_store(Folder(url.removesuffix("/data.idx"))):
        cuts = np.unique([*file.edges.searchsorted(range(0, file.source.size, _UNIT_BYTES)), len(file.edges) - 1])
        for low, high in pairwise(cuts.tolist()):
            part = swift.DataFile(file.source, file.edges[low : high + 1])
            size = int(part.edges[-1] - part.edges[0])
            found.stretches.append(Stretch("train", file.source, high - low, size, partial(_records, part)))
    return found


def _records(file: swift.DataFile) -> Blocks:
    records, count = file.records(), 0
    while batch := list(islice(records, 256)):
        try:
            columns = record_columns(list(map(encode_record, batch)))
        except DataError as error:
            raise DataError(f"{file.source.url}: {error}.") from None
        yield {**columns, "origin": count + np.arange(len(batch))}
        count += len(batch)


@dataclass
class ImportWork:
    folder: Folder
    schema: Schema
    id_limit: int
    stretches: list[Stretch]

    def __call__(self, unit: _Numbered) -> Receipt:
        stretch, tokens, largest = self.stretches[unit.number], 0, 0
        with ShardWriter(self.folder, self.schema) as writer:
            for columns in stretch.blocks():
                if "ids" in columns:
                    check_ids(columns["ids"], self.id_limit, stretch.source.url)
                    largest = max(largest, int(columns["ids"].max(initial=0)))
                    tokens += len(columns["ids"])
                writer.append(columns)
            shards = writer.finish()
        rows = sum(shard.rows for shard in shards)
        dropped = +Counter({"nothing to train" if "mask" in self.schema else "blank": stretch.rows - rows})
        tally = Tally(span=stretch.rows, rows=rows, tokens=tokens)
        return Receipt(
            {stretch.split: shards}, Ledger(stretch.rows, rows, dropped), [tally], facts={"largest": largest}
        )


def import_dataset(
    build: Build,
    url: str,
    format_: ImportFormat,
    load_tokenizer: Callable[[], LoadedTokenizer] | None,
    vocab_size: int | None,
) -> None:
    require(format_ in get_args(ImportFormat), f"The import format is one of {get_args(ImportFormat)}.")
    require(
        format_ != "swift" or not (load_tokenizer or vocab_size), "swift records take no --tokenizer or --vocab-size."
    )
    require(not (load_tokenizer and vocab_size), "--tokenizer and --vocab-size exclude each other.")
    readers = {
        "freqtok": _freqtok,
        "npy": _npy,
        "int32": _int32,
        "megatron": _megatron,
        "steps": _steps,
        "swift": _swift,
    }
    found = readers[format_](url)
    if not found.stretches:
        raise DataError(f"{url} holds no data.")
    build.expect_work()
    tokenizer = load_tokenizer() if load_tokenizer else None
    vocabulary = None if found.kind == "records" else _vocabulary(url, found, tokenizer, vocab_size, format_)
    stretches = [(s.split, s.source, s.rows, s.size) for s in found.stretches]
    settings = ["import", format_, vocabulary, stretches, found.depends_on]
    sources = list(dict.fromkeys(stretch.source for stretch in found.stretches))
    options = {"format": format_, "vocab_size": vocab_size}
    if not build.begin(
        Request(
            title="import", kind=found.kind, identity=settings, sources=sources, options=options, vocabulary=vocabulary
        )
    ):
        return
    if build.mode.dry_run:
        size = sum(stretch.size for stretch in found.stretches)
        plan = describe_sources({s.source.url: s.source.size for s in found.stretches})
        if found.kind == "tokens" and vocabulary:
            plan["estimated_tokens"] = size // found.width
            size = size // found.width * np.dtype(vocabulary.dtype).itemsize
        return build.planned(len(found.stretches), plan | {"estimated_output_bytes": size})

    schema = RECORDS if vocabulary is None else (sft_schema if found.kind == "sft" else token_schema)(vocabulary)
    work = ImportWork(build.folder, schema, vocabulary.id_limit if vocabulary else 0, found.stretches)
    units = [_Numbered(number, stretch.size, str(stretch)) for number, stretch in enumerate(found.stretches)]
    merge, largest = Merge(build, schema, [stretch.split for stretch in found.stretches]), 0
    with contextlib.closing(build.receipts("import", work, units, settings)) as receipts:
        for stretch, receipt in zip(found.stretches, receipts, strict=True):
            merge.add([stretch.source], receipt)
            largest = max(largest, receipt.facts["largest"])
    if tokenizer:
        tokenizer.store(build)
    elif vocabulary and not (vocab_size or found.vocab_size):
        vocabulary.size = vocabulary.id_limit = max(largest, vocabulary.pad_id) + 1
    manifest = Manifest(
        kind=found.kind, options=found.options, tokenizer=vocabulary, boundaries=found.boundaries, **merge.tables()
    )
    build.commit_rows(manifest)


def _vocabulary(
    url: str, found: Found, tokenizer: LoadedTokenizer | None, size: int | None, format_: str
) -> Vocabulary:
    if found.vocab_size is not None and not (type(found.vocab_size) is int and 0 < found.vocab_size <= 2**32):
        raise DataError(f"{url} states a vocabulary size of {found.vocab_size!r}.")
    if tokenizer is None:
        size = size or found.vocab_size or 1 << 8 * min(found.width, 4)
        vocabulary = Vocabulary(size, size)
    else:
        vocabulary, stated = tokenizer.vocabulary, found.vocab_size
        # An int32 set states its model's size, which is often padded beyond the tokenizer's.
        if stated and (stated < vocabulary.size or (stated > vocabulary.size and format_ == "freqtok")):
            raise DataError(f"{url} has a vocabulary of {stated:,}, and {vocabulary.name} one of {vocabulary.size:,}.")
    if found.pad_id is not None and 0 <= found.pad_id < vocabulary.id_limit:
        vocabulary.pad_id = found.pad_id
    return vocabulary
