"""`pull`: a verified local copy. Files that are already there and right are kept, so it resumes."""

import contextlib
import os
import shutil
from dataclasses import dataclass

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, describe_by_role
from shardmill.formats.dataset.manifest import Manifest
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.request import Request
from shardmill.jobs.verify import check_file
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder


@dataclass(frozen=True)
class _Copy:
    name: str
    size: int
    sha256: str

    def __str__(self) -> str:
        return self.name


def _fetch(remote: Folder, local: Folder, copy: _Copy) -> bool:
    """Whether the file was there already."""
    with contextlib.suppress(DataError):
        check_file(Source(local / copy.name, copy.size), copy.sha256)
        return True
    with local.writing(copy.name) as file, Source(remote / copy.name, copy.size).open(block_size=16 << 20) as source:
        shutil.copyfileobj(source, file, 4 << 20)
        file.flush()
        try:
            check_file(Source(file.name, copy.size), copy.sha256)
        except DataError:
            raise DataError(f"{remote / copy.name} is damaged: its SHA-256 is not the one recorded.") from None
    return False


def pull_dataset(build: Build, remote: Dataset) -> None:
    present = build.existing.manifest if build.existing else None
    if present and present != remote.manifest and not build.mode.overwrite:
        raise DataError(f"{build.folder.url} holds another dataset, or an older copy. Pass --overwrite to replace it.")
    manifest = build.output.with_attachments_kept(msgspec.structs.replace(remote.manifest))
    if present and manifest.attachments != remote.manifest.attachments:
        manifest.version = max(manifest.version, present.version)
    if present and (replaced := _replaced_attachments(present, manifest)):
        build.warn(f"The copy from {remote.folder.url} replaces {describe_by_role(replaced)}.")

    build.name(Request(title="pull", kind=manifest.kind, identity=remote.manifest, vocabulary=manifest.tokenizer))
    copies = [_Copy(name, file.size, file.sha256) for name, file in remote.files().items()]
    build.output.refuse_links(*{os.path.dirname(copy.name) for copy in copies})
    has_this_manifest = present == manifest
    if not has_this_manifest:
        build.store_plan()
        if manifest.tokenizer:
            build.output.note_tokenizer(manifest.tokenizer)
    were_there = build.workers.run_all("pull", lambda copy: _fetch(remote.folder, build.folder, copy), copies)
    build.outcome.units, build.outcome.resumed_units = len(were_there), sum(were_there)
    if has_this_manifest and all(were_there):
        build.already_done("The copy is whole.")
    else:
        build.commit(build.with_fresh_selections(manifest), keep_existing=False)


def _replaced_attachments(present: Manifest, coming: Manifest) -> dict[str, Attachment]:
    return {name: each for name, each in present.attachments.items() if coming.attachments[name] != each}
