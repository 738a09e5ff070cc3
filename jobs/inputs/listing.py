"""From what the user typed to files, in natural order."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from braceexpand import braceexpand

from shardmill.formats.errors import DataError, listing
from shardmill.formats.manifest import MANIFEST
from shardmill.formats.storage import WORK, Folder, Location, Source, filesystem, is_local, locate, stamp_of
from shardmill.formats.table import ARRAYS
from shardmill.jobs.inputs.hub import pin

MAX_FILES = 1_000_000


def natural_key(url: str) -> list[tuple[list[str | int], str]]:
    """part-2 before part-10."""
    return [
        ([int(run) if number % 2 else run for number, run in enumerate(re.split(r"([0-9]+)", name))], name)
        for name in url.split("/")
    ]


@dataclass
class Listing:
    """Collects sources. A file that is named is taken; one that is found must pass `is_data`."""

    is_data: Callable[[str], bool]
    output: str = ""
    sources: dict[str, Source] = field(default_factory=dict)  # by real path, so a file is taken once
    passed_over: list[str] = field(default_factory=list)

    def collect(self, locations: Sequence[Location]) -> list[Source]:
        for location in locations:
            self.add(location)
        return self.result()

    def result(self) -> list[Source]:
        if not self.sources:
            raise DataError(f"There is no input file to read. Passed over: {listing(self.passed_over)}.")
        return list(self.sources.values())

    def add(self, location: Location) -> None:
        url = pin(locate(location))
        if _exists(url):
            return self._add_existing(url)
        try:
            patterns = list(braceexpand(url, escape=False))
        except ValueError:  # unbalanced braces
            patterns = [url]
        for pattern in patterns:
            if _exists(pattern):
                self._add_existing(pattern)
            elif not glob.has_magic(pattern):
                raise DataError(f"{pattern} does not exist.")
            elif matches := _glob(pattern):
                self._add_found(matches, os.path.dirname(re.split(r"[*?\[]", pattern)[0]))
            else:
                raise DataError(f"The pattern {pattern} matches nothing.")

    def take(self, source: Source) -> None:
        if re.search("[\ud800-\udfff]", source.url):
            raise DataError(f"The name of {source.url} is not UTF-8. Rename it.")
        self.sources.setdefault(os.path.realpath(source.url) if is_local(source.url) else source.url, source)
        if len(self.sources) > MAX_FILES:
            raise DataError(f"There are more than {MAX_FILES:,} input files. Add them in several runs, with --append.")

    def _add_existing(self, url: str) -> None:
        if os.path.isdir(url) if is_local(url) else filesystem(url).isdir(url):
            self._add_found(dict(self._walk(url)), url)
        else:
            self.take(_regular_file(url))

    def _add_found(self, found: dict[str, Source | None], root: str) -> None:
        datasets = [os.path.dirname(url) for url in found if url.endswith(f"/{MANIFEST}") and _is_dataset(url)]
        # A dataset is passed over whole; but where it shares its folder with the inputs, only its own parts are.
        ours = tuple(
            f"{url}/{part}"
            for url in {*datasets, self.output} - {""}
            for part in ((f"{ARRAYS}/", "tokenizer-") if f"{root}/".startswith(f"{url}/") else ("",))
        )
        for url in sorted(found, key=natural_key):
            parts = url[len(root) :].strip("/").split("/")
            if url.startswith(ours):
                self._pass_over(next(folder for folder in ours if url.startswith(folder)))
            elif any(part.startswith(".") or part == "__MACOSX" for part in parts):
                self._pass_over(url)
            elif is_local(url) and os.path.isdir(url):
                self._add_existing(url)
            elif self.is_data(url):
                self.take(found[url] or _regular_file(url))
            else:
                self._pass_over(url)

    def _pass_over(self, url: str) -> None:
        if self.passed_over[-1:] != [url] and os.path.basename(url) != WORK:
            self.passed_over.append(url)

    def _walk(self, root: str) -> Iterator[tuple[str, Source | None]]:
        if not is_local(root):
            yield from _remote_sources(root, filesystem(root).find(root, detail=True)).items()
            return
        seen = set()
        for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
            seen.add(os.path.realpath(folder))
            hidden = [name for name in folders if name.startswith(".")]
            folders[:] = sorted(n for n in folders if n not in hidden and os.path.realpath(f"{folder}/{n}") not in seen)
            yield from ((os.path.join(folder, name), None) for name in (*names, *hidden))


def _raise(error: OSError) -> None:
    raise error


def _exists(url: str) -> bool:
    return os.path.exists(url) if is_local(url) else not glob.has_magic(url) and filesystem(url).exists(url)


def _regular_file(url: str) -> Source:
    source = Source.at(url)
    if is_local(url) and not os.path.isfile(url):
        raise DataError(f"{url} is a pipe or a device. Workers and resuming need a file.")
    return source


def _is_dataset(manifest_url: str) -> bool:
    return b'"shardmill"' in (Folder(os.path.dirname(manifest_url)).read(MANIFEST, 64) or b"")


def _glob(pattern: str) -> dict[str, Source | None]:
    if is_local(pattern):
        return dict.fromkeys(path.rstrip("/") for path in glob.glob(pattern, recursive=True))
    matches = filesystem(pattern).glob(pattern, detail=True)
    for name, details in list(matches.items()):
        if details["type"] == "directory":
            matches |= filesystem(pattern).find(name, detail=True)
    return _remote_sources(pattern, matches)


def _remote_sources(url: str, found: dict[str, dict[str, object]]) -> dict[str, Source | None]:
    scheme = url.partition("://")[0]
    urls = {name if "://" in name else f"{scheme}://{name}": details for name, details in found.items()}
    return {
        url: Source(url, int(str(details["size"])), stamp_of(details))
        for url, details in urls.items()
        if details["type"] == "file" and not url.endswith("/")
    }
