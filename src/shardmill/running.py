"""From a call of a public function to its `Summary`: a runner from the session, and a `Build` around the job."""

import contextlib
from collections.abc import Callable, Sequence

from shardmill.base.errors import require
from shardmill.cluster.session import job_runner
from shardmill.jobs.options import ExportSettings, JobOptions, as_list
from shardmill.storage.location import Location
from shardmill.views.summary import Summary


def run_job(
    job: Callable[..., None],
    outs: Location | Sequence[Location],
    options: JobOptions,
    export: ExportSettings | None = None,
    job_name: str | None = None,
    threads: int = 1,
) -> Summary:
    """Call a job with a `Build` for each dataset as its arguments, under their locks. Gives the summary of the first.

    A job that leaves the rows as they are has a `job_name`, under which its unfinished work is kept. `export` is
    written into the dataset's folder afterwards. With 0 workers, the units run on `threads` threads.
    """
    from shardmill.formats.dataset.work import DATASET_JOB
    from shardmill.jobs import prune
    from shardmill.jobs.export.job import check_export_in_place, export_in_place
    from shardmill.jobs.frame.build import Build
    from shardmill.jobs.select.refreshing import refresh_selections
    from shardmill.storage.files import locate
    from shardmill.storage.folder import Folder
    from shardmill.views.describe import summarize_job

    urls = [locate(out) for out in as_list(outs)]
    require(urls and len(set(urls)) == len(urls), "Name some datasets, each once.")
    with job_runner(options.address, options.workers, threads) as runner:
        builds = [Build(Folder(url), runner, options, job_name or DATASET_JOB, refresh_selections) for url in urls]
        with contextlib.ExitStack() as running:
            for build in builds:
                running.enter_context(build.running())
                if job_name is None:
                    check_export_in_place(build, export)
            job(*builds)
        if job_name != prune.JOB:  # which changes no row, and must not start an export whose work it has just dropped
            for build in builds:
                export_in_place(build, export)
    for build in builds[1:]:
        builds[0].outcome.remarks += [f"{build.folder.url}: {remark}" for remark in build.outcome.remarks]
    return summarize_job(builds[0], makes_rows=job_name is None)
