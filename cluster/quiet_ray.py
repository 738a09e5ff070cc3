"""Starting a Ray that contacts nothing. All use of Ray's private start-up code is here.

Ray's API server asks cloud metadata addresses where it runs, even with usage statistics off, and no setting stops it
from starting. So parts of Ray are replaced, and if that cannot be done, Ray is not started at all.
"""

import importlib
import logging
import re
import shlex
import sys
from typing import Any

import ray

from shardmill.base.errors import ShardmillError

FIRST_TRACED, LAST_TRACED = (2, 52), (2, 61)  # the releases whose system calls were traced
_OBJECT_STORE_BYTES = 512 << 20  # it holds one stage's pickled function, and no data
_QUIET_PROCESSES = ("gcs_server", "raylet", "reaper")
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")


def start_quiet_ray(folder: str, workers: int) -> None:
    silence()
    ray.init(
        address="local",
        num_cpus=workers,
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _temp_dir=folder,
    )


def silence() -> None:
    """Patch Ray so that it starts only the processes that contact nothing, or raise."""
    release = tuple(map(int, re.findall(r"\d+", ray.__version__)[:2]))
    if not FIRST_TRACED <= release <= LAST_TRACED:
        raise _refusal("only {}.{} to {}.{} have been checked".format(*FIRST_TRACED, *LAST_TRACED))
    if _private("ray_constants", "ENABLE_RAY_CLUSTER"):
        raise _refusal("it would listen beyond loopback")
    if not _private("authentication.authentication_utils", "is_token_auth_enabled")():
        raise _refusal("it would not ask for a token")
    start_process = _private("services", "start_ray_process")

    def start_only_quiet_ones(command: list[str], process_type: str, *more: Any, **options: Any) -> Any:
        if process_type not in _QUIET_PROCESSES:
            raise _refusal(f"it would start its {process_type} process")
        if process_type == "raylet":
            command = [*command, *_flags_for_idle_agents()]
        return start_process(command, process_type, *more, **options)

    def skip(*_: Any, **__: Any) -> tuple[str, None]:
        return "", None

    _replace("services", "start_ray_process", start_only_quiet_ones)
    _replace("services", "start_api_server", skip)
    # Nothing here scales, forwards logs or exports metrics, and these take seconds to start.
    _replace("node", "Node.start_monitor", skip)
    _replace("node", "Node.start_log_monitor", skip)
    _replace("utils", "get_dashboard_dependency_error", ImportError)


def _flags_for_idle_agents() -> list[str]:
    """A raylet must start two agents, for metrics and for runtime environments, and waits to hear of their ports.

    We use neither, and they cost two seconds of CPU. So each becomes a process that only waits, with the port by which
    Ray means "not in use". Of two flags with one name, the raylet takes the later.
    """
    idle = shlex.join([sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"])
    return [
        *(f"--{agent}_command={idle}" for agent in ("dashboard_agent", "runtime_env_agent")),
        *(f"--{port}=-1" for port in _AGENT_PORTS),
        f"--undefok={','.join(_AGENT_PORTS)}",  # older releases lack one of them
    ]


def _private(module: str, name: str) -> Any:
    """Look up a dotted name in one of Ray's private modules."""
    try:
        found = importlib.import_module(f"ray._private.{module}")
        for part in filter(None, name.split(".")):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        raise _refusal(f"it has no {module}.{name}") from None
    return found


def _replace(module: str, name: str, replacement: object) -> None:
    _private(module, name)  # setting a name that Ray no longer reads would change nothing
    holder, _, attribute = name.rpartition(".")
    setattr(_private(module, holder), attribute, replacement)


def _refusal(why: str) -> ShardmillError:
    return ShardmillError(
        f"Ray {ray.__version__} was not started, because it cannot be kept off the network: {why}. Install a Ray that "
        "shardmill allows, join a cluster with --address, or pass --workers 0."
    )
