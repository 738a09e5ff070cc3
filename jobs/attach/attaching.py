"""What every job that attaches a table does first and last. The rules are in `formats/dataset/attachments.py`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardmill.base.errors import DataError, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, Bank, Selection
from shardmill.formats.dataset.kinds import Kind
from shardmill.formats.dataset.manifest import VERSION
from shardmill.formats.rows.attributes import attribute_types
from shardmill.formats.table import PLAIN_NAME
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request


def job_attaching(name: str) -> str:
    """Each attachment's unfinished work is its own."""
    require(re.match(PLAIN_NAME, name), f"{name!r} cannot be a name: it must be one that a file could have.")
    return f"attach-{hash_json(name)[:16]}"


def dataset_to_attach_to(build: Build, *kinds: Kind) -> Dataset:
    dataset = (build.existing or Dataset.open(build.folder.url)).expect(*kinds)
    if damage := dataset.damage(dataset.manifest.own_tables()):
        raise DataError(f"{damage} Run the command that made the dataset again to mend it.")
    return dataset


@dataclass(frozen=True, kw_only=True)
class Attaching:
    """One command's way to one attachment."""

    build: Build
    dataset: Dataset
    name: str
    kind: type[Attachment]
    title: str  # the command, as people would call it
    command: object  # all that shapes the attachment, besides the dataset
    # Where it depends on more than the rows: the same, with all that it has met. Stored attachments hold its hash.
    in_full: object = None
    earlier_command: object = None  # one with fewer inputs, whose attachment this one may extend

    @property
    def present(self) -> Attachment | None:
        return self.dataset.manifest.attachments.get(self.name)

    @property
    def outgrown(self) -> Any:
        """What the same command made before an append, if it is whole. A job may go on from there."""
        present = self.present
        if not present or self.build.mode.overwrite or not self._continues(present):
            return None
        return None if self.dataset.damage(present.tables()) else present

    def begin(self) -> bool:
        """False if the same command has already made it."""
        return self.begin_all([self])

    @staticmethod
    def begin_all(attachings: Sequence["Attaching"]) -> bool:
        """For a command that makes several, in one dataset or in many. If any is missing, it makes all."""
        to_make = [attaching for attaching in attachings if attaching.claim()]
        for build in dict.fromkeys(attaching.build for attaching in attachings):
            if to_make:
                build.expect_work(always=True)
            else:
                build.already_done()
        return bool(to_make)

    def claim(self) -> bool:
        """Take the name for this command, or raise. False if its attachment is there already, and whole."""
        build, present = self.build, self.present
        build.name(self._request)
        self._refuse_a_taken_name()
        if present and not build.mode.overwrite:
            if present.request == build.request.digest:
                if not (damage := self.dataset.damage(present.tables())):
                    return False
                build.warn(f"{damage} The {present.role} {self.name!r} is being made again.")
            elif not present.command:
                raise DataError(
                    f"{build.folder.url} already has a {present.role} named {self.name!r}, from {present.made_from}. "
                    "It is from an earlier release, so it cannot be extended. Pass --overwrite to replace it."
                )
            elif not self._continues(present):
                raise DataError(
                    f"{build.folder.url} already has another {present.role} named {self.name!r}, from "
                    f"{present.made_from}. This command or its files differ. Pass --overwrite to replace it."
                )
        return True

    @property
    def hashes(self) -> dict[str, Any]:
        """The fields by which an attachment knows its command again."""
        return {"request": self._request.digest, "command": hash_json(self.command)}

    def commit(self, attachment: Attachment) -> None:
        self.commit_several({self.name: attachment})

    def commit_several(self, attachments: Mapping[str, Attachment]) -> None:
        self.commit_all([(self, attachments)])

    @staticmethod
    def commit_all(results: Sequence[tuple["Attaching", Mapping[str, Attachment]]]) -> None:
        """For a command that attaches to several datasets. If one of them must refuse, none is changed.

        The first is committed last, since it may hold work that all of them need.
        """
        pending = {each.build.folder.url: each._dataset_with(attachments) for each, attachments in results}
        for each, _ in results:
            url = each.build.folder.url
            pending[url] = Dataset(each.build.folder, each.build.with_fresh_selections(pending[url].manifest, pending))
        for each, attachments in reversed(results):
            replaces = each.build.mode.overwrite and bool(each.dataset.manifest.attachments.keys() & attachments.keys())
            each.build.commit(pending[each.build.folder.url].manifest, keep_existing=not replaces)

    def _dataset_with(self, attachments: Mapping[str, Attachment]) -> Dataset:
        manifest = self.dataset.manifest.with_attachments({**self.dataset.manifest.attachments, **attachments})
        manifest.version = VERSION
        return Dataset(self.dataset.folder, manifest)

    @cached_property
    def _request(self) -> Request:
        manifest = self.dataset.manifest
        identity = [manifest.fingerprint, self.in_full or self.command]
        return Request(title=self.title, kind=manifest.kind, identity=identity)

    def _continues(self, present: Attachment) -> bool:
        return present.command in (hash_json(self.command), hash_json(self.earlier_command or self.command))

    def _refuse_a_taken_name(self) -> None:
        url, manifest, present = self.build.folder.url, self.dataset.manifest, self.present
        if self.kind is Selection and self.name in manifest.splits:
            raise DataError(f"{url} has a split named {self.name!r}. Choose another name.")
        if present and (not isinstance(present, self.kind) or getattr(present, "is_kept", False)):
            raise DataError(
                f"In {url}, {self.name!r} names the {present.role} from {present.made_from}. To use that name, first "
                "drop it with `prune`."
            )
        # A condition names both attributes and selections, and SQL knows no case.
        alike = [name for name in attribute_types(self.dataset) if name.lower() == self.name.lower()]
        if self.kind is not Bank and alike and not present:
            raise DataError(f"{url} already has an attribute {alike[0]!r}. Choose another name.")
