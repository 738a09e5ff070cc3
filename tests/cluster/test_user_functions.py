"""Functions and their errors on real workers."""

import json
import subprocess
import sys

from shardmill.loaders import Records
from tests.helpers import run, write_rows
from tests.jobs.functions.test_imported_functions import STATEFUL

ON_A_PRIVATE_RAY = """
import json, os, shardmill, stateful
from shardmill.cluster.session import job_runner

def work(unit):
    print(unit, file=open("attempts", "a"), flush=True)
    return {}[unit]

stateful.convert({"n": 0})
statuses = [shardmill.records("a.jsonl", map=stateful.convert, out="out", workers=1).status for _ in range(2)]
with job_runner(None, 1) as runner:
    try:
        list(runner.run(work, ["rye"]))
    except KeyError as error:
        print(json.dumps([statuses, error.args, error.__notes__]))
"""


def write_job(folder):
    (folder / "stateful.py").write_text(STATEFUL)
    return write_rows(folder / "a.jsonl", [{"n": 1}])


def test_a_private_ray_imports_the_module_and_raises_a_units_own_error_at_once(tmp_path):
    write_job(tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", ON_A_PRIVATE_RAY], cwd=tmp_path, text=True, timeout=180)
    statuses, arguments, [traceback] = json.loads(printed)
    assert statuses == ["written", "unchanged"]
    assert list(Records(tmp_path / "out")) == [{"n": 1, "is_its_own_import": True}]
    assert (arguments, (tmp_path / "attempts").read_text()) == (["rye"], "rye\n")
    assert "line 7, in work" in traceback


def test_nodes_that_lack_the_module_import_it_anew_for_each_job(cluster, tmp_path):
    job = "records", write_job(tmp_path), "--map", "stateful:scorer", "--address", cluster.address, "--out"
    run(*job, "first", cwd=tmp_path, env=cluster.client)
    (tmp_path / "stateful.py").write_text(STATEFUL.replace("SCALE = 1", "SCALE = 20"))
    run(*job, "second", cwd=tmp_path, env=cluster.client)
    assert [*Records(tmp_path / "first"), *Records(tmp_path / "second")] == [
        {"n": n, "is_its_own_import": True} for n in (1, 20)
    ]
