"""From a call of a public function to its `Summary`: the options, a runner, and a build around the job."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shardmill.base.errors import require
from shardmill.jobs.frame.mode import Mode
from shardmill.jobs.options import JobOptions
from shardmill.storage.location import Location
from shardmill.views.summary import Summary

if TYPE_CHECKING:
    from shardmill.jobs.export.layouts import ExportSettings
    from shardmill.jobs.frame.build import Build
    from shardmill.jobs.frame.runner import Runner

Job = Callable[["Build"], None]


def runner_for(options: JobOptions) -> "contextlib.closing[Runner]":
    from shardmill.cluster.connect import open_runner

    return contextlib.closing(open_runner(options.address, options.workers))


def run_job(
    job: Job, out: Location, options: JobOptions, export: "ExportSettings | None" = None, job_name: str | None = None
) -> Summary:
    """`job_name` is for a job whose unfinished work is its own, and not that on the dataset's rows."""
    from shardmill.jobs.export.job import check_export_in_place, export_in_place

    def checked_job(build: "Build") -> None:
        if job_name is None:
            check_export_in_place(build, export)
        job(build)

    with runner_for(options) as runner:
        build = _build(checked_job, out, options.mode, runner, job_name)
        export_in_place(build, export)
    return _summary(build)


def run_job_on_several(
    job: Callable[[list["Build"]], None], outs: Sequence[Location], options: JobOptions, job_name: str
) -> Summary:
    """The job gets a build for each. The summary is that of the first."""
    from shardmill.jobs.export.job import export_in_place

    with runner_for(options) as runner:
        builds = [_new_build(out, options.mode, runner, job_name) for out in outs]
        urls = [build.folder.url for build in builds]
        require(urls and len(set(urls)) == len(urls), "Name some datasets, each once.")
        with contextlib.ExitStack() as running:
            for build in builds:
                running.enter_context(build.running())
            job(builds)
        for build in builds:
            export_in_place(build, None)
    for build in builds[1:]:
        builds[0].outcome.remarks += [f"{build.folder.url}: {remark}" for remark in build.outcome.remarks]
    return _summary(builds[0])


def run_here(job: Job, out: Location, mode: Mode, threads: int = 1, job_name: str | None = None) -> Summary:
    from shardmill.jobs.frame.runner import InlineRunner

    return _summary(_build(job, out, mode, InlineRunner(threads), job_name))


def _build(job: Job, out: Location, mode: Mode, runner: "Runner", job_name: str | None) -> "Build":
    build = _new_build(out, mode, runner, job_name)
    with build.running():
        job(build)
    return build


def _new_build(out: Location, mode: Mode, runner: "Runner", job_name: str | None) -> "Build":
    from shardmill.formats.dataset.work import DATASET_JOB
    from shardmill.jobs.frame.build import Build
    from shardmill.jobs.select.refreshing import refresh_selections
    from shardmill.storage.files import locate
    from shardmill.storage.folder import Folder

    return Build(Folder(locate(out)), runner, mode, job_name or DATASET_JOB, refresh_selections)


def _summary(build: "Build") -> Summary:
    from shardmill.formats.dataset import Dataset
    from shardmill.views.describe import describe

    if build.outcome.status == "planned":
        return Summary(build.folder.url, **vars(build.outcome))
    facts = describe(Dataset.open(build.folder.url))
    return Summary(build.folder.url, **vars(build.outcome), **facts)
