"""`prune`: drop attachments by name, or else the files that no reader of the present manifest needs."""

from collections.abc import Sequence

import msgspec

from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import describe_by_role
from shardmill.formats.dataset.work import LOCK, unfinished_jobs
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.recording import without_needless_steps
from shardmill.storage.array_files import ARRAYS
from shardmill.storage.folder import WORK

JOB = "prune"


def prune_dataset(build: Build, names: Sequence[str]) -> None:
    """Drop the attachments of these names. Without names, delete superseded files and all unfinished work."""
    dataset = build.existing or Dataset.open(build.folder.url)
    before = _sizes(build)
    if names:
        _drop_attachments(build, dataset, names)
    else:
        _drop_unneeded(build, dataset)
    after = _sizes(build)
    if freed := [size for name, size in before.items() if name not in after]:
        build.outcome.status = "pruned"
        build.outcome.remarks.append(f"Deleted {len(freed):,} files, {sum(freed) / 1e6:,.1f} MB.")
    elif not names:
        build.nothing_to_do("Every file is needed.")


def _drop_attachments(build: Build, dataset: Dataset, names: Sequence[str]) -> None:
    present = dataset.manifest.attachments
    if unknown := [name for name in names if name not in present]:
        raise DataError(
            f"{build.folder.url} has no bank, attribute or selection {listing(unknown)}. "
            f"It has {listing(list(present))}."
        )
    dropped = {name: each for name, each in present.items() if name in names}
    kept = {name: each for name, each in present.items() if name not in names}
    build.warn(f"Dropping {describe_by_role(dropped)}.")
    build.commit(without_needless_steps(dataset.manifest.with_attachments(kept)), keep_existing=False)


def _drop_unneeded(build: Build, dataset: Dataset) -> None:
    for job in unfinished_jobs(build.folder):
        if plan := job.read_plan():
            build.warn(f"Dropping the {job.units_done(plan):,} finished units of an unfinished `{plan.title}`.")
    if dataset.manifest.superseded or dataset.manifest.outgrown:
        dataset = Dataset(build.folder, msgspec.structs.replace(dataset.manifest, superseded=[], outgrown=[]))
        build.commit(dataset.manifest, keep_existing=False)
    build.output.tidy(dataset, spare_other_jobs=False)


def _sizes(build: Build) -> dict[str, int]:
    sizes = dict(build.folder.walk(ARRAYS)) | build.folder.sizes(WORK)
    sizes.pop(LOCK, None)
    return sizes
