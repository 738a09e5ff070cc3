import json
import os
import re
import subprocess
import sys

import pytest

import shardmill
from tests.cluster.servers import free_port
from tests.helpers import HERE, ROOT


def test_a_run_stopped_on_two_ranks_goes_on_with_a_second_stage_on_one(tokenize, texts, tmp_path, capfd):
    def train(ranks, name, steps, *flags):
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        script = [ROOT / "scripts/train_lm.py", data, "--checkpoint", tmp_path / name, f"--steps={steps}", *flags]
        printed = subprocess.check_output(
            [*torchrun, *script], text=True, timeout=180, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )
        return [json.loads(line) for line in printed.splitlines()]

    data = tokenize(texts[:100]).path
    whole = train(1, "whole.pt", 12, "--anneal-at=4")
    resumed = train(2, "stopped.pt", 4) + train(1, "stopped.pt", 12, "--anneal-at=4")
    assert re.search(r"sample \d+ of 'documents'\n  .* train row \d+, from .*jsonl:\d+", capfd.readouterr().err)
    assert [step["sum_of_ids"] for step in resumed] == [step["sum_of_ids"] for step in whole]
    assert [step["loss"] for step in resumed] == pytest.approx([step["loss"] for step in whole], abs=1e-3)
    assert whole[-1]["loss"] < whole[0]["loss"] - 0.5


def test_a_student_learns_its_bank(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/make_samples.py", tmp_path], check=True)
    shardmill.index(tmp_path / "tars", out=tmp_path / "index", **HERE)
    shardmill.bank(tmp_path / "index", tmp_path / "features", name="teacher", **HERE)
    printed = subprocess.check_output(
        [sys.executable, ROOT / "scripts/distil.py", tmp_path / "index", "teacher"], text=True
    )
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 10


def test_a_short_soak_ends_with_the_files_of_calm_runs():
    soak = [sys.executable, "-m", "soaking", "--rounds=12", "--s3-share=0.1"]
    done = subprocess.run(soak, env=os.environ | {"PYTHONPATH": str(ROOT / "scripts")}, capture_output=True, text=True)
    assert "12 of 12 rounds" in done.stdout, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) >= 8  # strikes that landed
