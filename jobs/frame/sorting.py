"""A sample sort of rows by keys of bytes, for more rows than one memory holds.

A first stage measures the keys and samples them. The samples cut the keys into ranges of about one partition, and a
shuffle brings each range together. The caller's next stage then sorts each partition, with `argsort_keys`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, expand_ranges
from shardmill.base.errors import DataError
from shardmill.base.permutation import mix
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByRange, Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.frame.workers import U
from shardmill.storage.folder import Folder

_MOST_KEY_BYTES = 256
_SAMPLES_PER_PARTITION = 32


@dataclass(frozen=True)
class RowsWithKeys:
    """A unit's rows. Each one's key is its `leading` numbers, its `user_keys`, its `trailing` numbers and its number.

    The numbers are unsigned integers. They come as one array for each place in the key.
    """

    leading: Sequence[Array]
    user_keys: Any  # Arrow bytes of any length, of which none is a prefix of another, or None
    trailing: Sequence[Array]
    numbers: Array  # different for each row of the sort, so that no two keys are equal
    payload: Callable[[], Mapping[str, Array]]  # the further fields of the rows' records

    @property
    def user_width(self) -> int:
        return int(np.diff(self._user_bytes()[1]).max(initial=0))

    def keys(self, user_width: int) -> Array:
        """The whole keys, as strings of one length, in which the user's part has `user_width` bytes."""
        data, offsets = self._user_bytes()
        if len(data) == len(self.numbers) * user_width:
            padded = data.reshape(len(self.numbers), user_width)
        else:
            padded, firsts = np.zeros((len(self.numbers), user_width), np.uint8), np.arange(len(self.numbers))
            padded.reshape(-1)[expand_ranges(firsts * user_width, firsts * user_width + np.diff(offsets))] = data
        parts = [*map(_big_endian, self.leading), padded, *map(_big_endian, [*self.trailing, self.numbers])]
        keys = np.concatenate(parts, axis=1)
        return np.asarray(keys.view(f"S{keys.shape[1]}").ravel())

    def sample(self, one_in: int) -> "RowsWithKeys":
        rows = np.flatnonzero(mix(self.numbers, np.uint64(0)) % np.uint64(one_in) == 0)
        return RowsWithKeys(
            [column[rows] for column in self.leading],
            None if self.user_keys is None else self.user_keys.take(rows),
            [column[rows] for column in self.trailing],
            self.numbers[rows],
            payload=dict,
        )

    def _user_bytes(self) -> tuple[Array, Array]:
        """The bytes of the user's keys, and their offsets."""
        import pyarrow as pa

        if self.user_keys is None or not len(self.numbers):
            return np.empty(0, np.uint8), np.zeros(len(self.numbers) + 1, np.int64)
        keys = self.user_keys.cast(pa.large_binary())
        _, offsets, data = keys.buffers()
        offsets = np.frombuffer(offsets, np.int64)[keys.offset :][: len(keys) + 1]
        return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets


def _big_endian(numbers: Array) -> Array:
    return numbers.astype(f">u{numbers.itemsize}").view(np.uint8).reshape(-1, numbers.itemsize)


def key_words(keys: Array, offset: int) -> Array:
    """The 64-bit number that each key has at this byte. A negative offset counts from the end."""
    layout = {"names": ["word"], "formats": [">u8"], "offsets": [offset % keys.itemsize], "itemsize": keys.itemsize}
    return keys.view(np.dtype(layout))["word"].astype(np.uint64)  # type: ignore[call-overload]


def argsort_keys(keys: Array) -> Array:
    """The order that sorts strings of one length, which is 8 bytes or more. NumPy's own takes several times as long.

    It is a radix sort from the left, four bytes at a time. Each round sorts only the keys that are still tied.
    """
    order, tied, runs = np.arange(len(keys)), np.arange(len(keys)), np.zeros(len(keys), np.uint64)
    for offset in range(0, keys.itemsize, 4):
        word_offset = min(offset, keys.itemsize - 8)
        digits = key_words(keys, word_offset) << np.uint64(8 * (offset - word_offset)) >> 32
        if not len(tied) or digits.min() == digits.max():
            continue
        values = runs << 32 | digits[order[tied]]
        within = np.argsort(values)
        order[tied], values = order[tied[within]], values[within]
        equals_the_next = values[1:] == values[:-1]
        is_tied = np.append(equals_the_next, False) | np.append(False, equals_the_next)
        tied, runs = tied[is_tied], np.cumsum(np.append(False, ~equals_the_next), dtype=np.uint64)[is_tied]
    return order


def _sample_keys(rows_of: Callable[[U], RowsWithKeys], flag: str, one_in: int, unit: U) -> Receipt:
    """Gives the length of the longest of a unit's user keys, and a sample of its keys, cut where those end."""
    rows = rows_of(unit)
    if (width := rows.user_width) > _MOST_KEY_BYTES:
        raise DataError(f"{flag} orders by over {_MOST_KEY_BYTES} bytes of text, the limit. Shorten it with left().")
    keys, cut = rows.sample(one_in).keys(width), sum(column.itemsize for column in rows.leading) + width
    samples = [(key[:cut].tobytes().hex(), key[cut:].tobytes().hex()) for key in keys[:, None].view(np.uint8)]
    return Receipt(facts={"width": width, "fixed": keys.itemsize - width, "cut": cut - width, "samples": samples})


def _send_by_key(folder: Folder, rows_of: Callable[[U], RowsWithKeys], width: int, by_key: ByRange, unit: U) -> Receipt:
    rows = rows_of(unit)
    return Receipt({"runs": by_key.write_run(folder, by_key.records(key=rows.keys(width), **rows.payload()))})


def shuffle_by_key(
    build: Build,
    label: str,
    rows_of: Callable[[U], RowsWithKeys],
    units: Sequence[U],
    settings: object,
    *,
    payload: Sequence[tuple[str, Any]],
    partition_rows: int,
    flag: str,
) -> Shuffled:
    """Send the rows of some units to partitions by ranges of their keys. Each record has a `key`, and the `payload`.

    `settings` identifies what `rows_of` gives. `flag` is the option that the user's keys come from.
    """
    one_in = max(partition_rows // _SAMPLES_PER_PARTITION, 1)
    sample = partial(_sample_keys, rows_of, flag, one_in)
    sampled = [receipt.facts for receipt in build.receipts(f"sample {label}", sample, units, [settings, one_in])]
    width, leading_bytes = max(facts["width"] for facts in sampled), sampled[0]["cut"]
    samples = sorted(
        bytes.fromhex(start).ljust(leading_bytes + width, b"\0") + bytes.fromhex(end)
        for facts in sampled
        for start, end in facts["samples"]
    )
    splitters = tuple(samples[partition_rows // one_in :: partition_rows // one_in])
    by_key = ByRange(np.dtype([("key", f"S{sampled[0]['fixed'] + width}"), *payload]), len(splitters) + 1, splitters)
    send = partial(_send_by_key, build.folder, rows_of, width, by_key)
    return shuffle(build, label, by_key, build.receipts(f"send in {label}", send, units, [settings, by_key.identity]))
