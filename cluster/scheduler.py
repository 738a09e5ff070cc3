"""Running an order on a connected Ray: a bounded number of tasks in flight, bounded retries, and no endless wait.

Ray's own retries are off. They repeat an out-of-memory kill for ever, wait minutes for a frozen node, and never notice
a frozen worker. Units write files that are named by their content, so running one twice is always safe.
"""

import contextlib
import hashlib
import time
import uuid
from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardmill.base.errors import MachineError
from shardmill.base.retries import TIMEOUT_VARIABLE, RetryableFailure
from shardmill.cluster.payload import ALIVE, Event, WorkOrder
from shardmill.cluster.retiring import WantsAGpu, attempt_unit_of_a_model, retire_workers
from shardmill.cluster.stalls import Report, Watch
from shardmill.cluster.unit_queue import UnitQueue
from shardmill.cluster.worker import REPORTS_IN_A_PATIENCE, Run, attempt_unit, end_workers

_QUEUE_PATIENCES = 360  # a shared cluster can be busy for hours
_CANCEL_SECONDS = 5


def _living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _unfinished_among(tasks: list[Any], after_seconds: float = 0) -> list[Any]:
    if not tasks:
        return []
    _, unfinished = ray.wait(tasks, num_returns=len(tasks), timeout=after_seconds)
    return list(unfinished)


