"""Streaming the rows of a JSON file that is not JSON Lines: an array, indented objects, or a list within an object.

Such a file may be larger than memory, so `json.load` will not do. Only the brackets and commas around the rows are
parsed here, and the standard library decodes each row from a sliding window. So a row has the same values as in JSON
Lines, with NaN, integers of any size and lone surrogates.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from shardmill.base.errors import listing
from shardmill.jobs.inputs.rows import MAX_ROW_BYTES, TOO_LARGE, Unreadable, normalized_name

TOO_DEEP = "the JSON is nested too deeply; 500 levels is the limit that always holds"
JSON_TOO_LARGE = f"{TOO_LARGE}. If it is an object that holds the list of rows, name that list with --rows-field"
_SPACE = re.compile(r"\s*")


class _Cursor:
    """A position in a JSON text that comes in chunks. Only the text from there to the end of a value is held."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character after white space, or an empty string at the end of the text."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        """Step over `character` if it comes next, and say whether it did."""
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[Any, int]:
        """Decode the next value, and give it with its size. An error at the window's end may only need more text."""
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except RecursionError:
                raise Unreadable(TOO_DEEP) from None
            except ValueError as error:
                near_end = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                )
                if near_end and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise Unreadable(JSON_TOO_LARGE) from None
                if not (near_end and self._extend()):
                    cause = getattr(error, "msg", error)
                    raise Unreadable(f"this is not valid JSON ({cause}), and the rest of the file is lost") from None
            else:
                size = end - self._at
                number_may_go_on = isinstance(value, int | float) and end > len(self._text) - 16
                if not (number_may_go_on and self._extend()):
                    self._at += size
                    return value, size

    def _extend(self) -> bool:
        """Double the window, so that a long value is parsed only a few times. False at the end of the text."""
        parts, added = [self._text[self._at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            if (added := added + len(chunk)) > min(len(parts[0]), MAX_ROW_BYTES // 4):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0


def streamed_rows(chunks: Iterator[str], rows_field: str | None) -> Iterator[tuple[Any, int]]:
    """Each row of a JSON text, with its size in characters.

    The text may be several values in a row. The rows are those values, the items of any that is an array, or the items
    of the list that each holds under the dotted path `rows_field`.
    """
    cursor = _Cursor(chunks)
    while opening := cursor.peek():
        if rows_field is not None:
            yield from _items_at(cursor, rows_field)
        elif opening == "[":
            yield from (cursor.value() for _ in _each_member(cursor, "[]"))
        else:
            yield cursor.value()


def _each_member(cursor: _Cursor, brackets: str) -> Iterator[None]:
    """Stop at each member of the array or object that opens here, for the caller to read that member."""
    opening, closing = brackets[0], brackets[1]
    cursor.accept(opening)
    more = not cursor.accept(closing)
    while more:
        yield
        more = cursor.accept(",")
        if not more and not cursor.accept(closing):
            kind = "array" if opening == "[" else "object"
            raise Unreadable(f"the JSON {kind} is cut or damaged here, and the rest of the file is lost")


def _items_at(cursor: _Cursor, path: str) -> Iterator[tuple[Any, int]]:
    """The items of the list under a dotted path, in the object that opens here."""
    if cursor.peek() != "{":
        raise Unreadable(f"there is no object here that could hold the rows under {path!r}. Is --rows-field right?")
    names, found = [], False
    for _ in _each_member(cursor, "{}"):
        name = cursor.value()[0]
        if not (isinstance(name, str) and cursor.accept(":")):
            raise Unreadable("the JSON object is cut or damaged here, and the rest of the file is lost")
        names.append(name)
        if normalized_name(name) == normalized_name(path):
            if cursor.peek() != "[":
                raise Unreadable(f"the field {name!r} is no list of rows. Is --rows-field right?")
            yield from (cursor.value() for _ in _each_member(cursor, "[]"))
            found = True
        elif normalized_name(path).startswith(f"{normalized_name(name)}."):
            yield from _items_at(cursor, path[len(name) + 1 :])
            found = True
        else:
            cursor.value()
    if not found:
        raise Unreadable(f"there is no field {path!r}, only {listing(names, 30)}. Name the list with --rows-field")
