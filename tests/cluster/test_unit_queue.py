"""The scheduler's decisions, without a cluster."""

import random

import pytest

from shardmill import MachineError
from shardmill.base.retries import TIMEOUT_VARIABLE, RetryableFailure
from shardmill.cluster.unit_queue import MAX_NODE_LOSSES, UnitQueue

RESET = RetryableFailure("a reset")


@pytest.fixture(autouse=True)
def default_timeout(monkeypatch):
    monkeypatch.delenv(TIMEOUT_VARIABLE, raising=False)


def queue_of(count, workers=None):
    return UnitQueue([f"part-{number}" for number in range(count)], workers)


def started(queue, in_flight=0, slots=1, now=0):
    return list(queue.to_start(in_flight, slots, now))


@pytest.mark.parametrize(("workers", "slots", "count"), [(3, 100, 3), (None, 100, 200), (None, 0, 8)])
def test_tasks_in_flight_are_the_workers_or_twice_the_cluster_and_some_even_with_no_node(workers, slots, count):
    queue = queue_of(1000, workers)
    assert started(queue, slots=slots) == list(range(count))
    assert started(queue, in_flight=count, slots=slots) == []
    assert started(queue, in_flight=count - 1, slots=slots) == [count]


def test_a_failed_unit_backs_off_ever_longer_keeps_its_place_and_ends_the_job_at_the_fourth_time():
    queue, now = queue_of(9, workers=1), 0
    assert started(queue) == [0]
    for backoff in (1, 4, 16):
        assert queue.failed(0, RESET, now) == f"The unit part-0 failed: a reset. Trying again in {backoff} s."
        assert started(queue, now=now + backoff - 0.01) == []
        now += backoff
        assert started(queue, now=now) == [0]
    with pytest.raises(MachineError, match="part-0 failed 4 times. The last time: a reset"):
        queue.failed(0, RESET, now)


def test_a_lost_node_is_no_failure_and_has_its_own_limit():
    queue = queue_of(9, workers=1)
    for _ in range(MAX_NODE_LOSSES - 1):
        assert started(queue) == [0]
        queue.lost_its_node(0)
    assert started(queue) == [0]
    assert "in 1 s" in queue.failed(0, RESET, 0)
    with pytest.raises(MachineError, match="part-0 lost its node 50 times"):
        queue.lost_its_node(0)


def test_only_the_unit_that_stalled_gets_a_longer_timeout():
    queue = queue_of(2)
    queue.note_stall(1), queue.note_stall(1)
    assert [queue.timeout_for(unit, 60) for unit in (0, 1)] == [60, 960]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_befalls_them_every_unit_finishes_once_and_never_runs_twice_at_a_time(seed):
    rng, queue = random.Random(seed), queue_of(60, workers=5)
    in_flight, finished, failures, now = [], [], [], 0
    while queue or in_flight:
        now += 1
        in_flight += started(queue, len(in_flight), now=now)
        assert len(set(in_flight)) == len(in_flight) <= 5
        if in_flight:
            unit, fate = in_flight.pop(rng.randrange(len(in_flight))), rng.randrange(6)
            if fate == 0 and failures.count(unit) < 3:
                failures.append(unit)
                queue.failed(unit, RESET, now)
            else:
                {1: queue.put_back, 2: queue.lost_its_node}.get(fate, finished.append)(unit)
    assert sorted(finished) == list(range(60))
