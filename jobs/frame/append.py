"""What an append may add. Sources are known by their content, not by their names or times."""

import os
from collections.abc import Callable, Collection
from typing import Any

from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.dataset.provenance import SourceEntry, Tally
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import differing_option
from shardmill.storage.files import Source

Survey = Callable[[list[Source]], dict[str, Tally]]  # reads sources, and gives what each holds by its URL
# What it means that a dataset lacks an option.
_UNSET: dict[str, Any] = {
    "tokenizer_as_saved": False,
    "special_as_text": False,
    "template_arg": {},
    "split_by": None,
}


def check_appendable(base: Dataset, kind: Kind, options: dict[str, Any], vocabulary: Vocabulary | None) -> None:
    url, stored = base.expect(kind).folder.url, base.manifest.tokenizer
    if stored and stored.identity is None:
        raise DataError(f"{url} was imported without --tokenizer, so its ids are unknown. Import it again with one.")
    if stored and vocabulary and stored.identity != vocabulary.identity:
        raise DataError(
            f"{url} was made with the tokenizer {stored.name}, and {vocabulary.name} is another tokenizer. "
            "One dataset cannot hold the ids of both."
        )
    # An import has no options at all, and its ids may be of either kind. The first append settles them.
    last_command = base.manifest.command
    unset = {name: last_command.get(name, value) for name, value in _UNSET.items()} if base.manifest.engine else {}
    if difference := differing_option(unset | base.manifest.options, _UNSET | options):
        raise DataError(f"{url} {difference}. An append must repeat the dataset's options.")


def new_sources(
    build: Build,
    sources: list[Source],
    read_whole: Survey,
    read_start: Survey | None = None,
    read_as: Collection[str] = ("",),
) -> list[Source]:
    """Leave out what the dataset already holds. Only sources that might be copies are read beyond their start."""
    if build.base is None:
        return sources
    held = _HeldSources(build.base, read_as)
    if read_start and (unknown := [source for source in sources if not held.has_the_url_of(source)]):
        held.recognise_by_first_rows(read_start(unknown))
    suspects = [source for source in sources if held.must_compare(source)]
    contents = read_whole(suspects) if suspects else {}

    fresh, repeated = [], []
    for source in sources:
        if held.holds(source, contents.get(source.url)):
            repeated.append(source.url)
        else:
            fresh.append(source)
    if repeated:
        build.outcome.remarks.append(f"Already in the dataset, and not added again: {listing(repeated, 5)}.")
    if not fresh:
        build.refuse_old_losses(build.base, sources)
        build.nothing_to_do("There is no new input.")
    return fresh


class _HeldSources:
    """A dataset's sources, by each sign that could give a new input away as one of them."""

    def __init__(self, dataset: Dataset, read_as: Collection[str]) -> None:
        # A source that failed outright gave nothing, so a mended copy may come again.
        entries = [entry for entry in dataset.provenance if entry.taken.rows or not entry.taken.lost]
        self._dataset_url = dataset.folder.url
        self._by_url = {entry.url: entry for entry in entries}
        self._by_name_and_start = {(os.path.basename(e.url), e.taken.first): e for e in entries if e.taken.first}
        self._partial_by_size_and_start = {(e.size, e.taken.first): e for e in entries if not e.taken.complete}
        self._first_rows = {first for _, first in self._by_name_and_start}
        self._begin_alike: set[str] = set()  # the URLs of new inputs that begin as a source does
        self._sizes = {entry.size for entry in entries}
        self._untouched = {Source(e.url, e.size, e.stamp) for e in entries if e.read_as in read_as}
        self._whole_contents = {e.taken.digest for e in entries if e.taken.complete and e.taken.digest.rows}

    def has_the_url_of(self, source: Source) -> bool:
        return source.url in self._by_url

    def recognise_by_first_rows(self, starts: dict[str, Tally]) -> None:
        """A file that begins with a source's first row may be a copy. Under the same name it is that file, moved."""
        for url, start in starts.items():
            if entry := self._by_name_and_start.get((os.path.basename(url), start.first)):
                self._by_url[url] = entry
            elif start.first in self._first_rows:
                self._begin_alike.add(url)

    def must_compare(self, source: Source) -> bool:
        looks_known = source.url in self._by_url or source.url in self._begin_alike or source.size in self._sizes
        return looks_known and source not in self._untouched

    def holds(self, source: Source, content: Tally | None) -> bool:
        """`content` is given if it had to be compared. Raises where only some of its rows are held."""
        if entry := self._by_url.get(source.url):
            if not entry.taken.complete:
                raise _partly_taken(source, entry)
            if content and content.digest != entry.taken.digest:
                raise self._changed(source, entry)
            return True
        if content is None:
            return False
        if content.digest in self._whole_contents:
            return True
        if partial := self._partial_by_size_and_start.get((source.size, content.first)):
            raise _partly_taken(source, partial)
        return False

    def _changed(self, source: Source, entry: SourceEntry) -> DataError:
        return DataError(
            f"{source.url} has changed since it was added to {self._dataset_url} as {entry.url}, or is now read "
            "with other options. Appending it could repeat rows: put the new ones in a file of another name, or "
            "build the dataset again with --overwrite."
        )


def _partly_taken(source: Source, entry: SourceEntry) -> DataError:
    return DataError(
        f"{source.url} was only partly taken ({entry.taken.rows:,} rows, up to a limit), so appending it would "
        "repeat rows. Build the dataset again with --overwrite and a larger limit."
    )
