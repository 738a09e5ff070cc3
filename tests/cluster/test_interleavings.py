"""Two commands on one dataset in a bucket: the first is held at one of its requests while the second runs whole.

By default a seeded sample is run. With SHARDMILL_INTERLEAVINGS=all, the first is held at each request in turn.
"""

import contextlib
import functools
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.formats.dataset import Dataset, intents
from shardmill.storage import buckets
from shardmill.storage.files import Source
from tests.cluster.servers import ignore_header
from tests.cluster.test_remote_inputs import put
from tests.helpers import HERE, file_hashes, write_rows

BUCKET = "races"
COMMANDS = ["append", "select", "annotate", "dedup", "prune u", "prune"]
RUNS_ALL = os.environ.get("SHARDMILL_INTERLEAVINGS") == "all"
SAMPLED_PAIRS = random.Random(0).sample(list(itertools.product(COMMANDS, repeat=2)), 6)


class Start:
    """A dataset of four rows with the selection `u`, from which every race starts."""

    def __init__(self, tokenizer, folder):
        self.tokenizer, out = tokenizer, folder / "set"
        self.rows = write_rows(folder / "rows.jsonl", [{"text": f"rye {n % 3}", "n": n} for n in range(4)])
        self.tokenize(self.rows, out)
        shardmill.select(out, name="u", where="n > 0", **HERE)
        self.objects = {f"set/{name}": (out / name).read_bytes() for name in file_hashes(out)}
        self.requests = {}  # of the undisturbed runs so far, by the command and the kind of store

    def tokenize(self, rows, out, **options):
        shardmill.tokenize(rows, tokenizer=self.tokenizer, out=out, val_ratio=0, keep="n", **options, **HERE)


class Race:
    """That dataset in a bucket, and the commands. What they write overlaps wherever it can."""

    def __init__(self, s3, start, folder):
        self.s3, self.start, self.folder = s3, start, folder
        self.url, self.ignores_conditions = f"s3://{BUCKET}/set", False
        self._reset()
        Source.at(f"{self.url}/manifest.json").read(0, 1)  # connecting takes requests, which must not be counted

    def run(self, command, who):
        """Whether it reported success."""
        more = write_rows(self.folder / f"{who}.jsonl", [{"text": f"oats {who}", "n": 9}])
        calls = {
            "append": lambda: self.start.tokenize(more, self.url, append=True),
            "select": lambda: shardmill.select(self.url, name=who, where="n > 0", **HERE),
            "annotate": lambda: shardmill.annotate(self.url, from_=self.start.rows, on="n", keep=f"{who}=n", **HERE),
            "dedup": lambda: shardmill.dedup(self.url, exact=True, **HERE),
            "prune u": lambda: shardmill.prune(self.url, "u", quiet=True),
            "prune": lambda: shardmill.prune(self.url, quiet=True),
        }
        try:
            calls[command]()
        except ShardmillError as error:
            self.refusal = str(error)
            return False
        return True

    def requests_of(self, command):
        """Those of an undisturbed run, each as its method and URL."""
        if (case := (command, self.ignores_conditions)) not in self.start.requests:
            requests = []
            self._reset()
            self.s3.fault = lambda request: self._serve(request) or requests.append(f"{request.method} {request.url}")
            assert self.run(command, "first"), self.refusal
            self.start.requests[case] = requests
        return self.start.requests[case]

    @contextlib.contextmanager
    def holding(self, command, number):
        """Run a command, whose request of that number reaches the store only after the block. Gives its future."""
        counter, is_held, may_go_on = itertools.count(), threading.Event(), threading.Event()

        def hold(request):
            if next(counter) == number:
                is_held.set()
                may_go_on.wait(120)
            self._serve(request)

        self._reset()
        self.s3.fault = hold
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.run, command, "first")
            future.add_done_callback(lambda _: is_held.set())
            try:
                assert is_held.wait(120)
                yield future
            finally:
                may_go_on.set()

    def check(self, first, second, number):
        with self.holding(first, number) as future:
            done = {"second": second} if self.run(second, "second") else {}
        done |= {"first": first} if future.result() else {}
        case = f"{first} was held at request {number} while {second} ran, and these succeeded: {done}"
        assert done, f"{case}. {self.refusal}"
        try:
            shardmill.verify(copy := self._copy(), **HERE)
        except ShardmillError as error:
            pytest.fail(f"{case}. {error}")
        dataset = Dataset.open(copy)
        attachments, sources = dataset.manifest.attachments, [entry.url for entry in dataset.provenance]
        for who, command in done.items():
            has_its_result = {
                "append": str(self.folder / f"{who}.jsonl") in sources,
                "select": who in attachments,
                "annotate": who in attachments,
                "dedup": "duplicate" in attachments,
                "prune u": "u" not in attachments,
                "prune": True,
            }
            assert has_its_result[command], case

    def _copy(self):
        """What the bucket holds, as a folder, where checking it needs no requests."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for key, data in self.s3.contents(BUCKET).items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(data)
        return folder / "set"

    def _serve(self, request):
        if self.ignores_conditions:
            ignore_header(request, "If-Match")
            ignore_header(request, "If-None-Match")

    def _reset(self):
        self.s3.fault = lambda request: None
        self.s3.fill(BUCKET, self.start.objects)


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    return Start(tiny, tmp_path_factory.mktemp("start"))


@pytest.fixture
def race(s3, start, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "_RENEWED_AFTER", 3600)
    # Python 3.11 has one lock for a cached property of all objects. The held command would hold up the other one with
    # it, until its request timed out and was sent again.
    no_lock = property(lambda _: contextlib.nullcontext(), lambda self, lock: vars(self).update(lock=lock))
    monkeypatch.setattr(functools.cached_property, "lock", no_lock, raising=False)
    return Race(s3, start, tmp_path)


def commit_and_clean_up(requests):
    """The numbers of the requests from the run's first intent on."""
    return range(next(number for number, request in enumerate(requests) if "intents" in request), len(requests))


