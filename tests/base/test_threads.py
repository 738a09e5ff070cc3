import random
import threading
import time

from shardmill.base import threads
from shardmill.base.threads import MAX_THREADS, Background
from tests.helpers import wait_for


def test_no_call_waits_while_a_thread_could_run_it_and_every_thread_ends(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0.002)  # calls come just as threads give up
    pool, rng, seen = Background(), random.Random(0), set()
    for _ in range(100):
        all_at_once = threading.Barrier(count := rng.randint(1, MAX_THREADS), timeout=30)
        calls = [pool.submit(lambda b=all_at_once: (b.wait(), threading.current_thread())[1]) for _ in range(count)]
        seen.update(call.result() for call in calls)
        time.sleep(rng.random() * 0.004)
    wait_for(lambda: not any(thread.is_alive() for thread in seen))
