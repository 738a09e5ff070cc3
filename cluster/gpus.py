"""What runs in Ray's workers for work that loads a model: one model for each GPU, and none once the work is over.

Ray hides a node's GPUs from a task that has asked for none only in its older releases, and it keeps a worker, with all
that the worker has loaded, for as long as the driver runs.
"""

import contextlib
import functools
import time
from typing import Any

import psutil
import ray

from shardmill.cluster.watch import Report
from shardmill.cluster.worker import attempt_unit, end_workers

# Ray takes a worker back a moment after its last result. If it dies before that, the driver prints of a crash.
_SECONDS_TO_HAND_BACK = 1


class WantsAGpu:
    """In place of a result: the unit has not begun, and should be submitted again as a task with a GPU."""


def attempt_unit_of_a_model(*arguments: Any) -> Any:
    """A task that was queued before the first GPU node joined must not run there: each core would load the model."""
    if not ray.get_gpu_ids() and _node_has_gpus():
        return WantsAGpu()
    return attempt_unit(*arguments)


def end_idle_workers(workers: list[Report]) -> None:
    """Runs on their node. Only the end of a process frees all its GPU memory.

    One that has begun another task meanwhile is left to it. Ray ends a worker after a GPU task by default, a later job
    of ours ends its own, and this task's worker ends with it, by `max_calls=1`.
    """
    time.sleep(_SECONDS_TO_HAND_BACK)
    end_workers([worker for worker in workers if not _runs_another_task(worker)], only_if_stopped=False)


def _runs_another_task(worker: Report) -> bool:
    """Ray names a worker's process after its task."""
    with contextlib.suppress(psutil.Error, IndexError):
        title = psutil.Process(worker.pid).cmdline()[0]
        return bool(title.startswith("ray::") and not title.startswith("ray::IDLE"))
    return False


@functools.cache
def _node_has_gpus() -> bool:
    own = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == own and node["Resources"].get("GPU") for node in ray.nodes())
