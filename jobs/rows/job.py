"""The driver's side of a row job."""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, require
from shardmill.formats.folder import Folder
from shardmill.formats.manifest import PLAIN_NAME, Kind, Manifest
from shardmill.formats.output import Output
from shardmill.formats.provenance import Tally
from shardmill.formats.storage import Source, is_local
from shardmill.jobs.append import check_appendable, new_sources
from shardmill.jobs.build import Build
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading, Row
from shardmill.jobs.inputs.selection import Inputs, Selection, cautions
from shardmill.jobs.inputs.units import Piece, RowUnit, cut, name_parts
from shardmill.jobs.merge import Merge
from shardmill.jobs.request import Request
from shardmill.jobs.rows.estimate import estimate
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.work import RowWork, Survey
from shardmill.jobs.tokenizer.loading import LoadedTokenizer

_SAMPLE_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """Which rows are taken, and into which split."""

    val_ratio: float = 0.02
    seed: int = 1234
    max_samples: int = 0
    max_tokens: int = 0
    split_by_stem: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.val_ratio < 1, f"--val-ratio must be at least 0 and below 1, not {self.val_ratio}.")
        require(min(self.max_samples, self.max_tokens) >= 0, "--max-samples and --max-tokens must not be negative.")
        object.__setattr__(self, "val_ratio", float(self.val_ratio))  # 0 and 0.0 are the same command


@dataclass
class Prepared:
    recipe: Recipe
    options: dict[str, Any]  # those that an append must repeat
    settings: object  # whatever else shapes a unit's output
    tokenizer: LoadedTokenizer | None = None
    other_options: dict[str, Any] = field(default_factory=dict)  # the names that users have for those settings
    revision: int = 1
    runs_user_code: bool = False


