"""The cache of compiled loops, where the install is read-only and where Ray ships the code."""

import importlib
import os
import shutil
import sys
import tempfile

import pytest

LOOP = """
from shardmill.jobs.text.compiled import compiled
from loops.constants import STEP

@compiled
def advance(number):
    return number + STEP
"""
IN_THE_WAY = "A file where a folder should be, which stops root too."


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Imports a new copy of a compiled function from a folder, as a new process would."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def forget():
        for name in ("loops", "loops.loop", "loops.constants"):
            sys.modules.pop(name, None)

    def load(place, step=1, is_read_only=False):
        (package := tmp_path / place / "loops").mkdir(parents=True, exist_ok=True)
        (package / "loop.py").write_text(LOOP)
        (package / "constants.py").write_text(f"STEP = {step}")
        if is_read_only:
            (package / "__pycache__").write_text(IN_THE_WAY)
        forget()
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("loops.loop").advance

    yield load
    forget()


def run(function, number=1):
    """The function's result, and whether its code came from the cache."""
    return function(number), not function.stats.cache_misses


def test_a_writable_install_keeps_its_code_to_itself(installed, tmp_path):
    assert [run(installed("site")) for _ in range(2)] == [(2, False), (2, True)]
    assert not (tmp_path / "home").exists()
    assert os.listdir(tmp_path / "tmp") == []


@pytest.mark.parametrize("has_a_home", [True, False])
def test_a_read_only_install_compiles_once(installed, tmp_path, has_a_home):
    if not has_a_home:
        (tmp_path / "home").write_text(IN_THE_WAY)
    assert [run(installed("site", is_read_only=True)) for _ in range(2)] == [(2, False), (2, True)]


def test_shipped_code_compiles_once_on_a_node_whatever_its_path(installed, tmp_path):
    assert run(installed("session_1/_ray_pkg_12ab")) == (2, False)
    shutil.rmtree(tmp_path / "session_1")
    assert run(installed("session_2/_ray_pkg_34cd")) == (2, True)


def test_other_types_and_a_changed_import_get_their_own_code(installed):
    assert run(installed("_ray_pkg_1")) == (2, False)
    assert run(installed("_ray_pkg_2"), 0.5) == (1.5, False)
    assert run(installed("_ray_pkg_3", step=2)) == (3, False)
    assert run(installed("_ray_pkg_4")) == (2, True)


def test_a_damaged_file_is_replaced(installed, tmp_path):
    run(installed("site"))
    [file] = tmp_path.rglob("*.nbc")
    file.write_bytes(file.read_bytes()[:-9])
    assert [run(installed("site")) for _ in range(2)] == [(2, False), (2, True)]


def test_no_code_is_loaded_from_a_folder_that_others_can_write(installed, tmp_path):
    (tmp_path / "home").write_text(IN_THE_WAY)
    run(installed("site", is_read_only=True))
    (tmp_path / f"tmp/shardmill-numba-{os.getuid()}").chmod(0o777)
    assert run(installed("site", is_read_only=True)) == (2, False)
