"""What a manifest of format version 1 or 2 does not say about the command that wrote it.

Version 1 stored only the options that an append must repeat. Version 2 also stored the others of its last command.
Neither stored its list of inputs. When the default of an option changes, the old default joins the tables here.
"""

from collections.abc import Sequence
from typing import Any

from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.formats.table.digest import hash_json
from shardmill.storage.files import Source

# How shardmill tokenized rows, where a manifest does not name these options. An append must repeat them.
_FIXED_DEFAULTS: dict[str, Any] = {
    "tokenizer_as_saved": False,
    "special_as_text": False,
    "encode_apart": True,
    "template_arg": {},
    "split_by": None,
}
_OTHER_DEFAULTS: dict[str, Any] = {"keep": {}, "where": None, "split_by": None}
# Jobs work these out from the dataset itself, so any value agrees with a manifest that lacks them.
_FOLLOWED = ("as_written", "accept_loss")
_NO_FUNCTION = hash_json("None")  # the `map` of records that were stored without one
SOURCE_HASH = "source:"  # begins the hash of a function since version 3. Earlier hashes cannot be computed again


def fixed_options(manifest: Manifest) -> dict[str, Any]:
    """The options that an append must repeat. An import has almost none, until its first append settles them."""
    implied = {name: manifest.command.get(name, default) for name, default in _FIXED_DEFAULTS.items()}
    return (implied if manifest.engine else {}) | manifest.options


def completed_command(manifest: Manifest, given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """All that is known of the options of a dataset's last command, to compare with the `given` ones."""
    followed = {name: given[name] for name in _FOLLOWED if name in given}
    today = defaults if manifest.command else {}  # version 1 had options that it did not store
    command = today | _OTHER_DEFAULTS | followed | fixed_options(manifest) | manifest.command
    if command.get("map") == _NO_FUNCTION:
        command["map"] = None
    if given.get("map") and command.get("map") and not command["map"].startswith(SOURCE_HASH):
        del command["map"]
    return command


def is_made_from(
    entries: list[SourceEntry], sources: Sequence[Source], options: dict[str, Any], appending: bool
) -> bool:
    """Whether the stored sources are what one command takes from these: in order, read alike, and up to its limits."""
    rows, tokens = sum(entry.taken.rows for entry in entries), sum(entry.taken.tokens for entry in entries)
    max_rows, max_tokens = options.get("max_samples", 0), options.get("max_tokens", 0)
    if 0 < max_rows < rows or len({entry.read_as for entry in entries}) > 1:
        return False
    is_at_a_limit = 0 < max_rows == rows or 0 < max_tokens <= tokens
    # A limit explains why the last sources are missing. After a whole source, those of an append may as well be new.
    may_lack_sources = is_at_a_limit and not (appending and entries[-1].taken.complete)
    expected = sources[: len(entries)] if may_lack_sources else sources
    are_whole = all(entry.taken.complete for entry in (entries[:-1] if is_at_a_limit else entries))
    return are_whole and [entry.url for entry in entries] == [source.url for source in expected]


def reading_key_of_version_1(reading: dict[str, Any]) -> str:
    """The `read_as` that version 1 stored for a `Reading`'s fields. Its CSV files may give other rows today."""
    names = ("input_format", "encoding", "separator", "delimiter", "quoting", "skip_lines", "fields", "stream_text")
    return hash_json({name: reading[name] for name in names} | {"drop_nulls": reading["as_json"]})[:16]
