"""Choosing where a job's units run."""

import sys

from shardmill.base.errors import require
from shardmill.cluster.runtime_env import inside_ray_job
from shardmill.jobs.frame.runner import InlineRunner, Runner


def open_runner(address: str | None, workers: int | None) -> Runner:
    """Nothing starts until the runner is warmed or used."""
    require(workers is None or workers >= 0, "--workers must not be negative.")
    require(not (address and workers == 0), "--workers 0 uses no Ray, so it excludes --address.")
    require(
        not (address and "://" in address),
        "--address takes a head node's HOST:PORT, or auto, on a machine of the cluster. From outside, use "
        "`shardmill submit --address http://HOST:8265`.",
    )
    if workers == 0:
        return InlineRunner()
    if address or inside_ray_job() or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        from shardmill.cluster.joined import JoinedRay

        return JoinedRay(address or "auto", workers)
    from shardmill.cluster.private import PrivateRay

    return PrivateRay(workers)
