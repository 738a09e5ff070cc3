"""The first and last steps of every job that attaches a table to a dataset: claiming its name, and the commit.

A command may find its name taken. If the stored attachment has the same named options, it is either complete, and there
is nothing to do, or the dataset has grown, and the job extends it. Any other needs `--overwrite`, unless it only
came along from a source dataset. The rules that all attachments follow are in `formats/dataset/attachments.py`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Literal, NoReturn, TypeVar

import msgspec

from shardmill.base.errors import Conflict, DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, Attribute, Bank, Selection
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.lineage import is_carried
from shardmill.formats.dataset.manifest import VERSION
from shardmill.formats.rows.attributes import KEY, attribute_types, has_built_in_key
from shardmill.formats.table import PLAIN_NAME
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.attach.earlier_versions import covers_all_rows, recover_options
from shardmill.jobs.attach.old_values import keeps_old_values
from shardmill.jobs.frame.build import Build, Change, with_fresh_selections
from shardmill.jobs.frame.recording import made_by_the_same_function, with_attachments_made
from shardmill.jobs.frame.request import Request, differing_option
from shardmill.jobs.sql.condition import Condition

A = TypeVar("A", bound=Attachment)


def job_attaching(name: str) -> str:
    """The name of the job that attaches `name`, under which its unfinished work is kept apart from other jobs'."""
    require(re.match(PLAIN_NAME, name), f"{name!r} cannot be a name: it must be one that a file could have.")
    return f"attach-{hash_json(name)[:16]}"


def dataset_to_attach_to(build: Build, *kinds: Kind) -> Dataset:
    """The dataset in a build's folder. Raises unless it is whole, and of one of `kinds` if any are given."""
    dataset = (build.existing or Dataset.open(build.folder.url)).expect(*kinds)
    if damage := dataset.damage(dataset.manifest.own_tables()):
        raise DataError(f"{damage} Run the command that made the dataset again to mend it.")
    return dataset


@dataclass(frozen=True, eq=False)
class PendingAttachment(Generic[A]):
    """An attribute, bank or selection that a command is about to make.

    A job passes it to `claim`, computes the rows that `previous` lacks, builds the attachment with the fields in
    `record`, and calls `commit`.
    """

    build: Build
    dataset: Dataset
    name: str
    kind: type[A]
    command: str  # as users call it, such as `dedup`
    options: Mapping[str, object]  # those that shape the values, by name
    inputs: object = None  # identifies what the command reads besides the rows, where that may grow under equal options
    earlier_options: Mapping[str, object] | None = None  # of a stored one from version 2, if only its job can tell them
    # Whether the job keeps the old rows' values from `previous`, computes them again, or may change them.
    old_rows: Literal["kept", "recomputed", "changing"] = "kept"
    reads: Sequence[str] = ()  # the attributes and selections that shape the values, besides the attachment's `uses`

    @property
    def stored(self) -> Attachment | None:
        """Whatever the dataset has under this name now."""
        return self.dataset.manifest.attachments.get(self.name)

    @cached_property
    def previous(self) -> A | None:
        """The attachment that the same command has made before, if it is whole and the job may extend it."""
        stored = self.stored
        if not isinstance(stored, self.kind) or self.build.options.overwrite or not self._stored_options:
            return None
        return None if self._difference or self.dataset.damage(stored.tables()) else stored

    @property
    def record(self) -> dict[str, Any]:
        """The fields of an `Attachment` by which its command is recognised later."""
        return {"request": self._request.digest, "options": self._named_options}

    def refuse(self, difference: str) -> NoReturn:
        """Raise because the stored attachment is another command's. `difference` ends the sentence "It ..."."""
        assert self.stored
        raise Conflict(
            f"{self.build.folder.url} already has another {self.stored.role} named {self.name!r}, from "
            f"{self.stored.made_from}. It {difference}."
        )

    def commit(self, attachment: A) -> None:
        commit({self: attachment})

    @cached_property
    def _named_options(self) -> dict[str, Any]:
        named: dict[str, Any] = msgspec.json.decode(msgspec.json.encode({"command": self.command, **self.options}))
        return named

    @cached_property
    def _request(self) -> Request:
        manifest = self.dataset.manifest
        read = {"rows": manifest.fingerprint, "inputs": hash_json(self.inputs)}
        title = self.command if self.kind is Attribute else f"{self.command} --name {self.name}"
        return Request(title=title, kind=manifest.kind, options=self._named_options | read)

    @cached_property
    def _stored_options(self) -> dict[str, Any]:
        """Empty if the name is free, or if the stored options are too few to tell whether the command is the same."""
        stored = self.stored
        if stored is None or not stored.options:
            return dict(self.earlier_options or recover_options(stored)) if stored else {}
        has_the_same_names = stored.options.keys() == self._named_options.keys()
        return stored.options if has_the_same_names or differing_option(stored.options, self._named_options) else {}

    @property
    def _difference(self) -> str | None:
        return differing_option(self._stored_options, self._named_options)

    def _needs_work(self) -> bool:
        """Raises if the name is not this command's to take."""
        build, stored = self.build, self.stored
        build.name(self._request)
        self._refuse_a_name_of_another_kind()
        if stored is None or build.options.overwrite or (is_carried(stored) and not self.previous):
            return True
        if self._difference:
            self.refuse(self._difference)
        if damage := self.dataset.damage(stored.tables()):
            build.warn(f"{damage} The {stored.role} {self.name!r} is being made again.")
            return True
        if stored.options:
            return stored.request != self._request.digest
        return not (self._stored_options and covers_all_rows(self.dataset, stored))

    def _refuse_a_name_of_another_kind(self) -> None:
        url, manifest, stored = self.build.folder.url, self.dataset.manifest, self.stored
        if self.kind is Selection and self.name in manifest.splits:
            raise DataError(f"{url} has a split named {self.name!r}. Choose another name.")
        if stored and (not isinstance(stored, self.kind) or getattr(stored, "is_kept", False)):
            raise DataError(
                f"In {url}, {self.name!r} names the {stored.role} from {stored.made_from}. To use that name, first "
                "drop it with `prune`."
            )
        # A condition names both attributes and selections, and SQL knows no case.
        alike = [name for name in attribute_types(self.dataset) if name.lower() == self.name.lower()]
        is_the_key = alike == [KEY] and has_built_in_key(self.dataset)
        replaces_the_key = is_the_key and not any(map(_names_the_key, manifest.selections.values()))
        if self.kind is not Bank and alike and not (stored or replaces_the_key):
            raise DataError(f"{url} already has an attribute {alike[0]!r}. Choose another name.")

    def _refuse_to_change_old_values(self, attachment: Attachment) -> None:
        stored, is_extended = self.stored, self.previous and self.old_rows == "kept"
        if stored is None or is_extended or self.old_rows == "changing" or self.build.options.overwrite:
            return
        if is_carried(stored):
            self.build.outcome.remarks.append(f"{self.name!r} replaces the attribute from {stored.made_from}.")
            return
        if not keeps_old_values(self.dataset, stored, attachment):
            raise Conflict(
                f"{self.build.folder.url} already has another {stored.role} named {self.name!r}, from "
                f"{stored.made_from}. For the rows that it covers, this command does not give the same values."
            )
        if not stored.options:
            self.build.outcome.remarks.append(f"{self.name!r} is from an earlier release. Its values have not changed.")


