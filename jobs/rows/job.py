"""The driver's side of a job that turns rows into rows: find the inputs, run the units, and merge their receipts."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import msgspec

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import Manifest
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.frame.update import DatasetUpdate
from shardmill.jobs.functions.user_code import UserFunction, function_given
from shardmill.jobs.inputs.named import NamedInputs, as_it_was_read
from shardmill.jobs.inputs.rows import Reading, Row
from shardmill.jobs.inputs.units import RowUnit, cut, cut_by_stem
from shardmill.jobs.options import ReadingOptions, RowOptions, TokenizerOptions
from shardmill.jobs.options.declaration import Role
from shardmill.jobs.rows.appending import reading_key, sources_to_append
from shardmill.jobs.rows.estimate import estimate
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.first_rows import first_rows
from shardmill.jobs.rows.named_fields import NamedFields
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.jobs.tokenizer.settings import TokenizerSettings
from shardmill.jobs.tokenizer.special_text import ENOUGH_ROWS, SPECIAL_TEXT, refuse_formatted_rows
from shardmill.storage.files import Source


@dataclasses.dataclass(frozen=True)
class Planning:
    """What a job may look at while it prepares its recipe."""

    first_rows: Callable[[], list[Row]]  # as the recipe will get them, after --where and --map
    followed: Dataset | None  # the dataset that is appended to, or whose command may be repeated
    unfinished_options: dict[str, Any]  # of a run that may be resumed
    function: UserFunction | None  # of --map


@dataclasses.dataclass
class Prepared:
    """A job's recipe, with what the job has resolved from its options, such as the id that `--eos-token` names."""

    recipe: Recipe
    _: dataclasses.KW_ONLY
    tokenizer: LoadedTokenizer | None = None
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)  # resolved values that every append must repeat
    resolved: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # other resolved values that shape this run's rows
    revision: int = 1  # as in `Request`
    has_special_text: Sequence[bool] = ()  # for each item of the first rows, whether it holds a special token's text


