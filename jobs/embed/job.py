"""`embed`: a bank computed by a model.

In each unit one thread reads the images in order, several decode and prepare them, and the worker's own feeds the
model. The first two stay a few batches ahead.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.base.errors import DataError, listing
from shardmill.base.extras import require_extra
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Bank
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.images.choice import IF_NO_IMAGE, ImageChoice
from shardmill.formats.images.decoding import BadImage, Decoding
from shardmill.formats.images.settings import ImageSettings, record_of_bank, settings_of_bank
from shardmill.formats.table import Schema
from shardmill.formats.table.digest import hash_json
from shardmill.formats.tars.index import NONE
from shardmill.jobs.attach.attaching import PendingAttachment, claim, dataset_to_attach_to
from shardmill.jobs.attach.bank_links import LINKS, commit_bank, vector_schema
from shardmill.jobs.attach.columns import compute_tables, plan_reading
from shardmill.jobs.attach.processor import BatchProcessor, Result
from shardmill.jobs.embed.encoder import Encoder, Inputs
from shardmill.jobs.embed.version_2 import settings_in_version_2
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.models.pretrained import helper_threads
from shardmill.jobs.options import EmbedOptions, VectorType
from shardmill.jobs.stored.samples import SampleReader, SampleRows, name_samples

T = TypeVar("T")
_UNIT_SAMPLES = 2048
_BATCHES_AHEAD = 3
_NO_IMAGE, _UNREADABLE = "no image", "unreadable image"


def _prefetched(
    contents: Iterator[bytes], count: int, prepare: Callable[[bytes], T], threads: int, ahead: int
) -> Generator[T]:
    """Prepare `count` images on threads, up to `ahead` of them in advance, and give them in order."""

    def read_one() -> Future[T]:
        return decoders.submit(prepare, next(contents))

    reader, decoders = ThreadPoolExecutor(1), ThreadPoolExecutor(threads)
    try:
        pending = deque(reader.submit(read_one) for _ in range(min(ahead, count)))
        for begun in range(ahead, ahead + count):
            if begun < count:
                pending.append(reader.submit(read_one))
            yield pending.popleft().result().result()
    finally:
        reader.shutdown(cancel_futures=True)
        decoders.shutdown(cancel_futures=True)


@dataclass(kw_only=True)
class _Embed(BatchProcessor):
    """Gives a bank's tables `vectors` and `links`, with a row for each sample whose image can be read."""

    needs_gpu = True

    choice: ImageChoice
    encoder: Encoder
    decoding: Decoding
    dtype: VectorType
    batch_size: int
    decoders: int | None

    def tables(self) -> dict[str, Schema]:
        return {"vectors": vector_schema(self.dtype, len(self.encoder.trial_vector)), "links": LINKS}

    def settings(self) -> object:
        return [self.choice.fields, self.batch_size, importlib.metadata.version("torch")]

    def __call__(self, rows: SampleRows) -> Result:
        images = self.choice.members(rows.numbers)
        vectors, has_vector = self._embed(rows, images)
        if not np.isfinite(vectors).all():
            raise DataError(
                f"{self.encoder.name} gives NaN or infinity for some of the samples {rows.start:,} to {rows.stop:,}. "
                "If half precision is the cause, pass --precision float32 and --dtype float32."
            )
        keys, lengths = pack_bytes(list(compress(rows.keys, has_vector)))
        return Result(
            tables={
                "vectors": {"vector": vectors, "keys": keys, "key_ends": lengths},
                "links": {"sample": rows.numbers[has_vector], "member": images[has_vector]},
            },
            findings={
                _NO_IMAGE: Finding.of(rows.numbers[images == NONE]),
                _UNREADABLE: Finding.of(rows.numbers[(images != NONE) & ~has_vector]),
            },
        )

    def _embed(self, rows: SampleRows, images: Array) -> tuple[Array, Array]:
        """The vectors of the images that can be read, and for each sample whether it has one."""
        places, contents = np.flatnonzero(images != NONE), (member.data for member in rows.read(images=images))
        threads = self.decoders or helper_threads(self.encoder.is_on_a_gpu)
        ahead = max(_BATCHES_AHEAD * self.batch_size, 2 * threads)
        has_vector, batch, started = np.zeros(len(rows), bool), [], []
        with contextlib.closing(_prefetched(contents, len(places), self._prepare, threads, ahead)) as prepared:
            for place, inputs in zip(places, prepared, strict=True):
                if inputs is not None:
                    has_vector[place] = True
                    batch.append(inputs)
                if len(batch) == self.batch_size or place == places[-1]:
                    started += self.encoder.start(batch)
                    batch = []
                    heartbeat.beat()
        vectors = self.encoder.collect(started).astype(self.dtype) if started else np.empty(0)
        return vectors, has_vector

    def _prepare(self, data: bytes) -> Inputs | None:
        try:
            image = self.decoding.decode(data)
        except BadImage:
            return None
        return self.encoder.prepare(image)


