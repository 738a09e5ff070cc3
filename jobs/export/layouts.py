"""Which files each export format has, and what fills them."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.base.arrays import ranges
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.foreign import freqtok, int32, llmc, megatron, npz, steps
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import PLAIN_NAME, npy_header
from shardmill.formats.tars.index import TarIndex
from shardmill.jobs.export.contents import count_shared
from shardmill.jobs.export.outputs import Blocks, ExportLayout, FileChunk, OutputFile, write_blocks
from shardmill.jobs.export.stream import Point, Stream
from shardmill.jobs.options import ExportSettings, as_list


def _file_of_blocks(
    name: str, size: int, blocks: Callable[..., Blocks], *arguments: Any, hashed: bool = False
) -> OutputFile:
    return OutputFile(name, size, partial(write_blocks, partial(blocks, *arguments)), hashed)


def _ids(head: bytes, stream: Stream, point: Point, count: int, dtype: str) -> Blocks:
    yield head
    yield from stream.blocks(point, count, dtype)


def _ids_file(
    name: str, head: bytes, stream: Stream, dtype: str, point: Point, count: int, hashed: bool = False
) -> OutputFile:
    size = len(head) + count * np.dtype(dtype).itemsize
    return _file_of_blocks(name, size, _ids, head, stream, point, count, dtype, hashed=hashed)


def _stream_file(name: str, head: bytes, stream: Stream, dtype: str) -> OutputFile:
    """A file with all of a split's ids, which several workers can write together."""
    whole = _ids_file(name, head, stream, dtype, (0, 0), stream.tokens)
    return replace(whole, cut=partial(_cut_stream, name, head, stream, dtype))


