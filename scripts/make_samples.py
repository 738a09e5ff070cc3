"""Write small inputs that need no download: python scripts/make_samples.py FOLDER

corpus/      the Python language reference, which comes with Python, a paragraph to a row, with a made-up score
crawl/       the same topics as web pages in two WARC files, with a menu, a notice that each repeats, and dead links
tests.jsonl  three of its paragraphs, as the questions of a benchmark
votes.csv    a number for each of its topics
chats.jsonl  questions about sums
tars/        pictures of one coloured disc each, with captions
features/    each disc's colour, as a teacher's vector would be, in another order than the tars
recipe.yaml  the README's recipe, with the others of docs/examples beside it
downloads/   discs of named colours in several sizes, and a few broken files, as img2dataset would write them
"""

import gzip
import html
import io
import json
import random
import shutil
import sys
import tarfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

TARS, SAMPLES_EACH = 4, 128
COLOURS = ["black", "blue", "brown", "cyan", "green", "orange", "pink", "purple", "red", "white", "yellow"]
SIZES = [(96, 96), (160, 96), (96, 160), (48, 48)]
NOTICE = (
    "This page is part of a sample crawl. Its text comes from the reference that is installed with Python, and you may "
    "read it there too. The site does not exist, and none of its links leads anywhere. Every page ends with this "
    "notice, as the pages of real sites end with a licence or a plea to subscribe."
)


def write_rows(path: Path, rows: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def chat(first: int, second: int) -> dict[str, object]:
    question = {"role": "user", "content": f"What is {first} + {second}?"}
    return {"messages": [question, {"role": "assistant", "content": f"It is {first + second}."}]}


def disc(colour: tuple[int, ...] | str, rng: random.Random, size: tuple[int, int] = (96, 96)) -> bytes:
    image, jpeg = Image.new("RGB", size, "grey"), io.BytesIO()
    ImageDraw.Draw(image).circle([side // 2 + rng.randint(-16, 16) for side in size], 30, colour)
    image.save(jpeg, "JPEG")
    return jpeg.getvalue()


def add_sample(tar: tarfile.TarFile, key: str, **members: bytes) -> None:
    for field, data in members.items():
        (member := tarfile.TarInfo(f"{key}.{field}")).size = len(data)
        tar.addfile(member, io.BytesIO(data))


def write_downloads(folder: Path, rng: random.Random) -> None:
    rows = []
    with tarfile.open(folder / "00000.tar", "w") as tar:
        for number in range(400):
            colour, status = rng.choice(COLOURS), "success" if number % 20 else "failed_to_download"
            rows.append({"key": f"{number:09d}", "similarity": round(rng.uniform(0.25, 0.5), 3), "status": status})
            jpeg = disc(colour, rng, rng.choice(SIZES)) if number % 99 else b"<html>Not found</html>"
            if status == "success":
                caption, details = f"a {colour} disc".encode(), json.dumps(rows[-1]).encode()
                add_sample(tar, f"{number:09d}", jpg=jpeg, json=details, txt=caption)
    pq.write_table(pa.Table.from_pylist(rows), folder / "00000.parquet")


def warc_record(kind: str, url: str, block: bytes) -> bytes:
    """One record as a gzip member of its own. It holds an HTTP message, or for a `conversion` plain text."""
    content_type = "text/plain" if kind == "conversion" else f"application/http; msgtype={kind}"
    header = (
        f"WARC/1.1\r\nWARC-Type: {kind}\r\nWARC-Record-ID: <{uuid.uuid5(uuid.NAMESPACE_URL, kind + url).urn}>\r\n"
        f"WARC-Date: 2025-01-02T03:04:05Z\r\nWARC-Target-URI: {url}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(block)}\r\n\r\n"
    )
    return gzip.compress(header.encode() + block + b"\r\n\r\n", 6, mtime=0)


def crawled(path: str, page: str, status: str = "200 OK") -> bytes:
    """The request for a page and the response, as WARC records."""
    url, request = f"https://docs.example/{path}", f"GET /{path} HTTP/1.1\r\nHost: docs.example\r\n\r\n"
    response = f"HTTP/1.1 {status}\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page}"
    return warc_record("request", url, request.encode()) + warc_record("response", url, response.encode())


def web_page(title: str, text: str) -> str:
    blocks = (("pre" if block.startswith(" ") else "p", html.escape(block)) for block in text.split("\n\n"))
    article = "".join(f"<{tag}>{block}</{tag}>" for tag, block in blocks)
    menu = '<nav><a href="/">Home</a> <a href="/search">Search</a></nav>'
    return f"<!DOCTYPE html><title>{title}</title>{menu}<article>{article}<p>{NOTICE}</p></article>"


def write_crawl(folder: Path) -> None:
    pages = [crawled(name, web_page(name, topic)) for name, topic in sorted(topics.items())]
    for part in range(2):
        dead_link = crawled(f"old-{part}", "<h1>Not found</h1>", "404 Not Found")
        (folder / f"docs-{part:05d}.warc.gz").write_bytes(b"".join([*pages[part::2], dead_link]))


def main(folder: Path) -> None:
    for name in ("corpus", "crawl", "tars", "features", "downloads"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rows = [
        {"text": text, "score": min(len(text) // 50, 5), "url": f"python/{name}"}
        for name, topic in sorted(topics.items())
        for text in topic.split("\n\n")
    ]
    write_rows(folder / "corpus/python.jsonl", rows)
    write_crawl(folder / "crawl")
    for name, example in {"recipe": "quickstart", "fineweb": "fineweb", "dolma3": "dolma3"}.items():
        shutil.copyfile(Path(__file__).parents[1] / f"docs/examples/{example}.yaml", folder / f"{name}.yaml")
    write_rows(folder / "tests.jsonl", [{"question": row["text"]} for row in rows if row["score"] == 5][:3])
    (folder / "votes.csv").write_text("url,votes\n" + "".join(f"python/{name},{len(name)}\n" for name in topics))
    write_rows(folder / "chats.jsonl", (chat(first**3, second) for first in range(25) for second in range(20)))

    rng = random.Random(0)
    colours = {f"{number:05d}": tuple(rng.randbytes(3)) for number in range(TARS * SAMPLES_EACH)}
    for part in range(TARS):
        with tarfile.open(folder / f"tars/discs-{part:04d}.tar", "w") as tar:
            for key in list(colours)[part * SAMPLES_EACH :][:SAMPLES_EACH]:
                add_sample(tar, key, jpg=disc(colours[key], rng), txt=b"a #%02x%02x%02x disc" % colours[key])
    keys = rng.sample(list(colours), len(colours))
    np.savez(folder / "features/colours.npz", keys=keys, emb=np.float16([colours[key] for key in keys]) / 128 - 1)
    write_downloads(folder / "downloads", rng)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
