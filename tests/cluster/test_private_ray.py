import contextlib
import ipaddress
import json
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cluster.servers import family
from tests.helpers import ROOT, command, file_hashes, make_texts, receipts, run, wait_for, write_texts


def running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return alive


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_it_is_on_loopback_wants_its_token_and_ends_with_ctrl_c(job, tmp_path):
    (home := tmp_path / "home").mkdir()
    own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    driver, worker = job.start("--out", "out", env=own)
    processes = family(driver)
    assert worker in [process.pid for process in processes]
    assert not [p for p in processes if any(part.endswith(("/dashboard.py", "/monitor.py")) for part in p.cmdline())]
    assert not [p for p in processes if "Agent" in p.cmdline()[0]]
    for connection in (connection for process in processes for connection in process.net_connections()):
        for end in filter(None, (connection.laddr, connection.raddr)):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback

    import grpc

    [gcs] = [process for process in processes if process.name() == "gcs_server"]
    [port] = {c.laddr.port for c in gcs.net_connections() if c.status == psutil.CONN_LISTEN}
    with (
        grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=20)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

    [scratch] = [p.cmdline()[-2] for p in processes if "shardmill.cluster.private_host" in p.cmdline()]
    driver.send_signal(signal.SIGINT)
    wait_for(lambda: not (tmp_path / "out/.shardmill/lock").exists())
    assert running(processes) in ([], [driver])
    assert "Interrupted" in driver.communicate(timeout=60)[1]
    assert not os.path.exists(scratch)
    assert not list(home.iterdir())


def test_a_killed_run_resumes_to_the_bytes_of_a_run_without_ray(tokenize, tiny, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", make_texts(1000, random.Random(0), 400) * 4)
    job = "tokenize", source, "--tokenizer", tiny, "--out", tmp_path / "killed", "--engine", "reference", "--json"
    driver = psutil.Popen(command(*job, "--workers", 1), stderr=subprocess.DEVNULL)
    wait_for(lambda: receipts(tmp_path / "killed"))
    processes = family(driver)
    driver.kill()
    driver.wait()
    wait_for(lambda: not running(processes), 10)
    summary = json.loads(run(*job, "--workers", 2).stdout)
    assert 0 < summary["resumed_units"] < summary["units"]
    ours, whole = (
        file_hashes(tmp_path / "killed"),
        file_hashes(tokenize(source, val_ratio=0.02, engine="reference").path),
    )
    assert ours == whole


def test_workers_stay_light_limits_hold_and_data_errors_are_not_retried(tiny, tmp_path):
    code = f"""
import contextlib, pathlib, sys
import shardmill
from shardmill.cluster.session import job_runner

def refuse(path):
    with open(path, "a") as file:
        file.write("tried")
    raise shardmill.DataError("bad row")

with shardmill.Session(workers=1), job_runner(None, None) as runner:
    print(shardmill.tokenize("a.jsonl", tokenizer={str(tiny)!r}, out="ray", max_tokens=900_000).fingerprint)
    shardmill.tokenize("a.jsonl", tokenizer={str(tiny)!r}, out="whole")
    print(dict(runner.run(lambda _: {{"torch", "transformers", "fastokens"}} & set(sys.modules), [0]))[0])
    with contextlib.suppress(shardmill.DataError):
        list(runner.run(refuse, ["tries"]))
print("ray" in sys.modules)
"""
    import shardmill

    source = write_texts(tmp_path / "a.jsonl", make_texts(1000, random.Random(0), 400) * 6)
    inline = shardmill.tokenize(source, tokenizer=tiny, out=tmp_path / "inline", max_tokens=900_000, workers=0)
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == [inline.fingerprint, "{'fastokens'}", "False"]
    assert (tmp_path / "tries").read_text() == "tried"


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("ray.__version__ = '2.99.0'", "only 2.52 to 2.61 have been checked"),
        ("del services.start_api_server", "it has no services.start_api_server"),
        ("ray_constants.ENABLE_RAY_CLUSTER = True", "it would listen beyond loopback"),
        ("pass", "it would start its dashboard process"),
    ],
)
def test_a_ray_that_cannot_be_made_quiet_is_not_started(change, why):
    code = f"""
import ray
from ray._private import ray_constants, services
from shardmill.cluster import quiet_ray
{change}
quiet_ray.silence()
services.start_ray_process(["true"], "dashboard", fate_share=False)
"""
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "unused"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert f"cannot be kept off the network: {why}" in done.stderr


def test_the_allowed_releases_are_those_that_were_checked():
    from shardmill.cluster.quiet_ray import FIRST_TRACED, LAST_TRACED

    (_, first), (_, last) = FIRST_TRACED, LAST_TRACED
    assert f'"ray[default]>=2.{first},<2.{last + 1}"' in (ROOT / "pyproject.toml").read_text()
