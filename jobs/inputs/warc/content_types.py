"""Whether a body is HTML, plain text or neither. Servers often declare no type or a wrong one, so its bytes count."""

import codecs
import re

from resiliparse.parse.encoding import detect_mime

HTML, PLAIN = "text/html", "text/plain"
HEAD_BYTES = 1024
_HTML_TYPES = (HTML, "application/xhtml+xml")
_PLAIN_TYPES = (PLAIN, "text/markdown", "text/x-markdown")
_UNKNOWN_TYPE = re.compile(r"[^/]*|\*/\*|.*unknown")
_CONTROL_BYTES = bytes({*range(32)} - {*b"\t\n\f\r\x1b"})
_PROLOGUE = r"\s*(<\?xml[^>]*>\s*)?(<!--(?>.*?-->)\s*)*"
_BEGINS_AS_HTML = re.compile(_PROLOGUE + r"<(!doctype\s+html|html|head|body)[\s>]", re.IGNORECASE | re.DOTALL)
_BEGINS_AS_DATA = re.compile(
    _PROLOGUE + r"""(<(rss|feed|rdf:RDF|urlset|sitemapindex)[\s>]|(\[\s*)?\{\s*"[^"]*"\s*:)""", re.DOTALL
)
_HAS_TAGS = re.compile(r"<(p|div|br|a|h[1-6]|table|title|meta|script|font)[\s/>]", re.IGNORECASE)


def is_binary(body: bytes) -> bool:
    """Whether a body begins with too many control characters to be text. One byte in ten of compressed data is one."""
    head = body[:HEAD_BYTES]
    return len(head) - len(head.translate(None, _CONTROL_BYTES)) > len(head) // 32


def media_type(header: str) -> str:
    """A Content-Type header without its parameters. Empty if it says nothing."""
    name = re.split(r"[;,\s]", header.strip().lower(), maxsplit=1)[0]
    return "" if _UNKNOWN_TYPE.fullmatch(name) else name


def true_type(declared: str, body: bytes, is_utf16: bool) -> str:
    """The media type of a body that was sent as `declared`. It is `HTML` or `PLAIN` for all that can be a page."""
    head = body[:HEAD_BYTES].removeprefix(codecs.BOM_UTF8)
    if is_utf16:
        head = head.lstrip(b"\xff\xfe").replace(b"\0", b"")
    start = head.decode("latin-1")
    if _BEGINS_AS_HTML.match(start):
        return HTML
    if declared and declared not in (*_HTML_TYPES, *_PLAIN_TYPES):
        return declared
    if start.startswith("%PDF-") or (not is_utf16 and is_binary(head)):
        detected: str = detect_mime(head)
        return "application/octet-stream" if detected.startswith("text/") else detected
    if _BEGINS_AS_DATA.match(start):
        return "application/octet-stream"
    return HTML if declared in _HTML_TYPES or (not declared and _HAS_TAGS.search(start)) else PLAIN
