"""Runs a module's `main` on several ranks, with torchrun's variables. As a program: RANKS PORT MODULE [ARGUMENT]...

The ranks are forked once the module is imported, which takes longer than all that they then do.
"""

import importlib
import os
import sys

import torch.distributed as dist
import torch.multiprocessing


def run_rank(rank, main, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    main(*arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, port, module, *arguments = sys.argv[1:]
    main = importlib.import_module(module).main
    os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run_rank, (main, arguments), int(ranks), start_method="fork")
