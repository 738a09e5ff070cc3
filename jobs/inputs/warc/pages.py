"""A record as a row, if it is a page, and else the reason why it is none."""

import re
from typing import Any

from shardmill.jobs.inputs.rows import Rejected, Row
from shardmill.jobs.inputs.warc.charsets import decode, is_utf16
from shardmill.jobs.inputs.warc.content_types import HTML, PLAIN, media_type, true_type
from shardmill.jobs.inputs.warc.http import TOO_LARGE, NotAPage, Response
from shardmill.jobs.inputs.warc.main_text import Page, extract
from shardmill.jobs.inputs.warc.records import Record

_WITH_CONTENT = ("response", "resource", "conversion")
_WITHOUT_CONTENT = ("warcinfo", "request", "metadata", "revisit", "continuation")
# Crawlers store their logs, screenshots and DNS answers under schemes such as metadata:, urn: and dns:.
_PAGE_URL = re.compile(r"(https?|ftp|file):", re.IGNORECASE)
_ROBOTS_TXT = re.compile(r"[^/]*//[^/]*/robots\.txt(\?.*)?")


def row_of(record: Record) -> Row:
    try:
        return _row_of(record)
    except NotAPage as reason:
        return Rejected(str(reason))


def _row_of(record: Record) -> dict[str, Any]:
    headers = record.headers
    if (kind := headers["WARC-Type"].lower()) not in _WITH_CONTENT:
        raise NotAPage(f"{kind if kind in _WITHOUT_CONTENT else 'unknown'} record")
    url = headers.get("WARC-Target-URI", "")
    url = url[1:-1] if url.startswith("<") and url.endswith(">") else url  # as WARC 1.0's grammar has it, and wget
    if kind != "conversion" and not _PAGE_URL.match(url):
        raise NotAPage("crawler's own record")
    if _ROBOTS_TXT.fullmatch(url):
        raise NotAPage("robots.txt")

    content_type, body, is_whole = headers.get("Content-Type", ""), record.block, True
    if kind == "response" and url.lower().startswith("http"):
        response = Response.parse(record.block)
        _require_success(response.status)
        content_type, (body, is_whole) = response.headers.get("Content-Type", ""), response.body()
    is_whole &= "WARC-Truncated" not in headers and "WARC-Segment-Number" not in headers

    declared = media_type(content_type) or media_type(headers.get("WARC-Identified-Payload-Type", ""))
    is_wet = kind == "conversion" and declared in (PLAIN, "")
    found = PLAIN if is_wet else true_type(declared, body, is_utf16(body, content_type))
    if found not in (HTML, PLAIN):
        raise NotAPage("image" if found.startswith("image/") else "PDF" if "pdf" in found else "other content type")
    if record.is_too_large:
        raise NotAPage(TOO_LARGE)
    if (text := decode(body, "charset=utf-8" if is_wet else content_type, found == HTML, is_whole)) is None:
        raise NotAPage("unknown charset")
    page = extract(text) if found == HTML else Page(text if is_wet else re.sub("\r\n?", "\n", text), None, None)
    if not page.text or page.text.isspace():
        raise NotAPage("no main text")
    return {
        "text": page.text,
        "url": url or None,
        "date": headers.get("WARC-Date"),
        "id": headers.get("WARC-Record-ID"),
        "title": page.title,
        "truncated": not is_whole,
        "extraction": page.extraction,
        "identified_language": headers.get("WARC-Identified-Content-Language"),
    }


def _require_success(status: int) -> None:
    if 300 <= status < 400 and status != 304:
        raise NotAPage("redirect")
    if status not in (200, 203):
        raise NotAPage("error status" if status >= 400 else "other status")
