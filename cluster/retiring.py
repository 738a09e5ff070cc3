"""Ray tasks for work that loads a model: one model for each GPU, and none once the work is over.

Ray hides a node's GPUs from a task that has asked for none only in its older releases, and it keeps a worker, with all
that the worker has loaded, for as long as the driver runs.
"""

import functools
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardmill.cluster.worker import attempt_unit


class WantsAGpu:
    """In place of a result: the unit has not begun, and should be submitted again as a task with a GPU."""


def attempt_unit_of_a_model(*arguments: Any) -> Any:
    """A task that was queued before the first GPU node joined must not run there: each core would load the model."""
    if not ray.get_gpu_ids() and _node_has_gpus():
        return WantsAGpu()
    return attempt_unit(*arguments)


def retire_workers(nodes: Iterable[str]) -> list[Any]:
    """End one idle GPU worker for each time that a node is listed. Only the end of a process frees all its GPU memory.

    Ray gives a task with a GPU to such a worker, and `max_calls=1` ends that worker afterwards. Killing it could
    strike another job's task, and makes Ray print of a crash. Gives the tasks.
    """
    task = ray.remote(num_cpus=0, num_gpus=1, max_retries=0, max_calls=1)(_do_nothing)
    return [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote() for node in nodes
    ]


def _do_nothing() -> None:
    """It is run for the sake of its worker's end."""


@functools.cache
def _node_has_gpus() -> bool:
    own = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == own and node["Resources"].get("GPU") for node in ray.nodes())
