"""A strict tar scanner that reads headers only: ustar, pax and GNU.

It hops from header to header, and checks their checksums in bulk. Nothing is returned before all are checked.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from xxhash import xxh3_64_intdigest

from shardmill.formats.storage import Source, is_local
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.inputs.streams import refuse_stand_ins

MAX_EXTENDED_HEADER = 1 << 20
_BLOCK = 512
_ZERO = bytes(_BLOCK)
_CHECK_EVERY = 8192
_CUT = "the download is probably incomplete"
_COMPRESSED = {b"\x1f\x8b": "gunzip", b"\x28\xb5\x2f\xfd": "zstd -d", b"\xfd7zXZ\x00": "xz -d", b"BZh91AY": "bunzip2"}
_REGULAR, _WITHOUT_DATA, _EXTENDED = b"0\x007", b"123456", b"xXLKg"
_KINDS = {ord("1"): "link", ord("2"): "link", ord("5"): "folder"}

ReadAt = Callable[[int, int], bytes]  # size, offset


@dataclass
class Scan:
    names: list[bytes] = field(default_factory=list)  # of the regular files
    places: list[tuple[int, int, int, int]] = field(default_factory=list)  # headers' start, offset, size, headers' hash
    skipped: Counter[str] = field(default_factory=Counter)
    members: int = 0


@contextlib.contextmanager
def reading_at(source: Source) -> Iterator[ReadAt]:
    with source.open(block_size=8 << 10) as file:
        if is_local(source.url):
            yield partial(os.pread, file.fileno())
        else:
            yield lambda size, offset: (file.seek(offset), file.read(size))[1]


def scan(read: ReadAt, size: int) -> Scan:
    scanner = _Scanner(read, size)
    try:
        scanner.run()
    finally:
        scanner.check_sums()  # a damaged header explains any later error, so it is the one to report
    scanner.found.members = len(scanner.found.names) + scanner.found.skipped.total()
    return scanner.found


class _Scanner:
    def __init__(self, read: ReadAt, size: int) -> None:
        self._read, self._size = read, size
        self._headers: list[bytes] = []
        self._offsets: list[int] = []
        self.found = Scan()

    def run(self) -> None:
        head = self._read(_BLOCK, 0)
        if head[257:262] != b"ustar":
            refuse_stand_ins(head)
            for magic, command in _COMPRESSED.items():
                if head.startswith(magic):
                    raise Unreadable(
                        f"it is compressed, so offsets into it are useless. Decompress it with `{command}`"
                    )
        position = 0
        while True:
            position = self._skip_end_marker(self._members(position))
            if position >= self._size:
                return

    def _members(self, position: int) -> int:
        """Take members up to the next zero block, and give its offset."""
        read, limit, headers, offsets = self._read, self._size, self._headers, self._offsets
        add_name, add_place = self.found.names.append, self.found.places.append
        while True:
            # One read holds a usual member's pax header, its records and its own header.
            start, data, at = position, read(3 * _BLOCK, position), 0
            name = long_size = None
            while True:
                header = data[at : at + _BLOCK]
                if len(header) < _BLOCK or header == _ZERO:
                    return self._at_end(start + at, header, after_extended=at > 0)
                headers.append(header)
                offsets.append(start + at)
                digits, kind = header[124:136].strip(b" \0"), header[156]
                size = (
                    int(digits, 8)
                    if digits.isdigit() and b"8" not in digits and b"9" not in digits
                    else _large(header, start + at)
                )
                at += _BLOCK
                if kind not in _EXTENDED:
                    break
                if size > MAX_EXTENDED_HEADER or at > 4 * MAX_EXTENDED_HEADER:
                    raise Unreadable(
                        f"the extended header at byte {start + at - _BLOCK:,} is larger than the limit of 1 MiB"
                    )
                records, at = at, at + (size + 511 & -_BLOCK)
                if at + _BLOCK > len(data):
                    data += read(at + _BLOCK - len(data), start + len(data))
                text = data[records : records + size]
                if kind == 76:  # L: a GNU long name
                    name = text.partition(b"\0")[0]
                elif kind != 75 and (size > 32 or b" mtime=" not in text or text.count(b"=") > 1):  # K: a link's target
                    if at > len(data):
                        return self._at_end(start + records, b"cut", after_extended=True)
                    name, long_size = _pax_overrides(text, kind, start + records, name, long_size)
            size = 0 if kind in _WITHOUT_DATA else size if long_size is None else long_size
            position = start + at + (size + 511 & -_BLOCK)
            if position > limit:
                raise Unreadable(
                    f"it ends at byte {limit:,}, inside the data that starts at byte {start + at:,}: {_CUT}"
                )
            if name is None:
                name = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
            if kind in _REGULAR and not name.endswith(b"/"):
                add_name(name)
                add_place((start, start + at, size, xxh3_64_intdigest(data[:at]) >> 1))
            elif kind in b"SM":
                raise Unreadable(
                    f"the member at byte {start:,} is sparse or continued, so its bytes lie in no one place"
                )
            else:
                self.found.skipped["folder" if kind in _REGULAR else _KINDS.get(kind, "special file")] += 1
            if len(headers) >= _CHECK_EVERY:
                self.check_sums()

    def _at_end(self, position: int, block: bytes, after_extended: bool) -> int:
        if block == _ZERO and not after_extended:
            return position
        if block == _ZERO:
            if self._headers[-1][156] == ord("g"):
                return position
            raise Unreadable(f"no member follows the extended header before byte {position:,}")
        where = "inside the header" if block or after_extended else "without its end-of-archive blocks,"
        raise Unreadable(f"it ends {where} at byte {min(position, self._size):,}: {_CUT}")

    def _skip_end_marker(self, position: int) -> int:
        """Past the zero blocks, to the file's end or to the next of several concatenated archives."""
        if (second := self._read(_BLOCK, position + _BLOCK)) != _ZERO:
            problem = "a header is blank" if len(second) == _BLOCK else f"its end-of-archive blocks are cut: {_CUT}"
            raise Unreadable(f"at byte {position:,}, {problem}")
        while data := self._read(1 << 16, position):
            if rest := data.lstrip(b"\0"):
                return position + (len(data) - len(rest) & -_BLOCK)
            position += len(data)
        return self._size

    def check_sums(self) -> None:
        blocks = np.frombuffer(b"".join(self._headers), np.uint8).reshape(-1, _BLOCK)
        stated = blocks[:, 148:156]
        sums = blocks.sum(1, np.int32) - stated.sum(1, np.int32) + 8 * ord(" ")
        usual = ((sums[:, None] >> np.arange(15, -1, -3) & 7) + ord("0") == stated[:, :6]).all(1) & (stated[:, 6] == 0)
        for row in np.flatnonzero(~usual | (stated[:, 7] != ord(" "))).tolist():  # other spellings, or signed sums
            signed = sums[row] - 256 * int((blocks[row] > 127).sum())
            if stated[row].tobytes().strip(b" \0").lstrip(b"0") not in (b"%o" % sums[row], b"%o" % signed):
                what = (
                    "is damaged: its checksum is wrong"
                    if self._offsets[row]
                    else "has a wrong checksum: it is damaged, or this is no tar"
                )
                raise Unreadable(f"the header at byte {self._offsets[row]:,} {what}")
        self._headers.clear()
        self._offsets.clear()


