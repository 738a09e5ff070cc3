"""Temporary folders: those of killed processes are removed, and no others."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardmill.storage.scratch import scratch_folder

HOLD_A_FOLDER = """
import pathlib, sys
from shardmill.storage.scratch import scratch_folder
with scratch_folder() as folder:
    pathlib.Path(folder, "sorted").write_text("rows")
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def use_a_folder(text="rows"):
    with scratch_folder() as folder:
        (file := Path(folder, "file")).write_text(text)
        assert file.read_text() == text
    return Path(folder)


def test_a_folder_stays_while_its_process_lives_and_goes_after_a_kill(temporary):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_FOLDER], **pipes) as child:
        held = Path(child.stdout.readline().strip())
        use_a_folder()
        assert (held / "sorted").read_text() == "rows"
        child.kill()
    assert list(temporary.iterdir()) == [held]
    use_a_folder()
    assert not list(temporary.iterdir())


def test_other_machines_folders_and_links_are_left(temporary, tmp_path):
    (theirs := temporary / "shardmill-scratch-another-node@1").mkdir()
    (kept := tmp_path / "kept").write_text("data")
    (link := use_a_folder()).symlink_to(tmp_path)
    use_a_folder()
    assert set(temporary.iterdir()) == {theirs, link}
    assert kept.exists()


def test_many_users_at_once_do_not_remove_each_others_folders(temporary):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(use_a_folder, map(str, range(1000))))) == 1000
    use_a_folder()
    assert not list(temporary.iterdir())


def test_an_error_in_the_block_removes_the_folder(temporary):
    with pytest.raises(KeyError), scratch_folder():
        raise KeyError
    assert not list(temporary.iterdir())
