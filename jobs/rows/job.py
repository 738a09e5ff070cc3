"""The driver's side of a row job."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shardmill.base.errors import DataError, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.kinds import KINDS, Kind
from shardmill.formats.dataset.ledger import Ledger
from shardmill.formats.dataset.manifest import Manifest, Vocabulary
from shardmill.formats.dataset.provenance import Tally
from shardmill.formats.table import PLAIN_NAME
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.append import check_appendable, new_sources
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.inputs.named import Inputs, NamedInputs, as_it_was_read
from shardmill.jobs.inputs.rows import Reading, Row
from shardmill.jobs.inputs.units import RowUnit, cut, name_parts
from shardmill.jobs.options import ReadingOptions, TokenizerOptions
from shardmill.jobs.rows.estimate import estimate
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.first_rows import first_rows
from shardmill.jobs.rows.named_fields import NamedFields, check_same_fields
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork, TallyWork
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.jobs.tokenizer.special_text import ENOUGH_ROWS, SPECIAL_TEXT, refuse_formatted_rows
from shardmill.storage.files import Source

_ENOUGH_TO_JUDGE = 20  # rows that `val` should have; fewer can be off by half through chance


@dataclass(frozen=True, kw_only=True)
class SplitAndLimits:
    """Which rows are taken, and into which split. Stored requests hash these fields, by their names."""

    val_ratio: float
    seed: int = TokenizerOptions.seed
    max_samples: int = 0
    max_tokens: int = 0
    split_by_stem: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.val_ratio < 1, f"--val-ratio must be at least 0 and below 1, not {self.val_ratio}.")
        require(min(self.max_samples, self.max_tokens) >= 0, "--max-samples and --max-tokens must not be negative.")
        object.__setattr__(self, "val_ratio", float(self.val_ratio))  # 0 and 0.0 are the same command


@dataclass(frozen=True)
class Planning:
    """What a job may look at while it prepares."""

    first_rows: Callable[[], list[Row]]
    first_source: str  # the URL that they come from
    followed: Dataset | None  # the dataset that is appended to, or whose command may be repeated
    unfinished_options: dict[str, Any]  # of a run that may be resumed


@dataclass(kw_only=True)
class Prepared:
    """What a job has worked out on the driver."""

    recipe: Recipe
    tokenizer: LoadedTokenizer | None = None
    content_options: dict[str, Any]  # what a row means: stored with the dataset, and repeated by every append
    run_options: dict[str, Any]  # what else shapes this run's rows, by the names that users know
    run_identity: object  # the same, in the form that stored requests have hashed
    unit_identity: object = None  # what else a finished unit must have been made with, to be reused
    revision: int = 1
    runs_user_code: bool = False
    doubts_special_text: bool = False  # whether rows are refused if most of them hold a special token's text

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self.tokenizer.vocabulary if self.tokenizer else None


@dataclass(kw_only=True)
class RowJob:
    title: str
    kind: Kind
    inputs: NamedInputs
    reading: Reading
    taking: SplitAndLimits
    prepare: Callable[[Planning], Prepared]
    choices: RowChoices = dataclasses.field(default_factory=RowChoices)
    splitting: Splitting = dataclasses.field(init=False)

    def run(self, build: Build) -> None:
        self._follow_the_datasets_split(build)
        with build.staging() as staging:
            existing = self._followed(build)
            reading = as_it_was_read(self.choices.widen(self.reading), existing)
            inputs = self.inputs.resolve(reading, build.folder.url, staging)
            self.reading, build.outcome.passed_over = inputs.reading, inputs.passed_over
            if not self.taking.split_by_stem:
                self.inputs.refuse_doubtful_files(inputs.sources, existing)
            self._run(build, inputs)

    def _follow_the_datasets_split(self, build: Build) -> None:
        require(not (self.choices.split_by and self.taking.split_by_stem), "--files and --split-by exclude each other.")
        if build.base and not self.choices.split_by:
            self.choices = dataclasses.replace(self.choices, split_by=build.base.manifest.options.get("split_by"))
        followed, taking = self._followed(build), self.taking
        manifest = followed.manifest if followed else None
        self.splitting = Splitting.following(manifest, self.kind, taking.val_ratio, taking.seed, self.choices.split_by)

    def _followed(self, build: Build) -> Dataset | None:
        """The dataset whose settings hold where the command is silent."""
        is_of_this_kind = build.existing and build.existing.manifest.kind == self.kind
        return build.existing if is_of_this_kind and not build.mode.overwrite else None

    def _run(self, build: Build, inputs: Inputs) -> None:
        units = self._cut(inputs.sources)
        build.expect_work()
        first_piece = units[0].pieces[0]
        read_first_rows = partial(first_rows, build, first_piece, self.reading, self.choices)
        planning = Planning(read_first_rows, first_piece.source.url, self._followed(build), build.unfinished_options)
        prepared = self.prepare(planning)
        prepared.recipe = self.choices.around(prepared.recipe)
        if not build.begin(self._request(prepared, inputs.sources)):
            return
        if build.base:
            check_appendable(build.base, self.kind, self._content_options(prepared), prepared.vocabulary)
            check_same_fields(build, self.choices.keep)
            if not (units := self._cut(self._new_sources(build, prepared.recipe, inputs.sources))):
                return
            self._check_the_condition(build, build.base)
        fields = NamedFields(build, self.choices, self._splits(units), units[0].pieces[0], self.reading)
        fields.warn_of_misspellings()
        if build.mode.dry_run:
            return build.planned(len(units), estimate(units, prepared.recipe, self.reading) | _engine_of(prepared))

        schema = prepared.recipe.schema | self.splitting.columns
        merge = Merge(build, schema, self._splits(units), self._read_as(), inputs.copies)
        added = Ledger()
        with contextlib.closing(self._work(build, prepared, units, merge)) as done:
            for unit, receipt in done:
                merge.add(unit.sources, receipt)
                fields.add(receipt, merge)
                added += receipt.ledger
                if prepared.doubts_special_text and receipt.ledger.written >= ENOUGH_ROWS:
                    _refuse_formatted(receipt.ledger, unit.sources)
        if prepared.doubts_special_text:
            _refuse_formatted(added, [source for unit in units for source in unit.sources])
        if merge.ledger.read:
            fields.refuse_unseen()
        manifest = self._manifest(build, prepared, merge)
        _report_a_lopsided_split(build, manifest, self.splitting)
        for name, attribute in fields.attributes({"request": build.request.digest}).items():
            manifest.attributes[name] = msgspec.structs.replace(attribute, is_kept=True)
        if prepared.tokenizer and not build.base:
            prepared.tokenizer.store(build.output)
        build.commit_rows(manifest)

    def _check_the_condition(self, build: Build, base: Dataset) -> None:
        """Of an append to rows that --where chose."""
        before, now = base.manifest.command.get("where"), build.request.options["where"]
        if before and now is None:
            raise DataError(
                f"The last rows of {base.folder.url} were chosen by --where {before!r}, and this command has no "
                "condition. Repeat it, or pass --where true to add every row."
            )
        if before and now != before:
            build.outcome.remarks.append(f"The rows before were chosen by --where {before!r}.")

    # What the command is

    def _request(self, prepared: Prepared, sources: list[Source]) -> Request:
        return Request(
            title=self.title,
            kind=self.kind,
            identity=[self._row_identity(prepared), self.taking, sources],
            sources=sources,
            options=self._run_options(prepared) | self._content_options(prepared),
            vocabulary=prepared.vocabulary,
            revision=prepared.revision,
            runs_user_code=prepared.runs_user_code or self.choices.function is not None,
            keeps=list(self.choices.keep),
        )

    def _row_identity(self, prepared: Prepared) -> object:
        """All that decides what becomes of one row."""
        tokenizer = prepared.vocabulary.identity if prepared.vocabulary else None
        identity = [self.kind, tokenizer, self._content_options(prepared), prepared.run_identity, self.reading.identity]
        if self.choices.keep or self.choices.filter_identity:
            identity += [self.choices.keep_identity, self.choices.filter_identity]
        return identity

    def _content_options(self, prepared: Prepared) -> dict[str, Any]:
        tokenizer_options = prepared.tokenizer.options if prepared.tokenizer else {}
        return prepared.content_options | tokenizer_options | self._split_options

    @property
    def _split_options(self) -> dict[str, Any]:
        if not KINDS[self.kind].has_ids or self.taking.split_by_stem:
            return {}
        return self.splitting.options

    def _run_options(self, prepared: Prepared) -> dict[str, Any]:
        named: dict[str, Any] = {
            "files": self.taking.split_by_stem,
            "max_samples": self.taking.max_samples,
            "max_tokens": self.taking.max_tokens,
            "split_by": self.choices.split_by,
            "keep": self.choices.keep_identity,
            "where": self.choices.where and self.choices.where.text,
            "map": self.choices.function and self.choices.function.identity,
        }
        if tokenizer := prepared.tokenizer:
            named |= {"tokenizer_as_saved": tokenizer.as_saved, "tokenizer_files": tokenizer.files_hash}
        return named | ReadingOptions.of(self.reading).shaping() | prepared.run_options

    def _read_as(self, function_hash: str | None = None) -> str:
        """Stored with each source, since the same file gives other rows when it is read in another way."""
        filters = self.choices.filter_identity
        if function_hash and self.choices.function:
            filters = [*filters[:-1], function_hash]
        return hash_json([self.reading.identity, filters] if filters else self.reading.identity)[:16]

    # Planning

    def _cut(self, sources: list[Source]) -> list[RowUnit]:
        limits: dict[str, Any] = {"max_rows": self.taking.max_samples, "max_tokens": self.taking.max_tokens}
        if not self.taking.split_by_stem:
            return [dataclasses.replace(unit, **limits) for unit in cut(sources, self.reading)]
        by_stem: dict[str, Source] = {}
        for source in sources:
            stem = name_parts(source.url)[0]
            if not re.match(PLAIN_NAME, stem):
                raise DataError(f"{source.url}: {stem!r} cannot be the name of a split. Rename the file.")
            if by_stem.setdefault(stem, source) is not source:
                raise DataError(
                    f"{by_stem[stem].url} and {source.url} would both become the split {stem!r}. Rename one."
                )
        return [RowUnit(cut([source], self.reading)[0].pieces, stem, **limits) for stem, source in by_stem.items()]

    def _splits(self, units: list[RowUnit]) -> list[str]:
        if self.taking.split_by_stem:
            return [unit.split for unit in units if unit.split]
        return ["train", "val"] if self.taking.val_ratio else ["train"]

    def _new_sources(self, build: Build, recipe: Recipe, sources: list[Source]) -> list[Source]:
        read_whole = partial(self._tally, build, TallyWork(recipe, self.reading, only_first=False))
        read_start = partial(self._tally, build, TallyWork(recipe, self.reading, only_first=True))
        earlier_hash = build.request.earlier_hash_of_its_function(build.base.manifest) if build.base else None
        return new_sources(build, sources, read_whole, read_start, {self._read_as(), self._read_as(earlier_hash)})

    def _tally(self, build: Build, work: TallyWork, sources: list[Source]) -> dict[str, Tally]:
        units, tallies = cut(sources, self.reading), dict.fromkeys((source.url for source in sources), Tally())
        for unit, found in zip(units, build.workers.run_all("compare", work, units), strict=True):
            for source, tally in zip(unit.sources, found, strict=True):
                tallies[source.url] += tally
        return tallies

    # Work and its result

    def _work(
        self, build: Build, prepared: Prepared, units: list[RowUnit], merge: Merge
    ) -> Generator[tuple[RowUnit, Receipt]]:
        """Every unit runs under the whole limit. The one in which the limit falls runs again, under what is left."""
        taking = self.taking
        work = RowWork(
            prepared.recipe, self.reading, build.folder, self.splitting, build.mode.skip_errors, self.choices
        )
        tokenizer_files = prepared.tokenizer and prepared.tokenizer.files_hash
        settings = [self._row_identity(prepared), prepared.unit_identity, tokenizer_files, self.splitting]
        tokens = 0
        with contextlib.closing(build.receipts(self.title, work, units, settings)) as receipts:
            for unit, receipt in zip(units, receipts, strict=True):
                rows_left = taking.max_samples - merge.ledger.written if taking.max_samples else 0
                tokens_left = taking.max_tokens - tokens if taking.max_tokens else 0
                unit_tokens = sum(tally.tokens for tally in receipt.tallies)
                reaches_a_limit = 0 < rows_left <= receipt.ledger.written or 0 < tokens_left <= unit_tokens
                if reaches_a_limit:
                    receipts.close()
                    if (last := dataclasses.replace(unit, max_rows=rows_left, max_tokens=tokens_left)) != unit:
                        [receipt] = build.receipts("last unit", work, [last], settings)
                yield unit, receipt
                if reaches_a_limit:
                    return
                tokens += unit_tokens

    def _manifest(self, build: Build, prepared: Prepared, merge: Merge) -> Manifest:
        options, vocabulary, boundaries = self._content_options(prepared), prepared.vocabulary, True
        if build.base:
            base = build.base.manifest
            # What was asked of the new rows need not hold for the old ones, as after an import.
            options, vocabulary, boundaries = base.options | self._split_options, base.tokenizer, base.boundaries
        return Manifest(
            kind=self.kind,
            options=options,
            tokenizer=vocabulary,
            boundaries=boundaries,
            **merge.tables(),
            **_engine_of(prepared),
        )


def _refuse_formatted(ledger: Ledger, sources: list[Source]) -> None:
    urls = list(dict.fromkeys(source.url for source in sources))
    refuse_formatted_rows(ledger.notes.get(SPECIAL_TEXT, 0), ledger.written, urls)


def _report_a_lopsided_split(build: Build, manifest: Manifest, splitting: Splitting) -> None:
    """Rows that must stay together can be so many that the share of `val` is far from the one asked for."""
    rows = sum(table.rows for table in manifest.splits.values())
    expected = splitting.val_ratio * rows
    if (splitting.field or splitting.by_prompt) and expected >= _ENOUGH_TO_JUDGE:
        held_out = manifest.splits["val"].rows
        if not expected / 2 <= held_out <= expected * 2:
            shared = f"value of {splitting.field!r}" if splitting.field else "prompt"
            build.outcome.remarks.append(
                f"val has {held_out / rows:.1%} of the rows, and not {splitting.val_ratio:.1%}, since those with the "
                f"same {shared} stay together. Another --seed or --split-by divides them in another way."
            )


def _engine_of(prepared: Prepared) -> dict[str, Any]:
    return prepared.tokenizer.describe_engine() if prepared.tokenizer else {}
