"""What a command asks for, and how that differs from what a folder holds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import Manifest, Vocabulary
from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.formats.table.digest import hash_json
from shardmill.storage.files import Source

USER_CODE = "the map function"  # as every message names it where it has failed
KNOWN_BY_SOURCE = "source:"  # begins a function's hash. Earlier releases stored one that cannot be computed again
EARLIER_HASH = "earlier_map"  # in a stored command
NO_FUNCTION = hash_json("None")  # as stored requests of `records` have it
_UNSET: dict[str, Any] = {"keep": {}, "where": None, "split_by": None}  # in datasets from before these options
_HASHED = {
    "map": "another --map function, or before its code or values changed",
    "chat_template": "another chat_template",
    "tokenizer_files": "other tokenizer files",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    title: str  # the command's name
    kind: Kind
    # All that shapes the result. Stored datasets hold its hash, so a new option may join only where it is set.
    identity: object = None
    sources: Sequence[Source] = ()
    options: dict[str, Any] = field(default_factory=dict)  # by the names that users know
    vocabulary: Vocabulary | None = None
    revision: int = 1  # raise it when a release makes other rows from the same command
    runs_user_code: bool = False
    keeps: Sequence[str] = ()  # the attributes that it makes along with the rows

    @cached_property
    def digest(self) -> str:
        return hash_json(self.options if self.identity is None else self.identity)

    @property
    def tokenizer(self) -> str | None:
        return self.vocabulary.identity if self.vocabulary else None

    def difference(self, manifest: Manifest, entries: list[SourceEntry], appending: bool) -> str | None:
        """Why a dataset with these sources is not the result of this request, as part of a sentence."""
        if manifest.kind != self.kind:
            return f"it is a {manifest.kind} dataset"
        if manifest.tokenizer and manifest.tokenizer.identity != self.tokenizer:
            return f"it was made with another tokenizer, {manifest.tokenizer.name or 'an unknown one'}"
        stored = _UNSET | manifest.options | manifest.command
        if has_another_kind_of_hash := self.cannot_tell_its_function_in(manifest):
            del stored["map"]
        if option := differing_option(stored, self.options):
            return f"it {option}"
        if not appending and (source := self._extra_source(entries)):
            return source
        # An earlier revision hashed its request in its own way.
        if (manifest.revision != self.revision or has_another_kind_of_hash) and not appending:
            has_limit = self.options.get("max_samples") or self.options.get("max_tokens")
            return None if has_limit else self._new_source(entries)
        if manifest.request != self.digest:
            return self._new_source(entries) or "its inputs came in another order, or were read in another way"
        return None

    def cannot_tell_its_function_in(self, manifest: Manifest) -> bool:
        """Whether both have a function, and only making the rows again can show that it is the same."""
        stored, given = (options.get("map") or NO_FUNCTION for options in (manifest.command, self.options))
        return NO_FUNCTION not in (stored, given) and not stored.startswith(KNOWN_BY_SOURCE)

    def earlier_hash_of_its_function(self, manifest: Manifest) -> str | None:
        """The one that an earlier release stored. Sources that were read under it still hold it after an append."""
        return manifest.command.get("map" if self.cannot_tell_its_function_in(manifest) else EARLIER_HASH)

    def _extra_source(self, entries: list[SourceEntry]) -> str | None:
        by_url = {source.url: source for source in self.sources}
        for entry in entries:
            if entry.url not in by_url:
                return f"it holds {entry.name}, which is not among this command's inputs"
            if by_url[entry.url] != Source(entry.url, entry.size, entry.stamp):
                return f"{entry.name} has changed since"
        return None

    def _new_source(self, entries: list[SourceEntry]) -> str | None:
        held = {entry.url for entry in entries}
        return next((f"it does not hold {source.url}" for source in self.sources if source.url not in held), None)


def differing_option(stored: dict[str, Any], given: dict[str, Any]) -> str | None:
    """Options that only one side knows are left to the request's hash."""
    for name, value in json.loads(json.dumps(given)).items():
        if stored.get(name, value) != value:
            if name in _HASHED:
                return f"was made with {_HASHED[name]}"
            return f"was made with {name} = {stored[name]!r:.200}, and this command has {value!r:.200}"
    return None
