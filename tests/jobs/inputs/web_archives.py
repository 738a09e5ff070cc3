"""Web archives written by hand, after ISO 28500, and read back without a job."""

import base64
import gzip
import hashlib

from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import cut
from shardmill.storage.files import Source

URL, DATE = "https://example.org/mill", "2024-05-06T07:08:09Z"


def _lines(fields):
    return "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items() if value is not None)


def record(kind, block, url=URL, **fields):
    digest = base64.b32encode(hashlib.sha1(block).digest()).decode()
    usual = {"WARC_Type": kind, "WARC_Record_ID": f"<urn:test:{digest}>", "WARC_Date": DATE, "WARC_Target_URI": url}
    usual |= {"WARC_Block_Digest": f"sha1:{digest}", "Content_Length": len(block)}
    return f"WARC/1.0\r\n{_lines(usual | fields)}\r\n".encode() + block + b"\r\n\r\n"


def http(body, status=200, **headers):
    head = f"HTTP/1.1 {status} Status\r\n{_lines({'Content_Type': 'text/html'} | headers)}\r\n"
    return head.encode() + (body.encode() if isinstance(body, str) else body)


def response(body, url=URL, status=200, warc=None, **headers):
    fields = {"Content_Type": "application/http; msgtype=response"} | (warc or {})
    return record("response", http(body, status, **headers), url, **fields)


def wet(text, url=URL, **fields):
    return record("conversion", text.encode(), url, Content_Type="text/plain", **fields)


def page(text, head=""):
    menu = "<nav><a href='/'>Home</a> <a href='/shop'>Shop</a></nav>"
    return f"<!DOCTYPE html><html><head>{head}</head><body>{menu}<p>{text}</p><footer>Imprint</footer></body></html>"


def members(records, level=6):
    return [gzip.compress(each, level, mtime=0) for each in records]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(members(records) if path.suffix == ".gz" else records))
    return path


def rows_by_piece(path):
    pieces = [piece for unit in cut([Source.at(str(path))], Reading()) for piece in unit.pieces]
    return [[row for batch in PieceReader(piece, Reading()) for row in batch.rows] for piece in pieces]


def outcomes(path):
    """For each record its text, or in brackets why it has none."""
    rows = [row for piece in rows_by_piece(path) for row in piece]
    return [row["text"] if isinstance(row, dict) else f"[{row.reason}]" for row in rows]
