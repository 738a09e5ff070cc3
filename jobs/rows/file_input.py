"""Files as the input of a row job."""

from dataclasses import replace
from typing import Any

from shardmill.base.errors import require
from shardmill.formats.dataset.output import Output
from shardmill.formats.table import Schema
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.request import Request
from shardmill.jobs.inputs.named import NamedInputs, as_it_was_read
from shardmill.jobs.inputs.rows import Row
from shardmill.jobs.inputs.units import RowUnit, cut, cut_by_stem
from shardmill.jobs.options import TokenizeOptions, TokenizerOptions, as_list
from shardmill.jobs.rows.appending import reading_key, refuse_to_mix_held_out_rows, sources_to_append
from shardmill.jobs.rows.estimate import estimate_files
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.first_rows import first_rows
from shardmill.jobs.rows.named_fields import NamedFields
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.repacking import with_large_files_in_parts
from shardmill.jobs.rows.row_input import RowInput, Setting, Work
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.rows.work import RowWork


class FileInput(RowInput):
    """Finds the files, cuts them into units, and in an append leaves out those that the dataset holds."""

    def __init__(self, setting: Setting, named: NamedInputs, staging: Output, recipe_maps: bool) -> None:
        build, options, followed = setting.build, setting.options, setting.followed
        require(not getattr(options, "cut", None), "--cut needs a dataset as the input, after `dedup --spans` on it.")
        require(len(as_list(options.split or ())) < 2, "Of files, --split names one split. A dataset can give several.")
        self._build, self._recipe_maps, self._skips_errors = build, recipe_maps, options.skip_errors
        are_splits = bool(getattr(options, "files", ()))
        self._cut = cut_by_stem if are_splits else cut
        self.choices = setting.choices if are_splits else with_the_rule_of_the_base(setting)
        self.splitting = Splitting.following(followed, setting.kind, options, self.choices.split_by)
        self.split_options = self.splitting.options if isinstance(options, TokenizerOptions) and not are_splits else {}
        reading = as_it_was_read(self.choices.widen(setting.reading), followed)
        self._found = named.resolve(reading, build.folder.url, staging)
        self.reading, build.outcome.passed_over = self._found.reading, self._found.passed_over
        if not are_splits:
            named.refuse_doubtful_files(self._found.sources, followed)
        self._units = self._cut(self._found.sources, self.reading)

    def first_rows(self) -> list[Row]:
        return first_rows(self._build, self._units[0].pieces[0], self.reading, self.choices)

    def urls_of(self, units: list[RowUnit]) -> list[str]:
        sources = [source for unit in units for source in unit.sources] or self._found.sources[:1]
        return list(dict.fromkeys(source.url for source in sources))

    def complete_request(self, request: Request) -> Request:
        return replace(request, sources=self._found.sources)

    def units_to_run(self, recipe: Recipe) -> list[RowUnit]:
        build = self._build
        self._read_as = reading_key(build, self.reading, self._recipe_maps)
        if build.base:
            refuse_to_mix_held_out_rows(build.base, build.base.manifest.rewritten_from)
            return self._cut(sources_to_append(build, build.base, recipe, self.reading, self._read_as), self.reading)
        return self._units

    def track_fields(self, first_unit: RowUnit, splits: list[str]) -> NamedFields:
        return NamedFields(self._build, self.choices, splits, first_unit.pieces[0], self.reading)

    def estimate(self, units: list[RowUnit], recipe: Recipe) -> dict[str, Any]:
        return estimate_files(units, recipe, self.reading, self._skips_errors)

    def shared_out(self, units: list[RowUnit]) -> list[RowUnit]:
        return with_large_files_in_parts(self._build, units, self.reading)

    def start_merge(self, schema: Schema, splits: list[str]) -> Merge:
        return Merge(self._build, schema, splits, self._read_as, self._found.copies)

    def work(self, plain: RowWork) -> tuple[Work, object]:
        return plain, None


def with_the_rule_of_the_base(setting: Setting) -> RowChoices:
    """The job's choices, so that in an append a new row's split is decided by what decided the old rows'."""
    base, choices, options = setting.build.base, setting.choices, setting.options
    if not base or choices.split_by:
        return choices
    choices = replace(choices, split_by=base.manifest.options.get("split_by"))
    were_split_before_map = any(source.split_before_map for source in base.manifest.rewritten_from)
    if were_split_before_map and choices.function and isinstance(options, TokenizeOptions):
        return replace(choices, split_before_map=options.text_field)
    return choices
