"""`--keep`: input fields that become attributes.

An attribute has one type, and no unit sees enough of a field to know it: one may meet only integers, and the next a
float. A first pass to infer it would read the input twice. So a unit writes each field in chunks, each in the type that
its own values need. The driver then settles the field's type, and a small further stage converts the other chunks.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, require
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute, ValueType
from shardmill.formats.rows.attributes import BUILT_IN, Values
from shardmill.formats.table import PLAIN_NAME, Shard, Table, TableBuilder, TableReader, read_shard, write_shards
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import NumberedUnit, Receipt
from shardmill.jobs.options import as_list
from shardmill.jobs.rows.cells import Spellings, two_spellings_of_a_number
from shardmill.jobs.rows.values import (
    KINDS_OF_TYPE,
    SeenKind,
    ValueKind,
    are_scalars,
    kind_of_value,
    kinds_among,
    parse_cell,
    scalar_as_text,
    type_holding,
)
from shardmill.storage.folder import Folder

_CHUNK_ROWS, _CHUNK_CHARACTERS = 1 << 19, 32 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]").search  # as `surrogateescape` gives it
_AS_TEXT = ":text"
_IS_UNTYPED = "is_untyped"  # among an attribute's facts: it has only nulls, so an append may give it any type


def parse_keep(given: str | Sequence[str]) -> dict[str, str]:
    """Each attribute's name, with its field. `meta.score` is named `score`, and `origin=source` is named `origin`."""
    fields: dict[str, str] = {}
    for text in (text.removesuffix(_AS_TEXT) for text in as_list(given)):
        name, equals, path = text.partition("=")
        if not equals:
            name, path = text.rpartition(".")[2], text
        require(path and re.match(PLAIN_NAME, name), f"--keep takes FIELD or NAME=FIELD, not {text!r}.")
        if fields.get(name) != path:
            taken = {*BUILT_IN, *map(str.lower, fields)}
            require(
                name.lower() not in taken,
                f"--keep {text}: there already is an attribute {name!r}. Give it another name, as in "
                f"--keep my_{name}={path}.",
            )
        fields[name] = path
    return fields


def kept_as_text(given: str | Sequence[str]) -> list[str]:
    """The attributes that are text whatever their values, as `id:text` asks."""
    return sorted(parse_keep([text for text in as_list(given) if text.endswith(_AS_TEXT)]))


class _FieldFacts(msgspec.Struct):
    """What a unit tells of one field."""

    firsts: list[tuple[SeenKind, int]] = []  # each kind of value, with the origin of its first row, in that order
    types: dict[str, list[ValueType]] = {}  # of each split's chunks
    spellings: Spellings = Spellings()
    first_undecodable: int | None = None  # the origin of a value with a byte that the file's encoding lacks


@dataclass
class _Chunk:
    are_cells: bool
    values: list[Any] = field(default_factory=list)
    kinds: set[ValueKind] = field(default_factory=set)
    characters: int = 0


class FieldWriter:
    """Writes one field's values in a unit, and adds the chunks and what it has seen to the unit's receipt."""

    def __init__(self, folder: Folder, name: str, receipt: Receipt) -> None:
        self._folder, self._name, self._receipt = folder, name, receipt
        self._chunks: dict[str, _Chunk] = {}
        self._facts = _FieldFacts()
        self._first_origins: dict[SeenKind, int] = {}

    def append(self, split: str, values: list[Any], origins: Array, are_cells: bool) -> None:
        if split in self._chunks and self._chunks[split].are_cells != are_cells:
            self._write(split)
        if are_cells:
            values = [None if value == "" else value for value in values]
        chunk, kinds = self._chunks.setdefault(split, _Chunk(are_cells)), kinds_among(values)
        self._note_kinds(values, kinds, origins, are_cells)
        chunk.values += values
        chunk.kinds |= kinds
        if kinds == {ValueKind.STRING}:
            text = "".join(filter(None, values))
            chunk.characters += len(text)
            if not text.isascii() and self._facts.first_undecodable is None and _UNDECODED_BYTE(text):
                at = next(at for at, value in enumerate(values) if value and _UNDECODED_BYTE(value))
                self._facts.first_undecodable = int(origins[at])
        if len(chunk.values) >= _CHUNK_ROWS or chunk.characters >= _CHUNK_CHARACTERS:
            self._write(split)

    def finish(self) -> None:
        for split in list(self._chunks):
            self._write(split)
        self._facts.firsts = sorted(self._first_origins.items(), key=lambda first: first[1])
        self._receipt.facts.setdefault("kept", {})[self._name] = self._facts

    def _note_kinds(self, values: list[Any], kinds: set[ValueKind], origins: Array, are_cells: bool) -> None:
        if in_cell := are_cells and kinds == {ValueKind.STRING}:
            cells, values = values, list(map(parse_cell, values))
            self._facts.spellings &= Spellings.of(cells, values)
            kinds = kinds_among(values)
        for kind in kinds:
            known = self._first_origins.get(seen := SeenKind(kind, in_cell))
            if known is None or known > origins[0]:  # another split's values may have come first, with later rows
                at = next(at for at, value in enumerate(values) if value is not None and kind_of_value(value) is kind)
                self._first_origins[seen] = int(origins[at]) if known is None else min(int(origins[at]), known)

    def _write(self, split: str) -> None:
        chunk = self._chunks.pop(split)
        seen = list(map(SeenKind, chunk.kinds))
        type_, values = type_holding(seen), chunk.values
        if not type_ and are_scalars(seen):  # for `:text`. Without that, the driver refuses these kinds
            type_, values = "string", list(map(scalar_as_text, values))
        if type_:
            shards = write_shards(self._folder, VALUE_COLUMNS[type_], Values.of(type_, values).columns)
            self._receipt.beside.setdefault(f"{self._name}/{split}", []).extend(shards)
            self._facts.types.setdefault(split, []).extend(type_ for _ in shards)


