"""How many workers this machine can carry. A container sees all the host's cores and memory, and may use few."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_BYTES_FOR_A_PROCESS = 1 << 30  # the most that a worker or the driver is meant to take


def default_workers(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus, memory = [float(cores)], [psutil.virtual_memory().total]
    for group in _control_groups(root):
        version_2 = _numbers(group / "cpu.max")
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match version_2 + version_1:
            case [quota, period]:
                cpus.append(quota / period)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory += _numbers(group / name)
    fit_beside_the_driver = min(memory) // _BYTES_FOR_A_PROCESS - 1
    return max(1, min(round(min(cpus)), fit_beside_the_driver))


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors. Any may set the limit, as Slurm's job does for its steps."""
    listed = root / "proc/self/cgroup"
    if not listed.exists():
        return
    for line in listed.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file. It has none where there is no limit, which is spelled `max` or -1."""
    return [int(word) for word in file.read_text().split() if word.isdecimal()] if os.access(file, os.R_OK) else []
