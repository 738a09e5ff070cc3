"""Reading test items: each text in the named fields of the files that `decontaminate` is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import pack_bytes
from shardmill.formats.rows.evidence import ITEMS
from shardmill.jobs.inputs.rows import MISSING, Rejected, Row, Unreadable, as_text, find_field, no_such_field, utf8
from shardmill.jobs.rows.recipe import Encoded, Parsed, parse_each

MOST_ITEM_BYTES = 128 << 20
TOO_MANY_ITEMS = (
    f"The test items have more than {MOST_ITEM_BYTES >> 20} MiB of text, the limit. Name fewer with --field."
)


@dataclass
class ItemRecipe:
    """Each text in the named fields, or anywhere in the row, is an item of its own."""

    fields: list[str]
    schema = ITEMS

    def parse(self, rows: list[Row]) -> Parsed:
        return parse_each(rows, self._parse_row)

    def encode(self, parsed: Parsed) -> Encoded:
        text, lengths = pack_bytes([text for texts in parsed.items for text in texts])
        owners = np.repeat(np.arange(len(parsed.items)), list(map(len, parsed.items)))
        return Encoded({"text": text, "ends": lengths}, items=owners)

    def _parse_row(self, row: dict[str, Any]) -> tuple[list[bytes], bytes] | Rejected:
        values = [find_field(row, name) for name in self.fields] if self.fields else [row]
        if all(value is MISSING for value in values):
            raise Unreadable(no_such_field(self.fields, row, "--field"))
        texts = [utf8(text) for text in _texts_in(values) if text.strip()]
        return (texts, b"".join(texts)) if texts else Rejected("no text")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(member)
    elif isinstance(text := as_text(value), str):
        yield text
