"""Takes five batches of a schedule and saves a distributed checkpoint. As a program: OUT, under torchrun."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardmill.loaders import ResumableLoader, Schedule


def new_loader():
    sources = {"web": range(1000), "code": range(1000, 1100), "math": range(2000, 2050)}
    stages = [(13, {"web": 1}), (15, {"web": 0.7, "code": 0.3}), (32, {"code": 1, "math": 2})]
    return ResumableLoader(Schedule(sources, stages), 4)


if __name__ == "__main__":
    out, loader = Path(sys.argv[1]), new_loader()
    dist.init_process_group("gloo")
    (out / f"{dist.get_rank()}.json").write_text(json.dumps([batch.tolist() for batch in islice(loader, 5)]))
    dcp.save({"loader": loader}, checkpoint_id=out / "checkpoint")
    dist.destroy_process_group()
