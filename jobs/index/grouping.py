"""Grouping the members of one tar into samples, by WebDataset's rule: those that share a key belong together.

Unlike WebDataset's reader, this does not need a sample's members to be neighbours in the tar.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.formats.images.choice import image_fields
from shardmill.formats.tars.index import FIELD, NONE, field_ids, hash_keys, image_rank, split_name
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.inputs.tar_scanner import TarScan

MAX_FIELDS = 10_000  # the manifest lists them all
_NOT_AN_IMAGE = 1 << 20  # a rank above any image's
_SLASH, _UNDERSCORE = ord("/"), ord("_")


@dataclass
class _Samples:
    """The samples of one tar. The last three lists have an entry for each member that belongs to a sample."""

    keys: list[bytes]  # of the samples, in the order of their first members
    fields: list[str]
    members: list[int]  # indices in the scan
    sample_of: list[int]  # indices in `keys`
    field_of: list[int]  # indices in `fields`


def group_samples(found: TarScan) -> tuple[dict[str, Array], dict[str, int]]:
    """Make the index's columns for one tar, and count the samples that have each field.

    A file that belongs to no sample, such as a README, is counted in `found.skipped`.
    """
    samples = _assign_members(found)
    by_sample = np.argsort(samples.sample_of, kind="stable")
    scanned = np.array(samples.members, int)[by_sample]
    field_of = np.array(samples.field_of, int)[by_sample]
    member_counts = np.bincount(np.array(samples.sample_of, int))

    places = np.fromiter(chain.from_iterable(found.places), np.int64).reshape(-1, 4)[scanned]
    key_bytes, key_lengths = pack_bytes(samples.keys)
    columns = {
        "keys": key_bytes,
        "key_ends": key_lengths,
        "key_hash": hash_keys(samples.keys),
        "members": np.insert(places, FIELD, np.array(field_ids(samples.fields), np.int64)[field_of], axis=1),
        "ends": member_counts,
        "image": _best_images(samples.fields, field_of, member_counts),
    }
    return columns, dict(zip(samples.fields, np.bincount(field_of).tolist(), strict=True))


def _assign_members(found: TarScan) -> _Samples:
    """Give each member its sample and field. This loop is most of indexing's time, so it uses local names alone."""
    keys: list[bytes] = []
    row_of_key: dict[bytes, int] = {}
    code_of_field: dict[bytes, int] = {}
    field_bits: list[int] = []  # for each sample, a bit set of the fields that it has so far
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
    """The column `image`: each sample's member of lowest `image_rank`, counted within this tar, or NONE."""
    field_ranks = np.array([_NOT_AN_IMAGE if rank is None else rank for rank in map(image_rank, fields)], np.int64)
    # With the rank as the high digit and the member as the low one, a single minimum finds both.
    base = max(len(field_of), 1)
    ranked = field_ranks[field_of] * base + np.arange(len(field_of))
    best_rank, member = np.divmod(np.minimum.reduceat(ranked, offsets_of(member_counts)[:-1]), base)
    return np.where(best_rank == _NOT_AN_IMAGE, NONE, member)


def samples_with_several_images(columns: dict[str, Array], fields: Iterable[str]) -> int:
    """Count the samples in the results of `group_samples` that have more than one image."""
    of_images = field_ids(image_fields(fields))
    if len(of_images) < 2:
        return 0
    images_before = offsets_of(np.isin(columns["members"][:, FIELD], of_images))
    return int((np.diff(images_before[offsets_of(columns["ends"])]) > 1).sum())


def _is_metadata(name: bytes) -> bool:
    """Whether a member lies in a folder that WebDataset reserves, as `__meta__`, or that macOS adds."""
    first = name.partition(b"/")[0]
    return (first.startswith(b"__") and first.endswith(b"__")) or first == b"__MACOSX"
