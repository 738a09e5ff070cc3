"""Running a stage on a connected Ray: a bounded number of tasks in flight, bounded retries, and no endless wait.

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

from shardmill.base.errors import MachineError
from shardmill.base.retries import TIMEOUT_VARIABLE, RetryableFailure
from shardmill.cluster.payload import KEEPALIVE, Event, SerializedStage
from shardmill.cluster.retiring import STOP_SECONDS, UsedWorkers, living_nodes, on_node, retire, unfinished_among
from shardmill.cluster.stalls import Attempt, WorkerReport
from shardmill.cluster.unit_queue import UnitQueue
from shardmill.cluster.worker import (
    REPORTS_PER_TIMEOUT,
    NeedsGpu,
    StageHandle,
    attempt_unit,
    attempt_unit_of_a_model,
    kill_workers,
)

_TIMEOUTS_IN_THE_QUEUE = 360  # a shared cluster can be busy for hours


class Scheduler:
    """Runs one stage's units as Ray tasks. Iterate over `events`, and close that generator to stop the tasks."""

    def __init__(self, stage: SerializedStage, max_in_flight: int | None, used: UsedWorkers) -> None:
        self._stage, self._timeout, self._used = stage, stage.timeout, used
        self._handle = StageHandle(
            name=uuid.uuid4().hex,
            timeout=stage.timeout,
            import_path=stage.import_path,
            work_key=stage.job_id + hashlib.sha256(stage.work).hexdigest(),
            work=ray.put(stage.work),
        )
        self._resource = "CPU"  # what each task takes one of. Work for a GPU changes it once the cluster has one
        self._task = self._new_task()

        self._queue = UnitQueue(stage.names, max_in_flight)
        self._in_flight: dict[Any, Attempt] = {}  # by task
        self._attempts = self._latest_started = 0

        self._alive: set[str] = set()
        self._slots = 0
        self._ending_tasks: list[Any] = []  # which kill or retire workers
        self._seconds_starved = 0.0  # with units queued and none running
        self._notices: list[str] = []
        self._last_times: dict[str, float] = {}

    def events(self) -> Generator[Event]:
        """Yield each unit's result as it comes, and some event at least once a second."""
        report_seconds = self._timeout / REPORTS_PER_TIMEOUT
        poll_seconds = min(1.0, report_seconds)
        last_check = time.monotonic()
        try:
            while self._queue or self._in_flight:
                if self._is_due("poll", poll_seconds):
                    self._poll_nodes()
                    yield KEEPALIVE
                if (seconds := time.monotonic() - last_check) >= report_seconds:
                    # Time that this process itself has missed is not held against the workers.
                    self._check_workers(min(seconds, 2 * report_seconds))
                    last_check = time.monotonic()
                self._submit()
                yield from self._finished(poll_seconds)
                yield from self._notices
                self._notices.clear()
        finally:
            self._stop()

    # Starting and collecting

    def _new_task(self) -> Any:
        function = attempt_unit_of_a_model if self._stage.gpu else attempt_unit
        # max_calls=0 keeps a GPU worker, and its model, alive between tasks.
        return ray.remote(num_cpus=1, num_gpus=int(self._resource == "GPU"), max_retries=0, max_calls=0)(function)

    def _submit(self) -> None:
        for unit in self._queue.to_start(len(self._in_flight), self._slots, time.monotonic()):
            self._attempts += 1
            task = self._task.remote(self._handle, self._attempts, self._stage.names[unit], self._stage.units[unit])
            self._in_flight[task] = Attempt(unit, self._attempts)

    def _finished(self, seconds: float) -> Generator[Event]:
        in_flight = list(self._in_flight)
        if not in_flight:
            time.sleep(seconds)
            return
        first_done, _ = ray.wait(in_flight, timeout=seconds)
        if first_done:
            all_done, _ = ray.wait(in_flight, num_returns=len(in_flight), timeout=0)
            for task in all_done:
                if result := self._collect(task):
                    yield result

    def _collect(self, task: Any) -> tuple[int, bytes] | None:
        attempt = self._in_flight.pop(task)
        self._latest_started = max(self._latest_started, attempt.number)
        self._seconds_starved = 0
        try:
            result = ray.get(task)
        except (ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError):
            self._queue.lost_its_node(attempt.unit)
            return None
        except ray.exceptions.OutOfMemoryError:
            result = RetryableFailure("it ran out of memory")
        except ray.exceptions.WorkerCrashedError:
            result = RetryableFailure("its worker was killed, perhaps because it ran out of memory")
        except ray.exceptions.RayError as error:
            result = RetryableFailure(str(error).strip())
        if isinstance(result, NeedsGpu):
            self._queue.put_back(attempt.unit)
            self._move_to_gpus()
            return None
        if isinstance(result, bytes):
            return attempt.unit, result
        if isinstance(result, Exception):
            raise result
        self._retry(attempt.unit, result)
        return None

    def _retry(self, unit: int, failure: RetryableFailure) -> None:
        self._notify(failure.cause[:40], self._queue.failed(unit, failure, time.monotonic()))

    # Nodes

    def _poll_nodes(self) -> None:
        nodes = living_nodes()
        if self._stage.gpu and any(node["Resources"].get("GPU") for node in nodes):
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
            self._notify("queue", "The cluster has no workers yet. Waiting for some to join.", self._timeout)

    def _move_to_gpus(self) -> None:
        """From now on each task takes a GPU. Units that have begun on a CPU finish there."""
        if self._resource == "GPU":
            return
        self._resource = "GPU"
        self._task = self._new_task()
        self._requeue_unstarted()

    def _requeue_unstarted(self) -> dict[int, str]:
        """Queue the units again whose tasks have not reported. Gives the node of each attempt that has."""
        node_of = {report.attempt: report.node for report in self._handle.reports()}
        for task in reversed(self._unfinished()):
            if self._in_flight[task].number not in node_of:
                self._requeue(task)
        return node_of

    def _resubmit_all_but_those_on(self, alive: set[str]) -> None:
        """Resubmit the units of lost nodes, and the unstarted ones, which may have been on their way there."""
        node_of = self._requeue_unstarted()
        for task in reversed(self._unfinished()):
            if node_of[self._in_flight[task].number] not in alive:
                ray.cancel(task)
                self._queue.lost_its_node(self._in_flight.pop(task).unit)

    # Workers

    def _check_workers(self, seconds: float) -> None:
        reports = {report.attempt: report for report in self._handle.reports()}
        self._latest_started = max([self._latest_started, *reports])
        for task in self._unfinished():
            attempt = self._in_flight[task]
            earlier = attempt.report
            attempt.update(reports.pop(attempt.number, None), seconds, self._latest_started)
            if attempt.report is None:
                if attempt.overtaken_seconds >= self._timeout:  # it was handed to a worker that never took it up
                    self._requeue(task)
            elif stalled := attempt.stalled_for(self._queue.timeout_for(attempt.unit, self._timeout)):
                self._replace_stalled(task, attempt.report, stalled)
            elif (said := attempt.report.last_said) and not (earlier and earlier.last_said == said):
                self._notify("worker", f"On {attempt.report.host}: {said}")
        # The reports that are left are of workers between two units. One that is stopped still holds its core.
        queued = (attempt.queued_seconds for attempt in self._in_flight.values() if not attempt.report)
        some_wait_long = max(queued, default=0) >= self._timeout / 2
        if some_wait_long and self._is_due("look for stopped workers", self._timeout / 2):
            self._kill(reports.values(), only_if_stopped=True)
        self._check_queue(seconds)

    def _replace_stalled(self, task: Any, worker: WorkerReport, seconds: float) -> None:
        unit = self._in_flight.pop(task).unit
        ray.cancel(task)
        self._kill([worker], only_if_stopped=False)
        self._queue.note_stall(unit)
        cause = f"it made no progress for {seconds:,.0f} s on {worker.host}, so its worker was ended"
        self._retry(unit, RetryableFailure(f"{cause} (if one step can take that long, raise {TIMEOUT_VARIABLE})"))

    def _check_queue(self, seconds: float) -> None:
        if not self._in_flight or any(attempt.report for attempt in self._in_flight.values()):
            self._seconds_starved = 0
            return
        self._seconds_starved += seconds
        has = f"{self._slots:,} {self._resource}s"
        state = f"no unit has started for {self._seconds_starved:,.0f} s, and the cluster has {has}"
        if self._seconds_starved >= _TIMEOUTS_IN_THE_QUEUE * self._timeout:
            raise MachineError(f"The job has given up waiting for a worker: {state}.")
        if self._slots and self._seconds_starved >= self._timeout / 2:
            self._notify("queue", f"Waiting for a worker: {state}, in use or starting up.", self._timeout)

    def _kill(self, workers: Iterable[WorkerReport], only_if_stopped: bool) -> None:
        by_node = defaultdict(list)
        for worker in workers:
            by_node[worker.node].append(worker)
        self._ending_tasks = unfinished_among(self._ending_tasks)
        for node in by_node.keys() & self._alive:
            task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=on_node(node))(kill_workers)
            self._ending_tasks.append(task.remote(by_node[node], only_if_stopped))

    def _stop(self) -> None:
        """End all tasks. No worker may go on writing into a folder that is being tidied, or keep its model on a GPU."""
        with contextlib.suppress(ray.exceptions.RayError):
            for task in self._in_flight:
                ray.cancel(task, force=True)
            uncancelled = {self._in_flight[task].number for task in self._unfinished(STOP_SECONDS)}
            reports = self._handle.reports()
            self._kill((report for report in reports if report.attempt in uncancelled), only_if_stopped=False)
            if self._resource == "GPU":
                self._ending_tasks += retire(reports, gpus=1)
            self._used.add(reports)
            self._ending_tasks = unfinished_among(self._ending_tasks, STOP_SECONDS)
            self._handle.forget_reports()

    # Helpers

    def _unfinished(self, after_seconds: float = 0) -> list[Any]:
        return unfinished_among(list(self._in_flight), after_seconds)

    def _requeue(self, task: Any) -> None:
        ray.cancel(task)
        self._queue.put_back(self._in_flight.pop(task).unit)

    def _notify(self, topic: str, notice: str, seconds: float | None = None) -> None:
        """Send a notice, with a rate limit for each topic: a thousand workers can meet one fault at once."""
        if self._is_due(f"notice of {topic}", seconds or self._timeout / 6):
            self._notices.append(notice)

    def _is_due(self, what: str, seconds: float) -> bool:
        now = time.monotonic()
        if what in self._last_times and now - self._last_times[what] < seconds:
            return False
        self._last_times[what] = now
        return True
