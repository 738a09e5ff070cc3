"""Each round strikes one command up to three times, runs it calmly, and compares every file with a calm run's."""

import argparse
import gc
import importlib
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from soaking.jobs import Scenario, make_derived_inputs, make_inputs, scenarios
from soaking.places import Bucket, Disk, Files, s3_server
from soaking.strikes import KINDS, Strike, run_forked

_TIDYING_OPERATIONS = 25  # a third of the strikes fall among the last ones, where the commit and the tidying are
_SLOW_IMPORTS = (
    *("datasets", "fastokens", "s3fs", "pyarrow.parquet", "transformers.models.vit.modeling_vit"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.auto.image_processing_auto"),
    *("transformers.models.auto.modeling_auto", "shardmill.jobs.export.job", "shardmill.jobs.rows.job"),
    *("shardmill.jobs.dedup.job", "shardmill.jobs.decontaminate.job"),
)


@dataclass
class Calm:
    """A command's output before and after an undisturbed run."""

    before: Files
    after: Files
    operations: int


class Soak:
    def __init__(self, root: Path) -> None:
        self._root, self._calm = root, {}
        self.strikes: Counter[str] = Counter()
        self.survived = 0

    def round(self, name: str, scenario: Scenario, place: Disk | Bucket, rng: random.Random) -> None:
        calm, command = self._calm_run(name, scenario, place), partial(scenario.command, place.out)
        place.reset(calm.before)
        for _ in range(rng.randint(1, 3)):
            first = max(calm.operations - _TIDYING_OPERATIONS, 1) if rng.random() < 1 / 3 else 1
            strike = Strike(rng.choice(["kill", "kill", *KINDS]), rng.randint(first, calm.operations))
            ending = run_forked(command, str(self._root), strike)
            if ending.operations >= strike.operation:
                self.strikes[strike.kind] += 1
                self.survived += ending.finished
            if ending.finished:  # it has reported success, so nothing may be left to mend
                break
        else:
            run_forked(command)
        found = place.files()
        if differing := sorted(n for n in {*found, *calm.after} if found.get(n, "") != calm.after.get(n, "")):
            raise AssertionError(f"after {strike}, these differ from a calm run's: {differing}")
        if litter := os.listdir(temporary := tempfile.gettempdir()):
            shutil.rmtree(temporary)  # or every later round would fail too
            os.mkdir(temporary)
            raise AssertionError(f"after {strike}, these are left in the temporary folder: {litter}")

    def _calm_run(self, name: str, scenario: Scenario, place: Disk | Bucket) -> Calm:
        if name not in self._calm:
            place.reset({})
            for earlier in scenario.before:
                run_forked(partial(earlier, place.out))
            before = place.files()
            ending = run_forked(partial(scenario.command, place.out), str(self._root))
            self._calm[name] = Calm(before, place.files(), ending.operations)
        return self._calm[name]


def prepare(root: Path) -> None:
    """This process only imports and forks, since threads that it started would be missing in its children."""
    os.environ.update(SHARDMILL_PATIENCE="0.06", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TORCHINDUCTOR_CACHE_DIR=str(root / "torch"))
    for module in _SLOW_IMPORTS:
        importlib.import_module(module)
    importlib.import_module("shardmill.jobs.inputs.units").unit_bytes = lambda total: 2500  # several units for each job
    importlib.import_module("shardmill.storage.buckets").timeout_seconds = lambda: 60  # only the pauses are short
    tempfile.tempdir = str(root / "temporary")
    os.mkdir(tempfile.tempdir)
    run_forked(partial(make_inputs, root))
    run_forked(partial(make_derived_inputs, root))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first round; each later round takes the next")
    parser.add_argument("--s3-share", type=float, default=0.1, help="of the rounds; these are much slower")
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, tempfile.TemporaryDirectory() as cache, s3_server():
        os.environ["SHARDMILL_CACHE"] = cache
        prepare(root := Path(folder))
        soak, disk, bucket = Soak(root), Disk(root), Bucket(root)
        gc.freeze()  # or each fork's collector would copy every page
        for seed in range(arguments.seed, arguments.seed + arguments.rounds):
            rng = random.Random(seed)
            place = bucket if rng.random() < arguments.s3_share else disk
            known = scenarios(root, place.inputs)
            name = list(known)[seed % len(known)]
            try:
                soak.round(f"{name}, on {place.name}", known[name], disk if known[name].local_only else place, rng)
            except AssertionError as failure:
                failures += 1
                print(f"FAILED --seed {seed}: {name}, on {place.name}: {failure}", flush=True)
    strikes = ", ".join(f"{count:,} {kind}" for kind, count in soak.strikes.most_common())
    print(f"{soak.strikes.total():,} strikes: {strikes}. The job got past {soak.survived:,} by itself.")
    print(f"{arguments.rounds - failures:,} of {arguments.rounds:,} rounds ended with a calm run's files.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
