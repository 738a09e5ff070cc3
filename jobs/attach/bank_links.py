"""The last stages of `bank` and `embed`: inverting the links from vectors to images, and committing the bank.

Both jobs know each vector's sample and image member. A loader also needs each member's vector. The vectors may be in
any order, and are too many for one process, so the links are shuffled into the order of the samples.
"""

from functools import partial
from typing import Any

import numpy as np

from shardmill.base.errors import DataError
from shardmill.formats.dataset.attachments import Bank
from shardmill.formats.table import INT64, Field, Schema, Table, TableReader, write_shards, write_table
from shardmill.formats.tars.index import KEYS, NONE, TarIndex
from shardmill.jobs.attach.attaching import PendingAttachment
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import ByPosition, Partition, RowRange, Shuffled, row_ranges, shuffle
from shardmill.jobs.frame.stage import Receipt, shards_in

LINKS: Schema = {"sample": INT64, "member": INT64}  # each vector's sample and image member, or NONE
_ROWS: Schema = {"row": INT64}
_LINK = np.dtype([("sample", "<i8"), ("member", "<i8"), ("row", "<i8")])


def vector_schema(dtype: str, width: int) -> Schema:
    """The columns of a bank's table of vectors. NumPy has no bfloat16, so that is stored as uint16."""
    return {"vector": Field(np.dtype("<u2" if dtype == "bfloat16" else dtype).str, width), **KEYS}


def _sort_links(table: TableReader, by_sample: ByPosition, unit: RowRange) -> Receipt:
    """Runs on a worker: sends some vectors' links to their samples, and lists the vectors that have an image."""
    folder = table.folder
    samples, members = (table.column(name).fetch(unit.start, unit.stop) for name in ("sample", "member"))
    links = by_sample.records(sample=samples, member=members, row=np.arange(unit.start, unit.stop))
    return Receipt(
        {
            "runs": by_sample.write_run(folder, links[links["sample"] != NONE]),
            "with image": write_shards(folder, _ROWS, {"row": links["row"][links["member"] != NONE]}),
        }
    )


def _write_rows(
    index: TarIndex, sent: Shuffled, by_sample: ByPosition, are_of_samples: bool, unit: Partition
) -> Receipt:
    """Runs on a worker: writes the bank row of each member of a partition of samples, or NONE.

    `are_of_samples` says that each vector stands for its whole sample, whichever image it came from.
    """
    start, stop = by_sample.rows_of(unit.number)
    links = sent.read(unit)
    has_vector = np.zeros(stop - start, bool)
    has_vector[links["sample"] - start] = True

    offsets = index.members.offsets(start, stop)
    members = links["member"]
    if are_of_samples:
        members = index.image_members_between(start, stop)[links["sample"] - start]
    first_members = offsets[links["sample"] - start]  # these stand for the samples that have no image
    members = np.where(members == NONE, first_members, members)
    rows, places = np.full(offsets[-1] - offsets[0], NONE), members - offsets[0]
    rows[places] = links["row"]
    clash = []  # two vectors that name one image
    overwritten = np.flatnonzero(rows[places] != links["row"])
    if len(overwritten):
        clash = [int(links["row"][overwritten[0]]), int(rows[places[overwritten[0]]])]
    facts = {"without vector": Finding.of(start + np.flatnonzero(~has_vector)), "clash": clash}
    return Receipt({"rows": write_shards(sent.folder, _ROWS, {"row": rows})}, facts=facts)


def commit_bank(
    pending: PendingAttachment[Bank], index: TarIndex, vectors: Table, links: Table, **fields: Any
) -> Finding:
    """Commit a bank with those `fields` of `Bank` that its links do not give. Gives the samples that have no vector."""
    build, folder = pending.build, pending.build.folder
    fields["ledger"].check(vectors.rows)
    by_sample = ByPosition.fitting(_LINK, len(index), values_in_all=index.table.table.counts["members"])
    sort = partial(_sort_links, TableReader(folder, links), by_sample)
    units = row_ranges(links.rows, _LINK.itemsize)
    receipts = list(build.receipts("sort links", sort, units, [links, by_sample.identity]))
    with_image = write_table(folder, _ROWS, shards_in(receipts, "with image"))
    shuffled = shuffle(build, "links", by_sample, receipts)

    are_of_samples = "embedding" in fields
    write = partial(_write_rows, index, shuffled, by_sample, are_of_samples)
    settings = [shuffled.identity, index.table.table, are_of_samples]
    written = list(build.receipts("write rows", write, shuffled.units(), settings))
    if clashes := [receipt.facts["clash"] for receipt in written if receipt.facts["clash"]]:
        keys = index.dataset.read(vectors).ragged("keys")
        first, second = (keys[row].tobytes().decode(errors="replace") for row in sorted(clashes[0]))
        raise DataError(f"The bank's keys {first!r} and {second!r} are duplicates: they name one image.")

    without_vector = Finding.among(written, "without vector")
    all_have_images = with_image.rows == vectors.rows
    bank = Bank(
        vectors=vectors,
        links=links,
        rows=write_table(folder, _ROWS, shards_in(written, "rows")),
        with_image=None if all_have_images else with_image,
        all_have_images=all_have_images,
        matched=shuffled.count,
        samples_with_vector=len(index) - without_vector.count,
        **fields,
        **pending.record,
    )
    pending.commit(bank)
    return without_vector
