"""Where this process stands: the package that workers must import, and whether Ray's Jobs server started it."""

import os
from pathlib import Path

PACKAGE = str(Path(__file__).parents[1])


def inside_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
