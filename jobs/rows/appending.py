"""What a row job checks before it appends, and how it finds out which of its inputs are new."""

from functools import partial

from shardmill.base.errors import Conflict, DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.lineage import SourceDataset
from shardmill.formats.dataset.provenance import Tally
from shardmill.formats.table.digest import Digest, hash_json
from shardmill.jobs.frame.append import check_appendable, new_sources
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.earlier_versions import reading_key_of_version_1
from shardmill.jobs.frame.request import differing_option
from shardmill.jobs.inputs.archives import rereading_damaged
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import RowUnit, cut
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.work import tally_of
from shardmill.storage.files import Source

# A change of these options between two appends does not make a stored source worth a second look.
_NOT_OF_READING = ("max_samples", "max_tokens", "engine", "tokenizer_files", "labelled", "accept_loss")


def reading_key(build: Build, reading: Reading, maps_after_parsing: bool) -> str:
    """What each source is stored with as `read_as`, since one file gives other rows when it is read in another way.

    A source with this key, and with its stored size and time, need not be read again. An append with the options of
    the dataset's last command takes that command's key, however its release computed it.
    """
    ignored = (*_NOT_OF_READING, "map") if maps_after_parsing else _NOT_OF_READING
    options = {name: value for name, value in build.request.options.items() if name not in ignored}
    base, last_key = build.base, ""
    if base and len(base.provenance) and not differing_option(build.request.stored_command(base.manifest), options):
        last_key = base.provenance.source(len(base.provenance) - 1).read_as  # an import's is empty
        if not base.manifest.command:  # version 1 stored only a hash of how it read, and mapped no row before parsing
            last_key = "" if options.get("map") else reading_key_of_version_1(vars(reading))
    return last_key or hash_json(options)[:16]


def sources_to_append(build: Build, base: Dataset, recipe: Recipe, reading: Reading, read_as: str) -> list[Source]:
    """The request's sources that the dataset does not hold yet. Raises if their rows would not fit the dataset's."""
    check_appendable(base, build.request)
    require_the_same_attributes(base, set(build.request.keeps))
    survey = partial(_survey, build, recipe, reading)
    prefixes = partial(_survey_prefixes, build, recipe, reading)
    if sources := new_sources(build, partial(survey, False), partial(survey, True), prefixes, read_as):
        check_the_condition(build, base)
    return sources


def require_the_same_attributes(base: Dataset, keeps: set[str]) -> None:
    """Nothing could later give the other rows their values of a kept field."""
    kept = {name for name, attribute in base.manifest.attributes.items() if attribute.is_kept}
    if lacking := kept - keeps:
        raise DataError(
            f"{base.folder.url} keeps {listing(sorted(lacking))} for each row. An append must repeat --keep, unless "
            "you first drop the attribute with `shardmill prune DIR NAME`."
        )
    if new := keeps - kept:
        raise DataError(
            f"The rows of {base.folder.url} were stored without --keep for {listing(sorted(new))}, so an append "
            "cannot begin to keep it. Build the dataset again with --overwrite, or use `annotate`."
        )


def check_the_condition(build: Build, base: Dataset) -> None:
    """An append may change --where, but one that leaves it out has probably forgotten it, unless a recipe says so."""
    before, now = base.manifest.command.get("where"), build.request.options["where"]
    if before and now is None and not build.recipe:
        raise DataError(
            f"The last rows of {base.folder.url} were chosen by --where {before!r}, and this command has no "
            "condition. Repeat it, or pass --where true to add every row."
        )
    if before and now != before:
        build.outcome.remarks.append(f"The rows before were chosen by --where {before!r}.")


def _survey(
    build: Build, recipe: Recipe, reading: Reading, only_start: bool, sources: list[Source]
) -> dict[str, Tally]:
    """Each source's digest by its URL, or with `only_start` just the hash of its first row."""
    units, tallies = cut(sources, reading), dict.fromkeys((source.url for source in sources), Tally())
    work = partial(rereading_damaged, partial(_tally_unit, recipe, reading, only_start))
    for unit, found in zip(units, build.workers.run_all("compare", work, units), strict=True):
        for source, tally in zip(unit.sources, found, strict=True):
            tallies[source.url] += tally
    return tallies


def _tally_unit(recipe: Recipe, reading: Reading, only_start: bool, unit: RowUnit) -> list[Tally]:
    tallies = [Tally() for _ in unit.pieces]
    for number, piece in enumerate(unit.pieces):
        for batch in PieceReader(piece, reading, only_start):
            tallies[number] += tally_of(recipe.parse(batch.rows).hashes)
            if only_start and tallies[number].first:
                break
    return tallies


def _survey_prefixes(
    build: Build, recipe: Recipe, reading: Reading, lengths: dict[Source, set[int]]
) -> list[set[Digest]]:
    """For each source, the digests of its first so many rows."""
    units = [RowUnit(tuple(piece for unit in cut([each], reading) for piece in unit.pieces)) for each in lengths]
    work = partial(rereading_damaged, partial(_prefix_digests, recipe, reading, lengths))
    return build.workers.run_all("compare", work, units)


def _prefix_digests(recipe: Recipe, reading: Reading, lengths: dict[Source, set[int]], unit: RowUnit) -> set[Digest]:
    wanted, digest, found = sorted(lengths[unit.sources[0]]), Digest(), set()
    for batch in (batch for piece in unit.pieces for batch in PieceReader(piece, reading)):
        hashes = recipe.parse(batch.rows).hashes
        while wanted and wanted[0] <= digest.rows + len(hashes):
            found.add(digest + Digest.of(hashes[: wanted.pop(0) - digest.rows]))
        if not wanted:
            break
        digest += Digest.of(hashes)
    return found


def refuse_to_mix_held_out_rows(base: Dataset, sources: list[SourceDataset], is_by_choice: bool = False) -> None:
    """Raise if a selection has decided what is held out, in one of a dataset's other `sources` or among the new rows.

    Only a hash keeps the copies of a text on one side when they come from different inputs.
    """
    if is_by_choice or any(source.holds_out_by_choice for source in sources):
        raise Conflict(
            f"{base.folder.url} cannot take these rows: a selection has decided what is held out, as under --split "
            "val=NAME, so a copy of a held-out text could land in train.",
            "Append to the source dataset, run its selections again, and append from that.",
        )
