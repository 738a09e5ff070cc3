import subprocess
import sys

import numpy as np

import shardmill
from shardmill.loaders import TokenDocuments
from tests.cluster.test_remote_inputs import objects, put
from tests.helpers import HERE, file_hashes, write_rows
from tests.jobs.frame.test_stages import write_features, write_tars
from tests.jobs.text.oracle import passages
from tests.small_stages import SMALL, script


def test_two_nodes_and_s3_give_the_bytes_of_one_process(cluster, s3, tmp_path):
    keys = [f"k{n}" for n in range(24)]
    write_tars(tmp_path / "tars", keys), write_features(tmp_path / "features", keys[:1:-1])
    for file in tmp_path.glob("*/*"):
        put(f"{s3.url}/{file.parent.name}/{file.name}", file.read_bytes())
    for name, where in (("cluster", {"address": cluster.address}), ("here", HERE)):
        out = f"{s3.url}/{name}"
        index = script("index", {"tars": f"{s3.url}/tars", "out": out, **where})
        both = script("bank", {"index": out, "files": f"{s3.url}/features", "name": "b", **where}, index)
        subprocess.run([sys.executable, "-c", both], env=cluster.client, check=True, timeout=180)
    assert objects(f"{s3.url}/cluster") == objects(f"{s3.url}/here")
    assert shardmill.info(f"{s3.url}/cluster").banks["b"]["samples_without_vector"] == 2


def test_s3_joins_the_chunks_that_two_nodes_export(cluster, s3, tmp_path):
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(999, size=3 << 20, dtype="u2"))
    tokens = shardmill.import_(tmp_path / "ids.npy", format="npy", out=tmp_path / "tokens", **HERE).path
    job = {"path": tokens, "format": "freqtok", "out": f"{s3.url}/out", "address": cluster.address}
    least_that_s3_joins = SMALL | {"shardmill.jobs.export.staging.CHUNK_BYTES": 5 << 20}
    copies = []
    s3.fault = lambda request: copies.append(request.args["partNumber"]) if "partNumber" in request.args else None
    export = script("export", job, limits=least_that_s3_joins)
    subprocess.run([sys.executable, "-c", export], env=cluster.client, check=True, timeout=180)
    whole = shardmill.export(tokens, format="freqtok", out=tmp_path / "whole", **HERE).path
    assert objects(job["out"]) == {f"/{name}": (tmp_path / "whole" / name).read_bytes() for name in file_hashes(whole)}
    assert sorted(copies) == ["1", "2"]


def test_rows_are_chosen_on_two_nodes_and_s3_as_in_one_process(cluster, s3, tiny, tmp_path):
    texts = [*passages(100)[:10], passages(100)[1].upper(), f"{passages(100)[2]} and so on"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts)])
    put(f"{s3.url}/rows.jsonl", rows.read_bytes())
    put(f"{s3.url}/tests.txt", texts[3][:200].encode())
    for name, where in (("here", HERE), ("cluster", {"address": cluster.address})):  # so that one process compiles
        out, program = f"{s3.url}/{name}", ""
        shardmill.tokenize(f"{s3.url}/rows.jsonl", tokenizer=tiny, keep="n", val_ratio=0, out=out, **HERE)
        for job, options in {
            "dedup": {"paths": out},
            "decontaminate": {"path": out, "against": f"{s3.url}/tests.txt"},
            "select": {"path": out, "name": "clean", "where": "n > 0 and not duplicate and not contaminated"},
        }.items():
            program = script(job, options | where, program, {"shardmill.jobs.frame.shuffle.UNIT_RECORDS": 64})
        subprocess.run([sys.executable, "-c", program], env=cluster.client, check=True, timeout=180)
    assert objects(f"{s3.url}/cluster") == objects(f"{s3.url}/here")
    copy = shardmill.pull(f"{s3.url}/cluster", tmp_path / "copy", quiet=True).path
    assert TokenDocuments(copy, "clean").attribute("n").tolist() == [1, 2, 4, 5, 6, 7, 8, 9]