def swap_of(requests):
    return next(n for n, request in enumerate(requests) if request.startswith("PUT") and "manifest.json" in request)


def deletion_of(requests):
    """The number of the request that deletes the garbage: the first write after the last intent."""
    writes = [number for number, request in enumerate(requests) if request.startswith(("PUT", "POST"))]
    last_intent = max(number for number in writes if "intents" in requests[number])
    return min(number for number in writes if number > last_intent)


@pytest.mark.parametrize(("first", "second"), itertools.product(COMMANDS, repeat=2) if RUNS_ALL else SAMPLED_PAIRS)
def test_the_dataset_verifies_and_holds_all_that_was_reported_as_done(race, first, second):
    requests, rng = race.requests_of(first), random.Random(first + second)
    sample = [rng.randrange(len(requests)), rng.choice(commit_and_clean_up(requests))]
    for number in range(len(requests)) if RUNS_ALL else sample:
        race.check(first, second, number)


@pytest.mark.parametrize("ignores_conditions", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "place"),
    [
        ("select", "append", lambda requests: swap_of(requests) + 1),
        ("select", "prune", swap_of),
        ("append", "append", swap_of),
        ("prune u", "select", deletion_of),
    ],
)
def test_the_interleavings_that_would_lose_files(race, first, second, place, ignores_conditions):
    race.ignores_conditions = ignores_conditions
    race.check(first, second, place(race.requests_of(first)))


def test_a_commit_of_files_that_are_being_deleted_is_refused_and_then_resumes(race):
    with race.holding("prune u", deletion_of(race.requests_of("prune u"))):
        assert not race.run("select", "second")
        assert "is deleting unused files that this run wrote again" in race.refusal
    assert race.run("select", "second")
    shardmill.verify(race.url, quiet=True)
    assert not [name for name in race.s3.contents(BUCKET) if ".shardmill" in name]


def test_an_intent_holds_until_its_process_is_gone_or_its_lease_expires(race):
    def is_refused_after(**fields):
        put(name, msgspec.json.encode(intents.Intent(swaps_manifest=True, **fields)))
        with contextlib.suppress(ShardmillError):
            shardmill.prune(race.url, "first", quiet=True)
        return not race.run("select", "first")

    name, here = f"{race.url}/{intents.INTENTS}/other", intents._pid_namespace()
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    assert is_refused_after(pid_namespace=here, pid=os.getpid(), written=time.time())
    assert is_refused_after(pid_namespace="elsewhere", pid=ended.pid, written=time.time(), host="node-7")
    assert f"process {ended.pid} on node-7 is committing. If that process has ended, delete {name}" in race.refusal
    assert not is_refused_after(pid_namespace=here, pid=ended.pid, written=time.time())
    assert not is_refused_after(pid_namespace="elsewhere", written=time.time() - intents.LEASE_SECONDS - 1)
    assert not [name for name in race.s3.contents(BUCKET) if "intents" in name]


def test_a_run_that_has_stalled_for_too_long_neither_commits_nor_deletes(race, monkeypatch):
    for command, place in (("select", swap_of), ("prune u", deletion_of)):
        with monkeypatch.context() as patch, race.holding(command, place(race.requests_of(command)) - 1) as future:
            before = {name: data for name, data in race.s3.contents(BUCKET).items() if ".shardmill" not in name}
            patch.setattr(intents, "_USABLE_SECONDS", 0)
        assert not future.result()
        assert "This run stalled" in race.refusal
        assert before.items() <= race.s3.contents(BUCKET).items()
