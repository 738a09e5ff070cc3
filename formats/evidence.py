"""Why `dedup` and `decontaminate` marked a row. Each keeps a table of matches for each split, beside its attribute."""

import contextlib
from typing import Any, TypeVar

import msgspec

from shardmill.formats.attachments import Attribute
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError
from shardmill.formats.provenance import Provenance
from shardmill.formats.storage import is_local
from shardmill.formats.table import INT64, Count, Field, Schema

DUPLICATE, CONTAMINATED = "duplicate", "contaminated"
DUPLICATE_MATCHES: Schema = {"row": INT64, "part": Field("<i4"), "kept": INT64, "similarity": Field("<f4")}
ITEM_MATCHES: Schema = {"row": INT64, "item": INT64}
ITEMS: Schema = {"text": Field("|u1", ends="ends"), "ends": INT64, "origin": INT64}
Facts = TypeVar("Facts")


def matches_of(split: str) -> str:
    return f"matches in {split}"


class Part(msgspec.Struct):
    """A split that was compared: of this dataset, unless it has a URL."""

    split: str
    url: str | None = None
    fingerprint: str | None = None


class Group(msgspec.Struct):
    """A kept row, and how many rows of any of the datasets are marked against it."""

    split: str
    row: Count
    duplicates: Count


class DuplicateFacts(msgspec.Struct):
    method: list[Any]  # of the signatures
    parts: list[Part]
    largest_groups: list[Group]


class TestFile(msgspec.Struct):
    name: str
    items: Count
    too_short: Count
    rows: Count = 0  # that hold one of its items


class ContaminationFacts(msgspec.Struct):
    method: str
    files: list[TestFile]


def facts_of(dataset: Dataset, name: str, kind: type[Facts]) -> Facts | None:
    """None too where the attribute of that name was made in another way, as by `--keep`."""
    attribute = dataset.manifest.attributes.get(name)
    if not (attribute and attribute.evidence):
        return None
    try:
        return msgspec.convert(attribute.facts, kind)
    except msgspec.ValidationError as error:
        raise DataError(f"The attribute {name!r} of {dataset.folder.url} is damaged: {error}") from None


def changed_partners(dataset: Dataset) -> list[str]:
    """A warning for each dataset that has other rows than when `dedup` compared this one with it."""
    facts = facts_of(dataset, DUPLICATE, DuplicateFacts)
    if facts is None:
        return []
    partners = {part.url: part.fingerprint for part in facts.parts if part.url}
    warnings = []
    for url, fingerprint in partners.items():
        if is_local(url) or not dataset.folder.is_local:  # a pulled copy must not need the bucket
            with contextlib.suppress(DataError):
                if Dataset.open(url).manifest.fingerprint != fingerprint:
                    warnings.append(f"Warning: {url} has changed since `dedup` compared it with this. Run that again.")
    return warnings


def kept_row(dataset: Dataset, split: str, row: int) -> tuple[Part, int, float] | None:
    """For a duplicate: the row that it resembles, and their similarity."""
    facts = facts_of(dataset, DUPLICATE, DuplicateFacts)
    if facts and (match := _match(dataset, dataset.manifest.attributes[DUPLICATE], split, row)):
        return facts.parts[match["part"]], match["kept"], match["similarity"]
    return None


def matching_item(dataset: Dataset, split: str, row: int) -> tuple[str, str] | None:
    """For a contaminated row: the test item's file and line, and its text."""
    attribute = dataset.manifest.attributes.get(CONTAMINATED)
    if not (attribute and (match := _match(dataset, attribute, split, row))):
        return None
    items, sources, losses = (dataset.read(attribute.evidence[name]) for name in ("items", "sources", "losses"))
    place = Provenance(sources, losses).describe(items, match["item"])
    return place, items.ragged("text")[match["item"]].tobytes().decode(errors="replace")


def _match(dataset: Dataset, attribute: Attribute, split: str, row: int) -> dict[str, Any] | None:
    if (table := attribute.evidence.get(matches_of(split))) is None:
        return None
    matches = dataset.read(table)
    place = matches.column("row").search(row)
    if place == len(matches) or matches.column("row")[place] != row:
        return None
    return {name: matches.column(name)[place].item() for name in table.columns}
