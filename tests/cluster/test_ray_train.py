"""The manual's recipe for Ray Train."""

import subprocess
import sys
from itertools import islice

import pytest
import torch

from shardmill.loaders import ResumableLoader, TokenWindows
from tests.helpers import ROOT


@pytest.mark.long
def test_a_run_on_two_workers_goes_on_unchanged_on_one(cluster, tokens, tmp_path):
    for workers, steps in ((2, 2), (1, 4)):
        command = [sys.executable, ROOT / "docs/examples/ray_train.py", tokens, tmp_path, f"--workers={workers}"]
        environment = cluster.client | {"RAY_ADDRESS": cluster.address, "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [*command, f"--steps={steps}"], env=environment, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stdout + done.stderr
    checkpoints = sorted(tmp_path.glob("tiny/checkpoint_*/state.pt"))
    assert [torch.load(path)["loader"]["step"] for path in checkpoints] == [2, 4]

    size = (windows := TokenWindows(tokens, 16)).vocabulary.id_limit
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(size, 8), torch.nn.Linear(8, size))
    optimizer = torch.optim.AdamW(model.parameters())
    for ids in islice(ResumableLoader(windows, 8), 4):
        torch.nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.load(checkpoints[-1])["model"], model.state_dict(), atol=1e-4, rtol=0)
