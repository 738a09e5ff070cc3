"""What an append may add. Sources are known by their content, not by their names or times."""

import os
from collections.abc import Callable
from typing import Any

from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError, listing
from shardmill.formats.manifest import Kind, Vocabulary
from shardmill.formats.provenance import SourceEntry, Tally
from shardmill.formats.storage import Source
from shardmill.jobs.build import Build
from shardmill.jobs.request import differing_option

Survey = Callable[[list[Source]], dict[str, Tally]]


def check_appendable(base: Dataset, kind: Kind, options: dict[str, Any], vocabulary: Vocabulary | None) -> None:
    url, stored = base.expect(kind).folder.url, base.manifest.tokenizer
    if stored and stored.identity is None:
        raise DataError(f"{url} was imported without --tokenizer, so its ids are unknown. Import it again with one.")
    if stored and vocabulary and stored.identity != vocabulary.identity:
        raise DataError(
            f"{url} was made with the tokenizer {stored.name}, and {vocabulary.name} is another tokenizer. "
            "One dataset cannot hold the ids of both."
        )
    # Options that are stored only where they are set. An import has none at all, and its ids may be of either kind.
    unset = {"tokenizer_as_saved": False, "template_arg": {}} if base.manifest.engine else {}
    if difference := differing_option(unset | base.manifest.options, unset | options):
        raise DataError(f"{url} {difference}. An append must repeat the dataset's options.")


def new_sources(
    build: Build, sources: list[Source], survey: Survey, peek: Survey | None = None, read_as: str = ""
) -> list[Source]:
    """Leave out what the dataset already holds. `survey` reads sources that might be copies; `peek`, their starts."""
    if build.base is None:
        return sources
    # A source that failed outright gave nothing, so a mended copy may come again.
    known = [entry for entry in build.base.provenance if entry.taken.rows or not entry.taken.lost]
    by_url, sizes = {entry.url: entry for entry in known}, {entry.size for entry in known}
    untouched = {Source(entry.url, entry.size, entry.stamp) for entry in known if entry.read_as == read_as}
    whole = {entry.taken.digest for entry in known if entry.taken.complete and entry.taken.digest.rows}
    partial = {(entry.size, entry.taken.first): entry for entry in known if not entry.taken.complete}
    # A file under a known name that begins with the same row is that file, moved and perhaps grown.
    starts = {(os.path.basename(entry.url), entry.taken.first): entry for entry in known if entry.taken.first}
    names = {name for name, _ in starts}
    namesakes = [s for s in sources if s.url not in by_url and os.path.basename(s.url) in names]
    for url, start in (peek(namesakes) if peek and namesakes else {}).items():
        if moved := starts.get((os.path.basename(url), start.first)):
            by_url[url] = moved
    suspects = [s for s in sources if (s.url in by_url or s.size in sizes) and s not in untouched]
    surveyed = survey(suspects) if suspects else {}
    fresh, repeated = [], []
    for source in sources:
        entry, tally = by_url.get(source.url), surveyed.get(source.url)
        if entry and not entry.taken.complete:
            raise _partly_taken(source, entry)
        if entry and tally and tally.digest != entry.taken.digest:
            raise DataError(
                f"{source.url} has changed since it was added to {build.folder.url} as {entry.url}, or is now read "
                "with other options. Appending it could repeat rows: put the new ones in a file of another name, or "
                "build the dataset again with --overwrite."
            )
        if entry or (tally and tally.digest in whole):
            repeated.append(source.url)
        elif tally and (source.size, tally.first) in partial:
            raise _partly_taken(source, partial[source.size, tally.first])
        else:
            fresh.append(source)
    if repeated:
        build.outcome.remarks.append(f"Already in the dataset, and not added again: {listing(repeated, 5)}.")
    if not fresh:
        build.refuse_old_losses(build.base, sources)
        build.nothing_to_do("There is no new input.")
    return fresh


def _partly_taken(source: Source, entry: SourceEntry) -> DataError:
    return DataError(
        f"{source.url} was only partly taken ({entry.taken.rows:,} rows, up to a limit), so appending it would "
        "repeat rows. Build the dataset again with --overwrite and a larger limit."
    )
