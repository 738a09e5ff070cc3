"""Writing a record store from a program."""

import contextlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from typing import Any, Self

import numpy as np

from shardmill.base.errors import DataError, require
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.dataset.output import Output
from shardmill.formats.dataset.provenance import LOSSES, SOURCES, SourceEntry, Tally, write_sources
from shardmill.formats.rows.records import RECORDS, encode_record, record_columns
from shardmill.formats.table import SHARD_BYTES, ShardWriter, write_table
from shardmill.loaders.arguments import whole_number
from shardmill.storage.files import is_local, locate
from shardmill.storage.folder import Folder
from shardmill.storage.location import Location

_BATCH_BYTES = 4 << 20
_BATCHES_AHEAD = 4
_RECORD_OVERHEAD = 100  # about the bytes of memory that a record takes beside its data


_State = Enum("_State", ["open", "failed", "finalized"])


class RecordWriter:
    """Writes dicts to a record store in a local folder, which `Records` reads.

        with RecordWriter("store") as writer:  # or call `finalize` at the end
            writer.add_items(records)

    Records are encoded at once, so they may be changed afterwards, and written in the background. Until `finalize`
    succeeds there is no store to open.
    """

    def __init__(self, path: Location, overwrite: bool = False, shard_bytes: int = SHARD_BYTES) -> None:
        require(is_local(locate(path)), f"RecordWriter writes to a local folder, which {path} is not.")
        shard_bytes = whole_number("shard_bytes", shard_bytes)
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(Output(Folder(locate(path))))
            if self._output.open_existing(overwrite) and not overwrite:
                raise DataError(f"{path} already holds a dataset. Pass overwrite=True to replace it.")
            self._output.refuse_to_lose_attachments()
            self._shards = stack.enter_context(ShardWriter(self._output.folder, RECORDS, shard_bytes))
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._open = stack.pop_all()
        self._batch_bytes = min(shard_bytes, _BATCH_BYTES)
        self._batch: list[tuple[bytes, int]] = []
        self._pending: deque[Future[None]] = deque()
        self._size = self._count = 0
        self._state = _State.open

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self.finalize()
        elif self._state is _State.open:
            self._state = _State.failed
            self._open.close()

    def add_items(self, records: Iterable[dict[Any, Any]]) -> None:
        """Append records. One that cannot be stored raises, but those before it are kept and the writer can go on."""
        require(self._state is _State.open, f"This RecordWriter is {self._state.name}.")
        require(not isinstance(records, dict), "add_items takes a list of records, not one record.")
        for record in records:
            data, length = encode_record(record)
            self._batch.append((data, length))
            self._size += len(data) + _RECORD_OVERHEAD
            if self._size >= self._batch_bytes:
                self._flush(_BATCHES_AHEAD)

    def finalize(self) -> None:
        """Write what is left, and commit the store. A second call does nothing."""
        if self._state is _State.finalized:
            return
        require(self._state is _State.open, f"This RecordWriter is {self._state.name}.")
        self._flush(0)
        self._state, folder = _State.failed, self._output.folder
        with self._open:
            source = SourceEntry("RecordWriter", 0, "", Tally(self._count, "record", self._count))
            manifest = Manifest(
                kind="records",
                ledger=Ledger(self._count, self._count),
                splits={"train": write_table(folder, RECORDS, self._shards.finish())},
                sources=write_table(folder, SOURCES, write_sources(folder, [source])),
                losses=write_table(folder, LOSSES, []),
            )
            manifest.ledger.check(manifest.splits["train"].rows)
            self._output.commit(manifest, keep_existing=False)
        self._state = _State.finalized

    def _flush(self, most_pending: int) -> None:
        """Queue the batch for the writing thread, and wait until at most so many batches are unwritten."""
        columns = {**record_columns(self._batch), "origin": self._count + np.arange(len(self._batch))}
        self._pending.append(self._thread.submit(self._shards.append, columns))
        self._count, self._batch, self._size = self._count + len(self._batch), [], 0
        try:
            while self._pending and (len(self._pending) > most_pending or self._pending[0].done()):
                self._pending.popleft().result()
        except BaseException:
            self._state = _State.failed
            self._open.close()
            raise
