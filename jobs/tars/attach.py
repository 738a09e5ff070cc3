"""Attaching a bank to an index: what `bank` and `embed` share."""

import re

import msgspec
import numpy as np

from shardmill.formats.arrays import Array
from shardmill.formats.dataset import Dataset
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, require
from shardmill.formats.manifest import PLAIN_NAME, Bank, Ledger
from shardmill.formats.storage import Location
from shardmill.formats.table import INT64, Field, Schema, Table, write_shards, write_table
from shardmill.formats.tars import KEYS, NONE, TarIndex
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request

LINKS: Schema = {"sample": INT64, "member": INT64}
_ROWS: Schema = {"row": INT64}


def vector_schema(dtype: str, width: int) -> Schema:
    return {"vector": Field(np.dtype("<u2" if dtype == "bfloat16" else dtype).str, width), **KEYS}


def bank_job(name: str) -> str:
    """Each bank's unfinished work is its own."""
    require(re.match(PLAIN_NAME, name), f"{name!r} cannot be a bank's name.")
    return f"bank-{hash_json(name)[:16]}"


def open_index(build: Build, root: Location | None) -> TarIndex:
    dataset = (build.existing or Dataset.open(build.folder.url)).expect("tars")
    if damage := dataset.damage(dataset.manifest.own_tables()):
        raise DataError(f"{damage} Run `index` again to mend it.")
    return TarIndex(dataset, root)


def begin_bank(build: Build, index: TarIndex, command: str, name: str, settings: object) -> bool:
    """False if the same command has already made this bank."""
    identity = [index.dataset.manifest.fingerprint, settings]
    build.name(Request(title=f"{command} --name {name}", kind="tars", identity=identity))
    if (bank := index.dataset.manifest.banks.get(name)) and not build.mode.overwrite:
        if bank.request != build.request.digest:
            raise DataError(
                f"{build.folder.url} already has another bank named {name!r}. Pass --overwrite to replace it."
            )
        if not (damage := index.dataset.damage(bank.tables())):
            return build.already_done()
        build.warn(f"{damage} The bank is being made again.")
    build.expect_work(always=True)
    return True


def attach(
    build: Build,
    index: TarIndex,
    name: str,
    vectors: Table,
    links: dict[str, Array],
    dtype: str,
    made_from: str,
    ledger: Ledger,
) -> None:
    """`links` gives each vector's sample and image member, or NONE."""
    ledger.check(vectors.rows)
    has_image, matched = np.flatnonzero(links["member"] != NONE), links["sample"][links["sample"] != NONE]
    rows = np.full(index.table.table.counts["members"], NONE, np.int64)
    rows[links["member"][has_image]] = has_image
    if (clashes := has_image[rows[links["member"][has_image]] != has_image]).size:
        keys = index.dataset.read(vectors).ragged("keys")
        first, second = (
            keys[int(row)].tobytes().decode(errors="replace") for row in (clashes[0], rows[links["member"][clashes[0]]])
        )
        raise DataError(f"The bank's keys {first!r} and {second!r} are duplicates: they name one image.")
    bank = Bank(
        dtype=dtype,
        vectors=vectors,
        links=write_table(build.folder, LINKS, write_shards(build.folder, LINKS, links)),
        rows=write_table(build.folder, _ROWS, write_shards(build.folder, _ROWS, {"row": rows})),
        matched=len(matched),
        samples_with_vector=int(np.count_nonzero(np.bincount(matched))),
        made_from=made_from,
        ledger=ledger,
        request=build.request.digest,
    )
    manifest = index.dataset.manifest
    build.commit(
        msgspec.structs.replace(manifest, banks={**manifest.banks, name: bank}),
        keep_existing=name not in manifest.banks,
    )
