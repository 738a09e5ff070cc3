"""Why `dedup` and `decontaminate` marked a row. Each keeps a table of matches for each split, beside its attribute."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from shardmill.base.arrays import Array
from shardmill.base.errors import DamagedData, DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import MATCHES, Selection
from shardmill.formats.dataset.provenance import Provenance
from shardmill.formats.table import INT64, Count, Field, File, Schema
from shardmill.storage.files import is_local

DUPLICATE, COPIES, CONTAMINATED = "duplicate", "copies", "contaminated"
REVISION = 2  # of the method of both jobs. The first took different numbers, operators and short rows for the same
# `turn` is the marked row's place in the order in which all the rows were compared. Version 2 does not have it.
DUPLICATE_MATCHES: Schema = {
    "row": INT64,
    "part": Field("<i4", digested=True),
    "kept": Field("<i8", digested=True),
    "turn": Field("<i8", digested=True),
    "similarity": Field("<f4"),
}
ITEM_MATCHES: Schema = {"row": INT64, "item": INT64}
ITEMS: Schema = {"text": Field("|u1", ends="ends"), "ends": INT64, "origin": INT64}
Facts = TypeVar("Facts", "DuplicateFacts", "ContaminationFacts")


def matches_of(split: str) -> str:
    return MATCHES + split


def copies_of(name: str) -> str:
    """The name of the attribute that has the sizes of the groups of these duplicates."""
    return COPIES if name == DUPLICATE else f"{name}_{COPIES}"


class Part(msgspec.Struct):
    """A split that was compared: of this dataset, unless it has a URL."""

    split: str
    url: str | None = None
    fingerprint: str | None = None  # of its dataset then
    place: Count = 0  # of its dataset in the command
    rows: Count = 0
    shards: File | None = None  # its list of shards then, by which it is recognised after an append

    def open(self, dataset: Dataset) -> Dataset:
        """The part's dataset, given the one that refers to it. Raises unless it still has the compared rows."""
        if self.url is None:
            return dataset
        partner = Dataset.open(self.url)
        if not self.is_in(partner):
            raise DataError(f"{self.url} holds other rows now.")
        return partner

    def is_in(self, partner: Dataset) -> bool:
        if partner.manifest.fingerprint == self.fingerprint:
            return True
        if self.shards is None or self.split not in partner.manifest.splits:
            return False
        return partner.split(self.split).first_shards(self.shards) is not None


class Group(msgspec.Struct):
    """A kept row, and how many rows of any of the datasets are marked against it."""

    split: str
    row: Count
    duplicates: Count


class DuplicateFacts(msgspec.Struct):
    """What `dedup` stores about its run, beside the marks."""

    method: list[Any]  # of the signatures
    parts: list[Part]
    largest_groups: list[Group]
    revision: int = 1
    # The same in all datasets that were compared together: a hash of this comparison, and of the one that it extends.
    runs: list[str] = []
    preferred_by: str = ""  # a hash of the attributes that --prefer has read
    relies_on: list[Count] | None = None  # the parts that hold the kept row of one of its marks. None in version 2

    @property
    def partners_relied_on(self) -> dict[int, Part]:
        """The parts of other datasets that hold the kept row of some mark, by their numbers."""
        numbers = range(len(self.parts)) if self.relies_on is None else self.relies_on
        return {number: self.parts[number] for number in numbers if self.parts[number].url}


class TestFile(msgspec.Struct):
    name: str
    items: Count
    too_short: Count
    rows: Count = 0  # that hold one of its items


class ContaminationFacts(msgspec.Struct):
    """What `decontaminate` stores about its run, beside the marks."""

    method: str
    files: list[TestFile]
    revision: int = 1
    fingerprints: list[str] = []  # of the files, where those are indexes of test images


def facts_of(dataset: Dataset, name: str, kind: type[Facts]) -> Facts | None:
    """The facts of an attribute of marks. None if it is missing, or if `--keep` or the other job has made it."""
    attribute = dataset.manifest.attributes.get(name)
    if not (attribute and attribute.explains_its_marks) or ("items" in attribute.evidence) == (kind is DuplicateFacts):
        return None
    try:
        return msgspec.convert(attribute.facts, kind)
    except msgspec.ValidationError as error:
        raise DataError(f"The attribute {name!r} of {dataset.folder.url} is damaged: {error}") from None


def marks_in(dataset: Dataset, kind: type[Facts]) -> dict[str, Facts]:
    """The facts of each attribute that `dedup`, or else `decontaminate`, has made, by its name."""
    return {name: facts for name in dataset.manifest.attributes if (facts := facts_of(dataset, name, kind))}


def partners_of(dataset: Dataset) -> dict[str, Part]:
    """By its URL, a part of each other dataset that `dedup` has compared this one with."""
    return partners_in(marks_in(dataset, DuplicateFacts).values())


