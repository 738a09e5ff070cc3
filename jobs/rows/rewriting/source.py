"""What a command's options mean for a source dataset: the rows to read, their fields, and the rule of their splits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardmill.base.errors import DataError, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.lineage import SplitRead
from shardmill.formats.rows.attributes import BUILT_IN, attribute_named, attribute_types
from shardmill.formats.rows.evidence import DuplicateFacts, marks_in
from shardmill.formats.rows.spans import span_attributes
from shardmill.jobs.frame.request import Request
from shardmill.jobs.inputs import units as file_units
from shardmill.jobs.options import ReadingOptions, TokenizeOptions, as_list
from shardmill.jobs.rows.file_input import with_the_rule_of_the_base
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.rewriting.attributes import is_outdated
from shardmill.jobs.rows.rewriting.growth import old_and_new_rows
from shardmill.jobs.rows.rewriting.origins import OriginMap
from shardmill.jobs.rows.rewriting.reading import StoredReading, StoredUnit
from shardmill.jobs.rows.rewriting.special_tokens import SpecialTokenRule, holds_special_tokens
from shardmill.jobs.rows.rewriting.splits import splits_to_read
from shardmill.jobs.rows.row_input import Setting
from shardmill.jobs.rows.splitting import Splitting
from shardmill.jobs.stored.reader import open_reader
from shardmill.jobs.stored.tokens import TokenReader
from shardmill.jobs.tokenizer.special_text import SPECIAL_TEXT

_RULE = ("val_ratio", "seed", "split_by")  # the options that decide a row's split
_BYTES_IN_A_TOKEN = 4  # about. Units and batches then hold as much text as those of files
_BATCH_BYTES = 1 << 20


class SourceRows:
    """The rows of a source dataset that a command reads. Raises, before any work, if it cannot read them."""

    def __init__(self, setting: Setting, options: TokenizeOptions, source: Dataset) -> None:
        self._build, self._options, self._source, manifest = setting.build, options, source, source.manifest
        _refuse_flags_for_files(options, source)
        self.splits = splits_to_read(source, as_list(options.split or ()))  # by their names in the new dataset
        self.readers = {split.name: open_reader(source, split.name) for split in self.splits.values()}
        value_bytes = _BYTES_IN_A_TOKEN if manifest.traits.has_ids else 1
        unit_bytes = file_units.unit_bytes(sum(split.value_count for split in self.splits.values()) * value_bytes)
        for reader in self.readers.values():
            reader.unit_values, reader.batch_values = unit_bytes // value_bytes, _BATCH_BYTES // value_bytes
        self.remarks: list[str] = []
        self._reader = next(iter(self.readers.values()))
        if isinstance(self._reader, TokenReader):
            self._reader.require_text()
            self.remarks += filter(None, [self._reader.remark_on_text()])
        # A record store holds nothing out, so its rows are divided as those of files are.
        self._is_divided = not manifest.traits.has_ids and list(self.splits) == ["train"]
        self._settle_splitting(setting)
        # How many rows spell a special token, which the source has kept as text.
        self.with_special_text = manifest.ledger.notes.get(SPECIAL_TEXT, 0) * bool(
            manifest.options.get("special_as_text")
        )
        self._refuse_to_lose_every_copy()
        cut = [name for name in manifest.attributes if name.lower() == str(options.cut).lower()] if options.cut else []
        self.named_attributes = {*self._names_in(self.choices), *cut} & manifest.attributes.keys()

    @property
    def holds_out_by_choice(self) -> bool:
        """Whether a selection of training rows becomes another split, here or in the making of the source."""
        moves_rows = any(name != "train" == split.stored_name for name, split in self.splits.items())
        return moves_rows or any(each.holds_out_by_choice for each in self._source.manifest.rewritten_from)

    def units(self, read_before: Mapping[str, SplitRead]) -> list[StoredUnit]:
        """The units of the rows that have not been read yet."""
        units = []
        for new_name, split in self.splits.items():
            for start, stop in old_and_new_rows(split, read_before.get(new_name))[1]:
                for rows in self.readers[split.name].units(start):
                    if rows.start < stop:
                        own = replace(rows, stop=min(rows.stop, stop))
                        units.append(StoredUnit((), None if self._is_divided else new_name, name=split.name, rows=own))
        return units

    def reading(self, choices: RowChoices, origins: OriginMap, request: Request | None) -> StoredReading:
        """How to read the rows, with the fields that `choices` need. A job that is still planning has no `request`."""
        source, options = self._source, self._options
        fields = self._names_in(choices)
        if choices.function:
            stored = [
                name for name in source.manifest.attributes if not is_outdated(source, name, self.splits.values())
            ]
            fields = list(dict.fromkeys([*BUILT_IN, *stored, *fields]))
        text_field = "text" if source.manifest.traits.has_ids else options.text_field
        return StoredReading(
            readers=self.readers,
            fields=[name for name in fields if name.lower() != text_field.lower()],
            origin_map=origins,
            streams=options.text_field == "text" and not (choices.function or choices.where or options.cut),
            special_tokens=self._special_token_rule(request),
        )

    def _settle_splitting(self, setting: Setting) -> None:
        """Documents keep their splits, and the new dataset their rule, by which it divides files that are appended."""
        options, stored = self._options, self._source.manifest.options
        self.choices = (
            with_the_rule_of_the_base(setting) if self._is_divided else replace(setting.choices, split_by=None)
        )
        self.splitting = Splitting.following(setting.followed, setting.kind, options, self.choices.split_by)
        self.split_options: dict[str, Any] = self.splitting.options
        if self._is_divided:
            return
        self.splitting = Splitting(stores_hashes=self.splitting.stores_hashes)
        self.split_options = {name: stored[name] for name in _RULE if name in stored}
        given = (each for each in options.declared() if each.name in _RULE)
        ignored = [
            each.flag_name for each in given if vars(options)[each.name] not in (each.default, stored.get(each.name))
        ]
        if ignored:
            self.remarks.append(
                f"Rows keep their splits, so {' and '.join(ignored)} changed nothing. To hold rows out, `select` them "
                "with --fraction, and pass --split val=NAME."
            )

    def _names_in(self, choices: RowChoices) -> list[str]:
        """The attributes and selections that the options name as fields. Raises if one lacks values."""
        source, names = self._source, []
        by_lower_name = {name.lower(): name for name in attribute_types(source)}
        for field, flag in ({self._options.text_field: "--text-field"} | choices.fields).items():
            name = by_lower_name.get(field.lower()) or by_lower_name.get(field.lower().partition(".")[0])
            may_come_from_elsewhere = not source.manifest.traits.has_ids or (choices.function and flag != "--where")
            if field.lower() == "text" or (name is None and may_come_from_elsewhere):
                continue
            name = name or attribute_named(source, field, f"{flag} can name those, and the text.")
            if is_outdated(source, name, self.splits.values()):
                raise DataError(
                    f"{flag} names {name!r}, which has no value for some rows of {source.folder.url} that were "
                    "appended or selected later. Run its command again. It is from "
                    f"{source.manifest.attachments[name].made_from}"
                )
            names.append(name)
        return list(dict.fromkeys(names))

    def _refuse_to_lose_every_copy(self) -> None:
        """`select` lets a copy stand in for a kept row that its condition drops. A condition on single rows cannot."""
        if not (where := self.choices.where):
            return
        advice = "Put the condition into `select`, which lets another copy stand in, and name that with --split."
        require(not self._options.cut, f"--where could drop the only copy that --cut leaves of a passage. {advice}")
        marks = {name.lower() for name in marks_in(self._source, DuplicateFacts)}
        named = {".".join(path).lower() for path in where.paths}
        require(
            not named & set(map(str.lower, span_attributes(self._source))),
            f"--where could drop every row that has a repeated passage, and so lose its text. {advice}",
        )
        drops_other_rows = len(named) > 1 or any(split.selection for split in self.splits.values())
        require(
            not (named & marks and drops_other_rows),
            f"--where could drop both a kept row and its duplicates, and so lose their text. {advice}",
        )

    def _special_token_rule(self, request: Request | None) -> SpecialTokenRule | None:
        """Until the job has loaded its tokenizer, --special-as-tokens is taken to fit each of the source's."""
        if not (isinstance(self._reader, TokenReader) and holds_special_tokens(self._source)):
            return None
        old, stored = self._source.vocabulary, self._source.manifest.options
        special_ids = set(self._reader.token_text.special_ids)
        new = (request.vocabulary if request and request.vocabulary else old).special_tokens
        are_tokens = not request.options["special_as_text"] if request else self._options.special_as_tokens
        return SpecialTokenRule(
            texts={id_: text for text, id_ in old.special_tokens.items() if id_ in special_ids},
            bos_id=stored.get("bos_id"),
            eos_id=stored.get("eos_id"),
            is_import="eos_id" not in stored,
            as_text=self._options.special_as_text,
            as_tokens=tuple(new) if are_tokens else (),
            new_eos=next((text for text, id_ in new.items() if request and id_ == request.options["eos_id"]), None),
        )


def _refuse_flags_for_files(options: TokenizeOptions, source: Dataset) -> None:
    given = [each.flag_name for each in ReadingOptions.declared() if getattr(options, each.name) != each.default]
    given += ["--files"] if options.files else []
    require(
        not given,
        f"{source.folder.url} is a dataset, and these go with files: {', '.join(given)}. To read files in its folder, "
        "name them by a pattern.",
    )
    require(not options.cut or source.manifest.traits.has_ids, "--cut needs a dataset of tokens.")