@dataclass
class RowJob:
    label: str
    kind: Kind
    selection: Selection
    reading: Reading
    sharing: Sharing
    prepare: Callable[[Callable[[], list[Row]]], Prepared]  # is given a way to see the first rows

    def run(self, build: Build) -> None:
        with contextlib.ExitStack() as stack:
            staging: Output = build
            if build.mode.dry_run:
                staging = stack.enter_context(Output(Folder(stack.enter_context(tempfile.TemporaryDirectory()))))
            inputs = self.selection.resolve(self.reading, build.folder.url, staging)
            self.reading, build.outcome.passed_over = inputs.reading, inputs.passed_over
            if not self.sharing.split_by_stem and not self.selection.dataset:
                build.outcome.remarks += cautions(inputs.sources)
            self._run(build, inputs)

    def _run(self, build: Build, inputs: Inputs) -> None:
        sources = inputs.sources
        units = self._cut(sources)
        build.expect_work()
        prepared = self.prepare(partial(self._first_rows, build, units[0].pieces[0]))
        tokenizer = prepared.tokenizer
        vocabulary = tokenizer.vocabulary if tokenizer else None
        options = prepared.options | (tokenizer.options if tokenizer else {})
        if self.kind != "records" and not self.sharing.split_by_stem:
            options |= {"val_ratio": self.sharing.val_ratio, "seed": self.sharing.seed}
        settings = [self.kind, vocabulary and vocabulary.identity, options, prepared.settings, self.reading.identity]
        request = Request(
            title=self.label,
            kind=self.kind,
            identity=[settings, self.sharing, sources],
            sources=sources,
            options=self._named_options(prepared) | options,
            vocabulary=vocabulary,
            revision=prepared.revision,
            runs_user_code=prepared.runs_user_code,
        )
        if not build.begin(request):
            return
        read_as = hash_json(self.reading.identity)[:16]
        if build.base:
            check_appendable(build.base, self.kind, options, vocabulary)
            survey, peek = (
                partial(self._survey, build, Survey(prepared.recipe, self.reading, only_first))
                for only_first in (False, True)
            )
            units = self._cut(new_sources(build, sources, survey, peek, read_as))
            # What was asked of the new rows need not hold for the old ones, as after an import.
            options = build.base.manifest.options | {n: options[n] for n in ("val_ratio", "seed") if n in options}
            if not units:
                return
        if tokenizer and tokenizer.warning:
            build.warn(tokenizer.warning)
        engine = tokenizer.describe_engine() if tokenizer else {}
        if build.mode.dry_run:
            return build.planned(len(units), estimate(units, prepared.recipe, self.reading) | engine)

        splits = [unit.split for unit in units if unit.split] or ["train", "val"][: 1 + (self.sharing.val_ratio > 0)]
        merge = Merge(build, prepared.recipe.schema, splits, read_as, inputs.copies)
        self._work(build, prepared.recipe, units, [settings, tokenizer and tokenizer.files_hash], merge)
        base = build.base.manifest if build.base else None
        if tokenizer and not base:
            tokenizer.store(build)
        manifest = Manifest(
            kind=self.kind,
            options=options,
            tokenizer=base.tokenizer if base else vocabulary,
            boundaries=base.boundaries if base else True,
            **merge.tables(),
            **engine,
        )
        build.commit_rows(manifest)

    def _named_options(self, prepared: Prepared) -> dict[str, Any]:
        sharing = self.sharing
        named: dict[str, Any] = {
            "files": sharing.split_by_stem,
            "max_samples": sharing.max_samples,
            "max_tokens": sharing.max_tokens,
        }
        if tokenizer := prepared.tokenizer:
            named |= {"tokenizer_as_saved": tokenizer.as_saved, "tokenizer_files": tokenizer.files_hash}
        return named | self.reading.options | prepared.other_options

    def _cut(self, sources: list[Source]) -> list[RowUnit]:
        limits: dict[str, Any] = {"max_rows": self.sharing.max_samples, "max_tokens": self.sharing.max_tokens}
        if not self.sharing.split_by_stem:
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

    def _first_rows(self, build: Build, piece: Piece) -> list[Row]:
        read = partial(_read_first_rows, self.reading)
        if is_local(piece.source.url) or build.mode.dry_run:
            return read(piece)
        return dict(build.runner.run(read, [piece]))[0]  # the driver downloads no data

    def _survey(self, build: Build, work: Survey, sources: list[Source]) -> dict[str, Tally]:
        units, tallies = cut(sources, self.reading), dict.fromkeys((source.url for source in sources), Tally())
        for unit, found in zip(units, build.run_all("compare", work, units), strict=True):
            for source, tally in zip(unit.sources, found, strict=True):
                tallies[source.url] += tally
        return tallies

    def _work(self, build: Build, recipe: Recipe, units: list[RowUnit], settings: object, merge: Merge) -> None:
        """Every unit runs under the whole limit. The one in which the limit falls runs again, under what is left."""
        sharing = self.sharing
        work = RowWork(recipe, self.reading, build.folder, sharing.val_ratio, sharing.seed, build.mode.skip_errors)
        tokens = 0
        with contextlib.closing(build.receipts(self.label, work, units, settings)) as receipts:
            for unit, receipt in zip(units, receipts, strict=True):
                rows_left = sharing.max_samples and sharing.max_samples - merge.ledger.written
                tokens_left = sharing.max_tokens and sharing.max_tokens - tokens
                unit_tokens = sum(tally.tokens for tally in receipt.tallies)
                if 0 < rows_left <= receipt.ledger.written or 0 < tokens_left <= unit_tokens:
                    receipts.close()
                    if (last := dataclasses.replace(unit, max_rows=rows_left, max_tokens=tokens_left)) != unit:
                        [receipt] = build.receipts("last unit", work, [last], settings)
                    return merge.add(unit.sources, receipt)
                merge.add(unit.sources, receipt)
                tokens += unit_tokens


def _read_first_rows(reading: Reading, piece: Piece) -> list[Row]:
    reading = dataclasses.replace(reading, stream_text=False)
    if piece.format == "text" and reading.separator is None and piece.source.size > 1 << 16:
        reading = dataclasses.replace(reading, separator="\n")
    return next((batch.rows[:_SAMPLE_ROWS] for batch in PieceReader(piece, reading, only_start=True) if batch.rows), [])
