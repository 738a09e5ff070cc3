import contextlib
import logging
import os
import subprocess

import psutil
import pytest

from tests.cluster.servers import S3, Cluster, Hub, each, family, serving
from tests.helpers import command, wait_for, write_rows

# Row 9 announces its worker and waits while a gate is closed, so that a fault strikes mid-unit on every run.
MAP = """
import os, pathlib, time
def convert(row):
    folder = pathlib.Path({folder!r})
    if row["n"] == 9 and (folder / "gate").exists():
        (folder / f"{{os.getpid()}}.pid").touch()
        if (folder / "fatal").exists():
            raise MemoryError
        while (folder / "gate").exists():
            time.sleep(0.05)
    return {{"n": row["n"], "text": row["text"][:99]}}
"""


@pytest.fixture(scope="session")
def s3_server():
    from s3fs import S3FileSystem

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    with serving(server := S3()) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        S3FileSystem.clear_instance_cache()  # an earlier test's client has another endpoint
        server.fill("bucket", {})
        yield server


@pytest.fixture
def s3(s3_server, tmp_path):
    """Its `url` is in a new bucket, since moto goes through all the keys of a bucket for each listing."""
    s3_server.fill(bucket := f"bucket-{os.urandom(4).hex()}", {})
    s3_server.url, s3_server.fault, s3_server.sent = f"s3://{bucket}/{tmp_path.name}", lambda request: None, []
    return s3_server


@pytest.fixture(scope="session")
def hub_server():
    with serving(server := Hub()) as server.url:
        yield server


@pytest.fixture
def hub(hub_server, tmp_path):
    hub_server.fault, hub_server.requests, hub_server.downloads = lambda request: None, [], []
    hub_server.client = {"HF_ENDPOINT": hub_server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    return hub_server


@pytest.fixture(scope="session")
def shared_cluster(s3_server, hub_server):
    # Nodes know the Hub by another host name than drivers do, so its log tells them apart.
    with Cluster(HF_ENDPOINT=hub_server.url.replace("127.0.0.1", "localhost"), HF_HUB_OFFLINE="0") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    while len(shared_cluster.started) < 3:
        shared_cluster.add_node()
    return shared_cluster


class GatedJob:
    """`records` over 16 rows in 8 units."""

    def __init__(self, folder):
        self.folder, self.drivers, self.gate = folder, [], folder / "gate"
        (folder / "gated.py").write_text(MAP.format(folder=str(folder)))
        source = write_rows(folder / "rows.jsonl", [{"n": n, "text": str(n % 10) * 500_000} for n in range(16)])
        self.arguments = "records", source, "--map", "gated:convert", "--json"

    def start(self, *flags, env=None):
        """The driver, and the id of the worker that is held at the gate."""
        self.gate.touch()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.drivers.append(driver := psutil.Popen(command(*self.arguments, *flags), cwd=self.folder, env=env, **pipes))
        return driver, self.next_worker(driver)

    def next_worker(self, driver):
        wait_for(lambda: any(self.folder.glob("*.pid")) or driver.poll() is not None)
        assert driver.poll() is None, driver.communicate()
        (announced := next(self.folder.glob("*.pid"))).unlink()
        return int(announced.stem)


@pytest.fixture
def job(tmp_path):
    yield (job := GatedJob(tmp_path))
    with contextlib.suppress(FileNotFoundError):
        os.unlink(job.gate)
    for driver in job.drivers:
        each(family(driver), "kill")
