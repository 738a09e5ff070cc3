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
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from shardmill.base.arrays import Array, pack_bytes
from shardmill.base.errors import DataError, listing, require
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset.attachments import Bank
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.images.choice import ANY, IF_NO_IMAGE, ImageChoice
from shardmill.formats.images.decoding import WHITE, BadImage, Decoding
from shardmill.formats.images.settings import ImageSettings, record_of_bank, settings_of_bank
from shardmill.formats.table import TableBuilder, write_shards
from shardmill.formats.tars.index import NONE, TarIndex
from shardmill.jobs.attach.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.attach.bank_links import LINKS, LinkedVectors, attach, vector_schema
from shardmill.jobs.embed.encoder import Encoder, Inputs
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.options import EmbedOptions, VectorType
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.stored.samples import SampleRange, name_samples, sample_ranges

T = TypeVar("T")
_UNIT_SAMPLES = 2048
_BATCHES_AHEAD = 3
_MOST_DECODERS = 16
_UNREADABLE = "unreadable image"


def _prepared_ahead(
    contents: Iterator[bytes], count: int, prepare: Callable[[bytes], T], threads: int, ahead: int
) -> Generator[T]:
    """In order. The reader's future gives the decoder's, which gives the image."""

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
class EmbedWork:
    index: TarIndex
    choice: ImageChoice
    encoder: Encoder
    decoding: Decoding
    dtype: VectorType
    batch_size: int
    decoders: int | None

    def __call__(self, unit: SampleRange) -> Receipt:
        width, samples = len(self.encoder.trial_vector), unit.stop - unit.start
        images = self.choice.members_between(unit.start, unit.stop)
        rows, members = unit.start + np.flatnonzero(images != NONE), images[images != NONE]
        vectors, readable = self._embed(rows, members)
        dropped = {"no image": samples - len(rows), _UNREADABLE: int((~readable).sum())}
        receipt = Receipt(
            ledger=Ledger(read=samples, written=len(vectors), dropped=dropped),
            facts={"width": width, _UNREADABLE: Finding.of(rows[~readable])},
        )
        if not np.isfinite(vectors).all():
            raise DataError(
                f"{self.encoder.name} gives NaN or infinity for some of the {unit}. If half precision is the cause, "
                "pass --precision float32 and --dtype float32."
            )
        keys, lengths = pack_bytes([self.index.keys[row].tobytes() for row in rows[readable].tolist()])
        folder, columns = self.index.dataset.folder, {"vector": vectors, "keys": keys, "key_ends": lengths}
        receipt.shards = {
            "vectors": write_shards(folder, vector_schema(self.dtype, width), columns),
            "links": write_shards(folder, LINKS, {"sample": rows[readable], "member": members[readable]}),
        }
        return receipt

    def _embed(self, rows: Array, members: Array) -> tuple[Array, Array]:
        """The vectors, and which of the images have one."""
        contents = self.index.read_in_order(rows, members)
        threads = self.decoders or self._usual_decoders()
        ahead = max(_BATCHES_AHEAD * self.batch_size, 2 * threads)
        readable, batch, started = np.zeros(len(rows), bool), [], []
        with contextlib.closing(_prepared_ahead(contents, len(rows), self._prepare, threads, ahead)) as prepared:
            for place, inputs in enumerate(prepared):
                if inputs is not None:
                    readable[place] = True
                    batch.append(inputs)
                if len(batch) == self.batch_size or place == len(rows) - 1:
                    started += self.encoder.start(batch)
                    batch = []
                    heartbeat.beat()
        vectors = self.encoder.collect(started).astype(self.dtype) if started else np.empty(0)
        return vectors, readable

    def _prepare(self, data: bytes) -> Inputs | None:
        try:
            image = self.decoding.decode(data)
        except BadImage:
            return None
        return self.encoder.prepare(image)

    def _usual_decoders(self) -> int:
        """Without a GPU, each core has a worker of its own."""
        return min(len(os.sched_getaffinity(0)), _MOST_DECODERS) if self.encoder.is_on_a_gpu else 1


