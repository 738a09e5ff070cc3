"""Ranks that take five batches of a schedule and save a distributed checkpoint, and ranks that change their mesh."""

import json
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

from shardmill.loaders import ResumableLoader, Schedule


def new_loader(**options):
    sources = {"web": range(1000), "code": range(1000, 1100), "math": range(2000, 2050)}
    stages = [(13, {"web": 1}), (15, {"web": 0.7, "code": 0.3}), (32, {"code": 1, "math": 2})]
    return ResumableLoader(Schedule(sources, stages), 4, **options)


def main(out, dp=None, tp=None):
    """Without a mesh, the loader is made before the process group. It goes on from the checkpoint, if there is one."""
    loader, checkpoint = None if dp else new_loader(), Path(out, "checkpoint")
    dist.init_process_group("gloo")
    if dp:
        loader = new_loader(group=init_device_mesh("cpu", (int(dp), int(tp)), mesh_dim_names=("dp", "tp"))["dp"])
    if checkpoint.exists():
        dcp.load({"loader": loader}, checkpoint_id=checkpoint)
    Path(out, f"{dist.get_rank()}.json").write_text(json.dumps([batch.tolist() for batch in islice(loader, 5)]))
    dist.barrier()
    dcp.save({"loader": loader}, checkpoint_id=checkpoint)
