"""Jobs that share a Ray, and what must not pass from one of them to the next."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardmill
from shardmill import Session, UsageError
from shardmill.cluster import session
from shardmill.cluster.session import job_runner
from shardmill.loaders import Records
from tests.cluster.servers import each, family, free_port
from tests.cluster.test_private_ray import running
from tests.helpers import HERE, file_hashes, wait_for, write_rows, write_texts

HOST = "shardmill.cluster.private_host"


def hosts_of(process):
    return [child for child in running(process.children()) if HOST in child.cmdline()]


def on_a_worker(function):
    """Run a function as the one unit of a job."""
    with job_runner(None, None) as runner:
        [(_, result)] = runner.run(lambda _: function(), [0])
    return result


def run_program(code, folder, *arguments, **options):
    words = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_jobs_share_one_ray_that_starts_when_needed_and_leaves_nothing(tokenize, texts, tmp_path):
    source, me = write_texts(tmp_path / "a.jsonl", texts), psutil.Process()
    inline = tokenize(source, "inline").path
    with Session(workers=1):
        tokenize(source, "unused", workers=None, dry_run=True)
        shardmill.records(source, out=tmp_path / "rows", **HERE)
        assert hosts_of(me) == []

        worker = on_a_worker(os.getpid)
        [host] = hosts_of(me)
        with Session():
            tokenize(source, "nested", workers=None)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda out: tokenize(source, out, workers=None), ["first", "second"]))
        with pytest.raises(shardmill.DataError, match="already holds"):
            tokenize(texts[:1], "first", workers=1)
        assert on_a_worker(os.getpid) == worker
        processes, scratch = family(host), host.cmdline()[-2]
    assert running(processes) == []
    assert not os.path.exists(scratch)
    for out in ("nested", "first", "second"):
        assert file_hashes(tmp_path / out) == file_hashes(inline)


MAP = """
import importlib, os
def convert(row):
    return {{"n": {n}, "helper": importlib.import_module("helper").N, "pid": os.getpid()}}
"""


def test_nothing_of_an_earlier_job_is_served_to_a_later_one(tmp_path, monkeypatch):
    class Counter:
        calls = 0

        def __call__(self, _unit):
            self.calls += 1
            return self.calls

    def load_a_model():
        sys.a_model = b"x" * (300 << 20)
        return os.getpid()

    monkeypatch.chdir(tmp_path)
    source, records = write_rows(tmp_path / "a.jsonl", [{}]), []
    with Session(workers=1):
        for _ in range(2):
            with job_runner(None, None) as runner:
                assert [calls for _, calls in runner.run(Counter(), [0, 1])] == [1, 2]
        [host] = hosts_of(psutil.Process())

        for n in (1, 20):  # `helper` is imported in a way that no source shows, so it is not shipped
            (tmp_path / "edited.py").write_text(MAP.format(n=n))
            (tmp_path / "helper.py").write_text(f"N = {n}")
            records += Records(shardmill.records(source, map="edited:convert", out=f"out{n}", quiet=True).path)
            del sys.modules["edited"]
        assert [(record["n"], record["helper"]) for record in records] == [(1, 1), (20, 20)]

        spent = [record["pid"] for record in records] + [on_a_worker(load_a_model)]
        wait_for(lambda: not {process.pid for process in running(family(host))} & set(spent), 20)
        assert hosts_of(psutil.Process()) == [host]

        monkeypatch.setenv("GRAIN", "rye")
        assert on_a_worker(lambda: os.environ["GRAIN"]) == "rye"
        monkeypatch.chdir(tmp_path / "out1")
        assert on_a_worker(os.getcwd) == str(tmp_path / "out1")
    assert hosts_of(psutil.Process()) == []


# The job fails while its stage is suspended, and the traceback that is kept holds on to that stage.
FAILING = """
import json, os, pathlib, sys, threading, time, types
import shardmill
from shardmill.jobs.options import JobOptions
from shardmill.running import run_job

log, sizes, kept = pathlib.Path("log").absolute(), [], []
if sys.argv[1:]:
    import ray
    ray.init(sys.argv[1], log_to_driver=False)

def work(unit):
    while unit.is_endless:
        print(file=open(log, "a"), flush=True)
        time.sleep(0.01)

def job(build):
    results = build.workers.run("work", work, [types.SimpleNamespace(size=1, is_endless=n) for n in range(2)])
    next(results)
    while not log.exists():
        time.sleep(0.01)
    raise failure

with shardmill.Session(workers=2):
    for failure in (ValueError, KeyboardInterrupt):
        log.unlink(missing_ok=True)
        try:
            run_job(job, "out", JobOptions())
        except failure as error:
            kept.append(error)
        before = log.stat().st_size
        time.sleep(0.3)
        sizes.append(log.stat().st_size - before)
    status = shardmill.records("a.jsonl", out="out").status
print(json.dumps([sizes, status, [thread.name for thread in threading.enumerate() if "showing" in thread.name]]))
"""


def test_a_failed_job_leaves_no_worker_writing_and_the_next_job_works(tmp_path):
    write_texts(tmp_path / "a.jsonl", ["a"])
    assert run_program(FAILING, tmp_path) == [[0, 0], "written", []]


def test_so_it_is_on_the_ray_of_the_calling_program(cluster, tmp_path):
    write_texts(tmp_path / "a.jsonl", ["a"])
    assert run_program(FAILING, tmp_path, cluster.address, env=cluster.client) == [[0, 0], "written", []]


JOINING = """
import json, os, socket, sys
import ray, shardmill

