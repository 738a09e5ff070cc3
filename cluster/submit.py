"""Sending a command through the Ray Jobs API."""

import asyncio
import logging
import os
import re
import shlex
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import yaml

from shardmill.base.errors import MachineError, NoAnswer, ShardmillError, UsageError, printable, require
from shardmill.base.heartbeat import say
from shardmill.base.retries import timeout_seconds, with_retries
from shardmill.base.threads import Background
from shardmill.cluster.runtime_env import with_our_code
from shardmill.cluster.timeouts import call_with_timeout
from shardmill.storage.files import refuse_credentials
from shardmill.storage.location import Location

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|PASSWD|(^|_)TOKEN$|(ACCESS|API|ACCOUNT|PRIVATE)_KEY", re.IGNORECASE)


def read_runtime_env(path: Location | None) -> dict[str, Any]:
    """Read a `runtime_env` from YAML or JSON, and refuse one that holds secrets."""
    if path is None:
        return {}
    try:
        with open(path, "rb") as file:
            settings = yaml.safe_load(file) or {}
    except yaml.YAMLError:  # its message would quote the file, secrets and all
        raise UsageError(f"{path} is not valid YAML or JSON.") from None
    require(isinstance(settings, dict) and isinstance(settings.get("env_vars", {}), dict), f"{path} is no runtime_env.")
    for key in ("py_modules", "excludes"):  # ours are added to these
        require(isinstance(settings.get(key, []), list), f"In {path}, {key} must be a list, as in `{key}: [PATH]`.")
    for name, value in settings.get("env_vars", {}).items():
        require(
            not _SECRET_NAME.search(str(name)),
            f"{path} sets {name}. Anyone who can list jobs can read a job's variables, so give credentials to the "
            "nodes themselves: an instance role, a mounted secret, or their own environment.",
        )
        refuse_credentials(str(value))
    return dict(settings)


class Submission:
    """A command line that the Jobs server has accepted. Making one sends it, and `follow` waits for it."""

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
        shipped = with_our_code(runtime_env)
        self.job_id = f"shardmill-{uuid.uuid4().hex[:16]}"  # known before the server answers, if it ever does
        self._address, self._server = address, f"The Jobs server at {address}"

        def send() -> Any:
            client = JobSubmissionClient(address)
            entrypoint = shlex.join(["python", "-m", "shardmill", *arguments])
            client.submit_job(entrypoint=entrypoint, runtime_env=shipped, submission_id=self.job_id)
            return client

        try:
            self._client = call_with_timeout(self._server, send)
        except NoAnswer as error:
            raise NoAnswer(f"{error} If it has taken the job, its id is {self.job_id}.") from None
        except Exception as error:
            raise ShardmillError(
                f"{self._server} did not take the job: {error}\nIf it wants a token, set RAY_AUTH_TOKEN."
            ) from None

    def follow(self) -> int:
        """Print the job's log until it ends, and give its exit status."""
        reach = f"`ray job logs` and `ray job stop` reach it with: --address {self._address} {self.job_id}"
        try:
            job = self._wait_for_the_end()
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The job goes on. {reach}")
            raise
        except Exception as error:
            raise MachineError(
                f"Contact with job {self.job_id} was lost: {error}\nIt may still be running. {reach}"
            ) from None
        if job.status == "SUCCEEDED":
            return 0
        if not job.driver_exit_code:
            say(f"Job {self.job_id} is {job.status}: {job.message}")
        code = int(job.driver_exit_code or 1)
        return code if code > 0 else 128 - code  # as a shell reports a signal, which Ray gives as a negative number

    def _wait_for_the_end(self) -> Any:
        """A silent log may be a quiet job or a frozen head, so the job's status is asked for beside it.

        Ray itself fails a job that stays pending for too long.
        """
        log: Future[None] | None = Background().submit(lambda: asyncio.run(self._print_log()))
        next_notice = time.monotonic() + timeout_seconds() / 2
        while not (job := self._status()).status.is_terminal():
            if job.status == "PENDING" and time.monotonic() >= next_notice:
                say(f"Waiting for job {self.job_id} to start: {job.message}")
                next_notice += timeout_seconds()
            if log and log.done() and log.exception():
                say(f"The log of job {self.job_id} broke off ({log.exception()}). Still waiting for the job to end.")
                log = None
            time.sleep(1)
        if log:
            call_with_timeout(self._server, log.exception)
        return job

    def _status(self) -> Any:
        ask = partial(self._client.get_job_info, self.job_id)
        return with_retries(f"Asking {self._address}", lambda: call_with_timeout(self._server, ask))

    async def _print_log(self) -> None:
        async for text in self._client.tail_job_logs(self.job_id):
            print(printable(text), end="", flush=True)
