"""What runs in Ray's workers: one attempt at a unit, with reports on its progress.

Reports go to Ray's key-value store, one key for each worker, because Ray tells a driver neither where a task runs nor
whether it moves.
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import psutil
import ray
from ray.experimental import internal_kv

from shardmill.base.errors import ShardmillError
from shardmill.base.faults import Fault, machine_fault
from shardmill.base.heartbeat import heartbeat
from shardmill.base.retries import TIMEOUT_VARIABLE, RetryableFailure, permanent_failure
from shardmill.cluster.heap import Heap, reuse_freed_arrays
from shardmill.cluster.payload import Raised, use_one_core
from shardmill.cluster.stalls import WorkerReport
from shardmill.jobs.functions.shipping import ShippedModules

REPORTS_PER_TIMEOUT = 12
_MOST_BYTES_KEPT = 256 << 20  # by a worker that goes on to another job
_NAMESPACE = b"shardmill"
_heap = Heap()
_loaded: dict[str, Callable[[Any], Any]] = {}


@dataclass(frozen=True)
class StageHandle:
    """What all the tasks of one stage share."""

    name: str
    timeout: float
    import_path: list[str]
    work_key: str  # a worker loads the work again when this changes, which it does with every job
    work: Any  # a reference into Ray's object store

    def reports(self) -> list[WorkerReport]:
        """Each worker's latest report, which may be of an attempt that has ended."""
        keys = internal_kv._internal_kv_list(self.name, namespace=_NAMESPACE)
        stored = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)
        return [msgspec.msgpack.decode(data, type=WorkerReport) for data in stored if data]

    def forget_reports(self) -> None:
        internal_kv._internal_kv_del(self.name, del_by_prefix=True, namespace=_NAMESPACE)


class NeedsGpu:
    """A task's result which says that its unit has not begun, and should be submitted again with a GPU."""


def attempt_unit(
    stage: StageHandle, attempt: int, unit_name: str, unit: bytes
) -> bytes | RetryableFailure | ShardmillError:
    """Run a unit. Gives its pickled result or `Raised`, or the reason for a retry, or the error that ends the job."""
    os.environ[TIMEOUT_VARIABLE] = str(stage.timeout)
    with _reporting(stage, attempt):
        try:
            if stage.work_key not in _loaded:
                use_one_core()
                reuse_freed_arrays()
                _loaded.clear()
                sys.path[:] = dict.fromkeys([*stage.import_path, *sys.path])
                _loaded[stage.work_key] = pickle.loads(ray.get(stage.work))
            return pickle.dumps(_loaded[stage.work_key](pickle.loads(unit)))
        except ShardmillError as error:
            return error
        except Exception as error:
            fault = Fault.TRANSIENT if isinstance(error, ray.exceptions.RayError) else machine_fault(error)
            if fault is Fault.PERMANENT:
                return permanent_failure(f"The unit {unit_name}", error)
            return RetryableFailure.of(error) if fault else pickle.dumps(Raised.of(error))
        finally:
            _heap.trim_if_grown()


def attempt_unit_of_a_model(*arguments: Any) -> Any:
    """Run a unit that loads a model, but not on a CPU of a node that has GPUs: each core would load the model there.

    That is where a task lands that was queued before the first GPU node joined. Only older releases of Ray would hide
    the node's GPUs from it.
    """
    return NeedsGpu() if not ray.get_gpu_ids() and _node_has_gpus() else attempt_unit(*arguments)


def kill_workers(workers: list[WorkerReport], only_if_stopped: bool) -> None:
    """A task that kills workers of its node. Ray cancels a task by asking its worker, which may be frozen."""
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(worker.pid)
            is_the_same = abs(process.create_time() - worker.start_time) < 2  # it is derived from a clock that drifts
            if is_the_same and (not only_if_stopped or process.status() == psutil.STATUS_STOPPED):
                for doomed in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        doomed.kill()


@contextlib.contextmanager
def _reporting(stage: StageHandle, attempt: int) -> Iterator[None]:
    node = ray.get_runtime_context().get_node_id()
    ended = threading.Event()
    heartbeat.last_said = ""

    def send() -> None:
        report = WorkerReport(
            attempt=attempt,
            node=node,
            host=os.uname().nodename,
            pid=os.getpid(),
            start_time=_start_time(),
            time=time.monotonic(),
            cpu_seconds=time.process_time(),
            beats=heartbeat.beats,
            last_said=heartbeat.last_said,
            is_spent=_is_spent(),
        )
        key = f"{stage.name}/{node}/{report.pid}"
        internal_kv._internal_kv_put(key, msgspec.msgpack.encode(report), namespace=_NAMESPACE)

    def keep_sending() -> None:
        while not ended.wait(stage.timeout / REPORTS_PER_TIMEOUT):
            with contextlib.suppress(ray.exceptions.RayError):  # the next one may get through
                send()

    was_spent = _is_spent()
    send()
    reporter = threading.Thread(target=keep_sending, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
        if _is_spent() and not was_spent:
            send()


def _is_spent() -> bool:
    """Whether this worker holds a model or the like, or has run a user's function, which can leave anything behind."""
    return _heap.size > _MOST_BYTES_KEPT or any(isinstance(finder, ShippedModules) for finder in sys.meta_path)


@functools.cache
def _start_time() -> float:
    return float(psutil.Process().create_time())


@functools.cache
def _node_has_gpus() -> bool:
    own = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == own and node["Resources"].get("GPU") for node in ray.nodes())
