"""From a page's bytes to its text.

A browser believes the HTTP header, and shows mojibake where that is wrong, as it is for every server that calls all its
pages Latin-1 or UTF-8. Here a declaration counts only if the bytes fit it. In order: a byte-order mark; UTF-8, which
other encodings hardly ever pass for; the header and the page's own declaration; and last uchardet's guess.
"""

import codecs
import contextlib
import re
from collections.abc import Iterator

from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_IN_HEADER = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
# resiliparse looks only at the first kilobyte, and does not say whether it found a declaration or guessed.
_IN_PAGE = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_COMMENT = re.compile(rb"<!--.*?(-->|$)", re.DOTALL)
_DECLARED_WITHIN_BYTES = 64 << 10
_STRAY_BYTES = 8  # so many may stand in declared UTF-8, as in a comment, however few its other characters beyond ASCII
# On the web these names mean the supersets, of which Python's codecs with the same names lack some characters.
_SUPERSETS = {"shift_jis": "cp932", "euc_kr": "cp949", "gbk": "gb18030", "big5": "big5hkscs", "iso8859-11": "cp874"}
_LATIN = "cp1252"


def is_utf16(body: bytes, content_type: str) -> bool:
    return (_certain_codec(body, _codec_in_header(content_type)) or "").startswith("utf-16")


def decode(body: bytes, content_type: str, is_html: bool, is_whole: bool) -> str | None:
    """The text of a body, with U+FFFD for the odd invalid byte. None if no encoding fits it."""

    def decoded(codec: str) -> str:  # a body that was cut may end inside a character
        return codecs.getincrementaldecoder(codec)("replace").decode(body, final=is_whole)

    in_header = _codec_in_header(content_type)
    if codec := _certain_codec(body, in_header):
        return decoded(codec)
    as_utf8 = decoded("utf-8")
    invalid = as_utf8.count("\ufffd") - body.count("\ufffd".encode()) if "\ufffd" in as_utf8 else 0
    if not invalid and b"\x1b$" not in body:  # that escape begins Japanese in ISO-2022-JP, which is valid ASCII
        return as_utf8

    found = _IN_PAGE.search(_COMMENT.sub(b"", body[:_DECLARED_WITHIN_BYTES])) if is_html else None
    in_page = _codec_named(found[1].decode()) if found else None
    declared = [in_page, in_header] if in_header == _LATIN else [in_header, in_page]
    if not invalid:
        return decoded("iso2022_jp_ext") if body.isascii() and "iso2022_jp" in _candidates(body, declared) else as_utf8
    valid = _non_ascii(as_utf8) - invalid
    if valid >= 4 * invalid or ("utf-8" in declared and valid and invalid <= max(valid, _STRAY_BYTES)):
        return as_utf8
    for codec in _candidates(body, declared):
        if not codec.startswith("utf-") and (text := decoded(codec)).count("\ufffd") * 20 <= _non_ascii(text):
            return text
    return None


def _certain_codec(body: bytes, in_header: str | None) -> str | None:
    if marked := next((codec for mark, codec in _MARKS.items() if body.startswith(mark)), None):
        return marked
    return in_header if in_header and in_header.startswith("utf-16") and b"\0" in body else None


def _candidates(body: bytes, declared: list[str | None]) -> Iterator[str]:
    """The encodings to try, in order. Any bytes pass for Latin-1, so it comes last if they are of another script."""
    non_ascii_runs = re.findall(rb"[\x80-\xff]+", body[: 1 << 20])
    has_whole_words = 2 * sum(len(run) for run in non_ascii_runs if len(set(run)) >= 4) > sum(map(len, non_ascii_runs))
    yield from (codec for codec in declared if codec and not (codec == _LATIN and has_whole_words))
    if guess := detect_encoding(body, max_len=1 << 20, html5_compatible=False):
        with contextlib.suppress(LookupError):  # uchardet knows a few that Python does not
            name = codecs.lookup(guess).name
            yield _codec_named(guess) or _SUPERSETS.get(name, name)
    if _LATIN in declared or not has_whole_words:
        yield _LATIN


def _codec_in_header(content_type: str) -> str | None:
    return _codec_named(found[1]) if (found := _IN_HEADER.search(content_type)) else None


def _codec_named(label: str) -> str | None:
    """Python's codec for a label of the WHATWG Encoding Standard."""
    codec: str | None = map_encoding_to_html5(label, fallback_utf8=False)
    return _SUPERSETS.get(codec, codec) if codec else None


def _non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))