@dataclasses.dataclass
class RowJob:
    """A job that turns input rows into stored rows by a `Recipe`. Pass its `run` to `run_job`.

    `prepare` gives the recipe. This class brings the rest: the inputs, --where, --map and --keep, the splits, the
    limits, resuming, appending and the ledger.
    """

    options: RowOptions
    title: str
    kind: Kind
    prepare: Callable[[Planning], Prepared]
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # fields of `Reading`, beyond the user's options
    recipe_maps: bool = False  # whether the recipe calls the --map function itself, after it has parsed a row

    def __post_init__(self) -> None:
        options = self.options
        # Only `tokenize` has these two options.
        self._files, self._max_tokens = getattr(options, "files", ()), getattr(options, "max_tokens", 0)
        self._inputs = NamedInputs.of(options, inputs=self._files or options.inputs)
        self._reading, self._choices = Reading.of(options, **self.reading), RowChoices.of(options)

    def run(self, build: Build) -> None:
        is_of_this_kind = build.existing and build.existing.manifest.kind == self.kind
        # Where the command is silent, the settings of this dataset hold.
        self._followed = build.existing if is_of_this_kind and not build.options.overwrite else None
        if build.base and not (self._choices.split_by or self._files):
            self._choices = dataclasses.replace(self._choices, split_by=build.base.manifest.options.get("split_by"))
        self._splitting = Splitting.following(self._followed, self.kind, self.options, self._choices.split_by)
        with function_given(self.options.map) as function, build.staging() as staging:
            self._function = None if function is None else UserFunction(function)
            if not self.recipe_maps:
                self._choices = dataclasses.replace(self._choices, function=self._function)
            reading = as_it_was_read(self._choices.widen(self._reading), self._followed)
            self._found = self._inputs.resolve(reading, build.folder.url, staging)
            self._reading, build.outcome.passed_over = self._found.reading, self._found.passed_over
            if not self._files:
                self._inputs.refuse_doubtful_files(self._found.sources, self._followed)
            self._plan_and_work(build)

    def _plan_and_work(self, build: Build) -> None:
        units = self._cut(self._found.sources)
        build.expect_work()
        read_first_rows = partial(first_rows, build, units[0].pieces[0], self._reading, self._choices)
        prepared = self.prepare(Planning(read_first_rows, self._followed, build.unfinished_options, self._function))
        prepared.recipe = self._choices.around(prepared.recipe)
        if len(flags := prepared.has_special_text) >= ENOUGH_ROWS:
            self._refuse_formatted_rows(prepared, sum(flags), len(flags), units[0].sources[:1])
        update = DatasetUpdate(build, self._request(prepared))
        if not update.begin():
            return
        read_as = reading_key(build, self._reading, self.recipe_maps)
        if build.base:
            units = self._cut(sources_to_append(build, build.base, prepared.recipe, self._reading, read_as))
            if not units:
                return
        splits = [unit.split for unit in units if unit.split] or self._splitting.names
        fields = NamedFields(build, self._choices, splits, units[0].pieces[0], self._reading)
        fields.warn_of_misspellings()
        if build.options.dry_run:
            return build.planned(len(units), estimate(units, prepared.recipe, self._reading) | _engine_of(prepared))

        merge = Merge(build, prepared.recipe.schema | self._splitting.columns, splits, read_as, self._found.copies)
        for unit, receipt in self._receipts_within_limits(build, prepared, units):
            merge.add(unit.sources, receipt)
            fields.add(receipt, merge)
            if (ledger := receipt.ledger).written >= ENOUGH_ROWS:
                self._refuse_formatted_rows(prepared, ledger.notes.get(SPECIAL_TEXT, 0), ledger.written, unit.sources)
        all_sources = [source for unit in units for source in unit.sources]
        self._refuse_formatted_rows(
            prepared, merge.ledger.notes.get(SPECIAL_TEXT, 0), merge.ledger.written, all_sources
        )
        if merge.ledger.read:
            fields.refuse_unseen()
        update.commit(self._manifest(build, prepared, merge, fields))

    def _fixed_options(self, prepared: Prepared) -> dict[str, Any]:
        """The options that a new dataset stores for every append to repeat."""
        of_the_tokenizer = prepared.tokenizer.options if prepared.tokenizer else {}
        return self.options.shaping([Role.FIXED]) | prepared.fixed | of_the_tokenizer | self._split_options

    @property
    def _split_options(self) -> dict[str, Any]:
        return self._splitting.options if isinstance(self.options, TokenizerOptions) and not self._files else {}

    def _request(self, prepared: Prepared) -> Request:
        named = self.options.shaping() | ReadingOptions.of(self._reading).shaping()
        function = self._function and self._function.identity
        named |= {"keep": self._choices.keep_identity, "map": function, "split_by": self._choices.split_by}
        if tokenizer := prepared.tokenizer:
            named |= {"tokenizer_as_saved": tokenizer.as_saved, "tokenizer_files": tokenizer.files_hash}
        return Request(
            title=self.title,
            kind=self.kind,
            options=named | prepared.resolved | self._fixed_options(prepared),
            defaults=self.options.shaping_defaults(),
            sources=self._found.sources,
            vocabulary=tokenizer.vocabulary if tokenizer else None,
            revision=prepared.revision,
            keeps=list(self._choices.keep),
        )

    def _cut(self, sources: list[Source]) -> list[RowUnit]:
        units = (cut_by_stem if self._files else cut)(sources, self._reading)
        max_rows = self.options.max_samples
        return [dataclasses.replace(unit, max_rows=max_rows, max_tokens=self._max_tokens) for unit in units]

    def _receipts_within_limits(
        self, build: Build, prepared: Prepared, units: list[RowUnit]
    ) -> Generator[tuple[RowUnit, Receipt]]:
        """Every unit runs under the whole limit. The one in which the limit falls runs again, under what is left."""
        work = RowWork(
            prepared.recipe, self._reading, build.folder, self._splitting, build.options.skip_errors, self._choices
        )
        # A recipe may follow more of a dataset than its options, such as the losses that its ledger has accepted.
        followed = self._followed and self._followed.manifest.fingerprint
        settings = [build.request.options, build.request.tokenizer, self._splitting, followed]
        rows_left, tokens_left = self.options.max_samples, self._max_tokens  # 0 is no limit
        receipts = build.receipts(self.title, work, units, settings)
        for unit, receipt in zip(units, receipts, strict=True):
            rows, tokens = receipt.ledger.written, sum(tally.tokens for tally in receipt.tallies)
            if 0 < rows_left <= rows or 0 < tokens_left <= tokens:
                receipts.close()
                if (last := dataclasses.replace(unit, max_rows=rows_left, max_tokens=tokens_left)) != unit:
                    [receipt] = build.receipts("last unit", work, [last], settings)
                yield unit, receipt
                return
            yield unit, receipt
            rows_left, tokens_left = max(rows_left - rows, 0), max(tokens_left - tokens, 0)

    def _refuse_formatted_rows(self, prepared: Prepared, holding: int, rows: int, sources: list[Source]) -> None:
        """Raise if most of some rows hold a special token's text, and the user has not said what that text means."""
        options, tokenizer = self.options, prepared.tokenizer
        if not (holding and tokenizer and isinstance(options, TokenizerOptions)):
            return
        if TokenizerSettings(options, self._followed).doubts_special_text(tokenizer):
            refuse_formatted_rows(holding, rows, list(dict.fromkeys(source.url for source in sources)))

    def _manifest(self, build: Build, prepared: Prepared, merge: Merge, fields: NamedFields) -> Manifest:
        options, vocabulary, boundaries = self._fixed_options(prepared), build.request.vocabulary, True
        if build.base:
            base = build.base.manifest
            # What was asked of the new rows need not hold for the old ones, as after an import.
            options, vocabulary, boundaries = base.options | self._split_options, base.tokenizer, base.boundaries
        described = merge.tables() | _engine_of(prepared)
        manifest = Manifest(kind=self.kind, options=options, tokenizer=vocabulary, boundaries=boundaries, **described)
        build.outcome.remarks += self._splitting.remarks_on(manifest)
        for name, attribute in fields.attributes({"request": build.request.digest}).items():
            manifest.attributes[name] = msgspec.structs.replace(attribute, is_kept=True)
        if prepared.tokenizer and not build.base:
            prepared.tokenizer.store(build.output)
        return manifest


def _engine_of(prepared: Prepared) -> dict[str, Any]:
    return prepared.tokenizer.describe_engine() if prepared.tokenizer else {}
