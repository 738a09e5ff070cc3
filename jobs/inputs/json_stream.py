"""JSON that is one array or a run of indented objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from shardmill.base.errors import listing
from shardmill.jobs.inputs.rows import MAX_ROW_BYTES, TOO_LARGE, Unreadable, folded

TOO_DEEP = "the JSON is nested too deeply; 500 levels is the limit that always holds"
JSON_TOO_LARGE = f"{TOO_LARGE}. If it is an object that holds the list of rows, name that list with --rows-field"
_SPACE = re.compile(r"\s*")


class _Cursor:
    """A window that slides over text which is too large to hold."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character after white space; empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[Any, int]:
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
        """Double the window, so that a long value is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            if (added := added + len(chunk)) > min(len(parts[0]), MAX_ROW_BYTES // 4):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0


def _values(cursor: _Cursor) -> Iterator[tuple[Any, int]]:
    """Each value of a run, or each item where it is an array, with its size."""
    while cursor.peek():
        if cursor.peek() == "[":
            yield from (cursor.value() for _ in _members(cursor, "[]"))
        else:
            yield cursor.value()


def _members(cursor: _Cursor, brackets: str) -> Iterator[None]:
    """Stops at each member of the array or object that opens here, for the caller to read it."""
    opening, closing = brackets[0], brackets[1]
    cursor.accept(opening)
    more = not cursor.accept(closing)
    while more:
        yield
        more = cursor.accept(",")
        if not more and not cursor.accept(closing):
            kind = "array" if opening == "[" else "object"
            raise Unreadable(f"the JSON {kind} is cut or damaged here, and the rest of the file is lost")


def _rows_under(cursor: _Cursor, path: str) -> Iterator[tuple[Any, int]]:
    """For a file of one object, or of a run of them. The list is never held whole."""
    while cursor.peek():
        yield from _items_at(cursor, path)


def _items_at(cursor: _Cursor, path: str) -> Iterator[tuple[Any, int]]:
    if cursor.peek() != "{":
        raise Unreadable(f"there is no object here that could hold the rows under {path!r}. Is --rows-field right?")
    names, found = [], False
    for _ in _members(cursor, "{}"):
        name = cursor.value()[0]
        if not (isinstance(name, str) and cursor.accept(":")):
            raise Unreadable("the JSON object is cut or damaged here, and the rest of the file is lost")
        names.append(name)
        if folded(name) == folded(path):
            if cursor.peek() != "[":
                raise Unreadable(f"the field {name!r} is no list of rows. Is --rows-field right?")
            yield from (cursor.value() for _ in _members(cursor, "[]"))
            found = True
        elif folded(path).startswith(f"{folded(name)}."):
            yield from _items_at(cursor, path[len(name) + 1 :])
            found = True
        else:
            cursor.value()
    if not found:
        raise Unreadable(f"there is no field {path!r}, only {listing(names, 30)}. Name the list with --rows-field")
