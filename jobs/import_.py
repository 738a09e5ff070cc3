"""`import`: another tool's files become a native dataset, with no tokenizing."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DataError
from shardmill.formats.dataset.kinds import KINDS, Kind
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.manifest import Manifest, Vocabulary
from shardmill.formats.dataset.provenance import Tally
from shardmill.formats.foreign import freqtok, int32, megatron, npy, steps, swift
from shardmill.formats.rows.records import RECORDS, encode_record, record_columns
from shardmill.formats.rows.tokens import check_ids, schema_with_ids
from shardmill.formats.table import Schema, ShardWriter
from shardmill.formats.table.column import Segment
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.export_record import read_record
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.outcome import describe_sources
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.frame.update import DatasetUpdate
from shardmill.jobs.inputs.listing import natural_key
from shardmill.jobs.options import ImportOptions
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.storage.files import Source, is_local, kind_of, locate
from shardmill.storage.folder import Folder

_UNIT_BYTES = 256 << 20
Blocks = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class FilePart:
    """Part of a foreign file. `blocks` gives its columns; `rows` counts what it holds, stored or not."""

    split: str
    source: Source
    rows: int
    size: int
    blocks: Callable[[], Blocks]


@dataclass
class ForeignData:
    """What a format's reader has found in another tool's files."""

    kind: Kind = "tokens"
    parts: list[FilePart] = field(default_factory=list)
    vocab_size: int | None = None  # as the files state it
    id_bytes: int = 2
    boundaries: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    pad_id: int | None = None
    depends_on: list[object] = field(default_factory=list)  # whatever is read beyond the parts' own sources

    def add_ids(self, split: str, ids: Segment, check: Callable[[], None] | None = None) -> None:
        """Add a flat array of ids. It shows no boundaries of documents, so each unit's ids are stored as one row."""
        self.id_bytes = max(self.id_bytes, ids.dtype.itemsize)
        self.depends_on.append(ids.offset)
        for low, high in ranges(0, ids.count, _UNIT_BYTES // ids.dtype.itemsize):
            blocks = partial(_id_blocks, ids, np.array([low, high]), check if low == 0 else None)
            self.parts.append(FilePart(split, ids.source, 1, (high - low) * ids.dtype.itemsize, blocks))


def _id_blocks(ids: Segment, offsets: Array, check: Callable[[], None] | None = None) -> Blocks:
    if check:
        check()
    yield from ({"ids": block} for block in ids.blocks(int(offsets[0]), int(offsets[-1])))
    filled = np.flatnonzero(np.diff(offsets))
    yield {"ends": np.diff(offsets)[filled], "origin": filled}


def _named_files(url: str, ending: str) -> list[tuple[str, Source]]:
    """The files with this ending, each with its split: its stem in a folder, or `train` for a single file."""
    if url.endswith(ending) or (is_local(url) and kind_of(url) == "file"):
        return [("train", Source.at(url))]
    names = sorted((name for name in Folder(url).sizes() if name.endswith(ending) and name[0] != "."), key=natural_key)
    if not names:
        raise DataError(f"{url} has no *{ending} file.")
    return [(name.removesuffix(ending), Source.at(f"{url}/{name}")) for name in names]


def _freqtok(url: str) -> ForeignData:
    found = ForeignData()
    for split, source in _named_files(url, ".bin"):
        ids, size = freqtok.open_ids(source)
        if found.vocab_size not in (None, size):
            raise DataError(
                f"{source.url} has a vocabulary of {size:,}, and the file before it one of {found.vocab_size:,}."
            )
        found.vocab_size = size
        found.add_ids(split, ids)
    return found


def _npy(url: str) -> ForeignData:
    found = ForeignData()
    for split, source in _named_files(url, ".npy"):
        found.add_ids(split, npy.open_array(source, 1))
    return found


def _int32(url: str) -> ForeignData:
    description = int32.open_description(url)
    found = ForeignData(vocab_size=description.settings.get("vocab_size"))
    for split, entries in description.splits.items():
        for entry in entries:
            found.add_ids("train" if split == "train" else "val", entry.ids, entry.verify if entry.sha256 else None)
    return found


def _megatron(url: str) -> ForeignData:
    prefix = url.removesuffix(".bin").removesuffix(".idx")
    is_one_pair = prefix != url or not Folder(url).sizes()
    files = _named_files(f"{prefix}.idx" if is_one_pair else url, ".idx")
    record = None if is_one_pair else read_record(Folder(url))
    is_our_export = record and all(f"{stem}.idx" in record.sizes for stem, _ in files)
    stems_are_splits = "train" in dict(files) or is_our_export
    found = ForeignData(boundaries=True)
    for stem, index in files:
        data = megatron.open_pair(index, Source.at(f"{index.url.removesuffix('.idx')}.bin"))
        found.id_bytes = max(found.id_bytes, data.ids.dtype.itemsize)
        found.depends_on.append(index)
        split = stem if stems_are_splits else _split_named_in(stem)
        step = min(max(_UNIT_BYTES * data.documents // max(data.ids.source.size, 1), 1), 1 << 20)
        for low, high in ranges(0, data.documents, step):
            size = data.ids.source.size * (high - low) // data.documents
            found.parts.append(FilePart(split, data.ids.source, high - low, size, partial(_documents, data, low, high)))
    return found


def _split_named_in(stem: str) -> str:
    """The split that a file's name tells, as `wiki_valid_text_document` does."""
    words = set(re.findall("[a-z]+", stem.lower()))
    if words & {"val", "valid", "validation", "dev"}:
        return "val"
    return "test" if "test" in words else "train"


def _documents(data: megatron.Indexed, start: int, stop: int) -> Blocks:
    return _id_blocks(data.ids, data.token_offsets(start, stop))


def _steps(url: str) -> ForeignData:
    found = ForeignData("sft", boundaries=True)
    for split, source in _named_files(url, "_ids.npy"):
        data = steps.open_split(
            Folder(os.path.dirname(source.url)), os.path.basename(source.url).removesuffix("_ids.npy")
        )
        found.depends_on += [data.mask_starts.source, data.lengths.source]
        row_bytes, width = data.ids.dtype.itemsize, data.ids.dtype.shape[0]
        found.id_bytes = max(found.id_bytes, row_bytes // width)
        found.options["max_length"] = max(found.options.get("max_length", 0), width)
        ids, _, lengths = data.read(0, min(data.ids.count, 4096))
        if found.pad_id is None and (lengths < width).any():
            found.pad_id = int(ids[lengths.argmin(), -1])
        for low, high in ranges(0, data.ids.count, _UNIT_BYTES // row_bytes + 1):
            found.parts.append(
                FilePart(split, source, high - low, (high - low) * row_bytes, partial(_examples, data, low, high))
            )
    return found


def _examples(data: steps.StepsArrays, start: int, stop: int) -> Blocks:
    for low, high in ranges(start, stop, (4 << 20) // data.ids.dtype.itemsize + 1):
        ids, starts, lengths = data.read(low, high)
        trained = lengths - np.maximum(starts, 1)  # nothing predicts the first token
        positions = np.arange(ids.shape[1])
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


def _swift(url: str) -> ForeignData:
    found = ForeignData("records", boundaries=True)
    for file in swift.open_store(Folder(url.removesuffix("/data.idx"))):
        cuts = np.unique([*file.offsets.searchsorted(range(0, file.source.size, _UNIT_BYTES)), len(file.offsets) - 1])
        for low, high in pairwise(cuts.tolist()):
            part = swift.DataFile(file.source, file.offsets[low : high + 1])
            size = int(part.offsets[-1] - part.offsets[0])
            found.parts.append(FilePart("train", file.source, high - low, size, partial(_records, part)))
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


def _import_part(folder: Folder, schema: Schema, id_limit: int, parts: list[FilePart], unit: NumberedUnit) -> Receipt:
    """What a worker runs for each part of a foreign file: it checks the ids, and writes them as shards."""
    part, tokens, largest = parts[unit.number], 0, 0
    with ShardWriter(folder, schema) as writer:
        for columns in part.blocks():
            if "ids" in columns:
                check_ids(columns["ids"], id_limit, part.source.url)
                largest = max(largest, int(columns["ids"].max(initial=0)))
                tokens += len(columns["ids"])
            writer.append(columns)
        shards = writer.finish()
    rows = sum(shard.rows for shard in shards)
    reason = "nothing to train" if "mask" in schema else "blank"
    dropped = {reason: part.rows - rows} if rows < part.rows else {}
    tally = Tally(span=part.rows, rows=rows, tokens=tokens)
    return Receipt(
        shards={part.split: shards},
        ledger=Ledger(read=part.rows, written=rows, dropped=dropped),
        tallies=[tally],
        facts={"largest": largest},
    )


_READERS = {"freqtok": _freqtok, "npy": _npy, "int32": _int32, "megatron": _megatron, "steps": _steps, "swift": _swift}


def import_dataset(build: Build, options: ImportOptions) -> None:
    url, format_, vocab_size = locate(options.path), options.format, options.vocab_size
    found = _READERS[format_](url)
    if not found.parts:
        raise DataError(f"{url} holds no data.")
    build.expect_work()
    tokenizer = None if options.tokenizer is None else LoadedTokenizer(options.tokenizer, options.trust_remote_code)
    vocabulary = _vocabulary(url, found, tokenizer, vocab_size, format_) if KINDS[found.kind].has_ids else None
    layout = hash_json([[(part.split, part.source, part.rows, part.size) for part in found.parts], found.depends_on])
    sources = list(dict.fromkeys(part.source for part in found.parts))
    named = options.shaping() | {"layout": layout}
    request = Request(title="import", kind=found.kind, options=named, sources=sources, vocabulary=vocabulary)
    update = DatasetUpdate(build, request)
    if not update.begin():
        return
    if build.options.dry_run:
        return build.planned(len(found.parts), _estimate(found, vocabulary))

    schema = RECORDS if vocabulary is None else schema_with_ids(found.kind, vocabulary)
    work = partial(_import_part, build.folder, schema, vocabulary.id_limit if vocabulary else 0, found.parts)
    units = [NumberedUnit(number, part.size, part.source.url) for number, part in enumerate(found.parts)]
    merge, largest = Merge(build, schema, [part.split for part in found.parts]), 0
    for part, receipt in zip(found.parts, build.receipts("import", work, units, [named, vocabulary]), strict=True):
        merge.add([part.source], receipt)
        largest = max(largest, receipt.facts["largest"])
    if tokenizer:
        tokenizer.store(build.output)
    elif vocabulary and not (vocab_size or found.vocab_size):
        vocabulary.size = vocabulary.id_limit = max(largest, vocabulary.pad_id) + 1
    manifest = Manifest(
        kind=found.kind, options=found.options, tokenizer=vocabulary, boundaries=found.boundaries, **merge.tables()
    )
    update.commit(manifest)


def _estimate(found: ForeignData, vocabulary: Vocabulary | None) -> dict[str, Any]:
    size = sum(part.size for part in found.parts)
    plan = describe_sources({part.source.url: part.source.size for part in found.parts})
    if vocabulary and not KINDS[found.kind].has_masks:  # examples are padded, so their files do not tell
        plan["estimated_tokens"] = size // found.id_bytes
        size = plan["estimated_tokens"] * np.dtype(vocabulary.dtype).itemsize
    return plan | {"estimated_output_bytes": size}


def _vocabulary(
    url: str, found: ForeignData, tokenizer: LoadedTokenizer | None, size: int | None, format_: str
) -> Vocabulary:
    if found.vocab_size is not None and not (type(found.vocab_size) is int and 0 < found.vocab_size <= 2**32):
        raise DataError(f"{url} states a vocabulary size of {found.vocab_size!r}.")
    if tokenizer is None:
        all_that_fit = 256 ** min(found.id_bytes, 4)
        size = size or found.vocab_size or all_that_fit
        vocabulary = Vocabulary(size, size)
    else:
        vocabulary, stated = tokenizer.vocabulary, found.vocab_size
        # An int32 set states its model's size, which is often padded beyond the tokenizer's.
        if stated and (stated < vocabulary.size or (stated > vocabulary.size and format_ == "freqtok")):
            raise DataError(f"{url} has a vocabulary of {stated:,}, and {vocabulary.name} one of {vocabulary.size:,}.")
    if found.pad_id is not None and 0 <= found.pad_id < vocabulary.id_limit:
        vocabulary.pad_id = found.pad_id
    return vocabulary
