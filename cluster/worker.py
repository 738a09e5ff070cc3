"""What runs in Ray's workers: one attempt at a unit, with reports on its progress.

Reports go to Ray's key-value store, one key for each worker, because Ray tells a driver neither where a task runs nor
whether it moves.
"""

import contextlib
import functools
import os
import pickle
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
from shardmill.base.retries import TIMEOUT_VARIABLE, RetryableFailure, lasting_failure
from shardmill.cluster.heap import Heap
from shardmill.cluster.payload import Raised, use_one_core
from shardmill.cluster.stalls import Report

REPORTS_IN_A_PATIENCE = 12
_NAMESPACE = b"shardmill"
_heap = Heap()
_loaded: dict[str, Callable[[Any], Any]] = {}


@dataclass(frozen=True)
class Run:
    """What all the attempts of one order share."""

    name: str
    patience: float
    work_hash: str
    work: Any  # its place in Ray's object store

    def reports(self) -> list[Report]:
        """Each worker's latest, which may be of an attempt that has ended."""
        keys = internal_kv._internal_kv_list(self.name, namespace=_NAMESPACE)
        stored = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)
        return [msgspec.msgpack.decode(data, type=Report) for data in stored if data]

    def forget_reports(self) -> None:
        internal_kv._internal_kv_del(self.name, del_by_prefix=True, namespace=_NAMESPACE)


def attempt_unit(run: Run, attempt: int, unit_name: str, unit: bytes) -> bytes | RetryableFailure | ShardmillError:
    """The pickled result or `Raised`, or why to try again, or the error that ends the job."""
    os.environ[TIMEOUT_VARIABLE] = str(run.patience)
    with _reporting(run, attempt):
        try:
            if run.work_hash not in _loaded:
                use_one_core()
                _loaded.clear()
                _loaded[run.work_hash] = pickle.loads(ray.get(run.work))
            return pickle.dumps(_loaded[run.work_hash](pickle.loads(unit)))
        except ShardmillError as error:
            return error
        except Exception as error:
            fault = Fault.PASSING if isinstance(error, ray.exceptions.RayError) else machine_fault(error)
            if fault is Fault.LASTING:
                return lasting_failure(f"The unit {unit_name}", error)
            return RetryableFailure.of(error) if fault else pickle.dumps(Raised.of(error))
        finally:
            _heap.trim_if_grown()


def end_workers(workers: list[Report], only_if_stopped: bool) -> None:
    """Runs on their node. Ray cancels a task by asking its worker, and a stopped one does not listen."""
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(worker.pid)
            is_the_same = abs(process.create_time() - worker.born) < 2  # it is derived from a clock that drifts
            if is_the_same and (not only_if_stopped or process.status() == psutil.STATUS_STOPPED):
                for doomed in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        doomed.kill()


@contextlib.contextmanager
def _reporting(run: Run, attempt: int) -> Iterator[None]:
    node = ray.get_runtime_context().get_node_id()
    ended = threading.Event()
    heartbeat.last_said = ""

    def send() -> None:
        report = Report(
            attempt=attempt,
            node=node,
            host=os.uname().nodename,
            pid=os.getpid(),
            born=_born(),
            time=time.monotonic(),
            cpu_seconds=time.process_time(),
            beats=heartbeat.beats,
            last_said=heartbeat.last_said,
        )
        key = f"{run.name}/{node}/{report.pid}"
        internal_kv._internal_kv_put(key, msgspec.msgpack.encode(report), namespace=_NAMESPACE)

    def keep_sending() -> None:
        while not ended.wait(run.patience / REPORTS_IN_A_PATIENCE):
            with contextlib.suppress(ray.exceptions.RayError):  # the next one may get through
                send()

    send()
    reporter = threading.Thread(target=keep_sending, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()


@functools.cache
def _born() -> float:
    return float(psutil.Process().create_time())
