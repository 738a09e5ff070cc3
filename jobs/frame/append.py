"""What an append may add.

A user who adds files to a folder appends the whole folder, so most inputs are held already. Their names and times
cannot tell which: files get moved, copied and touched. So a source is known by a digest of its rows. Computing that
means reading the file, and is done only for inputs that resemble a held source in URL, size or first row.
"""

import os
from collections import defaultdict
from collections.abc import Callable

from shardmill.base.errors import Conflict, DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.provenance import SourceEntry, Tally
from shardmill.formats.table.digest import Digest
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.earlier_versions import fixed_options
from shardmill.jobs.frame.request import Request, differing_option
from shardmill.jobs.frame.update import refuse_old_losses
from shardmill.storage.files import Source

Survey = Callable[[list[Source]], dict[str, Tally]]  # reads sources, and gives what each holds by its URL
PrefixSurvey = Callable[[dict[Source, set[int]]], list[set[Digest]]]  # the digests of each one's first so many rows


def check_appendable(base: Dataset, request: Request) -> None:
    """Raise unless the request makes rows of the dataset's kind, with its tokenizer and its fixed options."""
    url, stored, vocabulary = base.expect(request.kind).folder.url, base.manifest.tokenizer, request.vocabulary
    if stored and stored.identity is None:
        raise DataError(f"{url} was imported without --tokenizer, so its ids are unknown. Import it again with one.")
    if stored and vocabulary and stored.identity != vocabulary.identity:
        raise Conflict(
            f"{url} was made with the tokenizer {stored.name}, and {vocabulary.name} is another tokenizer.",
            "One dataset cannot hold the ids of both.",
        )
    if difference := differing_option(fixed_options(base.manifest), request.options):
        raise Conflict(f"{url} {difference}.", "An append must repeat the dataset's options.")


def new_sources(
    build: Build,
    read_whole: Survey,
    read_start: Survey | None = None,
    read_prefixes: PrefixSurvey | None = None,
    read_as: str = "",
) -> list[Source]:
    """The request's sources, without those that the dataset holds already. With none left, the job has ended."""
    assert build.base
    held, sources = _HeldSources(build.base, read_as), build.request.sources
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
    if read_prefixes:
        held.refuse_grown_copies({each: contents[each.url] for each in fresh if each.url in contents}, read_prefixes)
    if repeated:
        build.outcome.remarks.append(f"Already in the dataset, and not added again: {listing(repeated, 5)}.")
    if not fresh:
        refuse_old_losses(build, build.base, sources)
        build.nothing_to_do("There is no new input.")
    return fresh


class _HeldSources:
    """A dataset's sources, indexed by each sign that an input may be one of them."""

    def __init__(self, dataset: Dataset, read_as: str) -> None:
        # A source that failed outright gave nothing, so a mended copy may come again.
        entries = [entry for entry in dataset.provenance if entry.taken.rows or not entry.taken.lost]
        self._dataset_url = dataset.folder.url
        self._by_url = {entry.url: entry for entry in entries}
        self._by_name_and_start = {(os.path.basename(e.url), e.taken.first): e for e in entries if e.taken.first}
        self._partial_by_start = {e.taken.first: e for e in entries if e.taken.lost or not e.taken.complete}
        self._by_start: dict[int, list[SourceEntry]] = defaultdict(list)
        for entry in entries:
            self._by_start[entry.taken.first].append(entry)
        self._begin_alike: set[str] = set()  # the URLs of new inputs that begin as a source does
        self._sizes = {entry.size for entry in entries}
        self._untouched = {Source(e.url, e.size, e.stamp) for e in entries if e.read_as == read_as}
        self._whole_contents = {e.taken.digest for e in entries if e.taken.complete and e.taken.digest.rows}

    def has_the_url_of(self, source: Source) -> bool:
        return source.url in self._by_url

    def recognise_by_first_rows(self, starts: dict[str, Tally]) -> None:
        """A file that begins with a source's first row may be a copy. Under the same name it is that file, moved."""
        for url, start in starts.items():
            if entry := self._by_name_and_start.get((os.path.basename(url), start.first)):
                self._by_url[url] = entry
            elif start.first and start.first in self._by_start:
                self._begin_alike.add(url)

    def must_compare(self, source: Source) -> bool:
        looks_known = source.url in self._by_url or source.url in self._begin_alike or source.size in self._sizes
        return looks_known and source not in self._untouched

    def holds(self, source: Source, content: Tally | None) -> bool:
        """Whether the dataset has the source's rows. `content` is None unless it was read. Raises if it has some."""
        if entry := self._by_url.get(source.url):
            if not entry.taken.complete:
                raise _partly_taken(source, entry)
            if content and content.digest != entry.taken.digest:
                raise _partly_taken(source, entry) if entry.taken.lost else self._changed(source, entry)
            return True
        if content is None:
            return False
        if content.digest in self._whole_contents:
            return True
        partial = self._partial_by_start.get(content.first)
        if partial and (source.size == partial.size or 0 < partial.taken.digest.rows <= content.digest.rows):
            raise _partly_taken(source, partial)
        return False

    def refuse_grown_copies(self, contents: dict[Source, Tally], read_prefixes: PrefixSurvey) -> None:
        """Raise if a new input begins with all the rows of a source. One row alone may be a banner that files share."""
        shorter = {
            source: [each for each in self._by_start[content.first] if 1 < each.taken.digest.rows < content.digest.rows]
            for source, content in contents.items()
        }
        lengths = {source: {each.taken.digest.rows for each in held} for source, held in shorter.items() if held}
        for source, digests in zip(lengths, read_prefixes(lengths) if lengths else [], strict=True):
            if entry := next((each for each in shorter[source] if each.taken.digest in digests), None):
                raise Conflict(
                    f"{source.url} begins with all the {entry.taken.digest.rows:,} rows of {entry.name}, which "
                    f"{self._dataset_url} holds.",
                    "Appending it would repeat them: put the new rows in a file of their own, or build the dataset "
                    "again with --overwrite.",
                )

    def _changed(self, source: Source, entry: SourceEntry) -> DataError:
        return Conflict(
            f"{source.url} has changed since it was added to {self._dataset_url} as {entry.url}, or is now read "
            "with other options.",
            "Appending it could repeat rows: put the new ones in a file of another name, or build the dataset again "
            "with --overwrite.",
        )


def _partly_taken(source: Source, entry: SourceEntry) -> DataError:
    which = source.url if source.url == entry.url else f"{source.url} begins as {entry.name} does, which"
    if entry.taken.complete:
        return Conflict(
            f"{which} was only partly taken ({entry.taken.rows:,} rows, and the rest was skipped for errors).",
            "Appending a mended copy would repeat rows: build the dataset again with --overwrite.",
        )
    return DataError(
        f"{which} was only partly taken ({entry.taken.rows:,} rows, up to a limit), so appending it would repeat "
        "rows. Build the dataset again with --overwrite and a larger limit."
    )
