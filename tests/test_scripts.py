import json
import re
import runpy
import subprocess
import sys

import pytest

import shardmill
from tests.cluster.servers import free_port
from tests.helpers import HERE, ROOT


@pytest.fixture
def run_script(monkeypatch, capfd):
    """Runs a script as the main module of this process, which has imported torch already. Gives what it prints."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")
        return capfd.readouterr()

    return run


def test_a_run_stopped_on_two_ranks_goes_on_with_a_second_stage_on_one(
    tokenize, texts, tmp_path, run_script, monkeypatch
):
    def on_one_rank(checkpoint):
        for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
            monkeypatch.setenv(name, str(value))
        return run_script(*script, tmp_path / checkpoint, "--steps=12", "--anneal-at=4")

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = [ROOT / "scripts/train_lm.py", tokenize(texts[:100]).path, "--checkpoint"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    begun = subprocess.check_output([*torchrun, *script, tmp_path / "stopped.pt", "--steps=4"], text=True, timeout=180)
    rest, at_once = on_one_rank("stopped.pt"), on_one_rank("whole.pt")
    resumed, whole = (list(map(json.loads, printed.splitlines())) for printed in (begun + rest.out, at_once.out))
    assert re.search(r"sample \d+ of 'documents'\n  .* train row \d+, from .*jsonl:\d+", rest.err + at_once.err)
    assert [step["sum_of_ids"] for step in resumed] == [step["sum_of_ids"] for step in whole]
    assert [step["loss"] for step in resumed] == pytest.approx([step["loss"] for step in whole], abs=1e-3)
    assert whole[-1]["loss"] < whole[0]["loss"] - 0.5


def test_a_student_learns_its_bank(tmp_path, run_script):
    run_script(ROOT / "scripts/make_samples.py", tmp_path)
    shardmill.index(tmp_path / "tars", out=tmp_path / "index", **HERE)
    shardmill.bank(tmp_path / "index", tmp_path / "features", name="teacher", **HERE)
    printed = run_script(ROOT / "scripts/distil.py", tmp_path / "index", "teacher").out
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 10


@pytest.mark.long
def test_a_short_soak_ends_with_the_files_of_calm_runs():
    soak = [sys.executable, "-m", "soaking", "--rounds=12", "--s3-share=0.1"]
    done = subprocess.run(soak, cwd=ROOT / "scripts", capture_output=True, text=True)
    assert "12 of 12 rounds" in done.stdout, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) >= 8  # strikes that landed