def embed_images(build: Build, options: EmbedOptions) -> None:
    require(importlib.util.find_spec("torch"), "embed needs PyTorch. Install shardmill's `torch` extra.")
    index = TarIndex(dataset_to_attach_to(build, "tars"), options.root)
    encoder = Encoder.pinned(os.fspath(options.model), options.trust_remote_code, options.precision)
    attaching, encoder, settings = _command_meant(build, index, options, encoder)
    if encoder.is_as_version_2:
        build.outcome.remarks.append(
            f"The bank {options.name!r} is from an earlier release, and keeps its settings: {settings.flags}, and the "
            "first token of a model without a pooler. --overwrite computes it with today's."
        )
    if not attaching.claim():
        return build.already_done()
    choice = ImageChoice.of(index, settings.image_field)
    build.expect_work(always=True)
    before: Bank | None = attaching.outgrown
    ledger = before.ledger if before else Ledger()
    units = [unit for unit in sample_ranges(index, _UNIT_SAMPLES) if unit.start >= ledger.read]
    if build.mode.dry_run:
        return build.planned(len(units), _estimate(index, encoder, options.dtype, len(index) - ledger.read))

    work = EmbedWork(
        index=index,
        choice=choice,
        encoder=encoder,
        decoding=settings.decoding,
        dtype=options.dtype,
        batch_size=options.batch_size,
        decoders=options.decoders,
    )
    identity = [attaching.in_full, choice.fields, importlib.metadata.version("torch")]
    vectors = TableBuilder(build.folder, before.vectors.columns, before.vectors) if before else None
    links = TableBuilder(build.folder, LINKS, before.links if before else None)
    unreadable = Finding()
    for receipt in build.receipts("embed", work, units, identity, gpu=True):
        ledger += receipt.ledger
        unreadable += Finding.among([receipt], _UNREADABLE)
        vectors = vectors or TableBuilder(build.folder, vector_schema(options.dtype, receipt.facts["width"]))
        vectors.add(receipt.shards["vectors"])
        links.add(receipt.shards["links"])
    if vectors is None or not ledger.written:
        fields = listing(list(index.dataset.manifest.fields))
        raise DataError(f"{build.folder.url} has no readable image among the fields {fields}. {IF_NO_IMAGE}")
    linked = LinkedVectors(
        vectors=vectors.write(),
        links=links.write(),
        dtype=options.dtype,
        made_from=f"{encoder} {settings.flags}",
        ledger=ledger,
        embedding=record_of_bank(str(encoder), settings),
    )
    attach(attaching, index, linked)
    if unreadable:
        build.outcome.remarks.append(
            f"Images that could not be read, and have no vector: {name_samples(index, unreadable)}. "
            "`annotate --images` marks each of them."
        )


def _command_meant(
    build: Build, index: TarIndex, options: EmbedOptions, encoder: Encoder
) -> tuple[Attaching, Encoder, ImageSettings]:
    """Flags that are left out mean what the bank of that name was made with, or else today's defaults."""

    def command(encoder: Encoder, defaults: ImageSettings) -> tuple[Attaching, Encoder, ImageSettings]:
        settings = defaults.but(options.upright, options.background, options.image_field)
        first, later = [encoder.name, encoder.version, options.dtype], _later_options(encoder, settings)
        attaching = Attaching(
            build=build,
            dataset=index.dataset,
            name=options.name,
            kind=Bank,
            title=f"embed --name {options.name}",
            command=[*first, *later],  # a bank may grow with another batch size
            in_full=["embed", index.dataset.manifest.fingerprint, *first, options.batch_size, *later],
        )
        return attaching, encoder, settings

    bank = index.dataset.manifest.banks.get(options.name)
    if bank is None or build.mode.overwrite:
        return command(encoder, ImageSettings())
    recorded = settings_of_bank(bank)
    # Of an earlier bank only the hash of its command tells. Any other colour is among the flags, if they are the same.
    possible = [
        ImageSettings(upright=upright, background=colour, image_field=ANY)
        for upright, colour in product((False, True), (None, WHITE))
    ]
    for defaults in [recorded] if recorded else possible:
        attaching, *_ = earlier = command(replace(encoder, is_as_version_2=True), defaults)
        if bank.command == attaching.hashes["command"] or bank.request == attaching.hashes["request"]:
            return earlier
    return command(encoder, recorded or ImageSettings())


def _later_options(encoder: Encoder, settings: ImageSettings) -> list[object]:
    """Stored banks hold a hash of their command, so these join it only where they differ from the first release's."""
    later = {
        "unmasked": encoder.is_unmasked,
        "upright": settings.upright,
        "background": settings.background,
        "precision": None if encoder.precision == "auto" else encoder.precision,
        "image_field": None if settings.image_field == ANY else [settings.image_field],
        "revision": None if encoder.is_as_version_2 else 2,
    }
    return [[name, value] for name, value in later.items() if value]


def _estimate(index: TarIndex, encoder: Encoder, dtype: VectorType, samples: int) -> dict[str, Any]:
    tars = map(index.tar, range(len(index.table.shards)))
    vector_bytes = encoder.trial_vector.astype(dtype).nbytes
    plan = {"engine": encoder.name, "estimated_samples": samples, "estimated_output_bytes": samples * vector_bytes}
    return describe_sources({tar.url: tar.size for tar in tars}) | plan
