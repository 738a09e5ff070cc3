import json
import subprocess
import sys
import urllib.request

import pytest

from shardmill import UsageError
from shardmill.cluster.submit import read_runtime_env
from tests.helpers import expected_ids, run, stored, wait_for, write_texts


def submit(cluster, *arguments, status=0, **environment):
    client = {name: value for name, value in cluster.client.items() if name != "RAY_AUTH_MODE"}
    return run(
        "submit",
        "--address",
        cluster.jobs,
        *arguments,
        env=client | {"RAY_ADDRESS": "127.0.0.1:9"} | environment,
        status=status,
    )


def test_a_job_streams_its_log_and_gives_its_own_status(cluster, tiny, texts, tmp_path):
    source = write_texts(tmp_path / "it's $(here).jsonl", texts)
    job = "--", "tokenize", source, "--tokenizer", tiny, "--out", tmp_path / "out", "--val-ratio"
    assert "300 documents" in submit(cluster, *job, 0).stdout
    assert stored(tmp_path / "out") == expected_ids(tiny, texts)
    assert "below 1" in submit(cluster, *job, 7, status=2).stdout


def test_no_wait_ships_the_code_and_the_runtime_env_but_no_credentials(cluster, tmp_path):
    from shardmill.loaders import Records

    (tmp_path / "code").mkdir()
    (tmp_path / "code/where.py").write_text(
        "import os, sys, threading\nLOCAL = threading.local()\nLOCAL.code = sys.modules['shardmill'].__file__\n"
        "def of(row): return {'code': LOCAL.code, 'grain': os.environ['GRAIN']}"
    )
    (settings := tmp_path / "env.yaml").write_text(f"working_dir: {tmp_path}/code\nenv_vars: {{GRAIN: rye}}")
    job = (
        "--runtime-env",
        settings,
        "--no-wait",
        "--",
        "records",
        write_texts(tmp_path / "a.jsonl", ["a"]),
        "--map",
        "where:of",
        "--out",
        tmp_path / "out",
    )
    job_id = submit(cluster, *job).stdout.strip()

    def listing():
        request = urllib.request.Request(
            f"{cluster.jobs}/api/jobs/{job_id}", headers={"Authorization": f"Bearer {cluster.client['RAY_AUTH_TOKEN']}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    wait_for(lambda: listing()["end_time"])
    assert listing()["status"] == "SUCCEEDED", listing()["message"]
    assert cluster.client["AWS_SECRET_ACCESS_KEY"] not in str(listing())
    [record] = Records(tmp_path / "out")
    assert (record["code"].startswith(str(cluster.home)), record["grain"]) == (True, "rye")
    settings.write_text("env_vars: {AWS_SECRET_ACCESS_KEY: hush}")
    refused = submit(cluster, *job, status=2).stderr
    assert "Anyone who can list jobs" in refused
    assert "hush" not in refused


def test_each_variable_is_searched_for_credentials_by_itself(tmp_path):
    settings = tmp_path / "env.json"
    variables = {"HF_ENDPOINT": "https://mirror.example", "OWNER": "ada@example.org"}
    settings.write_text(json.dumps({"env_vars": variables}))
    assert read_runtime_env(settings) == {"env_vars": variables}
    settings.write_text(json.dumps({"env_vars": {"HF_ENDPOINT": "https://ada:hush@mirror.example"}}))
    with pytest.raises(UsageError, match="user name, password"):
        read_runtime_env(settings)


@pytest.mark.parametrize("line", ["py_modules: /code/mine", "py_modules:", "excludes: data"])
def test_what_our_code_is_added_to_must_be_a_list(tmp_path, line):
    (settings := tmp_path / "env.yaml").write_text(line)
    with pytest.raises(UsageError, match="must be a list"):
        read_runtime_env(settings)


def test_a_wrong_token_or_a_relative_output_is_a_message(cluster):
    assert "RAY_AUTH_TOKEN" in submit(cluster, "--", "info", "/a", status=1, RAY_AUTH_TOKEN="wrong").stderr
    assert "absolute path" in submit(cluster, "--", "records", "/a", "--out", "here", status=2).stderr


def test_a_function_uses_the_ray_that_is_running(cluster, tmp_path):
    code = f"""
import ray, shardmill
ray.init({cluster.address!r})
shardmill.records("a.jsonl", map=lambda row: {{"on": ray.get_runtime_context().gcs_address}}, out="out")
print(ray.is_initialized(), shardmill.show("out"))
"""
    write_texts(tmp_path / "a.jsonl", ["a"])
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=cluster.client, text=True)
    assert "True" in printed
    assert cluster.address in printed


def test_a_recipe_travels_with_its_job_and_is_checked_before(cluster, tiny, texts, tmp_path):
    from shardmill.loaders import TokenDocuments

    source = write_texts(tmp_path / "it's $(here).jsonl", texts)
    (tmp_path / "client").mkdir()
    (tmp_path / "client/r.yaml").write_text(
        f"variables: {{corpus: , out: web}}\nsteps:\n  - tokenize ${{corpus}} --tokenizer {tiny} --out ${{out}}\n"
        "  - select ${out} --name s --where \"source like '%$(here)%'\" --repeats 2 --max-tokens 1M\n"
    )
    job = ["submit", "--address", cluster.jobs, "--", "run", "r.yaml", "--set", f"corpus={source}"]
    client = {"cwd": tmp_path / "client", "env": cluster.client}
    assert "r.yaml, line 3: On the cluster, 'web' would be a temporary place" in run(*job, status=2, **client).stderr
    assert "ran        line 4: select" in run(*job, "--set", f"out={tmp_path}/web", **client).stdout
    assert len(TokenDocuments(tmp_path / "web", "s")) == 2 * len(stored(tmp_path / "web"))
