"""Which of a transformers Trainer's processes take the same samples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch.distributed as dist

from shardmill.base.errors import require


@dataclass(frozen=True)
class Replicas:
    """The copies of the model, each with its own data. Under tensor or context parallelism, one has several ranks.

    In the meshes of both transformers and Accelerate, a replica's ranks are consecutive.
    """

    process_index: int
    processes: int
    ranks_each: int
    context_ranks: int  # among which each sequence is cut

    @classmethod
    def of(cls, trainer: Any) -> Self:
        """Raises for a kind of parallelism whose ranks would not get the right samples."""
        args, distributed = trainer.args, getattr(getattr(trainer.model, "config", None), "distributed_config", None)
        deepspeed = args.hf_deepspeed_config.config if trainer.is_deepspeed_enabled else {}
        refused = {
            "DataParallel, with several GPUs in one process": args.n_gpu > 1,
            "pipeline parallelism": (getattr(distributed, "pp_size", None) or 1) > 1,
            "DeepSpeed's sequence parallelism (Ulysses)": trainer.get_sp_size() > 1,
            "DeepSpeed's tensor parallelism (AutoTP)": deepspeed.get("tensor_parallel", {}).get("autotp_size", 1) > 1,
        }
        for kind, is_used in refused.items():
            require(
                not is_used,
                f"This trainer cannot feed {kind}. It takes a process for each GPU, under DDP, FSDP, and the "
                "tensor and context parallelism of transformers. In a loop of your own, give ResumableLoader the "
                "data-parallel group.",
            )
        context_ranks = trainer.get_cp_size()
        return cls(args.process_index, args.world_size, trainer.get_tp_size() * context_ranks, context_ranks)

    @property
    def count(self) -> int:
        return self.processes // self.ranks_each

    @cached_property
    def loader_arguments(self) -> dict[str, Any]:
        """How to tell a loader this process's replica. All processes must ask at once, since it may make groups."""
        if self.ranks_each == 1:
            return {"rank": self.process_index, "world_size": self.processes}
        groups = [list(range(first, self.processes, self.ranks_each)) for first in range(self.ranks_each)]
        return {"group": dist.new_subgroups_by_enumeration(groups)[0]}  # type: ignore[no-untyped-call]
