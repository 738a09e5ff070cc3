"""Work for GPUs on a real Ray, whose GPUs are only declared."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.helpers import wait_for

GPUS, UNITS = 2, 40
# Each unit waits at a gate. The driver stays connected after its work, as a notebook would.
DRIVER = """
import json, os, pathlib, sys, time
import ray
from shardmill.cluster.session import job_runner

folder = pathlib.Path.cwd()

def work(unit):
    (folder / f"{os.getpid()}.begun").touch()
    while not (folder / "open").exists():
        time.sleep(0.02)
    time.sleep(0.02)
    return {"pid": os.getpid(), "gpus": ray.get_gpu_ids(), "is_on_the_gpu_node": "IS_THE_GPU_NODE" in os.environ}

with job_runner(sys.argv[1], None) as runner:
    for _ in range(2):
        print(json.dumps(list(runner.run(work, range(int(sys.argv[2])), gpu=True))), flush=True)
        sys.stdin.readline()
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def runs(shared_cluster, tmp_path_factory):
    """One during which a node with four cores and two GPUs joins, and one that finds it there."""
    folder, cluster, node, found = tmp_path_factory.mktemp("gpus"), shared_cluster, None, {}
    if len(cluster.started) < 2:
        cluster.add_node()
    arguments = [sys.executable, "-c", DRIVER, cluster.address, str(UNITS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=folder, env=cluster.client, **pipes) as driver:
        try:
            wait_for(lambda: any(folder.glob("*.begun")))
            node = cluster.add_node(RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": 4, "GPU": GPUS}), IS_THE_GPU_NODE="1")

            def begun_there():
                begun = {int(file.stem) for file in folder.glob("*.begun")}
                return begun & {process.pid for process in node.children(recursive=True)}

            wait_for(lambda: len(begun_there()) >= GPUS)
            (folder / "open").touch()
            for name in ("joins late", "is there"):
                line = driver.stdout.readline()
                assert line.startswith("["), f"The driver has ended, or Ray has printed of a crash: {line}"
                results = json.loads(line)
                on_gpus = {result["pid"] for _, result in results if result["gpus"]}
                with contextlib.suppress(AssertionError):
                    wait_for(lambda pids=on_gpus: not any(map(is_alive, pids)), 30)
                found[name] = SimpleNamespace(
                    units=sorted(unit for unit, _ in results),
                    results=[result for _, result in results],
                    survivors=list(filter(is_alive, on_gpus)),
                )
                print(file=driver.stdin, flush=True)
            assert driver.wait(60) == 0
        finally:
            driver.kill()
            if node:
                cluster.kill(node)
    return found


@pytest.fixture(params=["joins late", "is there"])
def run(runs, request):
    return runs[request.param]


def test_each_unit_gives_one_result(run):
    assert run.units == list(range(UNITS))


def test_a_gpu_node_loads_one_model_for_each_gpu(run):
    workers = {(result["pid"], *result["gpus"]) for result in run.results if result["is_on_the_gpu_node"]}
    assert 0 < len({pid for pid, *_ in workers}) <= GPUS
    assert all(gpus for _, *gpus in workers)


def test_no_worker_keeps_its_gpu_while_the_driver_goes_on(run):
    assert run.survivors == []


def test_no_unit_begins_on_a_cpu_once_there_is_a_gpu(runs):
    on_cpus = [result["pid"] for result in runs["joins late"].results if not result["gpus"]]
    assert len(on_cpus) == len(set(on_cpus)), "each finishes only the unit that it had begun"
    assert all(result["gpus"] for result in runs["is there"].results)
