"""Object stores and the Hub, when they fail, limit our rate or differ from Amazon's S3."""

import io
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from werkzeug import Response

import shardmill
from shardmill import DataError, MachineError, UsageError
from shardmill.jobs.inputs.reader import PieceReader
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.inputs.units import cut
from shardmill.jobs.rows import first_rows
from shardmill.loaders import Records
from shardmill.storage.files import Source
from shardmill.storage.remote import filesystem
from tests.cluster.servers import ignore_header, s3_error
from tests.cluster.test_remote_inputs import objects, parquet, put
from tests.helpers import HERE, run, write_texts

ROW = b'{"text": "a"}\n'


@pytest.fixture
def no_inner_retries(monkeypatch, short_timeouts):
    """s3fs and botocore would try each request 25 times before we hear of it."""
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"total_max_attempts": 1}}})


@pytest.mark.parametrize("answer", [("SlowDown", 503), ("AccessDenied", 403)])
def test_a_folder_that_cannot_be_listed_fails_the_job_by_name(s3, no_inner_retries, tmp_path, answer):
    for name in "xy":
        put(f"{s3.url}/d/{name}/a.jsonl", ROW)
    s3.fault = lambda request: s3_error(*answer) if request.args.get("prefix", "").endswith("/d/y/") else None
    for inputs in ([f"{s3.url}/d/*/*.jsonl"], [f"{s3.url}/d/x", f"{s3.url}/d/y"], [f"{s3.url}/d/*"]):
        with pytest.raises(MachineError, match=f"{s3.url}/d/y failed"):
            shardmill.records(inputs, out=tmp_path / "out", skip_errors=True, **HERE)


def test_a_listing_that_fails_for_a_while_is_waited_for(s3, no_inner_retries, tmp_path):
    for name in ("x/a", "y/a", "y/deep/er/b", "y/.hidden/c"):
        put(f"{s3.url}/d/{name}.jsonl", ROW)
    requests = itertools.count()
    s3.fault = lambda request: "throttle" if "list-type" in request.args and next(requests) % 3 < 2 else None
    for number, (pattern, rows) in enumerate({"d/*/*.jsonl": 2, "d/**/*.jsonl": 3, "d/*": 3, "d": 3}.items()):
        assert shardmill.records(f"{s3.url}/{pattern}", out=tmp_path / f"{number}", **HERE).ledger["written"] == rows


@pytest.mark.parametrize("group_rows", [1000, 40_000])
def test_remote_parquet_comes_in_a_few_large_reads(s3, tmp_path, group_rows):
    rng, sink = random.Random(0), io.BytesIO()
    table = pa.table({"id": range(40_000), "text": [rng.randbytes(500).hex() for _ in range(40_000)]})
    pq.write_table(table, sink, row_group_size=group_rows, compression="none")
    url = put(f"{s3.url}/a.parquet", sink.getvalue())
    reading = Reading(fields=("text",))
    pieces = [piece for unit in cut([Source.at(url)], reading) for piece in unit.pieces]
    first_rows._read(reading, None, pieces[0])
    texts = [row["text"] for piece in pieces for batch in PieceReader(piece, reading) for row in batch.rows]
    sizes = [size for method, _, size in s3.sent if method == "GET"]
    assert texts == table["text"].to_pylist()
    assert len(sizes) <= 12
    assert sum(sizes) <= 1.2 * 40_000_000


@pytest.mark.parametrize("store", ["B2", "Spaces", "ignores If-Match", "ignores If-None-Match"])
def test_a_store_with_other_conditional_writes_is_found_out_before_the_work(s3, tmp_path, store):
    puts, conditions = [], []

    def answer(request):
        if request.method != "PUT":
            return None
        puts.append(request.path)
        etag, if_new = request.headers.get("If-Match", ""), request.headers.get("If-None-Match")
        conditions.extend([etag or if_new] * ("manifest" in request.path))
        if store == "B2" and (etag or if_new):
            return s3_error("NotImplemented", 501)
        if store == "Spaces" and etag.startswith('"'):
            return s3_error("PreconditionFailed", 412)
        return ignore_header(request, store.removeprefix("ignores "))

    s3.fault = answer
    for name in "ab":
        summary = shardmill.records(write_texts(tmp_path / f"{name}.jsonl", [name]), out=s3.url, append=True, **HERE)
    assert summary.ledger["written"] == 2
    assert list(map(bool, conditions)) == [store == "Spaces"] * 2
    assert next(path for path in puts if path.endswith((".tmp", ".npy"))).endswith(".tmp")
    assert not [name for name in objects(s3.url) if ".shardmill" in name]


