"""Ranks that all hold one replica, and read a remote file of tokens in step."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from shardmill.loaders import ResumableLoader, TokenWindows


def main(url):
    dist.init_process_group("gloo")
    group = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("dp", "tp"))["dp"]
    for _ in ResumableLoader(TokenWindows(url, 2048), 64, group=group, block_size=64, block_window=8):
        dist.barrier()
