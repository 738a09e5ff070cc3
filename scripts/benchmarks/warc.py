"""Reading WARC and WET files, against the loop that the libraries' own manuals show."""

import time
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

from make_samples import crawled, warc_record, web_page

from benchmarks.measure import CORES, GPT2, Bench, cli, report, watched
from benchmarks.text import texts_of
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import cut
from shardmill.storage.files import Source

_LINKS = "".join(f'<li class="menu-item"><a href="/topics/{n}"><span>Topic {n}</span></a></li>' for n in range(150))
_SCRIPT = "".join(f"window.config_{n} = {{id: {n**3}, enabled: true}};\n" for n in range(500))
# Most of a real page is markup, menus and scripts.
_AROUND = f'<div class="sidebar"><ul>{_LINKS}</ul></div><script>{_SCRIPT}</script><footer>Imprint</footer>'


def _write(path: Path, texts: Iterator[str], pages: int) -> Path:
    with path.open("wb") as file:
        for number in range(pages):
            text = next(texts)[:20_000]
            if ".wet" in path.name:
                file.write(warc_record("conversion", f"https://docs.example/{number}", text.encode()))
            else:
                file.write(crawled(str(number), web_page(str(number), text) + _AROUND))
    return path


def _ours(path: Path) -> list[str]:
    pieces = [piece for unit in cut([Source.at(str(path))], Reading()) for piece in unit.pieces]
    rows = (row for piece in pieces for batch in PieceReader(piece, Reading()) for row in batch.rows)
    return [row["text"] for row in rows if isinstance(row, dict)]


def _theirs(path: Path) -> list[str]:
    from fastwarc.warc import ArchiveIterator, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    texts = []
    for record in ArchiveIterator(str(path), WarcRecordType.response | WarcRecordType.conversion, auto_decode="all"):
        body = record.reader.read()
        if record.is_http:
            html = bytes_to_str(body, record.http_charset or detect_encoding(body))
            texts.append(extract_plain_text(html, main_content=True, alt_texts=False))
        else:
            texts.append(body.decode())
    return texts


def _cpu_seconds(read: Callable[[Path], list[str]], path: Path) -> float:
    start = time.process_time()
    read(path)
    return time.process_time() - start


def warc_reading(bench: Bench, pages: int = 4000) -> None:
    for kind, name in (("WARC", "a.warc.gz"), ("WET", "a.warc.wet.gz")):
        path = _write(bench.scratch / name, cycle(texts_of(bench.files("jsonl"))), pages)
        expected, found = _theirs(path), set(_ours(path))
        report(f"{kind}: texts equal to the libraries'", 100 * sum(text in found for text in expected) / pages, "%")
        times = [[_cpu_seconds(read, path) for read in (_ours, _theirs)] for _ in range(3)]
        ours, theirs = map(min, zip(*times, strict=True))
        detail = f"{pages / ours:,.0f} pages a second on a core, against {pages / theirs:,.0f}"
        report(f"{kind}: reading, against the libraries' own loop", 100 * theirs / ours, "%", detail)


def warc_tokenizing(bench: Bench, pages: int = 3000) -> None:
    """The whole command on one file: its memory at 1 and 10 times the input, and what it gains from more workers."""
    small = _write(bench.scratch / "1.warc.gz", cycle(texts_of(bench.files("jsonl"))), pages)
    (large := bench.scratch / "10.warc.gz").write_bytes(small.read_bytes() * 10)
    seconds = []
    for number, (path, workers) in enumerate([(small, CORES), (large, CORES), (large, 1)]):
        out = bench.scratch / f"out-{number}"
        usage = watched(cli("tokenize", path, "--tokenizer", GPT2, "--keep", "url", "--workers", workers, "--out", out))
        seconds.append(usage.seconds)
        if number < 2:
            size = f"{path.stat().st_size / 1e6:,.0f} MB of WARC"
            report(f"the driver's memory, on {size}", usage.driver, "MB", most=500)
            report(f"a worker's memory, on {size}", usage.worker, "MB", most=1000)
    detail = f"{10 * pages / seconds[1]:,.0f} pages a second"
    report(f"one WARC file on {CORES} workers, against one", seconds[2] / seconds[1], "times", detail)
