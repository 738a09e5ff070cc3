"""Which data-parallel rank this process is, and its share of a global batch."""

import os

import torch.distributed

from shardmill.base.arrays import Array
from shardmill.base.errors import UsageError, require
from shardmill.loaders.arguments import whole_number_or_none


def _from_the_environment(name: str) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    require(text.isdecimal(), f"The environment variable {name} is {text!r}, which is no whole number.")
    return int(text)


def _launched_as() -> tuple[int | None, int]:
    """This process's rank and world size: those of the process group or, before there is one, of the launcher."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return _from_the_environment("RANK"), _from_the_environment("WORLD_SIZE") or 1


class Rank:
    """This process's rank and world size: as given, or else from the process group, or `RANK` and `WORLD_SIZE`."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given = whole_number_or_none("rank", rank, least=0), whole_number_or_none("world_size", world_size)
        self.rank, self.world_size = self._resolve()
        require(self.rank < self.world_size, f"Rank {self.rank} is outside a world of {self.world_size}.")

    def share(self, batch: Array) -> Array:
        """This rank's part of a global batch. The first ranks take one more where it does not divide evenly."""
        each, extra = divmod(len(batch), self.world_size)
        start = self.rank * each + min(self.rank, extra)
        size = each + 1 if self.rank < extra else each
        return batch[start : start + size]

    def require_unchanged(self) -> None:
        """Raise if a process group has since given another rank, as under `mp.spawn`, which sets no variables."""
        rank, world_size = self._resolve()
        if world_size > 1 and (rank, world_size) != (self.rank, self.world_size):
            raise UsageError(
                f"This loader was made for rank {self.rank} of {self.world_size}, and the process has since become "
                f"rank {rank} of {world_size}. Make it after init_process_group, or give it rank and world_size."
            )

    def _resolve(self) -> tuple[int, int]:
        rank, world_size = self._given
        if world_size == 1 or (rank is not None and world_size is not None):
            return rank or 0, world_size
        launched_rank, launched_size = _launched_as()
        if world_size not in (None, launched_size):
            raise UsageError(f"Give the rank too: world_size is {world_size}, and the run's is {launched_size}.")
        rank = launched_rank if rank is None else rank
        require(
            rank is not None or launched_size == 1,
            f"WORLD_SIZE is {launched_size}, and RANK is not set. Make the loader after init_process_group, or give "
            "it the rank.",
        )
        return rank or 0, launched_size
