import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill import UsageError
from shardmill.loaders import Records, TokenDocuments
from tests.helpers import HERE, write_rows

IMPORTS = {
    "from pkg import helper": "pkg/helper.py",
    "from . import helper": "pkg/helper.py",
    "import pkg.helper as helper": "pkg/helper.py",
    "from .inner import helper": "pkg/inner/helper.py",
    "import beside as helper": "beside.py",
    "from pkg import middle; helper = middle.load()": "pkg/helper.py",
}


def records(folder, *flags):
    """By the installed command, which unlike `python -m` does not put the current folder on the path."""
    job = [Path(sys.executable).with_name("shardmill"), "records", "a.jsonl", "--map", "pkg.maps:convert", "--json"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([*job, "--out", "out", *flags], cwd=folder, env=environment, capture_output=True, text=True)


def write_package(folder, statement):
    write_rows(folder / "a.jsonl", [{}])
    (folder / "pkg/inner").mkdir(parents=True)
    (folder / "pkg/__init__.py").touch()
    (folder / "pkg/middle.py").write_text("def load():\n    from . import helper\n    return helper")
    (folder / "pkg/maps.py").write_text(f"def convert(row):\n    {statement}\n    return getattr(helper, 'ROW')")
    (folder / IMPORTS[statement]).write_text("ROW = {'n': 1}")


@pytest.mark.parametrize("statement", IMPORTS)
def test_an_edit_of_an_imported_helper_is_noticed_and_one_of_another_file_is_not(tmp_path, statement):
    write_package(tmp_path, statement)
    assert records(tmp_path, "--workers", "0").returncode == 0
    (tmp_path / "pkg/trainer.py").write_text("STEPS = 9")
    assert json.loads(records(tmp_path, "--workers", "0").stdout)["status"] == "unchanged"
    (tmp_path / IMPORTS[statement]).write_text("ROW = {'n': 2}")
    assert "another --map function" in records(tmp_path, "--workers", "0").stderr


def test_a_name_that_is_no_function_is_refused(tmp_path, monkeypatch):
    (tmp_path / "decorated.py").write_text("def timed(function): pass\n@timed\ndef convert(row): return {}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="--map decorated:convert is None, not a function"):
        shardmill.records(write_rows(tmp_path / "a.jsonl", [{}]), map="decorated:convert", out="out", **HERE)


def test_a_callable_that_counts_as_false_is_still_called(tokenize, tmp_path):
    class Memo(dict):
        def __call__(self, row):
            return self.setdefault(row["text"], {"text": row["text"], "n": 1})

    source = write_rows(tmp_path / "a.jsonl", [{"text": "a", "n": 0}])
    shardmill.records(source, map=Memo(), out=tmp_path / "records", **HERE)
    assert list(Records(tmp_path / "records")) == [{"text": "a", "n": 1}]
    assert TokenDocuments(tokenize(source, map=Memo(), keep="n").path).attribute("n").tolist() == [1]


def test_a_worker_runs_the_source_that_was_hashed(tmp_path):
    write_package(tmp_path, "from .inner import helper")
    send = "import sys, pickle, pkg.maps; from shardmill.jobs.functions.user_code import UserFunction;"
    send += "sys.stdout.buffer.write(pickle.dumps(UserFunction(pkg.maps.convert)))"
    for number in (1, 2):
        (tmp_path / "pkg/inner/helper.py").write_text(f"ROW = {number}")
        (tmp_path / f"job-{number}").write_bytes(subprocess.check_output([sys.executable, "-Bc", send], cwd=tmp_path))
    (tmp_path / "pkg/inner/helper.py").write_text("ROW = 3")
    work = "import pickle; print([pickle.load(open(f'job-{n}', 'rb'))({}) for n in (1, 2)])"
    assert subprocess.check_output([sys.executable, "-Bc", work], cwd=tmp_path, text=True) == "[1, 2]\n"


def test_a_script_may_change_outside_the_function_but_not_in_the_values_that_it_sets(tmp_path):
    def script(scale, after=""):
        code = (
            f"import shardmill, settings\nsettings.SCALE = {scale}\ndef convert(row): return {{'n': settings.SCALE}}\n"
        )
        code += f"print(shardmill.records('a.jsonl', map=convert, out='out', workers=0).status)\n{after}"
        (tmp_path / "train.py").write_text(code)
        return subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)

    write_rows(tmp_path / "a.jsonl", [{}])
    (tmp_path / "settings.py").write_text("SCALE = 0")
    assert [script(1).stdout, script(1, "steps = 9").stdout] == ["written\n", "unchanged\n"]
    assert "another --map function" in script(2).stderr
    assert list(Records(tmp_path / "out")) == [{"n": 1}]
