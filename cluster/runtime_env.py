"""Where this process stands: the package that workers must import, and whether Ray's Jobs server started it."""

import os
from pathlib import Path
from typing import Any

PACKAGE = str(Path(__file__).parents[1])


def with_our_code(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """A copy that also ships this package to the cluster."""
    return runtime_env | {
        "py_modules": [*runtime_env.get("py_modules", []), PACKAGE],
        "excludes": [*runtime_env.get("excludes", []), "__pycache__"],
    }


def inside_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
