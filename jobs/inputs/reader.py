"""The one way to read the rows of an input file, whatever its format."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from shardmill.base.heartbeat import heartbeat
from shardmill.jobs.inputs.archives import LateDamage
from shardmill.jobs.inputs.csv_rows import csv_rows
from shardmill.jobs.inputs.json_rows import line_batches, read_json
from shardmill.jobs.inputs.rows import Batch, Reading, Unreadable, bad_row, batched, has_a_field, wanted_among
from shardmill.jobs.inputs.streams import blocks_of_part, byte_blocks, check_head, text_chunks
from shardmill.jobs.inputs.text_rows import separated_rows, whole_text_row
from shardmill.jobs.inputs.units import Piece
from shardmill.storage.remote import RemoteFile

_LAST_LINE_BYTES = 256 << 10  # how far to read ahead, since a piece's last line ends beyond the piece


class PieceReader:
    """Iterates over the batches of one piece of a file. A failure of the whole file comes as a last rejected row.

    Unless only the start is wanted, use it within `rereading_damaged`.
    """

    def __init__(self, piece: Piece, reading: Reading, only_start: bool = False) -> None:
        """With `only_start`, the caller will stop after a batch or two, so a remote file is not fetched far ahead."""
        self._piece, self._reading, self._only_start = piece, reading, only_start
        in_folders = dict(piece.folder_fields)
        self._folder_fields = {name: in_folders[name] for name in wanted_among(list(in_folders), reading)}
        if has_a_field(list(in_folders), reading):  # so the file need not have any
            self._reading = replace(reading, fields=None)
        self.position = ""  # what messages call a position: "line", "row", "item" or "record". Empty for a file
        self._bytes_read = 0

    def __iter__(self) -> Iterator[Batch]:
        end, piece = 0, self._piece
        with piece.source.open(self._block_size) as file:
            if isinstance(file, RemoteFile) and piece.format != "parquet" and not self._only_start:
                file.expect([(piece.start - 1, piece.stop + _LAST_LINE_BYTES)])
            try:
                for batch in self._batches(file):
                    heartbeat.beat()
                    end, self._bytes_read = batch.end, file.tell() - self._piece.start
                    self._add_folder_fields(batch)
                    yield batch
            except (Unreadable, LateDamage) as error:
                if isinstance(error, LateDamage) and not self._only_start:
                    raise
                if not end:
                    self.position = ""
                yield Batch([bad_row(str(error))], [end], end + 1)

    def _add_folder_fields(self, batch: Batch) -> None:
        """Give each row the fields of its Hive partition, unless it has a field of that name itself."""
        for name, value in self._folder_fields.items():
            for row in batch.rows:
                if isinstance(row, dict):
                    row.setdefault(name, value)

    def bytes_covered(self, positions: int) -> float:
        """About how many bytes of the file the rows so far take, given how many positions have been read."""
        if self._piece.format != "parquet":
            return self._bytes_read
        from shardmill.jobs.inputs.arrow_rows import parquet_rows

        return self._piece.source.size * positions / parquet_rows(self._piece.source)

    @property
    def _block_size(self) -> int:
        if self._piece.format == "parquet":  # it asks for exact ranges, and more would fetch the columns in between
            return 1
        return 4 << 20 if self._only_start else _LAST_LINE_BYTES

    def _batches(self, file: BinaryIO) -> Iterator[Batch]:
        piece, reading = self._piece, self._reading
        if piece.part:
            self.position = "line"
            return line_batches(blocks_of_part(piece.part))
        head = file.read(4096)
        check_head(piece, head, reading)

        def chunks() -> Iterator[str]:
            return text_chunks(byte_blocks(file, piece), reading)

        if piece.format == "json":
            self.position, batches = read_json(piece, file, head, reading)
            return batches
        if piece.format in ("parquet", "arrow"):
            from shardmill.jobs.inputs import arrow_rows  # pyarrow is slow to import

            self.position = "row"
            if piece.format == "parquet":
                return arrow_rows.read_parquet(piece, file, reading, self._only_start)
            return arrow_rows.read_arrow(file, head, reading)
        if piece.format == "warc":
            from shardmill.jobs.inputs.warc.reader import warc_rows  # it needs an extra

            self.position = "record"
            return batched(warc_rows(piece, file))
        if piece.format == "text" and reading.separator is None:
            return batched(whole_text_row(chunks, reading))
        self.position = "line"
        if piece.format == "text":
            return batched(separated_rows(chunks(), re.sub("\r\n?", "\n", str(reading.separator))))
        return batched(csv_rows(chunks(), piece, reading))
