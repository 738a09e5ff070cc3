"""The index of WebDataset tars: one shard for each tar, one row for each sample."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from shardmill.base.arrays import Array, Lazy, groups, spread
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.formats.table import INT64, Field, Schema
from shardmill.formats.table.column import Column, Ragged
from shardmill.formats.tars.lookup import KEY_HASH, Lookup
from shardmill.formats.tars.qualifiers import SEPARATOR, Qualifiers
from shardmill.storage.files import Source, is_local, kind_of, locate
from shardmill.storage.location import Location
from shardmill.storage.remote import LARGEST_REQUEST, WORTH_A_REQUEST

# A member: where its headers start, where its bytes start, their size, its field's id, and its headers' hash.
START, OFFSET, SIZE, FIELD, HEADER_HASH = range(5)
KEYS: Schema = {"keys": Field("|u1", ends="key_ends"), "key_ends": INT64}
SAMPLES: Schema = {**KEYS, "key_hash": KEY_HASH, "members": Field("<i8", 5, "ends"), "ends": INT64, "image": INT64}
NONE = -1
# The column `image` has each sample's member with the earliest of these. formats/images/choice.py says when it is used.
INDEXED_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm")
IF_MOVED = "If the tars have moved, pass root=; if they were replaced, the index is stale: build it again."
_ROWS_TO_SHOW_AN_AMBIGUITY = 10


def short_hash(data: bytes) -> int:
    return xxh3_64_intdigest(data) >> 1


def hash_keys(keys: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys)), KEY_HASH.dtype)


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def decode_name(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def split_name(name: bytes) -> tuple[bytes, bytes]:
    """WebDataset's key and field: `v1.0/a.seg.PNG` is `v1.0/a` and `seg.png`."""
    dot = name.find(b".", name.rfind(b"/") + 1)
    return (name, b"") if dot < 0 else (name[:dot], name[dot + 1 :].lower())


def image_rank(field: str) -> int | None:
    """The column `image` has the member of lowest rank: `jpg` before `png`, and both before `seg.jpg`."""
    stem, _, extension = field.rpartition(".")
    if extension not in INDEXED_EXTENSIONS:
        return None
    return INDEXED_EXTENSIONS.index(extension) + (100 if stem else 0)


