"""`manifest.json`: the one file that changes. It is untrusted input, so it holds hashes and plain names, no paths."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.dataset.attachments import Attachment, Attribute, Bank, Selection
from shardmill.formats.dataset.kinds import KINDS, SPLIT_HASH, Kind, Traits
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.table import Count, File, PlainName, Sha256, Table
from shardmill.formats.table.digest import hash_json

MANIFEST = "manifest.json"
VERSION = 3
MAX_MANIFEST_BYTES = 16 << 20
AS_RUN = "tokenizer.as-run.json"  # among a tokenizer's files: the one on the Hub is not always what AutoTokenizer runs


class Vocabulary(msgspec.Struct):
    """What the ids mean. An import without `--tokenizer` knows the sizes alone."""

    size: Count  # len(tokenizer)
    id_limit: Count  # the largest id plus one; larger than `size` in a sparse vocabulary
    name: str | None = None
    identity: Sha256 | None = None
    pad_id: Count = 0
    special_tokens: dict[str, Count] = {}
    files: dict[PlainName, File] = {}

    @property
    def folder(self) -> str:
        return f"tokenizer-{hash_json(self.files)[:16]}"

    @property
    def dtype(self) -> str:
        return "<u2" if self.id_limit <= 1 << 16 else "<u4"


class Manifest(msgspec.Struct, kw_only=True):
    format: Literal["shardmill"] = "shardmill"
    version: int = VERSION
    kind: Kind
    fingerprint: str = ""
    options: dict[str, Any] = {}  # those that shape the content, which an append must repeat
    tokenizer: Vocabulary | None = None
    engine: str | None = None
    engine_reason: str | None = None
    boundaries: bool = True  # false where an import could not know where documents end
    ledger: Ledger
    splits: dict[PlainName, Table]
    sources: Table
    losses: Table
    fields: dict[str, Count] = {}  # tars: how many samples have each field
    lookup: Table | None = None  # tars: sorted runs of key hashes, with their rows
    duplicate_keys: Count = 0  # tars: keys that several samples have
    banks: dict[PlainName, Bank] = {}
    attributes: dict[PlainName, Attribute] = {}
    selections: dict[PlainName, Selection] = {}
    request: str = ""  # a hash of the command that wrote this, to recognise its repetition
    command: dict[str, Any] = {}  # that command's options, to say how another one differs
    revision: int = 1  # of the job's computation, which rises when the same command would give other rows
    superseded: list[Sha256] = []  # files of earlier manifests, kept for loaders that are still open
    outgrown: list[Sha256] = []  # lists of shards of the previous manifest, which longer ones have replaced

    def __post_init__(self) -> None:
        columns = [table.columns.keys() - {SPLIT_HASH} for table in self.splits.values()]
        if not columns or any(own != self.traits.columns for own in columns):
            raise ValueError(f"its splits are not those of a {self.kind} dataset")
        if self.traits.has_ids != (self.tokenizer is not None) or self.traits.is_index != (self.lookup is not None):
            raise ValueError(f"its parts are not those of a {self.kind} dataset")
        if len(self.attachments) < len(self.banks) + len(self.attributes) + len(self.selections):
            raise ValueError("two of its attachments have one name")
        if any(name in self.splits or chosen.split not in self.splits for name, chosen in self.selections.items()):
            raise ValueError("a selection has a split's name, or lists rows of none")
        for attribute in self.attributes.values():
            if any(name not in self.splits or t.rows > self.splits[name].rows for name, t in attribute.splits.items()):
                raise ValueError("an attribute has values for rows that are not there")

    @property
    def traits(self) -> Traits:
        return KINDS[self.kind]

    @property
    def attachments(self) -> dict[str, Attachment]:
        return {**self.banks, **self.attributes, **self.selections}

    def with_attachments(self, attachments: Mapping[str, Attachment]) -> "Manifest":
        """A copy that has these and no others."""
        return msgspec.structs.replace(
            self,
            banks={name: each for name, each in attachments.items() if isinstance(each, Bank)},
            attributes={name: each for name, each in attachments.items() if isinstance(each, Attribute)},
            selections={name: each for name, each in attachments.items() if isinstance(each, Selection)},
        )

    def changed_since(self, selection: Selection) -> list[str]:
        """Of the attributes and selections that a selection was made from, those that have grown or changed since."""
        return self.changed_among(selection.uses)

    def changed_among(self, contents: Mapping[str, str]) -> list[str]:
        """Of some attributes and selections, each given with a hash of its content, those that have another now."""
        now = self.attributes | self.selections
        return [name for name, then in contents.items() if name in now and now[name].content != then]

    def own_tables(self) -> list[Table]:
        """Those that are not attached."""
        return [*self.splits.values(), self.sources, self.losses, *filter(None, [self.lookup])]

    def tables(self) -> Iterator[Table]:
        yield from self.own_tables()
        for attachment in self.attachments.values():
            yield from attachment.tables()

    def content_fingerprint(self) -> str:
        return hash_json([self.kind, {name: table.digests for name, table in self.splits.items() if table.rows}])

    def encode(self) -> bytes:
        self.fingerprint = self.content_fingerprint()
        body = json.loads(msgspec.json.encode(self))
        data = json.dumps({**body, "checksum": hash_json(body)}, indent=1).encode() + b"\n"
        if len(data) > MAX_MANIFEST_BYTES:
            raise DataError(f"The manifest would pass its limit of {MAX_MANIFEST_BYTES >> 20} MiB: too many splits.")
        return data


def decode_manifest(data: bytes, url: str) -> Manifest:
    if len(data) > MAX_MANIFEST_BYTES:
        raise DataError(f"{url} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, the limit for a manifest.")
    try:
        body = json.loads(data)
        if not isinstance(body, dict) or body.get("format") != "shardmill":
            raise DataError(f"{url} is not a shardmill manifest.")
        if isinstance(version := body.get("version"), int) and version > VERSION:
            raise DataError(f"{url} has format version {version}, and this shardmill reads up to {VERSION}. Upgrade.")
        if body.pop("checksum", None) != hash_json(body):
            raise ValueError("its checksum does not match")
        return msgspec.convert(body, Manifest)
    except DataError:
        raise
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DataError(f"{url} is damaged: {error}. Restore it from a copy, or build the dataset again.") from None