def embed_images(build: Build, options: EmbedOptions) -> None:
    require_extra("torch", "torch", "embed")
    reader = SampleReader(dataset_to_attach_to(build, "tars"), "train", options.root, _UNIT_SAMPLES)
    pending, encoder, settings = _resolve_command(build, reader.dataset, options)
    if encoder.is_as_version_2:
        build.outcome.remarks.append(
            f"The bank {options.name!r} is from an earlier release, and keeps its settings: {settings.flags}, and the "
            "first token of a model without a pooler. --overwrite computes it with today's."
        )
    if not claim([pending]):
        return
    index, before = reader.index, pending.previous
    choice, ledger = ImageChoice.of(index, settings.image_field), before.ledger if before else Ledger()
    samples = len(index) - ledger.read
    if build.options.dry_run:
        units, plan = plan_reading([(reader, reader.units(ledger.read))])
        output_bytes = samples * encoder.trial_vector.astype(options.dtype).nbytes
        estimate = {"engine": encoder.name, "estimated_samples": samples, "estimated_output_bytes": output_bytes}
        return build.planned(units, plan | estimate)

    processor = _Embed(
        choice=choice,
        encoder=encoder,
        decoding=settings.decoding,
        dtype=options.dtype,
        batch_size=options.batch_size,
        decoders=options.decoders,
    )
    previous = {"vectors": before.vectors, "links": before.links} if before else {}
    tables, findings = compute_tables(build, "embed", processor, reader, pending.options, ledger.read, previous)
    dropped = {reason: finding.count for reason, finding in findings.items()}
    ledger += Ledger(read=samples, written=samples - sum(dropped.values()), dropped=dropped)
    if not ledger.written:
        fields = listing(list(index.dataset.manifest.fields))
        raise DataError(f"{build.folder.url} has no readable image among the fields {fields}. {IF_NO_IMAGE}")
    commit_bank(
        pending,
        index,
        tables["vectors"],
        tables["links"],
        dtype=options.dtype,
        made_from=f"{encoder} {settings.flags}",
        ledger=ledger,
        embedding=record_of_bank(str(encoder), settings),
    )
    if unreadable := findings[_UNREADABLE]:
        build.outcome.remarks.append(
            f"Images that could not be read, and have no vector: {name_samples(index, unreadable)}. "
            "`annotate --images` marks each of them."
        )


def _resolve_command(
    build: Build, dataset: Dataset, options: EmbedOptions
) -> tuple[PendingAttachment[Bank], Encoder, ImageSettings]:
    """Flags that are left out mean what the bank of that name was made with, or else today's defaults."""
    encoder = Encoder.pinned(os.fspath(options.model), options.trust_remote_code, options.precision)
    bank = None if build.options.overwrite else dataset.manifest.banks.get(options.name)
    earlier = bank and not bank.options and settings_in_version_2(bank, dataset, encoder, options)
    settings = earlier or (bank and settings_of_bank(bank)) or ImageSettings()
    settings = settings.with_arguments(options.upright, options.background, options.image_field)
    encoder.is_as_version_2 = bool(earlier or (bank and bank.options.get("as_version_2")))
    shaping = options.shaping() | {
        "model": encoder.name,
        "weights": hash_json(encoder.version),
        "upright": settings.upright,
        "background": settings.colour,
        "image_field": settings.image_field,
        "as_version_2": encoder.is_as_version_2,
    }
    confirmed = shaping if earlier else None
    pending = PendingAttachment(build, dataset, options.name, Bank, "embed", shaping, earlier_options=confirmed)
    if bank and not bank.options and not earlier:
        pending.refuse("was made with another model or other options")
    return pending, encoder, settings
