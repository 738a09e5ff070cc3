"""A dataset as the input of `tokenize`, on the driver.

A command is known by what it has read of its source, and not by all that the source holds. So more can be attached to
the source, and the finished command still has nothing to do.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from shardmill.base.errors import Conflict, DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.lineage import SourceDataset, is_carried
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.dataset.provenance import SourceEntry
from shardmill.formats.table import Schema
from shardmill.formats.table.digest import hash_each, hash_json
from shardmill.jobs.frame.append import check_appendable
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.merge import Merge
from shardmill.jobs.frame.request import Request, differing_option
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.frame.update import refuse_old_losses
from shardmill.jobs.inputs.rows import Row
from shardmill.jobs.inputs.units import RowUnit
from shardmill.jobs.options import TokenizeOptions
from shardmill.jobs.rows.appending import check_the_condition, refuse_to_mix_held_out_rows, require_the_same_attributes
from shardmill.jobs.rows.estimate import estimate, some_of
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.first_rows import SAMPLE_ROWS, read_sample
from shardmill.jobs.rows.named_fields import FieldTracker
from shardmill.jobs.rows.recipe import Recipe
from shardmill.jobs.rows.rewriting.attributes import OF_ANOTHER_TEXT, CarriedAttributes
from shardmill.jobs.rows.rewriting.growth import change_in, describe_split
from shardmill.jobs.rows.rewriting.origins import InheritedFiles, RewriteMerge, key_of
from shardmill.jobs.rows.rewriting.reading import ALL_CUT, Cuts, StoredReading, StoredUnit, StoredUnitReader
from shardmill.jobs.rows.rewriting.source import SourceRows
from shardmill.jobs.rows.rewriting.splits import remarks_on, unread_splits
from shardmill.jobs.rows.rewriting.work import EDITS, Edits, RewriteWork
from shardmill.jobs.rows.row_input import RowInput, Setting, Work
from shardmill.jobs.rows.work import RowWork
from shardmill.storage.files import Source

_OF_EVERY_APPEND = ("where", "map", "text_field")  # and --cut


@dataclass(frozen=True)
class Cutting:
    """The two functions behind `--cut`, which lie in a higher layer. Both take the attribute's name and the splits."""

    check: Callable[[Dataset, str, list[str]], object]
    plan: Callable[[Build, Dataset, str, list[str]], Cuts]