def _large(header: bytes, position: int) -> int:
    """A size in GNU's base 256, or a blank one."""
    if header[124] == 0x80:
        return int.from_bytes(header[125:136], "big")
    if header[124:136].strip(b" \0"):
        raise Unreadable(f"the header at byte {position:,} has no valid size")
    return 0


def _pax_overrides(
    text: bytes, kind: int, position: int, name: bytes | None, size: int | None
) -> tuple[bytes | None, int | None]:
    """Records are `LENGTH KEY=VALUE\\n`, where LENGTH counts the whole record."""
    at, values = 0, {}
    while at < len(text):
        digits = text[at : at + 20].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = text[at + len(digits) + 1 : end - 1].partition(b"=")
        if (
            end <= at
            or not equals
            or text[end - 1 : end] != b"\n"
            or (key == b"size" and not (value.isdigit() and len(value) < 20))
        ):
            raise Unreadable(f"the pax header at byte {position:,} is damaged")
        values[key], at = value, end
    if any(key.startswith(b"GNU.sparse") for key in values):
        raise Unreadable(f"the member at byte {position:,} is sparse, so its bytes lie in no one place")
    if kind == ord("g") and values.keys() & {b"path", b"size"}:
        raise Unreadable(f"the global pax header at byte {position:,} sets a name or size for every member")
    return values.get(b"path") or name, int(values[b"size"]) if b"size" in values else size