def _names_the_key(selection: Selection) -> bool:
    """Whether a selection's condition has `key` in it, whose meaning must then stay as it is."""
    paths = Condition(selection.rule.where).paths if selection.rule and selection.rule.where else []
    return any(path[0].lower() == KEY for path in paths)


def claim(pending: Sequence[PendingAttachment[A]]) -> list[PendingAttachment[A]]:
    """Take the names for a command, or raise. Gives the attachments that are missing, damaged or incomplete."""
    to_make = [each for each in pending if each._needs_work()]
    for build in dict.fromkeys(each.build for each in pending):
        if to_make:
            build.expect_work(always=True)
        else:
            build.already_done()
    return to_make


def commit(made: Mapping[PendingAttachment[A], A]) -> None:
    """Attach what a command has made, with one commit to each dataset. If one dataset must refuse, none is changed.

    The first dataset is committed last, since it may hold work that all of them need.
    """
    builds = {pending.build.folder.url: pending.build for pending in made}
    datasets = {pending.build.folder.url: pending.dataset for pending in made}
    for pending, attachment in made.items():
        pending._refuse_to_change_old_values(attachment)
        dataset = datasets[pending.build.folder.url]
        manifest = dataset.manifest.with_attachments(dataset.manifest.attachments | {pending.name: attachment})
        manifest.version = VERSION
        datasets[pending.build.folder.url] = Dataset(dataset.folder, manifest)
    changes = []
    for url, build in builds.items():
        own = {pending: attachment for pending, attachment in made.items() if pending.build is build}
        if build.recipe and build.options.overwrite:
            datasets[url] = _without_leftovers(build, datasets[url], [pending.name for pending in own])
        is_extended = {pending.name: pending.previous is not None for pending in own}
        reads = {name for pending, each in own.items() for name in (*pending.reads, *getattr(each, "uses", ()))}
        manifest = with_attachments_made(datasets[url], build.options, list(datasets.values()), is_extended, reads)
        datasets[url] = Dataset(build.folder, manifest)
        grown = [each.name for each in own if each.previous and each.kind is Attribute and each.old_rows != "changing"]
        changes.append(Change(build, manifest, grown))
    for build, manifest in reversed(list(zip(builds.values(), with_fresh_selections(*changes), strict=True))):
        replaces = build.options.overwrite and any(pending.stored for pending in made if pending.build is build)
        build.commit(manifest, keep_existing=not replaces)


def _without_leftovers(build: Build, dataset: Dataset, made: list[str]) -> Dataset:
    """A dataset without the attributes that the edited function of a recipe's step no longer gives."""
    gone = set(made_by_the_same_function(dataset.manifest, build.options)).difference(made)
    if gone:
        build.outcome.remarks.append(f"Dropped, since the function no longer gives them: {listing(sorted(gone))}.")
    kept = {name: each for name, each in dataset.manifest.attachments.items() if name not in gone}
    return Dataset(dataset.folder, dataset.manifest.with_attachments(kept))