def partners_in(marks: Iterable[DuplicateFacts]) -> dict[str, Part]:
    """By its URL, a part of each other dataset that was compared for these marks."""
    return {part.url: part for facts in marks for part in facts.parts if part.url}


def faulty_marks(dataset: Dataset, name: str) -> str | None:
    """What is wrong with marks that format version 2 stored. None for any other attribute."""
    attribute = dataset.manifest.attributes.get(name)
    if not (attribute and attribute.explains_its_marks) or attribute.facts.get("revision", 1) >= REVISION:
        return None
    return (
        f"The attribute {name!r} of {dataset.folder.url} is from a faulty method of an earlier release, which could "
        f"mark rows that differ, above all in numbers and operators. Run its command with --overwrite to mend it."
    )


def outdated_attributes(dataset: Dataset, names: Iterable[str]) -> Iterator[str]:
    """A remark for each of these attributes that was computed from another which has changed since."""
    for name in names:
        if name in dataset.manifest.attributes and (changed := dataset.manifest.changed_behind(name)):
            yield (
                f"The attribute {name!r} was computed before {listing(changed)} changed. To renew it, run its command "
                f"again with --overwrite. It is from {dataset.manifest.attributes[name].made_from}"
            )


def changed_partners(dataset: Dataset) -> Iterator[str]:
    """A remark for each dataset that has grown, changed or gone since `dedup` compared this one with it."""
    for url, part in partners_of(dataset).items():
        if is_local(url) or not dataset.folder.is_local:  # a pulled copy must not need the bucket
            try:
                if part.open(dataset).manifest.fingerprint != part.fingerprint:
                    yield f"{url} has grown since `dedup` compared it with this. Run that again for its new rows."
            except DataError as error:
                yield f"`dedup` compared this with {url}, whose rows are gone: {error}"


def open_partner(dataset: Dataset, url: str) -> Dataset | None:
    """Another dataset of a `dedup` run, or None if it is gone. A pulled copy never looks in a bucket for it."""
    try:
        return Dataset.open(url) if is_local(url) or not dataset.folder.is_local else None
    except DamagedData:
        raise
    except DataError:
        return None


def changed_elsewhere(dataset: Dataset, selection: Selection) -> list[str]:
    """The attributes and selections of other datasets that decided a selection's stand-ins, and have changed."""
    changed = []
    for url, uses in selection.uses_elsewhere.items():
        if partner := open_partner(dataset, url):
            changed += [f"{name} of {url}" for name in partner.manifest.changed_among(uses)]
    return changed


def kept_row(dataset: Dataset, split: str, row: int, name: str = DUPLICATE) -> tuple[Part, int, float] | None:
    """For a duplicate: the row that it resembles, and their similarity."""
    facts = facts_of(dataset, name, DuplicateFacts)
    if facts and (match := _match(dataset, name, split, row)):
        return facts.parts[match["part"]], match["kept"], match["similarity"]
    return None


def matching_item(dataset: Dataset, split: str, row: int, name: str) -> tuple[str, str] | None:
    """For a contaminated row: the test item's file and line, and its text."""
    attribute = dataset.manifest.attributes[name]
    if not (match := _match(dataset, name, split, row)):
        return None
    items, sources, losses = (dataset.read(attribute.evidence[each]) for each in ("items", "sources", "losses"))
    place = Provenance(sources, losses).describe(items, match["item"])
    return place, items.ragged("text")[match["item"]].tobytes().decode(errors="replace")


def matching_image(dataset: Dataset, row: int, name: str) -> tuple[Dataset, int] | None:
    """For a contaminated sample: the test index, and the test image's row in it. Raises if that index has changed."""
    if not ((match := _match(dataset, name, "train", row)) and (facts := facts_of(dataset, name, ContaminationFacts))):
        return None
    items = dataset.read(dataset.manifest.attributes[name].evidence["items"])
    file = int(items.column("file")[match["item"]])
    if (tests := Dataset.open(facts.files[file].name)).manifest.fingerprint != facts.fingerprints[file]:
        raise DataError(f"{tests.folder.url} holds other samples now.")
    return tests, int(items.column("row")[match["item"]])


def read_matches(dataset: Dataset, name: str, split: str, start: int, stop: int) -> dict[str, Array]:
    """Each column of the matches of a range of a split's rows."""
    table = dataset.manifest.attributes[name].evidence[matches_of(split)]
    matches = dataset.read(table)
    low, high = map(matches.column("row").search, (start, stop))
    return {column: matches.column(column).fetch(low, high) for column in table.columns}


def _match(dataset: Dataset, name: str, split: str, row: int) -> dict[str, Any] | None:
    if matches_of(split) not in dataset.manifest.attributes[name].evidence:
        return None
    match = read_matches(dataset, name, split, row, row + 1)
    return {column: values.item() for column, values in match.items()} if len(match["row"]) else None