class Scheduler:
    def __init__(self, order: WorkOrder, workers: int | None) -> None:
        self._order, self._patience = order, order.patience
        self._run = Run(
            name=uuid.uuid4().hex,
            patience=order.patience,
            work_hash=hashlib.sha256(order.work).hexdigest(),
            work=ray.put(order.work),
        )
        self._resource = "CPU"  # what each task takes one of. Work for a GPU changes it once the cluster has one
        self._task = self._new_task()

        self._queue = UnitQueue(order.names, workers)
        self._flying: dict[Any, Watch] = {}  # by task
        self._attempts = self._latest_started = 0

        self._alive: set[str] = set()
        self._slots = 0
        self._endings: list[Any] = []  # tasks that end workers
        self._seconds_unserved = 0.0  # with units queued and none running
        self._notices: list[str] = []
        self._last_times: dict[str, float] = {}

    def events(self) -> Generator[Event]:
        """Each unit's result as it comes, and some event at least once a second."""
        report_seconds = self._patience / REPORTS_IN_A_PATIENCE
        poll_seconds = min(1.0, report_seconds)
        last_look = time.monotonic()
        try:
            while self._queue or self._flying:
                if self._is_due("poll", poll_seconds):
                    self._poll_nodes()
                    yield ALIVE
                if (seconds := time.monotonic() - last_look) >= report_seconds:
                    # Time that this process itself has missed is not held against the workers.
                    self._look_at_workers(min(seconds, 2 * report_seconds))
                    last_look = time.monotonic()
                self._submit()
                yield from self._finished(poll_seconds)
                yield from self._notices
                self._notices.clear()
        finally:
            self._stop()

    # Starting and collecting

    def _new_task(self) -> Any:
        attempt = attempt_unit_of_a_model if self._order.gpu else attempt_unit
        # max_calls=0 keeps a GPU worker, and its model, alive between tasks.
        return ray.remote(num_cpus=1, num_gpus=int(self._resource == "GPU"), max_retries=0, max_calls=0)(attempt)

    def _submit(self) -> None:
        for unit in self._queue.to_start(len(self._flying), self._slots, time.monotonic()):
            self._attempts += 1
            task = self._task.remote(self._run, self._attempts, self._order.names[unit], self._order.units[unit])
            self._flying[task] = Watch(unit, self._attempts)

    def _finished(self, seconds: float) -> Generator[Event]:
        flying = list(self._flying)
        if not flying:
            time.sleep(seconds)
            return
        first_done, _ = ray.wait(flying, timeout=seconds)
        if first_done:
            all_done, _ = ray.wait(flying, num_returns=len(flying), timeout=0)
            for task in all_done:
                if result := self._collect(task):
                    yield result

    def _collect(self, task: Any) -> tuple[int, bytes] | None:
        watch = self._flying.pop(task)
        self._latest_started = max(self._latest_started, watch.attempt)
        self._seconds_unserved = 0
        try:
            result = ray.get(task)
        except (ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError):
            self._queue.lost_its_node(watch.unit)
            return None
        except ray.exceptions.OutOfMemoryError:
            result = RetryableFailure("it ran out of memory")
        except ray.exceptions.WorkerCrashedError:
            result = RetryableFailure("its worker was killed, perhaps because it ran out of memory")
        except ray.exceptions.RayError as error:
            result = RetryableFailure(str(error).strip())
        if isinstance(result, WantsAGpu):
            self._queue.put_back(watch.unit)
            self._move_to_gpus()
            return None
        if isinstance(result, bytes):
            return watch.unit, result
        if isinstance(result, Exception):
            raise result
        self._retry(watch.unit, result)
        return None

    def _retry(self, unit: int, failure: RetryableFailure) -> None:
        self._tell(failure.cause[:40], self._queue.failed(unit, failure, time.monotonic()))

    # Nodes

    def _poll_nodes(self) -> None:
        nodes = _living_nodes()
        if self._order.gpu and any(node["Resources"].get("GPU") for node in nodes):
            self._move_to_gpus()
        self._slots = int(sum(node["Resources"].get(self._resource, 0) for node in nodes))
        alive = {node["NodeID"] for node in nodes}
        if lost := self._alive - alive:
            self._notices.append(f"Nodes lost: {len(lost):,}. Any units that they held run again elsewhere.")
            # Ray limits each function's open requests for workers, and a frozen node never answers those it has.
            self._task = self._new_task()
            self._resubmit_all_but_those_on(alive)
        self._alive = alive
        if not self._slots:
            self._tell("queue", "The cluster has no workers yet. Waiting for some to join.", self._patience)

    def _move_to_gpus(self) -> None:
        """From now on each task takes a GPU. Units that have begun on a CPU finish there."""
        if self._resource == "GPU":
            return
        self._resource = "GPU"
        self._task = self._new_task()
        begun = {report.attempt for report in self._run.reports()}
        for task in reversed(self._unfinished()):
            if self._flying[task].attempt not in begun:
                self._requeue(task)

    def _resubmit_all_but_those_on(self, alive: set[str]) -> None:
        """A task that has not said where it is may have been on its way to the lost node, so it goes again too."""
        node_of = {report.attempt: report.node for report in self._run.reports()}
        for task in reversed(self._unfinished()):
            watch = self._flying[task]
            if watch.attempt not in node_of:
                self._requeue(task)
            elif node_of[watch.attempt] not in alive:
                del self._flying[task]
                ray.cancel(task)
                self._queue.lost_its_node(watch.unit)

    # Workers

    def _look_at_workers(self, seconds: float) -> None:
        reports = {report.attempt: report for report in self._run.reports()}
        self._latest_started = max([self._latest_started, *reports])
        for task in self._unfinished():
            watch = self._flying[task]
            earlier = watch.report
            watch.update(reports.pop(watch.attempt, None), seconds, self._latest_started)
            if watch.report is None:
                if watch.overtaken_seconds >= self._patience:  # it was handed to a worker that never took it up
                    self._requeue(task)
            elif stalled := watch.stalled_for(self._queue.patience_with(watch.unit, self._patience)):
                self._replace_stalled(task, watch.report, stalled)
            elif (said := watch.report.last_said) and not (earlier and earlier.last_said == said):
                self._tell("worker", f"On {watch.report.host}: {said}")
        # The reports that are left are of workers between two units. One that is stopped still holds its core.
        some_wait_long = any(not w.report and w.queued_seconds >= self._patience / 2 for w in self._flying.values())
        if some_wait_long and self._is_due("look for stopped workers", self._patience / 2):
            self._end(reports.values(), only_if_stopped=True)
        self._look_at_queue(seconds)

    def _replace_stalled(self, task: Any, worker: Report, seconds: float) -> None:
        unit = self._flying.pop(task).unit
        ray.cancel(task)
        self._end([worker], only_if_stopped=False)
        self._queue.note_stall(unit)
        cause = f"it made no progress for {seconds:,.0f} s on {worker.host}, so its worker was ended"
        self._retry(unit, RetryableFailure(f"{cause} (if one step can take that long, raise {TIMEOUT_VARIABLE})"))

    def _look_at_queue(self, seconds: float) -> None:
        if not self._flying or any(watch.report for watch in self._flying.values()):
            self._seconds_unserved = 0
            return
        self._seconds_unserved += seconds
        has = f"{self._slots:,} {self._resource}s"
        state = f"no unit has started for {self._seconds_unserved:,.0f} s, and the cluster has {has}"
        if self._seconds_unserved >= _QUEUE_PATIENCES * self._patience:
            raise MachineError(f"The job has given up waiting for a worker: {state}.")
        if self._slots and self._seconds_unserved >= self._patience / 2:
            self._tell("queue", f"Waiting for a worker: {state}, in use or starting up.", self._patience)

    def _end(self, workers: Iterable[Report], only_if_stopped: bool) -> None:
        by_node = defaultdict(list)
        for worker in workers:
            by_node[worker.node].append(worker)
        self._endings = _unfinished_among(self._endings)
        for node in by_node.keys() & self._alive:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(end_workers)
            self._endings.append(task.remote(by_node[node], only_if_stopped))

    def _stop(self) -> None:
        """No worker may go on writing into a folder that is being tidied, or keep its model on a GPU."""
        with contextlib.suppress(ray.exceptions.RayError):
            for task in self._flying:
                ray.cancel(task, force=True)
            if deaf := {self._flying[task].attempt for task in self._unfinished(_CANCEL_SECONDS)}:
                self._end((report for report in self._run.reports() if report.attempt in deaf), only_if_stopped=False)
            if self._resource == "GPU":
                with_gpus = {node["NodeID"] for node in _living_nodes() if node["Resources"].get("GPU")}
                self._endings += retire_workers(each.node for each in self._run.reports() if each.node in with_gpus)
            self._endings = _unfinished_among(self._endings, _CANCEL_SECONDS)
            self._run.forget_reports()

    # Helpers

    def _unfinished(self, after_seconds: float = 0) -> list[Any]:
        return _unfinished_among(list(self._flying), after_seconds)

    def _requeue(self, task: Any) -> None:
        ray.cancel(task)
        self._queue.put_back(self._flying.pop(task).unit)

    def _tell(self, topic: str, notice: str, seconds: float | None = None) -> None:
        """A thousand workers can meet one fault at once, and one of them is enough to hear of."""
        if self._is_due(f"tell of {topic}", seconds or self._patience / 6):
            self._notices.append(notice)

    def _is_due(self, what: str, seconds: float) -> bool:
        now = time.monotonic()
        if what in self._last_times and now - self._last_times[what] < seconds:
            return False
        self._last_times[what] = now
        return True