def job(out, **settings):
    try:
        shardmill.records("a.jsonl", out=out, **settings)
    except shardmill.UsageError as error:
        return str(error)
    return ray.get_runtime_context().get_job_id()

address, other_port = sys.argv[1:]
with shardmill.Session(address=address), socket.create_server(("127.0.0.1", int(other_port))):
    found = {"before": ray.is_initialized()}
    found["ids"] = [job("a"), job("b", workers=1), job("c", address=address.replace("127.0.0.1", "localhost"))]
    found["other"] = job("d", address=f"127.0.0.1:{other_port}")
    if not os.fork():
        os._exit("does not survive a fork" not in job("e"))
    found["child"] = os.wait()[1]
    found["ids"].append(job("f"))
print(json.dumps(found | {"after": ray.is_initialized()}))
"""


def test_a_cluster_is_joined_once_and_a_second_one_is_refused(cluster, tmp_path):
    write_texts(tmp_path / "a.jsonl", ["a"])
    found = run_program(JOINING, tmp_path, cluster.address, free_port(), env=cluster.client)
    assert len(set(found.pop("ids"))) == 1
    assert f"has joined the Ray cluster at {cluster.address}" in found.pop("other")
    assert found == {"before": False, "child": 0, "after": False}


FORKING = """
import os, sys, time
import shardmill

with shardmill.Session(workers=1):
    shardmill.records("a.jsonl", out="first")
    if not os.fork():
        sys.exit()  # through the session's end
    os.wait()
    if not os.fork():
        time.sleep(120)  # as a loader's worker would outlive a killed trainer
        os._exit(0)
    print(flush=True)
    time.sleep(120)
"""


def test_a_forked_child_neither_ends_the_ray_nor_keeps_it_alive_after_a_kill(tmp_path):
    write_texts(tmp_path / "a.jsonl", ["a"])
    with psutil.Popen([sys.executable, "-c", FORKING], cwd=tmp_path, stdout=subprocess.PIPE) as program:
        try:
            program.stdout.readline()
            children = program.children()
            [host] = hosts_of(program)
            processes, scratch = family(host), host.cmdline()[-2]
            program.send_signal(signal.SIGKILL)
            wait_for(lambda: not running(processes), 20)
            assert not os.path.exists(scratch)
            assert len(running(children)) == 1
        finally:
            each([*family(program), *children], "kill")


@pytest.mark.parametrize(
    ("outer", "inner", "settings", "is_shared"),
    [
        ({"workers": 4}, {}, (None, 4), True),
        ({"workers": 4}, {"workers": 4}, (None, 4), True),
        ({"workers": 4}, {"workers": 8}, (None, 8), False),
        ({"workers": 0}, {"workers": 2}, (None, 2), False),
        ({"workers": 0}, {"address": "auto"}, ("auto", None), False),
        ({"address": "auto", "workers": 4}, {"address": "auto"}, ("auto", 4), True),
        ({"address": "auto"}, {"workers": 4}, ("auto", 4), False),
        ({"address": "auto"}, {"workers": 0}, (None, 0), False),
    ],
)
def test_what_is_left_out_is_inherited_and_what_is_given_is_honoured(outer, inner, settings, is_shared):
    with Session(**outer) as first, Session(**inner) as second:
        assert (second._ray.address, second._ray.workers) == settings
        assert (second._ray is first._ray) == is_shared


def test_a_thread_prefers_its_own_session_to_a_newer_one_of_another_thread():
    with Session(address="auto"), ThreadPoolExecutor(1) as pool:
        pool.submit((other := Session(address="127.0.0.1:9")).__enter__).result()
        addresses = session.session_address(), pool.submit(session.session_address).result()
        pool.submit(other.__exit__).result()
    assert addresses == ("auto", "127.0.0.1:9")
    assert session.session_address() is None


def test_a_session_refuses_bad_settings_and_a_second_entry():
    with pytest.raises(UsageError, match="excludes --address"), Session(address="auto", workers=0):
        pass
    with Session() as first, pytest.raises(UsageError, match="already open"), first:
        pass


@pytest.mark.parametrize(
    ("words", "is_hidden"),
    [
        ("tokenize a", True),
        ("sft a --max-length 9", True),
        ("tokenize a --map=m:f", False),
        ("import a --trust_remote_code", False),
        ("tokenize --dataset a", False),
        ("embed index", False),
        ("annotate a --signals", True),
        ("annotate a --model m --name n", False),
        ("", False),
    ],
)
def test_torch_is_hidden_only_from_a_process_that_runs_one_command_without_it(monkeypatch, words, is_hidden):
    from shardmill.cli import hide_unneeded_modules

    modules = {}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {})
        patch.setattr(sys, "modules", modules)
        hide_unneeded_modules(words.split())
    assert modules == ({"torch": None} if is_hidden else {})


def test_a_command_that_a_program_runs_leaves_torch_to_the_next_one(tiny, tmp_path):
    code = """
import json, sys
from shardmill.commands import cli

cli.main(["tokenize", "a.jsonl", "--tokenizer", sys.argv[1], "--out", "out", "--workers", "0"], standalone_mode=False)
import torch, transformers
print(json.dumps(transformers.is_torch_available()))
"""
    write_texts(tmp_path / "a.jsonl", ["a"])
    assert run_program(code, tmp_path, tiny)


def test_verify_runs_on_the_cluster_of_the_session(tokenize):
    path = tokenize(["a"]).path
    with Session(address=f"127.0.0.1:{free_port()}"):
        shardmill.verify(path, workers=0, quiet=True)
        with pytest.raises(shardmill.MachineError, match="cannot be joined"):
            shardmill.verify(path, quiet=True)
