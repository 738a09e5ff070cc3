"""An S3 server on loopback, SeaweedFS, behind a proxy that delays each request and counts what it sends."""

import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import boto3
import psutil

BUCKET = "bench"
_DELAY = 0.030


class Traffic(NamedTuple):
    requests: int
    bytes: int
    cpu_seconds: float  # of the server and the proxy

    def since(self, before: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, before, strict=True)))


@dataclass
class Bucket:
    client: Any  # straight to the server
    counters: Any
    processes: list[psutil.Process]

    def upload(self, folder: Path, name: str) -> str:
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.upload_file(str(path), BUCKET, f"{name}/{path.relative_to(folder)}")
        os.sync()
        return f"s3://{BUCKET}/{name}"

    def traffic(self) -> Traffic:
        return Traffic(*self.counters[:], sum(sum(process.cpu_times()[:2]) for process in self.processes))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _pass_requests(client: socket.socket, server: socket.socket, counters: Any) -> None:
    with contextlib.suppress(OSError):
        while data := client.recv(1 << 16):
            if data.startswith((b"GET ", b"HEAD ")):
                with counters.get_lock():
                    counters[0] += 1
                time.sleep(_DELAY)
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)


def _pass_answers(client: socket.socket, server: socket.socket, counters: Any) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError), client, server:
        while size := server.recv_into(buffer):
            with counters.get_lock():
                counters[1] += size
            client.sendall(buffer[:size])
        client.shutdown(socket.SHUT_RDWR)


def _proxy(listener: socket.socket, server_port: int, counters: Any) -> None:
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for direction in (_pass_requests, _pass_answers):
            threading.Thread(target=direction, args=(*ends, counters), daemon=True).start()


def _start_seaweed(folder: Path, s3_port: int) -> psutil.Popen:
    if not shutil.which("weed"):
        sys.exit("This benchmark needs SeaweedFS's `weed` on PATH. conda-forge has it as `seaweedfs`.")
    ports = {
        f"{part}.port{kind}": _free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = [f"-{name}={port}" for name, port in (ports | {"s3.port": s3_port, "s3.port.iceberg": 0}).items()]
    folder.mkdir()
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-master.telemetry=false", f"-dir={folder}", *flags]
    command += ["-master.volumeSizeLimitMB=2000", "-volume.max=40"]
    return psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _create_bucket(port: int) -> Any:
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    for _ in range(120):
        with contextlib.suppress(Exception):
            client.create_bucket(Bucket=BUCKET)
            return client
        time.sleep(0.5)
    sys.exit("SeaweedFS has not started.")


@contextlib.contextmanager
def serving_a_bucket(folder: Path) -> Iterator[Bucket]:
    """Meanwhile the environment leads every S3 client to the proxy, and none to a cloud."""
    context, port = multiprocessing.get_context("spawn"), _free_port()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "bench-secret",
        }
        stack.enter_context(mock.patch.dict(os.environ, settings))
        server, counters = _start_seaweed(folder, port), context.Array("q", 2)
        stack.callback(server.wait)
        stack.callback(server.kill)
        (proxy := context.Process(target=_proxy, args=(listener, port, counters))).start()
        stack.callback(proxy.kill)
        yield Bucket(_create_bucket(port), counters, [server, psutil.Process(proxy.pid)])