def _retype_chunk(
    folder: Folder, chunks: list[tuple[ValueType, bytes]], wanted: ValueType, unit: NumberedUnit
) -> Receipt:
    """Convert one chunk to its field's type."""
    type_, shard = chunks[unit.number]
    columns = read_shard(folder, VALUE_COLUMNS[type_], msgspec.msgpack.decode(shard, type=Shard))
    convert = scalar_as_text if wanted == "string" else parse_cell
    values = list(map(convert, Values.in_shard(type_, columns).to_list()))
    return Receipt({"values": write_shards(folder, VALUE_COLUMNS[wanted], Values.of(wanted, values).columns)})


class FieldMerge:
    """Gathers one field's chunks on the driver. Call `add` with each receipt in order, and then `attribute`."""

    def __init__(
        self,
        build: Build,
        name: str,
        field_: str,
        splits: Sequence[str],
        before: Attribute | None,
        as_text: bool = False,
        remedy: str | None = None,
    ) -> None:
        """`before` is the attribute of the rows that are appended to. `remedy` replaces the advice on `--keep`."""
        self._remedy = remedy
        self._build, self._name, self._field, self._before = build, name, field_, before
        # Stored numbers stay numbers, in an append and where the same command makes its dataset again.
        stored = (
            build.existing.manifest.attributes.get(name) if build.existing and not build.options.overwrite else None
        )
        self._as_text = as_text and not (stored and stored.is_kept and stored.type != "string")
        self._places: dict[SeenKind, str] = {}  # the file and line of the first row of each kind
        self._spellings = Spellings()
        # They stay encoded, since a driver holds hundreds of thousands.
        self._chunks: dict[str, list[tuple[ValueType, bytes]]] = {split: [] for split in splits}
        if before and not before.facts.get(_IS_UNTYPED):
            self._places[SeenKind(KINDS_OF_TYPE[before.type][0])] = "the rows that the dataset holds"

    def add(self, receipt: Receipt, place_of: Callable[[int], str]) -> None:
        facts = msgspec.convert(receipt.facts["kept"][self._name], _FieldFacts)
        for seen, origin in facts.firsts:
            if seen not in self._places:
                self._places[seen] = place_of(origin)
                self._refuse_mixed_kinds(seen)
        if facts.first_undecodable is not None and not (self._as_text or self._remedy):
            raise DataError(
                f"{place_of(facts.first_undecodable)}: the field {self._field!r} has a byte that is no text in the "
                f"file's encoding. Name that with --encoding, or keep such bytes as escapes with "
                f"--keep {self._field}:text."
            )
        self._spellings &= facts.spellings
        for split, types in facts.types.items():
            shards = map(msgspec.msgpack.encode, receipt.beside[f"{self._name}/{split}"])
            self._chunks[split] += zip(types, shards, strict=True)

    def attribute(self, made_from: str, hashes: Mapping[str, Any]) -> Attribute:
        type_, tables = self._settle_type(), dict(self._before.splits) if self._before else {}
        if self._before and self._before.type != type_:  # the old rows are written again too
            for split in list(tables):
                old_chunks = self._chunks_of(self._before.type, tables.pop(split))
                self._chunks[split] = old_chunks + self._chunks.get(split, [])
        retyped = iter(self._retype(type_))
        for split, chunks in self._chunks.items():
            builder = TableBuilder(self._build.folder, VALUE_COLUMNS[type_], tables.get(split))
            for own_type, shard in chunks:
                builder.add([msgspec.msgpack.decode(shard, type=Shard)] if own_type == type_ else next(retyped))
            tables[split] = builder.write()
        facts = {} if self._places else {_IS_UNTYPED: True}
        return Attribute(type=type_, splits=tables, facts=facts, made_from=made_from, **hashes)

    def _settle_type(self) -> ValueType:
        if self._as_text:
            return "string"
        type_, in_cells = type_holding(self._places), [seen.in_cell for seen in self._places]
        assert type_
        if type_ == "string" and not (self._before and self._before.type == "string"):
            self._warn_of_numbers_as_text()
        if type_ not in ("integer", "float") or not any(in_cells):
            return type_
        if all(in_cells) and self._spellings.are_identifiers(self._field, type_):
            self._build.outcome.remarks.append(f"The field {self._field!r} holds identifiers, so it is stored as text.")
            return "string"
        if not (clash := self._two_spellings_of_a_number(type_)):
            return type_
        found = f"The field {self._field!r} has both {clash[0]} and {clash[1]}, which would become one number"
        if not all(in_cells):
            raise DataError(f"{found}, and other rows have numbers. Write them alike, or keep all as text.")
        self._build.warn(f"{found}, so it is stored as text. To compare it as a number, write {self._name}::double.")
        return "string"

    def _two_spellings_of_a_number(self, type_: ValueType) -> list[str]:
        if self._spellings.are_shortest:
            return []
        chunks = (shard for own in self._chunks.values() for own_type, shard in own if own_type == "string")
        shards = [msgspec.msgpack.decode(shard, type=Shard) for shard in chunks]
        return two_spellings_of_a_number(self._build, self._name, shards, type_)

    def _warn_of_numbers_as_text(self) -> None:
        texts = [place for seen, place in self._places.items() if seen.kind is ValueKind.STRING]
        others = [(seen.kind, place) for seen, place in self._places.items() if seen.kind is not ValueKind.STRING]
        if others:
            (kind, place), (_, place_of_last_kind) = others[0], others[-1]
            other_place = texts[0] if texts else place_of_last_kind
            self._build.warn(
                f"Warning: the field {self._field!r} is stored as text. It is {kind.value} in "
                f"{place}, but not in {other_place}. Mend that, or say --keep {self._field}:text."
            )

    def _chunks_of(self, type_: ValueType, table: Table) -> list[tuple[ValueType, bytes]]:
        reader = TableReader(self._build.folder, table)
        return [(type_, msgspec.msgpack.encode(reader.shard(number))) for number in range(len(reader.shards))]

    def _retype(self, wanted: ValueType) -> list[list[Shard]]:
        others = [chunk for chunks in self._chunks.values() for chunk in chunks if chunk[0] != wanted]
        if not others:
            return []
        sizes = (msgspec.msgpack.decode(shard, type=Shard).size for _, shard in others)
        units = [NumberedUnit(number, size, f"chunk {number:,} of {self._name}") for number, size in enumerate(sizes)]
        work = partial(_retype_chunk, self._build.folder, others, wanted)
        receipts = self._build.receipts(f"make {self._name} {wanted}", work, units, others)
        return [receipt.shards["values"] for receipt in receipts]

    def _refuse_mixed_kinds(self, new: SeenKind) -> None:
        if type_holding(self._places) or (self._as_text and are_scalars(self._places)):
            return
        found = f"{self._places[new]}: the field {self._field!r} is {new.kind.value}"
        if new.kind is ValueKind.TOO_LONG_INTEGER:
            raise DataError(f"{found}. {self._how_to_keep_text}")
        if not type_holding([new]):
            remedy = self._remedy or f"Keep a value inside it, as in --keep {self._field}.NAME, or convert it first."
            raise DataError(f"{found}, and an attribute is a number, a boolean or a string. {remedy}")
        earlier = [seen for seen in self._places if seen != new]
        clashing = [seen for seen in earlier if not type_holding([seen, new])]
        # The new kind may go with each of the earlier ones alone, and only not with all.
        blamed = clashing[:1] if clashing else earlier
        others = " and ".join(f"{seen.kind.value} in {self._places[seen]}" for seen in blamed)
        raise DataError(f"{found}, and it is {others}. An attribute has one type. {self._how_to_keep_text}")

    @property
    def _how_to_keep_text(self) -> str:
        return self._remedy or f"To keep all its values as text, say --keep {self._field}:text."
