"""`pull`: a verified local copy. Files that are already there and right are kept, so it resumes."""

import contextlib
import os
import shutil
from dataclasses import dataclass

from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError
from shardmill.formats.storage import Folder, Source
from shardmill.jobs.build import Build
from shardmill.jobs.verify import check_file


@dataclass(frozen=True)
class _Copy:
    name: str
    size: int
    sha256: str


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
    if build.existing and build.existing.manifest != remote.manifest and not build.mode.overwrite:
        raise DataError(f"{build.folder.url} holds another dataset, or an older copy. Pass --overwrite to replace it.")
    copies = [_Copy(name, file.size, file.sha256) for name, file in remote.files().items()]
    build.refuse_links(*{os.path.dirname(copy.name) for copy in copies})
    kept = build.run_all("pull", lambda copy: _fetch(remote.folder, build.folder, copy), copies)
    build.outcome.units, build.outcome.resumed_units = len(kept), sum(kept)
    if build.existing and build.existing.manifest == remote.manifest and all(kept):
        build.nothing_to_do("The copy is whole.")
    else:
        build.commit(remote.manifest, keep_existing=False)
