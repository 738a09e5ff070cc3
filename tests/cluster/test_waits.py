"""Every wait has a timeout, and tells the user of itself."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from shardmill.cluster.quota import default_workers
from shardmill.cluster.stalls import Attempt, WorkerReport
from tests.cluster.servers import Cluster, each, family
from tests.cluster.test_faults import assert_as_if_undisturbed
from tests.cluster.test_private_ray import running
from tests.helpers import command, run, wait_for, write_rows


def test_the_unit_of_a_stopped_worker_runs_elsewhere_even_on_one_core(job):
    driver, worker = job.start("--out", "out", "--workers", 1, env=os.environ | {"SHARDMILL_PATIENCE": "5"})
    (stopped := psutil.Process(worker)).suspend()
    assert job.next_worker(driver) != worker
    assert not running([stopped])
    assert_as_if_undisturbed(job, driver, says="it made no progress")


def test_a_worker_that_is_stopped_between_units_does_not_keep_its_core(tmp_path):
    code = """
import os
from shardmill.cluster.session import job_runner

def work(unit):
    if unit == "stop" and not os.path.exists("stopped"):
        open("stopped", "w").close()
        os.system(f"(sleep 0.3; kill -STOP {os.getpid()}) &")
        raise type("Busy", (TimeoutError,), {"headers": {"Retry-After": "1"}})
    return unit

with job_runner(None, 1) as runner:
    print(list(runner.run(work, ["stop"])))
"""
    environment = os.environ | {"SHARDMILL_PATIENCE": "4"}
    printed = subprocess.check_output([command()[0], "-c", code], cwd=tmp_path, env=environment, text=True, timeout=90)
    assert printed == "[(0, 'stop')]\n"


def test_a_slow_unit_that_makes_progress_is_left_alone(cluster, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef convert(row):\n"
        f"    print(row['n'], file=open('{tmp_path}/seen', 'a'), flush=True)\n    time.sleep(0.5)\n    return row"
    )
    write_rows(tmp_path / "a.jsonl", [{"n": n} for n in range(16)])
    job = "records", "a.jsonl", "--map", "slow:convert", "--out", "out", "--address", cluster.address
    done = run(*job, cwd=tmp_path, env=cluster.client | {"SHARDMILL_PATIENCE": "3"})
    assert (tmp_path / "seen").read_text().split() == list(map(str, range(16)))
    assert "no unit has finished for" in done.stderr


def seconds_until_stalled(beats_a_second, cores):
    attempt = Attempt(unit=0, number=1)
    for now in range(0, 2000, 5):
        attempt.update(WorkerReport(1, "node", "host", 7, 0, now, now * cores, int(now * beats_a_second), ""), 5, 1)
        if attempt.stalled_for(timeout=60):
            return now
    return None


@pytest.mark.parametrize(
    ("beats", "cores", "seconds"), [(0, 0.01, 60), (0, 1, 900), (1 / 50, 0, None), (1 / 800, 1, None)]
)
def test_an_idle_step_gets_a_minute_and_a_busy_one_a_quarter_of_an_hour(beats, cores, seconds):
    assert seconds_until_stalled(beats, cores) == seconds


def test_a_frozen_head_is_spoken_of_and_given_up_on(job, tmp_path):
    with Cluster() as cluster:  # it has no workers, so both jobs wait
        client = cluster.client | {"SHARDMILL_PATIENCE": "3"}
        arguments = "records", job.arguments[1], "--out"
        commands = {
            "submitted": command("submit", "--address", cluster.jobs, "--", *arguments, tmp_path / "submitted"),
            "joined": command(*arguments, tmp_path / "joined", "--address", cluster.address),
        }
        logs = {name: tmp_path / f"{name}.log" for name in commands}
        for name, words in commands.items():
            with open(logs[name], "w") as log:
                job.drivers.append(psutil.Popen(words, env=client, stdout=log, stderr=subprocess.STDOUT))
            wait_for(lambda name=name: "no workers yet" in logs[name].read_text())
        each(family(cluster.started[0]), "suspend")
        assert [driver.wait(60) for driver in job.drivers] == [1, 1]
    for log in logs.values():
        assert re.search(
            r"has not answered for \d s. Waiting[\s\S]*shardmill: .*not answered for 15 s", log.read_text()
        )
    assert re.search(r"job shardmill-[0-9a-f]{16} was lost", logs["submitted"].read_text())


def test_ctrl_c_under_submit_says_that_the_job_goes_on(cluster, job, tmp_path):
    words = command("submit", "--address", cluster.jobs, "--", "records", job.arguments[1], "--out", tmp_path / "out")
    client = psutil.Popen(words, env=cluster.client, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    client.stdout.readline()
    client.send_signal(signal.SIGINT)
    assert re.search(r"The job goes on.*ray job stop.*shardmill-[0-9a-f]{16}", client.communicate(timeout=60)[1])
    wait_for((tmp_path / "out/manifest.json").exists)


@pytest.mark.parametrize(
    ("groups", "files", "workers"),
    [
        ("0::/", {"cpu.max": "400000 100000", "memory.max": "max"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000", "memory.max": 8 << 30}, 7),
        ("0::/job/step", {"job/memory.max": 3 << 30, "job/step/memory.max": "max"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 128),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": 600000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            6,
        ),
        (
            "4:cpu:/\n3:memory:/",
            {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 4 << 30},
            3,
        ),
    ],
)
def test_workers_fit_a_containers_limits_on_a_large_host(tmp_path, monkeypatch, groups, files, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    memory = psutil.virtual_memory()._replace(total=1 << 40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": c for n, c in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert default_workers(tmp_path) == workers
