"""Build the benchmarks' prose from Debian 12's manuals, dictionaries and commentaries: make_prose.py FOLDER

It writes FOLDER/prose/*.jsonl, and needs apt-get and dpkg-deb. A document is the paragraphs of one page or file, cut
after about 6,000 characters. A paragraph counts once in a package, so menus and footers are gone. Several releases of
some manuals are among the packages, and bring the near duplicates that a crawl has.
"""

import gzip
import html
import json
import random
import re
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PACKAGES = """
    ada-reference-manual-2012 ada-reference-manual-2020 anarchism apache2-doc bind9-doc casacore-doc clang-16-doc
    clang-19-doc cmake-doc cppreference-doc-en-html db5.3-doc debian-handbook derby-doc dict-foldoc dict-gcide
    dict-jargon dict-wn dpdk-doc erlang-doc exim4-doc-html fp-docs-3.2.2 gap-doc gcl-doc ghc-doc gimp-help-en git-doc
    gromacs-data installation-guide-amd64 lazarus-doc-2.2 libboost1.74-doc libboost1.81-doc libglib2.0-doc libgtk-4-doc
    libreoffice-help-en-us lilypond-doc-html linux-doc-6.1 linux-doc-6.12 llvm-14-doc llvm-16-doc llvm-19-doc
    macaulay2-common maxima-doc neutron-doc nodejs-doc nova-doc octave-doc openjdk-17-doc petsc3.18-doc postfix-doc
    postgresql-doc-15 povray-doc python-astropy-doc python-django-doc python-pandas-doc python-scipy-doc
    python-sklearn-doc python-sqlalchemy-doc python-sympy-doc python3.11-doc qtbase5-doc-html qtdeclarative5-doc-html
    r-doc-html racket-doc rust-doc sagemath-doc sqlite3-doc swi-prolog-doc sword-comm-mhcc sword-comm-scofield
    sword-comm-tdavid sword-text-kjv sword-text-web tcllib twisted-doc wx3.2-doc zsh-doc
""".split()  # noqa: SIM905
FILES, DOCUMENT_CHARACTERS, SHORTEST_PARAGRAPH = 16, 6000, 80
_PARAGRAPH = re.compile(
    r'(?is)<(?:p\b[^>]*|div class="(?:para|block|Normal)")>(.*?)(?=</?(?:p|div|pre|[uod]l|table|h\d)\b)'
)


def paragraphs_in(name: str, data: bytes) -> list[str]:
    if name.endswith((".html", ".htm")):
        marked_up = _PARAGRAPH.findall(data.decode(errors="replace"))
    elif name.endswith(".dict.dz"):
        marked_up = html.escape(gzip.decompress(data).decode(errors="replace")).split("\n\n")
    else:  # a SWORD module is zlib streams end to end
        blocks = []
        while data.startswith(b"x"):
            blocks.append((stream := zlib.decompressobj()).decompress(data))
            data = stream.unused_data.lstrip(b"\0")
        marked_up = re.split(r"<(?:p|br|div|chapter|lb|milestone)\b[^>]*>", b"".join(blocks).decode(errors="replace"))
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", "", each)).split()) for each in marked_up]


def documents_in(archive: tarfile.TarFile) -> Iterator[str]:
    seen = set()
    for member in archive:
        if member.isfile() and member.name.endswith((".html", ".htm", ".dict.dz", ".bzz", ".czz")):
            document = ""
            for paragraph in paragraphs_in(member.name, archive.extractfile(member).read()):
                if len(paragraph) >= SHORTEST_PARAGRAPH and paragraph not in seen:
                    seen.add(paragraph)
                    document += paragraph + "\n"
                if len(document) >= DOCUMENT_CHARACTERS:
                    yield document.rstrip()
                    document = ""
            if document:
                yield document.rstrip()


def documents_of(package: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True, stderr=subprocess.DEVNULL)
        command = ["dpkg-deb", "--fsys-tarfile", *Path(folder).iterdir()]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE) as dpkg,
            tarfile.open(None, "r|", dpkg.stdout) as archive,
        ):
            return list(documents_in(archive))


def main(folder: Path) -> None:
    with ProcessPoolExecutor() as pool:
        rows = [
            {"id": f"{package}/{number}", "text": text}
            for package, texts in zip(PACKAGES, pool.map(documents_of, PACKAGES), strict=True)
            for number, text in enumerate(texts)
        ]
    random.Random(0).shuffle(rows)
    (folder / "prose").mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows[number::FILES])
        (folder / f"prose/{number:02d}.jsonl").write_text("".join(lines), "utf-8")
    print(f"{len(rows):,} documents, {sum(len(row['text'].encode()) for row in rows) / 1e6:,.0f} MB of text")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
