import io
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError, ShardmillError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.loaders import TarImages
from shardmill.storage.remote import filesystem
from tests.helpers import (
    HERE,
    arrays_in,
    expected_ids,
    file_hashes,
    make_texts,
    number_of,
    run,
    stored,
    write_bank,
    write_samples,
    write_tar,
    write_texts,
)


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), row_group_size=100)
    return sink.getvalue()


def put(url, data):
    filesystem(url).pipe_file(url, data)
    return url


def objects(url):
    return {
        name.partition(url[5:])[2]: data
        for name, data in filesystem(url).cat(url, recursive=True, on_error="omit").items()
    }


def test_throttling_and_dropped_connections_change_no_byte(cluster, s3, tiny, texts, tmp_path):
    many = make_texts(9000, random.Random(0), 99)
    put(f"{s3.url}/in/a.jsonl", write_texts(tmp_path / "a.jsonl", many).read_bytes())
    put(f"{s3.url}/in/b.parquet", parquet(text=texts))
    options = {"tokenizer": tiny, "val_ratio": 0, **HERE}
    shardmill.tokenize(f"{s3.url}/in", out=f"{s3.url}/calm", **options)
    rng, faults = random.Random(0), Counter()

    def fault(request):
        chosen = rng.choice(["throttle", "drop", "cut", *[None] * 17])
        if request.method == "PUT" and request.path.endswith("manifest.json"):
            chosen = None if faults["swap"] else "swap"  # it lands, and its answer is lost
        faults[chosen] += 1
        return chosen

    s3.fault = fault
    flags = "--tokenizer", tiny, "--val-ratio", 0, "--out", f"{s3.url}/out", "--address", cluster.address
    done = run("tokenize", f"{s3.url}/in", *flags, env=cluster.client)
    s3.fault = lambda request: None
    assert len(faults) == 5
    assert (written := objects(f"{s3.url}/out")) == objects(f"{s3.url}/calm")
    assert cluster.client["AWS_SECRET_ACCESS_KEY"] not in str(written) + done.stdout + done.stderr
    assert "all is whole" in shardmill.verify(f"{s3.url}/out")
    assert shardmill.info(f"{s3.url}/out").splits["train"]["rows"] == 9300
    assert stored(shardmill.pull(f"{s3.url}/out", tmp_path / "copy")) == expected_ids(tiny, many + texts)


@pytest.mark.parametrize("append", [False, True])
def test_of_two_racing_drivers_one_wins_and_the_dataset_is_whole(s3, tmp_path, append):
    def drive(name):
        try:
            return shardmill.records(write_texts(tmp_path / f"{name}.jsonl", [name]), out=s3.url, append=append, **HERE)
        except ShardmillError as error:
            return error

    if append:
        drive("first")
    both_ready = threading.Barrier(2, timeout=60)
    s3.fault = lambda request: (
        None if request.method != "PUT" or "manifest" not in request.path else [both_ready.wait(), None][1]
    )
    with ThreadPoolExecutor(2) as pool:
        loser, winner = sorted(pool.map(drive, "ab"), key=lambda result: isinstance(result, shardmill.Summary))
    assert "Another run finished" in str(loser)
    assert shardmill.info(s3.url).fingerprint == winner.fingerprint
    assert "all is whole" in shardmill.verify(s3.url)


def test_only_the_text_column_and_tar_headers_are_fetched(s3, tiny, texts, tmp_path):
    noise = [random.Random(n).randbytes(20000) for n in range(300)]
    table = put(f"{s3.url}/a.parquet", parquet(before=noise, text=texts, after=noise))
    tar = put(
        f"{s3.url}/a.tar", write_tar(tmp_path / "a.tar", [(f"{n}.bin", bytes(2 << 20)) for n in range(6)]).read_bytes()
    )
    assert stored(shardmill.tokenize(table, tokenizer=tiny, out=tmp_path / "a", val_ratio=0, **HERE)) == expected_ids(
        tiny, texts
    )
    assert shardmill.index(tar, out=tmp_path / "b", **HERE).fields == {"bin": 6}
    assert sum(size for method, _, size in s3.sent if method == "GET") < 1_200_000