class DatasetInput(RowInput):
    """Reads a dataset's rows, and gives the new dataset their splits, their attributes and their files."""

    def __init__(self, setting: Setting, source: Dataset, cutting: Cutting) -> None:
        assert isinstance(setting.options, TokenizeOptions)
        self._build, self._options, self._source, self._cutting = setting.build, setting.options, source, cutting
        self._rows = rows = SourceRows(setting, self._options, source)
        self.reading, self.splitting, self.split_options = setting.reading, rows.splitting, rows.split_options
        self.is_text_on_purpose = 2 * rows.with_special_text > source.manifest.ledger.written
        self._cut = cutting.check(source, self._options.cut, list(rows.readers)) if self._options.cut else None
        text_field = None if source.manifest.traits.has_ids else self._options.text_field
        self._carried = CarriedAttributes(source, rows.splits.values(), rows.choices.keep, text_field)
        inferred = {name: path for name, path in rows.choices.keep.items() if name not in self._carried.kept_vectors}
        self.choices = replace(rows.choices, keep=inferred)
        self._files, self._key = InheritedFiles(source, setting.build.base), key_of(source)
        read_before = setting.followed.manifest.rewritten_from if setting.followed else []
        self._before = next((each for each in read_before if each.key == self._key), None)
        self._retyped: list[str] = []  # kept attributes whose type has widened since
        self._edits = Edits()
        self._request: Request | None = None
        self._report_what_is_read()

    def first_rows(self) -> list[Row]:
        return self._sample(self._rows.units({})[0], self.choices)

    def urls_of(self, units: list[RowUnit]) -> list[str]:
        return [self._source.folder.url]

    def complete_request(self, request: Request) -> Request:
        self._request, splits = request, self._rows.splits
        # The files stand here so that a repeated command finds the rows that it has lost of them.
        files = [Source(entry.url, entry.size, entry.stamp) for entry in self._files.of_the_source]
        dataset = Source(self._source.folder.url, 0, hash_json([split.content for split in splits.values()]))
        return replace(
            request,
            options=request.options | {"split": {name: each.name for name, each in splits.items()}, "cut": self._cut},
            sources=[dataset, *files],
            compare_with_source=self._difference,
        )

    def units_to_run(self, recipe: Recipe) -> list[RowUnit]:
        build, before = self._build, self._before if self._build.base else None
        if build.base:
            self._check_append(build.base, before)
        units = self._rows.units(before.splits if before else {})
        if build.base and not units:
            refuse_old_losses(build, build.base, build.request.sources)
            build.nothing_to_do(f"{self._source.folder.url} has no new rows to read.")
            return []
        if build.base:
            self._carried.refuse_outdated(build.base)
            check_the_condition(build, build.base)
        for remark in self._carried.remarks(known=before.left_behind if before else ()):
            build.warn(remark)
        self._told_of, self._row_count = set(self._carried.left_behind), sum(u.rows.stop - u.rows.start for u in units)
        return list(units)

    def track_fields(self, first_unit: RowUnit, splits: list[str]) -> FieldTracker:
        return FieldTracker(self._build, self.choices, splits, partial(self._sample, first_unit, None))

    def estimate(self, units: list[RowUnit], recipe: Recipe) -> dict[str, Any]:
        if self._options.cut:
            self._build.outcome.remarks.append("The estimate is that of the text before --cut.")
        url, reading = self._source.folder.url, self._stored_reading(only_start=True)
        readers = [(url, StoredUnitReader(reading, unit)) for unit in some_of(units) if isinstance(unit, StoredUnit)]
        return estimate({url: sum(unit.size for unit in units)}, readers, recipe, units[0], self._options.skip_errors)

    def start_merge(self, schema: Schema, splits: list[str]) -> Merge:
        self._carried.begin(self._build, splits)
        self._merge = RewriteMerge(self._build, schema, splits, self._files, self._row_count)
        return self._merge

    def work(self, plain: RowWork) -> tuple[Work, object]:
        name, names, manifest = self._options.cut, self._carried.names, self._source.manifest
        cuts = self._cutting.plan(self._build, self._source, name, list(self._rows.readers)) if name else None
        reading = replace(self._stored_reading(), carried=list(names.values()), cuts=cuts)
        attached, moves = manifest.attributes | manifest.selections, vars(reading.origin_map).values()
        settings = [
            [reader.identity for reader in reading.readers.values()],
            {each: attached[each].content for each in (*reading.fields, *reading.carried) if each in attached},
            [names, self.choices.keep, reading.special_tokens, cuts and cuts.identity, manifest.sources],
            hash_each(array.tobytes() for array in moves).tolist(),
        ]
        return RewriteWork(plain, reading, names, self._carried.of_the_exact_text, self._options.text_field), settings

    def add(self, receipt: Receipt) -> None:
        self._carried.add(receipt)
        self._edits += msgspec.convert(receipt.facts[EDITS], Edits)

    def complete_manifest(self, manifest: Manifest) -> None:
        build, has_edits, has_function = self._build, bool(self._edits.changed_rows), bool(self.choices.function)
        if has_edits:
            self._carried.leave(self._carried.of_the_exact_text, OF_ANOTHER_TEXT)
        manifest.attributes |= self._carried.attributes(build, has_edits, has_function)
        before, source = self._before if build.base else None, self._source.manifest
        used = self._rows.named_attributes | set(self._carried.names.values())
        splits = {name: describe_split(split, used) for name, split in self._rows.splits.items()}
        was_split_as_read = source.traits.has_ids and not source.command.get("map")
        read = SourceDataset(
            url=self._source.folder.url,
            key=self._key,
            files=len(self._files.of_the_source),
            options=self._options_of_every_append,
            splits=(before.splits if before else {}) | splits,
            left_behind=self._carried.left_behind,
            is_complete=self._merge.is_complete,
            split_before_map=(has_function and was_split_as_read)
            or any(each.split_before_map for each in source.rewritten_from),
            holds_out_by_choice=self._rows.holds_out_by_choice or bool(before and before.holds_out_by_choice),
        )
        manifest.rewritten_from = [*(each for each in manifest.rewritten_from if each.key != self._key), read]
        self._report_edits()

    @property
    def _options_of_every_append(self) -> dict[str, Any]:
        return {name: self._build.request.options[name] for name in _OF_EVERY_APPEND} | {"cut": self._options.cut}

    def _stored_reading(self, only_start: bool = False) -> StoredReading:
        return replace(self._rows.reading(self.choices, self._files.origin_map, self._request), only_start=only_start)

    def _sample(self, unit: RowUnit, choices: RowChoices | None) -> list[Row]:
        assert isinstance(unit, StoredUnit)
        read = partial(_first_rows, self._stored_reading(only_start=True), choices)
        if self._build.is_work_likely:
            return self._build.workers.run_unchecked(read, [unit])[0]  # numba would take 100 MB of the driver's memory
        return read_sample(self._build, read, unit, self._source.folder.url, choices)

    def _difference(self, manifest: Manifest, entries: list[SourceEntry]) -> str | None:
        """Why a dataset that was made with the same options does not hold just this source's rows."""
        before, url = self._before, self._source.folder.url
        if before is None:
            return f"it was not made from {url} as that is now"
        later = sorted(self._carried.names.keys() - manifest.attachments.keys() - before.left_behind.keys())
        if (recipe := self._build.recipe) and (
            wanted := [name for name in later if name in recipe.before.get(url, ())]
        ):
            raise Conflict(f"{self._build.folder.url} lacks {listing(wanted, 3)}, which {url} has got since.")
        if not self._build.base and (other := self._files.first_of_another_input(entries)):
            return f"it holds rows of {other}, which {url} does not"
        if not self._build.base and (others := before.splits.keys() - self._rows.splits.keys()):
            return f"it also has the split {listing(sorted(others))}"
        if self._rows.splits.keys() - before.splits.keys() or self._rows.units(before.splits):
            return f"{url} has rows that it lacks"
        carried = {name for name, each in manifest.attributes.items() if is_carried(each)}
        if change := self._change_since(before, carried & self._carried.names.keys()):
            return change
        if later:
            self._build.outcome.remarks.append(f"It lacks {listing(later)} of {url}. --overwrite brings them along.")
        return None

    def _change_since(self, before: SourceDataset, carried: set[str]) -> str | None:
        """How the rows that were read before differ now, if they do."""
        used = (self._rows.named_attributes | {self._carried.names[name] for name in carried}) - set(self._retyped)
        pairs = ((split, before.splits[name]) for name, split in self._rows.splits.items() if name in before.splits)
        return next(filter(None, (change_in(*pair, used, self._build.workers) for pair in pairs)), None)

    def _check_append(self, base: Dataset, before: SourceDataset | None) -> None:
        """Raise unless the source's new rows can follow the dataset's, and settle which attributes they extend."""
        check_appendable(base, self._build.request)
        url = self._source.folder.url
        if self._build.recipe and before is None and any(each.url == url for each in base.manifest.rewritten_from):
            raise Conflict(f"{base.folder.url} holds rows of {url}, which has since been made from other files.")
        makes_tokens_unasked = not (self._build.request.options["special_as_text"] or self._options.special_as_tokens)
        if makes_tokens_unasked and self._rows.with_special_text:
            raise DataError(
                f"{base.folder.url} makes a special token's text that token, and {self._source.folder.url} has kept "
                "such text as text. Pass --special-as-tokens to allow that, or write to another folder."
            )
        self._retyped = self._carried.fit_to(base, is_the_same_source=before is not None)
        self.choices = replace(self.choices, keep=self.choices.keep | {name: name for name in self._retyped})
        kept = {name for name in self._carried.names if base.manifest.attributes[name].is_kept}
        require_the_same_attributes(base, {*self._build.request.keeps, *self._retyped, *kept})
        if lacking := self._carried.kept_vectors.keys() - self._carried.names.keys():
            raise DataError(f"In {base.folder.url}, {listing(sorted(lacking))} has another type. Use --overwrite.")
        others = [each for each in base.manifest.rewritten_from if each is not before]
        if before is None or others:
            refuse_to_mix_held_out_rows(base, others, self._rows.holds_out_by_choice)
        self._files.refuse_held_files(before.files if before else 0)
        if before is None:
            return
        opening = f"{base.folder.url} cannot take more rows of {self._source.folder.url}"
        if not before.is_complete:
            raise Conflict(f"{opening}: it has only those up to a limit.", "Use --overwrite and a larger limit.")
        if option := differing_option(before.options, self._options_of_every_append):
            raise Conflict(f"{opening}: it {option}.", "Repeat the options, or build it again with --overwrite.")
        if change := self._change_since(before, set(self._carried.names)):
            raise Conflict(f"{opening}: {change}.", "Build it again with --overwrite.")
        added = {split.stored_name for name, split in self._rows.splits.items() if name not in before.splits}
        for name, read in before.splits.items():
            if name not in self._rows.splits and read.stored in added:
                raise DataError(f"{opening} that it may hold already. Name --split {name}={read.name} too.")

    def _report_what_is_read(self) -> None:
        outcome, splits, rows_name = self._build.outcome, self._rows.splits, self._source.manifest.traits.rows_name
        read_before = self._before.splits.values() if self._before and self._build.base else ()
        read = {*(split.stored_name for split in splits.values()), *(each.stored for each in read_before)}
        unread = unread_splits(self._source, read)
        outcome.findings |= {"read": {name: split.name for name, split in splits.items()}, "not_read": unread}
        outcome.remarks += [*remarks_on(splits.values(), unread, rows_name), *self._rows.remarks]

    def _report_edits(self) -> None:
        outcome, edits, dropped = self._build.outcome, self._edits, self._merge.ledger.dropped
        outcome.findings |= {"changed_rows": edits.changed_rows, "left_behind": self._carried.left_behind}
        if self._options.cut:
            emptied, share = dropped.get(ALL_CUT.reason, 0), edits.cut_characters / max(edits.characters, 1)
            outcome.findings["cut"] = {"rows": edits.cut_rows, "characters": edits.cut_characters, "emptied": emptied}
            outcome.remarks.append(
                f"--cut {self._options.cut} removed {edits.cut_characters:,} characters, {share:.1%} of the text, from "
                f"{edits.cut_rows:,} documents. {emptied:,} of them had no other text, and were dropped."
            )
            ledger = self._merge.ledger
            if lost := ledger.read - ledger.written - emptied:
                outcome.remarks.append(f"A passage whose kept copy is among the {lost:,} other rows dropped is gone.")
            if unread := outcome.findings["not_read"].keys() - {"train"}:
                outcome.remarks.append(f"A passage that {listing(sorted(unread))} has is held out, so no copy is kept.")
        if self.choices.function:
            outcome.remarks.append(f"The text of {edits.changed_rows:,} documents has changed.")
        outcome.remarks += self._carried.remarks(known=self._told_of)
        if not self._build.base and (others := self._source.manifest.selections.keys() - self._rows.readers.keys()):
            outcome.remarks.append(f"Selections do not come along: {listing(sorted(others))}.")


def _first_rows(reading: StoredReading, choices: RowChoices | None, unit: StoredUnit) -> list[Row]:
    few = replace(unit, rows=replace(unit.rows, stop=min(unit.rows.stop, unit.rows.start + SAMPLE_ROWS)))
    rows = next(reading.batches(few)).rows
    return choices.apply(rows) if choices else rows
