import json
import os
import re
import signal
from importlib.metadata import version

import pytest

import shardmill
from tests.cluster.servers import Cluster, each, family
from tests.helpers import file_hashes, receipts, run, wait_for

strikes_a_node = pytest.mark.skipif(
    version("ray").startswith("2.52."), reason="on one machine this Ray may seat the driver on the node that is struck"
)


def assert_as_if_undisturbed(job, driver, says=""):
    job.gate.unlink(missing_ok=True)
    output, errors = driver.communicate(timeout=120)
    assert driver.returncode == 0, errors
    assert says in errors
    run(*job.arguments, "--out", "calm", "--workers", 0, cwd=job.folder)
    assert file_hashes(job.folder / "out") == file_hashes(job.folder / "calm")
    return json.loads(output)


@pytest.fixture
def start(job, cluster):
    return lambda out="out": job.start("--out", out, "--address", cluster.address, env=cluster.client)


@strikes_a_node
def test_a_killed_worker_and_then_a_killed_node(job, cluster, start):
    driver, worker = start()
    os.kill(worker, signal.SIGKILL)
    cluster.kill(cluster.node_of(job.next_worker(driver)))
    assert_as_if_undisturbed(job, driver)


@strikes_a_node
def test_a_frozen_node_that_thaws_after_its_unit_has_moved(job, cluster, start):
    driver, worker = start()
    frozen = family(node := cluster.node_of(worker))
    each(frozen, "suspend")
    try:
        assert cluster.node_of(job.next_worker(driver)) is not node
        each(frozen, "resume")
        assert_as_if_undisturbed(job, driver)
    finally:  # Ray takes the node for dead, so later tests need another in its place
        each(frozen, "kill")
        cluster.kill(node)


def test_a_killed_driver(job, start):
    driver, _ = start()
    wait_for(lambda: len(receipts(job.folder / "out")) == 7)
    driver.kill()
    driver.wait()
    assert "7 of 8 done" in str(shardmill.info(job.folder / "out"))
    assert assert_as_if_undisturbed(job, start()[0])["resumed_units"] == 7


def test_a_unit_that_keeps_running_out_of_memory_fails_by_name(job, cluster):
    job.gate.touch()
    (job.folder / "fatal").touch()
    client = cluster.client | {"SHARDMILL_PATIENCE": "10"}
    failed = run(*job.arguments, "--out", "out", "--address", cluster.address, cwd=job.folder, env=client, status=1)
    assert "Trying again in" in failed.stderr
    assert re.search(r"rows.jsonl \(bytes 4,000.*\) failed 4 times. The last time: it ran out of memory", failed.stderr)


def test_an_output_that_is_not_shared_is_a_message(job, cluster):
    # This path leads to another folder in each process.
    flags = "--out", "/proc/self/cwd/out", "--address", cluster.address
    assert "not on shared storage" in run(*job.arguments, *flags, cwd=job.folder, env=cluster.client, status=1).stderr
    assert not (job.folder / "out/manifest.json").exists()


@strikes_a_node
def test_a_late_node_with_other_versions_is_refused(job, cluster, start, tmp_path):
    (tmp_path / "site/msgpack-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "site/msgpack-0.1.dist-info/METADATA").write_text("Name: msgpack\nVersion: 0.1\n")
    driver, _ = start()
    late = cluster.add_node(PYTHONPATH=str(tmp_path / "site"))
    try:
        for node in cluster.started[1:-1]:
            cluster.kill(node)
        assert "has msgpack 0.1, and the driver has" in driver.communicate(timeout=120)[1]
    finally:
        cluster.kill(late)  # or it would fail every later test


def test_an_autoscaling_cluster_grows_from_no_workers(job, tmp_path):
    kinds = {"ray.head.default": ({"CPU": 0}, 0), "worker": ({"CPU": 1, "object_store_memory": 10**8}, 1)}
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "provider": {
            "type": "fake_multinode",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            name: {"resources": has, "node_config": {}, "max_workers": most} for name, (has, most) in kinds.items()
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        "docker": {},
        "file_mounts": {},
        "file_mounts_sync_continuously": False,
        **{
            name: []
            for name in (
                "initialization_commands",
                "setup_commands",
                "head_setup_commands",
                "worker_setup_commands",
                "head_start_ray_commands",
                "worker_start_ray_commands",
                "cluster_synced_files",
                "rsync_exclude",
                "rsync_filter",
            )
        },
    }
    scaler = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": "0"}
    cluster = Cluster(f"--autoscaling-config={tmp_path}/scaling.yaml", "--include-dashboard=false", **scaler)
    config["provider"]["gcs_address"] = cluster.address
    (tmp_path / "scaling.yaml").write_text(json.dumps(config))
    with cluster:
        driver, _ = job.start("--out", "out", "--address", cluster.address, env=cluster.client)
        assert_as_if_undisturbed(job, driver)
