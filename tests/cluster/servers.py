"""Real servers on loopback: a Ray cluster, S3 (moto), and as much of the Hub as `datasets` asks for."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.helpers import wait_for

NODE = Path(__file__).with_name("node.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def each(processes, action):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(process, action)()


class Cluster:
    """A head without CPUs, with its Jobs server, and a raylet for each node."""

    def __init__(self, *head_flags, **environment):
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # Without this file, Ray asks cloud metadata addresses where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.address, self.jobs = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.client = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        self._environment = (
            self.client
            | environment
            | {
                "HOME": str(self.home),
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "RAY_health_check_initial_delay_ms": "0",
                "RAY_health_check_period_ms": "300",
                "RAY_health_check_timeout_ms": "2000",
                "RAY_health_check_failure_threshold": "3",
                "RAY_enable_metrics_collection": "0",
                "RAY_task_events_report_interval_ms": "0",
                "RAY_enable_worker_prestart": "0",  # such a worker lacks the job's runtime_env, and gets no task
                "RAY_prestart_worker_first_driver": "0",
                "PYTHONDONTWRITEBYTECODE": "",  # or each worker would compile the shipped package again
            }
        )
        self.started, self._flags = [], head_flags
        if not any(flag.startswith("--autoscaling-config") for flag in head_flags):
            self._flags += ("--no-monitor",)

    def __enter__(self):
        ports = f"--port={self.address.rpartition(':')[2]}", f"--dashboard-port={self.jobs.rpartition(':')[2]}"
        flags = (
            "--num-cpus=0",
            f"--temp-dir={self.home}/t",
            "--object-store-memory=100000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
        )
        try:
            self._start("head", f"--dashboard-agent-listen-port={free_port()}", *flags, *ports, *self._flags)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in list(self.started):
            self.kill(node)
        shutil.rmtree(self.home, ignore_errors=True)

    def add_node(self, **environment):
        return self._start("worker", self.address, f"{self.home}/{os.urandom(2).hex()}", **environment)

    def kill(self, node):
        each(family(node), "kill")
        node.wait()
        self.started.remove(node)

    def node_of(self, pid):
        return next(node for node in self.started if pid in [process.pid for process in family(node)])

    def _start(self, *arguments, **environment):
        with open(log := self.home / f"{os.urandom(4).hex()}.log", "w") as file:
            node = psutil.Popen(
                [sys.executable, "-uP", NODE, *arguments],
                env=self._environment | environment,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        self.started.append(node)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


@contextlib.contextmanager
def serving(application, certificate=None):
    server = make_server("127.0.0.1", 0, application, threaded=True, ssl_context=certificate)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"https://localhost:{server.port}" if certificate else f"http://127.0.0.1:{server.port}"
    server.shutdown()


def s3_error(code, status):
    return Response(f"<Error><Code>{code}</Code></Error>", status)


def ignore_header(request, name):
    """For `S3.fault`: moto does not see the header."""
    request.environ.pop(f"HTTP_{name.upper().replace('-', '_')}", None)


class S3:
    """moto, with a log of what it sent. `fault(request)` may give the answer itself, or say "throttle" or "cut".

    Other words drop the answer.
    """

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app

        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self.fault, self.sent = lambda request: None, []

    def fill(self, bucket, objects):
        """Make these, by key, all the objects of a bucket. A request for each would take a hundredth of a second."""
        with self._lock:
            if bucket not in self._backend.buckets:
                self._backend.create_bucket(bucket, "us-east-1")
            for key in list(self._backend.get_bucket(bucket).keys):
                self._backend.delete_object(bucket, key)
            for key, data in objects.items():
                self._backend.put_object(bucket, key, data)

    def contents(self, bucket):
        """All the objects of a bucket, by key, without a request."""
        with self._lock:
            return {key: stored.value for key, stored in self._backend.get_bucket(bucket).keys.items()}

    def __call__(self, environ, start_response):
        request = Request(environ)
        fault = self.fault(request)
        if fault == "throttle":
            fault = s3_error("SlowDown", 503)
        if isinstance(fault, Response):
            request.get_data()
            return fault(environ, start_response)
        with self._lock:  # S3 decides a conditional write atomically, and moto does not
            response = Response.from_app(self._moto, environ, buffered=True)
        body = response.get_data()
        self.sent.append((request.method, request.path, len(body)))
        if fault:
            head = f"HTTP/1.1 {response.status}\r\n{response.headers}".encode()
            environ["werkzeug.socket"].sendall(head + body[: len(body) // 2] if fault == "cut" and body else b"")
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response(environ, start_response)


class Hub:
    """One dataset, `mill/grain`, whose files are `commits[main]`, and a bucket of that name with the same files.

    `fault(request)` may give the answer itself.
    """

    def __init__(self):
        self.commits, self.main, self.downloads = {}, None, []
        self.fault, self.requests = lambda request: None, []

    def commit(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.requests.append((request.host.partition(":")[0], request.path))
        return (self.fault(request) or self._answer(request))(environ, start_response)

    def _bucket(self, request, verb, path):
        files = self.commits[self.main]
        if verb == "resolve":
            return Response(files[path]).make_conditional(request, True, len(files[path]))
        body = {"id": "mill/grain", "private": False, "createdAt": "2026-01-01T00:00:00Z", "size": 0, "totalFiles": 0}
        if verb == "tree":
            body = [
                {"type": "file", "path": name, "size": len(data), "xetHash": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
                if name.startswith(path)
            ]
        return Response(json.dumps(body), mimetype="application/json")

    def _answer(self, request):
        if found := re.fullmatch(r"(?:/api)?/buckets/mill/grain/?([a-z]*)/?(.*)", request.path):
            return self._bucket(request, *found.groups())
        found = re.fullmatch(r"(?:/api)?/datasets/mill/grain(?:/([a-z-]+)/([^/]+)/?(.*))?", request.path)
        if not found:
            return Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        verb, commit, path = found[1], self.main if found[2] in (None, "main") else found[2], found[3]
        files = self.commits[commit]
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        entries += [
            {"type": "directory", "path": name, "oid": "0"} for name in {os.path.dirname(n) for n in files} - {""}
        ]
        if verb == "resolve":
            if path not in files:
                return Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            self.downloads += [(request.host.partition(":")[0], path)] * (request.method == "GET")
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
            return Response(files[path], headers=headers).make_conditional(request, True, len(files[path]))
        if verb == "tree":
            deep = request.args.get("recursive", "").lower() == "true"
            body = [e for e in entries if os.path.dirname(e["path"]) == path or (deep and not path)]
            if not body:
                return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        elif verb == "paths-info":
            body = [entry for entry in entries if entry["path"] in request.form.getlist("paths")]
        else:
            body = {"id": "mill/grain", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return Response(json.dumps(body), mimetype="application/json")