class TarIndex(Lazy):
    def __init__(self, dataset: Dataset, root: Location | None = None) -> None:
        self.dataset = dataset.expect("tars")
        self.table = dataset.split("train")
        self._root = None if root is None else locate(root)
        self._depths: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def members(self) -> Ragged:
        return self.table.ragged("members")

    @cached_property
    def keys(self) -> Ragged:
        return self.table.ragged("keys")

    @cached_property
    def field_names(self) -> dict[int, str]:
        return {short_hash(name.encode()): name for name in self.dataset.manifest.fields}

    @cached_property
    def lookup(self) -> Lookup:
        assert self.dataset.manifest.lookup
        return Lookup(self.dataset.read(self.dataset.manifest.lookup))

    @cached_property
    def qualifiers(self) -> Qualifiers:
        sources = self.table.shards["first_row"].tolist()
        return Qualifiers([self.dataset.provenance.source(number).url for number in sources])

    @property
    def all_have_images(self) -> bool:
        """Whether the column `image` has a member for every sample, as far as the manifest tells."""
        return any(self.dataset.manifest.fields.get(extension) == len(self) for extension in INDEXED_EXTENSIONS)

    @cached_property
    def _images(self) -> Column:
        return self.table.column("image")

    @cached_property
    def _tars(self) -> dict[int, Source]:
        return {}

    def key(self, row: int) -> str:
        return decode_name(self.keys[row].tobytes())

    def row(self, key: str) -> int:
        """The row of a key. An unknown or ambiguous one is a `KeyError`."""
        qualifier, own_key = self.split_key(key)
        most = len(self) if qualifier else _ROWS_TO_SHOW_AN_AMBIGUITY
        rows = np.array(self.lookup.rows_with(hash_keys([encode_name(own_key)])[0], most), int)
        found: list[int] = rows[self.lie_within(rows, qualifier)].tolist()
        if len(found) != 1:
            raise KeyError(self.ambiguity(key, found) if found else f"{self.dataset.folder.url} has no key {key!r}.")
        return found[0]

    def matches(self, keys: list[str]) -> tuple[Array, Array]:
        """For many keys: each pair of a place among them and a row that has that key."""
        parts = list(map(self.split_key, keys))
        places, rows = self.lookup.matches(hash_keys(encode_name(key) for _, key in parts))
        qualifiers = sorted({qualifier for qualifier, _ in parts})
        number_of = {qualifier: number for number, qualifier in enumerate(qualifiers)}
        qualifier_numbers = np.array([number_of[qualifier] for qualifier, _ in parts], int)
        is_meant = np.ones(len(rows), bool)
        for number, own in groups(qualifier_numbers[places]):
            is_meant[own] = self.lie_within(rows[own], qualifiers[number])
        return places[is_meant], rows[is_meant]

    def split_key(self, key: str) -> tuple[str, str]:
        """Its qualifier, or an empty one, and the rest."""
        return self.qualifiers.split(key) if SEPARATOR in key else ("", key)

    def lie_within(self, rows: Array, qualifier: str) -> Array:
        if not qualifier:
            return np.ones(len(rows), bool)
        return np.isin(self.shards_of(rows), self.qualifiers.shards(qualifier))

    def shards_of(self, rows: Array) -> Array:
        return np.asarray(self.members.ends.offsets.searchsorted(rows, "right") - 1)

    def ambiguity(self, key: str, rows: Sequence[int]) -> str:
        first, *others = self.shards_of(np.array(rows)).tolist()
        message = f"The key {key!r} is ambiguous: samples in {listing([self.tar_of(row).url for row in rows])} have it."
        if qualifier := self.qualifiers.telling_apart(first, others):
            return f"{message} Name its folder or tar too, as in {qualifier + SEPARATOR + self.split_key(key)[1]!r}."
        return message

    def field_of(self, member: int) -> str:
        return self.field_names[int(self.members.values[member][FIELD])]

    def members_by_field(self, row: int) -> dict[str, int]:
        """One sample's members in the tar's order, each by its number among all members."""
        shard, local = self.members.ends.find(row)
        first = self.members.values.offset_list[shard]
        if local:
            first += self.members.ends.segments[shard].read(local - 1, local).item()
        ids = self.members[row][:, FIELD].tolist()
        return {self.field_names[id_]: member for member, id_ in enumerate(ids, first)}

    def image_member(self, row: int) -> int:
        shard, local = self._images.find(row)
        in_shard: int = self._images.segments[shard].read(local, local + 1).item()
        return NONE if in_shard == NONE else self.members.values.offset_list[shard] + in_shard

    def chief_members(self, rows: Array) -> Array:
        """The member under which a bank lists each sample's vector: that of the column `image`, or else its first."""
        members = self.image_members(rows)
        members[members == NONE] = self.members.bounds(rows[members == NONE])[0]
        return members

    def image_members(self, rows: Array) -> Array:
        """The column `image` of these samples, as numbers among all members, or NONE."""
        return self._among_all_members(self._images.take(rows), rows)

    def image_members_between(self, start: int, stop: int) -> Array:
        """The same for a range of samples, read rather than mapped."""
        return self._among_all_members(self._images.fetch(start, stop), np.arange(start, stop))

    def _among_all_members(self, in_shard: Array, rows: Array) -> Array:
        first = self.members.values.offsets[self.shards_of(rows)]
        return np.where(in_shard == NONE, NONE, first + in_shard)

    def have_fields(self, rows: Array, names: list[str]) -> Array:
        """For each sample, whether it has all of these fields."""
        owners, _ = self.members_of(rows, names)
        return np.asarray(np.bincount(owners, minlength=len(rows)) == len(set(names)))

    def tar_of(self, row: int) -> Source:
        return self.tar(self.members.ends.find(row)[0])

    def tar(self, shard: int) -> Source:
        if shard not in self._tars:
            entry = self.dataset.provenance.source(int(self.table.shards["first_row"][shard]))
            self._tars[shard] = self._open_tar(self._place_of(entry), entry)
        return self._tars[shard]

    def _open_tar(self, url: str, entry: SourceEntry) -> Source:
        return Source(url, entry.size)

    def _place_of(self, entry: SourceEntry) -> str:
        """Where a tar is now: under `root`, or where it lay relative to the index, or where it lay."""
        if self._root:
            parts = entry.url.split("/")
            places = [f"{self._root}/{'/'.join(parts[depth:])}" for depth in range(1, len(parts))]
            if not is_local(self._root):
                return self._first_remote(places, original_folder=os.path.dirname(entry.url))
            return next(filter(os.path.exists, places), places[-1])
        if not entry.relative:
            return entry.url
        folder = self.dataset.folder
        if folder.is_local:
            beside = os.path.normpath(folder / entry.relative)
            return beside if os.path.exists(beside) else entry.url
        if is_local(entry.url) and os.path.exists(entry.url):  # quicker than a copy beside a remote index
            return entry.url
        store, path = re.fullmatch("(.*?://[^/]*)/?(.*)", folder.url).groups()  # type: ignore[union-attr]
        beside = os.path.normpath(os.path.join(path, entry.relative))
        return entry.url if beside.startswith("../") else f"{store}/{beside}"

    def _first_remote(self, places: list[str], original_folder: str) -> str:
        """Each look is a request, so one tar answers for all that lay in its folder."""
        if original_folder not in self._depths:
            found = (depth for depth, place in enumerate(places[:-1]) if kind_of(place) == "file")
            self._depths[original_folder] = next(found, -1)
        return places[self._depths[original_folder]]

    def read(self, row: int, member: list[int]) -> bytes:
        """One member's bytes. Its headers come in the same read, to show that the tar is still the one indexed."""
        tar = self.tar_of(row)
        return _content(tar, member, _read(tar, member[START], member[OFFSET] + member[SIZE]))

    def read_in_order(self, rows: Array, members: Array) -> Iterator[bytes]:
        """The bytes of members, by their rising numbers. A remote tar is read in large ranges, past small gaps too."""
        for shard, places in groups(self.shards_of(rows)):
            tar, numbers = self.tar(shard), members[places]
            listed = self.members.values.gather(numbers, numbers + 1).tolist()
            runs = ([member] for member in listed) if is_local(tar.url) else _runs_of(listed)
            for run in runs:
                first = run[0][START]
                data = _read(tar, first, run[-1][OFFSET] + run[-1][SIZE])
                for member in run:
                    yield _content(tar, member, data[member[START] - first : member[OFFSET] + member[SIZE] - first])

    def members_of(self, rows: Array, names: Iterable[str] | None = None) -> tuple[Array, Array]:
        """All members of these samples, or those of some fields: each one's place among `rows`, and its number."""
        starts, stops = self.members.bounds(rows)
        owners, members = np.repeat(np.arange(len(rows)), stops - starts), spread(starts, stops)
        if names is None:
            return owners, members
        is_wanted = np.isin(self.members.values.take(members)[:, FIELD], [short_hash(name.encode()) for name in names])
        return owners[is_wanted], members[is_wanted]

    def read_numbered(self, row: int, member: int) -> bytes:
        """A member's bytes by its number among all members, as `image_members` gives it."""
        return self.read(row, self.members.values[member].tolist())

    def fields(self, row: int, wanted: Iterable[str] | None = None) -> dict[str, bytes]:
        members = {self.field_names[member[FIELD]]: member for member in self.members[row].tolist()}
        names = members if wanted is None else wanted
        return {name: self.read(row, members[name]) for name in names if name in members}


def _read(tar: Source, start: int, stop: int) -> bytes:
    try:
        return tar.read(start, stop - start)
    except DataError as error:
        raise DataError(f"{error} {IF_MOVED}") from None


def _content(tar: Source, member: list[int], with_headers: bytes) -> bytes:
    header_size = member[OFFSET] - member[START]
    if short_hash(with_headers[:header_size]) != member[HEADER_HASH]:
        raise DataError(f"{tar.url} has another header at byte {member[START]:,} than it was indexed with. {IF_MOVED}")
    return with_headers[header_size:]


def _runs_of(members: list[list[int]]) -> Iterator[list[list[int]]]:
    """Those that one request fetches."""
    run = members[:1]
    for member in members[1:]:
        gap = member[START] - (run[-1][OFFSET] + run[-1][SIZE])
        span = member[OFFSET] + member[SIZE] - run[0][START]
        if not 0 <= gap <= WORTH_A_REQUEST or span > LARGEST_REQUEST:
            yield run
            run = []
        run.append(member)
    yield run
