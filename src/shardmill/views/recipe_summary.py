"""What `run` returns. `str()` gives what it prints, and `dataclasses.asdict` what `--json` prints."""

from dataclasses import dataclass
from enum import StrEnum
from textwrap import indent

from shardmill.base.errors import printable
from shardmill.views.summary import Summary

_LONGEST_COMMAND = 300  # characters that are printed. A step may name thousands of files


class Status(StrEnum):
    """What a step has done, or in a dry run would do."""

    DONE = "done"  # by an earlier run
    RAN = "ran"
    LOOKED = "looked"  # `info` and `verify`, which change no dataset
    WOULD_RUN = "would run"
    EDITED = "edited"  # and so refused, without --overwrite


@dataclass
class StepSummary:
    """One step of a recipe."""

    line: int
    command: str
    status: Status
    reason: str = ""  # for its status, or what `verify` has found
    summary: Summary | None = None  # of its job

    @property
    def is_refused(self) -> bool:
        return self.status == Status.EDITED

    def __str__(self) -> str:
        command = self.command if len(self.command) <= _LONGEST_COMMAND else f"{self.command[:_LONGEST_COMMAND]}…"
        heading = f"{self.status:<10} line {self.line}: {command}".replace("\n", "\\n")
        details = str(self.summary) if self.summary and self.status != Status.DONE else self.reason
        return printable(f"{heading}\n{indent(details, '    ')}" if details else heading)


@dataclass
class RecipeSummary:
    """The result of a recipe: what each of its steps has done, or in a dry run would do."""

    path: str
    status: str  # written, unchanged or planned
    steps: list[StepSummary]

    def __str__(self) -> str:
        lines = [printable(f"{self.path}: {self.status}"), *map(str, self.steps)]
        if self.status == "unchanged":
            lines.append("Nothing to do. Every step has already been run.")
        if any(step.is_refused for step in self.steps):
            lines.append("An edited step is refused. With --overwrite it is redone, and so is what depends on it.")
        return "\n".join(lines)
