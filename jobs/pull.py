"""`pull`: a verified local copy. Sound files that are already there are kept, so it resumes, and it mends a copy."""

import contextlib
import os
from dataclasses import dataclass

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, describe_by_role
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.frame.build import Build, Change, with_fresh_selections
from shardmill.jobs.frame.request import Request
from shardmill.storage.checksums import require_sha256, with_refetches
from shardmill.storage.files import Source
from shardmill.storage.folder import Folder


@dataclass(frozen=True)
class _Copy:
    """A unit that copies one file."""

    name: str
    size: int
    sha256: str

    def __str__(self) -> str:
        return self.name


def _fetch(remote: Folder, local: Folder, copy: _Copy) -> bool:
    """Copy a file unless a sound copy is there already, and say whether one was."""
    with contextlib.suppress(DataError):
        if Source(local / copy.name, copy.size).sha256() == copy.sha256:
            return True
    with_refetches(lambda: _download(Source(remote / copy.name, copy.size), local, copy))
    return False


def _download(source: Source, local: Folder, copy: _Copy) -> None:
    with local.writing(copy.name) as file:
        file.writelines(source.chunks())
        file.flush()
        require_sha256(source.url, Source(file.name, copy.size).sha256(), copy.sha256)


def pull_dataset(build: Build, remote: Dataset) -> None:
    present = build.existing.manifest if build.existing else None
    if present and present != remote.manifest and not build.options.overwrite:
        raise DataError(f"{build.folder.url} holds another dataset, or an older copy. Pass --overwrite to replace it.")
    manifest = build.output.with_attachments_kept(msgspec.structs.replace(remote.manifest))
    if present and manifest.attachments != remote.manifest.attachments:
        manifest.version = max(manifest.version, present.version)
    if present and (replaced := _replaced_attachments(present, manifest)):
        build.warn(f"The copy from {remote.folder.url} replaces {describe_by_role(replaced)}.")

    build.name(
        Request(
            title="pull",
            kind=manifest.kind,
            options={"content": hash_json(remote.manifest)},
            vocabulary=manifest.tokenizer,
        )
    )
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
        (manifest,) = with_fresh_selections(Change(build, manifest))
        build.commit(manifest, keep_existing=False)


def _replaced_attachments(present: Manifest, coming: Manifest) -> dict[str, Attachment]:
    return {name: each for name, each in present.attachments.items() if coming.attachments[name] != each}
