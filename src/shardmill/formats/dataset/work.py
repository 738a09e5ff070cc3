"""`.shardmill/`: what unfinished jobs keep in an output.

Each job's files begin with its name. A job writes its plan before any array and removes it last, so whatever a kill
leaves behind is known to be that job's: its next run resumes or tidies, and other jobs leave it alone.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from shardmill.storage.folder import WORK, Folder

LOCK = f"{WORK}/lock"
DATASET_JOB = "dataset"  # the job name of whichever command makes or extends the rows


class Plan(msgspec.Struct):
    """What a job set out to do, which it stores so that its next run and `info` can tell."""

    request: str  # the hash of its request
    title: str  # the command, as people would call it
    tokenizer: str | None = None
    overwriting: bool = False  # whether another --overwrite may take up its units
    stages: dict[str, list[str]] = {}  # the stages that it has begun, each with the names of its receipts
    options: dict[str, Any] = {}  # the command's, with what it has settled by itself, such as today's date

    @property
    def receipts(self) -> list[str]:
        return [name for names in self.stages.values() for name in names]


@dataclass(frozen=True)
class JobFiles:
    """The plan, the receipts and the staged files that one job keeps in an output's `.shardmill/`."""

    folder: Folder
    job: str

    @property
    def plan_name(self) -> str:
        return f"{WORK}/{self.job}.plan"

    def receipt_name(self, key: str) -> str:
        return f"{WORK}/{self.job}.{key}.json"

    def staged_name(self, key: str) -> str:
        """The name for a file that is no array, and waits to be moved into place."""
        return f"{WORK}/{self.job}.{key}.staged"

    def owns(self, name: str) -> bool:
        return name.startswith(f"{WORK}/{self.job}.")

    def read_plan(self) -> Plan | None:
        try:
            return msgspec.json.decode(self.folder.read(self.plan_name) or b"", type=Plan)
        except msgspec.DecodeError:
            return None

    def write_plan(self, plan: Plan) -> None:
        self.folder.write(self.plan_name, msgspec.json.encode(plan))

    def receipts(self) -> list[str]:
        return [name for name in self.folder.sizes(WORK) if self.owns(name) and name.endswith(".json")]

    def remove_all(self) -> None:
        self.folder.remove([name for name in self.folder.sizes(WORK) if self.owns(name) and name != self.plan_name])
        self.folder.remove([self.plan_name])

    def units_done(self, plan: Plan) -> int:
        return len(set(self.receipts()).intersection(plan.receipts))

    def array_hashes(self) -> set[str]:
        """The hashes of the arrays that the job's finished units have written."""
        receipts = self.folder.read_many(self.receipts())
        return {sha.decode() for data in receipts for sha in re.findall(rb"[0-9a-f]{64}", data or b"")}


def unfinished_jobs(folder: Folder) -> list[JobFiles]:
    plans = sorted(name for name in folder.sizes(WORK) if name.endswith(".plan"))
    return [JobFiles(folder, name.removeprefix(f"{WORK}/").removesuffix(".plan")) for name in plans]
