"""Garbage collection: deleting the files of a dataset that neither its manifest nor an unfinished job needs.

A collection that is killed can be done again, since the job's plan, which shows that one is due, is deleted last.
"""

import os
import re
from dataclasses import dataclass

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.intents import Handshake
from shardmill.formats.dataset.work import LOCK, JobFiles
from shardmill.formats.table import PlainName
from shardmill.storage.array_files import ARRAYS, SUBFOLDERS, StoredArrays, hash_in
from shardmill.storage.folder import WORK, Folder

_TOKENIZER_NOTE = re.compile(rf"{re.escape(WORK)}/(tokenizer-[0-9a-f]{{16}})\.files")


@dataclass(frozen=True)
class Inventory:
    """The files in a dataset's folder at one moment. Only these are collected, so a later run loses none."""

    arrays: StoredArrays
    work: list[str]

    @classmethod
    def of(cls, folder: Folder) -> "Inventory":
        return cls(StoredArrays(folder), [name for name in folder.sizes(WORK) if name != LOCK])


def collect_garbage(dataset: Dataset, inventory: Inventory, spared_jobs: list[JobFiles], handshake: Handshake) -> None:
    """Delete the arrays and tokenizers that the dataset and the spared jobs do not need. `remove_work` comes next."""
    folder = dataset.folder
    tokenizers = _noted_tokenizers(folder, inventory)
    noted = {name for files in tokenizers.values() for name in files}
    of_jobs = set().union(*(job.array_hashes() for job in spared_jobs))
    garbage = {name for name in _unneeded(dataset, inventory.arrays, noted) if hash_in(name) not in of_jobs}

    garbage -= handshake.announce_deletion(sorted(garbage))
    if garbage and not folder.is_local:
        current = Dataset.open(folder.url)  # a run that was not seen to be committing may have finished doing so
        if current.manifest != dataset.manifest:
            garbage &= _unneeded(current, inventory.arrays, noted)
    handshake.delete(sorted(garbage))
    for subfolder in folder.subfolders(ARRAYS) if folder.is_local else ():
        if subfolder in SUBFOLDERS:
            folder.remove_if_empty(subfolder)
    for subfolder in tokenizers:
        folder.remove_if_empty(subfolder)


def remove_work(folder: Folder, inventory: Inventory, spared_jobs: list[JobFiles]) -> None:
    """Delete the receipts, plans and notes of every job but the spared ones."""
    done = [name for name in inventory.work if not any(job.owns(name) for job in spared_jobs)]
    folder.remove(name for name in done if not name.endswith(".plan"))
    folder.remove(name for name in done if name.endswith(".plan"))


def _unneeded(dataset: Dataset, arrays: StoredArrays, tokenizer_files: set[str]) -> set[str]:
    """Those of these files that a manifest neither leads to, nor keeps for open loaders."""
    manifest = dataset.manifest
    unneeded = tokenizer_files.difference(name for name, _ in dataset.tokenizer_files())
    try:
        unlisted = arrays.other_than(name for table in manifest.tables() for name, _ in dataset.read(table).files())
    except DataError:  # a table's list is lost, so any array could be that table's, and it may yet be restored
        return unneeded
    kept_for_loaders = {*manifest.superseded, *manifest.outgrown}
    return unneeded.union(name for name in unlisted if hash_in(name) not in kept_for_loaders)


def _noted_tokenizers(folder: Folder, inventory: Inventory) -> dict[str, list[str]]:
    """Each tokenizer folder that a job has noted as shardmill's own, with its files."""
    tokenizers = {}
    for note in filter(None, map(_TOKENIZER_NOTE.fullmatch, inventory.work)):
        if not os.path.islink(folder / note[1]):
            try:
                files = msgspec.json.decode(folder.read(note[0]) or b"", type=list[PlainName])
            except msgspec.DecodeError:
                files = []
            tokenizers[note[1]] = [f"{note[1]}/{name}" for name in files]
    return tokenizers
