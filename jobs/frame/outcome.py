"""What a job tells of its run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Outcome:
    """What a command did, beyond what the dataset says of itself. These fields become those of its `Summary`."""

    status: str = "written"  # or appended, unchanged, planned, pruned
    units: int = 0  # of the first stage
    resumed_units: int = 0
    stages: dict[str, dict[str, int]] = field(default_factory=dict)  # the same two counts for every stage
    remarks: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)  # a dry run's findings
    files: list[str] = field(default_factory=list)  # an export's
    findings: dict[str, Any] = field(default_factory=dict)  # the counts behind the remarks of a job that chooses rows


def describe_sources(sizes: dict[str, int]) -> dict[str, Any]:
    """The part of a dry run's plan that lists the inputs, given each one's size by its URL."""
    return {"sources": list(sizes), "input_bytes": sum(sizes.values())}