def _cut_stream(name: str, head: bytes, stream: Stream, dtype: str, chunk_bytes: int) -> list[FileChunk]:
    """Cut such a file at round offsets, so that no two machines write to one page of it."""
    width = np.dtype(dtype).itemsize
    starts = [0, *range((chunk_bytes - len(head)) // width, stream.tokens, chunk_bytes // width)]
    chunks, offset = [], 0
    for (start, stop), point in zip(pairwise([*starts, stream.tokens]), stream.points(starts), strict=True):
        opening = b"" if start else head
        size = len(opening) + (stop - start) * width
        chunks.append(FileChunk(name, offset, size, partial(_ids, opening, stream, point, stop - start, dtype)))
        offset += size
    return chunks


def splits_to_export(dataset: Dataset, options: ExportSettings) -> dict[str, Split]:
    """The chosen splits by their names in the export. A selection gets its split's name, as trainers expect."""
    if not options.split:
        return {name: Split(dataset, name) for name, table in dataset.manifest.splits.items() if table.rows}
    chosen: dict[str, Split] = {}
    for given in as_list(options.split):
        new_name, _, name = given.rpartition("=")
        split = Split(dataset, name)
        new_name = new_name or split.stored_name
        require(re.match(PLAIN_NAME, new_name), f"--split {given}: {new_name!r} cannot be a file's name.")
        require(
            new_name not in chosen, f"Two splits would be written as {new_name!r}. Name one, as in --split val={name}."
        )
        if not len(split):
            raise DataError(f"The split {name} of {dataset.folder.url} has no rows.")
        chosen[new_name] = split
    return chosen


def _refuse_a_leak(splits: dict[str, Split]) -> None:
    held_out = ("val", "valid", "validation", "dev", "test")
    for name in splits if "train" in splits else ():
        if name.lower() in held_out and (count := count_shared(splits["train"], splits[name])):
            raise DataError(
                f"{count:,} rows would be in both train and {name}. Make a selection without them, as with `select "
                f'--where "not {splits[name].name}"`, and export that as train.'
            )


def lay_out(dataset: Dataset, options: ExportSettings) -> ExportLayout:
    """Plan an export's files. Raises if the format cannot hold the dataset."""
    splits = splits_to_export(dataset, options)
    _refuse_a_leak(splits)
    if options.format == "parquet":
        from shardmill.jobs.export.parquet import ParquetFiles  # pyarrow is slow to import

        return ParquetFiles(dataset, splits, options).lay_out()
    if options.format == "jsonl":
        from shardmill.jobs.export.jsonl import JsonLinesFiles

        return JsonLinesFiles(dataset, splits, options).lay_out()
    if options.format == "npz":
        require(len(splits) == 1, "npz holds one split.")
        [split] = splits.values()
        index = TarIndex(dataset)
        file = OutputFile(npz.NAME, 64 * len(split), partial(npz.write_offset_index, index, split))
        lacking = 0 if dataset.manifest.fields.get("jpg") == len(index) else npz.count_without_a_jpeg(index, split)
        return ExportLayout(
            [file], remarks=[f"Left out, since they have no .jpg: {lacking:,} samples."] * bool(lacking)
        )
    dataset.expect("sft" if options.format == "steps" else "tokens")
    if options.shuffle is not None:
        dataset.need_boundaries("--shuffle")
    streams = [Stream(split, name, options.shuffle) for name, split in splits.items()]
    formats = {"freqtok": _freqtok, "npy": _npy, "megatron": _megatron, "int32": _int32, "llmc": _llmc, "steps": _steps}
    return formats[options.format](dataset, streams, options)


def _need_ids_below(dataset: Dataset, limit: int, format_: str) -> None:
    if (largest := dataset.vocabulary.id_limit - 1) >= limit:
        raise DataError(
            f"{dataset.folder.url} can hold ids up to {largest:,}, and {format_} only those below {limit:,}."
        )


def _freqtok(dataset: Dataset, streams: list[Stream], _: ExportSettings) -> ExportLayout:
    size = dataset.vocabulary.size
    _need_ids_below(dataset, size, "freqtok, for this tokenizer,")
    outputs = []
    for stream in streams:
        head = freqtok.header(stream.tokens, size)
        outputs.append(_stream_file(f"{stream.split}.bin", head, stream, freqtok.id_type(size)))
    return ExportLayout(outputs)


def _npy(dataset: Dataset, streams: list[Stream], _: ExportSettings) -> ExportLayout:
    dtype, outputs = dataset.vocabulary.dtype, []
    for stream in streams:
        head = npy_header(np.dtype(dtype), stream.tokens)
        outputs.append(_stream_file(f"{stream.split}.npy", head, stream, dtype))
    return ExportLayout(outputs)


def _megatron(dataset: Dataset, streams: list[Stream], _: ExportSettings) -> ExportLayout:
    dataset.need_boundaries("megatron")
    _need_ids_below(dataset, 2**31, "megatron")
    dtype, outputs = megatron.id_type(dataset.vocabulary.id_limit), []
    for stream in streams:
        count = len(stream.documents)
        outputs.append(_stream_file(f"{stream.split}.bin", b"", stream, dtype))
        outputs.append(
            _file_of_blocks(
                f"{stream.split}.idx", 20 * count, megatron.index_blocks, count, dtype, stream.length_blocks
            )
        )
    return ExportLayout(outputs)


def _need_train_and_val(dataset: Dataset, streams: list[Stream], format_: str) -> None:
    if (names := {stream.split for stream in streams}) not in ({"train"}, {"train", "val"}, {"train", "validation"}):
        raise DataError(
            f"{format_} holds a train and a val split, and {dataset.folder.url} has {listing(sorted(names))}."
        )


def _int32(dataset: Dataset, streams: list[Stream], options: ExportSettings) -> ExportLayout:
    _need_train_and_val(dataset, streams, "int32")
    vocab_size = options.vocab_size or dataset.vocabulary.id_limit
    _need_ids_below(dataset, min(vocab_size, 2**31), "this int32 export")
    window = (options.context_length or 0) + 1  # whole windows in each shard, since none may cross into the next
    shard_tokens = max(options.shard_tokens // window, 1) * window
    outputs, entries = [], {}
    for stream in streams:
        if stream.tokens < window:
            raise DataError(f"The {stream.split} split has {stream.tokens:,} tokens: no complete window of {window:,}.")
        starts = list(range(0, stream.tokens - window + 1, shard_tokens))
        counts = np.diff([*starts, stream.tokens]).tolist()
        names = [f"{stream.split}-{number:05d}.bin" for number in range(len(starts))]
        entries["train" if stream.split == "train" else "validation"] = list(zip(names, counts, strict=True))
        for name, point, count in zip(names, stream.points(starts), counts, strict=True):
            outputs.append(_ids_file(name, b"", stream, "<i4", point, count, hashed=True))

    def describe(hashes: dict[str, str]) -> dict[str, bytes]:
        settings: dict[str, Any] = {"vocab_size": vocab_size}
        if options.context_length:
            settings["context_length"] = options.context_length
        for split, files in entries.items():
            settings[split] = [{"path": name, "tokens": count, "sha256": hashes[name]} for name, count in files]
        manifest, vocabulary = dataset.manifest, dataset.vocabulary
        preparation = {"fingerprint": manifest.fingerprint, "options": manifest.options, "shuffle": options.shuffle}
        if options.split:
            preparation["splits"] = {stream.split: stream.rows.name for stream in streams}
        return int32.description_files(
            settings, preparation | {"tokenizer": vocabulary.name, "tokenizer_identity": vocabulary.identity}
        )

    return ExportLayout(outputs, sharded=len(outputs) > len(streams), describe=describe)


def _llmc(dataset: Dataset, streams: list[Stream], options: ExportSettings) -> ExportLayout:
    require(options.name is None or re.match(PLAIN_NAME, options.name), "--name must be a plain file name.")
    _need_train_and_val(dataset, streams, "llmc")
    bos, eos = (dataset.manifest.options.get(name) for name in ("bos_id", "eos_id"))
    if not dataset.manifest.boundaries or (bos is None and eos is None):
        raise DataError(f"llmc has a delimiter before each document, and {dataset.folder.url} has no known BOS or EOS.")
    dtype = dataset.vocabulary.dtype
    # With no BOS, moving the last EOS to the front puts one before each document instead of after it.
    opening = np.array([eos] if bos is None else [], dtype)
    prefix = options.name or os.path.basename(dataset.folder.url)
    outputs: list[OutputFile] = []
    for stream in sorted(streams, key=lambda stream: stream.split == "train"):
        split = "train" if stream.split == "train" else "val"
        cuts = list(ranges(0, stream.tokens, options.shard_tokens))
        points = stream.points([max(low - len(opening), 0) for low, _ in cuts])
        for (low, high), point in zip(cuts, points, strict=True):
            head, count = llmc.header(high - low, dtype), high - low
            if low == 0:
                head += opening.tobytes()
                count -= len(opening)
            outputs.append(_ids_file(f"{prefix}_{split}_{len(outputs):06d}.bin", head, stream, dtype, point, count))
    return ExportLayout(outputs, sharded=len(outputs) > len(streams))


def _steps(dataset: Dataset, streams: list[Stream], options: ExportSettings) -> ExportLayout:
    _need_ids_below(dataset, 1 << 16, "steps")
    width = options.context_length or int(dataset.manifest.options["max_length"])
    outputs = []
    for stream in streams:
        for name in steps.ARRAYS:
            size = len(stream.documents) * (2 * width if name == "ids" else 8)
            outputs.append(_file_of_blocks(f"{stream.split}_{name}.npy", size, _steps_array, stream, name, width))
    special = json.dumps(dataset.vocabulary.special_tokens, indent=1).encode() + b"\n"
    return ExportLayout(outputs, describe=lambda _: {steps.SPECIAL_TOKENS: special})


def _steps_array(stream: Stream, name: str, width: int) -> Blocks:
    """One array of `steps`: each example's ids padded to `width`, or where its trained tokens start, or end."""
    yield npy_header(np.dtype(("<u2", (width,)) if name == "ids" else "<i8"), len(stream.documents))
    for row, start, stop in _trained_ranges(stream, width):
        if name == "ids":
            padded = np.full(width, stream.dataset.vocabulary.pad_id, "<u2")
            padded[:stop] = stream.documents[row][:stop]
            yield padded
        else:
            yield (stop if name == "len" else start).to_bytes(8, "little")


def _trained_ranges(stream: Stream, width: int) -> Iterator[tuple[int, int, int]]:
    masks = stream.rows.ragged("mask")

    def refusal(row: int, why: str) -> DataError:
        place = stream.dataset.provenance.describe(stream.rows.stored, stream.rows.stored_row(row))
        return DataError(f"The example from {place} {why}.")

    for rows in stream.row_blocks():
        for row in rows.tolist():
            if (trained := steps.trained_range(masks[row])) is None:
                why = "trains on several answers, and steps has one mask_start. Prepare it with --train-on last"
                raise refusal(row, why)
            start, stop = trained
            if stop > width:
                raise refusal(row, f"has {stop:,} tokens, more than {width:,}")
            yield row, start, stop
