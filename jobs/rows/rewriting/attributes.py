"""Which of a source dataset's attributes come along with its rows, and their tables in the new dataset.

An attribute comes along unless it would be false there. That depends on what it says:

- A field of the input, such as a URL, is true of the row whatever happens to its text.
- A language or a classifier's score judges the document. It stays through an edit, and its description then says so.
- Spans count the old tokens, and the marks of `dedup` compare the row with rows that may be gone. They never come.
- All else, such as a count of words, is taken to measure the exact text. It comes only if no row's text has changed,
  which is known when the last unit has ended.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.dataset.lineage import CARRIED, is_carried
from shardmill.formats.rows.attributes import rows_covered
from shardmill.formats.rows.evidence import faulty_marks
from shardmill.formats.rows.partial import outgrown_selection
from shardmill.formats.rows.signals import STATISTICS
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import TableBuilder
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt

# The reasons for leaving attributes behind, as clauses.
OF_OTHER_ROWS = "they depend on the other rows, or on the old tokens"
OF_ANOTHER_TEXT = "they describe the text before it changed"
OUTDATED = "their command must first be run again on the source, where some of the rows have no value"
NOT_IN_OLD_ROWS = "the rows that the dataset holds do not all have them, or have them from another command"
_FAULTY, _IS_THE_TEXT = "a faulty method made them", "the text's own field has that name"
_BEFORE_EDITS = ", before the text was edited"
_FROM_FILES, _JUDGING = ("--keep", "annotate --from"), ("annotate --language", "annotate --model")


def values_key(name: str, split: str) -> str:
    """The key of a carried attribute's shards in a receipt."""
    return f"/{name}/{split}"


def is_outdated(source: Dataset, name: str, splits: Collection[Split]) -> bool:
    """Whether an attribute, or a selection, was made before some of these rows were appended or selected."""
    attribute = source.manifest.attributes.get(name)
    return any(
        rows_covered(source, name, split.stored_name) < split.extent
        or (attribute and outgrown_selection(source, attribute, split.stored_name, 0, split.extent))
        for split in splits
    )


def _is_from(attribute: Attribute, commands: tuple[str, ...]) -> bool:
    """A carried attribute has no options of its own, but its description still begins with its command."""
    return str(attribute.options.get("command") or attribute.made_from).startswith(commands)


def _outlasts_edits(attribute: Attribute) -> bool:
    return attribute.is_kept or _is_from(attribute, _FROM_FILES + _JUDGING)


def _method_of(attribute: Attribute) -> str:
    return str(attribute.facts.get(CARRIED) or hash_json(attribute.options or attribute.made_from))


