"""Reading one field of records as `dedup` and `decontaminate` read tokenized rows: as words, and as hashes of text.

The field holds text, or a list of messages, as prompts for reinforcement learning often do. The user's last message and
all that follows it count as an example's trained part does. What comes before is the *context*, and counts as an
example's prompt. So rows are not alike merely because they share a system prompt or few-shot examples.

A message's text is all that it says: its content, its reasoning, and its calls with their arguments. Two records with
an image or a sound are not known to be alike by their text, so those have no parts to compare, but can be searched.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.base.errors import listing
from shardmill.formats.dataset import Dataset
from shardmill.jobs.attach.text_processor import field_of_each
from shardmill.jobs.frame.build import NothingToStore
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.shuffle import RowRange
from shardmill.jobs.stored.reader import RecordRows
from shardmill.jobs.stored.rows import RowReader
from shardmill.jobs.stored.tokens import Chunk, RowPart, TokenReader
from shardmill.jobs.text.words import Words

WITHOUT_TEXT, WITH_MEDIA = "without_text", "with_media"  # findings
_SYSTEM_ROLES, _USER_ROLES = ("system", "developer"), ("user", "human", "")
_NOT_SAID = {"role", "from", "type", "id", "call_id", "tool_call_id", "tool_use_id", "weight", "loss"}  # of a message
_ARGUMENTS = ("arguments", "input")  # of a call
_MEDIA = re.compile("image|audio|video|file|document")  # in a part's type


class _Message(NamedTuple):
    role: str  # empty for plain text
    text: str

    @property
    def with_its_role(self) -> str:
        """The user's goes without saying, so that a question is the same as text and as a message."""
        return self.text if self.role in _USER_ROLES + _SYSTEM_ROLES else f"{self.role}\n{self.text}"


class RecordTexts(RecordRows):
    """A batch of records, with the methods by which `TokenRows` gives its text."""

    reader: "RecordTextReader"

    def has_text(self, part: RowPart) -> Array:
        return np.array([bool(text) for text in self.text_of(part)], bool)

    def text_of(self, part: RowPart) -> list[str]:
        if part not in self._texts:
            self._texts[part] = self._join_messages(part)
        return self._texts[part]

    def _join_messages(self, part: RowPart) -> list[str]:
        if part == "all":  # without roles, which would interrupt a test item of several turns
            return ["\n\n".join(message.text for message in row) for row in self._messages]
        halves = (_context_and_rest(row)[part == "trained"] for row in self._messages)
        texts = ("\n\n".join(message.with_its_role for message in half) for half in halves)
        return ["" if has_media else text for text, has_media in zip(texts, self.has_media, strict=True)]

    @cached_property
    def has_media(self) -> Array:
        return np.array(list(map(_has_media, self._values)), bool)

    def words(self, strict: bool, part: RowPart = "all") -> Iterator[Chunk]:
        """The rows' normalized words. The bytes of the texts stand in for ids."""
        texts = self.text_of(part)
        data, lengths = pack_bytes([text.encode() for text in texts])
        yield Chunk(Words.of(texts, strict), data, offsets_of(lengths))

    def hash_text(self, new_hasher: Callable[[bytes], Any], part: RowPart = "all") -> list[Any]:
        return [new_hasher(text.encode()) for text in self.text_of(part)]

    @cached_property
    def _texts(self) -> dict[RowPart, list[str]]:
        return {}

    @cached_property
    def _messages(self) -> list[list[_Message]]:
        return [list(_messages_in(value)) for value in self._values]

    @cached_property
    def _values(self) -> list[Any]:
        return field_of_each(self, self.reader.field)


class RecordTextReader(RowReader[RecordTexts]):
    """Reads the text in one field of a record store."""

    rows_type = RecordTexts
    batch_values = 1 << 19

    def __init__(self, dataset: Dataset, split: str, field: str) -> None:
        super().__init__(dataset, split)
        self.field = field

    def remark_on(self, lacking: Finding) -> str:
        """A sentence on the records that have no text in the field. Raises if those are all."""
        url = self.dataset.folder.url
        if lacking.count == len(self.split):
            [record] = next(self.batches(RowRange(0, 1, 0))).records
            raise NothingToStore(
                f"No record of {url} has text or messages in {self.field!r}. The first one has "
                f"{listing(list(map(str, record)), 30)}. Name a field with --text-field."
            )
        return (
            f"Not compared, since they have no text in {self.field!r}: {lacking.count:,} records of {url}, the first "
            f"from {self.place_of(lacking.first_rows[0])}."
        )


def text_reader(dataset: Dataset, split: str, field: str) -> TokenReader | RecordTextReader:
    """A reader whose batches give words. `field` is the one to read of a record."""
    return TokenReader(dataset, split) if dataset.manifest.traits.has_ids else RecordTextReader(dataset, split, field)


def _context_and_rest(messages: list[_Message]) -> tuple[list[_Message], list[_Message]]:
    """Plain texts have no context. A system message is context wherever it stands."""
    first = max((place for place, each in enumerate(messages) if each.role and each.role in _USER_ROLES), default=0)
    later_context = [each for each in messages[first:] if each.role in _SYSTEM_ROLES]
    return messages[:first] + later_context, [each for each in messages[first:] if each.role not in _SYSTEM_ROLES]


def _messages_in(value: Any) -> Iterator[_Message]:
    """The messages that are not blank, in a text, a message, or a list of those."""
    if isinstance(value, list | tuple):
        for member in value:
            yield from _messages_in(member)
    elif isinstance(value, str | dict) and (text := "\n\n".join(_said_in(value))).strip():
        role = (value.get("role") or value.get("from") or "") if isinstance(value, dict) else ""
        yield _Message(str(role), text)


def _has_media(value: Any) -> bool:
    """Whether a message, or a list of them, has a part such as an image or a sound."""
    if isinstance(value, dict):
        return _is_a_medium(value) or any(_has_media(each) for name, each in value.items() if name not in _ARGUMENTS)
    return isinstance(value, list | tuple) and any(map(_has_media, value))


def _is_a_medium(part: dict[Any, Any]) -> bool:
    return bool(_MEDIA.search(str(part.get("type"))))


def _said_in(value: Any, is_an_argument: bool = False) -> Iterator[str]:
    """The texts and numbers in a message or in a part of one, and the names of a call's arguments."""
    if isinstance(value, list | tuple):
        for member in value:
            yield from _said_in(member, is_an_argument)
    elif isinstance(value, dict):
        if not is_an_argument and _is_a_medium(value):
            return
        for name in sorted(value, key=str):
            if value[name] is not None and (is_an_argument or name not in _NOT_SAID):
                yield from [str(name)] * is_an_argument
                yield from _said_in(value[name], is_an_argument or name in _ARGUMENTS)
    elif value is not None and (text := str(value)):
        yield text
