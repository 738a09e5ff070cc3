"""Print the lowest version of each dependency that pyproject.toml allows, as constraints for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["s3"]]):
    [lowest] = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    if requirement.marker is None or requirement.marker.evaluate():
        print(f"{requirement.name}=={lowest}")
