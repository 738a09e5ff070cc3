"""Retiring workers that hold more than a later job should find, since only a process's end frees all that it loaded.

Ray keeps an idle worker, with its model and whatever a user's function did to it, for as long as the driver runs.
Killing the worker could strike another job's task, and makes Ray print of a crash. But Ray gives a task to the worker
that has been idle for the shortest time, and ends that worker afterwards if the task has `max_calls=1`. So one empty
task for each worker that a job has just used ends those workers cleanly.
"""

from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardmill.cluster.stalls import WorkerReport

STOP_SECONDS = 5  # the longest wait for tasks or workers to end


class UsedWorkers:
    """The workers that have run units of the current job, each with its last report."""

    def __init__(self) -> None:
        self._reports: dict[tuple[str, int], WorkerReport] = {}

    def add(self, reports: Iterable[WorkerReport]) -> None:
        self._reports |= {(report.node, report.pid): report for report in reports}

    def retire_if_spent(self) -> None:
        """At a job's end. A task cannot choose its worker, so a node with one spent worker has all of them retired."""
        reports, self._reports = self._reports.values(), {}
        if nodes := {report.node for report in reports if report.is_spent}:
            unfinished_among(retire([report for report in reports if report.node in nodes], gpus=0), STOP_SECONDS)


def retire(workers: Iterable[WorkerReport], gpus: int) -> list[Any]:
    """Start the tasks that end these idle workers, and give them. Ray keeps workers with a GPU for tasks with one."""
    task = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=0, max_calls=1)(_do_nothing)
    fit = {node["NodeID"] for node in living_nodes() if node["Resources"].get("GPU", 0) >= gpus}
    return [task.options(scheduling_strategy=on_node(each.node)).remote() for each in workers if each.node in fit]


def _do_nothing() -> None:
    """A task that is run only for the sake of its worker's end."""


def living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def unfinished_among(tasks: list[Any], after_seconds: float = 0) -> list[Any]:
    return list(ray.wait(tasks, num_returns=len(tasks), timeout=after_seconds)[1]) if tasks else []