def test_an_expired_token_fails_the_job_and_loses_no_file(s3, no_inner_retries, tmp_path):
    for name in "ab":
        put(f"{s3.url}/d/{name}.jsonl", ROW)
    s3.fault = lambda request: Response(status=400) if request.path.endswith("b.jsonl") else None
    with pytest.raises(MachineError, match="b.jsonl failed .*Bad Request"):
        shardmill.records(f"{s3.url}/d", out=tmp_path / "out", skip_errors=True, **HERE)


@pytest.fixture
def gcs(tmp_path):
    """A store that describes its objects as gcsfs does, and reads only the generation that it is asked for."""

    class Store(MemoryFileSystem):
        generation, etag, failure = 1, "CAE=", None

        @classmethod
        def _strip_protocol(cls, path):
            return path.replace("gs://bucket", f"/{tmp_path.name}").rstrip("/")

        def info(self, path, **_):
            return super().info(path) | {"etag": Store.etag, "generation": str(Store.generation)}

        def _open(self, path, mode="rb", generation=None, **options):
            if Store.failure:
                raise Store.failure
            if mode == "rb" and generation not in (None, str(Store.generation)):
                raise FileNotFoundError(path)
            file = super()._open(path, mode, **options)
            file.details = self.info(path)
            return file

    fsspec.register_implementation("gs", Store, clobber=True)
    filesystem("gs://bucket").pipe_file("gs://bucket/a.jsonl", ROW)
    return Store


def test_an_object_on_gcs_is_known_by_its_generation(gcs, tmp_path):
    url = "gs://bucket/a.jsonl"
    first, as_version_2_knew_it = Source.at(url), Source(url, len(ROW), gcs.etag)
    assert as_version_2_knew_it.read(0, len(ROW)) == ROW
    shardmill.records(url, out=tmp_path / "out", **HERE)
    gcs.etag = "CAI="  # its metadata has changed
    assert shardmill.records(url, out=tmp_path / "out", **HERE).status == "unchanged"
    gcs.generation = 2
    with pytest.raises(DataError, match="a.jsonl has changed"):
        shardmill.records(url, out=tmp_path / "out", **HERE)
    with pytest.raises(DataError, match="removed or overwritten after it was first seen"):
        first.read(0, 1)


def test_no_failure_of_a_store_is_taken_for_a_bad_file(gcs, tmp_path):
    gcs.failure = ValueError("Bad Request: invalid user project")
    with pytest.raises(MachineError, match="invalid user project"):
        shardmill.records("gs://bucket/a.jsonl", out=tmp_path / "out", skip_errors=True, **HERE)


def test_ctrl_c_on_a_bucket_leaves_only_what_resumes(s3, job, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    driver, _ = job.start("--out", f"{s3.url}/out", env=os.environ | {"TMPDIR": str(scratch)})
    driver.send_signal(signal.SIGINT)
    assert "Interrupted" in driver.communicate(timeout=60)[1]
    assert {name.rpartition(".")[2] for name in objects(f"{s3.url}/out")} <= {"plan", "json", "npy"}
    assert not list(scratch.iterdir())
    job.gate.unlink()
    for out in ("out", "calm"):
        run(*job.arguments, "--out", f"{s3.url}/{out}", "--workers", 0, cwd=job.folder)
    assert objects(f"{s3.url}/out") == objects(f"{s3.url}/calm")


def test_a_staged_dataset_does_not_stay_in_the_bucket(s3):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["a"]})
    assert [shardmill.records(rows, out=s3.url, **HERE).status for _ in range(2)] == ["written", "unchanged"]
    assert not [name for name in objects(s3.url) if ".shardmill" in name]


