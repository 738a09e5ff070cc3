"""What a command asks for, and whether a stored dataset is its result.

Two commands are the same if they have the same inputs, the same tokenizer and the same named options. Comparing one
hash of all that would fail as soon as a release adds an option. So a manifest stores the options by name, and they are
compared one by one. A name that the manifest lacks has its default, or the one that `earlier_versions.py` gives.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import Manifest, Vocabulary
from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.earlier_versions import completed_command, is_made_from
from shardmill.storage.files import Source

_INPUTS = "inputs"  # the name under which a stored command has the hash of its sources
# What to say of the options whose values are hashes.
_HASHED = {
    "files": "other files, or with files that have changed since",
    "map": "another --map function, or before its code or values changed",
    "weights": "another model, or one whose files have changed since",
    "chat_template": "another chat_template",
    "tokenizer_files": "other tokenizer files",
    "layout": "files that have changed since, or were described in another way",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that decides a command's result. A job gives one to `Build.name`, or to a `DatasetUpdate`."""

    title: str  # the command, as people would call it
    kind: Kind
    options: dict[str, Any] = field(default_factory=dict)  # `Options.shaping()`, with what the job has resolved
    defaults: dict[str, Any] = field(default_factory=dict)  # of those options, for a dataset that is older than one
    sources: Sequence[Source] = ()
    vocabulary: Vocabulary | None = None
    revision: int = 1  # raise it when a release makes other rows from the same command
    keeps: Sequence[str] = ()  # the attributes that the command makes along with the rows
    # Where the input is a dataset: given a manifest and its sources, why it does not hold just that dataset's rows.
    compare_with_source: Callable[[Manifest, list[SourceEntry]], str | None] | None = None

    @cached_property
    def digest(self) -> str:
        """A hash that names this request's unfinished work."""
        return hash_json([self.title, self.kind, self.options, self.sources, self.tokenizer])

    @cached_property
    def command(self) -> dict[str, Any]:
        """The options as a manifest stores them, with a hash of the sources among them."""
        return self.options | {_INPUTS: hash_json(self.sources)}

    @property
    def tokenizer(self) -> str | None:
        return self.vocabulary.identity if self.vocabulary else None

    def stored_command(self, manifest: Manifest) -> dict[str, Any]:
        """The options of the last command that wrote a dataset. An option that nothing tells of is left out."""
        return completed_command(manifest, self.options, self.defaults)

    def can_be_compared_with(self, manifest: Manifest) -> bool:
        """Whether the manifest tells of each option. If not, only making the rows again shows the commands equal."""
        return self.options.keys() <= self.stored_command(manifest).keys()

    def difference(self, manifest: Manifest, entries: list[SourceEntry] | None, appending: bool) -> str | None:
        """Why a dataset is not this request's result, as a clause. `entries` are its sources, unless they are lost."""
        if manifest.kind != self.kind:
            return f"it is a {manifest.kind} dataset"
        if manifest.tokenizer and manifest.tokenizer.identity != self.tokenizer:
            return f"it was made with another tokenizer, {manifest.tokenizer.name or 'an unknown one'}"
        if option := differing_option(self.stored_command(manifest), self.options):
            return f"it {option}"
        if self.compare_with_source:
            return self.compare_with_source(manifest, entries or [])
        if manifest.rewritten_from and not appending:
            return f"it holds rows of the dataset {manifest.rewritten_from[0].url}"
        by_url = {source.url: source for source in self.sources}
        own_entries = [entry for entry in entries or () if entry.url in by_url or not appending]
        for entry in own_entries:
            if entry.url not in by_url:
                return f"it holds {entry.name}, which is not among this command's inputs"
            if by_url[entry.url] != Source(entry.url, entry.size, entry.stamp):
                return f"{entry.name} has changed since"
        if _INPUTS in manifest.command:
            has_these_inputs = manifest.command[_INPUTS] == self.command[_INPUTS]
        else:
            has_these_inputs = entries is None or is_made_from(own_entries, self.sources, self.options, appending)
        if has_these_inputs:
            return None
        held = {entry.url for entry in own_entries}
        lacking = (f"it does not hold {url}" for url in by_url if url not in held)
        return next(lacking, "its inputs came in another order, or were read in another way")


def differing_option(stored: Mapping[str, Any], given: dict[str, Any]) -> str | None:
    """Describe the first option to which the two give different values, as a clause about the dataset."""
    for name, value in json.loads(json.dumps(given)).items():
        if stored.get(name, value) != value:
            if name in _HASHED:
                return f"was made with {_HASHED[name]}"
            return f"was made with {name} = {stored[name]!r:.200}, and this command has {value!r:.200}"
    return None
