"""What every job that attaches a table to a dataset does first and last. The rules are in `formats/attachments.py`."""

import re
from dataclasses import dataclass
from typing import Any

from shardmill.formats.attachments import Attachment
from shardmill.formats.dataset import Dataset
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, require
from shardmill.formats.kinds import Kind
from shardmill.formats.manifest import VERSION
from shardmill.formats.table import PLAIN_NAME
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

    @property
    def present(self) -> Attachment | None:
        return self.dataset.manifest.attachments.get(self.name)

    @property
    def outgrown(self) -> Any:
        """What the same command made before an append, if it is whole. A job may go on from there."""
        present = self.present
        if not present or self.build.mode.overwrite or present.command != hash_json(self.command):
            return None
        return None if self.dataset.damage(present.tables()) else present

    def begin(self) -> bool:
        """False if the same command has already made it."""
        build, present, fingerprint = self.build, self.present, self.dataset.manifest.fingerprint
        identity = [fingerprint, self.in_full or self.command]
        build.name(Request(title=self.title, kind=self.dataset.manifest.kind, identity=identity))
        self._refuse_a_taken_name()
        if present and not build.mode.overwrite:
            if present.request == build.request.digest:
                if not (damage := self.dataset.damage(present.tables())):
                    return build.already_done()
                build.warn(f"{damage} The {present.role} is being made again.")
            elif present.command != hash_json(self.command):
                raise DataError(
                    f"{build.folder.url} already has another {present.role} named {self.name!r}. "
                    "Pass --overwrite to replace it."
                )
        build.expect_work(always=True)
        return True

    @property
    def hashes(self) -> dict[str, Any]:
        """The fields by which an attachment knows its command again."""
        return {"request": self.build.request.digest, "command": hash_json(self.command)}

    def commit(self, attachment: Attachment) -> None:
        manifest = self.dataset.manifest.with_attachments(self.dataset.manifest.attachments | {self.name: attachment})
        manifest.version = VERSION
        self.build.commit(manifest, keep_existing=not (self.present and self.build.mode.overwrite))

    def _refuse_a_taken_name(self) -> None:
        url, present = self.build.folder.url, self.present
        if self.name in self.dataset.manifest.splits and self.kind.role == "selection":
            raise DataError(f"{url} has a split named {self.name!r}. Choose another name.")
        if present and not isinstance(present, self.kind):
            raise DataError(
                f"In {url}, {self.name!r} names a {present.role}. Choose another name, or drop it with `prune`."
            )
