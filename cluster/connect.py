"""A runner on a cluster, for `verify`."""

from shardmill.cluster.connection import RayRunner
from shardmill.cluster.session import _SharedRay


def open_runner(address: str, workers: int | None) -> RayRunner:
    connection = _SharedRay(address, workers).connection
    assert connection
    return RayRunner(connection)