def test_an_object_replaced_during_a_job_is_refused(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.storage.remote.LARGEST_REQUEST", 4 << 20)
    url, reads = put(f"{s3.url}/a.txt", b"a\n" * 3_000_000), []

    def replace_after_the_first_read(request):
        reads.extend([request] * (request.method == "GET" and request.path.endswith("a.txt")))
        if len(reads) == 2:
            s3.fault = lambda request: None
            put(url, b"b\n" * 3_000_000)

    s3.fault = replace_after_the_first_read
    with pytest.raises(DataError, match="a.txt has changed"):
        shardmill.records(url, out=tmp_path / "out", skip_errors=True, **HERE)


def test_every_other_job_runs_on_s3(s3, tiny, tmp_path):
    put(f"{s3.url}/tars/0.tar", write_samples(tmp_path / "0.tar", range(3)).read_bytes())
    put(f"{s3.url}/bank/features_0.pt", write_bank(tmp_path / "b.pt", [2, 0]).read_bytes())
    shardmill.index(f"{s3.url}/tars/*.tar", out=f"{s3.url}/index", **HERE)
    shardmill.bank(f"{s3.url}/index", f"{s3.url}/bank", name="b", **HERE)
    images = TarImages(shardmill.pull(f"{s3.url}/index", tmp_path / "index").path, banks=["b"], root=tmp_path)
    assert [(number_of(image), images.targets["b"][row][0]) for image, row in images] == [(2, 2), (0, 0)]
    pairs = put(f"{s3.url}/pairs.csv", b"prompt,completion\na,b\n")
    made = shardmill.sft(pairs, tokenizer=tiny, max_length=9, out=f"{s3.url}/sft", **HERE)
    shardmill.export(made.path, format="steps", out=f"{s3.url}/steps", **HERE)
    assert (
        shardmill.import_(f"{s3.url}/steps", format="steps", out=f"{s3.url}/back", **HERE).fingerprint
        == made.fingerprint
    )
    with pytest.raises(UsageError, match="Give credentials through the environment"):
        shardmill.info("s3://key:secret@bucket/set")


def test_pull_resumes_and_refuses_damage(s3, tmp_path):
    shardmill.records(write_texts(tmp_path / "a.jsonl", ["a"]), out=s3.url, **HERE)
    whole = objects(s3.url)
    arrays = {name: data for name, data in whole.items() if "arrays" in name}
    lists_of_shards = {f"/{table.list_name}" for table in Dataset.open(s3.url).manifest.tables()}
    assert set() < lists_of_shards < set(arrays)
    resumed = 0
    for number, (name, data) in enumerate(arrays.items()):
        copy = tmp_path / f"copy-{number}"
        put(s3.url + name, data[:-1] + b"!")
        with pytest.raises(DataError, match=f"{name} is damaged"):
            shardmill.pull(s3.url, copy)
        assert not (copy / "manifest.json").exists()
        copied = arrays_in(copy)
        if name in lists_of_shards:  # which say what there is to copy
            assert not copied
        put(s3.url + name, data)
        assert shardmill.pull(s3.url, copy).resumed_units == len(copied)
        assert {f"/{name}" for name in file_hashes(copy)} == set(whole)
        resumed += len(copied)
    assert resumed > 0


CARD = b"""---
configs:
- config_name: wheat
  data_files: [{split: train, path: "wheat/train-*"}, {split: test, path: "wheat/test-*"}]
- config_name: rye
  data_files: "wheat/test-*"
---
"""


def test_a_hub_dataset_is_pinned_and_read_by_the_workers(cluster, hub, tiny, texts, tmp_path):
    files = {"wheat/train-0.parquet": parquet(text=texts[:200]), "wheat/train-1.parquet": parquet(text=texts[200:])}
    hub.commit(files | {"README.md": CARD, "wheat/test-0.parquet": parquet(text=["t"])})
    client = cluster.client | hub.client

    def job(*flags, status=0):
        return run(*flags, "--out", tmp_path / "out", "--overwrite", "--json", env=client, status=status)

    job(
        "tokenize",
        "--dataset",
        "mill/grain",
        "--subset",
        "wheat",
        "--tokenizer",
        tiny,
        "--val-ratio",
        0,
        "--address",
        cluster.address,
    )
    assert stored(tmp_path / "out") == expected_ids(tiny, texts)
    assert {host for host, path in hub.downloads if path != "README.md"} == {"localhost"}
    assert not [path for host, path in hub.requests if host == "localhost" and path.startswith("/api")]
    assert f"@{hub.main}/wheat/train-1.parquet, row 100" in shardmill.show(tmp_path / "out", -1)
    here = "records", "--workers", 0
    assert json.loads(job(*here, "hf://datasets/mill/grain/wheat/train-*").stdout)["ledger"]["read"] == 300
    assert hub.main in shardmill.show(tmp_path / "out")
    assert "['wheat', 'rye']" in job(*here, "--dataset", "mill/grain", "--subset", "oat", status=1).stderr
    assert (
        "'train', 'test'"
        in job(*here, "--dataset", "mill/grain", "--subset", "wheat", "--split", "dev", status=1).stderr
    )
    hub.commit(
        {
            "README.md": b"---\nconfigs: [{config_name: default, data_files: a.csv, sep: ';'}]\n---\n",
            "a.csv": b"n;text\n1;a,b\n",
        }
    )
    job(*here, "--dataset", "mill/grain")
    assert "'text': 'a,b'" in shardmill.show(tmp_path / "out")
