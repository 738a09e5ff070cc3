"""Shipping this package to a cluster in Ray's `runtime_env`, unless the Jobs server has done so already."""

import os
from pathlib import Path
from typing import Any

PACKAGE = str(Path(__file__).parents[1])


def with_our_code(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """A copy of a `runtime_env` that also ships this package."""
    return runtime_env | {
        "py_modules": [*runtime_env.get("py_modules", []), PACKAGE],
        "excludes": [*runtime_env.get("excludes", []), "__pycache__"],
    }


def inside_ray_job() -> bool:
    """Whether the Ray Jobs server started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
