"""Sending a command through the Ray Jobs API."""

import asyncio
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from typing import Any

import yaml

from shardmill.cluster.connect import PACKAGE
from shardmill.formats.errors import ShardmillError, UsageError, printable, require
from shardmill.formats.storage import Location, refuse_credentials

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|PASSWD|(^|_)TOKEN$|(ACCESS|API|ACCOUNT|PRIVATE)_KEY", re.IGNORECASE)


def read_runtime_env(path: Location | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        with open(path, "rb") as file:
            settings = yaml.safe_load(file) or {}
    except yaml.YAMLError:  # its message would quote the file, secrets and all
        raise UsageError(f"{path} is not valid YAML or JSON.") from None
    require(isinstance(settings, dict) and isinstance(settings.get("env_vars", {}), dict), f"{path} is no runtime_env.")
    for name in settings.get("env_vars", {}):
        require(
            not _SECRET_NAME.search(str(name)),
            f"{path} sets {name}. Anyone who can list jobs can read a job's variables, so give credentials to the "
            "nodes themselves: an instance role, a mounted secret, or their own environment.",
        )
    refuse_credentials(" ".join(map(str, settings.get("env_vars", {}).values())))
    return dict(settings)


class Submission:
    def __init__(self, address: str, arguments: Sequence[str], runtime_env: dict[str, Any]) -> None:
        require(address.startswith(("http://", "https://")), "--address is the Jobs server's URL, as http://HOST:8265.")
        for argument in (address, *arguments):
            refuse_credentials(argument)
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # either would silently replace `address`
            os.environ.pop(name, None)
        if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray").setLevel(logging.ERROR)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        shipped = {
            "py_modules": [*runtime_env.get("py_modules", []), PACKAGE],
            "excludes": [*runtime_env.get("excludes", []), "__pycache__"],
        }
        try:
            self._client = JobSubmissionClient(address)
            entrypoint = shlex.join(["python", "-m", "shardmill", *arguments])
            self.job_id: str = self._client.submit_job(entrypoint=entrypoint, runtime_env=runtime_env | shipped)
        except Exception as error:
            raise ShardmillError(
                f"The Jobs server at {address} did not take the job: {error}\nIf it wants a token, set RAY_AUTH_TOKEN."
            ) from None

    def follow(self) -> int:
        """Print the job's log until it ends, and give its exit status."""
        try:
            asyncio.run(self._print_log())
            while not (job := self._client.get_job_info(self.job_id)).status.is_terminal():
                time.sleep(1)
        except Exception as error:
            raise ShardmillError(
                f"Contact with job {self.job_id} was lost ({error}). It may still be running."
            ) from None
        if job.status == "SUCCEEDED":
            return 0
        if not job.driver_exit_code:
            print(printable(f"Job {self.job_id} is {job.status}: {job.message}"), file=sys.stderr)
        code = int(job.driver_exit_code or 1)
        return code if code > 0 else 128 - code

    async def _print_log(self) -> None:
        async for text in self._client.tail_job_logs(self.job_id):
            print(printable(text), end="", flush=True)