class CarriedAttributes:
    """Decides on each attribute of the source. Call `add` with each receipt in order, and then `attributes`."""

    def __init__(
        self, source: Dataset, splits: Collection[Split], keep: Mapping[str, str], text_field: str | None
    ) -> None:
        """`keep` has the attributes of --keep, which need no carrying. `text_field` is that of a record store."""
        self._source, self._text_field, self._stored = source, text_field, source.manifest.attributes
        self.left_behind: dict[str, str] = {}  # each with the reason
        # `--keep` infers a type from the values, and so can take all but vectors.
        by_lower_name = {name.lower(): name for name, each in self._stored.items() if each.type.endswith("vector")}
        self.kept_vectors = {
            name: by_lower_name[of.lower()] for name, of in keep.items() if of.lower() in by_lower_name
        }
        self.names = dict(self.kept_vectors)  # in the new dataset, each with its name in the source
        for name in self._stored:
            if name.lower() in map(str.lower, keep):
                continue
            if reason := self._reason_to_leave(name, splits):
                self.left_behind[name] = reason
            else:
                self.names[name] = name
        self._builders: dict[tuple[str, str], TableBuilder] = {}

    def _reason_to_leave(self, name: str, splits: Collection[Split]) -> str | None:
        attribute = self._stored[name]
        if attribute.type == "spans" or attribute.is_a_percentile or _is_from(attribute, ("dedup",)):
            return OF_OTHER_ROWS
        if name.lower() == (self._text_field or "text").lower():
            return _IS_THE_TEXT
        is_of_another_field = self._text_field and attribute.options.get("text_field") not in (None, self._text_field)
        if is_of_another_field and not _outlasts_edits(attribute):
            return OF_ANOTHER_TEXT
        if faulty_marks(self._source, name):
            return _FAULTY
        return OUTDATED if is_outdated(self._source, name, splits) else None

    @property
    def of_the_exact_text(self) -> list[str]:
        """The attributes that an edit of any row's text makes false."""
        carried = self.names.keys() - self.kept_vectors.keys()
        return sorted(name for name in carried if not _outlasts_edits(self._stored[name]))

    def leave(self, names: Collection[str], reason: str) -> None:
        self.left_behind |= dict.fromkeys(names, reason)
        self.names = {name: old_name for name, old_name in self.names.items() if name not in names}

    def fit_to(self, base: Dataset, is_the_same_source: bool) -> list[str]:
        """Keep only what continues an attribute of a dataset. Gives the fields of its --keep that have a new type."""
        rows, present = sum(table.rows for table in base.manifest.splits.values()), base.manifest.attributes
        retyped, lacking = list[str](), list[str]()
        for name, old_name in self.names.items():
            ours, theirs = present.get(name), self._stored[old_name]
            if ours is None or sum(table.rows for table in ours.splits.values()) < rows:
                lacking.append(name)
            elif ours.type != theirs.type:
                (retyped if ours.is_kept and name not in self.kept_vectors else lacking).append(name)
            elif not ours.is_kept:
                is_alike = is_carried(ours) and (is_the_same_source or _method_of(ours) == _method_of(theirs))
                lacking += [] if is_alike else [name]
        self.leave(lacking, NOT_IN_OLD_ROWS)
        self.names = {name: old_name for name, old_name in self.names.items() if name not in retyped}
        return retyped

    def refuse_outdated(self, base: Dataset) -> None:
        """Raise if new rows would lack an attribute of the old ones, only because the source has not extended it."""
        for name, reason in self.left_behind.items():
            if reason == OUTDATED and is_carried(base.manifest.attributes.get(name)):
                raise DataError(
                    f"The attribute {name!r} of {self._source.folder.url} has no values for the new rows. Run its "
                    f"command again there, or drop it from {base.folder.url} with `prune`. It is from "
                    f"{self._stored[name].made_from}"
                )

    def begin(self, build: Build, splits: Sequence[str]) -> None:
        """Open a table for each attribute in each of the new dataset's splits that gets rows."""
        for name, old_name in self.names.items():
            before = build.base.manifest.attributes[name].splits if build.base else {}
            for split in splits:
                schema = VALUE_COLUMNS[self._stored[old_name].type]
                self._builders[name, split] = TableBuilder(build.folder, schema, before.get(split))

    def add(self, receipt: Receipt) -> None:
        for (name, split), builder in self._builders.items():
            builder.add(receipt.beside.get(values_key(name, split), ()))

    def attributes(self, build: Build, has_edits: bool, has_function: bool) -> dict[str, Attribute]:
        """The attributes of the new dataset. With `has_function`, --map may have changed their values."""
        made = {}
        for name, old_name in self.names.items():
            theirs, before = self._stored[old_name], build.base.manifest.attributes[name] if build.base else None
            tables = {split: builder.write() for (own, split), builder in self._builders.items() if own == name}
            made_from = before.made_from if before else theirs.made_from
            if not (before or theirs.is_kept or is_carried(theirs)):
                made_from += f", in {self._source.folder.url}"
            if has_edits and _is_from(theirs, _JUDGING) and not made_from.endswith(_BEFORE_EDITS):
                made_from += _BEFORE_EDITS
            # Where its command would give the same values on the new dataset, that command may go on from them.
            is_changed = has_edits or has_function or bool(self._text_field) or name in self.kept_vectors
            is_of_the_rows_alone = "text_field" in theirs.options and not (theirs.evidence or theirs.uses)
            is_repeatable = is_of_the_rows_alone and not is_changed and (before is None or bool(before.options))
            keeps_facts = is_repeatable or (theirs.is_kept and not (before or has_function))
            made[name] = Attribute(
                type=theirs.type,
                splits=(before.splits if before else {}) | tables,
                is_kept=before.is_kept if before else theirs.is_kept or name in self.kept_vectors,
                facts=(theirs.facts if keeps_facts else {}) | {CARRIED: _method_of(theirs)},
                made_from=made_from,
                request=build.request.digest,
                options=theirs.options if is_repeatable else {},
            )
        return made

    def remarks(self, known: Collection[str] = ()) -> Iterator[str]:
        """Name the attributes that were left behind, apart from the `known` ones, and say why."""
        for reason in dict.fromkeys(self.left_behind.values()):
            if names := [name for name, own in self.left_behind.items() if own == reason and name not in known]:
                others = [name for name in names if name not in STATISTICS] or names
                more = f", and {len(names) - len(others)} statistics of the filters" if others != names else ""
                yield f"Attributes left behind, since {reason}: {listing(others, 100)}{more}."
