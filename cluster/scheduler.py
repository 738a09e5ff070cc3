"""Running an order on a connected Ray: a bounded number of tasks in flight, and bounded retries.

Ray's own retries are off. They repeat an out-of-memory kill for ever, and wait minutes for a frozen node.
"""

import contextlib
import hashlib
import os
import pickle
import time
import traceback
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator
from typing import Any

import ray
from ray.experimental import internal_kv

from shardmill.cluster.payload import Order, use_one_core
from shardmill.formats.errors import ShardmillError
from shardmill.jobs.runner import is_final

MAX_FAILURES = 4  # of one unit, on nodes that stayed alive
MAX_NODE_LOSSES = 50
_MIN_IN_FLIGHT = 8  # waiting tasks are what makes an autoscaler add the first nodes
_POLL_SECONDS = 1.0
_NAMESPACE = b"shardmill"
_OUT_OF_MEMORY = "it ran out of memory"
_loaded: dict[str, Callable[[Any], Any]] = {}


def _attempt(run: str, attempt: int, work_hash: str, work: list[Any], unit: bytes) -> bytes | Exception | str:
    """In a worker: the result, or a final error, or why to try again."""
    # Ray cannot tell the driver which tasks a lost node held, so each task says where it is.
    node = ray.get_runtime_context().get_node_id()
    internal_kv._internal_kv_put(f"{run}/{node}/{os.getpid()}", str(attempt), namespace=_NAMESPACE)
    try:
        if work_hash not in _loaded:
            use_one_core()
            _loaded.clear()
            _loaded[work_hash] = pickle.loads(ray.get(work[0]))
        return pickle.dumps(_loaded[work_hash](pickle.loads(unit)))
    except ImportError as error:
        return ShardmillError(f"Node {os.uname().nodename} lacks a package: {error}. Install it, or see --runtime-env.")
    except MemoryError:
        return _OUT_OF_MEMORY
    except Exception as error:
        return error if is_final(error) else "".join(traceback.format_exception_only(error)).strip()


class Scheduler:
    def __init__(self, order: Order, workers: int | None) -> None:
        self._order, self._workers = order, workers
        self._run = uuid.uuid4().hex
        self._waiting = deque(range(len(order.units)))
        self._flying: dict[Any, tuple[int, int]] = {}  # task: unit and attempt
        self._attempts = 0
        self._failures: Counter[int] = Counter()
        self._node_losses: Counter[int] = Counter()
        self._alive: set[str] = set()
        self._capacity = 0
        self._gpu = order.gpu and any(node["Resources"].get("GPU") for node in ray.nodes() if node["Alive"])
        self._task = self._new_task()

    def results(self) -> Generator[tuple[int, bytes] | None]:
        """Each unit's pickled result as it comes, and None at least once a second."""
        work = hashlib.sha256(self._order.work).hexdigest(), [ray.put(self._order.work)]
        next_poll = 0.0
        try:
            while self._waiting or self._flying:
                if time.monotonic() >= next_poll:
                    self._poll_nodes()
                    next_poll = time.monotonic() + _POLL_SECONDS
                    yield None
                while self._waiting and len(self._flying) < self._capacity:
                    unit, self._attempts = self._waiting.popleft(), self._attempts + 1
                    task = self._task.remote(self._run, self._attempts, *work, self._order.units[unit])
                    self._flying[task] = unit, self._attempts
                flying = list(self._flying)
                if ray.wait(flying, timeout=_POLL_SECONDS)[0]:
                    for finished in ray.wait(flying, num_returns=len(flying), timeout=0)[0]:
                        if result := self._collect(finished):
                            yield result
        finally:
            self._stop()

    def _new_task(self) -> Any:
        # max_calls=0 keeps a GPU worker, and its model, alive between tasks.
        return ray.remote(num_cpus=1, num_gpus=int(self._gpu), max_retries=0, max_calls=0)(_attempt)

    def _collect(self, task: Any) -> tuple[int, bytes] | None:
        unit, _ = self._flying.pop(task)
        node_was_lost = False
        try:
            result = ray.get(task)
        except (ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError):
            result, node_was_lost = "its node was lost", True
        except ray.exceptions.OutOfMemoryError:
            result = _OUT_OF_MEMORY
        except ray.exceptions.WorkerCrashedError:
            result = "its worker was killed, perhaps because it ran out of memory"
        except ray.exceptions.RayError as error:
            result = str(error).strip()
        if isinstance(result, bytes):
            return unit, result
        if isinstance(result, Exception):
            raise result
        self._retry(unit, result, node_was_lost)
        return None

    def _retry(self, unit: int, cause: str, node_was_lost: bool) -> None:
        counts, most = (self._node_losses, MAX_NODE_LOSSES) if node_was_lost else (self._failures, MAX_FAILURES)
        counts[unit] += 1
        if counts[unit] >= most:
            raise ShardmillError(
                f"The unit {self._order.names[unit]} failed {most} times. The last time: {cause}\n"
                "Finished work is kept: run the same command again to resume."
            )
        self._waiting.appendleft(unit)

    def _poll_nodes(self) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        slots = sum(node["Resources"].get("GPU" if self._gpu else "CPU", 0) for node in nodes)
        self._capacity = self._workers or max(_MIN_IN_FLIGHT, int(2 * slots))
        alive = {node["NodeID"] for node in nodes}
        if self._alive - alive:
            # Ray limits each function's open requests for workers, and a frozen node never answers those it has.
            self._task = self._new_task()
            self._resubmit_all_but_those_on(alive)
        self._alive = alive

    def _resubmit_all_but_those_on(self, alive: set[str]) -> None:
        """A task that has not said where it is may have been on its way to the lost node, so it goes again too."""
        keys = internal_kv._internal_kv_list(self._run, namespace=_NAMESPACE)
        node_of = {int(internal_kv._internal_kv_get(k, namespace=_NAMESPACE)): k.decode().split("/")[1] for k in keys}
        unfinished = ray.wait(list(self._flying), num_returns=len(self._flying), timeout=0)[1] if self._flying else []
        for task in reversed(unfinished):
            unit, attempt = self._flying[task]
            if node_of.get(attempt) not in alive:
                del self._flying[task]
                ray.cancel(task)
                if attempt in node_of:
                    self._retry(unit, "its node was lost", node_was_lost=True)
                else:
                    self._waiting.appendleft(unit)

    def _stop(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            for task in self._flying:
                ray.cancel(task, force=True)
            if self._flying:  # so that none writes into a folder that is being tidied
                ray.wait(list(self._flying), num_returns=len(self._flying), timeout=5)
            internal_kv._internal_kv_del(self._run, del_by_prefix=True, namespace=_NAMESPACE)