@pytest.mark.parametrize("root", ["abfss://container@account.dfs.core.windows.net", "oci://bucket@namespace"])
def test_a_container_before_the_host_is_no_credential(tmp_path, root):
    class Store(MemoryFileSystem):
        """Like adlfs, it leaves the host out of its own names, and needs it in a URL."""

        @classmethod
        def _strip_protocol(cls, path):
            assert "://" not in path or path.startswith(root)
            return path.replace(root, f"/{tmp_path.name}").rstrip("/")

    fsspec.register_implementation(root.partition(":")[0], Store, clobber=True)
    filesystem(root).pipe_file(f"{root}/in/x/a.jsonl", ROW)
    for number, inputs in enumerate([f"{root}/in", f"{root}/in/*/*.jsonl"]):
        path = shardmill.records(inputs, out=f"{root}/out-{number}", **HERE).path
        assert f"{root}/in/x/a.jsonl, line 1" in shardmill.show(path)
    for secret in (root.replace("@", ":key@"), "https://token@host/a", f"{root}/a?sig=key"):
        with pytest.raises(UsageError, match="Give credentials"):
            shardmill.info(secret)


def records_from(hub, url, out, status=0):
    environment = os.environ | hub.client | {"SHARDMILL_PATIENCE": "6"}
    return run("records", url, "--out", out, "--workers", 0, "--skip-errors", "--json", env=environment, status=status)


def test_a_hub_bucket_is_read_and_known_by_its_content(hub, tmp_path):
    hub.commit({"a.jsonl": ROW})
    records_from(hub, "hf://buckets/mill/grain/*.jsonl", tmp_path / "out")
    assert list(Records(tmp_path / "out")) == [{"text": "a"}]
    hub.commit({"a.jsonl": ROW.replace(b"a", b"b")})
    assert "has changed" in records_from(hub, "hf://buckets/mill/grain/*.jsonl", tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("part", "header"), [("/api/", {"RateLimit": '"api";r=0;t=1'}), ("/resolve/", {"Retry-After": "1"})]
)
def test_the_hubs_rate_limit_is_waited_out(hub, tmp_path, part, header):
    hub.commit({"a.parquet": parquet(text=["a"])})
    times = []

    def limit(request):
        times.extend([time.monotonic()] * (part in request.path))
        return Response(status=429, headers=header) if part in request.path and len(times) <= 5 else None

    hub.fault = limit
    done = records_from(hub, "hf://datasets/mill/grain/a.parquet", tmp_path / "out")
    assert json.loads(done.stdout)["ledger"]["written"] == 1
    assert "Waiting 1 s, as the server asks" in done.stderr
    assert min(later - earlier for earlier, later in itertools.pairwise(times[:6])) >= 1


def test_a_worker_without_the_token_is_told_to_log_in(hub, tmp_path):
    hub.commit({"a.jsonl": ROW})
    refusal = Response(status=401, headers={"X-Error-Code": "RepoNotFound"})
    hub.fault = lambda request: refusal if "/resolve/" in request.path else None
    message = records_from(hub, "hf://datasets/mill/grain/a.jsonl", tmp_path / "out", status=1).stderr
    assert "hf auth login" in message
    assert "removed" not in message


READS = """
import sys
from shardmill.storage.files import Source
source = Source.at(sys.argv[1])
print(b"".join(source.read(at, 10) for at in range(0, 200, 10)).hex())
"""


@pytest.mark.parametrize("is_pinned", [True, False])
def test_the_hubs_redirect_is_used_until_it_expires_and_gets_no_token(hub, is_pinned):
    hub.commit({"a.bin": (data := random.Random(0).randbytes(200))})
    signed, served, tokens = [], [], set()

    def redirect(request):
        tokens.add((request.path == "/content", request.headers.get("Authorization")))
        if "/resolve/" in request.path:
            signed.append(request.headers.get("Range"))
            elsewhere = hub.url.replace("127.0.0.1", "localhost")
            return Response(status=302, headers={"Location": f"{elsewhere}/content?n={len(signed)}"})
        if request.path == "/content":
            served.append(request.args["n"])
            is_expired = served.count(request.args["n"]) > 8
            return Response(status=403) if is_expired else Response(data).make_conditional(request, True, len(data))
        return None

    hub.fault, url = redirect, f"hf://datasets/mill/grain{f'@{hub.main}' * is_pinned}/a.bin"
    environment = os.environ | hub.client | {"HF_TOKEN": "hf_own"}
    assert subprocess.check_output([sys.executable, "-c", READS, url], env=environment, text=True) == f"{data.hex()}\n"
    assert signed == [None] * 3, "20 ranges, and an address serves eight"
    assert tokens == {(False, "Bearer hf_own"), (True, None)}
