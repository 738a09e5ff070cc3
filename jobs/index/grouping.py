"""From the members of one tar to its samples, by WebDataset's rule: those that share a key belong together."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.formats.images.choice import image_fields
from shardmill.formats.tars.index import FIELD, NONE, hash_keys, image_rank, short_hash, split_name
from shardmill.jobs.index.scanner import Scan
from shardmill.jobs.inputs.rows import Unreadable

MAX_FIELDS = 10_000
_NOT_AN_IMAGE = 1 << 20
_SLASH, _UNDERSCORE = ord("/"), ord("_")


@dataclass
class _Samples:
    """Which sample and field each member of a tar belongs to. The last three lists have an entry for each that does."""

    keys: list[bytes]
    fields: list[str]
    members: list[int]  # by their numbers in the scan
    sample_of: list[int]
    field_of: list[int]


def group_samples(found: Scan) -> tuple[dict[str, Array], dict[str, int]]:
    """A tar's columns, and how many samples have each field. What is no sample's member is counted as skipped."""
    samples = _assign_members(found)
    by_sample = np.argsort(samples.sample_of, kind="stable")
    scanned = np.array(samples.members, int)[by_sample]
    field_of = np.array(samples.field_of, int)[by_sample]
    member_counts = np.bincount(np.array(samples.sample_of, int))

    places = np.fromiter(chain.from_iterable(found.places), np.int64).reshape(-1, 4)[scanned]
    field_ids = np.array([short_hash(name.encode()) for name in samples.fields], np.int64)
    key_bytes, key_lengths = pack_bytes(samples.keys)
    columns = {
        "keys": key_bytes,
        "key_ends": key_lengths,
        "key_hash": hash_keys(samples.keys),
        "members": np.insert(places, FIELD, field_ids[field_of], axis=1),
        "ends": member_counts,
        "image": _best_images(samples.fields, field_of, member_counts),
    }
    return columns, dict(zip(samples.fields, np.bincount(field_of).tolist(), strict=True))


def _assign_members(found: Scan) -> _Samples:
    """This loop is most of the time that indexing takes, so it works on local names alone."""
    keys: list[bytes] = []
    row_of_key: dict[bytes, int] = {}
    code_of_field: dict[bytes, int] = {}
    field_bits: list[int] = []  # for each sample, the fields that it has so far
    members, sample_of, field_of = [], [], []
    for number, name in enumerate(found.names):
        key, _, field = name.partition(b".")
        # A field that we have seen has no slash and no capital, so the quick split was right.
        if (code := code_of_field.get(field)) is None:
            key, field = split_name(name)
        if not field or not key or key[-1] == _SLASH or (key[0] == _UNDERSCORE and _is_metadata(name)):
            found.skipped["not a sample's file"] += 1
            continue
        if code is None:
            code = code_of_field.setdefault(field, len(code_of_field))
            if code == MAX_FIELDS:
                raise Unreadable(f"its members have more than {MAX_FIELDS:,} different extensions, the limit")
        row, bit = row_of_key.get(key), 1 << code
        if row is None or field_bits[row] & bit:  # the same name again, as in concatenated tars, is another sample
            row = row_of_key[key] = len(keys)
            keys.append(key)
            field_bits.append(0)
        field_bits[row] |= bit
        members.append(number)
        sample_of.append(row)
        field_of.append(code)
    fields = [field.decode(errors="backslashreplace") for field in code_of_field]
    return _Samples(keys=keys, fields=fields, members=members, sample_of=sample_of, field_of=field_of)


def _best_images(fields: list[str], field_of: Array, member_counts: Array) -> Array:
    """Each sample's member of lowest image rank, by its number in the tar's shard, or NONE."""
    field_ranks = np.array([_NOT_AN_IMAGE if rank is None else rank for rank in map(image_rank, fields)], np.int64)
    # With the rank as the high digit and the member as the low one, a single minimum finds both.
    base = max(len(field_of), 1)
    ranked = field_ranks[field_of] * base + np.arange(len(field_of))
    best_rank, member = np.divmod(np.minimum.reduceat(ranked, offsets_of(member_counts)[:-1]), base)
    return np.where(best_rank == _NOT_AN_IMAGE, NONE, member)


def samples_with_several_images(columns: dict[str, Array], fields: Iterable[str]) -> int:
    of_images = [short_hash(name.encode()) for name in image_fields(fields)]
    if len(of_images) < 2:
        return 0
    images_before = offsets_of(np.isin(columns["members"][:, FIELD], of_images))
    return int((np.diff(images_before[offsets_of(columns["ends"])]) > 1).sum())


def _is_metadata(name: bytes) -> bool:
    first = name.partition(b"/")[0]
    return (first.startswith(b"__") and first.endswith(b"__")) or first == b"__MACOSX"
