"""Where a round's output lies: on the disk, or in a bucket of a moto server on loopback."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

Files = dict[str, bytes | None]  # None for a folder


class Disk:
    name = "disk"

    def __init__(self, root: Path) -> None:
        self.inputs, self._parent = str(root), root / "outputs"
        self.out = str(self._parent / "out")

    def files(self) -> Files:
        """With what lies beside the output, where an export is staged."""
        paths = sorted(self._parent.rglob("*"))
        return {str(path.relative_to(self._parent)): None if path.is_dir() else path.read_bytes() for path in paths}

    def reset(self, files: Files) -> None:
        shutil.rmtree(self._parent, ignore_errors=True)
        self._parent.mkdir()
        for name, data in files.items():
            if data is None:
                (self._parent / name).mkdir()
            else:
                (self._parent / name).write_bytes(data)


class Bucket:
    name, inputs, out = "S3", "s3://inputs", "s3://outputs/out"

    def __init__(self, root: Path) -> None:
        import boto3  # not s3fs, whose thread would not survive a fork

        _load_s3s_description()
        self._client = boto3.client("s3")
        for bucket in ("inputs", "outputs"):
            self._client.create_bucket(Bucket=bucket)
        for path in filter(Path.is_file, root.rglob("*")):
            self._client.put_object(Bucket="inputs", Key=str(path.relative_to(root)), Body=path.read_bytes())

    def files(self) -> Files:
        return {key: self._client.get_object(Bucket="outputs", Key=key)["Body"].read() for key in self._keys()}

    def reset(self, files: Files) -> None:
        if keys := self._keys():
            self._client.delete_objects(Bucket="outputs", Delete={"Objects": [{"Key": key} for key in keys]})
        for key, data in files.items():
            self._client.put_object(Bucket="outputs", Key=key, Body=data)

    def _keys(self) -> list[str]:
        return [entry["Key"] for entry in self._client.list_objects_v2(Bucket="outputs").get("Contents", [])]


def _load_s3s_description() -> None:
    """Once, in a session that every fork inherits. It takes longer than a whole job."""
    import aiobotocore.session
    import fsspec

    session = aiobotocore.session.AioSession()

    async def make_a_client() -> None:
        async with session.create_client("s3"):
            pass

    asyncio.run(make_a_client())
    fsspec.config.conf["s3"] = {"session": session}


@contextlib.contextmanager
def s3_server() -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="soak",
        AWS_SECRET_ACCESS_KEY="soak",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield
        finally:
            server.kill()
