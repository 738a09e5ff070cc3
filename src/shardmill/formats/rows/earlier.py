"""A split or a selection as it was before it grew, which a saved loader state needs in order to finish its epoch.

Appends only add rows, so an earlier split is the first rows of today's. A digest proves that they are the same. The
exception is a selection with repeats, whose copies are dealt anew when it grows: its earlier list is dealt again here.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, offsets_of
from shardmill.formats.dataset.attachments import SELECTED
from shardmill.formats.dataset.manifest import fingerprint_of
from shardmill.formats.rows.passes import Dealing
from shardmill.formats.rows.splits import Split, content_of, selection_fingerprint
from shardmill.formats.table import TableReader
from shardmill.formats.table.column import HeldSegment, Segment
from shardmill.formats.table.digest import Digest
from shardmill.formats.table.reader import shard_list_type


def contents_so_far(split: Split) -> Iterator[tuple[str, int]]:
    """Each `content` that a split without repeats can have had, with its number of rows then, from the latest back.

    An index is also known by the dataset's fingerprint, as in loader states.
    """
    stored_history, manifest = list(split.stored.history())[::-1], split.dataset.manifest
    if split.selection:
        # Its fingerprint also covers the stored split, in whichever state that was when the selection was made.
        for rows, digests in list(split.distinct._listed.history())[::-1]:
            yield from ((selection_fingerprint(content_of(own), digests), rows) for _, own in stored_history)
        return
    for rows, digests in stored_history:
        yield content_of(digests), rows
        if manifest.traits.is_index:
            yield fingerprint_of(manifest.kind, {split.name: digests}), rows


def split_as_it_was(split: Split, content: str, rows: int, covers: int = 0) -> "EarlierSplit | None":
    """The split when it had this `content` and so many rows, or None unless it has only grown since.

    A selection has only grown if it still says the same of the stored rows that it had decided on: the first `covers`.
    """
    if not split.selection:
        return FirstRows(split, content, rows) if (content, rows) in contents_so_far(split) else None
    if not 0 < rows <= len(split) or (covers and split.rows_before(covers) != rows):
        return None
    stored_contents = [content_of(digests) for _, digests in split.stored.history()]
    candidates: list[type[EarlierSplit]] = [DealtAgain, FirstRows] if split.has_repeats else [FirstRows]
    for kind in candidates:
        earlier = kind(split, content, rows, covers)
        digest = sum((Digest.of(block) for block in earlier.listed_rows()), Digest())
        if any(selection_fingerprint(stored, {"row": digest}) == content for stored in stored_contents):
            return earlier
    return None


class EarlierSplit(Split):
    """A split with the `content` and the rows that it once had. `split_as_it_was` makes and checks one."""

    is_a_prefix: bool  # whether each row has the same number in today's split

    def __init__(self, split: Split, content: str, rows: int, covers: int = 0) -> None:
        super().__init__(split.dataset, split.name, split.selection)
        self._content, self._size, self._covers = content, rows, covers

    def __len__(self) -> int:
        return self._size

    @property
    def content(self) -> str:
        return self._content

    @property
    def covers(self) -> int:
        return self._covers

    def listed_rows(self) -> Iterator[Array]:
        """A selection's stored rows, a block at a time."""
        return self._rows.blocks(0, min(self._size, len(self._rows)))


class FirstRows(EarlierSplit):
    """The first rows of a split, or the first distinct rows of a selection. Its columns reach further than it does."""

    def __init__(self, split: Split, content: str, rows: int, covers: int = 0) -> None:
        super().__init__(split.distinct, content, rows, covers)
        self.is_a_prefix = not split.has_repeats

    @cached_property
    def value_count(self) -> int:
        whole = Split(self.dataset, self.name, self.selection).ragged(self.dataset.manifest.traits.content_column)
        return int(whole.bounds(np.array([self._size - 1]))[1][0]) if self._size else 0

    @property
    def _listed_values(self) -> int:
        assert self.selection
        return self.selection.values


class DealtAgain(EarlierSplit):
    """A selection with repeats, as its first distinct rows were dealt into passes before the others came."""

    is_a_prefix = False

    def __init__(self, split: Split, content: str, rows: int, covers: int = 0) -> None:
        super().__init__(split, content, rows, covers)
        copies = self._copies.fetch(0, len(self._copies))
        self._distinct_rows = int(copies.cumsum(dtype=np.int64).searchsorted(rows, "right"))
        self._pass_count = int(copies[: self._distinct_rows].max(initial=1))
        self._sizes = self._listed.sizes()

    @property
    def value_count(self) -> int:
        return int(self._sizes[..., 1].sum())

    @cached_property
    def passes(self) -> list[tuple[int, int]]:
        return list(pairwise(offsets_of(self._sizes[..., 0].sum(1)).tolist()))

    @cached_property
    def _listed(self) -> "_DealtList":
        return _DealtList(self)


class _DealtList(TableReader):
    """The list of a `DealtAgain`, in memory. Each pass has a shard for each shard of the distinct rows."""

    def __init__(self, split: DealtAgain) -> None:
        self._split, self._distinct = split, split.distinct._listed
        super().__init__(self._distinct.folder, self._distinct.table)
        offsets = np.minimum(offsets_of(self._distinct.shards["rows"]), split._distinct_rows).tolist()
        self._ranges = [(start, stop) for start, stop in pairwise(offsets) if start < stop]

    def sizes(self) -> Array:
        """The number of rows and of values that each pass takes from each shard of the distinct rows."""
        sizes = np.zeros((self._split._pass_count, len(self._ranges), 2), np.int64)
        for shard in range(len(self._ranges)):
            dealing, lengths = self._dealing(shard), self._lengths(shard)
            for number in range(len(sizes)):
                sizes[number, shard] = len(places := dealing.places_in(number)), lengths[places].sum()
        return sizes

    @cached_property
    def shards(self) -> Array:
        rows, values = self._split._sizes[tuple(self._parts.T)].T
        shards = np.zeros(len(rows), shard_list_type(SELECTED))
        for name in ("rows", *(f"{column}_count" for column in SELECTED)):
            shards[name] = rows
        shards["first_row"] = offsets_of(values)[:-1]
        return shards

    def segment(self, name: str, shard: int) -> Segment:
        number, distinct_shard = self._parts[shard].tolist()
        places = self._dealing(distinct_shard).places_in(number)
        if name == "ends":
            return HeldSegment(self._lengths(distinct_shard)[places].cumsum())
        return HeldSegment(self._distinct.whole(name, distinct_shard)[places])

    @cached_property
    def _parts(self) -> Array:
        """Each shard's pass, and its shard of the distinct rows."""
        return np.argwhere(self._split._sizes[..., 0])

    def _dealing(self, shard: int) -> Dealing:
        start, stop = self._ranges[shard]
        return Dealing(start, self._split._copies.fetch(start, stop), self._split._pass_count)

    def _lengths(self, shard: int) -> Array:
        return np.diff(self._distinct.whole("ends", shard), prepend=0)
