"""The driver's side of a job that turns rows into rows: find the inputs, run the units, and merge their receipts."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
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
from shardmill.jobs.inputs.named import NamedInputs
from shardmill.jobs.inputs.rows import Reading, Row
from shardmill.jobs.inputs.units import RowUnit
from shardmill.jobs.options import ReadingOptions, RowOptions, TokenizerOptions, as_list
from shardmill.jobs.options.declaration import Role
from shardmill.jobs.rows.file_input import FileInput
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.named_fields import FieldTracker
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.rewriting.finding import dataset_among
from shardmill.jobs.rows.row_input import RowInput, Setting
from shardmill.jobs.rows.work import RowWork
from shardmill.jobs.tokenizer.loading import LoadedTokenizer
from shardmill.jobs.tokenizer.settings import TokenizerSettings
from shardmill.jobs.tokenizer.special_text import ENOUGH_ROWS, SPECIAL_TEXT, refuse_formatted_rows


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
    read_dataset: Callable[[Setting, Dataset], RowInput] | None = None  # where the job can have one as its input

    def __post_init__(self) -> None:
        options = self.options
        # Only `tokenize` has these two options, and takes several splits.
        files, self._max_tokens = getattr(options, "files", ()), getattr(options, "max_tokens", 0)
        first_split = next(iter(as_list(options.split or ())), None)
        self._named = NamedInputs.of(options, inputs=files or options.inputs, split=first_split)
        self._reading, self._choices = Reading.of(options, **self.reading), RowChoices.of(options)

    def run(self, build: Build) -> None:
        is_of_this_kind = build.existing and build.existing.manifest.kind == self.kind
        # Where the command is silent, the settings of this dataset hold.
        self._followed = build.existing if is_of_this_kind and not build.options.overwrite else None
        source = dataset_among(self._named, self.options, self.title, build.folder.url)
        with function_given(self.options.map) as function, build.staging() as staging:
            self._function = None if function is None else UserFunction(function)
            choices = dataclasses.replace(self._choices, function=None if self.recipe_maps else self._function)
            setting = Setting(build, self.options, self.kind, self._followed, self._reading, choices)
            if source and self.read_dataset:
                self._input = self.read_dataset(setting, source)
            else:
                self._input = FileInput(setting, self._named, staging, self.recipe_maps)
            self._plan_and_work(build, self._input)

    def _plan_and_work(self, build: Build, input_: RowInput) -> None:
        build.expect_work()
        prepared = self.prepare(Planning(input_.first_rows, self._followed, build.unfinished_options, self._function))
        prepared.recipe = input_.choices.around(prepared.recipe)
        if len(flags := prepared.has_special_text) >= ENOUGH_ROWS:
            self._refuse_formatted_rows(prepared, sum(flags), len(flags), input_.urls_of([]))
        update = DatasetUpdate(build, input_.complete_request(self._request(prepared)))
        if not (update.begin() and (units := input_.units_to_run(prepared.recipe))):
            return
        limits = {"max_rows": self.options.max_samples, "max_tokens": self._max_tokens}
        units = [dataclasses.replace(unit, **limits) for unit in units]  # type: ignore[arg-type]
        splits = list(dict.fromkeys(unit.split for unit in units if unit.split)) or input_.splitting.names
        fields = input_.track_fields(units[0], splits)
        fields.warn_of_misspellings()
        if build.options.dry_run:
            return build.planned(len(units), input_.estimate(units, prepared.recipe) | _engine_of(prepared))

        units = input_.shared_out(units)
        merge = input_.start_merge(prepared.recipe.schema | input_.splitting.columns, splits)
        for unit, receipt in self._receipts_within_limits(build, prepared, units):
            merge.add(unit.sources, receipt)
            fields.add(receipt, merge)
            input_.add(receipt)
            if (ledger := receipt.ledger).written >= ENOUGH_ROWS:
                holding = ledger.notes.get(SPECIAL_TEXT, 0)
                self._refuse_formatted_rows(prepared, holding, ledger.written, input_.urls_of([unit]))
        holding = merge.ledger.notes.get(SPECIAL_TEXT, 0)
        self._refuse_formatted_rows(prepared, holding, merge.ledger.written, input_.urls_of(units))
        if merge.ledger.read:
            fields.refuse_unseen()
        update.commit(self._manifest(build, prepared, merge, fields))

    def _fixed_options(self, prepared: Prepared) -> dict[str, Any]:
        """The options that a new dataset stores for every append to repeat."""
        of_the_tokenizer = prepared.tokenizer.options if prepared.tokenizer else {}
        return self.options.shaping([Role.FIXED]) | prepared.fixed | of_the_tokenizer | self._input.split_options

    def _request(self, prepared: Prepared) -> Request:
        named = self.options.shaping() | ReadingOptions.of(self._input.reading).shaping()
        function = self._function and self._function.identity
        named |= {"keep": self._choices.keep_identity, "map": function, "split_by": self._input.choices.split_by}
        if tokenizer := prepared.tokenizer:
            named |= {"tokenizer_as_saved": tokenizer.as_saved, "tokenizer_files": tokenizer.files_hash}
        return Request(
            title=self.title,
            kind=self.kind,
            options=named | prepared.resolved | self._fixed_options(prepared),
            defaults=self.options.shaping_defaults(),
            vocabulary=tokenizer.vocabulary if tokenizer else None,
            revision=prepared.revision,
            keeps=list(self._choices.keep),
        )

    def _receipts_within_limits(
        self, build: Build, prepared: Prepared, units: list[RowUnit]
    ) -> Generator[tuple[RowUnit, Receipt]]:
        """Every unit runs under the whole limit. The one in which the limit falls runs again, under what is left."""
        input_, skip_errors = self._input, build.options.skip_errors
        work, of_the_input = input_.work(
            RowWork(prepared.recipe, input_.reading, build.folder, input_.splitting, skip_errors, input_.choices)
        )
        # A recipe may follow more of a dataset than its options, such as the losses that its ledger has accepted.
        followed = self._followed and self._followed.manifest.fingerprint
        settings = [build.request.options, build.request.tokenizer, input_.splitting, followed, of_the_input]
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

    def _refuse_formatted_rows(self, prepared: Prepared, holding: int, rows: int, urls: list[str]) -> None:
        """Raise if most of some rows hold a special token's text, and the user has not said what that text means."""
        options, tokenizer = self.options, prepared.tokenizer
        if not (holding and tokenizer and isinstance(options, TokenizerOptions)) or self._input.is_text_on_purpose:
            return
        if TokenizerSettings(options, self._followed).doubts_special_text(tokenizer):
            refuse_formatted_rows(holding, rows, urls)

    def _manifest(self, build: Build, prepared: Prepared, merge: Merge, fields: FieldTracker) -> Manifest:
        options, vocabulary, boundaries = self._fixed_options(prepared), build.request.vocabulary, True
        described = merge.tables() | _engine_of(prepared)
        if build.base:
            base = build.base.manifest
            # What was asked of the new rows need not hold for the old ones, as after an import.
            options, vocabulary, boundaries = base.options | self._input.split_options, base.tokenizer, base.boundaries
            described["rewritten_from"] = base.rewritten_from
        manifest = Manifest(kind=self.kind, options=options, tokenizer=vocabulary, boundaries=boundaries, **described)
        build.outcome.remarks += self._input.splitting.remarks_on(manifest)
        for name, attribute in fields.attributes({"request": build.request.digest}).items():
            manifest.attributes[name] = msgspec.structs.replace(attribute, is_kept=True)
        self._input.complete_manifest(manifest)
        if prepared.tokenizer and not build.base:
            prepared.tokenizer.store(build.output)
        return manifest


def _engine_of(prepared: Prepared) -> dict[str, Any]:
    return prepared.tokenizer.describe_engine() if prepared.tokenizer else {}
